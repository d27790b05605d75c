"""Augments images in JAX. Each result depends on the image and its seed alone.

The distributions are those of `Transform.augmented`, but the random numbers are JAX's.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from clvit.data.augment import autoaugment, crops, operations, randaugment
from clvit.data.augment.operations import NAMES, Canvas, Shape
from clvit.data.augment.transforms import Transform
from clvit.data.examples import Batch

_PolicyDraws = Float[Array, "2 4"]
_Choices = tuple[Int[Array, " 2"], Float[Array, " 2"]]  # Two operations, and their strengths.


@dataclasses.dataclass(frozen=True)
class Augment:
    """Augments a batch from `canvases.load`, replacing its "canvas" with an "image"."""

    transform: Transform

    def __call__(self, batch: Batch) -> Batch:
        images = jax.vmap(functools.partial(augmented, self.transform))(
            batch["canvas"], batch.get("shape"), batch["view_seed"]
        )
        rest = {name: batch[name] for name in batch.keys() - {"canvas", "shape", "view_seed"}}
        return rest | {"image": images}


def augmented(
    transform: Transform, canvas: Canvas, shape: Shape | None, seed: UInt32[Array, ""]
) -> crops.Square:
    """Crops, flips and applies the policy. `shape` is None if the image fills the canvas."""
    size, has_size = transform.size, shape is None and len(canvas) == transform.size
    shape = jnp.array(canvas.shape[:2]) if shape is None else shape
    draws = jax.random.uniform(jax.random.key(seed), (12 + 2 * crops.ATTEMPTS,))
    policy, place, (flip, light), sizes = jnp.split(draws, [8, 10, 12])
    policy, sizes = policy.reshape(2, 4), sizes.reshape(-1, 2)

    if transform.policy in autoaugment.POLICIES:  # ARCL's recipe has its policy before the crop.
        canvas = _in_turn(canvas, shape, autoaugment_choices(transform.policy, policy))
    if transform.crop == "resized":
        image = crops.resized(
            canvas, crops.random_box(shape, transform.least_area, sizes, place), size
        )
    else:
        image = canvas if has_size else crops.resized(canvas, crops.central_box(shape), size)
        image = crops.padded_crop(image, transform.padding, place)
    if transform.flip:
        image = crops.flipped(image, flip < 0.5)
    if transform.policy == "randaugment":
        choices = randaugment_choices(transform.magnitude, policy)
        image = _in_turn(image, jnp.array([size, size]), choices)
    if transform.brightness:
        image = (image * (1 + transform.brightness * (2 * light - 1))).clip(0, 255)
    return image.astype(jnp.uint8)


def randaugment_choices(magnitude: float, draws: _PolicyDraws) -> _Choices:
    """Picks two operations, each with probability ½, near `magnitude` out of 10."""
    which, is_used, size, sign = draws.T
    indices = jnp.array([NAMES.index(name) for name in randaugment.OPERATIONS])
    operation = indices[(which * len(indices)).astype(jnp.int32)]
    strength = (magnitude + 0.5 * jax.scipy.special.ndtri(size)).clip(0, 10) / 10
    return _used(is_used < 0.5, operation), jnp.where(sign < 0.5, -strength, strength)


def autoaugment_choices(policy: str, draws: _PolicyDraws) -> _Choices:
    """Picks one of the policy's sub-policies."""
    table = [
        [(NAMES.index(name), float(chance), int(level) / 9) for name, chance, level in pair]
        for pair in autoaugment.POLICIES[policy]
    ]
    which, is_used, _, sign = draws.T
    operation, chance, strength = jnp.array(table)[(which[0] * len(table)).astype(jnp.int32)].T
    operation = _used(is_used < chance, operation.astype(jnp.int32))
    return operation, jnp.where(sign < 0.5, -strength, strength)


def _used(is_used: Array, operation: Array) -> Array:
    return jnp.where(is_used, operation, NAMES.index("identity"))


def _in_turn(canvas: Canvas, shape: Shape, choices: _Choices) -> Canvas:
    # A loop, so that the operations are compiled once.
    return jax.lax.scan(
        lambda canvas, choice: (operations.apply(canvas, shape, *choice), None), canvas, choices
    )[0]


def mixed(batch: Batch, partners: Batch, share: Float[Array, " examples"]) -> Batch:
    """Mixup: returns `share` * image + (1 - `share`) * partner's image, with both labels."""
    own = share[:, None, None, None]
    blend = jnp.rint(own * batch["image"] + (1 - own) * partners["image"]).astype(np.uint8)
    return batch | {"image": blend, "other_label": partners["label"], "share": share}
