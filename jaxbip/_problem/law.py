"""Laws over likelihoods, and their numbered realisations."""

import abc
from collections.abc import Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._core.functions import Function, frozen_method, signature_of
from .._core.inputs import Array, PyTree, as_finite, as_key, tree_size
from .._core.module import Module, overrides
from .._core.randomness import folded_in, ordinary
from .._runtime.batch import row_count
from .._runtime.programs import profile_of
from .._runtime.progress import Progress
from .._runtime.resources import lanes_for
from .._runtime.table import map_table
from .forward import FunctionModel, Solution
from .likelihood import BarePotential, DataLikelihood, Likelihood, as_likelihood


class Law(Module):
    """A random likelihood, split into noise that does not depend on u and the use of that noise.

    A subclass is a dataclass and a pytree. It defines `draw_noise` and `likelihood`, and may define
    `mirror` and `predicted_rates`. `RandomProblem(exact, law=...)` keeps it as it behaves then.
    The remaining methods let the library's own laws take shortcuts.
    """

    def draw_noise(self, key: jax.Array) -> PyTree:
        """Draw all the randomness of one realisation, as any pytree of arrays."""
        raise NotImplementedError(f"{type(self).__name__} must define draw_noise(self, key)")

    @abc.abstractmethod
    def likelihood(self, exact: Likelihood, noise: PyTree) -> Likelihood:
        """Return the likelihood of one realisation, given the exact problem's.

        `exact.with_forward(model)` has the exact data and noise, with another model or function.
        """

    def mirror(self, noise: PyTree) -> PyTree:
        """Return the antithetic partner of `noise`, which must have the same distribution.

        If it is defined, marginals and studies average over pairs, whose odd errors cancel.
        """
        raise NotImplementedError(f"{type(self).__name__} has no antithetic pairs")

    @property
    def predicted_rates(self) -> tuple[float, float] | None:
        """The rates of the sample and the marginal distance in the size, if theory gives them."""
        return None

    def realise(self, exact: Likelihood, key: jax.Array, sign: jax.Array | int) -> PyTree:
        """Draw one realisation's noise. If the law is `symmetric`, sign -1 mirrors it."""
        noise = self.draw_noise(key)
        if not self.symmetric:
            return noise
        plain = jnp.greater(sign, 0)
        return jax.tree.map(lambda a, b: jnp.where(plain, a, b), noise, self.mirror(noise))

    def drawn(self, exact: Likelihood, key: jax.Array) -> Likelihood:
        """Return the likelihood of the realisation that belongs to `key`."""
        return self.likelihood(exact, self.realise(exact, key, 1))

    def batch_potential(self, exact: Likelihood, noise: PyTree, u: PyTree) -> jax.Array:
        """Return Phi_N(u) for large batches; it need not be differentiable."""
        return self.likelihood(exact, noise).potential(u)

    def table(
        self,
        realisations: "Realisations",
        numbers: np.ndarray,
        points: "Points",
        bar: Progress | None,
    ) -> Array:
        """Return Phi_N for each realisation (rows) at each point (columns), where it was found."""
        return map_table(
            Realisations.noise,
            Realisations.batch_potential,
            realisations,
            numbers,
            points.u,
            self.lanes(realisations.exact, points.take(0)),
            self.noise_size,
            bar,
        )

    def marginal(self, exact: Likelihood) -> Likelihood | None:
        """Return the likelihood E exp(-Phi_N), if it has a closed form."""
        return None

    def lanes(self, exact: Likelihood, u: PyTree) -> int:
        """Return how many evaluations to run side by side."""
        return lanes_for(profile_of(_one_potential, self, exact, jax.random.key(0), u).footprint)

    @property
    def noise_size(self) -> int:
        """How many numbers `realise` returns."""
        return 1

    def constant(self, exact: Likelihood) -> ArrayLike:
        """Return the normaliser that the likelihoods of all realisations share."""
        return exact.constant

    @property
    def landmarks(self) -> tuple[PyTree, ...]:
        """The `landmarks` that all its likelihoods share."""
        return ()

    @property
    def particles(self) -> int | None:
        """The most particles of any of its particle filters, if it has no other noise."""
        return None

    @property
    def normals(self) -> int:
        """How many standard normals `from_normals` takes; zero if the noise is not Gaussian."""
        return 0

    def from_normals(self, exact: Likelihood, normals: jax.Array) -> Likelihood:
        """Return a realisation's likelihood, differentiable in its noise."""
        raise NotImplementedError

    @property
    def symmetric(self) -> bool:
        """Whether its realisations come in antithetic pairs."""
        return overrides(self, Law, "mirror")

    @property
    def light_tailed(self) -> bool:
        """Whether theory rules out rare, large errors, so that studies need not screen for them."""
        return self.predicted_rates is not None

    def for_study(self, others: Sequence["Law"]) -> Self:
        """Return the same law, arranged for a study of it and of `others`. Its paths may differ."""
        return self.padded(others)

    def padded(self, others: Sequence["Law"]) -> Self:
        """Return the same paths, in shapes that share compiled programs with `others`."""
        return self

    @property
    def work(self) -> float:
        """About how many operations one realisation takes to draw."""
        return self.noise_size


