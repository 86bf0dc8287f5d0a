"""Bounds on d^2 that ignore additive constants, and other divergences, from the same weights."""

from typing import Any, NamedTuple

import numpy as np

# Both bounds hold for a log ratio that is clipped at 4 or more. One failure cannot then void them.
_CLIP, _HUGE = 16.0, 1e300
_NEARLY_SYMMETRIC = 1e-10  # of J; below it the divergences are J / 2, and their sums cancel


class Comparison(NamedTuple):
    """Of an exact p and an approximate q: `kl` is KL(p | q), and `reverse_kl` is KL(q | p)."""

    lower_squared: Any
    upper_squared: Any
    total_variation: Any
    kl: Any
    reverse_kl: Any

    @classmethod
    def from_moments(cls, jeffreys: Any, spread: Any, *others: Any) -> "Comparison":
        """J^2 / (H (H + S)) <= d^2 <= J / 8, where H^2 = S^2 + J^2.

        J = E_q l - E_p l and S = sd_p l + sd_q l, for the log ratio l.
        """
        reach = np.hypot(spread, jeffreys)
        lower = jeffreys**2 / np.where(reach > 0, reach * (reach + spread), 1)
        return cls(lower, np.minimum(jeffreys / 8, 1), *others)


def compare(log_p: np.ndarray, log_q: np.ndarray, q: np.ndarray | None = None) -> Comparison:
    """From normalised log weights, for each row of `log_q`. A row without mass is disjoint."""
    p, q = np.exp(log_p), np.exp(log_q) if q is None else q
    ratio = np.maximum(log_q - np.maximum(log_p, -_HUGE), -_HUGE)
    kl, reverse = -(ratio @ p), np.vecdot(q, ratio)
    np.clip(ratio, -_CLIP, _CLIP, out=ratio)
    gaps = q - p
    jeffreys, mean = np.maximum(np.vecdot(gaps, ratio), 0), ratio @ p
    variation = np.abs(gaps, out=gaps).sum(axis=-1) / 2
    np.square(ratio, out=ratio)
    variances = ratio @ p - mean**2, np.vecdot(q, ratio) - (mean + jeffreys) ** 2
    spread = np.sqrt(np.maximum(variances, 0)).sum(axis=0)
    kl, reverse = (
        np.where(x > _HUGE**0.5, np.inf, np.where(np.abs(x) < _NEARLY_SYMMETRIC, jeffreys / 2, x))
        for x in (kl, reverse)
    )
    found, alive = Comparison.from_moments(jeffreys, spread, variation, kl, reverse), q.any(axis=-1)
    return Comparison(
        *(np.where(alive, x, dead) for x, dead in zip(found, (1, 1, 1, np.inf, np.inf)))
    )
