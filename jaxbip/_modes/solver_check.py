"""A check of an adaptive solver against itself with short steps.

Error control sees only the times at which it evaluates, so it can step over a short pulse.
"""

import jax
import numpy as np

from .._core.inputs import epsilon
from .._problem.forward import AdaptiveModel
from .._problem.problem import InverseProblem
from .descent import Objective

_STEPS = 8191, 10007, 12289  # primes, so that they share no nodes; within the default budget
_TIGHTER = 0.01  # a solve at this share of the tolerance shows the solver's ordinary error
_HARMLESS_GAP = 0.01  # in the energy; it changes a density by 1%
_RELATIVE_GAP = 1e-4  # of the energy, which far from the data magnifies every error
_ROUNDING_STEPS = 1e3  # the same in units of rounding, which is the larger in single precision
_MARGIN = 3  # a gap counts if it is this many times an error that could explain it


def check_reference(objective: Objective, points: np.ndarray) -> None:
    """Raise if solutions with short steps agree about Phi at `points`, but not with the solver."""
    problem = objective.problem
    if not any(map(_is_solver, jax.tree.leaves(problem.likelihood, _is_solver))):
        return
    density = Objective(problem, objective.scale)
    adaptive = density.exact_energies(points)
    tighter = density.of(_changed(problem, "with_tolerance", _TIGHTER)).exact_energies(points)
    usable = np.isfinite(adaptive) & np.isfinite(tighter)
    if not usable.any():
        return
    points, adaptive, tighter = points[usable], adaptive[usable], tighter[usable]
    relative = max(_RELATIVE_GAP, _ROUNDING_STEPS * epsilon())
    allowed = _HARMLESS_GAP + _MARGIN * np.abs(adaptive - tighter) + relative * np.abs(adaptive)
    gaps = []
    for steps in _STEPS:
        finer = _changed(problem, "with_fewest_steps", steps)
        gaps.append(density.of(finer).exact_energies(points) - adaptive)
        if np.all(np.abs(gaps[-1]) <= allowed):
            return
    if np.any(np.abs(gaps).min(axis=0) > allowed + _MARGIN * np.ptp(gaps, axis=0)):
        raise RuntimeError(
            f"the adaptive ODE solution gives a potential {np.abs(gaps[-1]).max():.3g} away from "
            "that with short steps: it steps over something short, such as a narrow bump in "
            "time. Pass the times of those as breaks=..."
        )


def _changed(problem: InverseProblem, method: str, setting: float) -> InverseProblem:
    """Call a method of every adaptive solver, also of one within a mean over realisations."""

    def change(node: object) -> object:
        return getattr(node, method)(setting) if _is_solver(node) else node

    return problem.with_likelihood(jax.tree.map(change, problem.likelihood, is_leaf=_is_solver))


def _is_solver(node: object) -> bool:
    return isinstance(node, AdaptiveModel)
