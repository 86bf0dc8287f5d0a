"""`choose_size`: the least size that meets a tolerance, found by trying sizes."""

import dataclasses
import math
from typing import NamedTuple

from .._core.inputs import KeyLike, as_count, as_key, check_choice
from .._core.tables import Table
from .._distance.result import describe_search
from .._problem.estimator import is_estimated
from .._problem.law import Law
from .._problem.random_problem import RandomProblem
from .._runtime.results import Result, storable
from .context import (
    Approximation,
    EstimatedContext,
    Family,
    StudyContext,
    check_family,
    context_of,
    realisation_count,
)
from .curve import CURVES, MARGIN, as_tolerance, safe_limit
from .finer import FINER
from .level import Level
from .rate import LARGEST_ASYMPTOTIC
from .screen import UNSEEN_EVENTS

_STAND_IN_REALISATIONS = 32  # in a finer size's marginal likelihood; a point costs so many solves
_RESOLUTION = 1 / 3  # of the tolerance; a limit can hold twice the noise of a marginal distance
_SATURATED = 0.8  # a distance near one says nothing of convergence

# Before any size has passed, each trial is a multiple of the last.
_BLIND_STRIDE = 4.0  # while no rate is known
_LONGEST_STRIDE = 16  # since a rate from two trials may be far off
_STRIDE_OVERSHOOT = 1.05  # of the predicted size, so that the trial is likely to pass
_PLATEAU_SPAN = 32  # if sizes so many times apart ...
_PLATEAU_DROP = 1.2  # ... have distances within this factor, the family does not converge
_SETTLED_RATE = 0.25  # a slower rate may be the start of a decline, so it proves no size too large
_SETTLED_SPAN = 4  # between the sizes of a rate that can prove it
_HOPELESS = 1000  # times `most`; no error in a settled rate explains a prediction beyond it

# After that, trials narrow the bracket between a size that fails and one that passes.
_CLOSE_ENOUGH = 1.15  # a finer answer would be lost in the Monte Carlo error of the limits
_BRACKET_OVERSHOOT = 1.03  # of the interpolated size, so that the trial is likely to pass
_LEAST_SHARE = 0.1  # of the bracket, in log N, that a trial cuts off
_LEAST_GAIN = 1.12  # on the size that passes; under `_CLOSE_ENOUGH`, so that a failure is final

# These two are numbers of screened realisations, times the squared tolerance.
_TO_RULE_OUT = 4 * UNSEEN_EVENTS  # errors that none shows then fit in the margin of a limit
_TO_MEASURE = 64  # errors that do show are then measured to about 6%
# These two cap the work, in screened realisations for each that is measured.
_MOST_SCREENED = 256
_MOST_SCREENED_IF_HEAVY = 2048

_HEAVY = "the errors have a heavy tail: rare, large ones carry the distance"


@storable
class Trial(NamedTuple):
    """The distance at a size, and its upper confidence limit; 1 if the size was refused."""

    size: int
    distance: float
    limit: float


@dataclasses.dataclass(frozen=True, repr=False)
class SizeChoice(Result):
    """The answer of `choose_size`: the least of the `trials` whose `limit` is under `tolerance`.

    Attributes:
        from_levels: whether finer sizes stood in for the exact problem.
        screened: the realisations of that size that were searched for rare, large errors. It is
            zero for a law with a theory of its rates, and for a family that is not random.
        heavy_tailed: whether the limit allows for such errors, seen at that size or another.
        modes, starts: how many modes the exact posterior or its stand-in has, from how many starts.
    """

    size: int
    limit: float
    tolerance: float
    curve: str
    trials: tuple[Trial, ...]
    from_levels: bool
    screened: int
    heavy_tailed: bool
    modes: int
    starts: int

    def parts(self) -> list[str | Table]:
        rows = [[str(n), f"{distance:.3g}", f"{limit:.3g}"] for n, distance, limit in self.trials]
        source = ", judged from successive levels" * self.from_levels
        answer = (
            f"N = {self.size} brings the {self.curve} distance under {self.tolerance:g}{source}"
        )
        notes = describe_search(self)
        if self.screened:
            tail = (
                "a heavy tail, which the limits allow for" if self.heavy_tailed else "no heavy tail"
            )
            notes.append(f"the errors of {self.screened} realisations show {tail}")
        return [Table(["N", "distance", "upper limit"], rows), *notes, answer]


