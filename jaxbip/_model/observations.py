"""Data with a noise model: the map from a prediction to a misfit."""

import abc
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from .._core.functions import Function
from .._core.inputs import PyTree, Shape, as_floats, is_traced, on_device, squeezed


class Observations(eqx.Module):
    values: jax.Array  # zero where missing
    observed: jax.Array

    def _set_data(self, data: Any, shape: Shape) -> None:
        data = as_floats(data, "data")
        if squeezed(data.shape) != squeezed(shape):
            raise ValueError(
                f"data must have the shape {shape} of the forward model's output, got {data.shape}"
            )
        xp: Any = jnp if is_traced(data) else np
        if xp is np and np.isinf(data).any():
            raise ValueError("data must be finite, with NaN for missing entries; got infinity")
        data = data.reshape(shape)
        self.observed = on_device(~xp.isnan(data))
        self.values = on_device(xp.where(xp.isnan(data), 0.0, data))

    @property
    def data(self) -> jax.Array:
        return jnp.where(self.observed, self.values, jnp.nan)

    @abc.abstractmethod
    def misfit(self, prediction: jax.Array, u: PyTree) -> jax.Array:
        """Phi; not finite if the prediction or a parameter of the noise is invalid."""

    @property
    def constant(self) -> Any:
        """-log likelihood - Phi."""
        return 0.0


class DistributionObservations(Observations):
    """Phi = -log p(y), where p is the NumPyro distribution `noise(prediction, u)`."""

    noise: Function
    score: Function

    def __init__(self, data: Any, noise: Any, prediction: Any, u: PyTree):
        if isinstance(noise, dist.Distribution) or not callable(noise):
            raise ValueError(
                "noise must be a GaussianNoise or a function (prediction, u) -> NumPyro "
                f"distribution, got {type(noise).__name__}"
            )
        self._set_data(data, prediction.shape)
        self.noise = noise if isinstance(noise, Function) else Function(noise, "noise")
        jax.eval_shape(lambda *args: self._check(_law(self.noise, *args)), prediction, u)
        score = Function(jax.tree_util.Partial(_misfit, self.noise), "noise")
        self.score = score.frozen(self.values, self.observed, prediction, u)

    def misfit(self, prediction: jax.Array, u: PyTree) -> jax.Array:
        return self.score(self.values, self.observed, prediction, u)

    def _check(self, law: Any) -> None:
        shape = self.values.shape
        if tuple(law.shape()) != shape:
            raise ValueError(
                f"noise must return a distribution with the data's shape {shape}, got {law.shape()}"
            )
        if is_traced(self.values, self.observed):
            return
        observed, events = np.asarray(self.observed), tuple(range(-law.event_dim, 0))
        if (observed.any(events) != observed.all(events)).any():
            raise ValueError(
                f"data may lack only whole events of a {type(law).__name__}, got part of one; "
                "GaussianNoise(cov=...) allows any pattern"
            )
        if not is_traced(law.support):
            with jax.ensure_compile_time_eval():
                outside = observed.all(events) & ~np.asarray(law.support(self.values))
            if outside.any():
                raise ValueError(
                    f"data must lie in the support of the noise, {law.support}; "
                    f"got {np.asarray(self.values)[outside][0]}"
                )


def _law(noise: Function, prediction: jax.Array, u: PyTree) -> Any:
    law = noise(prediction, u)
    if not isinstance(law, dist.Distribution):
        raise ValueError(f"noise must return a NumPyro distribution, got {type(law).__name__}")
    while isinstance(law, dist.Independent):
        law = law.base_dist
    return law


def _misfit(
    noise: Function, values: jax.Array, mask: jax.Array, prediction: jax.Array, u: PyTree
) -> jax.Array:
    law = _law(noise, prediction, u)
    observed = jnp.all(mask, tuple(range(-law.event_dim, 0)))
    # Missing entries borrow a real datum, so that their discarded terms have finite gradients.
    events = values.reshape(-1, *law.event_shape)
    terms = law.log_prob(jnp.where(mask, values, events[jnp.argmax(observed)]))
    for valid in _parameter_checks(law):
        fits = jnp.shape(valid) == observed.shape
        terms = jnp.where(valid if fits else jnp.all(valid), terms, -jnp.inf)
    return -jnp.sum(jnp.where(observed, terms, 0))


def _parameter_checks(law: Any) -> Iterator[jax.Array]:
    """Whether each parameter is valid: under `jit`, NumPyro scores invalid ones like any other."""
    for name, value in vars(law).items():
        constraint = law.arg_constraints.get(name)
        if isinstance(value, dist.Distribution):
            yield from _parameter_checks(value)
        elif (
            constraint is not None
            and value is not None
            and not constraints.is_dependent(constraint)
        ):
            valid = constraint(value)
            if constraint.event_dim == 0:  # a rate of exactly zero is a valid limit
                valid |= (value == 0) & constraint(jnp.finfo(jnp.result_type(float)).tiny)
            yield valid
