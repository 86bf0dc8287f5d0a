"""A distance with its error and bounds, and the rule that decides whether it is resolved."""

import dataclasses
import math
from typing import NamedTuple, Protocol

import numpy as np
from scipy import special

from .._core.inputs import Array
from .._core.tables import Table
from .._problem.modes import searched
from .._runtime.arrays import library_of, row_sums
from .._runtime.results import Result

Numbers = float | Array

FLOOR_MARGIN = 5  # a floor is this many times the error that it stands for
_INTERVAL = 0.975  # the confidence of each end of a 95% interval
_BOUND = 0.999  # the confidence of each bound, which should hardly ever fail by chance
_CLIP = 16.0  # of a log ratio, lest one failure void the bounds; they hold for any clip from 4 up
_TINY = 1e-300  # stands for zero in a divisor
# Below J = epsilon to this power the divergences are taken as J / 2. That is wrong by a share of
# about sqrt(J), and their sums, which cancel, by epsilon / J.
_NEARLY_SYMMETRIC = 2 / 3


@dataclasses.dataclass(frozen=True, repr=False)
class Distance(Result):
    """A Hellinger distance d, where d^2 = (1/2) int (sqrt p - sqrt q)^2 lies in [0, 1].

    Attributes:
        distance: the estimate; if not `resolved`, an upper limit.
        stderr: its standard error.
        interval: a 95% interval.
        resolved: whether d stands clear of rounding, solver and Monte Carlo error.
        method: "gaussian", "qmc", "importance", "draws", or "estimates" of a likelihood.
        failures: evaluations at which a model failed.
        lower, upper: bounds on d from moments of the log ratio of the densities. Each is widened
            to the 99.9% confidence limit of d, so that it includes the Monte Carlo error.
        total_variation, kl, reverse_kl: estimates on the same points, with KL(a | b) and
            KL(b | a). They are NaN where d is not resolved, and the total variation is NaN
            too for the method "gaussian".
        modes, starts: how many modes the search found, and from how many starts. Of two
            posteriors, each is the larger count. Both are zero where they were not recorded.
    """

    distance: float
    stderr: float
    interval: tuple[float, float]
    resolved: bool
    method: str
    failures: int
    lower: float = 0.0
    upper: float = 1.0
    total_variation: float = math.nan
    kl: float = math.nan
    reverse_kl: float = math.nan
    modes: int = 0
    starts: int = 0

    def parts(self) -> list[str | Table]:
        value = format_distance(self.distance, self.stderr, self.resolved)
        search = f"; {searched(self.modes, self.starts)}" * bool(self.modes)
        return [f"Hellinger distance {value} ({self.method}{search})"]

    def compared(self, comparison: "Comparison", squared: float) -> "Distance":
        """Add the bounds and divergences of a comparison, on whose weights d^2 was `squared`.

        They are rescaled by whatever correction of bias has turned that into `distance`.
        """
        lower, upper, variation, kl, reverse = map(float, comparison)
        if not self.resolved:
            return dataclasses.replace(self, upper=max(self.upper, math.sqrt(upper)))
        gain = self.distance / math.sqrt(squared) if squared > 0 else 1.0
        return dataclasses.replace(
            self,
            lower=min(gain * math.sqrt(lower), self.lower),
            upper=1.0 if upper >= 1 else max(min(gain * math.sqrt(upper), 1.0), self.upper),
            total_variation=min(gain * variation, 1.0),
            kl=gain**2 * kl,
            reverse_kl=gain**2 * reverse,
        )


class Estimate(NamedTuple):
    """A signed estimate of d^2, with its Monte Carlo variance on `freedom` degrees of freedom."""

    squared: float
    variance: float
    freedom: float

    def with_variance(self, variance: float, freedom: float) -> "Estimate":
        """Add an independent error, combining degrees of freedom by Satterthwaite's rule."""
        total = self.variance + variance
        if total > 0:
            inverse = (self.variance / total) ** 2 / self.freedom
            inverse += (variance / total) ** 2 / freedom
            freedom = 1 / inverse if inverse else math.inf
        return Estimate(self.squared, total, freedom)

    def allowing(self, unseen: float) -> "Estimate":
        """Allow for a part of d^2 that the sample may lack, whose 97.5% limit is `unseen`."""
        return self.with_variance((unseen / 2) ** 2, math.inf)

    @property
    def relative_error(self) -> float:
        """The standard error of d, as a share of d."""
        return math.sqrt(self.variance) / (2 * self.squared) if self.squared > 0 else math.inf


