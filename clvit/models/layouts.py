"""The checkpoint code that pretrained families share: tensor names, sizes and positions."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, PyTree

from clvit.errors import UserError
from clvit.models import vit
from clvit.models.checkpoint import Checkpoint, Link

Grid = Float[np.ndarray, "side side width"]
Resized = Float[np.ndarray, "new_side new_side width"]
Resize = Callable[[Grid, int], Resized]


def antialiased_bicubic(grid: Grid, side: int) -> Resized:
    """Resizes a grid of position embeddings bicubically, with antialiasing."""
    return np.asarray(jax.image.resize(grid, (side, side, grid.shape[-1]), "cubic"))


def bicubic(grid: Grid, side: int) -> Resized:
    """Resizes a grid by PyTorch's bicubic, which JAX lacks: a = -0.75 and no antialiasing."""
    centres = (np.arange(side) + 0.5) * len(grid) / side - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    x, a = np.abs(centres[:, None] - taps), -0.75
    weights = np.where(x <= 1, ((a + 2) * x - (a + 3)) * x**2 + 1, a * (((x - 5) * x + 8) * x - 4))
    matrix = np.einsum("nt,nto->no", weights, np.eye(len(grid))[taps.clip(0, len(grid) - 1)])
    return np.einsum("ij,kl,jlw->ikw", matrix, matrix, grid, optimize=True).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Layout:
    """A checkpoint's tensor names. Those from `norm1` on are relative to "BLOCK.NUMBER.".

    `qkv` and `up` each name one matrix, or several that clvit concatenates.
    """

    embed: str
    norm: str
    block: str
    norm1: str
    qkv: tuple[str, ...]
    out: str
    norm2: str
    up: tuple[str, ...]
    down: str
    scales: tuple[str, str] = ("layer_scale1.lambda1", "layer_scale2.lambda1")

    def links(self, spec: vit.Spec) -> Iterator[Link]:
        """Yields the links of the patch map, the blocks and the final norm."""
        width, patch = spec.width, spec.patch_size
        embed = (f"{self.embed}.weight",), (width, 3, patch, patch), "w c p q -> (p q c) w"
        yield Link("encoder/embed/kernel", *embed)
        if not spec.pre_norm:
            yield Link("encoder/embed/bias", (f"{self.embed}.bias",), (width,))
        for layer, path in enumerate(spec.blocks):
            at = f"{self.block}.{layer}."
            qkv, up = ([at + name for name in names] for names in (self.qkv, self.up))
            yield from norm(f"{path}/norm1", at + self.norm1, width)
            yield from dense(f"{path}/qkv_", qkv, width, 3 * width)
            yield from dense(f"{path}/out/", [at + self.out], width, width)
            yield from norm(f"{path}/norm2", at + self.norm2, width)
            yield from dense(f"{path}/mlp/up/", up, width, spec.hidden * (1 + spec.gated))
            yield from dense(f"{path}/mlp/down/", [at + self.down], spec.hidden, width)
            for number, name in enumerate(self.scales if spec.layer_scale else (), start=1):
                yield Link(f"{path}/scale{number}", (at + name,), (width,))
        yield from norm("readout/norm", self.norm, width)

    def sizes(self, checkpoint: Checkpoint, epsilon: float, **defaults: Any) -> dict[str, Any]:
        """Returns most of a `vit.Spec`. An older config leaves out what equals its default."""
        usual = {"num_attention_heads": 12, "num_hidden_layers": 12, "hidden_act": "gelu"}
        config: dict[str, Any] = usual | defaults | checkpoint.config
        width, _, _, patch_size = checkpoint.shape(f"{self.embed}.weight", 4)
        if config["hidden_act"] not in vit.ACTIVATIONS:
            raise checkpoint.refusal(f"uses the activation {config['hidden_act']}")
        if width % (heads := config["num_attention_heads"]):
            raise checkpoint.refusal(f"has {heads} heads, which do not divide its width, {width}")
        if len(set(np.ravel(config.get("image_size", 0)))) > 1:
            raise checkpoint.refusal(f"takes images that are not square, {config['image_size']}")
        return {
            "patch_size": patch_size,
            "width": width,
            "heads": heads,
            "depth": config["num_hidden_layers"],
            "hidden": checkpoint.shape(f"{self.block}.0.{self.down}.weight", 2)[1],
            "activation": config["hidden_act"],
            "epsilon": config.get("layer_norm_eps", epsilon),
        }


def norm(path: str, name: str, width: int) -> Iterator[Link]:
    """Yields a layer norm's links."""
    yield Link(f"{path}/scale", (f"{name}.weight",), (width,))
    yield Link(f"{path}/bias", (f"{name}.bias",), (width,))


def dense(prefix: str, names: list[str], inputs: int, outputs: int) -> Iterator[Link]:
    """Yields the links of `prefix` + "kernel" and "bias". `names` share the `outputs` equally."""
    each = outputs // len(names)
    weights, biases = (tuple(f"{name}.{part}" for name in names) for part in ("weight", "bias"))
    yield Link(f"{prefix}kernel", weights, (each, inputs), "o i -> i o")
    yield Link(f"{prefix}bias", biases, (each,))


def config_of(spec: vit.Spec, image_size: int) -> dict[str, Any]:
    """Returns the config that `Layout.sizes` reads, except the MLP's width, whose key varies."""
    return {
        "image_size": image_size,
        "patch_size": spec.patch_size,
        "hidden_size": spec.width,
        "num_attention_heads": spec.heads,
        "num_hidden_layers": spec.depth,
        "hidden_act": spec.activation,
        "layer_norm_eps": spec.epsilon,
    }


def patches_per_side(checkpoint: Checkpoint, spec: vit.Spec, image_size: int) -> int:
    """Returns how many patches lie along an image's side."""
    if image_size % spec.patch_size:
        raise UserError(
            f"model.image_size={image_size} must be a multiple of {spec.patch_size}, "
            f"the patch size of {checkpoint.source}."
        )
    return image_size // spec.patch_size


def stored_side(checkpoint: Checkpoint, name: str, axes: int) -> int:
    """Returns the side of the patch grid in the position tensor `name`, ignoring a class token."""
    return math.isqrt(checkpoint.shape(name, axes)[-2])


def resized(params: PyTree, side: int, resize: Resize) -> PyTree:
    """Returns `params` with positions for `side` by `side` patches."""
    stored, leading = params["encoder"]["positions"], int("class_token" in params["encoder"])
    if (old_side := math.isqrt(len(stored) - leading)) == side:
        return params
    grid = resize(stored[leading:].reshape(old_side, old_side, -1), side)
    rows = np.vstack([stored[:leading], grid.reshape(side**2, -1)])
    return params | {"encoder": params["encoder"] | {"positions": rows}}
