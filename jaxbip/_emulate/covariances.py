"""Stationary correlations, and random features whose covariance they are."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy import special

SMOOTHNESS = {"matern32": 1.5, "matern52": 2.5, "squared-exponential": math.inf}
_SCALES = 16


def correlation(smoothness: Any, a: jax.Array, b: jax.Array) -> jax.Array:
    """Between rows of a and b, in units of the length scales. `smoothness` may be traced."""
    squared = jnp.sum((a[:, None] - b) ** 2, axis=-1)
    is_matern = jnp.isfinite(smoothness)
    r = jnp.sqrt(2 * jnp.where(is_matern, smoothness, 1) * squared + jnp.finfo(a.dtype).tiny ** 0.5)
    polynomial = jnp.where(is_matern, 1 + r + (smoothness > 2) * r**2 / 3, 1)
    return polynomial * jnp.exp(-jnp.where(is_matern, r, squared / 2))


def random_features(key: jax.Array, smoothness: Any, count: int, inputs: int) -> Any:
    """Frequencies, phases and amplitudes, with E sum amplitude^2 cos(..a) cos(..b) = correlation.

    What a dense design leaves uncertain lies in the far tail of the spectrum. The frequencies are
    therefore spread over many scales, and weighted back to the spectral density.
    """
    direction_key, phase_key = jax.random.split(key)
    is_matern = jnp.isfinite(smoothness)
    scales = 0.7 * jnp.where(is_matern, 300.0, 7.0) ** jnp.linspace(0, 1, _SCALES)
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
