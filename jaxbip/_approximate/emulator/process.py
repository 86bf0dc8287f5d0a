"""A Gaussian process with several outputs that share one correlation, and so one factorisation.

The regression formulas are those of Rasmussen and Williams, "Gaussian Processes for Machine
Learning" (2006). A draw is a whole function: random Fourier features (Rahimi and Recht),
conditioned on the runs by Matheron's rule, as in Wilson, Borovitskiy, Terenin, Mostowsky and
Deisenroth, "Efficiently sampling functions from Gaussian process posteriors" (2020).
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special

from ..._core.module import Module
from ..._core.products import product

SMOOTHNESS = {"matern32": 1.5, "matern52": 2.5, "squared-exponential": math.inf}
FEATURES = 512  # in a draw; its covariance is exact with any number, and more make it more Gaussian
NEGLIGIBLE = 1e-3  # in units: a smaller principal component cannot affect the posterior
LEAST_NUGGET = 64  # roundings for each run, which keep the Cholesky factorisation from failing
# The features' frequencies are drawn at several scales, in units of one over the length scale.
_SCALES = 16  # enough that neighbouring scales overlap
_LOWEST_SCALE = 0.7  # a little inside the bulk of the spectrum
_MATERN_RANGE = 300.0  # the highest scale over the lowest, where the spectrum falls as a power
_GAUSSIAN_RANGE = 7.0  # and where it falls as a Gaussian


class Path(NamedTuple):
    """A draw of the process: random features, and the weights that condition them on the runs."""

    frequencies: jax.Array
    phases: jax.Array
    gains: jax.Array
    weights: jax.Array


class GaussianProcess(Module):
    """f(x) = centre + g(x) loadings, for independent components g with one correlation.

    Runs are padded to a power of two, so that several sizes share one compiled program. The names
    of the fields are part of the file format.

    Attributes:
        inputs: the runs' white coordinates.
        present: one for each run, and zero for the padding.
        smoothness: the Matern parameter, or infinity for the squared exponential.
        lengths: the length scale of each input.
        nugget: what is added to the diagonal of the runs' correlation matrix K.
        inverse_root: the inverse of the Cholesky factor of K.
        weights: K^-1 times the components' values at the runs.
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

    def _correlation_with_runs(self, x: jax.Array) -> jax.Array:
        scaled = self.inputs / self.lengths
        return self.present * correlation(self.smoothness, x[None] / self.lengths, scaled)[0]

    def explained(self, x: jax.Array) -> jax.Array:
        """Return e(x), such that the posterior correlation is the prior one less e(a) . e(b)."""
        return product(self.inverse_root, self._correlation_with_runs(x))

    def mean(self, x: jax.Array) -> jax.Array:
        """Return the posterior mean of f(x)."""
        return self.centre + product(
            product(self._correlation_with_runs(x), self.weights), self.loadings
        )

    def variance(self, x: jax.Array) -> jax.Array:
        """Return each component's variance v. The covariance of f(x) is v loadings' loadings."""
        return jnp.maximum(1 - jnp.sum(self.explained(x) ** 2), 0)

    def _solve(self, values: jax.Array) -> jax.Array:
        return product(self.inverse_root.T, product(self.inverse_root, values))

    def draw(self, key: jax.Array, sign: jax.Array | float) -> Path:
        """Draw a function: the mean, plus a prior draw less its own interpolant."""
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
        """Evaluate a drawn function at x."""
        waves = product(jnp.cos(jnp.sum(path.frequencies * x, axis=1) + path.phases), path.gains)
        return self.centre + product(
            waves + product(self._correlation_with_runs(x), path.weights), self.loadings
        )

    @property
    def path_size(self) -> int:
        """How many numbers a draw holds."""
        return FEATURES * (len(self.lengths) + len(self.loadings) + 1) + self.weights.size

    def left_out(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each run's outputs less their prediction from the others, and the sd of that."""
        present, loadings = np.asarray(self.present) > 0, np.asarray(self.loadings)
        precision = np.sum(np.asarray(self.inverse_root) ** 2, axis=0)[present, None]
        errors = np.asarray(self.weights)[present] / precision @ loadings
        return errors, np.sqrt(np.sum(loadings**2, axis=0) / precision)


def correlation(smoothness: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    """Return the correlation between the rows of a and b, given in units of the length scales.

    `smoothness` is one of the values in `SMOOTHNESS`. It may be traced, so all share one program.
    """
    return correlation_at(smoothness, jnp.sum((a[:, None] - b) ** 2, axis=-1))


def correlation_at(smoothness: jax.Array, squared: jax.Array) -> jax.Array:
    """Return the correlation at these squared distances."""
    is_matern, tiny = jnp.isfinite(smoothness), jnp.finfo(squared.dtype).tiny ** 0.5
    # The tiny term keeps the derivative finite at distance zero.
    r = jnp.sqrt(2 * jnp.where(is_matern, smoothness, 1) * squared + tiny)
    polynomial = jnp.where(is_matern, 1 + r + (smoothness > 2) * r**2 / 3, 1)
    return polynomial * jnp.exp(-jnp.where(is_matern, r, squared / 2))


def random_features(
    key: jax.Array, smoothness: jax.Array, count: int, inputs: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Draw frequencies w, phases c and amplitudes s, whose features have the given correlation.

    That is, E sum s^2 cos(w.a + c) cos(w.b + c) is the correlation of a and b. What a dense design
    leaves uncertain lies in the far tail of the spectrum. The frequencies are therefore spread over
    many scales, and weighted back to the spectral density.
    """
    direction_key, phase_key = jax.random.split(key)
    is_matern = jnp.isfinite(smoothness)
    scales = _LOWEST_SCALE * jnp.where(is_matern, _MATERN_RANGE, _GAUSSIAN_RANGE) ** jnp.linspace(
        0, 1, _SCALES
    )
    frequencies = (
        jax.random.normal(direction_key, (count, inputs)) * jnp.resize(scales, (count,))[:, None]
    )
    squared, nu = jnp.sum(frequencies**2, axis=1), jnp.where(is_matern, smoothness, 1)
    power = nu + inputs / 2
    student = special.gammaln(power) - special.gammaln(nu) - inputs / 2 * jnp.log(nu)
    wanted = jnp.where(is_matern, student - power * jnp.log1p(squared / (2 * nu)), -squared / 2)
    drawn = -squared[:, None] / (2 * scales**2) - inputs * jnp.log(scales)
    weights = jnp.exp(wanted - jax.nn.logsumexp(drawn, axis=1)) * _SCALES
    phases = jax.random.uniform(phase_key, (count,), float, 0, 2 * math.pi)
    return frequencies, phases, jnp.sqrt(2 * weights / count)
