"""Fit d ~ N^-rate to the sizes where it holds."""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

LARGEST_ASYMPTOTIC = 0.3  # beyond it d saturates: it cannot exceed one
_LARGEST_RELATIVE_ERROR = 0.25
_CURVATURE_ALLOWED = 0.02  # in log d, so that very precise distances may bend a little


class Rate(NamedTuple):
    value: float
    interval: tuple[float, float]
    fitted: np.ndarray


def fit_rate(
    sizes: np.ndarray, distance: np.ndarray, stderr: np.ndarray, resolved: np.ndarray
) -> Rate:
    """Weighted least squares of log d on log N; NaN unless two sizes qualify.

    The coarsest size is dropped for as long as more than three remain and a line does not fit
    them. The 95% interval also covers the change in slope from dropping one more.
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

    while len(chosen) > 3 and line(chosen)[2] > special.chdtri(len(chosen) - 2, 0.1):
        chosen = chosen[1:]
    rate, error, misfit = line(chosen)
    reach = 1.96 * error
    if len(chosen) > 2:
        reach = reach * math.sqrt(max(1, misfit / (len(chosen) - 2))) + abs(
            line(chosen[1:])[0] - rate
        )
    fitted[chosen] = True
    return Rate(float(rate), (float(rate - reach), float(rate + reach)), fitted)
