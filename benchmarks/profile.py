"""Where a step's time goes on a CPU: python -m benchmarks.profile ENTRY...

It uses one core, so that operations follow one another and their times add up.

On a Xeon (Emerald Rapids), matrix products take about 83% of each step. XLA's options for vector
width, fusion and scheduling made no step faster on an Ice Lake, so clvit sets none.
"""

import collections
import os
import re
import sys
import tempfile
from pathlib import Path

from clvit.commands import process

_STEPS = 3


def kinds(program: str) -> dict[str, str]:
    """Sorts the instructions of an XLA program by the work that they, or their fusions, do."""
    bodies = dict(re.findall(r"^%(\S+) \(.*?\{$(.*?)^\}", program, re.MULTILINE | re.DOTALL))
    found = {}
    for name, line in re.findall(r"^ +(?:ROOT )?%(\S+) = (.*)$", program, re.MULTILINE):
        work = " ".join([line, *(bodies[own] for own in re.findall(r"calls=%([\w.\-]+)", line))])
        if " dot(" in work:
            found[name] = "attention's products" if "batch_dims" in work else "dense products"
        elif re.search(r" reduce(-window)?\(", work):
            found[name] = "reductions"
    return found


def profile(entry: str) -> str:
    """Returns each kind's share of the time."""
    import jax

    from benchmarks.cases import CASES
    from benchmarks.ours import Ours

    ours = Ours(CASES[entry], {})
    ours.run()
    kind_of, nanoseconds = kinds(ours.program()), collections.Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            for _ in range(_STEPS):
                ours.run()
        data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    for event in (event for plane in data.planes for line in plane.lines for event in line.events):
        if "hlo_op" in dict(event.stats):
            nanoseconds[kind_of.get(event.name, "elementwise and copies")] += event.duration_ns
    total = nanoseconds.total()
    shares = ", ".join(f"{kind} {own / total:.0%}" for kind, own in nanoseconds.most_common())
    return f"{entry}, {total / _STEPS / 1e9:.2f} seconds a step: {shares}."


if __name__ == "__main__":
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    process.configure()
    for entry in sys.argv[1:]:
        print(profile(entry), flush=True)
