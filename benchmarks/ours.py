"""clvit's side of a step benchmark: the real learner and engine, on random weights."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import traverse_util
from jaxtyping import PyTree
from ml_collections import ConfigDict

from benchmarks.cases import Case, FirstStep, Flat, Inputs
from clvit.config import loading
from clvit.data.examples import Examples
from clvit.data.streams import Pool
from clvit.data.tasks import Task
from clvit.learners import Setup
from clvit.learners.methods import METHODS
from clvit.models import classifier, layers, networks
from clvit.models.classifier import Classifier
from clvit.storage.network import Network
from clvit.training import devices
from clvit.training.phase import Phase, State

_CLASSES = 100
_VIT_B16 = {
    **{"patch_size": 16, "width": 768, "heads": 12, "depth": 12, "hidden": 3072},
    **{"activation": "gelu", "epsilon": 1e-12, "layer_scale": False},
}


class Ours:
    """A step on one batch that is already on the device, or else a whole phase with its data."""

    def __init__(self, case: Case, overrides: dict[str, str]):
        is_cpu = jax.default_backend() == "cpu"
        batch = {"batch_size": str(case.cpu_batch)} if is_cpu else {}
        config = loading.load(case.config, {**case.overrides, **batch, **overrides}).config
        config.augment.on_device = False  # Both sides are given the same full-size pixels.
        self._case, self._config = case, config
        self._precision = networks.resolve_precision(config.precision)
        sizes = (_CLASSES // config.data.num_tasks,) * config.data.num_tasks
        learner = METHODS[config.method].make(Setup(config, _model(config), sizes))
        self._setup, self._task = learner.setup, _last_task(config, case.batches or 1)

        self._state = _state(self._setup.model, config.method)
        for stage in learner.prepare(self._task):
            assert not isinstance(stage, Phase)
            self._state = stage(self._state)
        if "teacher" in self._state:
            self._state["teacher"] = _perturbed(self._state["teacher"], 1)
        phases = {one.name: one for one in learner.learn(self._task) if isinstance(one, Phase)}
        phase, pool = phases[case.phase], Pool.of(self._task.train)
        sampling = dataclasses.replace(phase.sampling, epoch_size=len(pool.examples))
        self._phase = dataclasses.replace(phase, pool=lambda state: pool, sampling=sampling)

        with devices.computing(self._precision, 1):
            self._training = self._setup.engine().start(self._phase, self._task.index, self._state)
        self._learning_rate = phase.schedule(phase.sampling.epochs / 2)
        constants = self._training.frozen, self._training.context, np.float32(self._learning_rate)
        self._arguments = *devices.replicate(constants), devices.shard(self._training.feed(0))

    def inputs(self) -> Inputs:
        """Returns what the baseline needs to take the same first step."""
        model, training = self._setup.model, self._training
        batch = dataclasses.replace(training.feed, table=None)(0)
        spec, seeds = networks.describe(model).spec, jnp.asarray(batch["seed"])
        pixels = (batch["image"] / 255 - model.mean) / model.std
        arrays = {
            "image": pixels.astype(np.float32),
            "label": batch["label"].astype(np.int64),
            "encoder_noise": layers.uniform_noise(seeds, 0, (spec["depth"], 2)),
            "readout_noise": layers.uniform_noise(seeds, 1, (model.class_tokens, 2)),
        }
        return Inputs(
            loading.flatten(loading.as_json(self._config)),
            spec,
            devices.unreplicate(training.carry.trained),
            _flat(training.frozen),
            _flat(training.context),
            _flat(arrays),
            learning_rate=self._learning_rate,
            is_gpu=jax.default_backend() == "gpu",
        )

    def flops_per_image(self) -> float:
        """Returns the arithmetic that this side needs."""
        return _flops_per_image(self._config, networks.describe(self._setup.model))

    def program(self) -> str:
        """Returns the step as XLA has compiled it."""
        with devices.computing(self._precision, 1):
            step = self._training.take_step.mapped
            return step.lower(self._training.carry, *self._arguments).compile().as_text()

    def first_step(self) -> FirstStep:
        before = devices.unreplicate(self._training.carry.trained)
        loss = float(devices.unreplicate(self._step())["loss"].compute())
        carry = self._training.carry
        moments = devices.unreplicate(optax.tree.get(carry.optimizer_state, "mu"))
        after = devices.unreplicate(carry.trained)
        # Adam's first moment is now a tenth of the gradient, with any L2 term.
        l2 = self._config.train.weight_decay * (self._config.train.optimizer == "adam")
        gradients = {path: 10 * moments[path] - l2 * before[path] for path in before}
        return FirstStep(loss, gradients, {path: after[path] - before[path] for path in after})

    def run(self) -> int:
        if not self._case.batches:
            jax.block_until_ready(self._step())
            return self._config.batch_size
        with devices.computing(self._precision, 1):  # A new engine has an empty cache.
            training = self._setup.engine().start(self._phase, self._task.index, self._state)
            steps = max(training.steps())
        training.params()
        return steps * self._config.batch_size

    def device_peak_bytes(self) -> int | None:
        return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")

    def _step(self) -> Any:
        training = self._training
        with devices.computing(self._precision, 1):
            training.carry, metrics = training.take_step(training.carry, *self._arguments)
        return metrics


def _model(config: ConfigDict) -> Classifier:
    precision, own = networks.resolve_precision(config.precision), config.model
    if own.weights:
        network = Network("vit", _VIT_B16, _CLASSES, own.image_size, (0.5,) * 3, (0.5,) * 3)
    else:
        network = networks.initial(own, _CLASSES)
    return classifier.with_spec(networks.build(network, precision), remat=config.remat)


def _last_task(config: ConfigDict, batches: int) -> Task:
    rng, count, tasks = np.random.default_rng(0), batches * config.batch_size, config.data.num_tasks
    classes = range(_CLASSES - _CLASSES // tasks, _CLASSES)
    pixels = rng.integers(256, size=(count, 32, 32, 3), dtype=np.uint8)
    labels = rng.integers(classes.start if config.model.weights else 0, _CLASSES, count, np.int32)
    examples = Examples(pixels.__getitem__, labels)
    return Task(tasks - 1, classes, (), examples, examples, (500,) * _CLASSES)


def _state(model: Classifier, method: str) -> State:
    """Returns random weights, and what `method` would have kept from the earlier tasks."""
    rng, side = np.random.default_rng(0), model.image_size

    def draw(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        return (path[-1].key == "scale") + 0.03 * rng.standard_normal(leaf.shape, np.float32)

    shapes = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, side, side, 3), "u1"), 1)
    params = jax.tree.map_with_path(draw, shapes["params"])
    if method == "hc2d":  # Under "only" the encoder is the same in all three networks.
        teachers = {"snapshot": 1, "hippocampal": 2}
        return {"params": params} | {
            name: params | {"readout": _perturbed(params["readout"], seed)}
            for name, seed in teachers.items()
        }
    if method == "arcl":
        total = rng.random((model.encoder.spec.depth, len(params["encoder"]["positions"])), "f4")
        total[:, 0] = 0
        return {"params": params, "masks": {"total": total, "images": np.float32(1)}}
    return {"params": params}


def _perturbed(params: PyTree, seed: int) -> PyTree:
    """Adds noise to a teacher. If it equalled the student, its loss term would be zero."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda leaf: leaf + 0.02 * rng.standard_normal(leaf.shape, "f4"), params)


