"""An image classifier in three parts, which learners can freeze and run separately."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PyTree, UInt8

from clvit.models import adapting, convit, families, layers, task_tokens, vit
from clvit.models.adapting import Adapter, Prompts
from clvit.models.families import convit_bank
from clvit.models.layers import ClassAttention, Features, Seeds, Tokens
from clvit.models.pretrained import Pretrained

PixelBatch = UInt8[ArrayLike, "batch side side 3"]
Logits = Float[Array, "batch classes"]
Count = Int[ArrayLike, ""]


class Head(nn.Module):
    """A linear layer, preceded by a layer norm for ConViT."""

    width: int
    classes: int
    has_norm: bool

    def setup(self) -> None:
        init = layers.fan_in_uniform(self.width)
        self.norm = convit.LayerNorm() if self.has_norm else lambda features: features
        self.linear = nn.Dense(self.classes, kernel_init=init, bias_init=init)

    def __call__(self, features: Features) -> Logits:
        return self.linear(self.norm(features))

    def inputs(self, features: Features) -> Features:
        """Returns what the linear layer sees, as does any head that is fitted in its place."""
        return self.norm(features)


class Classifier(nn.Module):
    """Pixels -> `encoder` -> tokens -> `readout`, the last block -> features -> `head` -> logits.

    The parameters have those three names at the top. The head has a column for every class of the
    run from the start, so shapes never change, and classes not yet seen get a logit of -inf.
    """

    encoder: Any  # The family's modules. Each has the backbone's `spec`.
    readout: Any
    head: Head | task_tokens.Heads
    image_size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    weights: str = ""  # NAME@COMMIT, if it started from the Hugging Face Hub.
    is_joined: bool = False  # Whether the mean patch token follows the features in an embedding.
    others: tuple["Classifier", ...] = ()  # Further backbones, which only `embed` runs.

    @property
    def family(self) -> families.Family:
        """The family of its backbone."""
        return families.of(self.encoder.spec)

    @property
    def can_join(self) -> bool:
        """Whether its embedding can be the class token followed by the mean patch token."""
        return isinstance(self.readout, vit.Readout) and not (self.family.head_norm or self.others)

    @property
    def class_tokens(self) -> int:
        """How many tokens read the patches in the last block."""
        return self.readout.count if isinstance(self.readout, task_tokens.Readout) else 1

    @property
    def prefix_tokens(self) -> int:
        """How many tokens stand before the patches in `attention_maps`."""
        return self.encoder.spec.prefix_tokens

    @property
    def qkv_kernels(self) -> tuple[str, ...]:
        """The path of each block's [Wq Wk Wv], if its blocks take adapters and ARCL's attention."""
        return tuple(f"{block}/qkv_kernel" for block in self.encoder.spec.blocks)

    @property
    def adapters(self) -> tuple[Adapter, ...]:
        """The adapters that `with_adapters` added."""
        return self.encoder.spec.adapters

    @nn.nowrap
    def using(self, params: PyTree) -> "Classifier":
        """Binds `params`, so that a method can be called: `model.using(params).encode(pixels)`."""
        return self.bind({"params": params})

    def __call__(
        self, pixels: PixelBatch, seen: Count, seeds: Seeds = None
    ) -> tuple[Logits, ClassAttention]:
        """Returns logits for the first `seen` classes, and the last block's attention."""
        features, attention = self.readout(self.encode(pixels, seeds), seeds)
        return layers.keep_first(self.head(features), seen), attention

    def encode(
        self, pixels: PixelBatch, seeds: Seeds = None, query: Features | None = None
    ) -> Tokens:
        """Normalises the pixels and runs all blocks but the last.

        Prompts need the images' `query`. A caller that has it already saves a pass.
        """
        mean, std = (np.array([[[values]]], np.float32) for values in (self.mean, self.std))
        images = (jnp.asarray(pixels, jnp.float32) / 255 - mean) / std
        if not any(isinstance(adapter, Prompts) for adapter in self.adapters):
            return self.encoder(images, seeds)
        return self.encoder(images, seeds, self.query(pixels) if query is None else query)

    def query(self, pixels: PixelBatch) -> Features:
        """Returns the features without any adapter, which an image's prompts are chosen by."""
        if self.is_initializing():
            return jnp.zeros((np.shape(pixels)[0], self.head.width))
        bare = with_spec(self, adapters=()).using(self.variables["params"])
        return jax.lax.stop_gradient(bare.features(pixels))

    def features(self, pixels: PixelBatch) -> Features:
        """Returns the backbone's output."""
        return self.readout(self.encode(pixels))[0]

    def embed(self, pixels: PixelBatch) -> Features:
        """Returns the embedding that classifier heads read. It starts with the normed features."""
        if self.is_joined:
            own = self.readout(self.encode(pixels), joined=True)[0]
        else:
            own = self.head.norm(self.features(pixels))
        if not self.others:
            return own
        # Backbones differ in scale. A scale that no data decides keeps the order of learning free.
        parts = [own, *(other.embed(pixels) for other in self.others)]
        return jnp.concatenate([*map(_at_unit_rms, parts)], axis=1)


