"""Additive Gaussian noise, with missing data marginalised out."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._core.functions import Function, frozen, value_at
from .._core.inputs import (
    PyTree,
    Shape,
    as_finite,
    as_floats,
    is_traced,
    on_device,
    squeezed,
)
from .._core.module import Module, replaced
from .._core.products import full_precision, product
from .._core.randomness import unrolled
from .observations import Observations


class GaussianNoise(Module):
    """Noise N(0, Gamma). Give one of the arguments, as a value or as a function of u.

    Args:
        sd: standard deviations: one number, one per datum, or one per component (the last
            axes of the data).
        cov: Gamma, a matrix over the data flattened in row-major order; or variances, shaped
            like `sd`.
        precision: the inverse of Gamma, as a matrix or shaped like `sd`.
    """

    value: Any
    kind: str = eqx.field(static=True)

    def __init__(self, sd: Any = None, *, cov: Any = None, precision: Any = None):
        options = {"sd": sd, "cov": cov, "precision": precision}
        given = [name for name, value in options.items() if value is not None]
        if len(given) != 1:
            raise ValueError(f"GaussianNoise needs one of sd, cov and precision, got {given}")
        self.kind = given[0]
        value = options[self.kind]
        if callable(value):
            self.value = Function(value, self.kind)
            return
        value = as_floats(value, self.kind)
        self.value = on_device(value)
        if not is_traced(value) and value.size == 1:
            _check_scales(value, self.kind)

    def is_dense(self, value: Any, size: int) -> bool:
        return self.kind != "sd" and size > 1 and value.shape == (size, size)

    def inverse_sd(self, value: Any) -> Any:
        return value ** {"sd": -1, "cov": -0.5, "precision": 0.5}[self.kind]


class Whitening(Module):
    """r -> Gamma^(-1/2) r on the observed entries, and log det Gamma^(1/2)."""

    factor: jax.Array  # reciprocal standard deviations, or a matrix
    log_scale: jax.Array
    dense: bool = eqx.field(static=True)

    def __call__(self, residual: jax.Array) -> jax.Array:
        if self.dense:
            return product(self.factor, residual.reshape(-1))
        return self.factor * residual


class GaussianObservations(Observations):
    """Phi = |Gamma^(-1/2) (y - G)|^2 / 2, plus log det Gamma^(1/2) if Gamma depends on u."""

    noise: GaussianNoise
    fixed: Whitening | None

    def __init__(self, data: Any, noise: GaussianNoise, prediction: Any, u: PyTree):
        self._set_data(data, prediction.shape, "the forward model's output")
        self.prediction_shape = prediction.shape
        self.noise = noise = replaced(noise, value=frozen(noise.value, u))
        if isinstance(noise.value, Function):
            self.fixed = None
            jax.eval_shape(lambda u: _whitening(noise, self.observed, u), u)
            return
        if is_traced(noise.value, self.observed):
            self.fixed = _whitening(noise, self.observed, None)
            return
        value, observed = np.asarray(noise.value), np.asarray(self.observed)
        _check(noise, observed)
        if noise.is_dense(value, observed.size):
            self.fixed = _whitening(noise, self.observed, None)
        else:  # on the host, which compiles nothing
            self.fixed = jax.tree.map(on_device, _diagonal_whitening(noise, value, observed, np))

    def _whitening(self, u: PyTree) -> Whitening:
        return _whitening(self.noise, self.observed, u) if self.fixed is None else self.fixed

    def whitened_residual(self, prediction: jax.Array, u: PyTree) -> jax.Array:
        return self.whiten(self.values - prediction, u)

    def whiten(self, residual: jax.Array, u: PyTree) -> jax.Array:
        return self._whitening(u)(jnp.where(self.observed, residual, 0))

    def misfit(self, prediction: jax.Array, u: PyTree) -> jax.Array:
        return 0.5 * jnp.sum(self.whitened_residual(prediction, u) ** 2) + self.log_scale(u)

    def draw(self, key: jax.Array, prediction: jax.Array, u: PyTree) -> jax.Array:
        """New data, missing entries included."""
        whitening = _whitening(self.noise, jnp.ones_like(self.observed), u)
        normals = jax.random.normal(unrolled(key), (prediction.size,)).reshape(prediction.shape)
        if not whitening.dense:
            return prediction + normals / whitening.factor
        lower = self.noise.kind == "cov"
        noise = jax.scipy.linalg.solve_triangular(whitening.factor, normals.ravel(), lower=lower)
        return prediction + noise.reshape(prediction.shape)

    def log_scale(self, u: PyTree) -> Any:
        """The part of log det Gamma^(1/2) that belongs to Phi."""
        return self._whitening(u).log_scale if self.fixed is None else 0.0

    @property
    def is_least_squares(self) -> bool:
        return self.fixed is not None

    @property
    def constant(self) -> Any:
        xp: Any = jnp if is_traced(self) else np
        log_scale = 0.0 if self.fixed is None else xp.asarray(self.fixed.log_scale)
        return 0.5 * math.log(2 * math.pi) * xp.asarray(self.observed).sum() + log_scale


@jax.jit
def _whitening(noise: GaussianNoise, observed: jax.Array, u: PyTree) -> Whitening:
    value = jnp.asarray(value_at(noise.value, u), float)
    if noise.is_dense(value, observed.size):
        with full_precision():
            factor = _dense_factor(value, noise.kind, observed.reshape(-1))
        return Whitening(factor, -jnp.sum(jnp.log(jnp.diagonal(factor))), dense=True)
    return _diagonal_whitening(noise, value, observed, jnp)


def _diagonal_whitening(noise: GaussianNoise, value: Any, observed: Any, xp: Any) -> Whitening:
    factor = noise.inverse_sd(xp.where(observed, per_datum(value, noise.kind, observed.shape), 1))
    return Whitening(factor, -xp.sum(xp.log(factor)), dense=False)


def _dense_factor(matrix: jax.Array, kind: str, observed: jax.Array) -> jax.Array:
    identity = jnp.eye(len(observed))

    def restricted(matrix: jax.Array, keep: jax.Array) -> jax.Array:
        return jnp.where(keep[:, None] & keep, matrix, identity)

    if kind == "cov":
        root = jnp.linalg.cholesky(restricted(matrix, observed))
        return jax.scipy.linalg.solve_triangular(root, identity, lower=True)
    # The precision of the observed entries is a Schur complement, not a submatrix.
    coupling = jnp.where(~observed[:, None], matrix, 0)
    complement = matrix - coupling.T @ jnp.linalg.solve(restricted(matrix, ~observed), coupling)
    return jnp.linalg.cholesky(restricted(complement, observed)).T


def per_datum(value: Any, name: str, shape: Shape) -> Any:
    if squeezed(value.shape) == squeezed(shape):
        return value.reshape(shape)
    if value.size == 1:
        return value.reshape(())
    pairs = zip(reversed(value.shape), reversed(shape))
    if value.ndim <= len(shape) and all(have in (1, want) for have, want in pairs):
        return value
    size = math.prod(shape)
    matrix = "" if name == "sd" else f", or a {size} x {size} matrix"
    raise ValueError(
        f"{name} must be one number, or match the shape {shape} of the data or its last axes"
        f"{matrix}; got shape {value.shape}"
    )


def _check(noise: GaussianNoise, observed: np.ndarray) -> None:
    value, name = np.asarray(noise.value), noise.kind
    if not noise.is_dense(value, observed.size):
        scales = np.broadcast_to(per_datum(value, name, observed.shape), observed.shape)
        _check_scales(scales[observed], name)
        return
    keep = observed.reshape(-1) | (name == "precision")
    matrix = as_finite(value[np.ix_(keep, keep)], name)
    if np.abs(matrix - matrix.T).max(initial=0) > 1e-6 * np.abs(matrix).max(initial=0):
        raise ValueError(f"{name} must be symmetric, got a matrix that is not")
    try:
        np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        lowest = np.linalg.eigvalsh(matrix)[0]
        raise ValueError(
            f"{name} must be positive definite, got an eigenvalue of {lowest:.3g}"
        ) from None


def _check_scales(scales: np.ndarray, name: str) -> None:
    invalid = ~(np.isfinite(scales) & (scales > 0))
    if invalid.any():
        raise ValueError(f"{name} must be positive and finite, got {scales[invalid][0]}")
