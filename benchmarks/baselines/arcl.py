"""ARCL's step: equation 5 on the attention tensors and their gradients, kept from the backward."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.baselines import base
from benchmarks.baselines.base import Weights, linear, norm, under
from benchmarks.cases import Inputs


class _Kept(NamedTuple):
    x: Tensor  # The normalised tokens.
    query: Tensor  # Already scaled.
    key: Tensor
    scores: Tensor
    attention: Tensor
    mixed: Tensor


class Step(base.Baseline):
    """Masks query rows, as the released reading does, for the whole batch at once."""

    def __init__(self, inputs: Inputs):
        super().__init__(inputs)
        self._first, self._seen = int(inputs.context["first"]), int(inputs.context["seen"])

    def loss(self) -> Tensor:
        spec, encoder = self.spec, under("encoder", self.weights)
        x = base.embed(encoder, self.batch["image"], spec["patch_size"])
        x = torch.cat([encoder["class_token"].expand(len(x), 1, -1), x], 1) + encoder["positions"]
        self._kept: dict[str, _Kept] = {}
        for name in (*(f"encoder/block{k}" for k in range(spec["depth"] - 1)), "readout/block"):
            x, self._kept[f"{name}/qkv_kernel"] = self._block(under(name, self.weights), x)
        features = norm(self.weights, "readout/norm", x[:, 0], spec["epsilon"])
        logits = linear(self.weights, "slot", features)[:, : self._seen - self._first]
        labels = self.batch["label"] - self._first
        return functional.cross_entropy(logits / self.config["train.temperature"], labels)

    @torch.no_grad()
    def update(self) -> None:
        clip, ratios = self.config["arcl.clip"], {}
        for path, mask in zip([*self._kept], self.context["masks"], strict=True):
            plain = self.trained[path].grad
            assert plain is not None
            ratio = _masked_gradient(self._kept.pop(path), mask) / plain
            ratios[path] = ratio.nan_to_num_(1).clamp_(-clip, clip)
        before = {path: self.trained[path].clone() for path in ratios}
        self.optimizer.step()
        for path, ratio in ratios.items():
            self.trained[path].copy_(before[path].lerp_(self.trained[path], ratio))

    def _block(self, w: Weights, x: Tensor) -> tuple[Tensor, _Kept]:
        normed = norm(w, "norm1", x, self.spec["epsilon"])
        qkv = functional.linear(normed, w["qkv_kernel"].T, w["qkv_bias"]).chunk(3, -1)
        query, key, value = (base.split_heads(part, self.spec["heads"]) for part in qkv)
        query = query * query.shape[-1] ** -0.5
        scores = query @ key.mT
        attention = scores.softmax(-1)
        mixed = attention @ value
        scores.retain_grad()
        mixed.retain_grad()
        x = x + linear(w, "out", base.join_heads(mixed))
        x = x + base.mlp(w, norm(w, "norm2", x, self.spec["epsilon"]))
        return x, _Kept(normed, query, key, scores, attention, mixed)


def _masked_gradient(kept: _Kept, mask: Tensor) -> Tensor:
    assert kept.scores.grad is not None and kept.mixed.grad is not None
    rows = mask[:, None].to(kept.key.dtype)
    of_scores = rows * kept.scores.grad
    of_query = of_scores @ kept.key * kept.key.shape[-1] ** -0.5
    of_key = of_scores.mT @ kept.query
    of_value = (rows * kept.attention.to(rows.dtype)).mT @ kept.mixed.grad
    of_qkv = torch.cat([*map(base.join_heads, (of_query, of_key, of_value))], -1)
    return kept.x.flatten(0, 1).to(rows.dtype).T @ of_qkv.flatten(0, 1)
