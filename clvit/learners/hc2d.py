"""HC2D: a snapshot, pattern separation and cortical consolidation, around a base learner."""

import functools

import numpy as np

from clvit.data import streams
from clvit.data.tasks import Task
from clvit.errors import UserError
from clvit.learners.base import Learner
from clvit.learners.finetune import Finetune
from clvit.learners.hc2d_diagnosis import Diagnosis
from clvit.learners.hc2d_joining import with_attention_terms
from clvit.learners.hc2d_losses import ENTRIES, LAMBDAS, Objectives
from clvit.learners.optimizers import Schedule
from clvit.training import devices
from clvit.training.phase import FrozenPass, Loss, Phase, Stage, State, Update

_MEASURED_IMAGES = 64


class HC2D(Learner):
    """Adds the two phases to every task but the first. `hc2d.placement` says where:

    - "during": Phase I trains a copy of the snapshot's last block and head. Phase II is the base
      learner's own training with the attention terms added, so the model takes no extra step.
    - "after": the base learner trains first, then the phases train the last block and the head.
    - "only": the phases are all the training, so the encoder stays as the first task left it.
    - "whole": the phases are all the training, and they train the whole model.

    The base learner supplies the model, the data, its own loss and the optimiser. HC2D's own
    phases take the base learner's `objective`. Under "during", Phase II keeps its whole `loss`.
    """

    def __init__(self, base: Finetune):
        super().__init__(base.setup)
        if type(base).stages is not Learner.stages:
            raise UserError(
                f"HC2D would skip the `stages` of {type(base).__name__}. Override `prepare`, "
                "`learn` or `retain` instead."
            )
        self.base, self.options = base, base.setup.config.hc2d
        self._objectives = Objectives(base)
        self._diagnosis = Diagnosis(self._objectives)

    def as_trained(self, task: Task) -> Task:
        return self.base.as_trained(task)

    def as_staged(self, task: Task) -> Task:
        return self.base.as_staged(task)

    def prepare(self, task: Task) -> list[Stage]:
        return self.base.prepare(task)

    def learn(self, task: Task) -> list[Stage]:
        if task.index == 0:
            return self.base.learn(task)
        self._check(task)
        stages: list[Stage] = [Update("snapshot", _take_snapshot)]
        if self.options.placement == "after":
            stages += self.base.learn(task)
        if self.options.lambda_unit == "gradient":
            stages.append(Update("lambda units", functools.partial(self._measure_units, task)))
        stages += self._phases(task)
        if self.setup.config.measure.pictures:
            stages.append(Update("pictures", functools.partial(self._diagnosis.pictures, task)))
        return [*stages, Update("drop teachers", _drop_teachers)]

    def retain(self, task: Task) -> list[Stage]:
        return self.base.retain(task)

    def for_report(self, state: State) -> dict[str, np.ndarray]:
        return self.base.for_report(state)

    def stored_images(self, state: State) -> int | None:
        return self.base.stored_images({k: one for k, one in state.items() if k not in ENTRIES})

    def _check(self, task: Task) -> None:
        """Refuses a placement that would leave out the base learner's loss, or HC2D's own."""
        placement, name = self.options.placement, type(self.base).__name__
        phases = [stage for stage in self.base.learn(task) if isinstance(stage, Phase)]
        if placement in ("only", "whole") and not all(map(self._objectives.can_share, phases)):
            raise UserError(
                f"hc2d.placement={placement} replaces the training of {name}, and would drop its "
                "own loss. Set hc2d.placement=during or after."
            )
        joinable = [phase for phase in phases if phase.name == "train" and not phase.frozen_pass]
        if placement == "during" and phases and not joinable:
            raise UserError(
                f'hc2d.placement=during adds to a phase named "train" that has no frozen pass, and '
                f"{name} has none. Set hc2d.placement=after."
            )

    def _phases(self, task: Task) -> list[Stage]:
        # Phase I's result goes to the teacher's entry, so Phase II starts where Phase I did.
        first = self._phase("separate", task, self._objectives.separation, result="hippocampal")
        if self.options.placement == "during":
            second = [self._with_attention(task, stage) for stage in self.base.learn(task)]
        else:
            second = [self._phase("consolidate", task, self._objectives.consolidation, "params")]
        if not self.options.diagnose:
            return [first, *second]
        measure = functools.partial(self._diagnosis.measure, task)
        return [
            self._diagnosis.with_term_norms(first),
            Update("diagnose start", functools.partial(measure, "start")),
            *map(self._diagnosis.with_term_norms, second),
            Update("diagnose end", functools.partial(measure, "consolidated")),
        ]

    def _phase(self, name: str, task: Task, loss: Loss, result: str) -> Phase:
        base, own, frozen = self.base, self.options[name], self._objectives.encoder_is_frozen
        shared_pass = FrozenPass("hc2d", self._objectives.shared_pass, self.options.views)
        repeats = self.setup.config.train.repeats
        return Phase(
            name=name,
            pool=lambda state: base.pool(task, state),
            sampling=base.sampling(own.epochs, base.epoch_size(task), repeats),
            trains=base.trains_top if frozen else base.trains,
            loss=loss,
            context=functools.partial(self._objectives.context, task),
            optimizer=base.optimizer,
            schedule=Schedule(own.schedule, own.learning_rate, own.epochs),
            frozen_pass=shared_pass if frozen else None,
            result=result,
        )

    def _with_attention(self, task: Task, stage: Stage) -> Stage:
        """Adds the attention terms. The phase keeps its name, and so its seed and its batches."""
        if not isinstance(stage, Phase) or stage.name != "train":
            return stage
        if not (self.options.lambda_pos or self.options.lambda_neg):
            return stage  # Terms of weight 0 would still change the rounding.
        return with_attention_terms(self._objectives, task, stage)

    def _measure_units(self, task: Task, state: State) -> State:
        """Finds each term's weight at which its last-block gradient norm equals the base loss's."""
        pool, transform = self.base.pool(task, state), self.setup.evaluator.transform
        positions = pool.examples.spread_positions(_MEASURED_IMAGES)
        rows, ones = np.arange(len(positions)), np.ones(len(positions), np.float32)
        plain = streams.load_batch(pool.examples, positions, transform) | pool.arrays_at(positions)
        batch = streams.mixed(plain, rows, rows, ones) | {"weight": ones}  # Adds mixup's fields.
        context = self._objectives.context(task, state)
        arguments = devices.replicate((state["params"], context, batch))
        norms = devices.unreplicate(self._objectives.unit_norms(*arguments))
        units = {term: norms["base"] / norms[term] if norms[term] else 0 for term in LAMBDAS}
        return state | {"lambda_units": {term: np.float32(unit) for term, unit in units.items()}}


def _take_snapshot(state: State) -> State:
    return state | {"snapshot": state["params"]}


def _drop_teachers(state: State) -> State:
    return {name: own for name, own in state.items() if name not in ENTRIES}
