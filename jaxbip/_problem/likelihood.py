"""Likelihoods, as potentials Phi(u).

A potential's value carries its own status. +inf is a failure that means zero likelihood: a
blow-up or an invalid parameter. NaN means that Phi is unknown, because a solver ran out of steps
or a simulator crashed.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .._core.functions import Function, frozen_method
from .._core.inputs import PyTree, as_number, as_pairs, on_device, squeezed, tree_size
from .._core.module import overrides, replaced
from .._core.traits import HasTraits, Traits
from .._priors.product import ProductPrior
from .forward import (
    ForwardModel,
    Solution,
    as_declared,
    as_model,
    as_prediction,
    check_declared_linear,
    declared_traits,
)


class Likelihood(HasTraits):
    """The likelihood exp(-Phi(u) - constant) of the unknown u.

    A subclass is a dataclass and a pytree. It defines `potential`, or in its place `residual` if
    Phi is a sum of squares. It may define `constant` and `traits`, where `linear` says that the
    residual is affine. `InverseProblem(prior, likelihood=...)` keeps it as it behaves then.

    The library's own likelihoods also split Phi(u) into score(outputs(u), u), and Gauss-Newton
    methods linearise the outputs alone.
    """

    def __check_init__(self) -> None:
        if not any(overrides(self, Likelihood, name) for name in ("potential", "residual")):
            raise TypeError(
                f"{type(self).__name__} must define potential(self, u) or residual(self, u)"
            )

    def potential(self, u: PyTree) -> jax.Array:
        """Return Phi(u), which by default is |residual(u)|^2 / 2."""
        return half_square(as_pairs(self.residual(u)))

    def residual(self, u: PyTree) -> jax.Array:
        """Return the whitened residual r(u), with Phi(u) = |r(u)|^2 / 2."""
        raise NotImplementedError(f"{type(self).__name__} is not a sum of squares")

    @property
    def constant(self) -> ArrayLike:
        """The normaliser -log p(y | u) - Phi(u), which evidences need. It cannot depend on u."""
        return 0.0

    def with_forward(self, forward: ForwardModel | Callable[[PyTree], ArrayLike]) -> "Likelihood":
        """Return the likelihood of the same data and noise, under another model or function."""
        raise ValueError("with_forward needs a likelihood with data and noise, got a potential")

    def frozen(self, u: PyTree) -> "Likelihood":
        """Return the likelihood as it behaves now, for unknowns shaped like u."""
        if type(self).__module__.startswith("jaxbip."):
            return self
        return _UserLikelihood.of(self, u)

    def outputs(self, u: PyTree) -> Solution:
        """Return a real array, and whether it is unknown."""
        return jnp.zeros(0), False

    def score(self, outputs: jax.Array, u: PyTree) -> jax.Array:
        """Return Phi(u), given the outputs at u."""
        return self.potential(u)

    def check_noise(self, u: PyTree) -> None:
        """Raise `ValueError` if the noise is why Phi is infinite at this concrete u."""

    def check_single(self, purpose: str) -> None:
        """Raise `ValueError` if it is that of several experiments, which `purpose` cannot take."""

    def over_parts(self, function: Callable[..., PyTree], u: PyTree) -> PyTree:
        """Return `function(self, u, None)`.

        A product of likelihoods returns a tuple instead, of `function(part, its u, its number)`.
        """
        return function(self, u, None)

    def with_costly_parts(
        self, change: Callable[["Likelihood", ProductPrior], "Likelihood"], prior: ProductPrior
    ) -> "Likelihood":
        """Return `change(self, prior)`. A product changes each part that may be expensive."""
        return change(self, prior)

    @property
    def size(self) -> int:
        """The number of data, as a measure of cost."""
        return 1

    @property
    def landmarks(self) -> tuple[PyTree, ...]:
        """Values of u near modes that a search might miss. A dict may leave out names."""
        return ()

    @property
    def is_least_squares(self) -> bool:
        """Whether Phi(u) = |residual(u)|^2 / 2."""
        return False


class DataLikelihood(Likelihood):
    """A forward model, and the `Observations` that turn its prediction into a misfit."""

    forward: ForwardModel
    observations: Any  # each user of a likelihood knows which subclass it holds

    def potential(self, u: PyTree) -> jax.Array:
        outputs, unsolved = self.outputs(u)
        return with_status(self.score(outputs, u), unsolved)

    def predict(self, u: PyTree) -> Solution:
        """Solve the model, and give its prediction the shape and the type of the data."""
        prediction, unsolved = self.forward.solve(u)
        shape = self.observations.prediction_shape
        if squeezed(prediction.shape) != squeezed(shape):
            raise ValueError(f"forward must return the shape {shape}, got {prediction.shape}")
        if self.observations.is_complex:
            prediction = prediction.astype(complex)
        elif jnp.iscomplexobj(prediction):
            raise ValueError("forward must return real numbers like the exact model, got complex")
        return prediction.reshape(shape), unsolved

    def outputs(self, u: PyTree) -> Solution:
        prediction, unsolved = self.predict(u)
        return as_pairs(prediction), unsolved

    def score(self, outputs: jax.Array, u: PyTree) -> jax.Array:
        return self.observations.misfit(outputs, u)

    def residual(self, u: PyTree) -> jax.Array:
        return self.observations.whitened_residual(self.predict(u)[0], u).reshape(-1)

    def check_noise(self, u: PyTree) -> None:
        self.observations.check_noise(self.predict(u)[0], u)

    def with_forward(self, forward: ForwardModel | Callable[[PyTree], ArrayLike]) -> Self:
        return replaced(self, forward=as_model(forward))

    def frozen(self, u: PyTree) -> Self:
        return replaced(self, forward=self.forward.frozen(u))

    @property
    def traits(self) -> Traits:
        return dataclasses.replace(super().traits, linear=self.forward.traits.linear)

    @property
    def size(self) -> int:
        return self.observations.values.size

    @property
    def landmarks(self) -> tuple[PyTree, ...]:
        return self.observations.landmarks

    @property
    def is_least_squares(self) -> bool:
        return self.observations.is_least_squares

    @property
    def constant(self) -> ArrayLike:
        return self.observations.constant


class BarePotential(Likelihood):
    """A user's function of u, with any further arguments fixed."""

    function: Function
    arguments: tuple[PyTree, ...] = ()

    def potential(self, u: PyTree) -> jax.Array:
        convert = functools.partial(_as_potential, name=self.function.name)
        return with_status(*self.function.solve(convert, u, *self.arguments))


