"""The floating-point operations of the matrix products that our steps need, for one image.

Work that is done once a batch, and everything elementwise, is left out.
"""

from typing import Any

from ml_collections import ConfigDict

from clvit.models.networks import Network


def per_image(config: ConfigDict, network: Network) -> float:
    """Counts a step of the method's heaviest phase: for HC2D, Phase II under "only"."""
    spec = network["spec"]
    patches = (network["image_size"] // spec["patch_size"]) ** 2
    embed = 2 * patches * 3 * spec["patch_size"] ** 2 * spec["width"]
    if network["kind"] == "vit":
        return embed + _vit(spec, patches + 1, is_masked=config.method == "arcl")
    width, hidden = spec["width"], spec["mlp_ratio"] * spec["width"]
    blocks = spec["depth"] * 4 * patches * width * (2 * width + hidden + patches)
    scores = 2 * spec["heads"] * patches * width  # Of one class token. Pooling costs the same.
    token = 2 * scores + 4 * width * (width + hidden)
    if config.method == "dytox":  # The teacher has one token fewer.
        tasks = len(network["task_tokens"])
        return 3 * embed + 4 * blocks + (4 * tasks - 1) * token
    share = config.hc2d.views / config.hc2d.consolidate.epochs or 1
    # The patches' gradient is needed even here, for the norm before the attention.
    return share * (embed + blocks + scores) + scores + 3 * token


def _vit(spec: dict[str, Any], tokens: int, is_masked: bool) -> float:
    """Only Wq, Wk and Wv get gradients, and only the class token goes through the last block."""
    width = spec["width"]
    projection, product = 2 * tokens * width**2, 2 * tokens**2 * width
    rest = projection + 4 * tokens * width * spec["hidden"]  # The output matrix and the MLP.
    gradients = 2 if is_masked else 1
    block = 2 * rest + 3 * projection * (2 + gradients) + product * (4 + 2 * gradients)
    last = 2 * projection * (2 + gradients)
    return (spec["depth"] - 1) * block + last - 3 * projection  # Nothing flows below the first.
