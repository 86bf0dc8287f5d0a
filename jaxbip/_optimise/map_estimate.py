"""The maximum a posteriori estimate."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._core.inputs import PyTree, as_count, as_key, is_traced, is_tracing
from .._core.module import Module
from .._model.effort import with_enough_steps
from .._model.forward import OutOfSteps
from .._model.problem import InverseProblem, check_problem
from .curvature import examine
from .descent import FEW_UNKNOWNS, MAX_STEPS, choose_optimiser, each, energy_of, local_minimum
from .implicit import attached
from .reference import check_reference
from .scouts import Scouts, prior_scale, search_effort


class MapEstimate(Module):
    """The mode `u`, the `log_density` there, and how many screened starts failed.

    From `map_estimates`, each field has a first axis of realisations.
    """

    u: PyTree
    log_density: Any
    converged: Any
    failures: Any


def map_estimate(
    problem: Any,
    *,
    key: Any = 0,
    starts: int | None = None,
    start: PyTree = None,
    optimiser: Any = None,
    max_steps: int = MAX_STEPS,
) -> MapEstimate:
    """The maximiser of prior(u) exp(-Phi(u)), a density of u itself.

    Prior draws are screened, and the best `starts` are optimised. `u` and `log_density` can be
    differentiated with respect to data, noise and prior, by the implicit function theorem.
    For a `Hierarchical` problem it is `marginal_mode`: the joint mode degenerates on fine meshes.

    Args:
        starts: by default 32; 8 beyond 500,000 data, and 4 beyond 256 unknowns.
        start: a value of u to descend from, in place of the search.
        optimiser: "lbfgs", "gauss-newton" or any optax optimiser. The default is "lbfgs", but
            "gauss-newton" for over 256 unknowns with a normal or log-normal prior, and dense BFGS
            for a search over up to 64 unknowns outside `jit`.
    """
    if hasattr(problem, "marginal_mode"):
        return problem.marginal_mode()
    check_problem(problem)
    prior = problem.prior
    starts = search_effort(problem)[1] if starts is None else as_count(starts, "starts")
    max_steps, compiled = as_count(max_steps, "max_steps"), choose_optimiser(optimiser, problem)
    key, fixed = as_key(key), jax.lax.stop_gradient(problem) if is_traced(problem) else problem
    if start is not None:
        start = jax.lax.stop_gradient(fixed.prior.to_white(start))
        if not is_traced(start) and not np.isfinite(start).all():
            raise ValueError("start must lie inside the support of the prior")
    if start is None and not is_tracing(fixed, key):
        search = functools.partial(_search, key=key, starts=starts, optimiser=optimiser)
        found = with_enough_steps(lambda problem: search(problem, max_steps=max_steps), fixed)
    else:
        found = _pure_search(fixed.with_gradient(), key, start, max_steps, starts, compiled)
    point, energy, converged, failures = found
    if is_traced(problem):
        w = attached(problem, jnp.asarray(point))
        return MapEstimate(prior.to_u(w), -energy_of(problem, 1.0, w), converged, failures)
    if is_traced(point):
        return MapEstimate(prior.to_u(point), -energy, converged, failures)
    u = prior.to_u_compiled(np.asarray(point))
    return MapEstimate(u, -float(energy), bool(converged), int(failures))


def _search(problem: InverseProblem, key: Any, starts: int, optimiser: Any, max_steps: int) -> Any:
    scouts = Scouts(problem, key, of_u=True, starts=starts, optimiser=optimiser)
    rough = scouts.descend(0, starts, max_steps)
    best = scouts.landscape.descend(rough.point[:1], max_steps)
    point, energy, converged = best.point[0], best.energy[0], best.stopped[0]
    if np.isnan(energy):
        raise OutOfSteps("at the best point found")
    if np.isinf(energy):
        raise RuntimeError("the optimiser ended where the potential is infinite; shorten its steps")
    if len(point) <= FEW_UNKNOWNS and not problem.is_external:
        mode = examine(scouts.landscape, point, polish=bool(converged))
        point, energy, converged = mode.point, mode.energy, mode.converged
    # A missed input can vanish at the mode that it caused, so other points are checked too.
    check_reference(scouts.landscape, np.vstack([point, scouts.points[scouts.order[:3]]]))
    return point, energy, converged, scouts.failures


@functools.partial(jax.jit, static_argnames=("starts", "optimiser"))
def _pure_search(
    problem: InverseProblem, key: Any, start: Any, max_steps: int, starts: int, optimiser: Any
) -> Any:
    """The search without what needs to look at values: retries, checks and Newton's polish."""
    prior = problem.prior
    draws = prior.white_sample(key, max(starts, search_effort(problem)[0]))
    scale = prior_scale(prior, draws, jnp)
    if start is None:
        draws = jnp.vstack([draws, *map(prior.to_white, problem.likelihood.landmarks)])
        energies = jax.lax.map(lambda w: energy_of(problem, 1.0, w), draws, batch_size=8)
        best = jnp.argsort(energies)[: starts - starts // 2]
        points = jnp.concatenate([draws[best], draws[: starts // 2]])
        failures = jnp.sum(~jnp.isfinite(energies))
    else:
        points, failures = start[None], jnp.array(0)
    ends = each(lambda w: local_minimum(problem, scale, 1.0, w, max_steps, optimiser), points)
    lowest = jnp.argsort(ends.energy)[0]
    return ends.point[lowest], ends.energy[lowest], ends.stopped[lowest], failures
