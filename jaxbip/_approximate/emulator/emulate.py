"""Run a simulator where a design says, and fit an emulator."""

import contextlib
from collections.abc import Generator, Mapping

import numpy as np
from numpy.typing import ArrayLike
from tqdm import tqdm

from ..._core.inputs import KeyLike, PyTree, as_count, as_key, check_choice, key_words
from ..._core.module import remembered
from ..._modes.search import check_concrete
from ..._priors.format_1 import as_checkpointed
from ..._problem.identity import digest, run_identity
from ..._problem.likelihood import DataLikelihood
from ..._problem.problem import InverseProblem, check_problem
from ..._runtime.checkpoint import Checkpoint, opened
from ..._runtime.files import PathLike, provenance
from ..._runtime.progress import progress_bar
from .design import Plan, planner
from .emulator import Emulator
from .fit import Fit, fitted
from .process import SMOOTHNESS
from .runs import Runs

_MOST_RUNS = 4096  # each step of a fit costs their cube
_MOST_UNKNOWNS = 64  # each has a length scale to fit, and so few runs could not cover more


def emulate(
    problem: InverseProblem,
    runs: int,
    *,
    key: KeyLike = 0,
    target: str | None = None,
    design: str = "sequential",
    kernel: str = "auto",
    finished: tuple[PyTree, ArrayLike] | None = None,
    checkpoint: PathLike | None = None,
    progress: bool | None = None,
) -> Emulator:
    """Replace the model by a Gaussian process over white coordinates, fitted to a few runs.

    With the same problem and arguments, a larger budget continues from the runs of a smaller one.

    Args:
        problem: an `InverseProblem` with the exact model.
        runs: the budget, which counts failed and `finished` runs.
        target: "forward", the default where there is a forward model, or "potential".
        design: "sequential" starts from a few Sobol points, then adds batches where they teach
            most about the posterior. "sobol" and "grid" fill the prior.
        kernel: "matern32", "matern52" or "squared-exponential". "auto" takes whichever of the last
            two has the higher marginal likelihood.
        finished: your own runs, as a pair of values of u and the forward model's outputs.
        checkpoint: a folder that keeps the runs. The same call resumes; more `runs` extend it.
        progress: whether to show a progress bar.
    """
    check_problem(problem := as_checkpointed(problem, checkpoint))
    check_concrete(problem)
    problem.likelihood.check_single("emulate")
    budget, key = as_count(runs, "runs", minimum=2), as_key(key)
    if target is None:
        target = "potential" if problem.forward is None else "forward"
    plain = type(problem.likelihood) is DataLikelihood
    check_choice(target, "target", ["forward", "potential"] if plain else ["potential"])
    check_choice(design, "design", ["sequential", "sobol", "grid"])
    check_choice(kernel, "kernel", ["auto", *SMOOTHNESS])
    if budget > _MOST_RUNS or problem.prior.dimension > _MOST_UNKNOWNS:
        raise ValueError(
            f"an emulator takes at most {_MOST_RUNS} runs and {_MOST_UNKNOWNS} unknowns, got "
            f"{budget} and {problem.prior.dimension}"
        )
    if problem.forward is not None and not plain:
        raise ValueError("emulate needs the exact problem, got a sketch or another approximation")
    if plain and getattr(problem.likelihood.observations, "is_complex", False):  # type: ignore
        raise ValueError(
            "an emulator needs real outputs, got complex ones; return the real and imaginary parts "
            "as separate outputs"
        )
    names = ["matern52", "squared-exponential"] if kernel == "auto" else [kernel]

    def fit(made: Runs) -> Fit:
        return fitted(problem, made, target == "potential", [SMOOTHNESS[name] for name in names])

    nothing = Runs(np.zeros((0, problem.prior.dimension)), np.zeros((0, 0)))
    start = nothing if finished is None else Runs.given(problem, finished)
    if len(start) > budget:
        raise ValueError(f"runs must count the {len(start)} finished ones, got {budget}")
    seed, fitting = key_words(key), {"target": target, "kernel": kernel}
    choices: dict[str, Mapping[str, object]] = {
        "sequential": fitting,
        "grid": {"runs": budget},
        "sobol": {},
    }
    settings = {"design": design, "finished": digest(start.outputs), **choices[design]}
    name = "runs", *seed, digest(start.inputs), *settings.values()
    # It holds the longest design that a call with these settings has made so far.
    longest = remembered(problem, name, lambda: [start])
    plan = planner(problem, design, budget, len(start), seed, fit)

    def identity() -> dict[str, object]:
        own = settings | {"finished points": start.inputs}
        parts = run_identity("emulator", key, problem, **own)
        return parts | {
            "simulator": parts["simulator"]._replace(repeated=not problem.traits.expensive)
        }

    with opened(checkpoint, identity) as kept, progress_bar(budget, "runs", progress) as bar:
        _check_stored(problem, kept, nothing)
        made = _extended(longest, problem, plan, start, budget, kept, bar)
    law, used, _ = fit(made)
    return Emulator(problem, law, made, used, provenance(key))


def _check_stored(problem: InverseProblem, kept: Checkpoint, nothing: Runs) -> None:
    """Repeat a simulator's first and last stored runs, or all those of an unproven program."""
    if kept.is_proven and not problem.traits.expensive:
        return
    stored = sum((Runs(**record) for record in kept.stored("runs")), nothing)
    if not len(stored := stored[~stored.failed]):
        return
    if problem.traits.expensive or kept.is_opaque:
        stored = stored[np.unique([0, len(stored) - 1])]
    own = sum(Runs.as_they_finish(problem, stored.inputs, recall=False), nothing)
    part = "simulator" if problem.traits.expensive else "model or noise"
    kept.require_outputs(part, stored.outputs, own.outputs)


def _extended(
    longest: list[Runs],
    problem: InverseProblem,
    plan: Plan,
    made: Runs,
    budget: int,
    kept: Checkpoint,
    bar: tqdm,
) -> Runs:
    """Spend the budget on runs from the checkpoint, then earlier calls, then the model."""
    total = budget - len(made)

    def further_runs() -> Generator[Runs, None, None]:
        if len(longest[0]) > len(made):
            yield longest[0][len(made) : budget]
        while len(inputs := plan(made)[: budget - len(made)]):
            yield from Runs.as_they_finish(problem, inputs)

    def step(done: int, _: None) -> tuple[int, dict[str, np.ndarray], None]:
        runs = next(fresh, made[:0])  # a grid may leave part of the budget unused
        return len(runs) or total - done, vars(runs), None

    with contextlib.closing(further_runs()) as fresh:
        for record in kept.resumed("runs", total, step, overshoot=True):
            made += Runs(**record)
            longest[0] = max(longest[0], made, key=len)
            bar.update(len(made) - bar.n)
    return made[:budget]
