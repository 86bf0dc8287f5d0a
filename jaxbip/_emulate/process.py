"""A Gaussian process with several outputs that share one correlation, and so one factorisation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._core.module import Module
from .._core.products import product
from .covariances import correlation, random_features

FEATURES = 512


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
