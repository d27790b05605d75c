"""The stored format of workdirs and models: a JSON record, and the Orbax checkpoints that it names.

See `docs/format.md`. Reading imports neither JAX nor Orbax.
"""

from clvit.store.commits import PREVIOUS, RECORD, Arrays, History, Store, digest_of
from clvit.store.records import FORMAT, Damaged, commit_of

__all__ = [
    "FORMAT",
    "PREVIOUS",
    "RECORD",
    "Arrays",
    "Damaged",
    "History",
    "Store",
    "commit_of",
    "digest_of",
]
