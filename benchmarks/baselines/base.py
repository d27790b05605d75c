"""What the baselines share: the weights, the usual layers and the step around a loss."""

import abc
from collections.abc import Callable
from typing import Any

import einops
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.cases import FirstStep, Flat, Inputs

Weights = dict[str, Tensor]


def under(prefix: str, weights: Weights) -> Weights:
    """Returns a module's weights, by their paths inside it."""
    start = f"{prefix}/"
    return {path.removeprefix(start): w for path, w in weights.items() if path.startswith(start)}


def linear(w: Weights, name: str, x: Tensor) -> Tensor:
    """A dense layer, with a bias if it has one."""
    return functional.linear(x, w[f"{name}/kernel"].T, w.get(f"{name}/bias"))


def norm(w: Weights, name: str, x: Tensor, epsilon: float = 1e-5) -> Tensor:
    """A layer norm."""
    return functional.layer_norm(x, x.shape[-1:], w[f"{name}/scale"], w[f"{name}/bias"], epsilon)


def mlp(w: Weights, x: Tensor) -> Tensor:
    """A block's two dense layers."""
    return linear(w, "mlp/down", functional.gelu(linear(w, "mlp/up", x)))


def embed(w: Weights, images: Tensor, size: int) -> Tensor:
    """Maps [batch, side, side, 3] to [batch, patches, width]."""
    patches = einops.rearrange(images, "b (h p) (w q) c -> b (h w) (p q c)", p=size, q=size)
    return linear(w, "embed", patches)


def split_heads(x: Tensor, heads: int) -> Tensor:
    """Maps [batch, tokens, width] to [batch, heads, tokens, depth]."""
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def join_heads(x: Tensor) -> Tensor:
    """Undoes `split_heads`."""
    return x.transpose(1, 2).flatten(2)


class Baseline(abc.ABC):
    """Steps on one batch with fused Adam. On a GPU the loss runs under bfloat16 autocast.

    Attributes:
        compiled: Wraps the parts of the loss that repeat: `torch.compile`, if that is asked for.
    """

    def __init__(self, inputs: Inputs):
        self.config, self.spec = inputs.config, inputs.spec
        self.compiled: Callable[..., Any] = torch.compile if inputs.is_compiled else lambda f: f
        self.device = "cuda" if inputs.is_gpu else "cpu"
        self.trained = {path: w.requires_grad_() for path, w in self._put(inputs.trained).items()}
        self.weights = self.trained | self._put(inputs.frozen)
        self.context, self.batch = self._put(inputs.context), self._put(inputs.batch)
        is_adamw = self.config["train.optimizer"] == "adamw"
        groups: dict[tuple[float, float], dict[str, Any]] = {}
        for path, weight in self.trained.items():
            factor = self.config["train.head_rate_factor"] if path.startswith("slot/") else 1
            decay = self.config["train.weight_decay"] * (weight.ndim > 1 or not is_adamw)
            group = {"lr": inputs.learning_rate * factor, "weight_decay": decay, "params": []}
            groups.setdefault((factor, decay), group)["params"].append(weight)
        kind = torch.optim.AdamW if is_adamw else torch.optim.Adam
        self.optimizer = kind([*groups.values()], fused=True)

    @abc.abstractmethod
    def loss(self) -> Tensor:
        """Runs the forward pass."""

    def update(self) -> None:
        """Applies the gradients."""
        self.optimizer.step()

    def first_step(self) -> FirstStep:
        before = {path: weight.detach().clone() for path, weight in self.trained.items()}
        loss = self._step().item()
        outcome = FirstStep(
            loss,
            {
                path: w.grad.numpy(force=True)
                for path, w in self.trained.items()
                if w.grad is not None
            },
            {path: (w - before[path]).numpy(force=True) for path, w in self.trained.items()},
        )
        del before
        if self.device == "cuda":  # The check's copies are not the step's memory.
            torch.cuda.reset_peak_memory_stats()
        return outcome

    def run(self) -> int:
        self._step()
        if self.device == "cuda":
            torch.cuda.synchronize()
        return len(self.batch["label"])

    def device_peak_bytes(self) -> int | None:
        return torch.cuda.max_memory_allocated() if self.device == "cuda" else None

    def _step(self) -> Tensor:
        self.optimizer.zero_grad()
        with torch.autocast(self.device, torch.bfloat16, enabled=self.device == "cuda"):
            loss = self.loss()
        loss.backward()
        self.update()
        return loss.detach()

    def _put(self, arrays: Flat) -> Weights:
        return {path: torch.tensor(array, device=self.device) for path, array in arrays.items()}
