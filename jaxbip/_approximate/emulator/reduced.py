"""A Gaussian process for tens of unknowns: a linear trend, and the rest over a few directions.

The trend has a flat prior, which is universal kriging; see section 2.7 of Rasmussen and Williams,
"Gaussian Processes for Machine Learning" (2006). Draws are made as in `process.py`.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from ..._core.module import Module
from ..._core.products import product
from .process import FEATURES, Path, correlation_at, random_features

_ROUGH_FEATURES = 32  # for the ignored directions; their variance is exact with any number


class ReducedProcess(Module):
    """f(x) = centre + (x - origin) slopes + g(x) loadings, for independent components g.

    Their correlation sees only z = (x - origin) directions, with a length scale of one. What the
    other directions add beyond the trend shows in the runs as the nugget, which is therefore a part
    of the variance and of every draw.

    The mean uses all the runs. The covariance would cost their square, so it is that given only a
    few hundred anchors among them, scaled to the mean's leave-one-out errors. The names of the
    fields are part of the file format.

    Attributes:
        spread: the standard deviation of the runs in each white coordinate.
        inputs, anchors: z for all the runs, and for the anchors.
        weights: the mean of g is the correlation with each run times these.
        errors: each run's components less their prediction from the other runs.
        variances: the variance that goes with each row of `errors`.
        inverse_root: the inverse Cholesky factor of the anchors' correlation matrix.
        trend_axes, trend_root: Q and the inverse of R, where Q R = inverse_root [1, x - origin].
    """

    origin: jax.Array
    spread: jax.Array
    directions: jax.Array
    centre: jax.Array
    slopes: jax.Array
    loadings: jax.Array
    smoothness: jax.Array
    nugget: jax.Array
    inputs: jax.Array
    weights: jax.Array
    errors: jax.Array
    variances: jax.Array
    anchors: jax.Array
    inverse_root: jax.Array
    trend_axes: jax.Array
    trend_root: jax.Array

    def _correlation(self, x: jax.Array, runs: jax.Array) -> jax.Array:
        z = product(x - self.origin, self.directions)
        squared = jnp.sum(z**2) + jnp.sum(runs**2, axis=1) - 2 * product(runs, z)
        return correlation_at(self.smoothness, jnp.maximum(squared, 0))

    def _trend(self, x: jax.Array) -> jax.Array:
        return jnp.append(1.0, x - self.origin)

    def mean(self, x: jax.Array) -> jax.Array:
        """Return the posterior mean of f(x)."""
        components = product(self._correlation(x, self.inputs), self.weights)
        linear = self.centre + product(x - self.origin, self.slopes)
        return linear + product(components, self.loadings)

    def variance(self, x: jax.Array) -> jax.Array:
        """Return each component's variance v. The covariance of f(x) is v loadings' loadings."""
        explained = product(self.inverse_root, self._correlation(x, self.anchors))
        of_trend = product(self._trend(x), self.trend_root) - product(explained, self.trend_axes)
        return jnp.maximum(1 - jnp.sum(explained**2), 0) + jnp.sum(of_trend**2) + self.nugget

    def draw(self, key: jax.Array, sign: jax.Array | float) -> Path:
        """Draw an error: a prior draw less its own interpolant, and waves in all directions.

        Those waves have the nugget's variance, and the runs' spread as their length scale.
        """
        feature_key, gain_key, noise_key, wave_key, phase_key = jax.random.split(key, 5)
        (size, kept), count, rough = self.directions.shape, len(self.loadings), _ROUGH_FEATURES
        smooth, phases, amplitudes = random_features(feature_key, self.smoothness, FEATURES, kept)
        amplitudes = jnp.append(amplitudes, jnp.full(rough, jnp.sqrt(2 * self.nugget / rough)))
        gains = sign * amplitudes[:, None] * jax.random.normal(gain_key, (len(amplitudes), count))
        noise = jnp.sqrt(self.nugget) * jax.random.normal(noise_key, (len(self.anchors), count))
        at_anchors = product(jnp.cos(product(self.anchors, smooth.T) + phases), gains[:FEATURES])
        white = product(self.inverse_root, at_anchors + sign * noise)
        trend = product(self.trend_axes.T, white)
        rest = product(self.inverse_root.T, white - product(self.trend_axes, trend))
        waves = jax.random.normal(wave_key, (rough, size)) / self.spread
        return Path(
            jnp.concatenate([product(smooth, self.directions.T), waves]),
            jnp.append(phases, 2 * math.pi * jax.random.uniform(phase_key, (rough,))),
            gains,
            -jnp.concatenate([rest, product(self.trend_root, trend)]),
        )

    def along(self, path: Path, x: jax.Array) -> jax.Array:
        """Evaluate the mean plus a drawn error at x."""
        waves = jnp.cos(product(path.frequencies, x - self.origin) + path.phases)
        features = jnp.append(self._correlation(x, self.anchors), self._trend(x))
        error = product(waves, path.gains) + product(features, path.weights)
        return self.mean(x) + product(error, self.loadings)

    @property
    def path_size(self) -> int:
        """How many numbers a draw holds."""
        size, count = len(self.origin), len(self.loadings)
        of_features = (FEATURES + _ROUGH_FEATURES) * (size + count + 1)
        return of_features + (len(self.anchors) + size + 1) * count

    def left_out(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each run's outputs less their prediction from the others, and the sd of that."""
        loadings = np.asarray(self.loadings)
        variances = np.outer(self.variances, np.sum(loadings**2, axis=0))
        return np.asarray(self.errors) @ loadings, np.sqrt(variances)
