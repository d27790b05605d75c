"""The continual learning methods, each of which lists a task's stages. Start at `base.py`.

A method of your own subclasses one of these, as `docs/benchmarks.md` describes.
"""

from clvit.data.streams import Batch
from clvit.data.tasks import Task
from clvit.inference.surveys import Survey
from clvit.learners.base import Setup
from clvit.learners.distilling import Distilling
from clvit.learners.dytox import DyTox
from clvit.learners.finetune import Finetune
from clvit.learners.hc2d import HC2D
from clvit.learners.losses import batch_mean
from clvit.learners.replay import Replay
from clvit.learners.slots import with_linear
from clvit.learners.task_heads import SeqFT
from clvit.training.phase import Phase, Stage, State, Update

__all__ = [
    "HC2D",
    "Batch",
    "Distilling",
    "DyTox",
    "Finetune",
    "Phase",
    "Replay",
    "SeqFT",
    "Setup",
    "Stage",
    "State",
    "Survey",
    "Task",
    "Update",
    "batch_mean",
    "with_linear",
]