def _flat(tree: PyTree) -> Flat:
    return jax.tree.map(np.asarray, traverse_util.flatten_dict(tree, sep="/"))


def _flops_per_image(config: ConfigDict, network: Network) -> float:
    """Counts one image's matrix products in the method's heaviest phase.

    For HC2D that is Phase II under "only". Work that is done once per batch is left out.
    """
    spec = network.spec
    patches = (network.image_size // spec["patch_size"]) ** 2
    embed = 2 * patches * 3 * spec["patch_size"] ** 2 * spec["width"]
    if network.kind == "vit":
        return embed + _vit_flops(spec, patches + 1, is_masked=config.method == "arcl")
    width, hidden = spec["width"], spec["mlp_ratio"] * spec["width"]
    blocks = spec["depth"] * 4 * patches * width * (2 * width + hidden + patches)
    scores = 2 * spec["heads"] * patches * width  # Of one class token. Pooling costs the same.
    token = 2 * scores + 4 * width * (width + hidden)
    if config.method == "dytox":  # The teacher has one token fewer.
        tasks = len(network.task_tokens)
        return 3 * embed + 4 * blocks + (4 * tasks - 1) * token
    share = config.hc2d.views / config.hc2d.consolidate.epochs or 1
    # The patches' gradient is needed even here, for the norm before the attention.
    return share * (embed + blocks + scores) + scores + 3 * token


def _vit_flops(spec: dict[str, Any], tokens: int, is_masked: bool) -> float:
    """Only Wq, Wk and Wv get gradients, and only the class token goes through the last block."""
    width = spec["width"]
    projection, product = 2 * tokens * width**2, 2 * tokens**2 * width
    rest = projection + 4 * tokens * width * spec["hidden"]  # The output matrix and the MLP.
    gradients = 2 if is_masked else 1
    block = 2 * rest + 3 * projection * (2 + gradients) + product * (4 + 2 * gradients)
    last = 2 * projection * (2 + gradients)
    return (spec["depth"] - 1) * block + last - 3 * projection  # Nothing flows below the first.
