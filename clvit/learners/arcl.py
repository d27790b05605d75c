"""ARCL-ViT: Seq-FT that masks the updates of Wq, Wk and Wv where earlier tasks attended."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PyTree

import arcl_jax
from clvit.data.streams import Batch, seed_for
from clvit.data.tasks import Task
from clvit.errors import UserError
from clvit.inference.surveys import Survey
from clvit.learners.base import Setup
from clvit.learners.task_heads import SeqFT
from clvit.models import classifier
from clvit.models.attention_maps import attention_maps
from clvit.models.self_attention import QKV, Attend, Reproject
from clvit.training.phase import (
    BatchLoss,
    FlatParams,
    Gradients,
    Phase,
    Scalar,
    Stage,
    State,
    Terms,
)

_AXES = {"released": "query", "paper": "key"}


class ARCL(SeqFT):
    """Masks gradients from the second task on, with the mean mask in the state's "masks"."""

    def __init__(self, setup: Setup):
        super().__init__(setup)
        if not setup.model.qkv_kernels:
            raise UserError(
                "method=arcl needs a pretrained ViT. Set model.weights, or use --config=arcl_cifar."
            )
        if (setup.model.image_size // setup.model.encoder.spec.patch_size) < 2:
            raise UserError("method=arcl needs more than one patch. Raise model.image_size.")
        self.options = setup.config.arcl
        self._kernels = setup.model.qkv_kernels

    def train_phase(self, task: Task) -> Phase:
        phase = super().train_phase(task)
        if task.index == 0:
            return phase
        return dataclasses.replace(
            phase,
            context=lambda state: self.context(task) | {"masks": self._masks(state)},
            loss=self._probed_loss,
            differentiate=self._paired_gradients,
            optimizer=self._masked_optimizer,
        )

    def retain(self, task: Task) -> list[Stage]:
        seed = seed_for(self.setup.config.seed, task.index, "masks")
        masks = Survey(
            "masks", self.setup.evaluator, task.train, self._image_masks, _add_masks, seed
        )
        return [*super().retain(task), masks]

    def for_report(self, state: State) -> dict[str, np.ndarray]:
        return {"masks": state["masks"]["total"] / state["masks"]["images"]}

    def _masks(self, state: State) -> Float[Array, "layers *heads tokens"]:
        masks = arcl_jax.MaskMean(**state["masks"]).mask
        if self.options.regions == "constant":  # A control: the same mean, but the same for all.
            return jnp.broadcast_to(masks.mean(axis=-1, keepdims=True), masks.shape)
        return masks

    def _probed_loss(self, params: PyTree, context: PyTree, batch: Batch) -> tuple[Scalar, Terms]:
        axis = self.options.axis or _AXES[self.options.reading]

        def attention(layer: int, qkv: QKV, reproject: Reproject, attend: Attend | None) -> Array:
            probe, mask = context["probes"][self._kernels[layer]], context["masks"][layer]
            # A prefix adapter's keys come after the tokens' keys, and are always masked.
            prompts = jnp.zeros((*mask.shape[:-1], qkv.key.shape[1] - mask.shape[-1]))
            mask = jnp.concatenate([mask, prompts], axis=-1)
            return arcl_jax.paired_attention(
                *qkv, reproject(probe), mask, axis=axis, attend=attend, default_scale=True
            )

        model = classifier.with_spec(self.setup.model, attention=attention).using(params)
        outputs = self.outputs(params, context, model.features(batch["image"]))
        return self.mean_loss(outputs, context, batch), {"mask_mean": context["masks"].mean()}

    def _paired_gradients(self, loss: BatchLoss, trained: FlatParams, context: PyTree) -> Gradients:
        probes = {path: jnp.zeros_like(trained[path]) for path in self._kernels}
        (value, terms), (plain, masked) = jax.value_and_grad(
            lambda trained, probes: loss(trained, context | {"probes": probes}),
            (0, 1),
            has_aux=True,
        )(trained, probes)
        return Gradients(value, terms, plain, {"masked_grads": masked})

    def _masked_optimizer(self, learning_rate: Scalar) -> optax.GradientTransformation:
        # A NaN must stop the run, and not pass as a step that did nothing.
        paired = arcl_jax.paired_optimizer(
            self.optimizer(learning_rate), clip=self.options.clip, max_consecutive_errors=0
        )

        # Pairing after the mean over devices sends two arrays for each kernel, and not three.
        def update(grads: PyTree, state: PyTree, params: PyTree, *, masked_grads: PyTree) -> PyTree:
            pairs = {
                path: arcl_jax.PairedGradient(grads[path], masked)
                for path, masked in masked_grads.items()
            }
            return paired.update(grads | pairs, state, params)

        # Saves name the optimiser's state by its path, which starts with a place in a chain.
        return optax.chain(optax.GradientTransformationExtraArgs(paired.init, update))

    def _image_masks(
        self, params: PyTree, batch: Batch
    ) -> Float[Array, "batch layers *heads tokens"]:
        options = self.options

        def of_one(attention: Array, seed: Array) -> Array:
            return arcl_jax.image_masks(
                attention[None],
                reading=options.reading,
                order=options.order or None,
                kind=options.maps,
                rule=options.threshold or None,
                regions="attention" if options.regions == "constant" else options.regions,
                per_head=options.per_head,
                prefix_tokens=self.setup.model.prefix_tokens,
                key=jax.random.key(seed),  # Seeded per image, so the device count has no effect.
            )[0]

        attention = attention_maps(self.setup.model, params, batch["image"], options.per_head)
        return jax.vmap(of_one)(attention, batch["seed"])


def _add_masks(state: State, masks: Float[np.ndarray, "images layers *heads tokens"]) -> State:
    before = arcl_jax.MaskMean(**state["masks"]) if "masks" in state else None
    return state | {"masks": jax.device_get(arcl_jax.update_mask_mean(before, masks)._asdict())}
