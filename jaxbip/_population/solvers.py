"""The cheapest solver of a population that is accurate at given points."""

import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from .._core.module import replaced
from .._modes.grids import energy_error
from .._problem.forward import FrozenGrid, OutOfSteps
from .._sample.checks import POTENTIAL_ERROR
from .grid import Lattice, grid_of
from .joint import Joint, abstract, on_rows, population_at
from .linearise import energies_and_misfits

_GRID_POINTS = 16  # a grid is chosen for a multiple of this many, so that few programs compile
_TOLERANCES = 10.0 ** -np.arange(2, 9, 0.5)  # of a grid's steps; each adds a quarter to them
_LOOSE_TOLERANCES = 1e-6, 1e-8  # of the adaptive solver, where there is no grid
_SHORT_STEPS = 8191  # over the span, in the reference for a field that may hide a pulse
_ROUGH_ERROR = 1e-3, 0.1  # relative and absolute, in an energy; it serves a search
_ROUGH_SPLITS = 3  # of a search's steps, so that rates can grow before the grid turns unstable
_FALSE_WALL = 0.1  # an error in a subject's misfit that could keep chains out of a tail
_DIVERGENT_ERROR = 1.0  # a smaller error in the energy cannot be why a trajectory diverged
_PLAUSIBLE = 20.0  # this far above a typical energy or misfit, a point carries no mass
_MOST_GRIDS = 4  # each is chosen with the edges of the runs before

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

    def _exact(
        self, points: np.ndarray, tolerance: float = 0.0, short_steps: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """`energies_and_misfits` by the adaptive solver, which is strengthened as they need."""
        while True:
            joint = self.on(tolerance)
            if short_steps:
                short = self.population.with_fewest_steps(_SHORT_STEPS)
                joint = replaced(joint, solver=short.integrator)
            if not np.isnan((found := energies_and_misfits(joint, points))[0]).any():
                return found
            if not self.strengthen():
                raise OutOfSteps("for a subject, near the posterior")

    def rough(self, points: np.ndarray) -> Joint:
        """Return the density on a solver that is good enough to descend from these points."""
        exact = self._exact(points, _LOOSE_TOLERANCES[0])[0]
        points, exact = points[np.isfinite(exact)], exact[np.isfinite(exact)]
        for grid in self._grids(points, stiff=False):
            joint = self.on(grid, _ROUGH_SPLITS)
            if np.allclose(joint.energies(points), exact, *_ROUGH_ERROR):
                return joint
        return self.on(_LOOSE_TOLERANCES[1])

    def cheapest(self, typical: np.ndarray, edges: np.ndarray, failed: int) -> Choice:
        """Return the first solver that passes the `test` on these points, after some have `failed`.

        The usual failure is that of an explicit grid in a long tail of some rate. Rosenbrock's
        method is stable however far that reaches, so it takes over.
        """
        test, exact = self.test(typical, edges), self._exact(edges, _LOOSE_TOLERANCES[0])[0]
        usable = np.vstack([edges[np.isfinite(exact)], typical])
        points = usable[: _GRID_POINTS * (1 + len(edges) // _GRID_POINTS)]
        grids = self._grids(points, stiff=failed > 0) if failed < _MOST_GRIDS else ()
        choices: Iterable[Choice] = itertools.chain(grids, _LOOSE_TOLERANCES, [0.0])
        for choice in choices:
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
        points, count = np.vstack([typical, edges]), len(typical)
        energies, misfits = self._exact(points, short_steps=self.is_forced)
        plausible = misfits < np.median(misfits[:count], axis=0) + _PLAUSIBLE

        def passes(joint: Joint) -> bool:
            own = energies_and_misfits(joint, points)
            error = energy_error(energies[:count], own[0][:count])
            errors = np.abs(own[1][plausible] - misfits[plausible])
            return error <= slack * POTENTIAL_ERROR and bool(np.all(errors <= slack * _FALSE_WALL))

        return passes

    def faults(self, joint: Joint, points: np.ndarray, typical: np.ndarray) -> np.ndarray:
        """Say which of these points of divergence have mass, and were the solver's doing."""
        own, highest = joint.energies(points), joint.energies(typical).max()
        exact = self.on(_LOOSE_TOLERANCES[1]).energies(points)
        # Where the adaptive solver gives up, only the prior can show that a point is absurd.
        priors = [on_rows(Joint.log_prior, self.joint, x) for x in (points, typical)]
        if (unknown := np.isnan(exact) & (priors[0] > priors[1].min() - _PLAUSIBLE)).any():
            exact[unknown] = self._exact(points[unknown], _LOOSE_TOLERANCES[1])[0]
        with np.errstate(invalid="ignore"):
            return (exact < highest + _PLAUSIBLE) & ~(np.abs(own - exact) < _DIVERGENT_ERROR)

    def _grids(self, points: np.ndarray, stiff: bool) -> Iterator[FrozenGrid]:
        """Ever finer grids for these white points."""
        if not self.has_grids or not len(points):
            return
        rows = np.arange(-(-len(points) // _GRID_POINTS) * _GRID_POINTS) % len(points)
        parameters = on_rows(Joint.parameters, self.joint, points[rows])
        for tolerance in _TOLERANCES:
            if (grid := grid_of(self.population, parameters, tolerance, stiff)) is None:
                return
            yield grid
