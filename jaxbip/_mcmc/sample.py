"""Posterior sampling, from the mode search to the checks on the draws."""

import dataclasses
from typing import Any

import jax
import numpy as np

from .._batch.workers import meanwhile, progress_bar
from .._core.inputs import as_count, as_key, host_generator
from .._forward.linear import is_linear_gaussian
from .._model.effort import with_enough_steps
from .._model.forward import AdaptiveModel, OutOfSteps
from .._model.marginal import MarginalLikelihood
from .._model.problem import InverseProblem, check_problem
from .._optimise.descent import FEW_UNKNOWNS, Landscape
from .._optimise.reference import check_reference
from .._optimise.search import Survey, check_searchable, survey
from .driver import Chains, Tally, compile_chains
from .exact import exact_draws
from .folding import folded
from .kernel import Kernel
from .methods import as_kernel, default_method, frames_and_starts
from .recorder import Recorder
from .samples import Samples
from .smc import SMC, run_smc

_POTENTIAL_ERROR = 1e-3  # as a standard deviation; the Hellinger distance is 0.35 times it


@dataclasses.dataclass(frozen=True)
class _Job:
    name: str
    key: Any
    chains: int
    warmup: int
    draws: int
    thin: int
    recorder: Recorder
    progress: bool | None


def sample(
    problem: InverseProblem,
    *,
    key: Any,
    method: Any = "auto",
    chains: int = 4,
    warmup: int = 400,
    draws: int = 2000,
    thin: int = 1,
    keep: Any = None,
    target_acceptance: float | None = None,
    progress: bool | None = None,
) -> Samples:
    """Draw from the posterior. `warmup` and `draws` count per chain.

    Chains start near the modes. An ODE is solved at the loosest tolerance that changes Phi by a
    standard deviation under 1e-3, which is checked again on the draws.

    Args:
        method: "auto" is "exact" for a linear-Gaussian problem, "nuts" for up to 256 unknowns,
            and otherwise "laplace-hmc". Also "pcn", "elliptical-slice", "mala" and "hmc", each
            with or without the prefix "laplace-"; "smc"; or an object from `jaxbip.kernels`.
        thin: transitions for each draw.
        keep: a dict of functions of u to store in place of u. The mean and variance of u are
            kept in any case.
    """
    check_problem(problem)
    check_searchable(problem, dense=False)
    if isinstance(method, str):
        method = {"auto": default_method(problem), "smc": SMC()}.get(method, method)
    name = method if isinstance(method, str) else type(method).__name__
    moves = method.kernel if isinstance(method, SMC) else "nuts" if name == "exact" else method
    kernel = as_kernel(moves, target_acceptance, ("auto", "exact", "smc"))
    chains, draws = as_count(chains, "chains"), as_count(draws, "draws", minimum=4)
    counts = chains, as_count(warmup, "warmup", minimum=0), draws, as_count(thin, "thin")
    job = _Job(name, as_key(key), *counts, Recorder(problem.prior, keep, chains, draws), progress)
    if name == "exact":
        return _by_exact_draws(problem, job)
    if isinstance(method, SMC):
        return with_enough_steps(lambda p: _by_tempering(p, kernel, method.moves, job), problem)
    dense = kernel.preconditioned and problem.prior.dimension <= FEW_UNKNOWNS
    with meanwhile(lambda: compile_chains(folded(problem), kernel, chains) if dense else None):
        found = survey(problem)
    return with_enough_steps(lambda p: _by_chains(p, found, kernel, job), found.problem)


def _by_exact_draws(problem: InverseProblem, job: _Job) -> Samples:
    if not is_linear_gaussian(problem):
        raise ValueError(
            "method='exact' needs a Linear model, a Gaussian prior and fixed GaussianNoise"
        )
    found = survey(problem)
    job.recorder.start(found.modes[0].spread)
    with progress_bar(job.draws, "sampling", job.progress) as bar:
        for points in exact_draws(found, job.chains, job.draws, host_generator(job.key)):
            job.recorder.add(points)
            bar.update(points.shape[1])
    return job.recorder.samples(job.name)


def _by_tempering(problem: InverseProblem, kernel: Kernel, moves: int, job: _Job) -> Samples:
    shape, generator = (job.chains, job.draws), host_generator(job.key)
    with progress_bar(100, "tempering", job.progress) as bar:
        summary = run_smc(problem, kernel, moves, shape, generator, bar)._asdict()
    job.recorder.start(None)
    job.recorder.add(summary.pop("points"))
    spots = job.recorder.spot_checks
    check_reference(Landscape(problem, np.ones(problem.prior.dimension)), spots[:4])
    _check_marginal(problem, spots)
    return job.recorder.samples(job.name, **summary)


def _by_chains(problem: InverseProblem, found: Survey, kernel: Kernel, job: _Job) -> Samples:
    generator, recorder = host_generator(job.key), job.recorder
    landscape = dataclasses.replace(found.landscape, problem=problem)
    frames, labels, starts = frames_and_starts(found, landscape, kernel, job.chains, generator)
    probes = np.vstack([mode.draws(generator, 32) for mode in found.modes[:8]])
    transitions = job.draws * job.thin
    for factor in _loosenings(problem):
        if _potential_error(landscape, factor, probes) > _POTENTIAL_ERROR:
            continue
        loose, tallies = landscape.with_tolerance(factor), []
        recorder.start(found.modes[0].spread)
        with progress_bar(job.chains * (job.warmup + transitions), "sampling", job.progress) as bar:
            chains = Chains(folded(loose.problem), frames, kernel, labels, starts, generator)
            chains.warm_up(job.warmup, bar)
            for trace in chains.run(job.draws, job.thin, bar):
                recorder.add(trace.points)
                tallies.append(_without_idle_rows(trace.tally))
        if _potential_error(landscape, factor, recorder.spot_checks) <= 3 * _POTENTIAL_ERROR:
            break
    tally = jax.tree.map(lambda *parts: np.concatenate(parts), *tallies)
    if len(tally.failed_at):
        # Each block's last failure stands for all of its failures.
        unsolved = tally.failures[tally.failures > 0] @ np.isnan(
            loose.evaluate(tally.failed_at).energy
        )
        if unsolved > 1e-3 * job.chains * transitions:
            raise OutOfSteps(f"on about {unsolved} of the sampler's transitions")
    _check_marginal(loose.problem, recorder.spot_checks)
    return recorder.samples(
        job.name,
        acceptance=tally.acceptance.reshape(-1, job.chains).sum(axis=0) / transitions,
        step_size=chains.step_size,
        divergences=int(tally.divergences.sum()),
        failures=int(tally.failures.sum()),
        evaluations=int(tally.evaluations.sum()),
    )


def _without_idle_rows(tally: Tally) -> Tally:
    return tally._replace(failed_at=tally.failed_at[tally.failures > 0])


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


def _check_marginal(problem: InverseProblem, points: np.ndarray) -> None:
    if isinstance(problem.likelihood, MarginalLikelihood):
        problem.likelihood.sums(problem.prior.to_u_rows(points)).require_enough(
            np.ones(len(points))
        )
