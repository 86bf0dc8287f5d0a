"""Check an adaptive solver against fixed grids."""

import jax
import numpy as np

from .._batch.engine import map_chunks, vectorised
from .._core.inputs import epsilon
from .._model.forward import AdaptiveModel
from .._model.problem import InverseProblem, white_potential
from .descent import Landscape

_GRIDS = (8191, 12289, 19997, 32749)  # primes, so that the grids share no nodes


def check_reference(landscape: Landscape, points: np.ndarray) -> None:
    """Raise if fine grids agree with each other about Phi at `points`, but not with the solver.

    Error control sees only where it evaluates, so it can stride over a short pulse.
    """
    problem = landscape.problem
    if not isinstance(problem.forward, AdaptiveModel):
        return
    density = Landscape(problem, landscape.scale)
    adaptive = density.evaluate(points).energy
    tighter = density.with_tolerance(0.01).evaluate(points).energy
    usable = np.isfinite(adaptive) & np.isfinite(tighter)
    if not usable.any():
        return
    points, adaptive, tighter = points[usable], adaptive[usable], tighter[usable]
    allowed = 0.01 + 3 * np.abs(adaptive - tighter) + max(1e-4, 1e3 * epsilon()) * np.abs(adaptive)
    gaps = []
    for steps in _GRIDS:
        gridded = problem.with_forward(problem.forward.on_grid(steps))
        gaps.append(map_chunks(vectorised(_energy), gridded, points, 4) - adaptive)
        if np.all(np.abs(gaps[-1]) <= allowed):
            return
    if not np.isfinite(gaps).all():  # too stiff for the grids to judge
        return
    if np.any(np.abs(gaps).min(axis=0) > allowed + 3 * np.ptp(gaps, axis=0)):
        raise RuntimeError(
            f"the adaptive ODE solution gives a potential {np.abs(gaps[-1]).max():.3g} away from "
            "that of fine fixed grids: it steps over something short, such as a dose. Pass the "
            "times at which the vector field switches as breaks=..."
        )


def _energy(problem: InverseProblem, w: jax.Array) -> jax.Array:
    return white_potential(problem, w) - problem.prior.white_log_density(w)
