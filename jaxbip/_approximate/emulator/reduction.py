"""Fit a `ReducedProcess` on the host: find the directions that matter, and their length scales.

The directions are the eigenvectors of the mean of J' J, where J is the Jacobian of what the trend
leaves, in units of the noise. That is an active subspace (Constantine, Dow and Wang, 2014). The
runs give no Jacobians, so each fit supplies those for the next. The error in predicting each run
from the others chooses among the fits, and sets the variance.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from .process import LEAST_NUGGET, NEGLIGIBLE
from .reduced import ReducedProcess

_MOST_COMPONENTS = 256  # of what the trend leaves; each adds to the cost of every prediction
_TUNING_RUNS = 448  # a trial fit to this many takes a hundredth of a second
_ANCHORS = 256  # the variance then costs about as much as the mean
_RUNS_PER_UNKNOWN = 4  # at least, for either, so that the trend leaves most of them free
_JACOBIANS = 96  # their mean needs no great accuracy
_POWERS = 0.5, 0.25  # of the eigenvalues, as inverse lengths; the second trusts them less
_PROGRESS = 0.7  # a refit that leaves more than this share of the squared error is the last
_MOST_REFITS = 8  # for each power; they seldom make progress for so long
_IGNORED_SHARE = 0.01  # of the squared error, that the ignored directions may add
_SCALES = 2.0 ** np.arange(-5, 4)  # the runs' RMS radius in lengths: from a polynomial to bumps
_NUGGETS = 7  # from the least to one, evenly in the logarithm
_FIRST_SETTING = 3, 1  # indices of a scale and a nugget that suit a smooth model


def correlations(smoothness: float, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the correlations k between rows, and the s with which dk / da = s (b - a).

    Unlike `process.correlation`, it takes the distances from one product of matrices.
    """
    ones, half = np.ones((len(a), 1)), np.sum(b**2, axis=1, keepdims=True) / 2
    left = np.hstack([a, np.sum(a**2, axis=1, keepdims=True) / 2, ones])
    exponent = left @ np.hstack([b, -np.ones_like(half), -half]).T  # -|a - b|^2 / 2
    if math.isinf(smoothness):
        return (np.exp(exponent, out=exponent),) * 2
    r = np.sqrt(np.maximum(-4 * smoothness * exponent, 0))
    decay = np.exp(-r)
    first = (1 + r) * decay
    return (first, 3 * decay) if smoothness < 2 else (first + r**2 / 3 * decay, 5 / 3 * first)


class _Kriging(NamedTuple):
    """One fit. `projection` takes standardised inputs to units of the length scales."""

    error: float  # the mean square of the scores' leave-one-out errors, summed over components
    projection: np.ndarray
    smoothness: float
    nugget: float
    inverse_root: np.ndarray
    trend_axes: np.ndarray
    trend_root: np.ndarray
    weights: np.ndarray
    trend: np.ndarray
    precisions: np.ndarray  # one over the variance of each run, given the others


def fit_reduced(
    inputs: np.ndarray,
    outputs: np.ndarray,
    units: np.ndarray,
    smoothnesses: list[float],
    rounding: float,
) -> ReducedProcess:
    """Fit a process to runs that span the inputs, for evaluation with this relative `rounding`.

    Its arrays are NumPy's, in double precision.
    """
    count, size = inputs.shape
    origin, spread, centre = inputs.mean(axis=0), inputs.std(axis=0), outputs.mean(axis=0)
    x = (inputs - origin) / spread
    slopes = np.linalg.lstsq(x, outputs - centre)[0]
    scores, sizes, axes = np.linalg.svd((outputs - centre - x @ slopes) / units, False)
    rank = min(_MOST_COMPONENTS, int(np.sum(sizes > NEGLIGIBLE * math.sqrt(count))))
    scores = scores[:, :rank] * sizes[:rank]
    nuggets = np.geomspace(LEAST_NUGGET * rounding * count, 1, _NUGGETS)
    if rank:
        rows = _spanning_rows(x, _TUNING_RUNS)
        fit = _tuned(x[rows], scores[rows], smoothnesses, nuggets)
        setting = fit.projection, fit.smoothness, fit.nugget
        fit = fit if len(rows) == count else _kriging(x, scores, *setting)
        loadings = axes[:rank] * units
    else:  # The trend leaves nothing, which one component of no amplitude stands for.
        scores, setting = np.zeros((count, 1)), (np.zeros((size, 1)), smoothnesses[-1], 1.0)
        fit, loadings = _kriging(x, scores, *setting), np.zeros((1, len(centre)))
    rows = _spanning_rows(x, _ANCHORS)
    anchored, z = _kriging(x[rows], scores[rows], *setting), x @ fit.projection
    variances = _variances(anchored, x, rows)
    errors, trend = fit.weights / fit.precisions[:, None], fit.trend @ loadings
    amplitudes = np.sqrt(np.mean(errors**2 / variances[:, None], axis=0)) if rank else np.ones(1)
    fields: dict[str, Any] = {
        "origin": origin,
        "spread": spread,
        "directions": fit.projection / spread[:, None],
        "centre": centre + trend[0],
        "slopes": (slopes + trend[1:]) / spread[:, None],
        "loadings": amplitudes[:, None] * loadings,
        "smoothness": np.asarray(fit.smoothness),
        "nugget": np.asarray(fit.nugget),
        "inputs": z,
        "weights": fit.weights / amplitudes,
        "errors": errors / amplitudes,
        "variances": variances,
        "anchors": z[rows],
        "inverse_root": anchored.inverse_root,
        "trend_axes": anchored.trend_axes,
        "trend_root": anchored.trend_root / np.r_[1, spread][:, None],
    }
    return ReducedProcess(**fields)


