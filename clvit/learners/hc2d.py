"""HC2D: a snapshot, pattern separation and cortical consolidation, around a base learner."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

import hc2d_jax
from clvit.data import streams
from clvit.data.streams import Batch
from clvit.data.tasks import Task
from clvit.learners import hc2d_diagnosis
from clvit.learners.base import Learner
from clvit.learners.finetune import Finetune
from clvit.models.layers import ClassAttention, Seeds
from clvit.training import gallery
from clvit.training.optimizers import Schedule
from clvit.training.phase import FrozenPass, Loss, Phase, Scalar, Stage, State, Terms

_TEACHERS = ("snapshot", "hippocampal")
_LAMBDAS = {"introspection": "lambda_ind", "positive": "lambda_pos", "asymmetric": "lambda_neg"}
_MEASURED_IMAGES = 64
_DIAGNOSED_IMAGES = 256


class _Network(NamedTuple):
    """A student or a teacher as `hc2d_jax` passes it to `apply_fn`. Only a student has seeds."""

    params: PyTree
    context: PyTree
    last_task: Int[ArrayLike, ""]  # The newest that it has trained on.
    seeds: Seeds = None


class HC2D(Learner):
    """Adds the two phases to every task but the first. `hc2d.placement` says where:

    - "during": Phase I trains a copy of the snapshot's last block and head. Phase II is the base
      learner's own training with the attention terms added, so the model takes no extra step.
    - "after": the base learner trains first, then the phases train the last block and the head.
    - "only": the phases are all the training, so the encoder stays as the first task left it.
    - "whole": the phases are all the training, and they train the whole model.

    The base learner supplies the model, the data, its own loss and the optimiser.
    """

    def __init__(self, base: Finetune):
        super().__init__(base.setup)
        self.base, self.options = base, base.setup.config.hc2d
        self._encoder_is_frozen = self.options.placement != "whole"
        self._takes_whole_loss = self.options.base_loss == "whole"
        self._unit_norms = jax.jit(self._norms_against_strangers)

    def prepare(self, task: Task) -> list[Stage]:
        return self.base.prepare(task)

    def learn(self, task: Task) -> list[Stage]:
        if task.index == 0:
            return self.base.learn(task)
        options = self.options
        before: list[Stage] = [_take_snapshot]
        if options.placement == "after":
            before += self.base.learn(task)
        if options.lambda_unit == "gradient":
            before.append(functools.partial(self._measure_units, task))
        # Phase I's result goes to the teacher's entry, so Phase II starts where Phase I did.
        separate = self._phase("separate", task, self._separation_loss, result="hippocampal")
        if options.placement == "during":
            consolidate = [self._with_attention(task, stage) for stage in self.base.learn(task)]
        else:
            consolidate = [self._phase("consolidate", task, self._consolidation_loss, "params")]
        phases: list[Stage] = [separate, *consolidate]
        if options.diagnose:
            phases = [
                hc2d_diagnosis.with_term_norms(separate),
                functools.partial(self._diagnose, task, "start"),
                *map(hc2d_diagnosis.with_term_norms, consolidate),
                functools.partial(self._diagnose, task, "consolidated"),
            ]
        return [*before, *phases, functools.partial(self._picture, task), _drop_teachers]

    def retain(self, task: Task) -> list[Stage]:
        return self.base.retain(task)

    def _phase(self, name: str, task: Task, loss: Loss, result: str) -> Phase:
        base, own, frozen = self.base, self.options[name], self._encoder_is_frozen
        shared_pass = FrozenPass("hc2d", self._shared_pass, self.options.views)
        repeats = self.setup.config.train.repeats
        return Phase(
            name=name,
            pool=lambda state: base.pool(task, state),
            sampling=base.sampling(own.epochs, base.epoch_size(task), repeats),
            trains=base.trains_top if frozen else base.trains,
            loss=loss,
            context=functools.partial(self._context, task),
            optimizer=base.optimizer,
            schedule=Schedule(own.schedule, own.learning_rate, own.epochs),
            frozen_pass=shared_pass if frozen else None,
            result=result,
        )

    def _with_attention(self, task: Task, stage: Stage) -> Stage:
        """The phase keeps its name, and so its batches: with both λ at 0 it is the base's own."""
        if not isinstance(stage, Phase) or stage.name != "train":
            return stage
        context = functools.partial(self._context, task)
        return dataclasses.replace(stage, loss=self._joined_loss, context=context)

    def _context(self, task: Task, state: State) -> PyTree:
        teachers = {name: state[name] for name in _TEACHERS if name in state}
        units = state.get("lambda_units", dict.fromkeys(_LAMBDAS, 1))
        lambdas = {
            term: np.float32(self.options[key] * units[term]) for term, key in _LAMBDAS.items()
        }
        base = self.base.context(task) | self.base.teachers(state)
        return {"base": base, "lambdas": lambdas} | teachers

    def _shared_pass(self, params: PyTree, context: PyTree, batch: Batch) -> Batch:
        """Encodes once for the student and its teachers, unless the snapshot's encoder is older."""
        model, snapshot = self.setup.model, _snapshot(context)
        snapshot_tokens = tokens = model.using(snapshot.params).encode(batch["image"])
        if self.options.placement == "after":
            tokens = model.using(params).encode(batch["image"])
        fields = {"image": tokens, "snapshot_attention": self._decode(snapshot, snapshot_tokens)[1]}
        return fields | (self._base_teachers(context, batch) if self._takes_whole_loss else {})

    def _base_teachers(self, context: PyTree, batch: Batch) -> Batch:
        """Runs the base learner's teacher, which is the snapshot. XLA shares their encoder pass."""
        base = context["base"]
        if "teacher" in base:
            base = base | {"teacher": base["teacher"] | {"encoder": context["snapshot"]["encoder"]}}
        return self.base.teacher_pass(base, batch)

    def _decode(self, network: _Network, tokens: Array) -> tuple[Any, ClassAttention]:
        outputs, attention = self.base.decode(
            network.params, network.context, tokens, network.seeds
        )
        if self.options.tokens == "newest":
            attention = attention[:, jnp.minimum(network.last_task, attention.shape[1] - 1), None]
        return outputs, attention

    def _run(self, network: _Network, pixels: Array) -> tuple[Any, ClassAttention]:
        tokens = self.setup.model.using(network.params).encode(pixels, network.seeds)
        return self._decode(network, tokens)

    def _tokens_of(self, network: _Network) -> Float[Array, " tokens"]:
        """Marks the class tokens that `network` has trained. Base has one, and DyTox one a task."""
        count = self.setup.model.class_tokens if self.options.tokens == "shared" else 1
        return (jnp.arange(count) <= network.last_task).astype(jnp.float32)

    def _arguments(self, context: PyTree, batch: Batch, takes_whole_loss: bool) -> dict[str, Any]:
        """Returns the batch and the base learner's loss, as both objectives take them."""
        weight, base = batch["weight"], context["base"]
        fields = {
            "label": (base, batch) if takes_whole_loss else self.base.targets(base, batch),
            "snapshot_weight": jnp.outer(weight, self._tokens_of(_snapshot(context))),
            "hippocampal_weight": jnp.outer(weight, self._tokens_of(_current(None, context))),
        }
        loss = self._whole_loss if takes_whole_loss else self.base.classification_loss
        return {"batch": batch | fields, "classification_loss": loss}

    def _whole_loss(self, outputs: Any, context_and_batch: tuple[PyTree, Batch]) -> Scalar:
        return self.base.objective(outputs, *context_and_batch)[0]

    def _phase_arguments(self, context: PyTree, batch: Batch) -> dict[str, Any]:
        if self._takes_whole_loss and not self._encoder_is_frozen:  # No shared pass has run them.
            batch = batch | self._base_teachers(context, batch)
        apply_fn = self._decode if self._encoder_is_frozen else self._run
        return self._arguments(context, batch, self._takes_whole_loss) | {"apply_fn": apply_fn}

    def _separation_loss(
        self, params: PyTree, context: PyTree, batch: Batch
    ) -> tuple[Scalar, Terms]:
        return hc2d_jax.separation_loss(
            _current(params, context, batch["seed"]),
            _snapshot(context),
            **self._phase_arguments(context, batch),
            lambda_ind=context["lambdas"]["introspection"],
            **self._introspection_options(),
        )

    def _consolidation_loss(
        self, params: PyTree, context: PyTree, batch: Batch
    ) -> tuple[Scalar, Terms]:
        return self._consolidation(params, context, **self._phase_arguments(context, batch))

    def _joined_loss(self, params: PyTree, context: PyTree, batch: Batch) -> tuple[Scalar, Terms]:
        """Phase II under "during". The snapshot's encoder serves every teacher."""
        tokens = self.setup.model.using(context["snapshot"]).encode(batch["image"])
        attention = {
            "snapshot_attention": self._decode(_snapshot(context), tokens)[1],
            "hippocampal_attention": self._decode(_hippocampal(context), tokens)[1],
        }
        batch = batch | attention | self._base_teachers(context, batch)
        arguments = self._arguments(context, batch, takes_whole_loss=True)
        return self._consolidation(params, context, **arguments, apply_fn=self._run)

    def _consolidation(
        self, params: PyTree, context: PyTree, batch: Batch, **arguments: Any
    ) -> tuple[Scalar, Terms]:
        return hc2d_jax.consolidation_loss(
            _current(params, context, batch["seed"]),
            _snapshot(context),
            _hippocampal(context),
            batch,
            **arguments,
            lambda_pos=context["lambdas"]["positive"],
            lambda_neg=context["lambdas"]["asymmetric"],
            **self._anchor_options(),
        )

    def _introspection_options(self) -> dict[str, Any]:
        weights = {name: self.options[name] for name in ("alpha", "beta", "gamma")}
        return weights | {"mass": self.options.core_mass}

    def _anchor_options(self) -> dict[str, Any]:
        return {"mass": self.options.anchor_mass, "per_head": self.options.anchor == "per_head"}

    def _measure_units(self, task: Task, state: State) -> State:
        """Finds the weight at which each term pulls the last block as hard as the base's loss."""
        examples = gallery.spread(self.base.pool(task, state).examples, _MEASURED_IMAGES)
        rows, ones = np.arange(len(examples)), np.ones(len(examples), np.float32)
        plain = streams.load_batch(examples, rows, self.setup.evaluator.transform)
        batch = streams.mixed(plain, rows, rows, ones) | {"weight": ones}  # Mixup wants its fields.
        norms = jax.device_get(self._unit_norms(state["params"], self._context(task, state), batch))
        units = {term: norms["base"] / norms[term] if norms[term] else 0 for term in _LAMBDAS}
        return state | {"lambda_units": {term: np.float32(unit) for term, unit in units.items()}}

    def _norms_against_strangers(self, params: PyTree, context: PyTree, batch: Batch) -> Terms:
        """Returns the norm of each term's gradient in the last block.

        A student that equals its teacher has no gradient to measure. So each image's attention is
        held against another image's, a distance that means the same in any model.
        """
        tokens = self.setup.model.using(params).encode(batch["image"])
        batch = batch | self._base_teachers(context, batch)
        weight = jnp.outer(batch["weight"], self._tokens_of(_snapshot(context)))

        def terms(block: PyTree) -> Terms:
            student = params | {"readout": params["readout"] | {"block": block}}
            outputs, attention = self._decode(_current(student, context), tokens)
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

        gradients = jax.jacrev(terms)(params["readout"]["block"])
        return {term: optax.tree.norm(gradient) for term, gradient in gradients.items()}

    def _picture(self, task: Task, state: State) -> State:
        """Keeps the three networks' attention on a few held-out images, for the report alone."""
        evaluator, examples = self.setup.evaluator, gallery.spread(task.test)
        context = self._context(task, state)
        networks = {
            "snapshot": _snapshot(context),
            "hippocampal": _current(state["hippocampal"], context),
            "consolidated": _current(state["params"], context),
        }
        tokens = self._tokens_of(networks["snapshot"])
        maps = {
            name: evaluator.collect(self._mean_attention, (network, tokens), examples)
            for name, network in networks.items()
        }
        return gallery.with_pictures(state, "phases", evaluator.transform, examples, maps)

    def _diagnose(self, task: Task, name: str, state: State) -> State:
        """Measures the model, as `name`, and its teachers on held-out images."""
        examples = gallery.spread(task.test, _DIAGNOSED_IMAGES)
        arguments = state["params"], self._context(task, state)
        rows = self.setup.evaluator.collect(self._attention_figures, arguments, examples)
        figures = dict(state.get("diagnosis", {}))
        for key, values in rows.items():
            if name == "start" or key.startswith("model"):  # The teachers do not change.
                key = key.replace("model", name)
                figures[key] = np.append(figures.get(key, []), values.mean())
        return state | {"diagnosis": figures}

    def _attention_figures(self, params: PyTree, context: PyTree, batch: Batch) -> PyTree:
        networks = {
            "snapshot": _snapshot(context),
            "hippocampal": _current(context["hippocampal"], context),
            "model": _current(params, context),
        }
        return hc2d_diagnosis.attention_figures(
            {name: self._run(network, batch["image"])[1] for name, network in networks.items()},
            self._tokens_of(networks["snapshot"]),
            self._tokens_of(networks["model"]),
            self.options.core_mass,
            self.options.anchor_mass,
        )

    def _mean_attention(
        self, network: _Network, tokens: Float[Array, " tokens"], batch: Batch
    ) -> Float[Array, "batch patches"]:
        attention = self._run(network, batch["image"])[1].mean(axis=2)
        return jnp.einsum("btn,t->bn", attention, tokens / tokens.sum())


def _current(params: PyTree, context: PyTree, seeds: Seeds = None) -> _Network:
    return _Network(params, context["base"], context["base"]["task"], seeds)


def _snapshot(context: PyTree) -> _Network:
    return _Network(context["snapshot"], context["base"], context["base"]["task"] - 1)


def _hippocampal(context: PyTree) -> _Network:
    return _current(context["hippocampal"], context)


def _take_snapshot(state: State) -> State:
    return state | {"snapshot": state["params"]}


def _drop_teachers(state: State) -> State:
    return {
        name: value for name, value in state.items() if name not in (*_TEACHERS, "lambda_units")
    }
