"""The cheapest solver that leaves a sampler's potential exact, to a stated tolerance.

A grid that is frozen over the posterior's bulk comes first, and then the adaptive solver at ever
tighter tolerances. Each is tried on probes before the run, and checked on the run's own draws.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast

import numpy as np

from .._core.module import remembered
from .._modes.descent import Objective
from .._modes.grids import GRID_POINTS, accurate_grid, energy_error, on_grid, on_typical_grid
from .._modes.search import ModeSearch
from .._problem.forward import AdaptiveModel, FrozenGrid
from .._problem.problem import InverseProblem
from .._runtime.checkpoint import Checkpoint
from .checks import POTENTIAL_ERROR
from .driver import Chains
from .starts import starts_near_modes

Result = TypeVar("Result")

_LOOSE_TOLERANCES = 10.0 ** -np.arange(5, 10)  # tried in turn; a looser one is quicker
_LEAST_LOOSENING = 2  # a smaller factor would save hardly any steps
_SLACK_ON_DRAWS = 3  # times the allowed error, so that noise in its estimate repeats no run
_MOST_GRIDS = 3  # each is chosen with the worst points of the run before
_CHECKED_POINTS = 86  # of each kind; an exact solve costs as much as a hundred on the grid
_FALSE_WALL = 0.1  # an error in the energy that makes a rejection the grid's doing
_PLAUSIBLE = 5.0  # above the highest energy of the draws, a rejected point carries no mass


class Evidence(NamedTuple):
    """White points from a run: some of its draws, and some at which its proposals failed."""

    draws: np.ndarray
    rejected: np.ndarray


class Solver(NamedTuple):
    """A problem with a cheaper solver, and the name under which a checkpoint keeps its chains."""

    problem: InverseProblem
    label: str


def attempt_label(*problems: InverseProblem) -> str:
    """The name under which a checkpoint keeps an attempt apart from those with other solvers."""
    solvers = [p.forward for p in problems if isinstance(p.forward, AdaptiveModel)]
    return "chains" + "".join(f"-{each.tolerance:.0e}-{each.budget}" for each in solvers)


def with_cheapest_solver(
    run: Callable[[Solver], tuple[Result, Evidence] | None],
    found: ModeSearch,
    problem: InverseProblem,
    probes: np.ndarray,
    checkpoint: Checkpoint,
    tries_grids: bool,
) -> Result:
    """Return the result of the first `run` whose solver proves accurate where it went.

    `probes` are white points from the Laplace approximation. A checkpoint goes on with the solver
    that it began with, whatever the probes say now. On a grid, `run` may decline with None.
    """
    objective = found.objective.of(problem)
    loosened = {factor: problem.with_tolerance(factor) for factor in _loosenings(problem)}
    begun = [
        factor for factor, each in loosened.items() if Chains.began(checkpoint, attempt_label(each))
    ]
    if tries_grids and on_typical_grid(problem) and (not begun or checkpoint.holds("grid-1")):
        choose: Callable[[], FrozenGrid | None] = functools.partial(posterior_grid, found, problem)
        for number in range(1, 1 + _MOST_GRIDS):
            grid = checkpoint.remembered(f"grid-{number}", choose)
            if grid is None or (frozen := on_grid(problem, grid)) is None:
                break
            if (ran := run(Solver(frozen, f"grid-{number}-{attempt_label(problem)}"))) is None:
                break
            result, evidence = ran
            if (worst := _worst_points(objective, frozen, evidence)) is None:
                return result
            choose = functools.partial(accurate_grid, objective, worst, POTENTIAL_ERROR)
    for factor, loose in loosened.items():
        if factor > max(begun, default=np.inf):
            continue
        if factor not in begun and _loosening_error(objective, factor, probes) > POTENTIAL_ERROR:
            continue
        result, evidence = cast(tuple[Result, Evidence], run(Solver(loose, attempt_label(loose))))
        if _loosening_error(objective, factor, evidence.draws) <= _SLACK_ON_DRAWS * POTENTIAL_ERROR:
            break
    return result


def _loosenings(problem: InverseProblem) -> list[float]:
    """The factors by which a solver's tolerance might be multiplied, from the largest to one."""
    if not isinstance(problem.forward, AdaptiveModel):
        return [1.0]
    factors = _LOOSE_TOLERANCES / problem.forward.tolerance
    return [*factors[factors > _LEAST_LOOSENING].tolist(), 1.0]


def _loosening_error(objective: Objective, factor: float, points: np.ndarray) -> float:
    if factor == 1:
        return 0.0
    loose = objective.with_tolerance(factor)
    return energy_error(objective.exact_energies(points), loose.exact_energies(points))


def posterior_grid(found: ModeSearch, problem: InverseProblem) -> FrozenGrid | None:
    """A grid for Laplace draws at the modes. All keys share it, since each run checks it anew."""

    def choose() -> FrozenGrid | None:
        generator, objective = np.random.default_rng(0), found.objective.of(problem)
        points = starts_near_modes(found, objective, GRID_POINTS, generator, jumps=False)[1]
        return accurate_grid(objective, points, POTENTIAL_ERROR)

    return remembered(problem, "posterior grid", choose)


def _worst_points(
    objective: Objective, frozen: InverseProblem, evidence: Evidence
) -> np.ndarray | None:
    """Points for a better grid, or None if this one was good enough.

    A grid that is unstable in a part of the posterior keeps the chains out of it, so its error
    never shows on their draws. It shows where their proposals failed.
    """
    evidence = Evidence(*(x[:: -(-len(x) // _CHECKED_POINTS) or 1] for x in evidence))
    points, draws = np.vstack(evidence), len(evidence.draws)
    exact, own = objective.exact_energies(points), objective.of(frozen).values(points)
    with np.errstate(invalid="ignore"):
        errors = np.nan_to_num(np.abs(own - exact - np.median((own - exact)[:draws])), nan=np.inf)
    errors[~(exact < own[:draws].max() + _PLAUSIBLE)] = 0
    accurate = energy_error(exact[:draws], own[:draws]) <= _SLACK_ON_DRAWS * POTENTIAL_ERROR
    if accurate and np.all(errors[draws:] < _FALSE_WALL):
        return None
    half = GRID_POINTS // 2
    return np.vstack([points[np.argsort(-errors)[:half]], evidence.draws[-half:]])
