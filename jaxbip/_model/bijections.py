"""Bijections from white coordinates onto the support of a NumPyro distribution.

Each has NumPyro's interface: a call, `inv` and `log_abs_det_jacobian`.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions import constraints, transforms

from .._core.products import precision

GAUSSIAN = (dist.Normal, dist.MultivariateNormal, dist.LowRankMultivariateNormal)


def unwrapped(distribution: Any) -> Any:
    """Without `expand` and `to_event`."""
    while isinstance(distribution, dist.ExpandedDistribution | dist.Independent):
        distribution = distribution.base_dist
    return distribution


def bijection_for(distribution: Any) -> Any:
    core = unwrapped(distribution)
    kind = type(core)
    if kind in GAUSSIAN and core.event_shape:
        return _Correlate(core.loc, core.scale_tril)
    if kind in (dist.Normal, dist.Laplace, dist.Logistic, dist.Gumbel):
        return transforms.AffineTransform(core.loc, core.scale)
    if kind is dist.LogNormal:
        parts = [transforms.AffineTransform(core.loc, core.scale), transforms.ExpTransform()]
        return transforms.ComposeTransform(parts)
    if kind in (dist.Cauchy, dist.StudentT):
        # sinh turns polynomial tails into exponential ones, which samplers can reach.
        parts = [_Sinh(), transforms.AffineTransform(core.loc, core.scale)]
        return transforms.ComposeTransform(parts)
    if isinstance(core.support, constraints.interval):
        return _Interval(core.support.lower_bound, core.support.upper_bound)
    return dist.biject_to(distribution.support)


class _Sinh(transforms.ParameterFreeTransform):
    def __call__(self, x: Any) -> Any:
        return jnp.sinh(x)

    def _inverse(self, y: Any) -> Any:
        return jnp.arcsinh(y)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Any:
        return jnp.logaddexp(x, -x) - math.log(2)


class _Correlate:
    """x -> mean + factor @ x; NumPyro's own version takes no batch of factors."""

    def __init__(self, mean: jax.Array, factor: jax.Array):
        self.mean, self.factor = mean, factor

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.mean + jnp.einsum("...ij,...j->...i", self.factor, x, precision=precision())

    def inv(self, y: jax.Array) -> jax.Array:
        factor = jnp.broadcast_to(self.factor, y.shape + y.shape[-1:])
        return jax.scipy.linalg.solve_triangular(factor, (y - self.mean)[..., None], lower=True)

    def log_abs_det_jacobian(self, x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.broadcast_to(jnp.log(jnp.diagonal(self.factor, axis1=-2, axis2=-1)), x.shape)


class _Interval:
    """Onto (low, high), where either end may be infinite; NumPyro's own version needs both."""

    def __init__(self, low: Any, high: Any):
        has_low, has_high = jnp.isfinite(low), jnp.isfinite(high)
        self.both, self.neither = has_low & has_high, ~has_low & ~has_high
        self.origin = jnp.where(has_low, low, jnp.where(has_high, high, 0))
        self.width = (
            jnp.where(self.both, high, self.origin + jnp.where(has_low, 1, -1)) - self.origin
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        half_line = jnp.exp(jnp.where(self.both | self.neither, 0, x))
        offset = self.width * jnp.where(self.both, jax.nn.sigmoid(x), half_line)
        return jnp.where(self.neither, x, self.origin + offset)

    def inv(self, y: jax.Array) -> jax.Array:
        share = jnp.where(self.neither, 1, (y - self.origin) / self.width)
        return jnp.where(self.neither, y, jnp.log(share) - jnp.log1p(-share * self.both))

    def log_abs_det_jacobian(self, x: jax.Array, y: jax.Array) -> jax.Array:
        slope = x - 2 * jnp.where(self.both, jax.nn.softplus(x), 0)
        return jnp.where(self.neither, 0, jnp.log(jnp.abs(self.width)) + slope)
