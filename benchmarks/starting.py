"""Times one image in a new process: python -m benchmarks.starting MODEL_DIR IMAGE

Each command runs once untimed, so that its files are in memory and its caches are filled.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from clvit.commands import options

_MAIN = Path(__file__).parents[1] / "main.py"
_PIPELINE = """
import sys, transformers
print(transformers.pipeline("image-classification", sys.argv[1])(sys.argv[2], top_k=1))
"""


def seconds(command: list[str]) -> float:
    """Runs Python with these arguments."""
    start = time.perf_counter()
    subprocess.run([sys.executable, *command], check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    """Prints each command's median, of turns in which all take part."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("image")
    parser.add_argument("--rounds", type=options.count, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as export:
        seconds([str(_MAIN), "export", arguments.model, f"--out={export}"])
        predict = [str(_MAIN), "predict", arguments.model, arguments.image]
        commands = {
            "predict": predict,
            "predict --fast": [*predict, "--fast"],
            "classes": [str(_MAIN), "classes", arguments.model],
            "transformers.pipeline": ["-c", _PIPELINE, export, arguments.image],
        }
        _, *turns = ([*map(seconds, commands.values())] for _ in range(1 + arguments.rounds))
    for name, own in zip(commands, zip(*turns, strict=True), strict=True):
        print(f"{name}: {statistics.median(own):.2f} s, from {min(own):.2f} to {max(own):.2f}")


if __name__ == "__main__":
    main()
