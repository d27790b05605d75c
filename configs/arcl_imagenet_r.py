"""ARCL-ViT on ImageNet-R: 200 classes in 10 tasks. The paper also has 20, 50 and 100.

    python main.py --config=configs/arcl_imagenet_r.py --config.data.source=PATH/imagenet-r \\
        --config.data.train_list=TRAIN.txt --config.data.test_list=TEST.txt

The source is the unpacked imagenet-r.tar, with a folder for each synset. The lists are the ones
that ARCL's authors publish; without them the split is a seeded one. This config has not been run
at scale.
"""

from ml_collections import ConfigDict

from clvit.config import load_config

VARIANTS = ("cpu",)


def get_config(variant: str = "") -> ConfigDict:
    config = load_config(f"arcl_cifar:{variant}")
    config.data.source = "./imagenet-r"
    config.augment.update(eval_crop=0.875, eval_stretch=True)
    if not variant:
        config.augment.policy = "autoaugment_imagenet"
    return config
