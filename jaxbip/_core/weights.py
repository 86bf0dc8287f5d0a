"""Importance weights on the host, by their logarithms."""

import numpy as np

# `flattened` lowers the power by this factor at a time. Nearer one keeps more of the weights'
# information, and takes more rounds.
_POWER_FACTOR = 0.7
_MOST_ROUNDS = 400  # the power is then 1e-62, so only weights of zero still stand out


def log_sum(terms: np.ndarray, axis: int = -1, keepdims: bool = False) -> np.ndarray:
    """log sum exp(terms) along an axis. It is several times faster than SciPy's on large tables."""
    peak = np.max(terms, axis=axis, keepdims=True, initial=-np.inf)
    peak = np.where(np.isfinite(peak), peak, 0)
    with np.errstate(divide="ignore"):
        total = peak + np.log(np.sum(np.exp(terms - peak), axis=axis, keepdims=True))
    return total if keepdims else np.squeeze(total, axis)


def failed_as_zero(logs: np.ndarray) -> np.ndarray:
    """Log weights with -inf in place of NaN."""
    return np.where(np.isnan(logs), -np.inf, logs)


def normalised(log_weights: np.ndarray) -> np.ndarray:
    """Log weights that sum to one along the last axis; a row without mass stays at -inf."""
    total = log_sum(log_weights, keepdims=True)
    return log_weights - np.where(np.isfinite(total), total, 0)


def effective_size(log_weights: np.ndarray) -> np.ndarray:
    """(sum w)^2 / sum w^2 along the last axis, and zero for a row without mass."""
    squares = np.sum(np.exp(2 * normalised(log_weights)), axis=-1)
    return np.divide(1, squares, out=np.zeros_like(squares), where=squares > 0)


def flattened(log_weights: np.ndarray, wanted: float) -> tuple[np.ndarray, bool]:
    """Normalised weights w^p with `wanted` effective ones, and whether the power p is still one."""
    for rounds in range(_MOST_ROUNDS):
        if effective_size(tempered := _POWER_FACTOR**rounds * log_weights) >= wanted:
            break
    return np.exp(normalised(tempered)), rounds == 0


def resampled(weights: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """As many indices as there are weights, in rising order, by systematic resampling."""
    sums = np.cumsum(weights)
    return np.searchsorted(sums / sums[-1], (np.arange(len(sums)) + generator.random()) / len(sums))
