"""The points from which a search descends, and the cheaper problem on which it first does so.

Most starts are draws from the prior, screened by their energy. In a few dimensions, points that lie
below all their neighbours are starts too. They lead to narrow, minor modes, such as those of an
unstable solver or an emulator in the prior's tail, which other draws are unlikely to reach.
"""

import dataclasses
import functools
import math
from types import ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import spatial
from scipy.stats import qmc

from .._core.inputs import Array, KeyLike, PyTree, host_generator
from .._core.policy import (
    FEWEST_ROWS_FOR_PILOT_SEARCH,
    MOST_DATA_FOR_FULL_SEARCH,
    MOST_DENSE_UNKNOWNS,
    MOST_UNKNOWNS_FOR_DISCRETE_MINIMA,
    MOST_UNKNOWNS_FOR_TAIL_DESIGN,
)
from .._forward.rows import RowModel, on_rows
from .._priors.product import ProductPrior, white_point
from .._problem.forward import AdaptiveModel, OutOfSteps
from .._problem.likelihood import Likelihood
from .._problem.problem import InverseProblem, white_potential
from .._problem.reduced import RowWeights
from .._runtime.programs import profile_of, with_options
from .._runtime.workers import meanwhile
from .curvature import Mode
from .descent import MAX_STEPS, Objective
from .early_stop import EarlyStop, Tally
from .optimisers import Descent, Optimiser

_PILOT_ROWS = 2**13  # more rows place the modes better, and make every descent dearer

GIVEN_STRIDE = 1e-3  # in prior sds; from a given point, a long first step could leave its basin
_FIRST_DRAWS = 32  # are screened alone, so that too small a budget of steps shows at little cost
_UNSOLVED_BEFORE_RETRY = 0.1  # the share of draws that may run out of steps while more can be had
_MOST_UNSOLVED = 0.5  # the share that may do so under the largest budget
_ROUGH_TOLERANCE = 1e-6  # enough for a solver until a mode is near
_WIDENING = 2.0  # a tenth of such draws lie nearer to a mode 5 sd out than to the centre
_FLAT_PRIOR_SDS = 3, 3000  # from a mode; data seldom fix a quantity to more than three digits
_STARTS_PER_MINIMUM = 4  # so discrete minima add at most a quarter to the number of descents
_PILOT_ERROR = 0.25  # a sample of rows may misjudge an energy by this share, or this much a datum
_TAIL_POINTS = 512  # more resolve narrower modes, and cost an evaluation each
_TAIL_MARGIN = 0.25  # of the draws' range, on each side; further out, the prior has no mass to give
_HIGHEST_MINIMUM = 60.0  # above the lowest energy; a higher point is unlikely to lead to any mass
_NEIGHBOURS_PER_UNKNOWN = 4  # enough neighbours surround a point, so that a slope shows as one
_EXTRA_NEIGHBOURS = 12  # for the same reason, since in one or two dimensions chance decides more
_SAME_END = 1e-4  # prior sds; descents that end closer than this have reached the same point
_NORMAL_IQR = 1.35  # the distance between the quartiles of N(0, 1)


class SearchBudget(NamedTuple):
    """The size of a search.

    Attributes:
        draws: from the prior, which are screened.
        starts: in each round, which are followed to their ends.
        optional: further starts in each round, which are dropped if they lag behind.
    """

    draws: int
    starts: int
    optional: int


_LEAST_BUDGET = SearchBudget(64, 4, 0)  # where a descent is dear and its mode dearer still
_SMALL_BUDGET = SearchBudget(96, 8, 24)  # where each gradient is dear
_USUAL_BUDGET = SearchBudget(512, 32, 224)  # a basin with 2% of the prior is seldom missed
_DENSE_BUDGET = SearchBudget(1024, 32, 224)  # in a few dimensions, more draws resolve more basins


def search_budget(problem: InverseProblem) -> SearchBudget:
    """Return the size of a search, which is smaller where evaluations or modes are dear."""
    if problem.prior.dimension > MOST_DENSE_UNKNOWNS or problem.traits.expensive:
        return _LEAST_BUDGET
    if problem.likelihood.size > MOST_DATA_FOR_FULL_SEARCH and _pilot_weights(problem) is None:
        return _SMALL_BUDGET
    # An adaptive solver has no false modes, and would crawl in the corners of a tail design.
    few = problem.prior.dimension <= MOST_UNKNOWNS_FOR_TAIL_DESIGN
    return (
        _DENSE_BUDGET if few and not isinstance(problem.forward, AdaptiveModel) else _USUAL_BUDGET
    )


