"""ARCL's recipe on a two-block ViT with random weights: six digits in tasks of 2."""

from pathlib import Path

from clvit.config import load_config


def get_config():
    config = load_config("arcl_imagenet_r")
    config.batch_size = 10
    config.data.update(source="digits", class_order=(3, 0, 4, 1, 7, 6), num_tasks=3)
    config.data.update(train_per_class=12, test_per_class=7)
    config.model.update(weights=str(Path(__file__).parent / "golden/vit/dinov2"), image_size=16)
    config.train.update(epochs=2, learning_rate=1e-2, head_rate_factor=10)
    config.heads.refine_epochs = 2
    config.memory.size = 12
    config.balance.epochs = config.hc2d.separate.epochs = config.hc2d.consolidate.epochs = 1
    config.hc2d.update(placement="after", base_loss="classification", lambda_unit="absolute")
    config.hc2d.update(lambda_ind=40, lambda_pos=3, lambda_neg=4)
    config.hc2d.separate.learning_rate = 5e-5
    config.augment.on_device = False
    return config
