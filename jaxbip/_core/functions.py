"""Users' callables as pytrees whose leaves are all arrays."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax

from .inputs import as_floats, on_device


class Function(eqx.Module):
    """Calls a function, or a callable pytree whose arrays stay visible to `jit` and `grad`."""

    arrays: list[Any]
    others: tuple[Any, ...] = eqx.field(static=True)
    structure: Any = eqx.field(static=True)

    def __init__(self, function: Callable[..., Any], name: str):
        if not callable(function):
            raise ValueError(f"{name} must be a function, got {type(function).__name__}")
        leaves, self.structure = jax.tree.flatten(function)
        self.arrays = [leaf if eqx.is_array(leaf) else None for leaf in leaves]
        self.others = tuple(None if eqx.is_array(leaf) else leaf for leaf in leaves)

    def __call__(self, *args: Any) -> Any:
        leaves = [
            other if array is None else array for array, other in zip(self.arrays, self.others)
        ]
        # Accelerators otherwise round float32 products to about three digits.
        with jax.default_matmul_precision("highest"):
            return jax.tree.unflatten(self.structure, leaves)(*args)


def optional_function(function: Callable[..., Any] | None, name: str) -> Function | None:
    return None if function is None else Function(function, name)


def value_at(value: Any, u: Any) -> Any:
    """For arguments that may be a value or a function of u."""
    return value(u) if isinstance(value, Function) else value


def as_unknown(u: Any) -> Any:
    """u as an array or a dict of arrays, for callers that have no prior to check it against."""
    if isinstance(u, dict):
        return {name: as_unknown(value) for name, value in u.items()}
    return on_device(as_floats(u, "u"))
