"""Knowledge distillation, with the model from before the task as the teacher."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PyTree

from clvit.data.streams import Batch
from clvit.data.tasks import Task
from clvit.learners.finetune import Finetune
from clvit.learners.losses import batch_mean
from clvit.models.classifier import Logits
from clvit.training.phase import Scalar, Stage, State, Terms, Update


def soft_cross_entropy(
    student: Logits, teacher: Logits, temperature: float
) -> Float[Array, " batch"]:
    """Hinton's distillation over the teacher's classes, without the factor of temperature²."""
    is_old = teacher != -jnp.inf
    ours = jax.nn.log_softmax(student / temperature, where=is_old)
    return -(jax.nn.softmax(teacher / temperature) * jnp.where(is_old, ours, 0)).sum(-1)


class WithTeacher(Finetune):
    """Adds "teacher_logits" to each batch whenever the state has a "teacher"."""

    def teachers(self, state: State) -> dict[str, PyTree]:
        return {"teacher": state["teacher"]} if "teacher" in state else {}

    def teacher_pass(self, context: PyTree, batch: Batch) -> Batch:
        if "teacher" not in context:
            return {}
        return {"teacher_logits": self.logits(context["teacher"], batch["image"], context["first"])}


class Distilling(WithTeacher):
    """Distils the old classes' logits from the model before the task, the state's "teacher".

    From the second task on, each batch has "teacher_logits". To add a replay memory, subclass both
    this and `Replay`, in that order.
    """

    temperature: float = 2.0

    def weights(self, context: PyTree) -> tuple[ArrayLike, ArrayLike]:
        """Returns the weights of the classification loss and of the distillation."""
        return 1.0, 1.0

    def prepare(self, task: Task) -> list[Stage]:
        keep = [Update("keep teacher", _keep_teacher)] if task.index else []
        return [*super().prepare(task), *keep]

    def retain(self, task: Task) -> list[Stage]:
        return [Update("drop teacher", _drop_teacher), *super().retain(task)]

    def objective(self, outputs: Logits, context: PyTree, batch: Batch) -> tuple[Scalar, Terms]:
        loss, terms = super().objective(outputs, context, batch)
        if "teacher_logits" not in batch:
            return loss, terms
        distances = soft_cross_entropy(outputs, batch["teacher_logits"], self.temperature)
        distillation = batch_mean(distances, batch["weight"])
        loss_weight, distillation_weight = self.weights(context)
        total = loss_weight * loss + distillation_weight * distillation
        return total, terms | {"distillation": distillation}


def _keep_teacher(state: State) -> State:
    return state | {"teacher": state["params"]}


def _drop_teacher(state: State) -> State:
    return {name: entry for name, entry in state.items() if name != "teacher"}
