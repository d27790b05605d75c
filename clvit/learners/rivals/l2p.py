"""L2P (Wang et al., 2022): all tasks share a pool of prompts, from which each image picks a few."""

import dataclasses

from jaxtyping import PyTree

from clvit.data.streams import Batch
from clvit.learners import slots
from clvit.learners.base import Setup
from clvit.learners.losses import batch_mean
from clvit.learners.optimizers import Clipped
from clvit.learners.task_heads import SeqFT
from clvit.models import prompts, with_adapters
from clvit.training.phase import Scalar, Terms

GRADIENT_NORM = 1.0


class L2P(SeqFT):
    """Trains the pool and the task's head, and pulls the picked keys towards their queries."""

    def __init__(self, setup: Setup):
        options = setup.config.l2p
        sizes = options.size, options.length, options.picks
        self.pool_of_prompts = prompts.Pool(
            *sizes, options.spread, options.features, signed=options.signed
        )
        model = with_adapters(setup.model, self.pool_of_prompts)
        super().__init__(dataclasses.replace(setup, model=model))
        self.backbone = ("encoder/adapters/*",)
        self.trains = (*self.backbone, slots.PARAMETERS)
        self.optimizer = Clipped(self.optimizer, GRADIENT_NORM)

    def loss(self, params: PyTree, context: PyTree, batch: Batch) -> tuple[Scalar, Terms]:
        model, pool = self.setup.model.using(params), self.pool_of_prompts
        own, query = params["encoder"]["adapters"][pool.name], model.query(batch["image"])
        logits, _ = self.decode(params, context, model.encode(batch["image"], query=query), None)
        is_picked = pool.picked(own, query).sum(axis=1)
        match = (is_picked * prompts.cosines(query, own["keys"])).sum(axis=1)
        match, weight = batch_mean(match, batch["weight"]), self.setup.config.l2p.key_weight
        return self.mean_loss(logits, context, batch) - weight * match, {"key_match": match}
