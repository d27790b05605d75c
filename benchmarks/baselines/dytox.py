"""DyTox's step in its last task, with the teacher."""

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.baselines import base, convit
from benchmarks.baselines.base import Weights, linear, norm, under
from benchmarks.cases import Inputs


class Step(base.Baseline):
    """Runs the class-attention block once for each task token, as the paper describes it."""

    def __init__(self, inputs: Inputs):
        super().__init__(inputs)
        self._old_tasks, self._first = int(inputs.context["task"]), int(inputs.context["first"])
        self._encode, self._read = map(self.compiled, (convit.encode, convit.read))
        self._teacher = under("teacher", self.context)
        self._heads = [*self._old_heads(self.weights), under("slot/head", self.weights)]
        self._teachers_heads = self._old_heads(self._teacher)

    def loss(self) -> Tensor:
        w, batch, old, first = self.weights, self.batch, self._old_tasks, self._first
        with torch.no_grad():
            patches = self._encode(self._teacher, self.spec, batch["image"])
            teacher_logits = self.read(
                self._teacher, self._teacher["readout/tokens"][:old], patches, None
            )
            teacher_logits = _logits(self._teachers_heads, teacher_logits)
        patches = self._encode(w, self.spec, batch["image"], batch["encoder_noise"])
        tokens = torch.cat([w["readout/tokens"][:old], w["slot/token"]])
        embeddings = self.read(w, tokens, patches, batch["readout_noise"])
        logits = _logits(self._heads, embeddings)
        divergence = _logits([under("slot/divergence", w)], embeddings[:, -1:])

        targets = functional.one_hot(batch["label"], logits.shape[1]).float()
        pooled = torch.cat([targets[:, :first].sum(1, keepdim=True), targets[:, first:]], 1)
        bce, old_share = functional.binary_cross_entropy_with_logits, first / logits.shape[1]
        ours, theirs = logits[:, :first].log_softmax(1), teacher_logits.softmax(1)
        distillation = functional.kl_div(ours, theirs, reduction="batchmean") / first
        return (
            (1 - old_share) * bce(logits, targets)
            + old_share * distillation
            + self.config["dytox.divergence_weight"] * bce(divergence, pooled)
        )

    def read(self, w: Weights, tokens: Tensor, patches: Tensor, noise: Tensor | None) -> Tensor:
        """Returns each token's embedding."""
        noises = [None] * len(tokens) if noise is None else noise.split(1, 1)
        passes = zip(tokens.split(1), noises, strict=True)
        return torch.cat([self._read(w, self.spec, t, patches, own)[0] for t, own in passes], 1)

    def _old_heads(self, weights: Weights) -> list[Weights]:
        parts = {
            path: w.chunk(self._old_tasks + 1, -1) for path, w in under("head", weights).items()
        }
        return [
            {path: own[task].contiguous() for path, own in parts.items()}
            for task in range(self._old_tasks)
        ]


class JointStep(Step):
    """Runs all task tokens in one masked pass, which DyTox offers as an option."""

    def read(self, w: Weights, tokens: Tensor, patches: Tensor, noise: Tensor | None) -> Tensor:
        return self._read(w, self.spec, tokens, patches, noise)[0]


def _logits(heads: list[Weights], embeddings: Tensor) -> Tensor:
    pairs = zip(heads, embeddings.unbind(1), strict=True)
    return torch.cat([linear(head, "linear", norm(head, "norm", own)) for head, own in pairs], 1)
