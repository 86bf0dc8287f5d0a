"""Move the part of a vector field that depends only on u out of the time loop."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal


def hoisted(function: Callable[..., jax.Array], *examples: Any) -> Callable[..., jax.Array]:
    """`function`, with all that does not depend on its array arguments computed now.

    Divisions by such constants become products with their reciprocals, which are several times
    cheaper on a CPU. Results agree to rounding. XLA does neither of these itself.
    """
    closed = jax.make_jaxpr(function)(*examples)
    jaxpr = closed.jaxpr
    known = dict(zip(jaxpr.constvars, closed.consts))

    def is_known(atom: Any) -> bool:
        return isinstance(atom, Literal) or atom in known

    remaining = []
    for eqn in jaxpr.eqns:
        if all(map(is_known, eqn.invars)) and not eqn.effects:
            _run(eqn, known)
        elif eqn.primitive.name == "div" and is_known(eqn.invars[1]) and _is_float(eqn.outvars[0]):
            remaining.append((eqn, 1 / _read(eqn.invars[1], known)))
        else:
            remaining.append((eqn, None))

    def evaluate(*args: Any) -> jax.Array:
        values = known | dict(zip(jaxpr.invars, args))
        for eqn, reciprocal in remaining:
            if reciprocal is None:
                _run(eqn, values)
            else:
                values[eqn.outvars[0]] = _read(eqn.invars[0], values) * reciprocal
        return _read(jaxpr.outvars[0], values)

    return evaluate


def uses_first_argument(function: Callable[..., Any], *examples: Any) -> bool:
    jaxpr = jax.make_jaxpr(function)(*examples).jaxpr
    used = [*jaxpr.outvars, *(atom for eqn in jaxpr.eqns for atom in eqn.invars)]
    return any(atom is jaxpr.invars[0] for atom in used)


def _is_float(variable: Any) -> bool:
    return bool(jnp.issubdtype(variable.aval.dtype, jnp.floating))


def _read(atom: Any, values: dict[Any, Any]) -> Any:
    return jnp.asarray(atom.val, atom.aval.dtype) if isinstance(atom, Literal) else values[atom]


def _run(eqn: Any, values: dict[Any, Any]) -> None:
    primitive = eqn.primitive
    arguments = [_read(atom, values) for atom in eqn.invars]
    results = primitive.bind(*arguments, **primitive.get_bind_params(eqn.params))
    values.update(zip(eqn.outvars, results if primitive.multiple_results else [results]))
