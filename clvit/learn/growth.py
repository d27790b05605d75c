"""Makes room in a trained model's parameters for more classes."""

import numpy as np
from flax import traverse_util
from jaxtyping import PyTree

from clvit.data.streams import seed_for
from clvit.models import classifier, networks
from clvit.models.classifier import Classifier
from clvit.models.families import convit_bank


def grown(params: PyTree, model: Classifier, seed: int) -> PyTree:
    """Returns `params` with what more `model` has: columns, task tokens or backbones."""
    if isinstance(model.encoder.spec, convit_bank.Spec):
        params = convit_bank.grown(params, model.encoder.spec)
    flat, network = traverse_util.flatten_dict(params, sep="/"), networks.describe(model)
    width, columns = flat["head/linear/kernel"].shape
    rng = np.random.default_rng(seed_for(seed, columns, "growth"))
    for name, new in classifier.fresh_linear(rng, width, network.columns).items():
        path = f"head/linear/{name}"
        flat[path] = np.concatenate([flat[path], new[..., columns:]], axis=-1)
    if tokens := len(network.task_tokens):  # DyTox draws their values when their task begins.
        missing = tokens - len(flat["readout/tokens"])
        flat["readout/tokens"] = np.pad(flat["readout/tokens"], ((0, missing), (0, 0)))
        for path in ("head/norm/scale", "head/norm/bias"):
            flat[path] = np.pad(flat[path], (0, missing * width))
    return traverse_util.unflatten_dict(flat, sep="/")
