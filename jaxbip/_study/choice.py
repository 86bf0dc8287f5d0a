"""Find the cheapest size that meets a tolerance, by trying sizes."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from .._core.inputs import as_count, as_key, check_choice
from .._core.tables import Printed, Table
from .._model.problem import InverseProblem
from .bench import Bench
from .convergence import check_family
from .curve import CURVES, MARGIN, as_tolerance, safe_limit
from .rate import LARGEST_ASYMPTOTIC

_FINER, _REFERENCE_REALISATIONS = 4, 32
_CLOSE_ENOUGH, _LONGEST_STRIDE = 1.15, 16
_SATURATED = 0.8  # a distance near one says nothing of convergence


class Trial(NamedTuple):
    """The distance at a size, and its upper confidence limit; 1 if the size was refused."""

    size: int
    distance: float
    limit: float


@dataclasses.dataclass(frozen=True, repr=False)
class SizeChoice(Printed):
    """`size` is the least of the `trials` whose `limit` is under `tolerance`."""

    size: int
    limit: float
    tolerance: float
    curve: str
    trials: tuple[Trial, ...]
    from_levels: bool

    def parts(self) -> list[str | Table]:
        rows = [[str(n), f"{distance:.3g}", f"{limit:.3g}"] for n, distance, limit in self.trials]
        source = ", judged from successive levels" * self.from_levels
        answer = (
            f"N = {self.size} brings the {self.curve} distance under {self.tolerance:g}{source}"
        )
        return [Table(["N", "distance", "upper limit"], rows), answer]


def choose_size(
    problem: InverseProblem | None,
    approximate: Callable[[int], Any],
    tolerance: float,
    *,
    key: Any,
    curve: str = "sample",
    start: int = 16,
    most: int = 2**20,
    realisations: int = 512,
) -> SizeChoice:
    """The least N, to within 15%, whose distance has an upper confidence limit under `tolerance`.

    It raises `ValueError`, with the reason, if no size up to `most` can.

    Args:
        problem: the exact one. With None it is never run: size N is compared with the marginal
            posterior of size 4 N, whose own error is taken to be at most its distance from the
            marginal posterior of size N. That holds if the marginal rate is 1/2 or more.
        approximate, realisations: as for `convergence_study`.
        curve: "sample" for the root mean square distance, "marginal" or "average".
    """
    check_family(approximate)
    check_choice(curve, "curve", CURVES)
    tolerance, key = as_tolerance(tolerance), as_key(key)
    size, most = as_count(start, "start"), as_count(most, "most", as_count(start, "start"))
    bench = None if problem is None else Bench(problem, key, realisations, None)
    refusals: dict[int, ValueError] = {}
    laws: list[Any] = []  # smaller sizes reuse the programs of larger ones

    def tried(size: int) -> Trial:
        try:
            member = approximate(size)
            finer = approximate(_FINER * size) if bench is None else None
        except ValueError as error:  # a sketch refuses sizes that are far too small
            refusals[size] = error
            return Trial(size, 1.0, 1.0)
        own = bench or Bench(_as_reference(finer, key), key, realisations, None)
        laws.extend([member.law] if hasattr(member, "law") else [])
        level = own.level(size, own.checked(member, size), laws)
        as_tolerance(tolerance, level.floor)
        found, rest = getattr(level, curve), level.marginal.interval[1] * (bench is None)
        return Trial(size, found.distance, min(1.0, float(safe_limit(found)) + rest))

    trials, aim = [tried(size)], MARGIN * tolerance
    while (size := _next_size(sorted(trials), aim, most, refusals)) not in (t.size for t in trials):
        trials.append(tried(size))
    best = next(trial for trial in trials if trial.size == size)
    return SizeChoice(size, best.limit, tolerance, curve, tuple(sorted(trials)), bench is None)


def _as_reference(member: Any, key: Any) -> Any:
    is_random = hasattr(member, "marginal")
    return member.marginal(key, _REFERENCE_REALISATIONS) if is_random else member


def _next_size(trials: list[Trial], aim: float, most: int, refusals: dict[int, ValueError]) -> int:
    """A size to try; or the answer, if it has been tried."""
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
    share = 0.5 if coarse.limit > _SATURATED else min(max(share, 0.1), 0.9)
    guess = 1.03 * coarse.size * (fine.size / coarse.size) ** share
    return max(coarse.size + 1, min(math.ceil(guess), math.ceil(fine.size / 1.12), fine.size - 1))


def _larger_size(
    trials: list[Trial], aim: float, most: int, refusals: dict[int, ValueError]
) -> int:
    last = trials[-1]
    unreachable = "the tolerance is out of reach:"
    if last.size in refusals and (last.size >= most or len(refusals) < len(trials)):
        error = refusals[last.size]
        raise ValueError(f"{unreachable} size {last.size} is refused: {error}") from error
    if last.size >= most:
        raise ValueError(f"{unreachable} at most={most} the distance is still {last.distance:.2g}")
    stride, earlier = 4.0, [t for t in trials[:-1] if t.distance < _SATURATED]
    if any(32 * t.size <= last.size and t.distance < 1.2 * last.distance for t in earlier):
        raise ValueError(
            f"{unreachable} the distance levels off at {last.distance:.2g} by N = {last.size}, so "
            "the approximation does not converge to this posterior"
        )
    if earlier and earlier[-1].limit > last.limit:
        before = earlier[-1]
        rate = math.log(before.limit / last.limit) / math.log(last.size / before.size)
        log_stride = math.log(last.limit / aim) / rate
        settled = before.limit < LARGEST_ASYMPTOTIC and rate > 0.25 and last.size >= 4 * before.size
        if settled and log_stride > math.log(1000 * most / last.size):
            needed = math.log10(last.size) + log_stride / math.log(10)
            raise ValueError(f"{unreachable} it needs N of about 1e{needed:.0f}; most={most}")
        stride = max(_CLOSE_ENOUGH, 1.05 * math.exp(min(log_stride, math.log(_LONGEST_STRIDE))))
    return min(most, max(last.size + 1, math.ceil(stride * last.size)))
