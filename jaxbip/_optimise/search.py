"""The global search for modes, which every other set-up starts from."""

import dataclasses
from collections import Counter
from typing import Any

import numpy as np
from scipy import special

from .._core.inputs import host_generator, is_traced
from .._core.memo import remembered
from .._core.module import replaced
from .._model.effort import with_enough_steps
from .._model.forward import AdaptiveModel, OutOfSteps
from .._model.problem import InverseProblem
from .curvature import Mode, examine
from .descent import Descent, Landscape
from .reference import check_reference

_MOST_DENSE_UNKNOWNS = 4096
STARTS, MAX_STEPS = 32, 500
_STARTS_FOR_RARE_MODES, _MANY_RARE_MODES = 256, 4
_NEGLIGIBLE_ENERGY = 30.0
_ROUGH_TOLERANCE = 1e-6  # enough for a solver until a mode is near


class Scouts:
    """Prior draws and their energies, and the order in which they become starts."""

    def __init__(self, problem: InverseProblem, key: Any, of_u: bool, starts: int):
        self.generator = host_generator(key)
        count = max(starts, int(np.clip(2**22 // problem.prior.dimension, 64, 1024)))
        self.points = problem.prior.white_draws(self.generator, count)
        quartiles = np.quantile(self.points, [0.25, 0.75], axis=0)
        scale = (quartiles[1] - quartiles[0]) / 1.35
        self.landscape = Landscape(problem, np.where(scale > 0, scale, 1), of_u)
        self.rough = self.landscape.with_tolerance(_loosening(problem))
        self.energies = np.concatenate([self._screen(part) for part in np.split(self.points, [32])])
        finite = np.flatnonzero(np.isfinite(self.energies))
        if not finite.size:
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

    def descend(self, first: int, last: int, max_steps: int, optimiser: Any = None) -> Descent:
        """Where the given starts lead, lowest energy first."""
        found = self.rough.descend(self.points[self.order[first:last]], max_steps, optimiser)
        order = np.argsort(found.energy)
        return Descent(*(part[order] for part in found))


def _loosening(problem: InverseProblem) -> float:
    forward = problem.forward
    return max(1, _ROUGH_TOLERANCE / forward.tolerance) if isinstance(forward, AdaptiveModel) else 1


@dataclasses.dataclass(frozen=True)
class Survey:
    """The modes of the posterior in white coordinates, most massive first.

    The landscape's problem has a budget of steps that proved enough.
    """

    landscape: Landscape
    modes: list[Mode]
    scouts: np.ndarray
    scout_energies: np.ndarray

    @property
    def problem(self) -> InverseProblem:
        return self.landscape.problem

    @property
    def shares(self) -> np.ndarray:
        """Each mode's approximate share of the mass."""
        return _shares(self.modes)


def _shares(modes: list[Mode]) -> np.ndarray:
    return special.softmax([mode.log_mass for mode in modes])


def check_searchable(problem: InverseProblem, dense: bool = True) -> None:
    if is_traced(problem):
        raise ValueError("problem must be concrete: searches cannot run under jit, vmap or grad")
    if dense and problem.prior.dimension > _MOST_DENSE_UNKNOWNS:
        raise ValueError(
            f"problem must have at most {_MOST_DENSE_UNKNOWNS} unknowns for a dense Laplace "
            f"approximation, got {problem.prior.dimension}"
        )


def survey(problem: InverseProblem, key: Any = None) -> Survey:
    """Search for all modes that carry mass. Without a key, once per problem."""
    check_searchable(problem)

    def search(key: Any) -> Survey:
        copy = replaced(problem)  # a memo must not hold its owner
        return with_enough_steps(lambda problem: _survey(problem, key), copy)

    return remembered(problem, "survey", lambda: search(0)) if key is None else search(key)


def _survey(problem: InverseProblem, key: Any) -> Survey:
    scouts = Scouts(problem, key, of_u=False, starts=STARTS)
    modes: list[Mode] = []
    visits: Counter[int] = Counter()
    used = 0
    while True:
        first, used = used, max(STARTS, 2 * used)
        found = scouts.descend(first, used, MAX_STEPS)
        lowest = min([found.energy[0], *(mode.energy for mode in modes)])
        for point in found.point[found.energy < lowest + _NEGLIGIBLE_ENERGY]:
            visits[_place(point, modes, scouts.landscape)] += 1
        # The modes reached only once stand for those not reached at all (Good-Turing).
        shares = _shares(modes)
        rare = np.array([share for i, share in enumerate(shares) if visits[i] == 1])
        several = np.sum(rare > 1e-5) >= _MANY_RARE_MODES
        if rare.sum() < 1e-3 or (used >= _STARTS_FOR_RARE_MODES and not several):
            break
        if used >= len(scouts.order):
            if several and rare.sum() > 0.05:
                raise RuntimeError(
                    f"the posterior has too many modes to cover: {used} starts found {len(modes)}, "
                    "and new ones keep appearing. Narrow the prior or remove its symmetries"
                )
            break
    modes = [modes[i] for i in np.argsort(-shares) if shares[i] > np.exp(-_NEGLIGIBLE_ENERGY)]
    check_reference(scouts.landscape, modes[0].draws(scouts.generator, 4))
    return Survey(scouts.landscape, modes, scouts.points, scouts.energies)


def _place(point: np.ndarray, modes: list[Mode], landscape: Landscape) -> int:
    """The index of the mode at `point`, which joins `modes` if it is new."""

    def known(point: np.ndarray) -> int | None:
        return next((i for i, mode in enumerate(modes) if mode.contains(point)), None)

    if (index := known(point)) is not None:
        return index
    mode = examine(landscape, point)
    if (index := known(mode.point)) is not None:
        return index
    modes.append(mode)
    return len(modes) - 1
