"""Adapters: small trainable parts inside a pretrained ViT. They are data, and saved with a model.

A learner adds them in its constructor, by `with_adapters`, and trains the pattern "*/adapters/*".
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import einops
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from clvit.errors import UserError
from clvit.models import classifier, layers, prompts, self_attention
from clvit.models.adapting import Adapter, Prompts
from clvit.models.classifier import Classifier
from clvit.models.layers import Rows, Tokens
from clvit.models.self_attention import QKV

_PROJECTIONS = ("query", "key", "value")
_EXTENDED = ("key", "value")


@dataclasses.dataclass(frozen=True)
class LoRA(Adapter):
    """Adds `scale * down @ up`, of that `rank`, to each projection in `targets` (Hu et al., 2022).

    A block's parameters are TARGET/down [width, rank] and TARGET/up [rank, width], which starts
    at zero. The paper's alpha is `scale * rank`.
    """

    can_fold = True
    rank: int = 8
    targets: Sequence[str] = ("query", "value")
    scale: float = 1.0
    name: str = dataclasses.field(default="lora", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_sizes("rank")
        if not self.targets or not set(self.targets) <= set(_PROJECTIONS):
            raise UserError(f"LoRA's targets are some of {_PROJECTIONS}, not {self.targets!r}.")

    def draw(self, key: Array, width: int) -> PyTree:
        keys = dict(zip(_PROJECTIONS, jax.random.split(key, 3), strict=True))
        return {target: _down_and_up(keys[target], width, self.rank) for target in self.targets}

    def projected(self, params: PyTree, normed: Tokens, qkv: QKV) -> QKV:
        # The thin factors are applied in turn, so no gradient of a whole kernel is computed.
        def adapted(target: str, part: Array) -> Array:
            if target not in params:
                return part
            rows = normed[:, : part.shape[1]].reshape(-1, normed.shape[-1])
            down, up = (params[target][name].astype(rows.dtype) for name in ("down", "up"))
            return part + ((rows @ down) * self.scale @ up).reshape(part.shape)

        return QKV(*map(adapted, _PROJECTIONS, qkv))

    def folded(
        self, params: PyTree, qkv_kernel: Float[Array, "width three_width"]
    ) -> Float[Array, "width three_width"]:
        kernels = dict(zip(_PROJECTIONS, jnp.split(qkv_kernel, 3, axis=1), strict=True))
        for target, factors in params.items():
            change = jnp.matmul(factors["down"], factors["up"], precision="highest")
            kernels[target] += self.scale * change
        return jnp.hstack([*kernels.values()])


@dataclasses.dataclass(frozen=True)
class Bottleneck(Adapter):
    """A narrow ReLU network beside the MLP, as in AdaptFormer (Chen et al., 2022).

    A block's parameters are down [width, hidden], up [hidden, width], down_bias and up_bias. All
    but the first start at zero. Its output is multiplied by `scale`.
    """

    hidden: int = 64
    scale: float = 0.1
    name: str = dataclasses.field(default="bottleneck", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_sizes("hidden")

    def draw(self, key: Array, width: int) -> PyTree:
        biases = {"down_bias": jnp.zeros(self.hidden), "up_bias": jnp.zeros(width)}
        return _down_and_up(key, width, self.hidden) | biases

    def beside_mlp(self, params: PyTree, x: Rows, output: Rows) -> Rows:
        hidden = jax.nn.relu(x @ params["down"] + params["down_bias"][None])
        return output + self.scale * (hidden @ params["up"] + params["up_bias"][None])


@dataclasses.dataclass(frozen=True)
class Prefix(Adapter):
    """`length` more keys and as many values, for all tokens to attend to (Li and Liang, 2021).

    A block's parameters are key and value, each [length, width]. They start uniform in ±`spread`,
    or in [0, `spread`] if not `signed`. Unlike other adapters, a new one changes the features.
    """

    length: int = 5
    spread: float = 1.0
    signed: bool = dataclasses.field(default=True, kw_only=True)
    name: str = dataclasses.field(default="prefix", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_sizes("length")

    def draw(self, key: Array, width: int) -> PyTree:
        shape = 2, self.length, width
        keys, values = self.spread * jax.random.uniform(key, shape, minval=-self.signed)
        return {"key": keys, "value": values}

    def extended(self, params: PyTree, qkv: QKV) -> QKV:
        rows = (einops.repeat(params[name], "n w -> b n w", b=len(qkv.key)) for name in _EXTENDED)
        return self_attention.extended(qkv, *rows)


KINDS: dict[str, type[Adapter]] = {
    "lora": LoRA,
    "bottleneck": Bottleneck,
    "prefix": Prefix,
    "prompt_pool": prompts.Pool,
    "task_prefixes": prompts.TaskPrefixes,
    "prompt_components": prompts.Components,
}


def with_adapters(model: Classifier, *adapters: Adapter) -> Classifier:
    """Returns the model with `adapters` too. One that it has already is not added again."""
    if not adapters:
        return model
    if not model.qkv_kernels:
        raise UserError("Adapters need a pretrained ViT, and this is a ConViT. Set model.weights.")
    by_name = {one.name: one for one in model.adapters}
    for adapter in adapters:
        depth = len(model.qkv_kernels) - isinstance(adapter, Prompts)  # Not the last block.
        describe(adapter)  # Raises now, and not after training, if the adapter cannot be saved.
        if not adapter.name.isidentifier():
            raise UserError(f"An adapter's name is one word, such as lora_2, not {adapter.name!r}.")
        if adapter.layers is not None and not set() < set(adapter.layers) <= set(range(depth)):
            raise UserError(f"{adapter} must name some of the model's layers, 0 to {depth - 1}.")
        if isinstance(adapter, prompts.Pool) and not model.encoder.spec.class_token:
            raise UserError("A pool of prompts needs a backbone with a class token.")
        if by_name.setdefault(adapter.name, adapter) != adapter:
            raise UserError(
                f"The model has {by_name[adapter.name]}, so it cannot take {adapter}.\n"
                "Keep its settings, or give the new adapter another name."
            )
    return classifier.with_spec(model, adapters=tuple(by_name.values()))


def describe(adapter: Adapter) -> dict[str, Any]:
    """Returns a JSON description of the adapter."""
    if (kind := next((k for k, cls in KINDS.items() if type(adapter) is cls), None)) is None:
        raise UserError(
            f"{type(adapter).__name__} cannot be saved, because a saved model names no code.\n"
            "Use LoRA, Bottleneck or Prefix, or give it a row in clvit/models/adapters.py."
        )
    values = vars(adapter).items()
    return {"kind": kind} | {k: list(v) if isinstance(v, tuple) else v for k, v in values}


def build(description: dict[str, Any]) -> Adapter:
    """Undoes `describe`."""
    settings = dict(description)
    if (kind := settings.pop("kind")) not in KINDS:
        raise UserError(f"The model has a {kind} adapter, which this clvit lacks. Upgrade clvit.")
    return KINDS[kind](**settings)


def _down_and_up(key: Array, width: int, narrow: int) -> dict[str, Array]:
    down = layers.fan_in_uniform(width)(key, (width, narrow))
    return {"down": down, "up": jnp.zeros((narrow, width))}
