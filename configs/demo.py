"""HC2D on the handwritten digits that scikit-learn ships: ten classes in five tasks.

    python main.py --config=configs/demo.py

It needs no download. docs/results.md has the measured time and score.
"""

from ml_collections import ConfigDict

from clvit.config import default_config

NEXT_STEPS = {
    "See the same model forget, with no memory and no HC2D": (
        "--config=demo --config.method=finetune --workdir=runs/demo-finetune"
    ),
    "Learn all of CIFAR-100 on a CPU": "--config=hc2d_cifar:cpu",
}


def get_config() -> ConfigDict:
    config = default_config()
    config.batch_size = 32
    config.checkpoint_seconds = 30
    config.data.update(source="digits", num_tasks=5)
    config.augment.update(padding=0, flip=False, policy="none")
    config.model.update(
        image_size=8, patch_size=2, width=48, heads=4, depth=1, mlp_ratio=2, drop_path=0
    )
    config.model.update(mean=(0.3, 0.3, 0.3), std=(0.38, 0.38, 0.38))
    config.train.update(
        epochs=20,
        learning_rate=2e-3,
        schedule="cosine",
        warmup_epochs=2,
        weight_decay=0.05,
        repeats=1,
    )
    config.memory.size = 200
    config.hc2d.views = 1
    config.hc2d.separate.update(epochs=5, learning_rate=config.train.learning_rate)
    config.hc2d.consolidate.update(epochs=5, learning_rate=3e-4)  # For the other placements.
    config.balance.update(epochs=5, learning_rate=3e-4, schedule="cosine", views=1)
    return config
