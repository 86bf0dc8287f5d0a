"""Run a simulator where a design says, and fit an emulator."""

from collections.abc import Mapping

import jax
from numpy.typing import ArrayLike

from ..._combine.residuals import as_one_experiment
from ..._core.inputs import KeyLike, PyTree, as_count, as_key, check_choice, key_words
from ..._core.module import remembered
from ..._modes.search import check_concrete
from ..._priors.format_1 import as_checkpointed
from ..._problem.identity import digest
from ..._problem.likelihood import DataLikelihood
from ..._problem.problem import InverseProblem, check_problem
from ..._runtime.files import PathLike, provenance
from ..._runtime.progress import progress_bar
from .budget import extended, opened_runs
from .design import planner
from .emulator import Emulator
from .ensemble_design import MOST_UNKNOWNS, EnsembleDesign
from .fit import MOST_RUNS, Fit, fitted, is_reducible
from .kalman import refusal, usual_members
from .process import SMOOTHNESS
from .runs import EnsembleRuns, Runs

_MANY_UNKNOWNS = 8  # from here on, runs that fill the prior leave too few near the posterior
_MOST_LENGTHS = 64  # unknowns with a length scale each to fit; so few runs could not cover more


def emulate(
    problem: InverseProblem,
    runs: int | EnsembleRuns,
    *,
    key: KeyLike = 0,
    target: str | None = None,
    design: str = "sequential",
    kernel: str = "auto",
    finished: tuple[PyTree, ArrayLike] | EnsembleRuns | None = None,
    checkpoint: PathLike | None = None,
    progress: bool | None = None,
) -> Emulator:
    """Replace the model by a Gaussian process over white coordinates, fitted to a few runs.

    With the same problem and arguments, a larger budget continues from the runs of a smaller one.
    From eight unknowns on, and for an ensemble's runs, the process for a forward model is a linear
    trend plus a function of the directions that matter to the data, fitted near the posterior.

    Args:
        problem: an `InverseProblem` with the exact model.
        runs: the budget, which counts failed and `finished` runs. Or the result of
            `ensemble_kalman`, whose runs are then the whole design, or the latest 4096 of them.
        target: "forward", the default where there is a forward model, or "potential".
        design: "sequential" starts from a few Sobol points, then adds batches where they teach
            most about the posterior. From eight unknowns on, it makes the rounds of
            `ensemble_kalman` if that takes the problem. "sobol" and "grid" fill the prior.
        kernel: "matern32", "matern52" or "squared-exponential". "auto" takes whichever of the last
            two fits better.
        finished: your own runs, as a pair of values of u and the forward model's outputs; or the
            result of `ensemble_kalman`, whose rounds then go on.
        checkpoint: a folder that keeps the runs. The same call resumes; more `runs` extend it.
        progress: whether to show a progress bar.
    """
    check_problem(problem := as_checkpointed(problem, checkpoint))
    check_concrete(problem)
    if isinstance(runs, EnsembleRuns) or isinstance(finished, EnsembleRuns):
        problem = as_one_experiment(problem)
    problem.likelihood.check_single("emulate")
    if isinstance(runs, EnsembleRuns):
        if finished is not None:
            raise ValueError("runs must be a number if finished is given, got an ensemble")
        finished, runs = runs, min(runs.runs, MOST_RUNS)
    of_ensemble, size = isinstance(finished, EnsembleRuns), problem.prior.dimension
    if isinstance(finished, EnsembleRuns):
        finished = jax.tree.map(lambda x: x[-MOST_RUNS:], (finished.inputs, finished.outputs))
    budget, key = as_count(runs, "runs", minimum=2), as_key(key)
    if target is None:
        target = "potential" if problem.forward is None else "forward"
    plain = type(problem.likelihood) is DataLikelihood
    check_choice(target, "target", ["forward", "potential"] if plain else ["potential"])
    check_choice(design, "design", ["sequential", "sobol", "grid"])
    check_choice(kernel, "kernel", ["auto", *SMOOTHNESS])
    reduces = target == "forward" and (of_ensemble or size >= _MANY_UNKNOWNS)
    in_rounds = reduces and design == "sequential" and refusal(problem) is None
    most = MOST_UNKNOWNS if in_rounds and budget >= usual_members(size) else _MOST_LENGTHS
    if budget > MOST_RUNS or size > most:
        raise ValueError(
            f"an emulator takes at most {MOST_RUNS} runs and {_MOST_LENGTHS} unknowns, or "
            f"{MOST_UNKNOWNS} with three runs for each in Kalman rounds; got {budget} and {size}"
        )
    if problem.forward is not None and not plain:
        raise ValueError("emulate needs the exact problem, got a sketch or another approximation")
    if plain and getattr(problem.likelihood.observations, "is_complex", False):  # type: ignore
        raise ValueError(
            "an emulator needs real outputs, got complex ones; return the real and imaginary parts "
            "as separate outputs"
        )
    names = ["matern52", "squared-exponential"] if kernel == "auto" else [kernel]

    def fit(made: Runs, reduced: bool = False) -> Fit:
        smoothnesses = [SMOOTHNESS[name] for name in names]
        return fitted(problem, made, target == "potential", smoothnesses, reduced)

    start = Runs.none(problem) if finished is None else Runs.given(problem, finished)
    if len(start) > budget:
        raise ValueError(f"runs must count the {len(start)} finished ones, got {budget}")
    seed, fitting = key_words(key), {"target": target, "kernel": kernel}
    choices: dict[str, Mapping[str, object]] = {
        "sequential": fitting,
        "grid": {"runs": budget},
        "sobol": {},
    }
    settings = {"design": design, "finished": digest(start.outputs), **choices[design]}
    name = "runs", *seed, digest(start.inputs), of_ensemble, *settings.values()
    # It holds the longest design that a call with these settings has made so far.
    longest = remembered(problem, name, lambda: [start])
    plan = planner(problem, design, budget, len(start), seed, fit)
    if in_rounds:
        plan = EnsembleDesign(problem, usual_members(size), seed, 0 if of_ensemble else len(start))
    own = settings | {"finished points": start.inputs}
    with (
        opened_runs(checkpoint, "emulator", key, problem, own) as kept,
        progress_bar(budget, "runs", progress) as bar,
    ):
        made = extended(problem, plan, start, budget, kept, bar, longest)
    law, used, _ = fit(made, reduces and is_reducible(made))
    return Emulator(problem, law, made, used, provenance(key))
