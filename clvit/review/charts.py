"""What a page draws of some scores: a confusion matrix in readable blocks, and reliability."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from clvit.classifier.scores import BINS, Scores
from clvit.data.sources import names

Counts = Mapping[tuple[int, int], int]  # How many images of a class got an answer.

BLOCK = 20  # The most classes in one.
_MOST_BLOCKS = 50
_SHADES = 4


@dataclasses.dataclass(frozen=True)
class Cell:
    """Of a confusion matrix. `anchor` names the place of its images on the page."""

    images: int
    title: str
    is_right: bool = False
    anchor: str | None = None


def anchor(label: int, answer: int) -> str:
    """Returns the id of the place on a page that shows this mistake."""
    return f"mistake-{label}-{answer}"


def blocks(counts: Counts, classes: int) -> list[list[int]]:
    """Groups the classes that are taken for one another, the block with most mistakes first.

    The commonest confusions are joined first, as in Kruskal's algorithm, while their group has
    room. Small groups then share a block. Of more than `BLOCK` classes, those that are in no
    mistake are in no block.
    """
    from scipy.cluster.hierarchy import DisjointSet

    if classes <= BLOCK:
        return [[*range(classes)]]
    between: collections.Counter[tuple[int, int]] = collections.Counter()
    for (label, answer), images in counts.items():
        if label != answer:
            between[min(label, answer), max(label, answer)] += images
    sets = DisjointSet(sorted({one for pair in between for one in pair}))
    members = {one: [one] for one in sets}  # In the order of joining, which keeps a pair close.
    mistakes = dict.fromkeys(sets, 0)
    for pair, images in sorted(between.items(), key=lambda item: (-item[1], item[0])):
        first, second = (sets[one] for one in pair)
        if first == second:
            mistakes[first] += images
        elif len(members[first]) + len(members[second]) <= BLOCK:
            sets.merge(first, second)
            members[sets[first]] = members.pop(first) + members.pop(second)
            mistakes[sets[first]] = mistakes.pop(first) + mistakes.pop(second) + images
    packed: list[list[int]] = []
    for root in sorted(members, key=lambda root: -mistakes[root]):
        if not packed or len(packed[-1]) + len(members[root]) > BLOCK:
            packed.append([])
        packed[-1] += members[root]
    return packed


def matrix(scores: Scores) -> dict[str, Any]:
    """Returns the blocks as rows of cells and, if they are not all, a picture of the whole."""
    counts = collections.Counter(zip(scores.truth.tolist(), scores.answers.tolist(), strict=True))
    answers: dict[int, collections.Counter[int]] = collections.defaultdict(collections.Counter)
    for (label, answer), images in counts.items():
        answers[label][answer] = images
    side = len(scores.classes)
    groups = blocks(counts, side)
    starts = np.cumsum([0, *map(len, groups)])
    shown = [
        {
            "start": start,
            "names": [scores.classes[one] for one in group],
            "rows": [_row(label, answers[label], group, scores.classes) for label in group],
        }
        for start, group in zip(starts, groups[:_MOST_BLOCKS], strict=False)
    ]
    order = [*dict.fromkeys([*(one for group in groups for one in group), *range(side)])]
    return {
        "side": side,
        "blocks": shown,
        "overview": _overview(answers, order) if side > BLOCK else None,
        "hidden_blocks": len(groups) - len(shown),
        "faultless": side - starts[-1],
    }


def reliability(scores: Scores) -> list[dict[str, float]]:
    """Returns each bin's mean confidence and its accuracy, with Wilson's 95% interval."""
    from scipy import stats

    found, is_right = [], scores.answers == scores.truth
    for place in range(BINS):
        if images := int((own := scores.bins == place).sum()):
            test = stats.binomtest(int(is_right[own].sum()), images)
            low, high = test.proportion_ci(method="wilson")
            measured = {"confidence": scores.confidence[own].mean(), "accuracy": test.statistic}
            found.append({"place": place, "images": images, "low": low, "high": high, **measured})
    return found


def _row(
    label: int, answers: collections.Counter[int], group: Sequence[int], classes: Sequence[str]
) -> dict[str, Any]:
    name = classes[label]
    others = [(one, images) for one, images in answers.most_common() if one not in group]
    rest = Cell(
        sum(images for _, images in others),
        f"{name} taken for {names.listed(f'{classes[one]} ({images})' for one, images in others)}",
        anchor=anchor(label, others[0][0]) if others else None,
    )
    cells = [
        Cell(answers[one], f"{name} taken for {classes[one]}", one == label, anchor(label, one))
        for one in group
    ]
    totals = {"images": answers.total(), "right": answers[label]}
    return {"name": name, "cells": cells, "rest": rest, **totals}


def _overview(
    answers: Mapping[int, collections.Counter[int]], order: Sequence[int]
) -> list[dict[str, Any]]:
    """Returns a dot for each cell that has images, as one SVG path a shade."""
    places = {one: place for place, one in enumerate(order)}
    dots = collections.defaultdict(list)
    for label, own in answers.items():
        total = own.total()
        for answer, images in own.items():
            shade = int(np.ceil(_SHADES * np.sqrt(images / total)))
            dots[label != answer, shade].append(f"M{places[answer]}.5 {places[label]}.5h0")
    return [
        {"is_right": not is_wrong, "opacity": shade / _SHADES, "path": "".join(path)}
        for (is_wrong, shade), path in sorted(dots.items())
    ]
