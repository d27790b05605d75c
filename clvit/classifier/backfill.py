"""Gives a model what it did not keep of its images, when it is shown them again.

A run, a model of format 1 and one without `heads.keep_features` lack paths and features.
"""

import logging
from collections.abc import Collection, Mapping

import numpy as np

from clvit.classifier import features, ledger, rows
from clvit.classifier.predictor import backbone_of
from clvit.classifier.rows import Mask
from clvit.classifier.saved import Trained
from clvit.data.examples import rank_in_class
from clvit.data.image_summary import look_at
from clvit.data.images.decoder import Decoding
from clvit.data.labelled import ImageRef
from clvit.heads.statistics import Features
from clvit.training import progress

log = logging.getLogger(__name__)

Present = Mapping[bytes, ImageRef]  # Learned images that are at hand, by their digest in the model.


def with_probes(model: Trained, present: Present) -> Trained:
    """Works out the features of enough of the `present` images to calibrate on their classes."""
    if model.has_trained or not present:  # Its statistics are of an earlier backbone's features.
        return model
    learned = model.state["learned"]
    at_hand = rows.chosen(learned, rows.are_among(learned["digests"], rows.as_digests(present)))
    at_hand = rows.chosen(at_hand, np.lexsort(at_hand["digests"].T))
    is_probe = rank_in_class(at_hand["labels"]) < features.quota(len(model.classes))
    return completed(model, present, rows.keys(at_hand["digests"][is_probe]))


def completed(model: Trained, present: Present, wanted: Collection[bytes]) -> Trained:
    """Adds the looks and the features that the `wanted` images lack. It needs calibrating then."""
    is_wanted = rows.are_among(model.state["learned"]["digests"], rows.as_digests(wanted))
    model = _with_looks(model, present, is_wanted)
    is_lacking = is_wanted & ~features.are_kept(model)
    if not is_lacking.any() or not model.head().is_closed_form:
        return model
    learned, state = model.state["learned"], model.state
    if not model.has_trained:
        lacking = rows.chosen(learned, is_lacking)
        inputs = _embedded(model, present, is_lacking)
        no = np.zeros(len(inputs), bool)
        state = features.added(state, inputs, lacking["labels"], lacking["digests"], no)
        return model.with_entries(features=state["features"])
    # The statistics hold what an earlier backbone made of the images, so only all can replace them.
    if not all(key in present for key in rows.keys(learned["digests"])):
        return model
    head, inputs = model.head(), _embedded(model, present, np.ones(len(is_wanted), bool))
    kept = state.get("features")
    unseen = kept["digests"][~kept["was_trained_on"]] if kept else learned["digests"][:0]
    was_trained_on = ~rows.are_among(learned["digests"], unseen)
    state = features.added({}, inputs, learned["labels"], learned["digests"], was_trained_on)
    statistics = {head.name: head.add(None, inputs, learned["labels"])}
    return model.with_entries(features=state["features"], statistics=statistics)


def _images(model: Trained, present: Present, which: Mask) -> list[ImageRef]:
    return [present[key] for key in rows.keys(model.state["learned"]["digests"][which])]


def _with_looks(model: Trained, present: Present, is_wanted: Mask) -> Trained:
    learned = model.state["learned"]
    has_look = learned["pixel_digests"].any(axis=1) if "pixel_digests" in learned else np.False_
    if not (is_lacking := is_wanted & ~has_look).any():
        return model
    looks = look_at(_images(model, present, is_lacking), Decoding.of(model.recipe()))
    digests, labels = learned["digests"][is_lacking], learned["labels"][is_lacking]
    seen = ledger.described(digests, labels, dict(zip(rows.keys(digests), looks, strict=True)))
    learned = dict(learned)
    for name in ("pixel_digests", "fingerprints"):
        blank = np.zeros((len(is_lacking), seen[name].shape[1]), seen[name].dtype)
        learned[name] = learned.get(name, blank).copy()
        learned[name][is_lacking] = seen[name]
    return model.with_entries(learned=learned)


def _embedded(model: Trained, present: Present, which: Mask) -> Features:
    images, backbone = _images(model, present, which), backbone_of(model)
    log.info("Working out the features of %s learned images again.", f"{len(images):,}")
    stream = backbone.stream(images, lambda i: backbone.transform.plain(i.read(backbone.decoding)))
    embeddings = [embedding for _, embedding in progress.counted(stream, len(images))]
    return model.head().inputs(np.stack(embeddings))
