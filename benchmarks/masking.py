"""Checks `explain` by masking: python -m benchmarks.masking MODEL_DIR FOLDER

It paints a fifth of each image's patches in the image's mean colour, and measures how far the odds
of the answer fall.
"""

import argparse
import collections
from pathlib import Path

import numpy as np
from scipy import ndimage, special, stats

from clvit.api.loading import open_model
from clvit.classifier import image_files
from clvit.review.evidence import Evidence

_MASKED = 0.2


def main() -> None:
    """Prints the fall for each way to choose the patches."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    predictor, _ = open_model(arguments.model)
    backbone, weigh, rng = predictor.backbone, Evidence(predictor), np.random.default_rng(0)
    falls = collections.defaultdict(list)
    for path, embedding in [*image_files.embeddings(predictor, [arguments.folder])]:
        pixels, answer = backbone.pixels(path), int(predictor.logits(embedding[None]).argmax())
        evidence, attention = weigh.of(pixels, embedding, predictor.classes[answer])
        ways = {"evidence": evidence, "attention": attention, "random": rng.random(evidence.shape)}
        # Evidence comes in clumps, which may do more harm than as many scattered patches.
        ways["random clumps"] = ndimage.gaussian_filter(rng.random(evidence.shape), 1)
        block, masked = np.ones((len(pixels) // len(evidence),) * 2 + (1,), bool), []
        for weights in ways.values():
            is_masked = np.kron((weights > np.quantile(weights, 1 - _MASKED))[..., None], block)
            masked.append(np.where(is_masked, pixels.mean(axis=(0, 1)).astype(np.uint8), pixels))
        others = [one for _, one in backbone.stream(masked, lambda same: same)]
        logits = predictor.logits(np.stack([embedding, *others]))
        odds = logits[:, answer] - special.logsumexp(np.delete(logits, answer, axis=1), axis=1)
        for name, after in zip(ways, odds[1:], strict=True):
            falls[name].append(odds[0] - after)
    for name, own in falls.items():
        line = f"{name}: the log-odds fall by {np.mean(own):.2f} ± {stats.sem(own):.2f}"
        beaten = np.greater(falls["evidence"], own).sum()
        print(f"{line}. The evidence does more on {beaten} of {len(own)} images.")


if __name__ == "__main__":
    main()
