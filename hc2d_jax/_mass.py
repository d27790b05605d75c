"""Refuses a `mass` that is no share, such as 80 for 80%, which would select every patch."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

_Function = TypeVar("_Function", bound=Callable[..., Any])


def checks_mass(jitted: _Function) -> _Function:
    """Checks the `mass` argument of a jitted function while it is still a number."""
    return cast(_Function, _Checked(jitted))


def unchecked(function: _Function) -> _Function:
    """Returns the jitted function itself, for a caller whose `mass` has been checked."""
    return cast(Any, function).__wrapped__


class _Checked:
    def __init__(self, jitted: Callable[..., Any]):
        functools.update_wrapper(self, jitted)
        self._jitted, self._signature = jitted, inspect.signature(jitted)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        mass = self._signature.bind(*args, **kwargs).arguments.get("mass", 1)
        if isinstance(mass, jax.core.Tracer):
            return _nan_unless(_is_share(mass), self._jitted(*args, **kwargs))
        if not _is_share(np.asarray(mass)).all():
            raise ValueError(f"mass must be a share from 0 to 1, such as 0.8 for 80%; got {mass}.")
        return self._jitted(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._jitted, name)  # Such as `lower`.

    def __reduce__(self) -> str:
        return self.__qualname__  # Pickled by name, as a function is.


def _is_share(mass: Any) -> Any:
    return (mass >= 0) & (mass <= 1)


def _nan_unless(is_right: Any, result: Any) -> Any:
    """A traced mass cannot be refused, so a wrong one makes the loss NaN. A mask stays as it is."""
    if isinstance(result, tuple):
        return _nan_unless(is_right, result[0]), result[1]
    return result if result.dtype == bool else jnp.where(is_right, result, jnp.nan)
