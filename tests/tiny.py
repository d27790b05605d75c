"""A config that goes through every phase in a few steps: six digits in tasks of 3, 2 and 1."""

from clvit.config import default_config


def get_config():
    config = default_config()
    config.batch_size = 10  # Four devices do not divide it.
    config.data.update(source="digits", class_order=(3, 0, 4, 1, 7, 6), task_sizes=(3, 2, 1))
    config.data.update(train_per_class=12, test_per_class=7)
    config.augment.update(padding=1)
    config.model.update(image_size=8, patch_size=4, width=16, heads=2, depth=1, mlp_ratio=1)
    config.train.update(epochs=2, learning_rate=1e-2, schedule="cosine", warmup_epochs=0, repeats=1)
    config.memory.size = 12
    config.balance.update(epochs=1, learning_rate=1e-3)
    config.hc2d.separate.update(epochs=1, learning_rate=1e-3)
    config.hc2d.consolidate.update(epochs=1, learning_rate=1e-3)
    config.hc2d.update(placement="after", base_loss="classification", lambda_unit="absolute")
    config.hc2d.update(lambda_ind=40, lambda_pos=3, lambda_neg=4)
    return config
