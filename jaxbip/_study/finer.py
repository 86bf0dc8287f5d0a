"""A finer size in the place of the exact problem, and what its own error does to a study."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from .._distance.result import Distance
from .level import Level
from .rate import fit_rate

FINER = 4  # times the size stands in for the exact problem; at rate 1/2 it has half the error
_SLOWEST_RATE = 0.5  # that is assumed of the marginal distance
_ROUNDS = 8  # between the error and the rate; each gains a factor of two or more


def with_error_of_finer(sizes: np.ndarray, levels: Sequence[Level]) -> list[Level]:
    """Turn distances from the marginal posterior of `FINER` times the largest size into true ones.

    If the marginal distance is c N^-r, the largest size N lies d = c N^-r - e from the stand-in,
    whose own error is e = d / (FINER^r - 1). Each marginal distance gains that e, for the rate
    that fits the results. By the triangle inequality, all intervals widen by the upper limit of e.
    """
    marginals = [level.marginal for level in levels]
    distance, stderr, is_resolved = (
        np.array([getattr(x, name) for x in marginals])
        for name in ("distance", "stderr", "resolved")
    )
    error, slowest = 0.0, _SLOWEST_RATE
    for _ in range(_ROUNDS):
        rate = fit_rate(sizes, distance + error, stderr, is_resolved)
        if not rate.value >= _SLOWEST_RATE:
            error, slowest = 0.0, _SLOWEST_RATE
            break
        last = np.argmax(sizes * rate.fitted)
        error = distance[last] / ((FINER * sizes.max() / sizes[last]) ** rate.value - 1)
        slowest = max(rate.interval[0], _SLOWEST_RATE)
    limit = max(error, marginals[np.argmax(sizes)].interval[1] / (FINER**slowest - 1))
    return [
        level._replace(
            sample=_widened(level.sample, error * (level.sample is level.marginal), limit),
            marginal=_widened(level.marginal, error, limit),
            average=_widened(level.average, error * (level.average is level.marginal), limit),
        )
        for level in levels
    ]


def _widened(found: Distance, error: float, limit: float) -> Distance:
    low, lower = (max(0.0, x - limit) for x in (found.interval[0], found.lower))
    high, upper = (min(1.0, x + limit) for x in (found.interval[1], found.upper))
    distance = min(1.0, found.distance + error) if found.resolved else high
    stderr = math.hypot(found.stderr, (limit - error) / 2)
    return dataclasses.replace(
        found, distance=distance, stderr=stderr, interval=(low, high), lower=lower, upper=upper
    )
