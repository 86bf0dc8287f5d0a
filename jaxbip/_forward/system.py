"""An ODE's functions, acting on flat states."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from .._core.functions import Function, frozen, optional_function, value_at
from .._core.inputs import PyTree, as_finite, float_dtype, on_device, squeezed
from .._core.module import Module, replaced
from .._model.forward import as_prediction


class System(Module):
    vector_field: Function
    initial_state: Any
    observe: Function | None
    jump: Function | None

    def __init__(self, vector_field: Any, initial_state: Any, observe: Any, jump: Any):
        self.vector_field = Function(vector_field, "vector_field")
        self.observe = optional_function(observe, "observe")
        self.jump = optional_function(jump, "jump")
        if callable(initial_state):
            self.initial_state = Function(initial_state, "initial_state")
        else:
            self.initial_state = as_state(
                initial_state, lambda leaf: on_device(as_finite(leaf, "initial_state"))
            )

    def frozen(self, u: PyTree, times: int) -> Self:
        system = replaced(self, initial_state=frozen(self.initial_state, u))
        state, t = system.state_template(u), jax.ShapeDtypeStruct((), float_dtype())
        path = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct((times, *leaf.shape), leaf.dtype), state
        )
        return replaced(
            system,
            vector_field=self.vector_field.frozen(t, state, u),
            jump=frozen(self.jump, t, state, u),
            observe=frozen(self.observe, path, u),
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

    def predict(self, path: jax.Array, u: PyTree) -> Any:
        states = self.unflatten(path, u)
        if self.observe is None:
            return states
        prediction = as_prediction(self.observe(states, u), "observe")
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
