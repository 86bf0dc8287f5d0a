"""Likelihoods that have no exact form, only an unbiased estimate."""

import abc
from collections.abc import Callable
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .._core.functions import Function
from .._core.inputs import PyTree
from .._core.randomness import ordinary
from .._core.traits import Traits
from .forward import as_declared
from .law import Law
from .likelihood import Likelihood

_ROUGH = Traits(gradient=False)  # a derivative of one estimate says nothing of their mean's
_NOT_EXACT = (
    "this needs an exact or a smooth likelihood, but the problem has only estimates of one. Give "
    "the random problem itself to sample, hellinger, convergence_study or choose_size; a filter's "
    "predictions are in its .filtered(samples)"
)


class Intractable(Likelihood):
    """Holds the place of the exact likelihood in a random problem that has none."""

    def potential(self, u: PyTree) -> NoReturn:
        raise ValueError(_NOT_EXACT)

    @property
    def traits(self) -> Traits:
        return _ROUGH


class Estimator(Law):
    """A law whose realisations are unbiased estimates of the likelihood, and may be rough in u."""

    @abc.abstractmethod
    def log_estimate(self, u: PyTree, key: jax.Array) -> jax.Array:
        """Return the logarithm of one estimate: -inf if that is zero, and NaN if it is unknown."""

    def draw_noise(self, key: jax.Array) -> PyTree:
        return ordinary(key)

    def likelihood(self, exact: Likelihood, noise: PyTree) -> Likelihood:
        return Estimate(self, noise)

    def constant(self, exact: Likelihood) -> ArrayLike:
        return 0.0

    def with_particles(self, count: int) -> Self:
        """Return an estimator of the same likelihood that has this many `particles`."""
        raise NotImplementedError


class UserEstimator(Estimator):
    """A user's function `log_likelihood(u, key)`."""

    function: Function

    def log_estimate(self, u: PyTree, key: jax.Array) -> jax.Array:
        value = jnp.asarray(self.function(u, key))
        if value.size != 1 or jnp.iscomplexobj(value):
            raise ValueError(
                "log_likelihood must return one real number, such as a sum over the data; got "
                f"{value.dtype} of shape {value.shape}"
            )
        value = value.astype(float).reshape(())
        return jnp.where(value == jnp.inf, jnp.nan, value)


class Estimate(Likelihood):
    """The estimate that one key gives, as a function of u."""

    estimator: Estimator
    key: jax.Array

    def potential(self, u: PyTree) -> jax.Array:
        return -self.estimator.log_estimate(as_declared(u, _ROUGH), self.key)

    @property
    def traits(self) -> Traits:
        return _ROUGH


def is_estimated(problem: Any) -> bool:
    """Say whether the likelihood is made of estimates, so that it has no modes or gradient."""
    kinds = Estimator | Intractable
    parts = jax.tree.leaves(problem, is_leaf=lambda part: isinstance(part, kinds))
    return any(isinstance(part, kinds) for part in parts)


def require_exact(problem: Any) -> None:
    """Raise if the likelihood is made of estimates."""
    if is_estimated(problem):
        raise ValueError(_NOT_EXACT)


def with_particles(tree: PyTree, count: Callable[[int], int]) -> PyTree:
    """Give each particle filter in a problem or a law `count(n)` particles in place of its n."""

    def changed(part: Any) -> Any:
        is_filter = isinstance(part, Estimator) and part.particles is not None
        return part.with_particles(count(part.particles)) if is_filter else part

    return jax.tree.map(changed, tree, is_leaf=lambda part: isinstance(part, Estimator))
