"""Laws over likelihoods, and their evaluation in batches."""

import abc
from collections.abc import Sequence
from typing import Any, Self

import equinox as eqx
import jax
import numpy as np

from .._batch.engine import map_table
from .._batch.memory import footprint_of, lanes_for
from .._core.functions import Function
from .._core.inputs import PyTree
from .._core.module import Module
from .forward import FunctionModel
from .likelihood import BarePotential, DataLikelihood, Likelihood


class Law(Module):
    """A random likelihood, split into noise that does not depend on u and its use."""

    @abc.abstractmethod
    def realise(self, key: jax.Array, sign: Any) -> PyTree:
        """One realisation's noise. Where the law is `symmetric`, sign -1 mirrors it."""

    @abc.abstractmethod
    def likelihood(self, exact: Likelihood, noise: PyTree) -> Likelihood:
        """The likelihood of one realisation."""

    def batch_potential(self, exact: Likelihood, noise: PyTree, u: PyTree) -> jax.Array:
        """Phi_N(u) for large batches; it need not be differentiable."""
        return self.likelihood(exact, noise).potential(u)

    def lanes(self, exact: Likelihood, u: PyTree) -> int:
        """How many evaluations to run side by side."""
        return lanes_for(footprint_of(_one_potential, self, exact, jax.random.key(0), u))

    @property
    def noise_size(self) -> int:
        """How many numbers `realise` returns."""
        return 1

    @property
    def symmetric(self) -> bool:
        return False

    @property
    def predicted_rates(self) -> tuple[float, float] | None:
        """The rates of the sample and the marginal distance, where theory gives them."""
        return None

    def shaped_like(self, others: Sequence["Law"]) -> Self:
        """The same law, padded so that batches of it and of `others` share a compiled program."""
        return self


class RandomForward(Law):
    function: Function

    def realise(self, key: jax.Array, sign: Any) -> PyTree:
        return key

    def likelihood(self, exact: Any, noise: PyTree) -> Likelihood:
        return DataLikelihood(FunctionModel(self.function, (noise,)), exact.observations)


class RandomPotential(Law):
    function: Function

    def realise(self, key: jax.Array, sign: Any) -> PyTree:
        return key

    def likelihood(self, exact: Likelihood, noise: PyTree) -> Likelihood:
        return BarePotential(self.function, (noise,))


class Realisations(Module):
    """The numbered realisations of a law under one key.

    Realisation m uses `fold_in(key, m)`. If `paired`, realisations 2j and 2j + 1 are instead
    mirror images that share `fold_in(key, j)`.
    """

    law: Law
    exact: Likelihood
    key: jax.Array
    paired: bool = eqx.field(static=True)

    def noise(self, number: Any) -> PyTree:
        stream, sign = (number // 2, 1 - 2 * (number % 2)) if self.paired else (number, 1)
        return self.law.realise(jax.random.fold_in(self.key, stream), sign)

    def batch_potential(self, noise: PyTree, u: PyTree) -> jax.Array:
        return self.law.batch_potential(self.exact, noise, u)

    def table(self, numbers: np.ndarray, points: PyTree, bar: Any = None) -> np.ndarray:
        """Phi_N for each realisation (rows) at each point (columns), on the host."""
        lanes = self.law.lanes(self.exact, jax.tree.map(lambda leaf: leaf[0], points))
        return map_table(
            Realisations.noise,
            Realisations.batch_potential,
            self,
            numbers,
            points,
            lanes,
            self.law.noise_size,
            bar,
        )


def _one_potential(law: Law, exact: Likelihood, key: jax.Array, u: PyTree) -> jax.Array:
    return law.batch_potential(exact, law.realise(key, 1), u)
