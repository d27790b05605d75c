"""ConViT's encoder and its class-attention block. `noise` decides drop-path; None turns it off."""

import math
from typing import Any

import torch
from torch import Tensor

from benchmarks.baselines import base
from benchmarks.baselines.base import Weights, join_heads, linear, norm, split_heads, under

Spec = dict[str, Any]


def encode(weights: Weights, spec: Spec, images: Tensor, noise: Tensor | None = None) -> Tensor:
    """Runs the GPSA blocks. `noise` is [batch, blocks, 2]."""
    encoder = under("encoder", weights)
    x = base.embed(encoder, images, spec["patch_size"]) + encoder["positions"]
    places, side = torch.arange(x.shape[1], device=x.device), math.isqrt(x.shape[1])
    dx, dy = (line[None] - line[:, None] for line in (places % side, places // side))
    offsets = torch.stack([dx, dy, dx**2 + dy**2], -1).float()
    for index in range(spec["depth"]):
        w = under(f"block{index}", encoder)
        mixed = _gated_attention(under("attend", w), spec, norm(w, "norm1", x), offsets)
        own = None if noise is None else noise[:, index, None]
        x = _finish(w, x, mixed, own, spec["drop_path"] * index / spec["depth"])
    return x


def read(
    weights: Weights, spec: Spec, tokens: Tensor, patches: Tensor, noise: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the class `tokens`' embeddings and their attention. `noise` is [batch, tokens, 2]."""
    w, count = under("readout/block", weights), len(tokens)
    tokens = tokens.expand(len(patches), -1, -1)
    z = norm(w, "norm1", torch.cat([tokens, patches], 1))
    query, key, value = (
        split_heads(x @ w[f"attend/{name}"], spec["heads"])
        for name, x in (("query", z[:, :count]), ("key", z), ("value", z))
    )
    scores = query * query.shape[-1] ** -0.5 @ key.mT
    if count > 1:  # No token sees another.
        is_hidden = ~torch.eye(count, z.shape[1], dtype=torch.bool, device=z.device)
        is_hidden[:, count:] = False
        scores = scores.masked_fill(is_hidden, -math.inf)
    attention = scores.softmax(-1)
    mixed = linear(w, "attend/out", join_heads(attention @ value))
    return _finish(w, tokens, mixed, noise, spec["drop_path"]), attention


def _gated_attention(w: Weights, spec: Spec, z: Tensor, offsets: Tensor) -> Tensor:
    query, key, value = (
        split_heads(linear(w, name, z), spec["heads"]) for name in ("query", "key", "value")
    )
    by_content = (query * query.shape[-1] ** -0.5 @ key.mT).softmax(-1)
    by_position = linear(w, "position", offsets).permute(2, 0, 1).softmax(-1)  # Once a batch.
    gate = w["gate"].sigmoid()[:, None, None]
    return linear(w, "out", join_heads(((1 - gate) * by_content + gate * by_position) @ value))


def _finish(w: Weights, x: Tensor, mixed: Tensor, noise: Tensor | None, rate: float) -> Tensor:
    """Adds the attention's and the MLP's branches."""
    if noise is None or not rate:
        x = x + mixed
        return x + base.mlp(w, norm(w, "norm2", x))
    kept = (noise >= rate) / (1 - rate)
    x = x + mixed * kept[..., :1]
    return x + base.mlp(w, norm(w, "norm2", x)) * kept[..., 1:]
