"""The Laplace approximation."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from .._core.inputs import PyTree, as_count, as_key
from .._core.module import Module
from .._model.prior import Prior
from .._model.problem import InverseProblem, check_problem
from .search import survey


class Laplace(Module):
    """The Gaussian N(white_mean, white_factor white_factor') on the prior's white coordinates.

    `mean`, `sd` and `cov` carry it to u by linearising at the mode, which is exact for a Gaussian
    prior. `cov` is over u flattened in row-major order, a dict by sorted name. `sample` uses the
    whole bijection, so its draws respect the prior's support.
    """

    mean: PyTree
    sd: PyTree
    cov: jax.Array
    log_evidence: jax.Array
    white_mean: jax.Array
    white_factor: jax.Array
    prior: Prior

    def sample(self, key: Any, draws: int) -> PyTree:
        normals = jax.random.normal(as_key(key), (as_count(draws, "draws"), len(self.white_mean)))
        offsets = jnp.matmul(normals, self.white_factor.T, precision="highest")
        return jax.vmap(self.prior.to_u)(self.white_mean + offsets)


def laplace(problem: InverseProblem, *, key: Any = None) -> Laplace:
    """The Gaussian with the Hessian of -log posterior at its most massive mode.

    The mode is that of the white coordinates, which is never on a boundary. `log_evidence`
    approximates log p(y).
    """
    check_problem(problem)
    mode = survey(problem, key).modes[0]
    if not (mode.converged and mode.is_quadratic):
        raise RuntimeError(
            "the posterior has no Laplace approximation: its mode lies on a kink, a plateau or "
            "the edge of a region where the model fails. Use sample instead"
        )
    return _laplace(problem, mode.point, mode.factor, mode.energy)


@jax.jit
def _laplace(problem: InverseProblem, w: jax.Array, factor: jax.Array, energy: Any) -> Laplace:
    prior = problem.prior
    mean = prior.to_u(w)
    jacobian = jax.jacfwd(lambda w: ravel_pytree(prior.to_u(w))[0])(w)
    root = jnp.matmul(jacobian, factor, precision="highest")
    cov = jnp.matmul(root, root.T, precision="highest")
    sd = ravel_pytree(mean)[1](jnp.sqrt(jnp.diagonal(cov)))
    log_volume = jnp.linalg.slogdet(factor)[1] + len(w) * math.log(2 * math.pi) / 2
    log_evidence = log_volume - energy - problem.likelihood.constant
    return Laplace(mean, sd, cov, log_evidence, w, factor, prior)