class _UserLikelihood(Likelihood):
    """A user's subclass of `Likelihood`, with its potential or its residual frozen."""

    function: Function
    normaliser: jax.Array
    residuals: int = eqx.field(static=True)  # zero if `function` is the potential
    declared: Traits = eqx.field(static=True)

    @classmethod
    def of(cls, likelihood: Likelihood, u: PyTree) -> Self:
        name = type(likelihood).__name__
        # Nothing proves that a potential of the user's own is the square of their residual.
        squares = not overrides(likelihood, Likelihood, "potential")
        function = frozen_method(likelihood, "residual" if squares else "potential", u)
        traits = declared_traits(likelihood, function)
        if traits.linear and not squares:
            raise ValueError(f"{name} must define residual, and no potential, to be linear")
        if traits.linear:
            check_declared_linear(function, u)
        size = tree_size(jax.eval_shape(lambda u: _as_residual(function(u)), u)) if squares else 0
        normaliser = on_device(as_number(likelihood.constant, f"{name}.constant"))
        return cls(function, normaliser, size, traits)

    def potential(self, u: PyTree) -> jax.Array:
        if not self.residuals:
            return BarePotential(self.function).potential(as_declared(u, self.declared))
        residual, unsolved = self.outputs(u)
        return with_status(half_square(residual), unsolved)

    def outputs(self, u: PyTree) -> Solution:
        if not self.residuals:
            return super().outputs(u)
        return self.function.solve(_as_residual, as_declared(u, self.declared))

    def score(self, outputs: jax.Array, u: PyTree) -> jax.Array:
        return half_square(outputs) if self.residuals else self.potential(u)

    def residual(self, u: PyTree) -> jax.Array:
        return self.outputs(u)[0] if self.residuals else super().residual(u)

    @property
    def traits(self) -> Traits:
        return self.declared

    @property
    def size(self) -> int:
        return max(1, self.residuals)

    @property
    def is_least_squares(self) -> bool:
        return self.residuals > 0

    @property
    def constant(self) -> ArrayLike:
        return self.normaliser


def as_likelihood(likelihood: object, u: PyTree, name: str) -> Likelihood:
    """Check a likelihood that a user gave, and freeze it for unknowns shaped like u."""
    if not isinstance(likelihood, Likelihood):
        raise ValueError(f"{name} must be a jb.Likelihood, got {type(likelihood).__name__}")
    return likelihood.frozen(u)


def potential_at(likelihood: Likelihood, u: PyTree) -> jax.Array:
    """Return Phi(u), in the form that `map_rows` takes."""
    return likelihood.potential(u)


def with_status(potential: jax.Array, unsolved: ArrayLike) -> jax.Array:
    """Return NaN where the model was `unsolved`, and +inf at any other failure."""
    return jnp.where(unsolved, jnp.nan, infinite_if_invalid(potential))


def infinite_if_invalid(value: jax.Array) -> jax.Array:
    """Replace NaN and -inf by +inf, which is zero likelihood."""
    return jnp.where(jnp.isfinite(value), value, jnp.inf)


def half_square(x: jax.Array) -> jax.Array:
    """Return |x|^2 / 2 for a real array."""
    return jnp.sum(x**2) / 2


def _as_potential(value: ArrayLike, name: str) -> jax.Array:
    value = jnp.asarray(value)
    if value.size != 1 or jnp.iscomplexobj(value):
        raise ValueError(
            f"{name} must return one number that is real, got {value.dtype} of shape {value.shape}"
        )
    return value.astype(float).reshape(())


def _as_residual(value: ArrayLike) -> jax.Array:
    return as_pairs(as_prediction(value, "residual")).reshape(-1)
