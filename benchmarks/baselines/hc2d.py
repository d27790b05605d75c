"""HC2D's Phase II on Base, with the student and both teachers as whole models."""

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.baselines import base, convit
from benchmarks.baselines.base import Weights, linear, norm, under

_EPSILON = 1e-8


class Step(base.Baseline):
    """The encoder is frozen, so no graph is kept for it."""

    def loss(self) -> Tensor:
        config, w = self.config, self.weights
        with torch.no_grad():
            snapshot = self._run(under("snapshot", self.context))[1]
            hippocampal = self._run(under("hippocampal", self.context))[1]
            ranked, order = hippocampal.sort(-1, descending=True)
            is_needed = ranked.cumsum(-1) - ranked < config["hc2d.anchor_mass"]
            anchor = is_needed.scatter(-1, order, is_needed)
        embedding, student = self._run(w, self.batch["readout_noise"])
        logits = linear(w, "head/linear", norm(w, "head/norm", norm(w, "readout/norm", embedding)))
        classification = functional.cross_entropy(
            logits, self.batch["label"], label_smoothing=config["train.label_smoothing"]
        )
        positive = _kl_terms(snapshot, student).sum(-1).mean()
        ours, theirs = _normalised(student * anchor), _normalised(hippocampal * anchor)
        asymmetric = (_kl_terms(theirs, ours) * (ours < theirs)).sum(-1).mean()
        return (
            classification
            + config["hc2d.lambda_pos"] * positive
            + config["hc2d.lambda_neg"] * asymmetric
        )

    def _run(self, w: Weights, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        patches = convit.encode(w, self.spec, self.batch["image"])
        embedding, attention = convit.read(w, self.spec, w["readout/token"], patches, noise)
        return embedding[:, 0], _normalised(attention[:, :, 0, 1:])


def _normalised(rows: Tensor) -> Tensor:
    return rows / (rows.sum(-1, keepdim=True) + _EPSILON)


def _kl_terms(teacher: Tensor, student: Tensor) -> Tensor:
    return teacher * ((teacher + _EPSILON).log() - (student + _EPSILON).log())
