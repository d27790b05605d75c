"""DyTox: replay with a token and a head for each task, a divergence head and distillation."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from clvit.data.streams import Batch, Sampling, seed_for
from clvit.data.tasks import Task
from clvit.errors import UserError
from clvit.learners import losses, slots
from clvit.learners.base import Setup
from clvit.learners.distilling import WithTeacher
from clvit.learners.replay import Replay
from clvit.learners.slots import Place
from clvit.models import classifier, task_tokens
from clvit.models.classifier import Classifier, Head, Logits
from clvit.models.layers import ClassAttention, Features, Seeds, Tokens, keep_first
from clvit.training.phase import Scalar, Stage, State, Terms, Update

# A step computes 10, 30, 90, ... task tokens, because each distinct number needs a compilation.
_FEWEST_TOKENS, _GROWTH = 10, 3


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Tokens:
    """How many task tokens a step computes. In a context it is static, and not an array."""

    count: int


class ByHead(NamedTuple):
    """Logits or targets of both heads. Divergence column 0 is "any old class"; the rest are new."""

    classes: Logits
    divergence: Float[Array, "batch columns"] | None


class DyTox(WithTeacher, Replay):
    """Learns each task with the model before it as a teacher, kept as the state's "teacher"."""

    def __init__(self, setup: Setup):
        _check(setup)
        model = classifier.with_task_tokens(setup.model, setup.task_sizes)
        super().__init__(dataclasses.replace(setup, model=model))
        self.options = setup.config.dytox
        self.trains_top = ("readout/block/*", slots.PARAMETERS)
        self.trains = ("encoder/*", *self.trains_top)
        self.classification_loss = self._bce_and_divergence
        self._width, self._columns = model.head.width, max(setup.task_sizes)

    def prepare(self, task: Task) -> list[Stage]:
        return [Update("open slot", functools.partial(self._open_slot, task))]

    def retain(self, task: Task) -> list[Stage]:
        close = Update("close slot", functools.partial(self._close_slot, task))
        return [close, *super().retain(task)]

    def sampling(self, epochs: int, epoch_size: int, repeats: int = 1) -> Sampling:
        plain = super().sampling(epochs, epoch_size, repeats)
        return dataclasses.replace(plain, mixup=self.options.mixup)

    def context(self, task: Task) -> dict[str, Any]:
        count = _FEWEST_TOKENS
        while count <= task.index:
            count *= _GROWTH
        fewer = {"tokens": _Tokens(count)} if count < len(self.setup.task_sizes) else {}
        return super().context(task) | fewer

    def class_tokens(self, context: PyTree) -> int:
        return context["tokens"].count if "tokens" in context else super().class_tokens(context)

    def teacher_pass(self, context: PyTree, batch: Batch) -> Batch:
        if "teacher" not in context:
            return {}
        logits, _ = self._so_far(context["teacher"], context)(batch["image"], context["first"])
        return {"teacher_logits": self._for_all_classes(logits)}

    def herding_features(self, task: Task, features: np.ndarray) -> np.ndarray:
        return features[:, : (task.index + 1) * self._width]

    def objective(self, outputs: ByHead, context: PyTree, batch: Batch) -> tuple[Scalar, Terms]:
        terms = _bce_terms(outputs, self.targets(context, batch))
        old_share = 0.0
        if (teacher_logits := batch.get("teacher_logits")) is not None:
            terms["distillation"] = losses.logit_distillation(outputs.classes, teacher_logits)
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
        whole = slots.filled_in(params, self._places(context)) if "slot" in params else params
        features, attention = self._so_far(whole, context).readout(tokens, seeds)
        return self.outputs(whole, context, features), attention

    def outputs(self, params: PyTree, context: PyTree, features: Features) -> ByHead:
        logits = self._so_far(params, context).head(features)
        logits = self._for_all_classes(keep_first(logits, context["seen"]))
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

    def _so_far(self, params: PyTree, context: PyTree) -> Classifier:
        """Returns the bound model, cut down to the task tokens and heads that the step computes."""
        sizes = self.setup.task_sizes[: self.class_tokens(context)]
        model = classifier.with_task_tokens(self.setup.model, sizes)
        return model.using(task_tokens.of_first_tasks(params, sizes))

    def _for_all_classes(self, logits: Logits) -> Logits:
        missing = sum(self.setup.task_sizes) - logits.shape[1]
        return jnp.pad(logits, ((0, 0), (0, missing)), constant_values=-jnp.inf)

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
        return slots.opened(state, slot)

    def _close_slot(self, task: Task, state: State) -> State:
        state = slots.closed(state, self._places(self.context(task)))
        return {name: entry for name, entry in state.items() if name != "teacher"}

    def _places(self, context: PyTree) -> dict[str, Place]:
        task, first = context["task"], context["first"]
        norm = ("head/norm/scale", "head/norm/bias")
        return {
            "token": Place("readout/tokens", task),
            **{path: Place(path, task * self._width) for path in norm},
            **slots.head_columns("head/linear/", first, context["seen"] - first),
        }


def _check(setup: Setup) -> None:
    if not setup.model.family.task_tokens:
        raise UserError(
            f"method={setup.config.method} needs ConViT's class attention. Clear model.weights, "
            "or choose replay or hc2d, which also run on a pretrained ViT."
        )


def _bce_terms(outputs: ByHead, targets: ByHead) -> dict[str, Float[Array, " batch"]]:
    terms = {"bce": losses.binary_cross_entropy(outputs.classes, targets.classes)}
    if outputs.divergence is not None and targets.divergence is not None:
        terms["divergence"] = losses.binary_cross_entropy(outputs.divergence, targets.divergence)
    return terms
