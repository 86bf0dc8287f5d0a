"""A linear-Gaussian problem with few data, as one small matrix on white coordinates."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from .._batch.memory import MOST_STORED
from .._core.inputs import PyTree
from .._core.memo import remembered
from .._core.module import replaced
from .._forward.linear import is_linear_gaussian
from .._model.likelihood import Likelihood
from .._model.prior import Prior
from .._model.problem import InverseProblem
from .._optimise.conjugate import least_squares_form

_MOST_DATA = 64  # a product with their rows costs less than a field's transform


class _Folded(Likelihood):
    offset: jax.Array
    matrix: jax.Array

    def residual(self, u: PyTree) -> jax.Array:
        return self.offset + jnp.sum(self.matrix * u, axis=1)

    def potential(self, u: PyTree) -> jax.Array:
        return jnp.sum(self.residual(u) ** 2) / 2


def folded(problem: InverseProblem) -> InverseProblem:
    """A problem with the same white density that is cheaper to evaluate, or else `problem`."""
    data, size = problem.likelihood.size, problem.prior.dimension
    if not (is_linear_gaussian(problem) and data <= _MOST_DATA < size <= MOST_STORED // data):
        return problem
    white = Prior(dist.Normal(np.zeros(size), 1))
    return replaced(
        problem, prior=white, likelihood=remembered(problem, "folded", lambda: _fold(problem))
    )


@jax.jit
def _fold(problem: InverseProblem) -> _Folded:
    rows, targets, _ = least_squares_form(problem)
    return _Folded(-targets, rows)
