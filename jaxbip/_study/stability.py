"""`stability_study`: how the posterior responds to a change in the data."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from .._core.inputs import Array, KeyLike, PyTree, as_numbers, on_device, squeezed
from .._core.module import remembered, replaced
from .._core.policy import MOST_STORED
from .._problem.gaussian_noise import GaussianObservations
from .._problem.law import Law, Points, Realisations
from .._problem.likelihood import DataLikelihood, Likelihood
from .._problem.problem import InverseProblem, check_problem
from .._problem.random_problem import RandomProblem
from .._runtime.arrays import library_of, where_they_lie
from .._runtime.batch import map_rows
from .._runtime.progress import Progress
from .._runtime.table import map_whole_rows
from .context import Approximation
from .convergence import convergence_study
from .results import Study


def stability_study(
    problem: InverseProblem,
    sizes: ArrayLike = (4, 16, 64, 256),
    *,
    key: KeyLike,
    direction: ArrayLike | None = None,
    **options: Any,
) -> Study:
    """A `convergence_study` of the posteriors for the data y + change / N.

    A well-posed problem has the sample rate 1, and N times the distance estimates its Lipschitz
    constant. The change is a fresh draw of the problem's Gaussian noise, or the array `direction`.
    Further options are those of `convergence_study`.
    """
    check_problem(problem)
    problem.likelihood.check_single("stability_study")
    if type(problem.likelihood) is not DataLikelihood:
        raise ValueError("stability_study needs a forward model, data and noise")
    observations = problem.likelihood.observations
    if direction is None:
        if type(observations) is not GaussianObservations or observations.fixed is None:
            raise ValueError(
                "stability_study needs direction=..., unless the noise is a fixed Gaussian"
            )

        def member(size: int) -> Approximation:
            return RandomProblem.of(problem, _NoisyData(on_device(1 / size)))

    else:
        data, change = np.asarray(problem.data), np.asarray(as_numbers(direction, "direction"))
        shape = data.shape
        if squeezed(change.shape) != squeezed(shape):
            raise ValueError(f"direction must have the data's shape {shape}, got {change.shape}")
        change = np.where(np.isnan(data), 0, change.reshape(shape))
        if not np.isfinite(change).all():
            raise ValueError("direction must be finite wherever there are data")

        def member(size: int) -> Approximation:
            moved = InverseProblem(
                problem.prior, problem.forward, data + change / size, problem.noise
            )
            return problem.with_likelihood(moved.likelihood)

    return convergence_study(problem, member, sizes, key=key, **options)


class _NoisyData(Law):
    """The data, plus `share` times a fresh draw of their Gaussian noise."""

    share: jax.Array

    def realise(self, exact: Any, key: jax.Array, sign: int | jax.Array) -> jax.Array:
        values = exact.observations.values
        return sign * self.share * exact.observations.draw(key, jnp.zeros_like(values), None)

    def likelihood(self, exact: Any, noise: jax.Array) -> Likelihood:
        values = exact.observations.values + noise
        return replaced(exact, observations=replaced(exact.observations, values=values))

    def table(
        self, realisations: Realisations, numbers: np.ndarray, points: Points, bar: Progress | None
    ) -> Array:
        """Expand |residual + shift|^2 / 2, so that the model runs only once at each point."""
        exact = realisations.exact
        if max(points.count, len(numbers)) * exact.size > MOST_STORED:
            return super().table(realisations, numbers, points, bar)
        residuals = remembered(points, exact, lambda: map_rows(_residual, exact, points.u))
        return _misfits(map_whole_rows(_whitened_shift, realisations, numbers), residuals)

    @property
    def symmetric(self) -> bool:
        return True

    @property
    def predicted_rates(self) -> tuple[float, float]:
        return 1.0, 2.0


@where_they_lie
def _misfits(shifts: Array, residuals: Array) -> Array:
    xp = library_of(shifts)
    table = shifts @ residuals.T + (xp.vecdot(shifts, shifts) / 2)[:, None]
    table = table + xp.vecdot(residuals, residuals) / 2
    return xp.where(xp.isnan(table), np.inf, table)


def _residual(exact: Likelihood, u: PyTree) -> jax.Array:
    return exact.residual(u)


def _whitened_shift(realisations: Realisations, number: jax.Array) -> jax.Array:
    return vars(realisations.exact)["observations"].whiten(realisations.noise(number), None).ravel()
