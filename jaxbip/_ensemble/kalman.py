"""`ensemble_kalman`: check the arguments, make the rounds, and build the result."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .._approximate.emulator.budget import Plan, extended, opened_runs
from .._approximate.emulator.ensemble_design import MOST_UNKNOWNS, EnsembleDesign, surrogate_of
from .._approximate.emulator.kalman import Replay, refusal, usual_members
from .._approximate.emulator.law import observations_of
from .._approximate.emulator.runs import Runs
from .._combine.residuals import as_one_experiment
from .._core.inputs import KeyLike, as_count, as_key, check_choice, host_generator, key_words
from .._modes.search import check_concrete
from .._problem.problem import InverseProblem, check_problem
from .._runtime.checkpoint import Checkpoint
from .._runtime.files import PathLike, provenance
from .._runtime.progress import progress_bar
from .._sample.diagnostics import FEWEST_DRAWS, SEGMENT, in_turns
from .._sample.recorder import Recorder
from .inversion import Inversion
from .results import EnsembleKalman, KalmanInversion

_CHECKS = 48  # runs at the draws, which give the error of Phi to about a tenth
_CHECKED_SHARE = 0.1  # of a small budget
_FEWEST_CHECKS = 3  # fewer would say next to nothing
_LANES = 256  # in all the chains; their covariance is the metric, so they must be many
_WARMUP = 6  # stages, each of which improves that metric

# Extends runs by a plan up to a budget. A checkpoint keeps the new ones under the name.
Spend = Callable[[Plan, Runs, int, str], Runs]


def ensemble_kalman(
    problem: InverseProblem,
    *,
    key: KeyLike,
    runs: int,
    method: str = "sampling",
    members: int | None = None,
    chains: int = 4,
    draws: int = 2000,
    checkpoint: PathLike | None = None,
    progress: bool | None = None,
) -> Any:
    """Approximate the posterior from a few parallel batches of runs, without derivatives.

    Each of the first rounds draws an ensemble from a Gaussian in white coordinates, regresses its
    outputs as G(w) = b + A w, and gives the next Gaussian by the Kalman update of the prior. Once
    that settles, a Gaussian process is fitted to what the line leaves, and later rounds come from
    the posterior with that emulator, as the draws do. This follows Cleary and others, "Calibrate,
    emulate, sample" (2021). The last runs are made at the draws, to measure the error.

    The result is exact for a linear model, and otherwise approximate. It suits a posterior with one
    mode. A failed run counts as zero likelihood only where failures show a pattern. For the exact
    posterior, call `sample(emulate(problem, result), key=key, method="delayed-acceptance")`.

    Args:
        problem: an `InverseProblem` with a forward model, a proper prior and a `GaussianNoise`.
            It may combine several; the `outputs` of a run are then their whitened residuals.
        runs: the budget, which counts failed runs. A hundred for each unknown is ample.
        method: "sampling" returns an `EnsembleKalman`. "inversion" shrinks the ensemble onto the
            MAP estimate, stops once it is there, and returns a result whose `u` is that point.
        members: the runs in each Kalman round; by default, about three for each unknown. The later
            rounds of sampling are larger.
        chains, draws: the shape of the draws, which cost no runs.
        checkpoint: a folder that keeps the runs. The same call resumes, and for sampling, more
            `runs` extend it.
        progress: whether to show a progress bar.
    """
    check_problem(problem)
    check_concrete(problem)
    check_choice(method, "method", ["sampling", "inversion"])
    if (lack := refusal(problem := as_one_experiment(problem))) is not None:
        raise ValueError(f"ensemble_kalman needs {lack}")
    key, budget, size = as_key(key), as_count(runs, "runs"), problem.prior.dimension
    if method == "sampling" and size > MOST_UNKNOWNS:
        raise ValueError(f"ensemble_kalman samples at most {MOST_UNKNOWNS} unknowns, got {size}")
    shape = as_count(chains, "chains"), as_count(draws, "draws", FEWEST_DRAWS)
    count = as_count(usual_members(size) if members is None else members, "members", 2 * size + 2)
    if budget < (least := 2 * count):
        raise ValueError(
            f"runs must be at least {least}, for two rounds of {count} members with {size} "
            f"unknowns; got {budget}"
        )
    settings: dict[str, object] = {"method": method, "members": count}
    if method == "inversion":
        settings["runs"] = budget  # its rounds depend on it
    recorder = Recorder(problem.prior, None, *shape, size)
    with (
        opened_runs(checkpoint, "ensemble", key, problem, settings) as kept,
        progress_bar(budget, "runs", progress) as bar,
    ):

        def spend(plan: Plan, made: Runs, upto: int, name: str) -> Runs:
            return extended(problem, plan, made, upto, kept, bar, name=name)

        if method == "inversion":
            return _inverted(problem, key, budget, count, spend)
        return _sampled(problem, key, budget, count, spend, recorder)


def _sampled(
    problem: InverseProblem,
    key: jax.Array,
    budget: int,
    members: int,
    spend: Spend,
    recorder: Recorder,
) -> EnsembleKalman:
    checks = int(np.clip(_CHECKED_SHARE * budget, _FEWEST_CHECKS, _CHECKS))
    design = EnsembleDesign(problem, members, key_words(key))
    made = spend(design, Runs.none(problem), budget - checks, "runs")
    surrogate, rounds = surrogate_of(problem, made), design.rounds(made) + 1

    (chains, draws), group = recorder.shape, math.ceil(_LANES / recorder.shape[0])
    length = SEGMENT * math.ceil(draws / (SEGMENT * group))
    generator, first = host_generator(key, budget), len(made)
    lanes = surrogate.chains(chains * group, length, _WARMUP, generator)
    white, spots = in_turns(lanes, group)[:, :draws], lanes[:checks, -1]
    if surrogate.is_gaussian:  # drawn in their final shape, they have exactly the right moments
        white, group = surrogate.chains(chains, draws, 0, generator), 1
    made = spend(lambda made: spots[len(made) - first :], made, budget, f"checks-{budget}")
    error = surrogate.error(made[first:])

    recorder.absorb(recorder.digest(white, 0, recorder.start(None, Checkpoint()))[0])
    summary = {"evaluations": len(made), "lanes": group, "provenance": provenance(key)}
    samples = recorder.samples("ensemble Kalman", None, **summary)
    return EnsembleKalman(**vars(samples) | _about_runs(problem, made, rounds), error=error)


def _inverted(
    problem: InverseProblem, key: jax.Array, budget: int, members: int, spend: Spend
) -> KalmanInversion:
    problem.prior.require_density("ensemble Kalman inversion")
    inversion = Inversion(problem)
    plan = Replay(inversion.rounds(members, host_generator(key), budget))
    made = spend(plan, Runs.none(problem), budget - budget % members, "runs")
    converged = not len(plan(made))
    u = jax.device_get(problem.prior.to_u_compiled(inversion.estimate))
    return KalmanInversion(u=u, converged=converged, **_about_runs(problem, made, plan.count))


def _about_runs(problem: InverseProblem, made: Runs, rounds: int) -> dict[str, Any]:
    shape = observations_of(problem.likelihood).prediction_shape
    return {
        "inputs": problem.prior.to_u_rows(made.inputs),
        "outputs": made.outputs.reshape(len(made), *shape),
        "rounds": rounds,
        "failures": int(made.failed.sum()),
    }
