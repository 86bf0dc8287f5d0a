"""The cheapest solver of a population that is accurate at given points."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from .._core.module import replaced
from .._modes.grids import energy_error
from .._problem.forward import FrozenGrid, OutOfSteps
from .._sample.checks import POTENTIAL_ERROR
from .grid import Lattice, grid_of
from .joint import Joint, abstract, on_rows, population_at
from .linearise import subject_misfits

_GRID_POINTS = 16  # a grid is chosen for a multiple of this many, so that few programs compile
_TOLERANCES = 10.0 ** -np.arange(2, 9, 0.5)  # of a grid's steps; each adds a quarter to them
_LOOSE_TOLERANCES = 1e-6, 1e-8  # of the adaptive solver, where there is no grid
_SHORT_STEPS = 8191  # over the span, in the reference for a field that may hide a pulse
_ROUGH_ERROR = 1e-3, 0.1  # relative and absolute, in an energy; it serves a search
_ROUGH_SPLITS = 3  # of a search's steps, so that rates can grow before the grid turns unstable
_FALSE_WALL = 0.1  # an error in a subject's misfit that could keep chains out of a tail
_PLAUSIBLE = 20.0  # above a subject's typical misfit, a point carries no mass

Choice = FrozenGrid | float  # a grid, or the adaptive solver's relative tolerance


class Solvers:
    """Puts a joint density on each solver. It keeps the budget of steps that has proved enough."""

    def __init__(self, joint: Joint, near: np.ndarray):
        self.joint, self.population = joint, population_at(joint.problem, near).impatient()
        u = abstract(joint.problem).prior.template
        self.has_grids = self.population.suits_grids(u)
        self.is_forced = self.population.may_hide_pulse(u)

    def on(self, choice: Choice, splits: int = 1) -> Joint:
        """Return the density on this solver, which is never tighter than the user's own."""
        if isinstance(choice, FrozenGrid):
            return replaced(self.joint, solver=Lattice.of(self.population, choice, splits))
        factor = max(1, choice / self.population.tolerance)
        return replaced(self.joint, solver=self.population.with_tolerance(factor).integrator)

    def strengthen(self) -> bool:
        """Give the adaptive solver more steps and its stiff fallback, if it lacks them."""
        stronger = self.population.with_more_steps()
        self.population = stronger or self.population
        return stronger is not None

    def solved(self, points: np.ndarray, tolerance: float = 0.0) -> tuple[Joint, np.ndarray]:
        """Return the density on an adaptive solver that reaches the points, and their energies."""
        while np.isnan(energies := self.on(tolerance).energies(points)).any():
            if not self.strengthen():
                raise OutOfSteps("for a subject, near the posterior")
        return self.on(tolerance), energies

    def rough(self, points: np.ndarray) -> Joint:
        """Return the density on a solver that is good enough to descend from these points."""
        exact = self.solved(points, _LOOSE_TOLERANCES[0])[1]
        points, exact = points[np.isfinite(exact)], exact[np.isfinite(exact)]
        for grid in self._grids(points):
            joint = self.on(grid, _ROUGH_SPLITS)
            if np.allclose(joint.energies(points), exact, *_ROUGH_ERROR):
                return joint
        return self.on(_LOOSE_TOLERANCES[1])

    def cheapest(self, typical: np.ndarray, edges: np.ndarray, grids: bool) -> Choice:
        """Return the first solver that passes the `test` on these points."""
        test, reference = self.test(typical, edges), self.solved(edges)
        usable = np.vstack([edges[np.isfinite(reference[1])], typical])
        count = _GRID_POINTS * (1 + len(edges) // _GRID_POINTS)
        for choice in itertools.chain(
            self._grids(usable[:count]) if grids else (), _LOOSE_TOLERANCES, [0.0]
        ):
            if test(self.on(choice)):
                return choice
        raise RuntimeError(
            "the adaptive ODE solution differs from that with short steps: it steps over something "
            "short, such as a narrow bump in time. Pass the times of those as breaks=..."
        )

    def test(
        self, typical: np.ndarray, edges: np.ndarray, slack: float = 1.0
    ) -> Callable[[Joint], bool]:
        """Return a test of a solver against the user's own, with the errors allowed times `slack`.

        It must hardly change the energy at the `typical` points. A grid that is unstable in a tail
        would keep chains away from its own errors, so it must also be sound at the `edges`.
        """
        reference = self.solved(points := np.vstack([typical, edges]))[0]
        if self.is_forced:
            short = self.population.with_fewest_steps(_SHORT_STEPS)
            reference = replaced(reference, solver=short.integrator)
        energies, misfits = reference.energies(typical), subject_misfits(reference, points)
        plausible = misfits < np.median(misfits[: len(typical)], axis=0) + _PLAUSIBLE

        def passes(joint: Joint) -> bool:
            if energy_error(energies, joint.energies(typical)) > slack * POTENTIAL_ERROR:
                return False
            errors = subject_misfits(joint, points)[plausible] - misfits[plausible]
            return bool(np.all(np.abs(errors) <= slack * _FALSE_WALL))

        return passes

    def _grids(self, points: np.ndarray) -> Iterator[FrozenGrid]:
        """Ever finer grids for these white points."""
        if not self.has_grids or not len(points):
            return
        rows = np.arange(-(-len(points) // _GRID_POINTS) * _GRID_POINTS) % len(points)
        parameters = on_rows(Joint.parameters, self.joint, points[rows])
        for tolerance in _TOLERANCES:
            if (grid := grid_of(self.population, parameters, tolerance)) is None:
                return
            yield grid
