"""ARCL-ViT on DomainNet's 200 largest classes, in 10 tasks. The paper also has 50 and 100.

    python main.py --config=configs/arcl_domainnet.py --config.data.source=PATH/domainnet \\
        --config.data.train_list=TRAIN.txt --config.data.test_list=TEST.txt

The source holds the unpacked domains, as <domain>/<class>/<image>. The lists are the ones that
ARCL's authors publish; without them all domains are pooled and the split is a seeded one. This
config has not been run at scale.
"""

from ml_collections import ConfigDict

from clvit.config import load_config

VARIANTS = ("cpu",)


def get_config(variant: str = "") -> ConfigDict:
    config = load_config(f"arcl_cifar:{variant}")
    config.data.update(source="./domainnet", layout="domains", largest_classes=200)
    config.augment.update(eval_crop=0.875, eval_stretch=True)
    if not variant:
        config.augment.policy = "autoaugment_imagenet"
    return config
