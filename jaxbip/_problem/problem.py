"""An inverse problem: a prior and a potential."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.typing import ArrayLike

from .._core.derivatives import guarded
from .._core.functions import Function
from .._core.inputs import PyTree, is_traced, is_tracing
from .._core.module import Module, assembled, remembered, replaced
from .._core.traits import Traits, is_differentiable
from .._priors.product import PriorLike, ProductPrior, white_point
from .differences import DifferencedLikelihood, has_outputs, prior_scales
from .distribution_noise import DistributionObservations, NoiseFunction
from .estimator import require_exact
from .forward import AdaptiveModel, ExternalModel, ForwardModel, OutOfSteps, as_model
from .gaussian_noise import GaussianNoise, GaussianObservations
from .likelihood import BarePotential, DataLikelihood, Likelihood, as_likelihood
from .modes import Modes, give_search, search_behind, search_of

Value = TypeVar("Value")

_SOLVABLE_DRAWS = 64  # enough to meet a cause of failure that is common under the prior


class InverseProblem(Module):
    """The posterior with density exp(-Phi(u)) / Z relative to the prior. An immutable pytree.

    Give `forward`, `data` and `noise`; or a bare `potential`; or a `likelihood`. The problem keeps
    them as they behave now, whatever happens later to the variables that they read.

    Args:
        prior: a continuous NumPyro distribution or a field, or a dict of them; then u is a dict.
        forward: a JAX function of u, or a `ForwardModel` such as `Linear`, `ODE` or `BlackBox`.
        data: shaped like `forward(u)`, or like the noise distribution; NaN where missing.
        noise: a `GaussianNoise`, or a function `(prediction, u) -> NumPyro distribution`.
        potential: Phi as a JAX function of u.
        likelihood: an instance of your own subclass of `Likelihood`.
    """

    prior: ProductPrior
    likelihood: Likelihood
    near: PyTree  # values of u along a first axis, from which every search starts too; or None

    def __init__(
        self,
        prior: PriorLike,
        forward: ForwardModel | Callable[[PyTree], ArrayLike] | None = None,
        data: object = None,
        noise: GaussianNoise | NoiseFunction | None = None,
        *,
        potential: Callable[[PyTree], ArrayLike] | None = None,
        likelihood: Likelihood | None = None,
    ):
        self.prior, self.near = ProductPrior(prior), None
        u = self.prior.template
        names = "forward", "data", "noise", "potential", "likelihood"
        parts = forward, data, noise, potential, likelihood
        given = [name for name, part in zip(names, parts) if part is not None]
        if forward is not None and noise is not None and given == ["forward", "data", "noise"]:
            self.likelihood = _data_likelihood(as_model(forward).frozen(u), data, noise, u)
            return
        if potential is not None and given == ["potential"]:
            self.likelihood = BarePotential(Function(potential, "potential").frozen(u))
        elif given == ["likelihood"]:
            self.likelihood = as_likelihood(likelihood, u, "likelihood")
        else:
            raise ValueError(
                "InverseProblem needs forward, data and noise, or potential alone, or likelihood "
                f"alone; got {given}"
            )
        jax.eval_shape(self.likelihood.potential, u)

    @property
    def forward(self) -> Any:
        """The forward model, callable as `forward(u)`; None if the problem has none."""
        return getattr(self.likelihood, "forward", None)

    @property
    def data(self) -> jax.Array | None:
        """The data, with NaN where they are missing; None if the problem has none."""
        likelihood = self.likelihood
        return likelihood.observations.data if isinstance(likelihood, DataLikelihood) else None

    @property
    def noise(self) -> Any:
        """The `GaussianNoise` or the noise function; None if the problem has neither."""
        return getattr(getattr(self.likelihood, "observations", None), "noise", None)

    @property
    def traits(self) -> Traits:
        """What the likelihood can do. Without a gradient it counts as expensive too."""
        return remembered(self, "traits", lambda: _traits(self.likelihood, self.prior))

    @property
    def simulators(self) -> list[Any]:
        """The runners of all the black boxes in the likelihood."""
        callers = Function | ExternalModel
        parts = jax.tree.leaves(self.likelihood, is_leaf=lambda part: isinstance(part, callers))
        found = (each for part in parts if isinstance(part, callers) for each in part.simulators)
        return list(dict.fromkeys(found))

    @property
    def last_error(self) -> BaseException | None:
        """The latest exception of a black box in the likelihood, if any has raised one."""
        return next((each.last_error for each in self.simulators if each.last_error), None)

    def potential(self, u: PyTree) -> jax.Array:
        """Return Phi(u), the negative log-likelihood up to a constant in u.

        Under fixed Gaussian noise it is |Gamma^(-1/2) (y - G(u))|^2 / 2. It is +inf where the
        model blows up or a parameter of the noise is invalid, and NaN where an ODE solver ran
        out of steps or a simulator crashed. In both cases its gradient is zero.
        """
        return self._retried(lambda p, u: _potential(p.likelihood, u), self.prior.as_point(u))

    def log_likelihood(self, u: PyTree) -> jax.Array:
        """Return log p(y | u), with its normaliser."""
        return -self.potential(u) - self.likelihood.constant

    def log_density(self, u: PyTree) -> jax.Array:
        """Return the unnormalised log posterior density of u: log prior(u) - Phi(u)."""
        return self._retried(_log_density, self.prior.as_point(u))

    def white_log_density(self, w: jax.Array) -> jax.Array:
        """Return the unnormalised log posterior density of the flat white coordinates.

        This is the target to hand to other samplers; `prior.to_u` maps their draws to u.
        """
        return self._retried(_white_log_density, jnp.asarray(w, float))

    def log_target(self, w: jax.Array) -> jax.Array:
        """Return `white_log_density` by the model's solver as it stands, which may give up.

        The library's searches and samplers use it, since they retry with a stronger solver.
        """
        return _white_log_density(self, jnp.asarray(w, float))

    def _retried(self, function: Callable[..., jax.Array], x: PyTree) -> jax.Array:
        """Evaluate with the model's fallback, unless a concrete value shows that it needs none."""
        if not isinstance(self.forward, AdaptiveModel):
            return function(self, x)
        if not is_tracing(self, x) and not math.isnan(value := function(self, x)):
            return value
        return function(self.with_fallback(), x)

    def numpyro_model(self) -> Callable[[], PyTree]:
        """Return a NumPyro model without arguments. Its sites have the prior's names, or "u"."""

        def model() -> PyTree:
            u = self.prior.numpyro_sample()
            numpyro.factor("log_likelihood", self.log_likelihood(u))
            return u

        return model

    def with_modes(self, modes: Modes) -> Self:
        """Return the same posterior, with every search for modes starting from these.

        If `find_modes` found them for this very problem, calls reuse that search and make none.
        Otherwise, and for the approximations made from the result, they join the usual starts.
        """
        if not isinstance(modes, Modes):
            raise ValueError(f"modes must be a Modes from find_modes, got {type(modes).__name__}")
        try:
            near = self.prior.as_points(modes.u)
        except ValueError as error:
            raise ValueError(f"modes are of another unknown than the problem's: {error}") from None
        copy = replaced(self, near=near)
        if not is_traced(copy):
            check_inside(self.prior, rows_of(near), "modes")
            give_search(copy, search_of(modes, self))
        return copy

    @property
    def landmarks(self) -> list[PyTree]:
        """Values of u that a search starts from: the given modes, and the likelihood's own."""
        return [*rows_of(self.near), *(completed(self.prior, u) for u in self.likelihood.landmarks)]

    def with_gradient(self) -> Self:
        """Return the problem with finite differences for the derivatives that a search lacks."""
        if not self.traits.expensive:
            return self
        likelihood = self.likelihood.with_costly_parts(_with_gradient, self.prior)
        return self if likelihood is self.likelihood else self.with_likelihood(likelihood)

    def with_likelihood(self, likelihood: Likelihood) -> Self:
        """Return the problem with another likelihood, which must be frozen already."""
        return replaced(self, likelihood=likelihood)

    def with_forward(self, forward: ForwardModel) -> Self:
        """Return the problem with another forward model, which must be frozen already."""
        return self.with_likelihood(self.likelihood.with_forward(forward))

    def with_tolerance(self, factor: float) -> Self:
        """Return the problem with its solver's tolerances, if any, multiplied by `factor`."""
        if isinstance(self.forward, AdaptiveModel):
            return self.with_forward(self.forward.with_tolerance(factor))
        return self

    def with_fallback(self) -> Self:
        """Return the problem with its solver's fallback for stiff solves, if it has one."""
        if isinstance(self.forward, AdaptiveModel):
            return self.with_forward(self.forward.with_fallback())
        return self

    def loosened_to(self, tolerance: float) -> Self:
        """Return the problem with its solver's relative tolerance, if any, at least this large."""
        if isinstance(self.forward, AdaptiveModel):
            return self.with_tolerance(max(1, tolerance / self.forward.tolerance))
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A search that came with given modes travels too, so that the copy's answers agree."""
        return _unpickled, (type(self), vars(self), search_behind(self))