def resolve(estimate: Estimate, floor: float, method: str, failures: int) -> Distance:
    """Judge an estimate against its own error and against `floor`, from rounding and solvers."""
    squared, error = min(max(estimate.squared, 0.0), 1.0), math.sqrt(estimate.variance)
    reach, far = (error * special.stdtrit(estimate.freedom, [_INTERVAL, _BOUND])).tolist()
    distance, high = math.sqrt(squared), math.sqrt(squared + reach)
    # A mean of positive terms that falls short also understates its error, hence the second order.
    highest = math.sqrt(squared + far + far**2 / (2 * max(squared, far, _TINY)))
    if squared <= reach or distance <= floor:
        limit, upper = min(1.0, high + floor), min(1.0, highest + floor)
        return Distance(limit, limit / 2, (0.0, limit), False, method, failures, 0.0, upper)
    slack = floor / FLOOR_MARGIN
    low, lower = (max(0.0, math.sqrt(max(squared - x, 0)) - slack) for x in (reach, far))
    high, upper = (min(1.0, x + slack) for x in (high, highest))
    stderr = math.hypot(error / (2 * distance), slack)
    return Distance(distance, stderr, (low, high), True, method, failures, lower, upper)


def unknown(method: str, failures: int) -> Distance:
    """Return the distance for an estimate that cannot be trusted at all."""
    return Distance(1.0, 0.5, (0.0, 1.0), False, method, failures)


class _Searched(Protocol):
    @property
    def modes(self) -> int: ...

    @property
    def starts(self) -> int: ...


def describe_search(result: _Searched) -> list[str]:
    """Return a line about the search behind a result, or none if it was not recorded."""
    return [f"the posterior has {searched(result.modes, result.starts)}"] * bool(result.modes)


def format_distance(distance: float, stderr: float, resolved: bool) -> str:
    return f"{distance:.3e} +- {stderr:.1e}" if resolved else f"unresolved, <= {distance:.1e}"


class Comparison(NamedTuple):
    """Bounds on d^2 and other divergences between an exact p and an approximate q.

    `kl` is KL(p | q), and `reverse_kl` is KL(q | p). Each field is a number, or has one for each q.
    """

    lower_squared: Numbers
    upper_squared: Numbers
    total_variation: Numbers
    kl: Numbers
    reverse_kl: Numbers

    @classmethod
    def from_moments(cls, jeffreys: Numbers, spread: Numbers, *others: Numbers) -> "Comparison":
        """Bound the distance by J^2 / (H (H + S)) <= d^2 <= J / 8, where H^2 = S^2 + J^2.

        J = E_q l - E_p l and S = sd_p l + sd_q l, for the log ratio l.
        """
        xp = library_of(jeffreys)
        reach = xp.sqrt(spread**2 + jeffreys**2)
        lower = jeffreys**2 / xp.where(reach > 0, reach * (reach + spread), 1)
        return cls(lower, xp.minimum(jeffreys / 8, 1), *others)


def compare(log_p: Array, log_q: Array, q: Array | None = None) -> Comparison:
    """Compare normalised log weights with each row of `log_q`. A row without mass is disjoint."""
    xp = library_of(log_q)
    p, q = xp.exp(log_p), xp.exp(log_q) if q is None else q
    with np.errstate(invalid="ignore"):
        ratio = xp.where(log_q == log_p, 0, log_q - log_p)
    clipped, gaps = xp.clip(ratio, -_CLIP, _CLIP), q - p
    # The gaps sum to zero, but with them the rounding of the normalisers drops out of KL.
    mass, kl, reverse, variation, jeffreys, mean, second_p, second_q = row_sums(
        q,
        gaps - p * xp.where(p > 0, ratio, 0),
        q * xp.where(q > 0, ratio, 0) - gaps,
        xp.abs(gaps),
        gaps * clipped,
        p * clipped,
        p * clipped**2,
        q * clipped**2,
    )
    jeffreys, least = xp.maximum(jeffreys, 0), xp.finfo(ratio.dtype).eps ** _NEARLY_SYMMETRIC
    variances = second_p - mean**2, second_q - (mean + jeffreys) ** 2
    spread = sum(xp.sqrt(xp.maximum(variance, 0)) for variance in variances)
    kl, reverse = (xp.where(xp.abs(x) < least, jeffreys / 2, x) for x in (kl, reverse))
    found = Comparison.from_moments(jeffreys, spread, variation / 2, kl, reverse)
    disjoint = 1, 1, 1, np.inf, np.inf
    return Comparison(*(xp.where(mass > 0, x, dead) for x, dead in zip(found, disjoint)))
