"""Users' callables as pytrees whose leaves are all arrays."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from .inputs import as_floats, on_device
from .module import Module, replaced
from .products import full_precision


@dataclasses.dataclass(frozen=True)
class _Recording:
    """What a function computed for one signature. Recordings that read alike are equal."""

    signature: Any
    outputs: Any
    text: str = dataclasses.field(repr=False)
    jaxpr: Any = dataclasses.field(compare=False, repr=False)


class Function(Module):
    """Calls a function, or a callable pytree whose arrays stay visible to `jit` and `grad`."""

    arrays: list[Any]
    captured: list[Any]
    others: tuple[Any, ...] = eqx.field(static=True)
    structure: Any = eqx.field(static=True)
    recording: _Recording | None = eqx.field(static=True)

    def __init__(self, function: Callable[..., Any], name: str):
        if not callable(function):
            raise ValueError(f"{name} must be a function, got {type(function).__name__}")
        leaves, self.structure = jax.tree.flatten(function)
        self.arrays = [leaf if eqx.is_array(leaf) else None for leaf in leaves]
        self.others = tuple(None if eqx.is_array(leaf) else leaf for leaf in leaves)
        self.captured, self.recording = [], None

    def __call__(self, *args: Any) -> Any:
        recording = self.recording
        if recording is None or recording.signature != signature_of(args):
            return self._run(self.arrays, args)
        inputs = jax.tree.leaves((self.arrays, args))
        return recording.outputs.unflatten(
            jax.core.eval_jaxpr(recording.jaxpr, self.captured, *inputs)
        )

    def _run(self, arrays: list[Any], args: tuple[Any, ...]) -> Any:
        leaves = [other if array is None else array for array, other in zip(arrays, self.others)]
        with full_precision():
            return jax.tree.unflatten(self.structure, leaves)(*args)

    def frozen(self, *examples: Any) -> "Function":
        """The function as it behaves now, for arguments shaped like `examples`.

        JAX finds compiled code by a function's identity, so after a global variable changes it
        would silently run the old model. Here the arrays that the function reads become leaves,
        and the rest of its behaviour becomes part of its identity.
        """
        signature = signature_of(examples)
        if self.recording is not None and self.recording.signature == signature:
            return self
        record = jax.make_jaxpr(lambda arrays, args: self._run(arrays, args), return_shape=True)
        closed, outputs = record(self.arrays, examples)
        text = re.sub(r" at 0x\w+", "", str(closed.jaxpr))
        recording = _Recording(signature, jax.tree.structure(outputs), text, closed.jaxpr)
        captured = [
            c if isinstance(c, jax.Array) else on_device(np.array(c)) for c in closed.consts
        ]
        return replaced(self, recording=recording, captured=captured)


def signature_of(args: tuple[Any, ...]) -> Any:
    leaves, structure = jax.tree.flatten(args)
    return structure, tuple((kind.shape, kind.dtype) for kind in map(jax.typeof, leaves))


def optional_function(function: Callable[..., Any] | None, name: str) -> Function | None:
    return None if function is None else Function(function, name)


def value_at(value: Any, u: Any) -> Any:
    """For arguments that may be a value or a function of u."""
    return value(u) if isinstance(value, Function) else value


def frozen(value: Any, *examples: Any) -> Any:
    """For arguments that may be a value or a function."""
    return value.frozen(*examples) if isinstance(value, Function) else value


def as_unknown(u: Any, place: Callable[[Any], Any] = on_device) -> Any:
    """u as an array or a dict of arrays, for callers that have no prior to check it against."""
    if isinstance(u, dict):
        return {name: as_unknown(value, place) for name, value in u.items()}
    return place(as_floats(u, "u"))
