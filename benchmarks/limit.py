"""Measures the FLOP/s of one large matrix product, in JAX and in PyTorch."""

import numpy as np

_SHAPES = {False: (2048, 1024, 2048), True: (8192, 8192, 8192)}  # By whether it is a GPU.
_REPEATS = 8


class InJax:
    """`run` returns the floating-point operations that it did."""

    def __init__(self) -> None:
        import jax

        if jax.device_count() > 1:
            raise SystemExit("The baselines use one device, so JAX must see just one.")
        self.is_gpu = jax.default_backend() == "gpu"
        self.device = jax.devices()[0].device_kind
        dtype = "bfloat16" if self.is_gpu else "float32"
        self._pair = [jax.numpy.asarray(matrix, dtype) for matrix in _matrices(self.is_gpu)]

    def describe(self) -> tuple[str, bool]:
        """Returns the device's name, and whether it is a GPU."""
        return self.device, self.is_gpu

    def run(self) -> int:
        for _ in range(_REPEATS):
            product = self._pair[0] @ self._pair[1]
        product.block_until_ready()
        return _flops(self.is_gpu)


class InTorch:
    """The same measurement in PyTorch."""

    def __init__(self, is_gpu: bool):
        import torch

        place = ("cuda", torch.bfloat16) if is_gpu else ("cpu", torch.float32)
        self._is_gpu, self._pair = is_gpu, [torch.tensor(m).to(*place) for m in _matrices(is_gpu)]

    def run(self) -> int:
        for _ in range(_REPEATS):
            product = self._pair[0] @ self._pair[1]
        product[0, 0].item()
        return _flops(self._is_gpu)


def _matrices(is_gpu: bool) -> list[np.ndarray]:
    rows, inner, columns = _SHAPES[is_gpu]
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in ((rows, inner), (inner, columns))]


def _flops(is_gpu: bool) -> int:
    return 2 * _REPEATS * int(np.prod(_SHAPES[is_gpu]))