class Points:
    """Values of u along a first axis. Laws may remember their work on them with `remembered`."""

    def __init__(self, u: PyTree):
        self.u, self.count = u, row_count(u)

    def take(self, indices: int | slice | np.ndarray) -> PyTree:
        """Return the values at these places."""
        return jax.tree.map(lambda leaf: leaf[indices], self.u)


class Realisations(Module):
    """The numbered realisations of a law under one key.

    Realisation m uses `fold_in(key, m)`. If `paired`, realisations 2j and 2j + 1 are instead
    mirror images that share `fold_in(key, j)`.
    """

    law: Law
    exact: Likelihood
    key: jax.Array
    paired: bool = eqx.field(static=True)

    def noise(self, number: int | jax.Array) -> PyTree:
        """Draw the noise of the realisation with this number."""
        stream, sign = (number // 2, 1 - 2 * (number % 2)) if self.paired else (number, 1)
        return self.law.realise(self.exact, folded_in(self.key, stream), sign)

    def likelihood(self, number: int | jax.Array) -> Likelihood:
        """Return the likelihood of the realisation with this number."""
        return self.law.likelihood(self.exact, self.noise(number))

    def batch_potential(self, noise: PyTree, u: PyTree) -> jax.Array:
        """Return Phi_N(u) for this noise; see `Law.batch_potential`."""
        return self.law.batch_potential(self.exact, noise, u)

    def table(self, numbers: np.ndarray, points: Points, bar: Progress | None = None) -> np.ndarray:
        """Return Phi_N for each of these realisations (rows) at each point (columns)."""
        return jax.device_get(self.device_table(numbers, points, bar))

    def device_table(
        self, numbers: np.ndarray, points: Points, bar: Progress | None = None
    ) -> Array:
        """Return that table without copying it to the host."""
        return self.law.table(self, numbers, points, bar)


class RandomForward(Law):
    """A user's forward model G_N(u, key), with the exact problem's data and noise."""

    function: Function

    def draw_noise(self, key: jax.Array) -> PyTree:
        return key

    def likelihood(self, exact: Any, noise: PyTree) -> Likelihood:
        return DataLikelihood(FunctionModel(self.function, (noise,)), exact.observations)


class RandomPotential(Law):
    """A user's potential Phi_N(u, key)."""

    function: Function

    def draw_noise(self, key: jax.Array) -> PyTree:
        return key

    def likelihood(self, exact: Likelihood, noise: PyTree) -> Likelihood:
        return BarePotential(self.function, (noise,))

    def constant(self, exact: Likelihood) -> ArrayLike:
        return 0.0


class UserLaw(Law):
    """A user's subclass of `Law`, with its methods frozen for one exact problem."""

    sampler: Function
    reflection: Function | None
    builder: Function  # from the noise to the likelihood
    numbers: int = eqx.field(static=True)
    rates: tuple[float, float] | None = eqx.field(static=True)

    def __init__(self, law: Law, exact: Likelihood, u: PyTree):
        if not isinstance(law, Law):
            raise ValueError(f"law must be a jb.Law, got {type(law).__name__}")
        name, key = type(law).__name__, as_key(0)
        if not overrides(law, Law, "draw_noise"):
            raise ValueError(f"{name} must define draw_noise(self, key)")
        self.sampler, self.reflection = frozen_method(law, "draw_noise", key), None
        noise = jax.eval_shape(self.sampler, key)
        if overrides(law, Law, "mirror"):
            self.reflection = frozen_method(law, "mirror", noise)
            image = jax.eval_shape(self.reflection, noise)
            if signature_of((image,)) != signature_of((noise,)):
                raise ValueError(f"{name}.mirror must return noise like {noise}, got {image}")
        build = jax.tree_util.Partial(_frozen_likelihood, law, exact, u)
        self.builder = Function(build, f"{name}.likelihood").frozen(noise)
        self.numbers, self.rates = max(1, tree_size(noise)), _as_rates(law.predicted_rates, name)

    def draw_noise(self, key: jax.Array) -> PyTree:
        return self.sampler(ordinary(key))

    def mirror(self, noise: PyTree) -> PyTree:
        return super().mirror(noise) if self.reflection is None else self.reflection(noise)

    def likelihood(self, exact: Likelihood, noise: PyTree) -> Likelihood:
        return self.builder(noise)

    def constant(self, exact: Likelihood) -> ArrayLike:
        return self.drawn(exact, as_key(0)).constant

    @property
    def symmetric(self) -> bool:
        return self.reflection is not None

    @property
    def light_tailed(self) -> bool:
        return False  # a declared rate proves nothing about the tails

    @property
    def noise_size(self) -> int:
        return self.numbers

    @property
    def predicted_rates(self) -> tuple[float, float] | None:
        return self.rates


def _frozen_likelihood(law: Law, exact: Likelihood, u: PyTree, noise: PyTree) -> Likelihood:
    name = f"the result of {type(law).__name__}.likelihood"
    return as_likelihood(law.likelihood(exact, noise), u, name)


def _as_rates(rates: object, name: str) -> tuple[float, float] | None:
    if rates is None:
        return None
    pair = as_finite(rates, f"{name}.predicted_rates")
    if pair.shape != (2,):
        raise ValueError(
            f"{name}.predicted_rates must be two numbers, for the sample and the marginal "
            f"distance; got {rates}"
        )
    return float(pair[0]), float(pair[1])


class JointLikelihood(Likelihood):
    """The likelihood of a dict that holds a law's normals under "", and the blocks of u."""

    law: Law
    exact: Likelihood
    named: bool = eqx.field(static=True)

    def _split(self, both: PyTree) -> tuple[Likelihood, PyTree]:
        u = {name: value for name, value in both.items() if name}
        return self.law.from_normals(self.exact, both[""]), u if self.named else u["u"]

    def potential(self, u: PyTree) -> jax.Array:
        likelihood, own = self._split(u)
        return likelihood.potential(own)

    def outputs(self, u: PyTree) -> Solution:
        likelihood, own = self._split(u)
        return likelihood.outputs(own)

    def score(self, outputs: jax.Array, u: PyTree) -> jax.Array:
        likelihood, own = self._split(u)
        return likelihood.score(outputs, own)

    @property
    def constant(self) -> ArrayLike:
        return self.exact.constant


def _one_potential(law: Law, exact: Likelihood, key: jax.Array, u: PyTree) -> jax.Array:
    return law.batch_potential(exact, law.realise(exact, key, 1), u)