def choose_size(
    problem: Approximation | None,
    approximate: Family,
    tolerance: float,
    *,
    key: KeyLike,
    curve: str = "sample",
    start: int = 16,
    most: int = 2**20,
    realisations: int | None = None,
) -> SizeChoice:
    """The least N, to within 15%, whose distance has an upper confidence limit under `tolerance`.

    It raises `ValueError`, with the reason, if no size up to `most` can. A law without a theory
    of its rates is screened for rare, large errors. Where their tail is too heavy to extrapolate,
    limits rest only on d^2 <= 1, and a tolerance too small for that is refused.

    Args:
        problem: the exact one; or a `RandomProblem` that has none, for its marginal posterior.
            With None, size N is compared with the marginal posterior of size 4 N, whose own error
            is taken to be at most its distance from the marginal posterior of size N. That holds
            if the marginal rate is 1/2 or more.
        approximate, realisations: as for `convergence_study`.
        curve: "sample" for the root mean square distance, "marginal" or "average".
    """
    check_family(approximate)
    check_choice(curve, "curve", CURVES)
    tolerance, start = as_tolerance(tolerance), as_count(start, "start")
    most = as_count(most, "most", minimum=start)
    return _SizeSearch(problem, approximate, tolerance, key, curve, realisations).run(start, most)


class _SizeSearch:
    """The trials of `choose_size`. Once any size shows a heavy tail, all allow for it."""

    def __init__(
        self,
        problem: Approximation | None,
        approximate: Family,
        tolerance: float,
        key: KeyLike,
        curve: str,
        realisations: int | None,
    ):
        self.approximate, self.tolerance, self.curve = approximate, tolerance, curve
        self.key, self.realisations = as_key(key), realisations
        self.context = None if problem is None else context_of(problem, key, realisations, None)
        self.count = realisation_count(realisations)
        self.levels: dict[int, Level] = {}
        self.refusals: dict[int, ValueError] = {}
        self.laws: list[Law] = []  # smaller sizes reuse the programs of larger ones
        self.suspected = False

    def run(self, start: int, most: int) -> SizeChoice:
        trials = [self._trial(start)]
        while True:
            if not self.suspected and any(level.heavy_tailed for level in self.levels.values()):
                trials = self._allowing_for_the_tail(trials)
            size = self._next_size(trials, most)
            if size not in (trial.size for trial in trials):
                trials.append(self._trial(size))
            elif not self.suspected and self._hides_a_tail(self.levels[size]):
                trials = self._allowing_for_the_tail(trials)
            else:
                break
        level = self.levels[size]
        return SizeChoice(
            size=size,
            limit=next(trial.limit for trial in trials if trial.size == size),
            tolerance=self.tolerance,
            curve=self.curve,
            trials=tuple(sorted(trials)),
            from_levels=self.context is None,
            screened=0 if level.screen is None else len(level.screen.squares),
            heavy_tailed=level.heavy_tailed,
            modes=level.sample.modes,
            starts=level.sample.starts,
        )

    def _next_size(self, trials: list[Trial], most: int) -> int:
        try:
            return _next_size(sorted(trials), MARGIN * self.tolerance, most, self.refusals)
        except ValueError as error:
            if self.suspected:
                raise ValueError(f"{error}; {_HEAVY}") from error.__cause__
            raise

    def _trial(self, size: int) -> Trial:
        try:
            member = self.approximate(size)
            finer = self.approximate(FINER * size) if self.context is None else member
        except ValueError as error:  # a sketch refuses sizes that are far too small
            self.refusals[size] = error
            return Trial(size, 1.0, 1.0)
        self.context = self.context and self.context.suited_to(member)
        context = self.context or self._context_from(finer)
        if isinstance(context, EstimatedContext) and self.realisations is None:
            is_marginal = self.curve != "sample" or self.context is None
            context.resolution = _RESOLUTION * self.tolerance if is_marginal else 1.0
        if isinstance(member, RandomProblem):
            self.laws.append(member.law)
        screened = min(_TO_MEASURE / self.tolerance**2, _MOST_SCREENED_IF_HEAVY * self.count)
        context.screening = context.screening._replace(if_heavy=screened, suspected=self.suspected)
        self.levels[size] = level = context.level(size, context.checked(member, size), self.laws)
        as_tolerance(self.tolerance, level.floor)
        if level.unbounded and screened * self.tolerance**2 < _TO_RULE_OUT:
            needed = math.ceil(_TO_RULE_OUT / self.tolerance**2 / _MOST_SCREENED_IF_HEAVY)
            raise ValueError(
                f"{_HEAVY}. To rule them out at a tolerance of {self.tolerance:g} needs "
                f"realisations={needed} or more"
            )
        found = getattr(level, self.curve)
        stand_in_error = level.marginal.interval[1] if self.context is None else 0.0
        return Trial(size, found.distance, min(1.0, float(safe_limit(found)) + stand_in_error))

    def _context_from(self, finer: Approximation) -> StudyContext:
        """Let the marginal posterior of a finer size stand in for the exact one."""
        if isinstance(finer, RandomProblem) and not is_estimated(finer):
            finer = finer.marginal(self.key, _STAND_IN_REALISATIONS)
        return context_of(finer, self.key, self.realisations, None)

    def _hides_a_tail(self, level: Level) -> bool:
        """Screen enough realisations of the answer to rule out errors that would void it."""
        if level.screen is None or not len(level.screen.squares):
            return False
        level.screen.extend(min(_TO_RULE_OUT / self.tolerance**2, _MOST_SCREENED * self.count))
        return level.screen.is_heavy(level.floor)

    def _allowing_for_the_tail(self, trials: list[Trial]) -> list[Trial]:
        """Measure again each size whose limit does not yet allow for a heavy tail."""
        self.suspected = True
        done = {*self.refusals, *(n for n, level in self.levels.items() if level.heavy_tailed)}
        return [trial if trial.size in done else self._trial(trial.size) for trial in trials]


