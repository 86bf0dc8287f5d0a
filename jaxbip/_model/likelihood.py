"""Potentials Phi(u).

A potential's value carries its own status. +inf is a failure that means zero likelihood: a
blow-up or an invalid parameter. NaN means that a solver ran out of steps, so Phi is unknown.
"""

import abc
from typing import Any

import jax
import jax.numpy as jnp

from .._core.functions import Function
from .._core.inputs import PyTree, squeezed
from .._core.module import Module
from .forward import ForwardModel
from .observations import Observations


class Likelihood(Module):
    @abc.abstractmethod
    def potential(self, u: PyTree) -> jax.Array:
        """Phi(u). Its derivatives may be NaN where it is not finite."""

    @property
    def constant(self) -> Any:
        """-log likelihood - Phi."""
        return 0.0


class DataLikelihood(Likelihood):
    forward: ForwardModel
    observations: Observations

    def potential(self, u: PyTree) -> jax.Array:
        prediction, out_of_steps = self.forward.solve(u)
        shape = self.observations.prediction_shape
        if squeezed(prediction.shape) != squeezed(shape):
            raise ValueError(f"forward must return the shape {shape}, got {prediction.shape}")
        misfit = self.observations.misfit(prediction.reshape(shape), u)
        return jnp.where(out_of_steps, jnp.nan, infinite_if_invalid(misfit))

    @property
    def constant(self) -> Any:
        return self.observations.constant


class BarePotential(Likelihood):
    """A user's function of u, with any further arguments fixed."""

    function: Function
    arguments: tuple[Any, ...] = ()

    def potential(self, u: PyTree) -> jax.Array:
        value = jnp.asarray(self.function(u, *self.arguments), float)
        if value.size != 1:
            raise ValueError(f"potential must return one number, got shape {value.shape}")
        return infinite_if_invalid(value.reshape(()))


def infinite_if_invalid(value: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(value), value, jnp.inf)
