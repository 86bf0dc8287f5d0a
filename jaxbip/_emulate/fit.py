"""Fit a Gaussian process by its marginal likelihood."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import linalg

from .._batch.gradients import gradients_of
from .._batch.memory import power_of_two_above
from .._core.inputs import epsilon
from .._core.products import product
from .._optimise.bfgs import bfgs
from .._optimise.iteration import Descent
from .covariances import correlation
from .process import GaussianProcess

_LEAST_CAPACITY, _MOST_COMPONENTS = 64, 64
_NEGLIGIBLE = 1e-3  # in the outputs' units
_FIT_STEPS, _FIT_TOLERANCE = 60, 1e-3  # the latter in log likelihood


def fit_process(
    inputs: np.ndarray, outputs: np.ndarray, units: np.ndarray, smoothnesses: list[float]
) -> GaussianProcess:
    """Maximise the marginal likelihood over the smoothness, the length scales and a nugget.

    The components are the principal ones of outputs / units, and each has its own amplitude.
    """
    count, centre = len(inputs), outputs.mean(axis=0)
    scores, sizes, axes = np.linalg.svd((outputs - centre) / units, full_matrices=False)
    rank = min(_MOST_COMPONENTS, int(np.sum(sizes > _NEGLIGIBLE * math.sqrt(count))))
    width = power_of_two_above(min(outputs.shape[1], max(rank, 16)))
    spare = max(_LEAST_CAPACITY, power_of_two_above(count)) - count
    scores = np.pad(scores[:, :rank], ((0, spare), (0, width - rank)))
    loadings = np.pad(sizes[:rank, None] * axes[:rank] * units, ((0, width - rank), (0, 0)))
    spread = np.where(np.ptp(inputs, axis=0) > 0, inputs.std(axis=0), 1)
    padded = np.pad(inputs, ((0, spare), (0, 0))), np.pad(np.ones(count), (0, spare))
    tasks = [_Task(*padded, scores, spread, np.asarray(each)) for each in smoothnesses]
    task, end = min(((task, _descent(task)) for task in tasks), key=lambda fit: fit[1].energy[0])
    return _process(task, end.point[0], centre, loadings)


class _Task(NamedTuple):
    inputs: Any
    present: Any
    scores: Any
    spread: Any
    smoothness: Any

    def settings(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The length scales and the nugget."""
        least = 64 * epsilon() * jnp.sum(self.present)
        nugget = least + (0.1 - least) * jax.nn.sigmoid(4 * x[0])
        return self.spread * jnp.exp(5 * jnp.tanh(x[1:] / 5)), nugget

    def matrix(self, x: jax.Array) -> jax.Array:
        lengths, nugget = self.settings(x)
        matrix = correlation(self.smoothness, self.inputs / lengths, self.inputs / lengths)
        matrix *= self.present[:, None] * self.present
        return matrix + jnp.diag(jnp.where(self.present > 0, nugget, 1))

    def solved(self, matrix: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The inverse Cholesky factor, and each component's variance and weights."""
        root = jax.lax.linalg.cholesky(matrix, symmetrize_input=False)
        inverse = linalg.solve_triangular(root, jnp.eye(len(root)), lower=True)
        white = linalg.solve_triangular(root, self.scores, lower=True)
        squares = jnp.sum(white**2, axis=0)
        variances = jnp.where(squares == 0, 1, squares / jnp.sum(self.present))
        weights = linalg.solve_triangular(root, white / jnp.sqrt(variances), 1, lower=True)
        return inverse, variances, weights


def _descent(task: _Task) -> Descent:
    size = 1 + len(task.spread)
    gradients = gradients_of(_objective, task, size, lanes=1)
    # The likelihood is flat far from its peak, so a coarse scan comes first.
    grid = np.stack(np.meshgrid([-6.0, -3.5, -1.5], [-1.0, 0.0, 1.0, 2.0]), axis=-1).reshape(-1, 2)
    starts = np.repeat(grid, [1, size - 1], axis=1)
    return bfgs(
        gradients,
        starts[np.argsort(gradients(starts)[0])[:1]],
        _FIT_STEPS,
        tolerance=_FIT_TOLERANCE,
    )


def _objective(task: _Task, x: jax.Array) -> jax.Array:
    """-log likelihood for each component, whose derivative is <K^-1 - mean(w w'), dK> / 2."""
    matrix, used = task.matrix(x), jnp.maximum(jnp.sum(jnp.any(task.scores != 0, axis=0)), 1)
    fixed = jax.lax.stop_gradient(matrix)
    inverse, variances, weights = task.solved(fixed)
    value = jnp.sum(task.present) / (2 * used) * jnp.sum(jnp.log(variances))
    slope = product(inverse.T, inverse) - product(weights, weights.T) / used
    return value - jnp.sum(jnp.log(jnp.diagonal(inverse))) + jnp.sum(slope * (matrix - fixed)) / 2


@jax.jit
def _process(task: _Task, x: jax.Array, centre: jax.Array, loadings: jax.Array) -> GaussianProcess:
    inverse, variances, weights = task.solved(task.matrix(x))
    outputs = centre, jnp.sqrt(variances)[:, None] * loadings
    fit = *task.settings(x), inverse, weights
    return GaussianProcess(task.inputs, task.present, *outputs, task.smoothness, *fit)
