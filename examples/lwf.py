"""A loss of your own: Learning without Forgetting (Li and Hoiem, 2016). This file is a config:

python main.py --config=examples/lwf.py
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree
from ml_collections import ConfigDict

from clvit.config import load_config
from clvit.learners import Batch, Finetune, Stage, State, Task, Update, batch_mean

TEMPERATURE, WEIGHT = 2.0, 3.0


def keep_teacher(state: State) -> State:
    """Copies the model as it stands before the task."""
    return state | {"teacher": state["params"]}


def drop_teacher(state: State) -> State:
    """Keeps it out of the saved model."""
    return {name: entry for name, entry in state.items() if name != "teacher"}


class LwF(Finetune):
    """Holds the old classes' probabilities, on the new images, to those of the earlier model."""

    def prepare(self, task: Task) -> list[Stage]:
        return [Update("keep teacher", keep_teacher)] if task.index else []

    def retain(self, task: Task) -> list[Stage]:
        return [Update("drop teacher", drop_teacher)]

    def teachers(self, state: State) -> dict[str, PyTree]:
        return {"teacher": state["teacher"]} if "teacher" in state else {}

    def teacher_pass(self, context: PyTree, batch: Batch) -> Batch:
        if "teacher" not in context:
            return {}
        return {"taught": self.logits(context["teacher"], batch["image"], context["first"])}

    def objective(
        self, outputs: Float[Array, "batch classes"], context: PyTree, batch: Batch
    ) -> tuple[Float[Array, ""], dict[str, Float[Array, ""]]]:
        loss, terms = super().objective(outputs, context, batch)
        if "taught" not in batch:
            return loss, terms
        is_old = jnp.isfinite(batch["taught"])  # A class that a model has not seen gets -inf.
        theirs = jax.nn.softmax(batch["taught"] / TEMPERATURE)
        ours = jax.nn.log_softmax(outputs / TEMPERATURE, where=is_old)
        distillation = batch_mean(-(theirs * jnp.where(is_old, ours, 0)).sum(-1), batch["weight"])
        return loss + WEIGHT * distillation, terms | {"distillation": distillation}


def get_config() -> ConfigDict:
    """Returns the demo, with LwF in place of HC2D and its memory."""
    config = load_config("demo")
    config.learner = LwF
    return config
