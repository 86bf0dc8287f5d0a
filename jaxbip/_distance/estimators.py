"""Estimates of d^2 from two densities on shared, weighted points.

Points come in equal, consecutive, independent replicates, whose scatter gives the error.
Where a few points carry the sum, that scatter understates it, and `Tail` allows for the rest.
"""

import dataclasses
from typing import Any

import numpy as np
from scipy import optimize

from .._core.inputs import Array
from .._core.weights import normalised
from .._runtime.arrays import library_of, row_sums
from .result import Distance, Estimate, compare

_FITTED_TERMS = 32  # the index of a tail then has an error of a sixth of itself
_FEWEST_FITTED = 8  # where there are under a thousand terms, more would reach into their bulk
_LIGHT_INDEX = 0.4  # a variance exists under 1/2, and the margin is for the error of the fit
_USABLE_INDEX = 0.7  # beyond it, the mean needs an impractical number of points
_LARGEST_INDEX = 0.9  # at one the mean of a Pareto law is infinite, but ours is known to be finite
_LARGEST_SHARE = 0.25  # of the variance; if one term has more, the variance is hardly known
_SATURATED = 50  # tanh(l / 2) is one to rounding beyond it, so it brackets the root
_ROOT_TOLERANCE = 1e-18  # far under the log ratios of the smallest distance that can be resolved
_MOST_ITERATIONS = 1000  # enough for bisection to reach that tolerance from any bracket in use


def squared_distance(log_p: np.ndarray, log_q: np.ndarray) -> np.ndarray:
    """Return d^2 = sum (sqrt p - sqrt q)^2 / 2 for each row of unnormalised log weights.

    Roots are subtracted before squaring, so nothing cancels beyond the rounding of the weights
    themselves. A row without mass is at distance one.
    """
    root_p, root_q = np.exp(normalised(log_p) / 2), np.exp(normalised(log_q) / 2)
    gaps = root_p - root_q
    return np.where(root_p.any(axis=-1) & root_q.any(axis=-1), np.vecdot(gaps, gaps) / 2, 1.0)


def from_roots(root_p: Array, roots_q: Array, weights: Array) -> tuple[Any, Any]:
    """Return d^2 for each row of `roots_q`, and each point's influence on their weighted sum.

    The roots are those of normalised weights. A point's influence is the derivative with respect
    to the logarithm of its weight on both sides, as the delta method needs.
    """
    gaps, q = (root_p - roots_q) ** 2, roots_q**2
    twice, mass = row_sums(gaps, q)
    alive = (mass > 0) & (root_p.max() > 0)
    squared, weights = twice / 2, weights * alive
    influence = weights @ (gaps - squared[:, None] * (root_p**2 + q)) / 2
    return library_of(roots_q).where(alive, squared, 1.0), influence


def summed_estimate(squared: float, influence: np.ndarray, replicates: int) -> Estimate:
    """Find the error of d^2 from the points' influences, with what they may all have missed."""
    sums = influence.reshape(replicates, -1).sum(axis=1)
    estimate = Estimate(float(squared), replicates * float(np.var(sums, ddof=1)), replicates - 1)
    return estimate.allowing(2 * Tail.of(influence).unseen)


def influences(log_p: np.ndarray, log_q: np.ndarray) -> tuple[float, np.ndarray]:
    """Return d^2, and the influence of each point on it."""
    root_p, root_q = np.exp(normalised(log_p) / 2), np.exp(normalised(log_q) / 2)
    squared, influence = from_roots(root_p, root_q[None], np.ones(1))
    return squared.item(), influence


def with_comparison(distance: Distance, log_p: np.ndarray, log_q: np.ndarray) -> Distance:
    """Add the bounds and the other divergences that the same weights give."""
    squared = float(squared_distance(log_p, log_q))
    return distance.compared(compare(normalised(log_p), normalised(log_q)), squared)


def without_inner_floor(estimate: Estimate, left_out: np.ndarray) -> Estimate:
    """Apply the jackknife over groups of realisations, given d^2 with each group left out.

    A marginal likelihood from M realisations inflates d^2 by about E d_S^2 / M. The jackknife
    removes that term, and so can return a negative number.
    """
    groups = len(left_out)
    squared = estimate.squared + (groups - 1) * (estimate.squared - float(left_out.mean()))
    variance = (groups - 1) * float(np.var(left_out))
    return estimate._replace(squared=squared).with_variance(variance, groups - 1)


def pooled_weights(log_ratio: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return log weights of p and q on equally many draws from each, given log(q / p) + constant.

    The constant solves sum tanh(l / 2) = 0, for the log ratio l. That is the acceptance ratio
    method of Bennett (J. Comput. Phys. 22, 1976). `squared_distance` then gives the mean of
    tanh(l / 2) tanh(l / 4), whose terms are bounded however little the densities overlap.
    """
    finite = log_ratio[np.isfinite(log_ratio)]
    centred = log_ratio - (np.median(finite) if finite.size else 0)
    reach = _SATURATED + (np.ptp(finite) if finite.size else 0)

    def balance(shift: float) -> float:
        return float(np.sum(np.tanh((centred - shift) / 2)))

    if balance(-reach) * balance(reach) < 0:
        centred = centred - optimize.brentq(
            balance, -reach, reach, xtol=_ROOT_TOLERANCE, maxiter=_MOST_ITERATIONS
        )
    return -np.logaddexp(0, centred), -np.logaddexp(0, -centred)


def pooled_estimate(log_ratio: np.ndarray) -> Estimate:
    """Estimate d^2 and its jackknife error. Each row has equally many draws from each side."""

    def squared(blocks: np.ndarray) -> float:
        return float(squared_distance(*pooled_weights(blocks.ravel())))

    count = len(log_ratio)
    left_out = [squared(np.delete(log_ratio, block, axis=0)) for block in range(count)]
    return Estimate(squared(log_ratio), (count - 1) * float(np.var(left_out)), count - 1)


@dataclasses.dataclass(frozen=True)
class Tail:
    """A Pareto law P(X > x) ~ x^(-1 / index), fitted to the largest terms by Hill's estimator.

    The limits on its index follow Vehtari et al., "Pareto smoothed importance sampling" (2024).

    Attributes:
        unseen: what this law puts beyond the largest term, which a sum usually lacks.
        share: the share of the largest term in the sum of squares.
    """

    index: float
    unseen: float
    share: float

    @classmethod
    def of(cls, terms: np.ndarray) -> "Tail":
        sizes = np.abs(terms[terms != 0])
        if not sizes.size:
            return cls(0.0, 0.0, 0.0)
        count = min(_FITTED_TERMS, len(sizes), max(len(terms) // _FITTED_TERMS, _FEWEST_FITTED))
        top = np.sort(np.partition(sizes, -count)[-count:])
        index = float(np.mean(np.log(top) - np.log(top[0])))
        capped = min(index, _LARGEST_INDEX)
        unseen = float(top[-1] - top[0]) * capped / (1 - capped)
        return cls(index, unseen, 1 / float(np.sum((sizes / top[-1]) ** 2)))

    @property
    def is_light(self) -> bool:
        return self.index < _LIGHT_INDEX and self.share < _LARGEST_SHARE

    @property
    def is_usable(self) -> bool:
        return self.index < _USABLE_INDEX
