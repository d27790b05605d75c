"""Everything that clvit writes and reads back. Start reading at `store.py`, which commits a save.

Reading imports neither JAX nor Orbax.

Workdirs and models share one format. A release opens every earlier version of it and refuses a
newer one, and a new key or entry makes a new version. Nothing in it is a pickle or names code to
import.

A folder holds:

- clvit.txt, which marks it as ours. Without it, the files below are never overwritten.
- record.json, the newest commit.
- previous.json, the commit before it, which is a run's fallback and the target of `classes undo`.
- record.pending.json, only during a change or after a kill.
- checkpoints/ENTRY-N/, an Orbax checkpoint of those arrays of one entry that commit N changed.
- learning/DIGEST/, the saves of a `learn` that has not finished.

The two commits share their unchanged arrays, so a folder is not its own backup. A record holds:

- "format", the version, and "sha256", the digest of the rest, which names the commit.
- "run", in a workdir: the task, stage and step, the scores so far, and the inputs' digests.
- "model", once it can predict: the config, the architecture, the classes, the temperature, and the
  history of its changes.
- "images", the number of images of each column, so that `classes` reads no array.
- "borrowed", in a slim model: the backbone as NAME@COMMIT, and the digests of its arrays.
- "arrays": for each entry and path, the checkpoint that holds the array, and its digest.

The entries are:

- "params", the network, and inside a phase "training", the optimiser's state and its parameters.
- "snapshot", "hippocampal", "teacher" and "lambda_units", inside a task of HC2D or DyTox.
- "unaveraged", "averaged" and "features_before", for weight averaging and drift compensation.
- "memory", the stored images' pixels and arrays, and "masks", the sum of ARCL's masks.
- "statistics" and "heads", by each head's name: what it keeps, and the arrays that it answers with.
- "learned", each image's digests, column and relative path, and "features", its embedding.
- "withdrawn", the hashes of forgotten and removed images.
- "detector" and "held_out", the arrays behind novelty and its thresholds.
- "drift", "diagnosis" and "gallery", in a workdir: attention on test images, for the report.
"""
