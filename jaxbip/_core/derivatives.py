"""Derivative rules that keep failed evaluations out of gradients."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from .inputs import PyTree


def guarded(function: Callable[[PyTree], jax.Array], x: PyTree) -> jax.Array:
    """The scalar `function(x)`, with derivative zero wherever its value is not finite."""
    return _guarded((eqx.filter_closure_convert(function, x), x))


def forward_differentiated(function: Callable[[PyTree], Any], x: PyTree) -> Any:
    """`function(x)`, an array and a flag, differentiated through the array's forward Jacobian.

    The result supports both modes though `function` needs only the forward one. Rows of the
    Jacobian that belong to non-finite outputs are zero.
    """
    return _forward_differentiated((eqx.filter_closure_convert(function, x), x))


def _call(closure: tuple[Any, PyTree]) -> Any:
    function, x = closure
    return function(x)


def _of_moving_inputs(primals: Any, tangents: Any) -> tuple[Callable[..., Any], PyTree, PyTree]:
    """Restrict a closure to the inputs that have a tangent."""
    (closure,), (tangent,) = primals, tangents
    structure: Any
    leaves, structure = jax.tree.flatten(closure)
    directions = structure.flatten_up_to(tangent)
    moving = {i: leaf for i, leaf in enumerate(leaves) if directions[i] is not None}

    def restricted(moved: dict[int, Any]) -> Any:
        return _call(structure.unflatten([moved.get(i, leaf) for i, leaf in enumerate(leaves)]))

    return restricted, moving, {i: directions[i] for i in moving}


_guarded = eqx.filter_custom_jvp(_call)
_forward_differentiated = eqx.filter_custom_jvp(_call)


@_guarded.def_jvp
def _guarded_jvp(primals: Any, tangents: Any) -> Any:
    function, x, direction = _of_moving_inputs(primals, tangents)
    value, linear = jax.linearize(function, x)

    def masked(tangent: jax.Array) -> jax.Array:
        return jnp.where(jnp.isfinite(value), tangent, 0)

    # Masking the input protects reverse mode; masking the output, forward mode.
    return value, masked(linear(jax.tree.map(masked, direction)))


@_forward_differentiated.def_jvp
def _forward_differentiated_jvp(primals: Any, tangents: Any) -> Any:
    function, x, direction = _of_moving_inputs(primals, tangents)
    flat, unravel = ravel_pytree(x)

    def with_outputs(flat: jax.Array) -> Any:
        value, flag = function(unravel(flat))
        return value, (value, flag)

    jacobian, (value, flag) = jax.jacfwd(with_outputs, has_aux=True)(flat)
    jacobian = jnp.where(jnp.isfinite(value)[..., None], jacobian, 0)
    return (value, flag), (jnp.sum(jacobian * ravel_pytree(direction)[0], axis=-1), None)