def _unpickled(kind: type[Module], fields: dict[str, Any], search: object) -> Module:
    give_search(problem := assembled(kind, fields), search)
    return problem


def _data_likelihood(
    forward: ForwardModel, data: object, noise: GaussianNoise | NoiseFunction, u: PyTree
) -> DataLikelihood:
    prediction = jax.eval_shape(lambda u: forward.solve(u)[0], u)
    if not isinstance(prediction, jax.ShapeDtypeStruct):
        raise ValueError(
            "forward must return one array; give an ODE with a pytree state observe=..."
        )
    if isinstance(noise, GaussianNoise):
        return DataLikelihood(forward, GaussianObservations(data, noise, prediction, u))
    return DataLikelihood(forward, DistributionObservations(data, noise, prediction, u))


def _with_gradient(likelihood: Likelihood, prior: ProductPrior) -> Likelihood:
    if isinstance(forward := getattr(likelihood, "forward", None), ExternalModel):
        return likelihood.with_forward(forward.with_derivative(prior))
    traits = _traits(likelihood, prior)
    if not traits.expensive or isinstance(likelihood, DifferencedLikelihood):
        return likelihood
    # Without outputs a search needs second derivatives, which host code does not give.
    if traits.gradient and (traits.traceable or has_outputs(likelihood, prior.template)):
        return likelihood
    return DifferencedLikelihood(likelihood, prior_scales(prior))


