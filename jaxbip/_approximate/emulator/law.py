"""The likelihoods of a Gaussian process: that of its mean, of its draws, and the marginal one.

These are the approximations of Stuart and Teckentrup, "Posterior consistency for Gaussian process
approximations of Bayesian posterior distributions" (2017).
"""

from typing import cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ..._core.inputs import PyTree, Shape
from ..._core.products import full_precision
from ..._priors.product import ProductPrior
from ..._problem.forward import ForwardModel
from ..._problem.law import Law
from ..._problem.likelihood import DataLikelihood, Likelihood, infinite_if_invalid
from ..._problem.observations import Observations
from ..._problem.reduced import gaussian_observations
from .process import GaussianProcess, Path
from .reduced import ReducedProcess

_CAUTION = 2.0  # in standard deviations: a potential that much lower is still plausible


class Emulation(Law):
    """A Gaussian process over white coordinates, in place of the forward model or the potential."""

    process: GaussianProcess | ReducedProcess
    prior: ProductPrior
    of_potential: bool = eqx.field(static=True)

    def model(self, exact: Likelihood, path: Path | None = None) -> "_Emulated":
        """Return one drawn function of u, or the process's mean if there is no `path`."""
        shape = () if self.of_potential else observations_of(exact).prediction_shape
        return _Emulated(self.process, self.prior, path, shape)

    def realise(self, exact: Likelihood, key: jax.Array, sign: jax.Array | float) -> Path:
        return self.process.draw(key, sign)

    def likelihood(self, exact: Likelihood, noise: Path | None) -> Likelihood:
        if self.of_potential:
            return _EmulatedPotential(self.model(exact, noise), exact.constant)
        return DataLikelihood(self.model(exact, noise), observations_of(exact))

    def marginal(self, exact: Likelihood) -> Likelihood | None:
        if self.of_potential:
            return _EmulatedPotential(self.model(exact), exact.constant, by_variance=0.5)
        if gaussian_observations(exact) is None:
            return None
        return _Convolved(self.model(exact), observations_of(exact))

    def cautious(self, exact: Likelihood) -> Likelihood:
        """Return a likelihood that covers what the runs have not yet ruled out.

        An emulated potential's marginal would not do: it peaks wherever the variance is largest.
        """
        if self.of_potential:
            return _EmulatedPotential(self.model(exact), exact.constant, by_sd=_CAUTION)
        return self.marginal(exact) or self.likelihood(exact, None)

    @property
    def noise_size(self) -> int:
        return self.process.path_size

    @property
    def light_tailed(self) -> bool:
        return True  # its errors are Gaussian

    @property
    def symmetric(self) -> bool:
        return True


class _Emulated(ForwardModel):
    """The process's mean as a function of u or, if there is a `path`, that draw."""

    process: GaussianProcess | ReducedProcess
    prior: ProductPrior
    path: Path | None
    shape: Shape = eqx.field(static=True)

    def solve(self, u: PyTree) -> tuple[jax.Array, bool]:
        w = self.prior.to_white(u)
        flat = self.process.mean(w) if self.path is None else self.process.along(self.path, w)
        return flat.reshape(self.shape), False

    def variance(self, u: PyTree) -> jax.Array:
        return self.process.variance(self.prior.to_white(u))


class _EmulatedPotential(Likelihood):
    """The potential Phi_N - by_variance * var Phi_N - by_sd * sd Phi_N."""

    model: _Emulated
    normaliser: ArrayLike
    by_variance: float = eqx.field(static=True, default=0.0)
    by_sd: float = eqx.field(static=True, default=0.0)

    def potential(self, u: PyTree) -> jax.Array:
        value = self.model.solve(u)[0]
        if self.by_variance or self.by_sd:
            variance = self.model.variance(u) * jnp.sum(self.model.process.loadings**2)
            value -= self.by_variance * variance + (self.by_sd and self.by_sd * jnp.sqrt(variance))
        return infinite_if_invalid(value)

    @property
    def constant(self) -> ArrayLike:
        return self.normaliser


class _Convolved(DataLikelihood):
    """The Gaussian likelihood with the emulator's covariance added to the noise's."""

    forward: _Emulated

    def outputs(self, u: PyTree) -> tuple[jax.Array, bool]:
        model = self.forward
        return jnp.append(model.solve(u)[0], model.variance(u)), False

    def score(self, outputs: jax.Array, u: PyTree) -> jax.Array:
        model = self.forward
        observations, variance = self.observations, outputs[-1]
        residual = observations.whitened_residual(outputs[:-1].reshape(model.shape), u).ravel()
        loadings = model.process.loadings.reshape(-1, *model.shape)
        whitened = jax.vmap(lambda row: observations.whiten(row, u).ravel())(loadings)
        with full_precision():
            root = jnp.linalg.cholesky(jnp.eye(len(loadings)) + variance * (whitened @ whitened.T))
            shift = jax.scipy.linalg.cho_solve((root, True), whitened @ residual)
            # Written as a minimum over the emulator's error, so that nothing cancels.
            misfit = (
                jnp.sum((residual - variance * shift @ whitened) ** 2) + variance * shift @ shift
            )
        return misfit / 2 + jnp.sum(jnp.log(jnp.diagonal(root))) + observations.log_scale(u)

    @property
    def is_least_squares(self) -> bool:
        return False


def observations_of(exact: Likelihood) -> Observations:
    """Return the data and the noise of a likelihood that is known to have a forward model."""
    return cast(DataLikelihood, exact).observations