def _next_size(trials: list[Trial], aim: float, most: int, refusals: dict[int, ValueError]) -> int:
    """Return a size to try, or the answer if it has been tried. `trials` are sorted by size."""
    passed = next((i for i, trial in enumerate(trials) if trial.limit <= aim), None)
    if passed is None:
        return _larger_size(trials, aim, most, refusals)
    fine = trials[passed]
    if passed == 0:
        return max(1, fine.size // 2)
    coarse = trials[passed - 1]
    if fine.size <= max(_CLOSE_ENOUGH * coarse.size, coarse.size + 1):
        return fine.size
    share = math.log(coarse.limit / aim) / math.log(coarse.limit / fine.limit)
    share = 0.5 if coarse.limit > _SATURATED else min(max(share, _LEAST_SHARE), 1 - _LEAST_SHARE)
    guess = _BRACKET_OVERSHOOT * coarse.size * (fine.size / coarse.size) ** share
    largest = min(math.ceil(fine.size / _LEAST_GAIN), fine.size - 1)
    return max(coarse.size + 1, min(math.ceil(guess), largest))


def _larger_size(
    trials: list[Trial], aim: float, most: int, refusals: dict[int, ValueError]
) -> int:
    """Extrapolate from trials that have all failed, or say why no size will pass."""
    last = trials[-1]
    unreachable = "the tolerance is out of reach:"
    if last.size in refusals and (last.size >= most or len(refusals) < len(trials)):
        error = refusals[last.size]
        raise ValueError(f"{unreachable} size {last.size} is refused: {error}") from error
    if last.size >= most:
        raise ValueError(f"{unreachable} at most={most} the distance is still {last.distance:.2g}")
    stride, earlier = _BLIND_STRIDE, [t for t in trials[:-1] if t.distance < _SATURATED]
    much_coarser = [t for t in earlier if _PLATEAU_SPAN * t.size <= last.size]
    if any(t.distance < _PLATEAU_DROP * last.distance for t in much_coarser):
        raise ValueError(
            f"{unreachable} the distance levels off at {last.distance:.2g} by N = {last.size}, so "
            "the approximation does not converge to this posterior"
        )
    if earlier and earlier[-1].limit > last.limit:
        before = earlier[-1]
        rate = math.log(before.limit / last.limit) / math.log(last.size / before.size)
        log_stride = math.log(last.limit / aim) / rate
        settled = (
            before.limit < LARGEST_ASYMPTOTIC
            and rate > _SETTLED_RATE
            and last.size >= _SETTLED_SPAN * before.size
        )
        if settled and log_stride > math.log(_HOPELESS * most / last.size):
            needed = math.log10(last.size) + log_stride / math.log(10)
            raise ValueError(f"{unreachable} it needs N of about 1e{needed:.0f}; most={most}")
        predicted = math.exp(min(log_stride, math.log(_LONGEST_STRIDE)))
        stride = max(_CLOSE_ENOUGH, _STRIDE_OVERSHOOT * predicted)
    return min(most, max(last.size + 1, math.ceil(stride * last.size)))
