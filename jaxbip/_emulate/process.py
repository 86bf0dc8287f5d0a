"""A Gaussian process with several outputs that share one correlation, and so one factorisation."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import linalg

from .._batch.memory import power_of_two_above
from .._core.inputs import epsilon
from .._core.module import Module
from .._core.products import product
from .._optimise.iteration import minimise
from .covariances import correlation, random_features

FEATURES = 512
_LEAST_CAPACITY, _MOST_COMPONENTS, _FIT_STEPS = 64, 64, 60
_NEGLIGIBLE = 1e-3  # in the outputs' units


class Path(NamedTuple):
    """A draw of the process: random features, and the weights that condition them on the runs."""

    frequencies: jax.Array
    phases: jax.Array
    gains: jax.Array
    weights: jax.Array


class GaussianProcess(Module):
    """f(x) = centre + g(x) loadings, for independent components g with one correlation.

    Runs are padded to a power of two, with `present` zero, so that sizes share programs.
    """

    inputs: jax.Array
    present: jax.Array
    centre: jax.Array
    loadings: jax.Array
    smoothness: jax.Array
    lengths: jax.Array
    nugget: jax.Array
    inverse_root: jax.Array
    weights: jax.Array

    def _with_runs(self, x: jax.Array) -> jax.Array:
        scaled = self.inputs / self.lengths
        return self.present * correlation(self.smoothness, x[None] / self.lengths, scaled)[0]

    def explained(self, x: jax.Array) -> jax.Array:
        """The posterior correlation of a and b is their prior one less the product of these."""
        return product(self.inverse_root, self._with_runs(x))

    def mean(self, x: jax.Array) -> jax.Array:
        return self.centre + product(product(self._with_runs(x), self.weights), self.loadings)

    def variance(self, x: jax.Array) -> jax.Array:
        """Of each component, so that the outputs' covariance is this times loadings' loadings."""
        return jnp.maximum(1 - jnp.sum(self.explained(x) ** 2), 0)

    def _solve(self, values: jax.Array) -> jax.Array:
        return product(self.inverse_root.T, product(self.inverse_root, values))

    def draw(self, key: jax.Array, sign: Any) -> Path:
        """A prior draw, less its own interpolant, plus the mean (Matheron's rule)."""
        feature_key, gain_key, noise_key = jax.random.split(key, 3)
        frequencies, phases, amplitudes = random_features(
            feature_key, self.smoothness, FEATURES, len(self.lengths)
        )
        frequencies, count = frequencies / self.lengths, self.weights.shape[1]
        gains = sign * amplitudes[:, None] * jax.random.normal(gain_key, (FEATURES, count))
        noise = sign * jnp.sqrt(self.nugget) * jax.random.normal(noise_key, self.weights.shape)
        at_runs = product(jnp.cos(product(self.inputs, frequencies.T) + phases), gains) + noise
        return Path(
            frequencies, phases, gains, self.weights - self._solve(self.present[:, None] * at_runs)
        )

    def along(self, path: Path, x: jax.Array) -> jax.Array:
        waves = product(jnp.cos(jnp.sum(path.frequencies * x, axis=1) + path.phases), path.gains)
        return self.centre + product(
            waves + product(self._with_runs(x), path.weights), self.loadings
        )

    def left_out(self) -> tuple[np.ndarray, np.ndarray]:
        """Each run's outputs less their prediction from the other runs, and that gap's sd."""
        present, loadings = np.asarray(self.present) > 0, np.asarray(self.loadings)
        precision = np.sum(np.asarray(self.inverse_root) ** 2, axis=0)[present, None]
        errors = np.asarray(self.weights)[present] / precision @ loadings
        return errors, np.sqrt(np.sum(loadings**2, axis=0) / precision)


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
    fits = [
        _fit(*padded, scores, spread, np.asarray(each), centre, loadings) for each in smoothnesses
    ]
    return min(fits, key=lambda fit: float(fit[0]))[1]


@jax.jit
def _fit(
    inputs: jax.Array,
    present: jax.Array,
    scores: jax.Array,
    spread: jax.Array,
    smoothness: jax.Array,
    centre: jax.Array,
    loadings: jax.Array,
) -> tuple[jax.Array, GaussianProcess]:
    count, used = jnp.sum(present), jnp.any(scores != 0, axis=0)
    least = 64 * epsilon() * count

    def factorised(x: jax.Array) -> Any:
        lengths = spread * jnp.exp(5 * jnp.tanh(x[1:] / 5))
        nugget = least + (0.1 - least) * jax.nn.sigmoid(4 * x[0])
        matrix = correlation(smoothness, inputs / lengths, inputs / lengths)
        matrix = present[:, None] * matrix * present + jnp.diag(jnp.where(present > 0, nugget, 1))
        root = jnp.linalg.cholesky(matrix)
        squares = jnp.sum(linalg.solve_triangular(root, scores, lower=True) ** 2, axis=0)
        return lengths, nugget, root, jnp.where(used, squares / count, 1)

    def objective(x: jax.Array) -> jax.Array:
        _, _, root, variances = factorised(x)
        volume = jnp.sum(used) * jnp.sum(jnp.log(jnp.diagonal(root)))
        return (volume + count / 2 * jnp.sum(jnp.log(variances))) / jnp.maximum(jnp.sum(used), 1)

    # The likelihood is flat far from its peak, so a coarse scan comes first.
    grid = np.stack(np.meshgrid([-6.0, -3.5, -1.5], [-1.0, 0.0, 1.0, 2.0]), axis=-1).reshape(-1, 2)
    starts = jnp.asarray(np.repeat(grid, [1, len(spread)], axis=1))
    start = starts[jnp.argsort(jax.lax.map(objective, starts))[0]]
    end = minimise(objective, start, _FIT_STEPS, "lbfgs")
    lengths, nugget, root, variances = factorised(end.point)
    inverse = linalg.solve_triangular(root, jnp.eye(len(root)), lower=True)
    weights = linalg.cho_solve((root, True), scores / jnp.sqrt(variances))
    loadings = jnp.sqrt(variances)[:, None] * loadings
    parts = inputs, present, centre, loadings, smoothness, lengths, nugget, inverse, weights
    return end.energy, GaussianProcess(*parts)
