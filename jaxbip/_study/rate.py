"""Fit d ~ N^-rate to the sizes where it holds."""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

LARGEST_ASYMPTOTIC = 0.3  # beyond it d saturates: it cannot exceed one
_LARGEST_RELATIVE_ERROR = 0.25
_LARGEST_DRIFT = 1 / 3
_CURVATURE_ALLOWED = 0.02  # in log d, so that very precise distances may bend a little


class Rate(NamedTuple):
    value: float
    interval: tuple[float, float]
    fitted: np.ndarray


def fit_rate(
    sizes: np.ndarray, distance: np.ndarray, stderr: np.ndarray, resolved: np.ndarray
) -> Rate:
    """Weighted least squares of log d on log N; NaN unless two sizes qualify.

    The coarsest size is dropped for as long as a line does not fit. The 95% interval also covers
    the drift of the slope between neighbouring choices of sizes. If only two sizes remain and
    their slope differs widely from the one before, none is asymptotic.
    """
    usable = (
        resolved & (distance < LARGEST_ASYMPTOTIC) & (stderr < _LARGEST_RELATIVE_ERROR * distance)
    )
    chosen = np.flatnonzero(usable)[np.argsort(sizes[usable])]
    fitted = np.zeros(len(sizes), bool)
    if len(chosen) < 2:
        return Rate(math.nan, (math.nan, math.nan), fitted)

    def line(indices: np.ndarray) -> tuple[float, float, float]:
        """The rate, its standard error, and chi-squared."""
        weights = 1 / ((stderr[indices] / distance[indices]) ** 2 + _CURVATURE_ALLOWED**2)
        x, y = np.log(sizes[indices]), -np.log(distance[indices])
        x, y = x - np.average(x, weights=weights), y - np.average(y, weights=weights)
        slope = weights @ (x * y) / (weights @ x**2)
        return slope, (weights @ x**2) ** -0.5, weights @ (y - slope * x) ** 2

    def bends(indices: np.ndarray) -> bool:
        # It takes stronger evidence to fall back on two sizes, which cannot show a bend.
        level = 0.1 if len(indices) > 3 else 0.01
        return len(indices) > 2 and line(indices)[2] > special.chdtri(len(indices) - 2, level)

    before = chosen
    while bends(chosen):
        before, chosen = chosen[:2], chosen[1:]
    rate, error, misfit = line(chosen)
    drift = abs(line(chosen[1:] if len(chosen) > 2 else before)[0] - rate)
    if len(chosen) == 2 and drift > _LARGEST_DRIFT * abs(rate):
        return Rate(math.nan, (math.nan, math.nan), fitted)
    reach = 1.96 * error * math.sqrt(max(1, misfit / max(1, len(chosen) - 2))) + drift
    fitted[chosen] = True
    return Rate(float(rate), (float(rate - reach), float(rate + reach)), fitted)
