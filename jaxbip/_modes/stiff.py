"""A search whose descents run on a frozen grid if the model is stiff.

There a gradient is a hundred times cheaper than by the adaptive solver, and the energy is smooth.
The grid is chosen for draws from the prior, and checked against the solver around the modes.
"""

import dataclasses
from typing import Any

import numpy as np

from .._core.inputs import KeyLike, host_generator
from .._core.policy import MOST_UNKNOWNS_FOR_BFGS
from .._problem.forward import AdaptiveModel
from .._problem.problem import InverseProblem
from .._runtime.workers import meanwhile
from .descent import Objective
from .grids import (
    GRID_POINTS,
    accurate_grid,
    on_grid,
    on_typical_grid,
    plausible_draws,
)
from .multistart import Multistart
from .starts import compile_energy

_PRIOR_TOLERANCE = 1e-3  # of a step; the worst of the prior's draws then makes most steps shorter
_ERROR = 3e-4  # in Phi near a mode, which then moves by under a thousandth of a standard deviation
_CHECKED_MODES = 4  # the most massive ones; samplers check their own draws
_MOST_GRIDS = 3  # each adds the nodes that the modes of the last one need


def multistart(
    problem: InverseProblem, key: KeyLike, starts: int | None, **options: Any
) -> Multistart:
    """Return `Multistart(problem, key, starts, **options)`, or the same from a frozen grid."""
    forward, size = problem.forward, problem.prior.dimension
    is_stiff = isinstance(forward, AdaptiveModel) and forward.is_stiff
    uses_bfgs = size <= MOST_UNKNOWNS_FOR_BFGS and options.get("optimiser") is None
    if not (is_stiff and uses_bfgs and (typical := on_typical_grid(problem))):
        return Multistart(problem, key, starts, **options)

    generator, exact = host_generator(key), Objective(problem, np.ones(size))
    with meanwhile(compile_energy, typical):
        draws = problem.prior.white_draws(generator, GRID_POINTS)
        finite = draws[np.isfinite(exact.values(draws))]
        u = problem.prior.to_u_rows(np.resize(finite, draws.shape))
        grid = forward.grid_for(u, _PRIOR_TOLERANCE) if len(finite) else None
    for _ in range(_MOST_GRIDS):
        if grid is None or (frozen := on_grid(problem, grid)) is None:
            break
        found = Multistart(frozen, key, starts, **options)
        modes = [found.modes[i] for i in np.argsort(-found.shares)[:_CHECKED_MODES]]
        points = plausible_draws(found.objective, (modes * GRID_POINTS)[:GRID_POINTS], generator)
        errors = exact.of(frozen).evaluate(points).energy - exact.values(points)
        if np.sqrt(np.mean(errors**2)) <= _ERROR:
            found.objective = dataclasses.replace(found.objective, problem=problem, stand_in=frozen)
            return found
        finer = accurate_grid(exact, points, _ERROR / 4)  # it bounds the spread, not the offset
        grid = finer and forward.merged_grid(grid, finer)
    return Multistart(problem, key, starts, **options)
