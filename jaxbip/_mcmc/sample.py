"""Posterior sampling, from the mode search to the checks on the draws."""

import dataclasses
from typing import Any

import jax
import numpy as np

from .._batch.memory import require_memory
from .._batch.workers import meanwhile, progress_bar
from .._core.inputs import as_count, as_key, as_number, check_choice, host_generator
from .._model.effort import with_enough_steps
from .._model.forward import AdaptiveModel, OutOfSteps
from .._model.marginal import MarginalLikelihood
from .._model.problem import InverseProblem, check_problem
from .._optimise.descent import Landscape
from .._optimise.search import Survey, check_searchable, survey
from .driver import Trace, compile_chains, run_chains
from .frames import Frames
from .samples import Samples

_SMALLEST_SHARE = 1e-5
_POTENTIAL_ERROR = 1e-3  # as a standard deviation; the Hellinger distance is 0.35 times it
_CHECKED_DRAWS = 256


def sample(
    problem: InverseProblem,
    *,
    key: Any,
    method: str = "nuts",
    chains: int = 4,
    warmup: int = 400,
    draws: int = 2000,
    target_acceptance: float = 0.9,
    progress: bool | None = None,
) -> Samples:
    """Draw from the posterior with NumPyro's NUTS. `warmup` and `draws` count per chain.

    Chains start near the modes and move in coordinates whitened by the Laplace approximation,
    which warm-up refits. Where several modes carry mass, a Metropolis jump between them follows
    each trajectory.

    An ODE is solved at the loosest tolerance that changes Phi by a standard deviation under
    1e-3. That is checked again on the draws.
    """
    check_problem(problem)
    check_choice(method, "method", ["nuts"])
    key = as_key(key)
    chains, draws = as_count(chains, "chains"), as_count(draws, "draws", minimum=4)
    warmup = as_count(warmup, "warmup", minimum=0)
    if not 0 < as_number(target_acceptance, "target_acceptance") < 1:
        raise ValueError(f"target_acceptance must lie between 0 and 1, got {target_acceptance}")
    require_memory(4 * chains * draws * problem.prior.dimension, f"{chains} x {draws} draws")
    check_searchable(problem)
    with meanwhile(lambda: compile_chains(problem, chains)):
        found = survey(problem)
    shares = found.shares[found.shares > _SMALLEST_SHARE]
    modes = found.modes[: len(shares)]
    frames = Frames.around(
        np.array([mode.point for mode in modes]),
        np.array([mode.spread.as_matrix() for mode in modes]),
        np.log(shares),
    )

    def attempt(problem: InverseProblem) -> Samples:
        generator = host_generator(key)
        landscape = dataclasses.replace(found.landscape, problem=problem)
        labels = generator.choice(len(modes), chains, p=shares / shares.sum())
        starts = _starts(found, landscape, labels, generator)
        probes = np.vstack([mode.draws(generator, 32) for mode in modes])
        for factor in _loosenings(problem):
            if _potential_error(landscape, factor, probes) > _POTENTIAL_ERROR:
                continue
            loose = landscape.with_tolerance(factor)
            with progress_bar(chains * (warmup + draws), "sampling", progress) as bar:
                trace = run_chains(
                    loose.problem,
                    frames,
                    labels,
                    starts,
                    generator,
                    warmup,
                    draws,
                    target_acceptance,
                    bar,
                )
            if _potential_error(landscape, factor, _thinned(trace)) <= 3 * _POTENTIAL_ERROR:
                break
        return _checked(loose, trace)

    return with_enough_steps(attempt, found.problem)


def _starts(found: Survey, landscape: Landscape, labels: np.ndarray, generator: Any) -> np.ndarray:
    """A Laplace draw for each chain, pulled towards its mode while its density is implausible."""
    modes = [found.modes[label] for label in labels]
    centres, energies = np.array([m.point for m in modes]), np.array([m.energy for m in modes])
    starts = np.vstack([mode.draws(generator, 1) for mode in modes])
    for _ in range(30):
        plausible = landscape.evaluate(starts).energy < energies + 10 + starts.shape[1]
        if plausible.all():
            return starts
        starts = np.where(plausible[:, None], starts, (starts + centres) / 2)
    return centres


def _loosenings(problem: InverseProblem) -> list[float]:
    if not isinstance(problem.forward, AdaptiveModel):
        return [1.0]
    factors = 10.0 ** -np.arange(5, 10) / problem.forward.tolerance
    return [*factors[factors > 2].tolist(), 1.0]


def _potential_error(landscape: Landscape, factor: float, points: np.ndarray) -> float:
    if factor == 1:
        return 0.0
    exact = landscape.evaluate(points).energy
    loose = landscape.with_tolerance(factor).evaluate(points).energy
    finite = np.isfinite(exact)
    if not finite.any() or np.any(finite != np.isfinite(loose)):
        return np.inf
    return float(np.std(loose[finite] - exact[finite]))


def _thinned(trace: Trace) -> np.ndarray:
    points = trace.points.reshape(-1, trace.points.shape[-1])
    return points[np.linspace(0, len(points) - 1, _CHECKED_DRAWS).astype(int)]


def _checked(landscape: Landscape, trace: Trace) -> Samples:
    problem, (chains, draws, size) = landscape.problem, trace.points.shape
    failed_at = trace.info.failed_at[np.isfinite(trace.info.failed_at).all(axis=-1)]
    if len(failed_at):
        unsolved = int(np.isnan(landscape.evaluate(failed_at).energy).sum())
        if unsolved > 1e-3 * chains * draws:
            raise OutOfSteps(f"on {unsolved} of the sampler's trajectories")
    if isinstance(problem.likelihood, MarginalLikelihood):
        sums = problem.likelihood.sums(problem.prior.to_u_rows(_thinned(trace)))
        sums.require_enough(np.ones(_CHECKED_DRAWS))
    u = problem.prior.to_u_rows(trace.points.reshape(-1, size))
    u = jax.tree.map(lambda rows: rows.reshape(chains, draws, *rows.shape[1:]), u)
    divergences, gradients = int(trace.info.diverging.sum()), int(trace.info.gradients.sum())
    return Samples(problem.prior.named(u), trace.points, divergences, len(failed_at), gradients)
