"""The maximum a posteriori estimate."""

from typing import Any

import numpy as np

from .._core.inputs import PyTree, as_count
from .._core.module import Module
from .._model.effort import with_enough_steps
from .._model.forward import OutOfSteps
from .._model.problem import InverseProblem, check_problem
from .curvature import examine
from .reference import check_reference
from .search import MAX_STEPS, STARTS, Scouts, check_searchable

_MOST_NEWTON_UNKNOWNS = 256


class MapEstimate(Module):
    """The mode `u`, the `log_density` there, and how many screened prior draws failed."""

    u: PyTree
    log_density: float
    converged: bool
    failures: int


def map_estimate(
    problem: InverseProblem,
    *,
    key: Any = 0,
    starts: int = STARTS,
    optimiser: Any = None,
    max_steps: int = MAX_STEPS,
) -> MapEstimate:
    """The maximiser of prior(u) exp(-Phi(u)), a density of u itself.

    About a thousand prior draws are screened, and `starts` of them are optimised in one batch,
    for up to `max_steps` steps of `optimiser`: any optax optimiser, by default L-BFGS. With up
    to 256 unknowns, `converged` means that a Newton step would move u by less than a thousandth
    of a posterior standard deviation; with more, that the density stopped changing.
    """
    check_problem(problem)
    check_searchable(problem, dense=False)
    starts, max_steps = as_count(starts, "starts"), as_count(max_steps, "max_steps")
    if optimiser is not None and not hasattr(optimiser, "update"):
        raise ValueError(f"optimiser must be an optax optimiser, got {optimiser!r}")

    def estimate(problem: InverseProblem) -> MapEstimate:
        scouts = Scouts(problem, key, of_u=True, starts=starts)
        rough = scouts.descend(0, starts, max_steps, optimiser)
        best = scouts.landscape.descend(rough.point[:1], max_steps, optimiser)
        point, energy, converged = best.point[0], best.energy[0], best.stopped[0]
        if np.isnan(energy):
            raise OutOfSteps("at the best point found")
        if np.isinf(energy):
            raise RuntimeError(
                "the optimiser ended where the potential is infinite; shorten its steps"
            )
        if len(point) <= _MOST_NEWTON_UNKNOWNS:
            mode = examine(scouts.landscape, point, polish=bool(converged))
            point, energy, converged = mode.point, mode.energy, mode.converged
        # A missed input can vanish at the mode that it caused, so other points are checked too.
        check_reference(scouts.landscape, np.vstack([point, scouts.points[scouts.order[:3]]]))
        u = problem.prior.to_u_compiled(point)
        return MapEstimate(u, -float(energy), bool(converged), scouts.failures)

    return with_enough_steps(estimate, problem)
