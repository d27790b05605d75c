"""HC2D on DyTox and ImageNet-100, from scratch: 10 tasks, with a memory of 2,000 images.

    python main.py --config=configs/hc2d_imagenet100.py --config.data.source=PATH/imagenet

The source has train/<synset>/ and val/<synset>/, for all of ImageNet or for just these 100 classes.
By default it is tfds's imagenet2012, as prepared in TFDS_DATA_DIR. This config has not been run at
scale.
"""

from ml_collections import ConfigDict

from clvit.config import load_config
from clvit.data.orders import IMAGENET100_SYNSETS

VARIANTS = ("cpu",)


def get_config(variant: str = "") -> ConfigDict:
    config = load_config(f"hc2d_cifar:{variant}")
    config.data.update(source="imagenet2012", order="shuffled", class_order=IMAGENET100_SYNSETS)
    config.augment.update(crop="resized", eval_crop=0.875)
    config.model.update(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
    config.hc2d.anchor_mass = 0.7
    if variant == "cpu":
        config.data.train_per_class = 500
        return config
    # DyTox's setting for four GPUs: 128 images, and a shard of the memory, on each.
    config.batch_size = 512
    config.memory.shards = 4
    config.train.learning_rate, config.balance.learning_rate = 5e-4, 5e-5
    config.hc2d.separate.learning_rate = config.train.learning_rate
    config.model.update(image_size=224, patch_size=16)
    return config