def _traits(likelihood: Likelihood, prior: ProductPrior) -> Traits:
    traits, forward = likelihood.traits, getattr(likelihood, "forward", None)
    if traits.gradient:
        return traits
    # A part without a derivative does no harm if u never reaches it, as with a forcing term.
    if not isinstance(forward, ExternalModel) and is_differentiable(
        likelihood.potential, prior.template
    ):
        return dataclasses.replace(traits, gradient=True)
    return dataclasses.replace(traits, expensive=True)  # each difference costs many runs


def check_problem(problem: object, name: str = "problem") -> None:
    """Raise unless the argument is an `InverseProblem`, and say how to get one."""
    require_exact(problem)
    if not isinstance(problem, InverseProblem):
        hint = "; use its .draw(key) or .marginal(...)" if hasattr(problem, "marginal") else ""
        hint = "; use its .at(h)" if hasattr(problem, "hyperprior") else hint
        raise ValueError(f"{name} must be an InverseProblem, got {type(problem).__name__}{hint}")


def check_inside(prior: ProductPrior, points: list[PyTree], name: str) -> None:
    """Raise unless all these values of u lie strictly inside the support of the prior."""
    if not all(np.isfinite(white_point(prior, u)).all() for u in points):
        raise ValueError(f"{name} must lie inside the support of the prior")


def completed(prior: ProductPrior, u: PyTree) -> PyTree:
    """Return a value of the unknown. Names that a dict leaves out take the prior's centre."""
    if not isinstance(u, dict):
        return u
    if not isinstance(prior.blocks, dict):
        return u["u"]
    return u if len(u) == len(prior.blocks) else _centre(prior) | u


@jax.jit
def _centre(prior: ProductPrior) -> PyTree:
    return prior.to_u(jnp.zeros(prior.dimension))


def rows_of(points: PyTree) -> list[PyTree]:
    """Return the values along the first axis of `points`, and none if it is None."""
    leaves, structure = jax.tree.flatten(points)
    on_host = leaves if is_traced(points) else map(np.asarray, leaves)
    return [jax.tree.unflatten(structure, row) for row in zip(*on_host)]


def white_potential(problem: InverseProblem, w: jax.Array) -> jax.Array:
    """Return Phi at a point in white coordinates."""
    return problem.likelihood.potential(problem.prior.to_u(w))


@jax.jit
def _potential(likelihood: Likelihood, u: PyTree) -> jax.Array:
    return guarded(lambda u: likelihood.potential(u), u)


def _posterior(log_prior: jax.Array, potential: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(log_prior), log_prior - potential, -jnp.inf)


@jax.jit
def _log_density(problem: InverseProblem, u: PyTree) -> jax.Array:
    prior, likelihood = problem.prior, problem.likelihood
    return guarded(lambda u: _posterior(prior.log_prob(u), likelihood.potential(u)), u)


@jax.jit
def _white_log_density(problem: InverseProblem, w: jax.Array) -> jax.Array:
    prior = problem.prior
    return guarded(lambda w: _posterior(prior.white_log_density(w), white_potential(problem, w)), w)


def with_enough_steps(task: Callable[..., Value], *problems: InverseProblem) -> Value:
    """Return `task(*problems)`, repeated with larger budgets while it raises `OutOfSteps`."""
    while True:
        try:
            return task(*problems)
        except OutOfSteps:
            larger = tuple(map(_with_more_steps, problems))
            if all(new is old for new, old in zip(larger, problems)):
                for problem in problems:
                    _check_solvable(problem)
                raise
            problems = larger


def _check_solvable(problem: InverseProblem) -> None:
    """Raise the model's own error, if it knows a cause that more steps cannot cure."""
    if isinstance(problem.forward, AdaptiveModel):
        draws = problem.prior.white_draws(np.random.default_rng(0), _SOLVABLE_DRAWS)
        problem.forward.check_solvable(problem.prior.to_u_rows(draws))


def _with_more_steps(problem: InverseProblem) -> InverseProblem:
    forward = problem.forward
    larger = forward.with_more_steps() if isinstance(forward, AdaptiveModel) else None
    return problem if larger is None else problem.with_forward(larger)
