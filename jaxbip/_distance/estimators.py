"""Estimates of d^2 from two densities on shared, weighted points.

Points come in equal, consecutive, independent replicates, whose scatter gives the error.
"""

from typing import Any

import numpy as np
from scipy import optimize

from .._core.weights import normalised
from .comparison import compare
from .result import Distance, Estimate


def squared_distances(
    log_p: np.ndarray, log_q: np.ndarray, replicates: int
) -> tuple[np.ndarray, np.ndarray]:
    """d^2 = sum (sqrt p - sqrt q)^2 / 2 for each row, and each replicate's influence on it.

    Roots are subtracted before squaring, so nothing cancels beyond the rounding of the weights
    themselves. A row without mass is at distance one.
    """
    return from_roots(np.exp(normalised(log_p) / 2), np.exp(normalised(log_q) / 2), replicates)


def from_roots(root_p: Any, root_q: Any, replicates: int) -> tuple[np.ndarray, np.ndarray]:
    root_p, root_q = np.broadcast_arrays(root_p, root_q)

    def by_replicate(roots: np.ndarray) -> np.ndarray:
        roots = roots.reshape(*roots.shape[:-1], replicates, -1)
        return np.einsum("...i,...i->...", roots, roots)

    gaps, p, q = by_replicate(root_p - root_q) / 2, by_replicate(root_p), by_replicate(root_q)
    squared, alive = gaps.sum(axis=-1), np.asarray(p.any(axis=-1) & q.any(axis=-1))
    influence = gaps - squared[..., None] * (p + q) / 2
    return np.where(alive, squared, 1.0), np.where(alive[..., None], influence, 0.0)


def influence_variance(influence: np.ndarray) -> float:
    return float(len(influence) * np.var(influence, ddof=1))


def weighted_estimate(log_p: np.ndarray, log_q: np.ndarray, replicates: int) -> Estimate:
    squared, influence = squared_distances(log_p, log_q, replicates)
    return Estimate(float(squared), influence_variance(influence), replicates - 1)


def with_comparison(distance: Distance, log_p: np.ndarray, log_q: np.ndarray) -> Distance:
    squared = float(squared_distances(log_p, log_q, 1)[0])
    return distance.compared(compare(normalised(log_p), normalised(log_q)), squared)


def without_inner_floor(estimate: Estimate, left_out: np.ndarray) -> Estimate:
    """Jackknife over groups of realisations, given d^2 with each group left out.

    A marginal likelihood from M realisations inflates d^2 by about E d_S^2 / M. The jackknife
    removes that term, and so can return a negative number.
    """
    groups = len(left_out)
    squared = estimate.squared + (groups - 1) * (estimate.squared - float(left_out.mean()))
    variance = (groups - 1) * float(np.var(left_out))
    return estimate._replace(squared=squared).with_variance(variance, groups - 1)


def pooled_weights(log_ratio: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Log weights of p and of q on equally many draws from each, given log(q / p) + constant.

    The constant solves sum tanh(l / 2) = 0. `squared_distances` then gives the mean of
    tanh(l / 2) tanh(l / 4), whose terms are bounded however little the densities overlap.
    """
    finite = log_ratio[np.isfinite(log_ratio)]
    centred = log_ratio - (np.median(finite) if finite.size else 0)
    reach = 50 + (np.ptp(finite) if finite.size else 0)

    def balance(shift: float) -> float:
        return float(np.sum(np.tanh((centred - shift) / 2)))

    if balance(-reach) * balance(reach) < 0:
        centred = centred - optimize.brentq(balance, -reach, reach, xtol=1e-18, maxiter=1000)
    return -np.logaddexp(0, centred), -np.logaddexp(0, -centred)


def pooled_estimate(log_ratio: np.ndarray) -> Estimate:
    """From `log_ratio` of shape (blocks, draws), each block holding equally many from each side."""

    def squared(blocks: np.ndarray) -> float:
        return float(squared_distances(*pooled_weights(blocks.ravel()), 1)[0])

    count = len(log_ratio)
    left_out = [squared(np.delete(log_ratio, block, axis=0)) for block in range(count)]
    return Estimate(squared(log_ratio), (count - 1) * float(np.var(left_out)), count - 1)
