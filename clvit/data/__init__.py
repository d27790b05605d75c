"""From a name or a path to batches: sources, task splits, augmentation and streams."""
