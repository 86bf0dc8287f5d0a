"""A combined problem as one experiment, for methods that need a single forward model."""

import jax
import numpy as np

from .._core.inputs import PyTree
from .._core.module import remembered, replaced
from .._problem.gaussian_noise import GaussianNoise
from .._problem.likelihood import Likelihood
from .._problem.problem import InverseProblem
from .likelihood import CombinedLikelihood


def as_one_experiment(problem: InverseProblem) -> InverseProblem:
    """Return the same posterior, whose model gives the whitened residuals and whose data are zero.

    Anything but a combined problem with known Gaussian noise is returned as it is.
    """
    likelihood = problem.likelihood
    if not isinstance(likelihood, CombinedLikelihood) or not likelihood.is_least_squares:
        return problem

    def joined() -> InverseProblem:
        forward = jax.tree_util.Partial(_residual, problem.with_fallback().likelihood)
        zeros = np.zeros(jax.eval_shape(forward, problem.prior.template).shape)
        one = InverseProblem(problem.prior, forward, zeros, GaussianNoise(1.0))
        return replaced(one, near=problem.near)

    return remembered(problem, "one experiment", joined)


def _residual(likelihood: Likelihood, u: PyTree) -> jax.Array:
    return likelihood.residual(u)
