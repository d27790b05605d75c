"""Applies HC2D's losses to a base learner's model, sharing encoder passes with the teachers."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

import hc2d_jax
from clvit.data.streams import Batch
from clvit.data.tasks import Task
from clvit.learners.finetune import Finetune
from clvit.models.layers import ClassAttention, Seeds
from clvit.training import devices
from clvit.training.phase import Phase, Scalar, State, Terms, plain_gradients

ENTRIES = ("snapshot", "hippocampal", "lambda_units")  # State entries that last for one task.
LAMBDAS = {"introspection": "lambda_ind", "positive": "lambda_pos", "asymmetric": "lambda_neg"}


class Network(NamedTuple):
    """A student or a teacher as `hc2d_jax` passes it to `apply_fn`. Only a student has seeds."""

    params: PyTree
    context: PyTree
    last_task: Int[ArrayLike, ""]  # The last task that it has trained on.
    seeds: Seeds = None


def student(params: PyTree, context: PyTree, seeds: Seeds = None) -> Network:
    """Returns the network that is learning the task."""
    return Network(params, context["base"], context["base"]["task"], seeds)


def snapshot(context: PyTree) -> Network:
    """Returns the model as it was before the task."""
    return Network(context["snapshot"], context["base"], context["base"]["task"] - 1)


def hippocampal(context: PyTree) -> Network:
    """Returns the teacher that Phase I made."""
    return student(context["hippocampal"], context)


def _given_loss(outputs: Any, loss: Scalar) -> Scalar:
    return loss


class Objectives:
    """The losses of HC2D's phases. They are created once per run, so each is compiled once."""

    def __init__(self, base: Finetune):
        self.base, self.model, self.options = base, base.setup.model, base.setup.config.hc2d
        self.encoder_is_frozen = self.options.placement != "whole"
        self._takes_whole_loss = self.options.base_loss == "whole"
        self.unit_norms = devices.Program(self._norms_against_other_images)

    def context(self, task: Task, state: State) -> PyTree:
        """Returns the base learner's context, and those of HC2D's state entries that exist."""
        own = {name: state[name] for name in ENTRIES if name in state}
        return {"base": self.base.context(task) | self.base.teachers(state)} | own

    def lambdas(self, context: PyTree) -> dict[str, Any]:
        """Returns each term's weight."""
        units = context.get("lambda_units", dict.fromkeys(LAMBDAS, 1))
        return {term: self.options[key] * units[term] for term, key in LAMBDAS.items()}

    def shared_pass(self, params: PyTree, context: PyTree, batch: Batch) -> Batch:
        """Encodes once for the student and its teachers, unless the snapshot's encoder is older."""
        snapshot_tokens = tokens = self.model.using(context["snapshot"]).encode(batch["image"])
        if self.options.placement == "after":
            tokens = self.model.using(params).encode(batch["image"])
        attention = self._decode(snapshot(context), snapshot_tokens)[1]
        fields = {"image": tokens, "snapshot_attention": attention}
        return fields | (self._base_teachers(context, batch) if self._takes_whole_loss else {})

    def separation(self, params: PyTree, context: PyTree, batch: Batch) -> tuple[Scalar, Terms]:
        """Phase I."""
        return hc2d_jax.separation_loss(
            student(params, context, batch["seed"]),
            snapshot(context),
            **self._phase_arguments(context, batch),
            lambda_ind=self.lambdas(context)["introspection"],
            **self._introspection_options(),
        )

    def consolidation(self, params: PyTree, context: PyTree, batch: Batch) -> tuple[Scalar, Terms]:
        """Phase II, as a phase of its own."""
        return self._consolidation(params, context, **self._phase_arguments(context, batch))

    def can_share(self, phase: Phase) -> bool:
        """Whether the phase just minimises the base learner's `objective`, as `joined` assumes."""
        return (
            phase.loss == Finetune.loss.__get__(self.base)
            and type(self.base).forward is Finetune.forward
            and phase.differentiate is plain_gradients
        )

    def joined(self, params: PyTree, context: PyTree, batch: Batch) -> tuple[Scalar, Terms]:
        """Phase II, inside the base learner's training. All its terms share the student's pass."""
        batch = batch | self._teachers(context, batch) | self._base_teachers(context, batch)
        arguments = self._arguments(context, batch, takes_whole_loss=True)
        return self._consolidation(params, context, **arguments, apply_fn=self.run)

    def added_to(
        self, loss: Scalar, params: PyTree, context: PyTree, batch: Batch
    ) -> tuple[Scalar, Terms]:
        """Phase II, with a `loss` that is already computed as its classification term."""
        # `consolidation_loss` hands the "label" to `classification_loss`, which returns it.
        fields = self._teachers(context, batch) | self._weights(context, batch) | {"label": loss}
        return self._consolidation(
            params, context, batch | fields, classification_loss=_given_loss, apply_fn=self.run
        )

    def run(self, network: Network, pixels: Array) -> tuple[Any, ClassAttention]:
        """Returns a whole network's outputs, and the attention that is distilled."""
        return self._decode(network, self.model.using(network.params).encode(pixels, network.seeds))

    def tokens_of(self, network: Network) -> Float[Array, " tokens"]:
        """Marks the class tokens that `network` has trained. DyTox has one per task, others one."""
        count = self.base.class_tokens(network.context) if self.options.tokens == "shared" else 1
        return (jnp.arange(count) <= network.last_task).astype(jnp.float32)

    def _decode(self, network: Network, tokens: Array) -> tuple[Any, ClassAttention]:
        outputs, attention = self.base.decode(
            network.params, network.context, tokens, network.seeds
        )
        if self.options.tokens == "newest":
            attention = attention[:, jnp.minimum(network.last_task, attention.shape[1] - 1), None]
        return outputs, attention

    def _teachers(self, context: PyTree, batch: Batch) -> Batch:
        """Returns both teachers' attention. They have one encoder, so one pass serves both."""
        tokens = self.model.using(context["snapshot"]).encode(batch["image"])
        return {
            "snapshot_attention": self._decode(snapshot(context), tokens)[1],
            "hippocampal_attention": self._decode(hippocampal(context), tokens)[1],
        }

    def _base_teachers(self, context: PyTree, batch: Batch) -> Batch:
        """Runs the base learner's own teachers. XLA shares an encoder pass with the snapshot's."""
        base = context["base"]
        if "teacher" in base:  # Use the snapshot's arrays, so XLA sees that the encoders are equal.
            base = base | {"teacher": base["teacher"] | {"encoder": context["snapshot"]["encoder"]}}
        return self.base.teacher_pass(base, batch)

    def _phase_arguments(self, context: PyTree, batch: Batch) -> dict[str, Any]:
        if self._takes_whole_loss and not self.encoder_is_frozen:  # No shared pass has run them.
            batch = batch | self._base_teachers(context, batch)
        apply_fn = self._decode if self.encoder_is_frozen else self.run
        return self._arguments(context, batch, self._takes_whole_loss) | {"apply_fn": apply_fn}

    def _arguments(self, context: PyTree, batch: Batch, takes_whole_loss: bool) -> dict[str, Any]:
        """Returns the batch and the base learner's loss, as both objectives take them."""
        base = context["base"]
        label = (base, batch) if takes_whole_loss else self.base.targets(base, batch)
        fields = {"label": label} | self._weights(context, batch)
        loss = self._whole_loss if takes_whole_loss else self.base.classification_loss
        return {"batch": batch | fields, "classification_loss": loss}

    def _weights(self, context: PyTree, batch: Batch) -> Batch:
        weight = batch["weight"]
        return {
            "snapshot_weight": jnp.outer(weight, self.tokens_of(snapshot(context))),
            "hippocampal_weight": jnp.outer(weight, self.tokens_of(student(None, context))),
        }

    def _whole_loss(self, outputs: Any, context_and_batch: tuple[PyTree, Batch]) -> Scalar:
        return self.base.objective(outputs, *context_and_batch)[0]

    def _consolidation(
        self, params: PyTree, context: PyTree, batch: Batch, **arguments: Any
    ) -> tuple[Scalar, Terms]:
        return hc2d_jax.consolidation_loss(
            student(params, context, batch["seed"]),
            snapshot(context),
            hippocampal(context),
            batch,
            **arguments,
            lambda_pos=self.lambdas(context)["positive"],
            lambda_neg=self.lambdas(context)["asymmetric"],
            **self._anchor_options(),
        )

    def _introspection_options(self) -> dict[str, Any]:
        weights = {name: self.options[name] for name in ("alpha", "beta", "gamma")}
        return weights | {"mass": self.options.core_mass}

    def _anchor_options(self) -> dict[str, Any]:
        return {"mass": self.options.anchor_mass, "per_head": self.options.anchor == "per_head"}

    def _norms_against_other_images(self, params: PyTree, context: PyTree, batch: Batch) -> Terms:
        """Returns the last block's gradient norm for each term, and for the "base" loss.

        A student that equals its teacher has zero gradient. So each image's attention is compared
        with another image's, which is a distance that means the same in any model.
        """
        tokens = self.model.using(params).encode(batch["image"])
        batch = batch | self._base_teachers(context, batch)
        weight = jnp.outer(batch["weight"], self.tokens_of(snapshot(context)))

        def terms(block: PyTree) -> Terms:
            moved = params | {"readout": params["readout"] | {"block": block}}
            outputs, attention = self._decode(student(moved, context), tokens)
            pair = attention, jnp.roll(attention, len(attention) // 2, axis=0)
            return {
                "base": self.base.objective(outputs, context["base"], batch)[0],
                "introspection": hc2d_jax.introspection_loss(
                    *pair, weight=weight, **self._introspection_options()
                ),
                "positive": hc2d_jax.positive_loss(*pair, weight=weight),
                "asymmetric": hc2d_jax.asymmetric_loss(
                    *pair, weight=weight, **self._anchor_options()
                ),
            }

        values, backward = jax.vjp(terms, params["readout"]["block"])
        # One term at a time. The GPU compiler takes many minutes over a batch of backward passes.
        one_each = dict(zip(values, jnp.eye(len(values)), strict=True))
        norms = jax.lax.map(lambda cotangent: optax.tree.norm(backward(cotangent)), one_each)
        return dict(zip(values, norms, strict=True))
