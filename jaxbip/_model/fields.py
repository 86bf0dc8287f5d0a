"""Random fields u = mean + sum_j scale_j xi_j phi_j, with independent xi_j = T(w_j)."""

import abc
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._batch.engine import map_rows
from .._batch.memory import require_memory
from .._core.inputs import (
    as_count,
    as_finite,
    as_key,
    epsilon,
    is_tracing,
    on_device,
    squeezed,
)
from .._core.randomness import folded_in, quick_normals
from .blocks import Block
from .coefficients import COEFFICIENTS


class Field(Block):
    """The phi_j are orthogonal on the field's points, each with the sum of squares `norm`."""

    mean: jax.Array
    scales: jax.Array
    norm: float = eqx.field(static=True)
    coefficients: str = eqx.field(static=True)

    @abc.abstractmethod
    def synthesise(self, coefficients: jax.Array) -> jax.Array:
        """sum_j coefficients_j phi_j."""

    @abc.abstractmethod
    def sum_of_squares(self, weights: jax.Array) -> jax.Array:
        """sum_j weights_j phi_j^2."""

    def analyse(self, u: jax.Array) -> jax.Array:
        """The coefficients of u - mean."""
        return jax.linear_transpose(self.synthesise, self.scales)(u - self.mean)[0] / self.norm

    @property
    def dimension(self) -> int:
        """The number of coefficients."""
        return self.white_shape[0]

    @property
    def is_gaussian(self) -> bool:
        return self.coefficients == "gaussian"

    @property
    def is_white(self) -> bool:
        return True

    def to_u(self, w: jax.Array) -> jax.Array:
        return self.mean + self.synthesise(self.scales * COEFFICIENTS[self.coefficients].of(w))

    def to_white(self, u: jax.Array) -> jax.Array:
        coefficients = self.analyse(u)
        w = COEFFICIENTS[self.coefficients].to_white(coefficients / self.scales)
        if self.dimension == math.prod(self.shape):
            return w
        outside = jnp.abs(self.mean + self.synthesise(coefficients) - u).max()
        return jnp.where(outside <= math.sqrt(epsilon()) * jnp.abs(u).max(), w, jnp.nan)

    def log_jacobian(self, w: jax.Array) -> jax.Array:
        slopes = COEFFICIENTS[self.coefficients].log_slope(w)
        return jnp.sum(slopes + jnp.log(self.scales * math.sqrt(self.norm)))

    def log_prob(self, u: jax.Array) -> jax.Array:
        """The density on the span of the phi_j."""
        w = self.to_white(u)
        value = self.white_log_density(w) - self.log_jacobian(w)
        return jnp.where(jnp.isnan(value), -jnp.inf, value)

    def variance(self, w: jax.Array, spread: jax.Array) -> jax.Array:
        slopes = jnp.exp(COEFFICIENTS[self.coefficients].log_slope(w))
        return self.sum_of_squares((self.scales * slopes * spread) ** 2)

    def sample(self, key: Any, shape: Any = ()) -> jax.Array:
        """Draws whose leading coefficients do not depend on the number of coefficients."""
        shape = tuple(as_count(n, "shape", minimum=0) for n in np.atleast_1d(shape))
        shared, numbers = (self, as_key(key)), np.arange(math.prod(shape))
        require_memory(len(numbers) * math.prod(self.shape), f"{len(numbers)} draws of a field")
        if is_tracing(shared) or not len(numbers):
            draws = jax.vmap(_draw, (None, 0))(shared, numbers)
        else:
            draws = on_device(map_rows(_draw, shared, numbers))
        return draws.reshape(*shape, *self.shape)

    def _set_mean(self, mean: Any, points: Any) -> None:
        if callable(mean):
            each = jnp.reshape(points, (-1, *points.shape[len(self.shape) :]))
            mean = jax.vmap(mean)(each).reshape(self.shape)
        mean = as_finite(mean, "mean")
        if mean.size != 1 and squeezed(mean.shape) != squeezed(self.shape):
            raise ValueError(
                f"mean must be one number or have shape {self.shape}, got {mean.shape}"
            )
        self.mean = on_device(mean.reshape(self.shape if mean.size > 1 else ()))


def _draw(shared: Any, number: Any) -> jax.Array:
    field, key = shared
    return field.to_u(quick_normals(folded_in(key, number), field.dimension, 0)[0])
