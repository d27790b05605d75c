"""DualPrompt (Wang et al., 2022): a shared prefix in the first blocks, and a task's in the next."""

import dataclasses

import jax
import numpy as np
from jaxtyping import PyTree

from clvit.data.streams import Batch
from clvit.data.tasks import Task
from clvit.learners.base import Setup
from clvit.learners.losses import batch_mean
from clvit.learners.optimizers import Clipped
from clvit.learners.rivals.l2p import GRADIENT_NORM
from clvit.learners.rivals.task_params import TaskParamsLearner, with_prompts, with_row, with_rows
from clvit.models import Prefix, prompts, with_adapters
from clvit.training.phase import Scalar, State, Terms

_NAME = prompts.TaskPrefixes.name


class DualPrompt(TaskParamsLearner):
    """Each task trains a key and prefixes. The prefixes start from the previous task's."""

    def __init__(self, setup: Setup):
        options = self.options = setup.config.dualprompt
        model = with_adapters(
            setup.model,
            Prefix(
                options.shared_length,
                options.spread,
                signed=options.signed,
                layers=options.shared_layers,
            ),
            prompts.TaskPrefixes(options.task_length, layers=options.task_layers),
        )
        super().__init__(dataclasses.replace(setup, model=model))
        self.trains = (f"*/adapters/{Prefix.name}/*", *self.trains)
        self.optimizer = Clipped(self.optimizer, GRADIENT_NORM)

    def init_task_params(
        self, task: Task, state: State, rng: np.random.Generator
    ) -> tuple[State, PyTree]:
        params, spread = state["params"], self.options.spread
        bank = with_rows(params["encoder"]["adapters"][_NAME], len(self.setup.task_sizes))
        low = -spread if self.options.signed else 0
        task_params = jax.tree.map(lambda leaf: rng.uniform(low, spread, leaf.shape[1:]), bank)
        if len(learned := bank["prefixes"][bank["keys"].any(axis=1)]):
            task_params["prefixes"] = learned[-1]
        return state | {"params": with_prompts(params, _NAME, bank)}, task_params

    def merged_params(self, params: PyTree, context: PyTree) -> PyTree:
        bank = with_row(params["encoder"]["adapters"][_NAME], params["own"], context["task"])
        return with_prompts(params, _NAME, bank)

    def loss(self, params: PyTree, context: PyTree, batch: Batch) -> tuple[Scalar, Terms]:
        # In training the task is known, so its prefixes are the only ones to choose from.
        alone = jax.tree.map(lambda leaf: leaf[None], params["own"])
        model = self.setup.model.using(with_prompts(params, _NAME, alone))
        query = model.query(batch["image"])
        logits, _ = self.decode(params, context, model.encode(batch["image"], query=query), None)
        match = batch_mean(prompts.cosines(query, alone["keys"])[:, 0], batch["weight"])
        loss = self.mean_loss(logits, context, batch) - self.options.key_weight * match
        return loss, {"key_match": match}
