"""An ODE's functions, acting on flat states."""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from .._core.functions import Function, frozen, optional_function, signature_of, value_at
from .._core.inputs import PyTree, as_finite, float_dtype, on_device, squeezed, tree_size
from .._core.module import Module, replaced
from .._model.forward import as_prediction


class System(Module):
    vector_field: Function
    initial_state: Any
    observe: Function | None
    jump: Function | None
    observes_tuple: bool = eqx.field(static=True)
    frozen_for: Any = eqx.field(static=True, default=None)

    def __init__(self, vector_field: Any, initial_state: Any, observe: Any, jump: Any):
        self.vector_field = Function(vector_field, "vector_field")
        self.observe = optional_function(observe, "observe")
        self.jump = optional_function(jump, "jump")
        self.observes_tuple = type(initial_state) is tuple  # `frozen` has the last word
        if callable(initial_state):
            self.initial_state = Function(initial_state, "initial_state")
        else:
            self.initial_state = as_state(
                initial_state, lambda leaf: on_device(as_finite(leaf, "initial_state"))
            )

    def frozen(self, u: PyTree, times: int) -> Self:
        signature = (signature_of((u,)), times)
        if self.frozen_for == signature:
            return self
        system = replaced(self, initial_state=frozen(self.initial_state, u), frozen_for=signature)
        state, t = system.state_template(u), jax.ShapeDtypeStruct((), float_dtype())
        field = self.vector_field.frozen(t, state, u)
        # A tuple of numbers is an array, unless the field too returns a tuple, as for a pytree.
        start, slope = jax.eval_shape(
            lambda *a: (value_at(system.initial_state, a[2]), field(*a)), t, state, u
        )
        is_tuple = (self.observes_tuple or type(start) is tuple) and type(slope) is tuple
        system = replaced(
            system, vector_field=field, observes_tuple=is_tuple and hasattr(state, "shape")
        )
        path = jax.ShapeDtypeStruct((times, tree_size(state)), t.dtype)
        observed = jax.eval_shape(lambda *a: system._for_observe(*a), path, u)
        return replaced(
            system, jump=frozen(self.jump, t, state, u), observe=frozen(self.observe, observed, u)
        )

    def start(self, u: PyTree) -> PyTree:
        return as_state(value_at(self.initial_state, u), lambda leaf: jnp.asarray(leaf, float))

    def state_template(self, u: PyTree) -> PyTree:
        return jax.eval_shape(lambda u: self.start(u), u)

    def flat_start(self, u: PyTree) -> jax.Array:
        return ravel_pytree(self.start(u))[0]

    def flat_field(self, t: Any, z: jax.Array, u: PyTree) -> jax.Array:
        return self._apply(self.vector_field, "vector_field", t, z, u)

    def flat_jump(self, t: Any, z: jax.Array, u: PyTree) -> jax.Array:
        return z if self.jump is None else self._apply(self.jump, "jump", t, z, u)

    def _apply(self, function: Function, name: str, t: Any, z: jax.Array, u: PyTree) -> jax.Array:
        state = ravel_pytree(self.start(u))[1](z)
        result = as_state(function(t, state, u), lambda leaf: jnp.asarray(leaf, float))
        if _layout(result) != _layout(state):
            got, wanted = (jax.tree.map(jnp.shape, tree) for tree in (result, state))
            raise ValueError(f"{name} must return the state's shape {wanted}, got {got}")
        return ravel_pytree(result)[0]

    def unflatten(self, path: jax.Array, u: PyTree) -> PyTree:
        """States in the user's form, each array with a first axis of times."""
        return jax.vmap(ravel_pytree(self.start(u))[1])(path)

    def _for_observe(self, path: jax.Array, u: PyTree) -> PyTree:
        return tuple(path.T) if self.observes_tuple else self.unflatten(path, u)

    def predict(self, path: jax.Array, u: PyTree) -> Any:
        if self.observe is None:
            return self.unflatten(path, u)
        prediction = as_prediction(self.observe(self._for_observe(path, u), u), "observe")
        # `observe` may drop or clip the component that failed.
        hidden = ~jnp.all(jnp.isfinite(path)) & jnp.all(jnp.isfinite(prediction))
        return jnp.where(hidden, jnp.nan, prediction)


def as_state(value: Any, convert: Callable[[Any], jax.Array]) -> PyTree:
    """A pytree of arrays. A list or plain tuple of numbers is one array."""

    def is_array(node: Any) -> bool:
        if type(node) is tuple:
            return all(getattr(item, "shape", ()) == () and _is_numeric(item) for item in node)
        return type(node) is list and _is_numeric(node)

    return jax.tree.map(convert, value, is_leaf=is_array)


def _is_numeric(node: Any) -> bool:
    if type(node) is list:
        alike = len({getattr(item, "shape", ()) for item in node}) == 1
        return alike and all(map(_is_numeric, node))
    return jax.tree_util.all_leaves([node])


def _layout(state: PyTree) -> Any:
    leaves, structure = jax.tree.flatten(state)
    return structure, [squeezed(leaf.shape) for leaf in leaves]
