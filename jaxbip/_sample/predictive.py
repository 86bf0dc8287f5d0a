"""Posterior predictive draws."""

from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from .._core.inputs import KeyLike, PyTree, as_count, as_key, host_generator
from .._core.randomness import folded_in
from .._problem.likelihood import DataLikelihood
from .._problem.problem import InverseProblem, check_problem
from .._problem.random_problem import conditional_of
from .._runtime.batch import map_rows
from .._runtime.resources import require_memory
from .sampler import Compound
from .samples import Samples


def predictive(
    problem: InverseProblem | Compound,
    samples: Samples,
    *,
    key: KeyLike,
    draws: int = 1000,
    noise: bool = True,
) -> Any:
    """Draw new data, as (draws, *data shape), with values also where the data are missing.

    Each comes from a posterior draw, chosen evenly from `samples`; if those were run with `keep`,
    from their spot checks. `problem` may have other times or points than the one sampled.
    Without `noise`, the forward model's outputs are returned.

    A combined problem gives a tuple with such an array for each part, or None for a part that has
    no forward model and noise.
    """
    plain: PyTree = problem
    if isinstance(problem, Compound):
        plain = jax.eval_shape(problem.conditional, np.zeros(problem.prior.dimension))[0]
    check_problem(plain)
    if isinstance(samples, Samples):
        problem = samples.in_own_coordinates(problem)
    if not isinstance(samples, Samples) or not samples.has_prior(problem.prior):
        raise ValueError("samples must come from jb.sample, on a problem with the same prior")
    count, pool = as_count(draws, "draws"), samples.white_draws
    numbers = plain.likelihood.size + problem.prior.dimension
    require_memory(2 * count * numbers, f"{count} predictions")
    pool = samples.spot_checks if pool is None else pool.reshape(-1, pool.shape[-1])
    chosen = ((np.arange(count) + host_generator(key).random()) * len(pool) / count).astype(int)
    function = _with_noise if noise else _without_noise
    return map_rows(function, (problem, as_key(key)), (np.arange(count), pool[chosen]))


def _without_noise(shared: PyTree, row: tuple[jax.Array, jax.Array]) -> PyTree:
    return _new_data(shared, row, noise=False)


def _with_noise(shared: PyTree, row: tuple[jax.Array, jax.Array]) -> PyTree:
    return _new_data(shared, row, noise=True)


def _new_data(shared: PyTree, row: tuple[jax.Array, jax.Array], noise: bool) -> PyTree:
    (problem, w), key = conditional_of(shared[0], row[1]), folded_in(shared[1], row[0])

    def of_a_part(part: Any, u: PyTree, number: ArrayLike | None) -> jax.Array | None:
        if type(part) is not DataLikelihood or not hasattr(part.observations, "draw"):
            return None
        prediction, own = part.predict(u)[0], key if number is None else folded_in(key, number)
        return part.observations.draw(own, prediction, u) if noise else prediction

    data = problem.likelihood.over_parts(of_a_part, problem.prior.to_u(w))
    if not jax.tree.leaves(data):
        raise ValueError("predictive needs a forward model and noise; for a sketch, use its .exact")
    return data