def _spanning_rows(x: np.ndarray, count: int) -> np.ndarray:
    """Choose so many runs, or more if the trend needs them. A stride could alias with a grid."""
    count = min(len(x), max(count, _RUNS_PER_UNKNOWN * x.shape[1]))
    return np.sort(np.random.default_rng(0).permutation(len(x))[:count])


def _kriging(
    x: np.ndarray, scores: np.ndarray, projection: np.ndarray, smoothness: float, nugget: float
) -> _Kriging:
    matrix = correlations(smoothness, x @ projection, x @ projection)[0]
    np.fill_diagonal(matrix, 1 + nugget)
    root = linalg.cholesky(matrix.T, lower=True, overwrite_a=True, check_finite=False)
    inverse = linalg.lapack.dtrtri(root, lower=True, overwrite_c=True)[0]
    axes, triangle = np.linalg.qr(inverse @ np.c_[np.ones(len(x)), x])
    white, trend_root = inverse @ scores, np.linalg.inv(triangle)
    trend = axes.T @ white
    weights = inverse.T @ (white - axes @ trend)
    precisions = np.sum((inverse - axes @ (axes.T @ inverse)) ** 2, axis=0)
    error = np.sum((weights / precisions[:, None]) ** 2) / len(x)
    parts = inverse, axes, trend_root, weights, trend_root @ trend, precisions
    return _Kriging(error, projection, smoothness, nugget, *parts)


def _variances(anchored: _Kriging, x: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the variance at each run, given the anchors in `rows` other than itself."""
    z = x @ anchored.projection
    explained = correlations(anchored.smoothness, z, z[rows])[0] @ anchored.inverse_root.T
    of_trend = np.c_[np.ones(len(x)), x] @ anchored.trend_root - explained @ anchored.trend_axes
    variances = np.maximum(1 - np.sum(explained**2, axis=1), 0) + np.sum(of_trend**2, axis=1)
    variances += anchored.nugget
    variances[rows] = 1 / anchored.precisions
    return variances


def _tuned(
    x: np.ndarray, scores: np.ndarray, smoothnesses: list[float], nuggets: np.ndarray
) -> _Kriging:
    """Start with all inputs alike, improve the directions, and then try the other smoothnesses."""
    setting = _FIRST_SETTING

    def best_for(directions: np.ndarray, smoothness: float) -> _Kriging:
        """Walk downhill on the grid of scales and nuggets, from where the last walk ended."""
        nonlocal setting
        unit = directions / np.sqrt(np.sum((x @ directions) ** 2) / len(x))

        @functools.cache
        def at(place: tuple[int, int]) -> _Kriging:
            return _kriging(x, scores, _SCALES[place[0]] * unit, smoothness, nuggets[place[1]])

        while True:
            i, j = setting
            near = [(i, j), (i - 1, j), (i + 1, j), (i, j - 1), (i, j + 1)]
            near = [(a, b) for a, b in near if 0 <= a < len(_SCALES) and 0 <= b < len(nuggets)]
            if (setting := min(near, key=lambda place: at(place).error)) == (i, j):
                return at(setting)

    def better(a: _Kriging, b: _Kriging) -> _Kriging:
        return a if a.error <= b.error else b

    best = best_for(np.eye(x.shape[1]), smoothnesses[-1])
    for power in _POWERS:
        for _ in range(_MOST_REFITS):
            before = best.error
            best = better(best, best_for(_active_directions(x, best, power), best.smoothness))
            if best.error > _PROGRESS * before:
                break
    for smoothness in smoothnesses[:-1]:
        best = better(best, best_for(best.projection, smoothness))
    return best


def _active_directions(x: np.ndarray, fit: _Kriging, power: float) -> np.ndarray:
    """Return the eigenvectors that matter, weakest first, times their eigenvalues to this power.

    By Poincare's inequality, an eigenvalue times the runs' variance along its vector bounds the
    squared error of ignoring that direction.
    """
    z, weights = x @ fit.projection, fit.weights
    at = z[np.linspace(0, len(z) - 1, min(len(z), _JACOBIANS)).astype(int)]
    slopes = correlations(fit.smoothness, at, z)[1]
    jacobians = np.array([(slopes * (b - a[:, None])) @ weights for a, b in zip(at.T, z.T)])
    jacobians -= jacobians.mean(axis=1, keepdims=True)  # the trend takes that part
    flat = fit.projection @ jacobians.reshape(len(jacobians), -1)
    values, vectors = np.linalg.eigh(flat @ flat.T / len(at))
    values = np.maximum(values, np.finfo(float).tiny)
    effects = values * np.var(x @ vectors, axis=0)
    order = np.argsort(effects)
    ignored = np.searchsorted(np.cumsum(effects[order]), _IGNORED_SHARE * fit.error)
    kept = order[min(int(ignored), len(order) - 1) :]
    return vectors[:, kept] * (values[kept] / values[kept].max()) ** power
