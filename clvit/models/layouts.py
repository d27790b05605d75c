"""How transformers and timm name a ViT's tensors, and where each goes in ours."""

import dataclasses
import fnmatch
from collections.abc import Callable, Mapping
from typing import Any

import einops
import jax
import numpy as np
from jaxtyping import Float, PyTree

from clvit.errors import UserError
from clvit.models import vit

Grid = Float[np.ndarray, "side side width"]
Resized = Float[np.ndarray, "new_side new_side width"]


def _resize_as_timm(grid: Grid, side: int) -> Resized:
    """Bicubic with antialiasing."""
    return np.asarray(jax.image.resize(grid, (side, side, grid.shape[-1]), "cubic"))


def _resize_as_transformers(grid: Grid, side: int) -> Resized:
    """PyTorch's plain bicubic, which JAX lacks: a = -0.75, no antialiasing, edges repeated."""
    centres = (np.arange(side) + 0.5) * len(grid) / side - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    x, a = np.abs(centres[:, None] - taps), -0.75
    weights = np.where(x <= 1, ((a + 2) * x - (a + 3)) * x**2 + 1, a * (((x - 5) * x + 8) * x - 4))
    matrix = np.einsum("nt,nto->no", weights, np.eye(len(grid))[taps.clip(0, len(grid) - 1)])
    return np.einsum("ij,kl,jlw->ikw", matrix, matrix, grid, optimize=True).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Layout:
    """Tensor names. Those from `norm1` to `scales` follow `block` and the block's number."""

    class_token: str
    positions: str
    embed: str
    block: str
    norm1: str
    qkv: tuple[str, ...]
    out: str
    norm2: str
    up: str
    down: str
    scales: tuple[str, str]
    norm: str
    unused: tuple[str, ...]  # Patterns of what serves only pretraining or the old classes.
    resize: Callable[[Grid, int], Resized]


TRANSFORMERS_VIT = Layout(
    class_token="embeddings.cls_token",
    positions="embeddings.position_embeddings",
    embed="embeddings.patch_embeddings.projection",
    block="encoder.layer",
    norm1="layernorm_before",
    qkv=tuple(f"attention.attention.{name}" for name in ("query", "key", "value")),
    out="attention.output.dense",
    norm2="layernorm_after",
    up="intermediate.dense",
    down="output.dense",
    scales=("layer_scale1.lambda1", "layer_scale2.lambda1"),
    norm="layernorm",
    unused=("pooler.dense.*", "classifier.*", "embeddings.mask_token"),
    resize=_resize_as_transformers,
)
TRANSFORMERS_DINOV2 = dataclasses.replace(
    TRANSFORMERS_VIT, norm1="norm1", norm2="norm2", up="mlp.fc1", down="mlp.fc2"
)
TIMM = Layout(
    class_token="cls_token",
    positions="pos_embed",
    embed="patch_embed.proj",
    block="blocks",
    norm1="norm1",
    qkv=("attn.qkv",),
    out="attn.proj",
    norm2="norm2",
    up="mlp.fc1",
    down="mlp.fc2",
    scales=("ls1.gamma", "ls2.gamma"),
    norm="norm",
    unused=("head.*", "pre_logits.*", "mask_token", "masked_embed"),
    resize=_resize_as_timm,
)


class Tensors:
    """A checkpoint's tensors, each handed out once, so that those left over can be named."""

    def __init__(self, tensors: Mapping[str, np.ndarray], source: str):
        # A transformers classifier keeps its backbone under one of these names.
        self.left = {
            name.removeprefix("vit.").removeprefix("dinov2."): value
            for name, value in tensors.items()
        }
        self._source = source

    def shape(self, name: str) -> tuple[int, ...]:
        """Returns a tensor's shape, and leaves it in place."""
        if name not in self.left:
            raise self.refusal(f"lacks the tensor {name}")
        return self.left[name].shape

    def take(self, name: str, *shape: int) -> np.ndarray:
        """Removes and returns a tensor, which must have `shape`."""
        if self.shape(name) != shape:
            raise self.refusal(f"has {name} in the shape {self.shape(name)}, not {shape}")
        return self.left.pop(name).astype(np.float32, copy=False)

    def refusal(self, problem: str) -> UserError:
        """Returns the error for a checkpoint with `problem`."""
        return UserError(
            f"{self._source} {problem}.\nmodel.weights takes a whole ViT, DINO or DINOv2 from "
            "transformers, or a plain ViT from timm."
        )


def convert(tensors: Tensors, layout: Layout, spec: vit.Spec, side: int, qkv_bias: bool) -> PyTree:
    """Returns the encoder's and the readout's parameters, for `side` by `side` patches."""
    width, patch = spec.width, spec.patch_size

    def norm(name: str) -> dict[str, np.ndarray]:
        return {
            "scale": tensors.take(f"{name}.weight", width),
            "bias": tensors.take(f"{name}.bias", width),
        }

    def dense(name: str, inputs: int, outputs: int, has_bias: bool = True) -> dict[str, np.ndarray]:
        kernel = np.ascontiguousarray(tensors.take(f"{name}.weight", outputs, inputs).T)
        bias = tensors.take(f"{name}.bias", outputs) if has_bias else np.zeros(outputs, np.float32)
        return {"kernel": kernel, "bias": bias}

    def block(layer: int) -> dict[str, Any]:
        at = f"{layout.block}.{layer}."
        qkv = [
            dense(at + name, width, 3 * width // len(layout.qkv), qkv_bias) for name in layout.qkv
        ]
        scales = enumerate(layout.scales if spec.layer_scale else (), start=1)
        return {
            "norm1": norm(at + layout.norm1),
            "qkv_kernel": np.hstack([part["kernel"] for part in qkv]),
            "qkv_bias": np.hstack([part["bias"] for part in qkv]),
            "out": dense(at + layout.out, width, width),
            "norm2": norm(at + layout.norm2),
            "mlp": {
                "up": dense(at + layout.up, width, spec.hidden),
                "down": dense(at + layout.down, spec.hidden, width),
            },
            **{f"scale{number}": tensors.take(at + name, width) for number, name in scales},
        }

    old_side = round((tensors.shape(layout.positions)[-2] - 1) ** 0.5)
    positions = tensors.take(layout.positions, 1, 1 + old_side**2, width)[0]
    if side != old_side:
        grid = layout.resize(positions[1:].reshape(old_side, old_side, width), side)
        positions = np.vstack([positions[:1], grid.reshape(-1, width)])
    embed = tensors.take(f"{layout.embed}.weight", width, 3, patch, patch)
    encoder = {
        "embed": {
            "kernel": einops.rearrange(embed, "w c p q -> (p q c) w"),
            "bias": tensors.take(f"{layout.embed}.bias", width),
        },
        "class_token": tensors.take(layout.class_token, 1, 1, width).ravel(),
        "positions": positions,
        **{f"block{layer}": block(layer) for layer in range(spec.depth - 1)},
    }
    readout = {"block": block(spec.depth - 1), "norm": norm(layout.norm)}
    unexpected = [
        name
        for name in sorted(tensors.left)
        if not any(fnmatch.fnmatch(name, p) for p in layout.unused)
    ]
    if unexpected:
        more = f" and {len(unexpected) - 3} more" if len(unexpected) > 3 else ""
        raise tensors.refusal(f"has unexpected tensors: {', '.join(unexpected[:3])}{more}")
    return {"encoder": encoder, "readout": readout}
