"""Independent draws of a linear-Gaussian posterior, at any size."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._batch.engine import map_rows
from .._core.derivatives import linearised
from .._core.inputs import epsilon, float_dtype, host_generator
from .._core.products import full_precision
from .._optimise.conjugate import fits_densely
from .._optimise.gauss_newton import conjugate_gradients
from .._optimise.search import Survey
from .folding import folded

_MOST_CG_STEPS, _BLOCK_NUMBERS, _HOST_DRAWS = 5000, 2**23, 512


def exact_draws(found: Survey, chains: int, key: jax.Array, first: int, last: int) -> np.ndarray:
    """White draws from number `first` on, as (chain, draw, dimension): as many as a block holds."""
    mode = found.modes[0]
    if fits_densely(found.problem):  # the factor is exact
        block, skip = divmod(first, _HOST_DRAWS)
        generator = host_generator(key, block)
        normals = generator.standard_normal((_HOST_DRAWS, chains, len(mode.point)))
        points = mode.point + mode.factor.times(normals[skip : skip + last - first])
        return points.swapaxes(0, 1).astype(float_dtype())
    shared = jax.device_put((folded(found.problem), mode.point, mode.factor, key))
    most = max(1, _BLOCK_NUMBERS // (chains * len(mode.point)))
    numbers = np.arange(chains)[:, None] + chains * np.arange(first, min(last, first + most))
    points = map_rows(_draw, shared, numbers.ravel(), spread=True)
    if not np.isfinite(points).all():
        raise RuntimeError("conjugate gradients did not converge; use method='laplace-hmc'")
    return points.reshape(*numbers.shape, -1)


def _draw(shared: Any, number: jax.Array) -> jax.Array:
    problem, mode, root, key = shared
    return perturbed_solution(problem, mode, root.times, jax.random.fold_in(key, number))


def perturbed_solution(problem: Any, start: jax.Array, times: Any, key: jax.Array) -> jax.Array:
    """The minimiser of |r(w) + xi|^2 + |w + eta|^2 for standard normal xi and eta; NaN on failure.

    Conjugate gradients run from `start`, preconditioned by the covariance root `times`.
    """
    prior, size, goal = problem.prior, len(start), epsilon() ** 0.75
    residual, push, pull = linearised(lambda w: problem.likelihood.residual(prior.to_u(w)), start)
    normals = jax.random.normal(key, (size + len(residual),))

    def product(x: jax.Array) -> jax.Array:
        v = times(x)
        return transposed(v + pull(push(v)))

    def transposed(v: jax.Array) -> jax.Array:
        return jax.linear_transpose(times, start)(v)[0]

    load = -transposed(start + normals[:size] + pull(residual + normals[size:]))
    with full_precision():
        x, squared = conjugate_gradients(product, load, goal, _MOST_CG_STEPS)
    return jnp.where(squared <= goal, start + times(x), jnp.nan)
