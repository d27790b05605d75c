"""Runs the clvit command line from a checkout: `python main.py --help`."""

from clvit.commands import main

if __name__ == "__main__":
    raise SystemExit(main())
