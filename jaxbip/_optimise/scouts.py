"""Prior draws, screened for starts."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from .._batch.workers import meanwhile
from .._core.inputs import host_generator
from .._forward.rows import RowModel, on_rows
from .._model.forward import AdaptiveModel, OutOfSteps
from .._model.prior import Prior
from .._model.problem import InverseProblem
from .._model.reduced import RowWeights
from .descent import FEW_UNKNOWNS, Landscape
from .iteration import Descent

_ROUGH_TOLERANCE = 1e-6  # enough for a solver until a mode is near
_MANY_DATA = 500_000
_PILOT_ROWS, _FEWEST_ROWS_FOR_PILOT = 2**13, 2**16


_to_white = jax.jit(Prior.to_white)


def search_effort(problem: InverseProblem) -> tuple[int, int]:
    """How many prior draws to screen, and from how many to descend."""
    if problem.prior.dimension > FEW_UNKNOWNS or problem.is_external:
        return 64, 4
    expensive = problem.likelihood.size > _MANY_DATA and _pilot_weights(problem) is None
    return (128, 8) if expensive else (1024, 32)


def prior_scale(prior: Prior, draws: Any, xp: Any = np) -> Any:
    """The spread of each white coordinate, from its quartiles unless it is known to be one."""
    quartiles = xp.quantile(draws, xp.array([0.25, 0.75]), axis=0)
    scale = (quartiles[1] - quartiles[0]) / 1.35
    return xp.where((scale > 0) & ~prior.white_mask, scale, 1)


class Scouts:
    """Prior draws and their energies, and the order in which they become starts.

    They see a `rough` problem: with a loose solver, or a sample of a large `RowModel`'s rows.
    """

    def __init__(
        self, problem: InverseProblem, key: Any, of_u: bool, starts: int, optimiser: Any = None
    ):
        self.generator = host_generator(key)
        count = max(starts, search_effort(problem)[0])
        self.points = problem.prior.white_draws(self.generator, count)
        # Twice each, since a mode that is reached only once calls for more starts.
        for i, landmark in enumerate(2 * problem.likelihood.landmarks):
            self.points[-1 - i] = _to_white(problem.prior, landmark)
        self.landscape = Landscape(
            problem, prior_scale(problem.prior, self.points), of_u, optimiser
        )
        self.pilot = _pilot(problem, self.generator)
        rough = self.pilot or problem.with_tolerance(_loosening(problem))
        self.rough = dataclasses.replace(self.landscape, problem=rough)
        with meanwhile(lambda: self.pilot and self.landscape.evaluate(self.points[:1])):
            self.energies = np.concatenate([self._screen(p) for p in np.split(self.points, [32])])
        finite = np.flatnonzero(np.isfinite(self.energies))
        if not finite.size:
            if (cause := getattr(problem.forward, "last_error", None)) is not None:
                raise RuntimeError(
                    f"the simulator failed on all {count} runs: {cause!r}"
                ) from cause
            raise RuntimeError(f"the potential is infinite at all of {count} draws from the prior")
        # The best draws alternate with arbitrary ones, which reach other basins.
        mixed = np.stack([finite[np.argsort(self.energies[finite])], finite], axis=1).ravel()
        self.order = np.array(list(dict.fromkeys(mixed)))

    def _screen(self, points: np.ndarray) -> np.ndarray:
        energies = self.rough.evaluate(points).energy
        unsolved, forward = np.isnan(energies).mean(), self.landscape.problem.forward
        # Wide priors reach absurdly stiff corners, which no budget solves.
        if isinstance(forward, AdaptiveModel):
            allowed = 0 if forward.has_small_budget else 0.1 if forward.with_more_steps() else 0.5
            if unsolved > allowed:
                raise OutOfSteps(f"at {unsolved:.0%} of the draws from the prior")
        return energies

    @property
    def failures(self) -> int:
        return int(np.sum(~np.isfinite(self.energies)))

    def descend(self, first: int, last: int, max_steps: int) -> Descent:
        """Where the given starts lead, lowest energy first."""
        found = _sorted(self.rough.descend(self.points[self.order[first:last]], max_steps))
        return found if self.pilot is None else _sorted(self._finish(found, max_steps))

    def _finish(self, rough: Descent, max_steps: int) -> Descent:
        """Continue on all rows, once from each end that the sample of rows cannot rule out."""
        margin = self.landscape.problem.likelihood.size / 4
        plausible = rough.energy <= rough.energy[0] + max(margin, abs(rough.energy[0]) / 4)
        leader = leaders(rough.point, self.landscape.scale)[plausible]
        distinct, position = np.unique(leader, return_inverse=True)
        ends = self.landscape.descend(rough.point[distinct], max_steps)
        return Descent(
            *(np.concatenate([new[position], old[~plausible]]) for new, old in zip(ends, rough))
        )


def leaders(points: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """For each point, the index of the first one that it practically equals."""
    return np.array([np.argmax(np.all(np.abs(points - p) <= 1e-4 * scale, axis=1)) for p in points])


def _sorted(found: Descent) -> Descent:
    order = np.argsort(found.energy)
    return Descent(*(part[order] for part in found))


def _loosening(problem: InverseProblem) -> float:
    forward = problem.forward
    return max(1, _ROUGH_TOLERANCE / forward.tolerance) if isinstance(forward, AdaptiveModel) else 1


def _pilot_weights(problem: InverseProblem) -> RowWeights | None:
    forward = problem.forward
    large = isinstance(forward, RowModel) and forward.rows >= _FEWEST_ROWS_FOR_PILOT
    return RowWeights.of(problem.likelihood, problem.prior.template) if large else None


def _pilot(problem: InverseProblem, generator: np.random.Generator) -> InverseProblem | None:
    if (weights := _pilot_weights(problem)) is None:
        return None
    exact: Any = problem.likelihood
    forward = problem.forward
    rows = np.flatnonzero(np.asarray(exact.observations.observed).reshape(forward.rows, -1).any(1))
    if len(rows) < _FEWEST_ROWS_FOR_PILOT:
        return None
    # One row from each of equal stretches, so that ordered data are covered evenly.
    places = (np.arange(_PILOT_ROWS) + generator.random(_PILOT_ROWS)) * len(rows) / _PILOT_ROWS
    gain = math.sqrt(len(rows) / _PILOT_ROWS)
    return problem.with_likelihood(on_rows(exact, weights, rows[places.astype(int)], gain))
