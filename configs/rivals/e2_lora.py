"""E²-LoRA (arXiv 2605.27482): tasks divide each layer's ranks, and the head is aligned.

    python main.py --config=configs/rivals/e2_lora.py        # the published recipe, on ViT-B/16
    python main.py --config=configs/rivals/e2_lora.py:cpu    # as arcl_cifar:cpu
    python main.py --config=configs/rivals/e2_lora.py:quick  # as arcl_cifar:quick

Its authors' code takes the principal axes from one batch. Here they come from all of a task's
images and stay inside its own directions, so that tasks stay orthogonal. Alignment adds 1e-4 I to
each covariance, as SLCA does, where that code adds 2e-4 I.
"""

from ml_collections import ConfigDict

from clvit.config.protocols import trained_on_cifar

VARIANTS = ("cpu", "quick")


def get_config(variant: str = "") -> ConfigDict:
    config = trained_on_cifar(variant, epochs=5, batch_size=64, schedule="step")
    config.update(method="e2_lora", head="aligned")
    config.heads.update(align_epochs=3, align_norm=0)
    config.train.update(optimizer="sgd", learning_rate=5e-4, head_rate_factor=20)
    config.train.weight_decay = 5e-4
    return config
