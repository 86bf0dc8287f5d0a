"""The derivative of a mode with respect to everything in its problem."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from .._core.inputs import epsilon
from .._core.products import full_precision
from .._model.problem import InverseProblem
from .descent import FEW_UNKNOWNS, energy_of
from .gauss_newton import conjugate_gradients

_MOST_CG_STEPS = 20000


def attached(problem: InverseProblem, w: jax.Array) -> jax.Array:
    """The mode w of the density of u, with dw = -H^-1 d(gradient) for the full Hessian H."""
    gradient = jax.grad(lambda w: energy_of(problem, 1.0, w))
    solve = _dense_solve if len(w) <= FEW_UNKNOWNS else _iterative_solve
    with full_precision():
        return jax.lax.custom_root(gradient, w, lambda _, w: w, solve)


def _dense_solve(product: Callable[[jax.Array], jax.Array], b: jax.Array) -> jax.Array:
    hessian = jax.vmap(product)(jnp.eye(len(b)))
    # On a boundary a coordinate no longer moves u, and its row is zero.
    return jnp.linalg.solve(hessian + jnp.diag(jnp.all(hessian == 0, axis=0)), b)


def _iterative_solve(product: Callable[[jax.Array], jax.Array], b: jax.Array) -> jax.Array:
    def solve(product: Callable[[jax.Array], jax.Array], b: jax.Array) -> jax.Array:
        goal = epsilon() ** 1.5 * (b @ b)
        x, squared = conjugate_gradients(product, b, goal, _MOST_CG_STEPS)
        return jnp.where(squared <= goal, x, jnp.nan)

    return jax.lax.custom_linear_solve(product, b, solve, symmetric=True)
