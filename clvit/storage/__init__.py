"""Everything that clvit writes and reads back. Start reading at `store.py`, which commits a save.

See `docs/format.md`. Reading imports neither JAX nor Orbax.
"""
