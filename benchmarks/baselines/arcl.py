"""ARCL's step, which applies equation 5 to attention tensors kept from the backward pass."""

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
    """Masks query rows, as the authors' released code does, for the whole batch at once."""

    def __init__(self, inputs: Inputs):
        super().__init__(inputs)
        self._first, self._seen = int(inputs.context["first"]), int(inputs.context["seen"])
        # A compiled function's inner tensors have no gradients, so a block is cut at those kept.
        self._score, self._mix, self._finish, self._ratio = map(
            self.compiled, (_score, _mix, _finish, _ratio)
        )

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
            kept = self._kept.pop(path)
            ratios[path] = self._ratio(kept, kept.scores.grad, kept.mixed.grad, mask, plain, clip)
        before = {path: self.trained[path].clone() for path in ratios}
        self.optimizer.step()
        for path, ratio in ratios.items():
            self.trained[path].copy_(before[path].lerp_(self.trained[path], ratio))

    def _block(self, w: Weights, x: Tensor) -> tuple[Tensor, _Kept]:
        epsilon = self.spec["epsilon"]
        normed, query, key, value, scores = self._score(w, x, self.spec["heads"], epsilon)
        attention, mixed = self._mix(scores, value)
        scores.retain_grad()
        mixed.retain_grad()
        return self._finish(w, x, mixed, epsilon), _Kept(
            normed, query, key, scores, attention, mixed
        )


def _score(w: Weights, x: Tensor, heads: int, epsilon: float) -> tuple[Tensor, ...]:
    normed = norm(w, "norm1", x, epsilon)
    qkv = functional.linear(normed, w["qkv_kernel"].T, w["qkv_bias"]).chunk(3, -1)
    query, key, value = (base.split_heads(part, heads) for part in qkv)
    query = query * query.shape[-1] ** -0.5
    return normed.detach(), query.detach(), key.detach(), value, query @ key.mT


def _mix(scores: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    attention = scores.softmax(-1)
    return attention.detach(), attention @ value


def _finish(w: Weights, x: Tensor, mixed: Tensor, epsilon: float) -> Tensor:
    x = x + linear(w, "out", base.join_heads(mixed))
    return x + base.mlp(w, norm(w, "norm2", x, epsilon))


def _ratio(
    kept: _Kept, of_scores: Tensor, of_mixed: Tensor, mask: Tensor, plain: Tensor, clip: float
) -> Tensor:
    rows = mask[:, None].to(kept.key.dtype)
    of_scores = rows * of_scores
    of_query = of_scores @ kept.key * kept.key.shape[-1] ** -0.5
    of_key = of_scores.mT @ kept.query
    of_value = (rows * kept.attention.to(rows.dtype)).mT @ of_mixed
    of_qkv = torch.cat([*map(base.join_heads, (of_query, of_key, of_value))], -1)
    masked = kept.x.flatten(0, 1).to(rows.dtype).T @ of_qkv.flatten(0, 1)
    return (masked / plain).nan_to_num_(1).clamp_(-clip, clip)
