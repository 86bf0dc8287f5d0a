"""Spend a budget of runs as a plan says, and keep them in a checkpoint."""

import contextlib
from collections.abc import Callable, Generator

import jax
import numpy as np
from tqdm import tqdm

from ..._problem.identity import run_identity
from ..._problem.problem import InverseProblem
from ..._runtime.checkpoint import Checkpoint, opened
from ..._runtime.files import PathLike
from .runs import Runs

Plan = Callable[[Runs], np.ndarray]  # from the runs so far to the next inputs


@contextlib.contextmanager
def opened_runs(
    folder: PathLike | None,
    kind: str,
    key: jax.Array,
    problem: InverseProblem,
    settings: dict[str, object],
) -> Generator[Checkpoint, None, None]:
    """Hold the checkpoint of a call that stores runs, once those are seen to be the problem's."""

    def identity() -> dict[str, object]:
        parts = run_identity(kind, key, problem, **settings)
        return parts | {
            "simulator": parts["simulator"]._replace(repeated=not problem.traits.expensive)
        }

    with opened(folder, identity) as kept:
        _check_stored(problem, kept)
        yield kept


def _check_stored(problem: InverseProblem, kept: Checkpoint) -> None:
    """Repeat a simulator's first and last stored runs, or all those of an unproven program."""
    if kept.is_proven and not problem.traits.expensive:
        return
    nothing = Runs.none(problem)
    stored = sum((Runs(**record) for record in kept.stored("runs")), nothing)
    if not len(stored := stored[~stored.failed]):
        return
    if problem.traits.expensive or kept.is_opaque:
        stored = stored[np.unique([0, len(stored) - 1])]
    own = sum(Runs.as_they_finish(problem, stored.inputs, recall=False), nothing)
    part = "simulator" if problem.traits.expensive else "model or noise"
    kept.require_outputs(part, stored.outputs, own.outputs)


def extended(
    problem: InverseProblem,
    plan: Plan,
    made: Runs,
    budget: int,
    kept: Checkpoint,
    bar: tqdm,
    longest: list[Runs] | None = None,
    name: str = "runs",
) -> Runs:
    """Spend the budget on runs from the checkpoint, then earlier calls, then the model.

    `longest` holds the runs of the longest earlier call, and is kept up to date. The checkpoint
    keeps the runs under `name`.
    """
    total, longest = budget - len(made), longest or [made]

    def further_runs() -> Generator[Runs, None, None]:
        if len(longest[0]) > len(made):
            yield longest[0][len(made) : budget]
        while len(inputs := plan(made)[: budget - len(made)]):
            yield from Runs.as_they_finish(problem, inputs)

    def step(done: int, _: None) -> tuple[int, dict[str, np.ndarray], None]:
        runs = next(fresh, made[:0])  # a plan may leave part of the budget unused
        return len(runs) or total - done, vars(runs), None

    with contextlib.closing(further_runs()) as fresh:
        for record in kept.resumed(name, total, step, overshoot=True):
            made += Runs(**record)
            longest[0] = max(longest[0], made, key=len)
            bar.update(len(made) - bar.n)
    return made[:budget]
