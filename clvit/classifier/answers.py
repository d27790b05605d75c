"""What a model says of one image, given what it is asked."""

import dataclasses
from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from clvit.classifier import thresholds
from clvit.classifier.predictor import Predictor
from clvit.errors import UserError
from clvit.heads import novelty


@dataclasses.dataclass(frozen=True)
class Prediction:
    """What a model says of an image.

    Attributes:
        label: The likeliest class. It is empty if unknown images were asked for, and this is one.
        probability: That of the likeliest class.
        top: The likeliest classes' probabilities, the likeliest first.
        novelty: How unlike all classes it is, if unknown images were asked for. Higher is stranger.
        candidates: The classes that are likely enough for the coverage, if one was asked for.
        path: The image's file, unless it was in memory.
        error: Why the image could not be read, if it could not. `label` and `top` are then empty,
            and `probability` is 0.
    """

    label: str
    probability: float
    top: dict[str, float]
    novelty: float | None = None
    candidates: list[str] | None = None
    path: str | None = dataclasses.field(default=None, compare=False)
    error: str | None = None

    def __repr__(self) -> str:
        shown = {
            "path": self.path,
            "label": self.label,
            "probability": round(self.probability, 4),
            "top": {name: round(p, 4) for name, p in self.top.items()}
            if len(self.top) > 1
            else None,
            "novelty": self.novelty and round(self.novelty, 4),
            "candidates": self.candidates,
            "error": self.error,
        }
        fields = (f"{name}={value!r}" for name, value in shown.items() if value is not None)
        return f"Prediction({', '.join(fields)})"


def unknown_rate(is_asked: bool, rate: float | None) -> float | None:
    """Returns the rate for `answerer`. Giving one asks for unknown images."""
    return thresholds.UNKNOWN_RATE if is_asked and rate is None else rate


def answerer(
    predictor: Predictor, top_k: int = 1, rate: float | None = None, coverage: float | None = None
) -> Callable[[Float[np.ndarray, " width"]], Prediction]:
    """Checks the question, and returns what answers it from an embedding.

    Args:
        predictor: The model.
        top_k: How many classes `top` holds.
        rate: The share of known images that may be called unknown. With None, no image is.
        coverage: The share of known images whose `candidates` are to hold their class.
    """
    if top_k < 1:
        raise UserError(f"top_k={top_k} will not do: it must be 1 or more.")
    limit = None if rate is None else predictor.threshold(rate)
    least = None if coverage is None else thresholds.of_probability(predictor.held_out, coverage)

    def answer(embedding: Float[np.ndarray, " width"]) -> Prediction:
        embeddings, names = embedding[None].astype(float), predictor.classes
        logits = predictor.logits(embeddings)
        shares = np.exp(logits[0] - logits.max())
        shares /= shares.sum()
        order = np.argsort(-shares, kind="stable")
        top = {names[place]: float(shares[place]) for place in order[:top_k]}
        label, strangeness, candidates = names[order[0]], None, None
        if limit is not None:
            strangeness = float(novelty.score(predictor.detector, embeddings, logits)[0])
            label = "" if strangeness > limit else label
        if least is not None:
            candidates = [names[place] for place in order[shares[order] >= least]]
        return Prediction(label, float(shares.max()), top, strangeness, candidates)

    return answer