class StartingPoints:
    """Screened draws from the prior, which are handed out as starts and followed downhill.

    Attributes:
        objective: the problem's own energy.
        rough: that of a cheaper problem, on which draws are screened and descents begin. It has a
            looser solver, or is the `pilot`.
        pilot: the problem on a sample of the rows of a large `RowModel`, or None.
        points, energies: the white draws, and their rough energies.
        order: the indices of the draws with a finite energy, in the order that they become starts.
        given: the white points that the user or the likelihood pointed out.
    """

    def __init__(
        self, problem: InverseProblem, key: KeyLike, of_u: bool, optimiser: Optimiser | None = None
    ):
        self.generator = host_generator(key)
        prior, self.budget = problem.prior, search_budget(problem)
        self.pilot = _pilot(problem, self.generator)
        # Other priors' samplers take a while to compile.
        warm_up, slow = (
            with_options(compile_energy, optimiser=optimiser),
            not prior.white_mask.all(),
        )
        with meanwhile(
            warm_up, problem, when=slow and not self.pilot and not problem.traits.expensive
        ):
            self.points = prior.white_draws(self.generator, self.budget.draws)
        self.given = np.reshape(
            [white_point(prior, u) for u in problem.landmarks], (-1, prior.dimension)
        )
        self.objective = Objective(problem, prior_scale(prior, self.points), of_u, optimiser)
        self.rough = self.objective.of(self.pilot or problem.loosened_to(_ROUGH_TOLERANCE))
        with meanwhile(warm_up, problem, when=self.pilot is not None):
            parts = np.split(self.points, [_FIRST_DRAWS])
            self.energies = np.concatenate([self._screen(part) for part in parts])
        self._seen, self._seen_energies = self.points, self.energies
        if self.budget == _DENSE_BUDGET and not self._may_raise:
            tail = tail_design(self.points, self.generator)
            self._seen = np.vstack([tail, self.points])
            self._seen_energies = np.append(self.rough.evaluate(tail).energy, self.energies)
        self._require_a_start()
        self.order = self._ordered()
        self._used, self._spare, self._lowest = 0, self.points[:0], np.inf

    def _screen(self, points: np.ndarray) -> np.ndarray:
        problem = self.rough.problem
        if not isinstance(forward := problem.forward, AdaptiveModel):
            return self.rough.evaluate(points).energy
        # If many draws are stiff, the search starts again with a solver for those.
        energies = self.rough.of(problem.with_forward(forward.impatient())).evaluate(points).energy
        # Wide priors reach absurd corners, which no budget solves.
        allowed = _UNSOLVED_BEFORE_RETRY if forward.with_more_steps() else _MOST_UNSOLVED
        if (unsolved := np.isnan(energies).mean()) > (0 if forward.has_small_budget else allowed):
            raise OutOfSteps(f"at {unsolved:.0%} of the draws from the prior")
        return energies

    def _require_a_start(self) -> None:
        if np.isfinite(self.energies).any() or len(self.given):
            return
        problem, count = self.objective.problem, len(self.points)
        if (cause := problem.last_error) is not None:
            raise RuntimeError(f"the simulator failed on all {count} runs: {cause!r}") from cause
        problem.likelihood.check_noise(problem.prior.to_u_compiled(self.points[0]))
        raise RuntimeError(f"the potential is infinite at all of {count} draws from the prior")

    def _ordered(self) -> np.ndarray:
        """The best draws alternate with arbitrary ones, which reach other basins."""
        finite = np.flatnonzero(np.isfinite(self.energies))
        mixed = np.stack([finite[np.argsort(self.energies[finite])], finite], axis=1).ravel()
        order = mixed[np.sort(np.unique(mixed, return_index=True)[1])]
        if self.rough.uses_bfgs or not finite.size:
            return order
        # The other optimisers make few descents, so each basin first gets one.
        low = discrete_minima(self.points / self.rough.scale, self.energies, len(finite))[0]
        return np.append(low, order[~np.isin(order, low)])

    def first_starts(self, count: int, planned: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the given points, some discrete minima and `count` draws, with their strides.

        The number of minima is in proportion to that of all the starts that are `planned`.
        """
        low, gaps = np.zeros(0, int), np.zeros(0)
        if self.rough.uses_bfgs and len(self.order):
            low, gaps = discrete_minima(
                self._seen / self.rough.scale, self._seen_energies, planned // _STARTS_PER_MINIMUM
            )
        points = np.vstack([self.given, self._seen[low], self.next_starts(count)])
        strides = np.full(len(self.given), GIVEN_STRIDE), gaps, np.ones(count)
        return points, np.concatenate(strides)

    def next_starts(self, count: int) -> np.ndarray:
        """Return the next draws in `order`, and after the last of them, `spread_starts`."""
        chosen = self.order[self._used : self._used + count]
        self._used += count
        return np.vstack([self.points[chosen], self.spread_starts(count - len(chosen))])

    def spread_starts(self, count: int) -> np.ndarray:
        """Return arbitrary draws, half of them from the prior widened about its median."""
        if not count:
            return self.points[:0]
        prior = self.objective.problem.prior
        while len(self._spare) < count:
            fresh = prior.white_draws(self.generator, len(self.points))
            self._spare = np.vstack([self._spare, fresh])
        draws, self._spare = self._spare[:count].copy(), self._spare[count:]
        if self._may_raise:  # the outermost screened draws then stand in for widened ones
            outer, self._outermost = np.split(self._outermost, [count // 2])
            draws[: len(outer)] = outer
        else:
            draws[: count // 2] = self._centre + _WIDENING * (draws[: count // 2] - self._centre)
        return draws

    def around(self, mode: Mode, count: int) -> np.ndarray:
        """Return starts for a prior without a scale. Later descents take theirs from `mode`."""
        multiples = np.geomspace(*_FLAT_PRIOR_SDS, count)
        sd = np.linalg.norm(mode.spread.as_matrix(), axis=1)
        self.rough = dataclasses.replace(self.rough, scale=multiples[count // 2] * sd)
        return mode.point + multiples[:, None] * (mode.draws(self.generator, count) - mode.point)

    @functools.cached_property
    def _may_raise(self) -> bool:
        return may_raise(self.rough.problem)

    @functools.cached_property
    def _centre(self) -> np.ndarray:
        white = self.objective.problem.prior.white_mask
        return np.zeros(len(white)) if white.all() else ~white * np.median(self.points, axis=0)

    @functools.cached_property
    def _outermost(self) -> np.ndarray:
        radii = np.linalg.norm((self.points - self._centre) / self.objective.scale, axis=1)
        return self.points[np.argsort(-radii)]

    def descend(self, starts: int, max_steps: int) -> Descent:
        """Return where the `first_starts` lead, lowest energy first."""
        points, strides = self.first_starts(starts, starts)
        found = self.follow(points, max_steps, strides)
        return found.rows(np.argsort(found.energy))

    def follow(
        self, points: np.ndarray, max_steps: int, stride: np.ndarray | float = 1.0
    ) -> Descent:
        """Return the ends of the descents from `points`."""
        return self._on_all_rows(self.rough.descend(points, max_steps, stride), max_steps)

    def explore(self, points: np.ndarray, max_steps: int, stop: EarlyStop) -> Tally:
        """Return what becomes of the descents from `points`, which `stop` may end."""
        found = self.rough.explore(points, max_steps, stop)
        return found._replace(ends=self._on_all_rows(found.ends, max_steps))

    def as_rough(self, mode: Mode) -> Mode:
        """Move a mode to where the pilot has it: many sds away, but with the same curvature."""
        if self.pilot is None:
            return mode
        end = self.rough.descend(mode.point[None], MAX_STEPS)
        return dataclasses.replace(mode, point=end.point[0], energy=end.energy[0])

    def _on_all_rows(self, rough: Descent, max_steps: int) -> Descent:
        """Continue on all rows, once from each end that the sample of rows cannot rule out."""
        if self.pilot is None or not len(rough.energy):
            return rough
        lowest = self._lowest = np.fmin.reduce(rough.energy, initial=self._lowest)
        margin = _PILOT_ERROR * max(self.objective.problem.likelihood.size, abs(lowest))
        plausible = rough.energy <= lowest + margin
        if not plausible.any():
            return rough
        firsts = first_equal(rough.point, self.objective.scale)[plausible]
        distinct, position = np.unique(firsts, return_inverse=True)
        ends = self.objective.descend(rough.point[distinct], max_steps)
        finished = Descent(*map(np.copy, rough))
        finished.write(plausible, ends.rows(position))
        return finished


def prior_scale(prior: ProductPrior, draws: Array, xp: ModuleType = np) -> Any:
    """Return the spread of each white coordinate, from its quartiles unless it is known to be one.

    `xp` is NumPy or `jax.numpy`, and the result is an array of that library.
    """
    quartiles = xp.quantile(draws, xp.array([0.25, 0.75]), axis=0)
    scale = (quartiles[1] - quartiles[0]) / _NORMAL_IQR
    return xp.where((scale > 0) & ~prior.white_mask, scale, 1)


def may_raise(problem: InverseProblem) -> bool:
    """Return whether a user's function has a callback, through which it could raise.

    diffrax does so when it runs out of steps. Such a model is kept within the prior's draws.
    """
    # Black boxes and adaptive solvers turn their errors into failed evaluations.
    if problem.traits.expensive and problem.simulators:
        return False
    potential = _without_solvers if isinstance(problem.forward, AdaptiveModel) else white_potential
    return profile_of(potential, problem, np.zeros(problem.prior.dimension)).calls_back


def _without_solvers(problem: InverseProblem, w: jax.Array) -> PyTree:
    """The potentials of those parts of a problem that have no adaptive solver."""

    def potential(part: Likelihood, u: PyTree, _: object) -> Array | None:
        is_adaptive = isinstance(getattr(part, "forward", None), AdaptiveModel)
        return None if is_adaptive else part.potential(u)

    return problem.likelihood.over_parts(potential, problem.prior.to_u(w))


def tail_design(draws: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Return Sobol points over the range of the draws and beyond; none in many dimensions."""
    if draws.shape[1] > MOST_UNKNOWNS_FOR_TAIL_DESIGN:
        return draws[:0]
    shares = qmc.Sobol(draws.shape[1], rng=generator).random(_TAIL_POINTS)
    shares = (1 + 2 * _TAIL_MARGIN) * shares - _TAIL_MARGIN
    return draws.min(axis=0) + shares * np.ptp(draws, axis=0)


def discrete_minima(
    points: np.ndarray, energies: np.ndarray, most: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return which points lie below their neighbours, lowest first, and how far the nearest is."""
    size, energies = points.shape[1], np.nan_to_num(energies, nan=np.inf, posinf=np.inf)
    if size > MOST_UNKNOWNS_FOR_DISCRETE_MINIMA:
        return np.zeros(0, int), np.zeros(0)
    low = np.argsort(energies)[: np.sum(energies < energies.min() + _HIGHEST_MINIMUM)]
    neighbours = _NEIGHBOURS_PER_UNKNOWN * size + _EXTRA_NEIGHBOURS
    gaps, near = spatial.KDTree(points, balanced_tree=False).query(points[low], neighbours)
    chosen = np.flatnonzero(energies[low] <= energies[near].min(axis=1))[:most]
    return low[chosen], np.where(gaps > 0, gaps, 1)[chosen].min(axis=1)


def first_equal(points: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Return, for each point, the index of the first one that it practically equals."""
    first, left = np.arange(len(points)), np.arange(len(points))
    while left.size:
        leader, others = points[left[0]], points[left[1:]]
        gaps = np.abs(others - leader)
        same = np.all(gaps <= _SAME_END * scale, axis=1)
        first[left[1:][same]], left = left[0], left[1:][~same]
    return first


def compile_energy(problem: InverseProblem, optimiser: Optimiser | None = None) -> None:
    """Compile the program that evaluates and descends."""
    size = problem.prior.dimension
    Objective(problem, np.ones(size), False, optimiser).evaluate(np.zeros((1, size)))


def _pilot_weights(problem: InverseProblem) -> RowWeights | None:
    forward = problem.forward
    large = isinstance(forward, RowModel) and forward.rows >= FEWEST_ROWS_FOR_PILOT_SEARCH
    return RowWeights.of(problem.likelihood, problem.prior.template) if large else None


def _pilot(problem: InverseProblem, generator: np.random.Generator) -> InverseProblem | None:
    if (weights := _pilot_weights(problem)) is None:
        return None
    exact: Any = problem.likelihood
    forward = problem.forward
    rows = np.flatnonzero(np.asarray(exact.observations.observed).reshape(forward.rows, -1).any(1))
    if len(rows) < FEWEST_ROWS_FOR_PILOT_SEARCH:
        return None
    # One row from each of equal stretches, so that ordered data are covered evenly.
    places = (np.arange(_PILOT_ROWS) + generator.random(_PILOT_ROWS)) * len(rows) / _PILOT_ROWS
    gain = math.sqrt(len(rows) / _PILOT_ROWS)
    return problem.with_likelihood(on_rows(exact, weights, rows[places.astype(int)], gain))
