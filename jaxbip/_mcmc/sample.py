"""Posterior sampling, from the mode search to the checks on the draws."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from .._batch.engine import map_rows
from .._batch.workers import meanwhile, progress_bar
from .._core.inputs import as_count, as_key, host_generator
from .._forward.linear import is_linear_gaussian
from .._model.effort import with_enough_steps
from .._model.forward import AdaptiveModel, OutOfSteps
from .._model.marginal import MarginalLikelihood
from .._model.prior import Prior
from .._model.problem import InverseProblem, white_potential
from .._model.random_problem import RandomProblem
from .._optimise.descent import FEW_UNKNOWNS, Landscape
from .._optimise.reference import check_reference
from .._optimise.search import Survey, check_searchable, survey
from .driver import Chains, Tally, compile_chains
from .estimated import PseudoMarginal
from .exact import exact_draws
from .folding import folded
from .kernel import Kernel
from .methods import as_kernel, default_method, frames_and_starts
from .recorder import Recorder
from .samples import Samples
from .smc import SMC, run_smc
from .targets import Target, as_target, resolved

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
    problem: InverseProblem | RandomProblem,
    *,
    key: Any,
    method: Any = "auto",
    chains: int = 4,
    warmup: int | None = None,
    draws: int = 2000,
    thin: int | None = None,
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
        A `RandomProblem` is sampled for its marginal posterior: directly if that has a closed
            form, and otherwise by "pseudo-marginal". It also takes "joint",
            "monte-carlo-within-metropolis", and "delayed-acceptance" for the exact posterior.
        warmup, thin: by default 400, and 1 transition for each draw. The methods that estimate the
            likelihood take 2000 and 5.
        keep: a dict of functions of u to store in place of u. The mean and variance of u are
            kept in any case.
    """
    prior = getattr(getattr(problem, "exact", problem), "prior", None)
    sampled, method, hidden = resolved(problem, method)
    check_searchable(sampled, dense=False)
    if isinstance(method, str):
        method = (
            default_method(sampled) if method == "auto" else SMC() if method == "smc" else method
        )
    name = method if isinstance(method, str) else type(method).__name__
    moves = method.kernel if isinstance(method, SMC) else "nuts" if name == "exact" else method
    kernel = as_kernel(moves, target_acceptance, ("auto", "exact", "smc", "joint"))
    usual = (2000, 5) if isinstance(kernel, PseudoMarginal) else (400, 1)
    warmup = as_count(usual[0] if warmup is None else warmup, "warmup", minimum=0)
    thin = as_count(usual[1] if thin is None else thin, "thin")
    chains, draws = as_count(chains, "chains"), as_count(draws, "draws", minimum=4)
    recorder = Recorder(Prior(prior), keep, chains, draws, hidden)
    job = _Job(
        "joint" if hidden else name, as_key(key), chains, warmup, draws, thin, recorder, progress
    )
    if name == "exact":
        return _by_exact_draws(sampled, job)
    if kernel.uses_gradient and not sampled.has_gradient:
        jax.eval_shape(jax.grad(sampled.white_log_density), np.zeros(sampled.prior.dimension))
    if isinstance(method, SMC):
        return with_enough_steps(lambda p: _by_tempering(p, kernel, method.moves, job), sampled)
    target, kernel = as_target(sampled, kernel, host_generator(job.key))
    guide = target.guide
    dense = guide is sampled and kernel.preconditioned and guide.prior.dimension <= FEW_UNKNOWNS
    with meanwhile(
        lambda: (
            compile_chains(folded(guide), kernel, chains)
            if dense and not guide.is_external
            else None
        )
    ):
        found = survey(guide)

    def attempt(guide: InverseProblem, *exact: InverseProblem) -> Samples:
        return _by_chains(Target(guide, next(iter(exact), None), target.random), found, kernel, job)

    return with_enough_steps(attempt, found.problem, *filter(None, [target.exact]))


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


def _by_chains(target: Target, found: Survey, kernel: Kernel, job: _Job) -> Samples:
    generator, recorder, problem = host_generator(job.key), job.recorder, target.guide
    landscape = dataclasses.replace(found.landscape, problem=problem)
    frames, labels, starts = frames_and_starts(found, landscape, kernel, job.chains, generator)
    probes = np.vstack([mode.draws(generator, 32) for mode in found.modes[:8]])
    transitions = job.draws * job.thin
    is_plain = target.exact is None and target.random is None
    for factor in _loosenings(problem) if is_plain else [1.0]:
        if _potential_error(landscape, factor, probes) > _POTENTIAL_ERROR:
            continue
        loose, tallies = landscape.with_tolerance(factor), []
        recorder.start(found.modes[0].spread)
        with progress_bar(job.chains * (job.warmup + transitions), "sampling", job.progress) as bar:
            density = target.density(loose.problem)
            first = (
                kernel.tuned(density, probes[:16], generator)
                if isinstance(kernel, PseudoMarginal)
                else kernel
            )
            chains = Chains(density, frames, first, labels, starts, generator)
            chains.warm_up(
                job.warmup, bar, None if is_plain else functools.partial(_retuned, kernel)
            )
            for trace in chains.run(job.draws, job.thin, bar):
                recorder.add(trace.points)
                tallies.append(_without_idle_rows(trace.tally))
        if _potential_error(landscape, factor, recorder.spot_checks) <= 3 * _POTENTIAL_ERROR:
            break
    tally = jax.tree.map(lambda *parts: np.concatenate(parts), *tallies)
    judged = target.exact or loose.problem
    if len(tally.failed_at):
        # Each block's last failure stands for all of its failures.
        unsolved = tally.failures[tally.failures > 0] @ np.isnan(
            map_rows(white_potential, judged, tally.failed_at)
        )
        if unsolved > 1e-3 * job.chains * transitions:
            raise OutOfSteps(f"on about {unsolved} of the sampler's transitions")
    estimate: dict[str, Any] = {}
    if isinstance(chains.kernel, PseudoMarginal):
        count, spots = chains.kernel.realisations, generator.choice(recorder.spot_checks, 16)
        variance = density.variance(spots, count, generator)
        estimate = {"realisations": count, "log_likelihood_variance": variance}
    elif is_plain:
        _check_marginal(loose.problem, recorder.spot_checks)
    return recorder.samples(
        job.name,
        **estimate,
        acceptance=tally.acceptance.reshape(-1, job.chains).sum(axis=0) / transitions,
        step_size=chains.step_size,
        divergences=int(tally.divergences.sum()),
        failures=int(tally.failures.sum()),
        evaluations=int(tally.evaluations.sum()),
    )


def _retuned(kernel: Any, chains: Chains, points: np.ndarray) -> Kernel:
    if isinstance(kernel, PseudoMarginal):
        return kernel.tuned(chains.problem, points, chains.generator)
    return kernel.tuned(chains.chains.state.memory)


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
