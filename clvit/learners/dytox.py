"""DyTox: replay with a token and a head for each task, a divergence head and distillation.

A task's token and heads train in a "slot" beside the model's parameters and are then copied in, so
the earlier tasks' never meet the optimiser.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jaxtyping import Array, Float, PyTree

from clvit import heads
from clvit.data.streams import Batch, Sampling, seed_for
from clvit.data.tasks import Task
from clvit.errors import UserError
from clvit.learners import losses
from clvit.learners.base import Setup
from clvit.learners.replay import Replay
from clvit.models import classifier, convit
from clvit.models.classifier import Head, Logits
from clvit.models.layers import ClassAttention, Features, Seeds, Tokens, keep_first
from clvit.training.phase import Scalar, Stage, State, Terms


class ByHead(NamedTuple):
    """Logits or targets. The divergence head's are "any old class", then each new one."""

    classes: Logits
    divergence: Float[Array, "batch columns"] | None


class DyTox(Replay):
    """Learns each task with the model before it as a teacher, kept as the state's "teacher"."""

    def __init__(self, setup: Setup):
        _check(setup)
        model = classifier.with_task_tokens(setup.model, setup.task_sizes)
        super().__init__(dataclasses.replace(setup, model=model))
        self.options = setup.config.dytox
        self.trains_top = ("readout/block/*", "slot/*")
        self.trains = ("encoder/*", *self.trains_top)
        self.classification_loss = self._bce_and_divergence
        self._width, self._columns = model.head.width, max(setup.task_sizes)

    def prepare(self, task: Task) -> list[Stage]:
        return [functools.partial(self._open_slot, task)]

    def retain(self, task: Task) -> list[Stage]:
        return [functools.partial(self._close_slot, task), *super().retain(task)]

    def sampling(self, epochs: int, epoch_size: int, repeats: int = 1) -> Sampling:
        plain = super().sampling(epochs, epoch_size, repeats)
        return dataclasses.replace(plain, mixup=self.options.mixup)

    def herding_features(self, task: Task, features: np.ndarray) -> np.ndarray:
        return features[:, : (task.index + 1) * self._width]

    def teachers(self, state: State) -> dict[str, PyTree]:
        return {"teacher": state["teacher"]} if "teacher" in state else {}

    def teacher_pass(self, context: PyTree, batch: Batch) -> Batch:
        if "teacher" not in context:
            return {}
        teacher = self.setup.model.using(context["teacher"])
        return {"teacher_logits": teacher(batch["image"], context["first"])[0]}

    def objective(self, outputs: ByHead, context: PyTree, batch: Batch) -> tuple[Scalar, Terms]:
        terms = _bce_terms(outputs, self.targets(context, batch))
        old_share = 0.0
        if (taught := batch.get("teacher_logits")) is not None:
            terms["distillation"] = losses.logit_distillation(outputs.classes, taught)
            old_share = context["first"] / context["seen"]
        means = {name: losses.batch_mean(term, batch["weight"]) for name, term in terms.items()}
        weights = {
            "bce": 1 - old_share,
            "distillation": old_share,
            "divergence": self.options.divergence_weight,
        }
        return jnp.asarray(sum(weights[name] * mean for name, mean in means.items())), means

    def decode(
        self, params: PyTree, context: PyTree, tokens: Tokens, seeds: Seeds
    ) -> tuple[ByHead, ClassAttention]:
        whole = _with_slot(params, context) if "slot" in params else params
        return super().decode(whole, context, tokens, seeds)

    def outputs(self, params: PyTree, context: PyTree, features: Features) -> ByHead:
        logits = super().outputs(params, context, features)
        if "divergence" not in params.get("slot", {}):
            return ByHead(logits, None)
        newest = features.reshape(len(features), -1, self._width)[:, context["task"]]
        head = Head(self._width, 1 + self._columns, has_norm=True)
        divergence = head.bind({"params": params["slot"]["divergence"]})(newest)
        return ByHead(logits, keep_first(divergence, 1 + context["seen"] - context["first"]))

    def targets(self, context: PyTree, batch: Batch) -> ByHead:
        labels = jnp.arange(sum(self.setup.task_sizes))
        soft = jax.nn.one_hot(batch["label"], len(labels))
        if self.options.mixup:
            smoothing, share = self.setup.config.train.label_smoothing, batch["share"][:, None]
            soft = share * soft + (1 - share) * jax.nn.one_hot(batch["other_label"], len(labels))
            soft = (1 - smoothing) * soft + smoothing / context["seen"]
        column = jnp.maximum(labels - context["first"] + 1, 0)
        pooled = jnp.dot(soft, jax.nn.one_hot(column, 1 + self._columns), precision="highest")
        return ByHead(soft, pooled)

    def _bce_and_divergence(self, outputs: ByHead, targets: ByHead) -> Float[Array, " batch"]:
        terms = _bce_terms(outputs, targets)
        return terms["bce"] + self.options.divergence_weight * terms.get("divergence", 0)

    def _open_slot(self, task: Task, state: State) -> State:
        rng = np.random.default_rng(seed_for(self.setup.config.seed, task.index, "slot"))

        def head(columns: int) -> PyTree:
            norm = {"scale": np.ones(self._width, "f4"), "bias": np.zeros(self._width, "f4")}
            return {"norm": norm, "linear": classifier.fresh_linear(rng, self._width, columns)}

        token = rng.normal(0, 0.02, (1, self._width)).astype(np.float32)
        slot = {"token": token, "head": head(self._columns)}
        if task.index:
            slot["divergence"] = head(1 + self._columns)
            if self.options.distillation:
                state = state | {"teacher": state["params"]}
        return state | {"params": state["params"] | {"slot": slot}}

    def _close_slot(self, task: Task, state: State) -> State:
        params = jax.device_get(jax.jit(_with_slot)(state["params"], self.context(task)))
        del params["slot"]
        return {name: value for name, value in state.items() if name != "teacher"} | {
            "params": params
        }