def _at_unit_rms(features: Features) -> Features:
    features = features.astype(jnp.float32)
    return features * jax.lax.rsqrt((features * features).mean(axis=1, keepdims=True))


def with_spec(model: Classifier, **changes: Any) -> Classifier:
    """Returns the network with fields of its spec replaced, such as the attention routine."""
    spec = dataclasses.replace(model.encoder.spec, **changes)
    return model.clone(
        encoder=model.encoder.clone(spec=spec), readout=model.readout.clone(spec=spec)
    )


def with_task_tokens(model: Classifier, task_sizes: tuple[int, ...]) -> Classifier:
    """Returns the same ConViT with DyTox's token and head for each task."""
    assert model.family.task_tokens
    spec = model.encoder.spec
    return model.clone(
        readout=task_tokens.Readout(spec, len(task_sizes)),
        head=task_tokens.Heads(spec.width, task_sizes),
    )


def with_backbones(model: Classifier, count: int) -> Classifier:
    """Returns a bank of `count` such ConViTs. Its head has no norm, which would mix features."""
    spec = convit_bank.Spec(**vars(model.encoder.spec) | {"backbones": count})
    encoder, readout = convit_bank.Encoder(spec), convit_bank.Readout(spec)
    return model.clone(encoder=encoder, readout=readout, head=model.head.clone(has_norm=False))


def single_backbone(model: Classifier) -> Classifier:
    """Returns the plain ConViT that computes the features of one backbone of a bank."""
    sizes = {name: value for name, value in vars(model.encoder.spec).items() if name != "backbones"}
    spec = convit.Spec(**sizes)
    return model.clone(encoder=convit.Encoder(spec), readout=convit.Readout(spec))


def fresh_linear(rng: np.random.Generator, width: int, columns: int) -> dict[str, np.ndarray]:
    """Draws a head's linear layer on the host, from the distribution that `Head` starts with."""
    values = rng.uniform(-(width**-0.5), width**-0.5, (width + 1, columns)).astype(np.float32)
    return {"kernel": values[1:], "bias": values[0]}


def initial_params(model: Classifier, seed: int, pretrained: Pretrained | None = None) -> PyTree:
    """Draws the parameters that are not `pretrained`, and returns all of them on the host."""
    key = jax.random.key(seed)
    if pretrained:
        head = model.head.init(key, jnp.zeros((1, model.head.width)))["params"]
        return with_adapter_params(pretrained.params | {"head": jax.device_get(head)}, model, seed)
    # It runs once, so optimising it would only cost time.
    init = jax.jit(model.init, compiler_options={"xla_backend_optimization_level": 0})
    pixels = np.zeros((1, model.image_size, model.image_size, 3), np.uint8)
    return jax.device_get(init(key, pixels, 1)["params"])


def with_adapter_params(params: PyTree, model: Classifier, seed: int) -> PyTree:
    """Returns `params` with initial values for each adapter of the model that has none yet."""
    return adapting.with_missing(params, model.encoder.spec, seed)
