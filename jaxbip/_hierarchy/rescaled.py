"""A prior with rescaled coefficients, and a likelihood with rescaled noise."""

from typing import Any

import jax
import jax.numpy as jnp

from .._core.inputs import PyTree, Shape, as_key
from .._core.module import replaced
from .._model.blocks import Block
from .._model.gaussian_noise import GaussianObservations
from .._model.law import Law
from .._model.likelihood import DataLikelihood, Likelihood


class RescaledBlock(Block):
    """A Gaussian block whose white coordinates are multiplied by `scale`, which may be zero."""

    inner: Block
    scale: jax.Array

    @property
    def is_gaussian(self) -> bool:
        return True

    @property
    def is_white(self) -> bool:
        return True

    @property
    def scales(self) -> jax.Array:
        return getattr(self.inner, "scales", 1) * self.scale

    def to_u(self, w: jax.Array) -> jax.Array:
        return self.inner.to_u(self.scale * w)

    def to_white(self, u: jax.Array) -> jax.Array:
        return jnp.where(self.scale > 0, self.inner.to_white(u) / self.scale, 0)

    def log_jacobian(self, w: jax.Array) -> jax.Array:
        logs = jnp.log(jnp.where(self.scale > 0, self.scale, 1))
        return self.inner.log_jacobian(w) + jnp.sum(logs) * (w.size // logs.size)

    def log_prob(self, u: jax.Array) -> jax.Array:
        w = self.to_white(u)
        return self.white_log_density(w) - self.log_jacobian(w)

    def variance(self, w: jax.Array, spread: jax.Array) -> jax.Array:
        return self.inner.variance(w, self.scale * spread)

    def sample(self, key: Any, shape: Shape) -> jax.Array:
        w = jax.random.normal(as_key(key), (*shape, *self.white_shape))
        return jax.vmap(self.to_u)(w.reshape(-1, self.size)).reshape(*shape, *self.shape)


def with_gain(likelihood: Likelihood, gain: jax.Array, count: Any) -> Likelihood:
    """The Gaussian likelihood of `count` data, with their precision multiplied by `gain`."""
    observations: Any = getattr(likelihood, "observations", None)
    if type(likelihood) is not DataLikelihood or type(observations) is not GaussianObservations:
        return _Amplified(likelihood, gain, count)
    fixed: Any
    noise, fixed = observations.noise, observations.fixed
    noise = replaced(noise, value=noise.value * gain ** _POWERS[noise.kind])
    log_scale = fixed.log_scale - count / 2 * jnp.log(gain)
    fixed = replaced(fixed, factor=fixed.factor * jnp.sqrt(gain), log_scale=log_scale)
    return replaced(likelihood, observations=replaced(observations, noise=noise, fixed=fixed))


_POWERS = {"sd": -0.5, "cov": -1, "precision": 1}


class _Amplified(Likelihood):
    inner: Likelihood
    gain: jax.Array
    count: Any

    def potential(self, u: PyTree) -> jax.Array:
        return self.gain * self.inner.potential(u)

    def outputs(self, u: PyTree) -> tuple[jax.Array, Any]:
        return self.inner.outputs(u)

    def score(self, outputs: jax.Array, u: PyTree) -> jax.Array:
        return self.gain * self.inner.score(outputs, u)

    @property
    def constant(self) -> Any:
        return self.inner.constant - self.count / 2 * jnp.log(self.gain)


class AmplifiedLaw(Law):
    """`inner` as it approximates `base`, with every realisation `with_gain`."""

    inner: Law
    base: Likelihood
    gain: jax.Array
    count: Any

    def realise(self, exact: Likelihood, key: jax.Array, sign: Any) -> PyTree:
        return self.inner.realise(self.base, key, sign)

    def likelihood(self, exact: Likelihood, noise: PyTree) -> Likelihood:
        return with_gain(self.inner.likelihood(self.base, noise), self.gain, self.count)

    @property
    def noise_size(self) -> int:
        return self.inner.noise_size

    @property
    def symmetric(self) -> bool:
        return self.inner.symmetric