def _check(setup: Setup) -> None:
    if not isinstance(setup.model.encoder, convit.Encoder):
        raise UserError(
            f"method={setup.config.method} needs ConViT's class attention. Clear model.weights, "
            "or choose replay or hc2d, which also run on a pretrained ViT."
        )
    if "refined" in heads.wanted(setup.config):
        raise UserError(
            "The refined head cannot start from DyTox's, which read a different token for each "
            "task. Choose concatenated, class_mean or discriminant."
        )


def _bce_terms(outputs: ByHead, targets: ByHead) -> dict[str, Float[Array, " batch"]]:
    terms = {"bce": losses.binary_cross_entropy(outputs.classes, targets.classes)}
    if outputs.divergence is not None and targets.divergence is not None:
        terms["divergence"] = losses.binary_cross_entropy(outputs.divergence, targets.divergence)
    return terms


def _with_slot(params: PyTree, context: PyTree) -> PyTree:
    """Returns `params` with the slot's token and head in their task's places."""
    flat = traverse_util.flatten_dict(params, sep="/")
    task, width = context["task"], flat["slot/token"].shape[1]
    place = functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=0)
    flat["readout/tokens"] = place(flat["readout/tokens"], flat["slot/token"], task)
    for path in ("head/norm/scale", "head/norm/bias"):
        flat[path] = place(flat[path], flat[f"slot/{path}"], task * width)
    for path in ("head/linear/kernel", "head/linear/bias"):
        own = flat[f"slot/{path}"]
        # The slot is as wide as the largest task, so it may overhang the last class.
        columns = context["first"] + jnp.arange(own.shape[-1])
        flat[path] = jnp.asarray(flat[path]).at[..., columns].set(own, mode="drop")
    return traverse_util.unflatten_dict(flat, sep="/")
