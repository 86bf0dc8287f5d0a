"""Rank-normalised R-hat and effective sample size.

Both take arrays of shape (chain, draw, ...) and split each chain in two. See Vehtari and others,
"Rank-normalization, folding, and localization: an improved R-hat" (2021).
"""

import numpy as np
from numpyro import diagnostics
from scipy import special, stats

FEWEST_DRAWS = 4  # each half of a chain needs a variance
SEGMENT = 16  # successive draws of one lane in a chain of several; stored results rely on it


def in_turns(draws: np.ndarray, lanes: int, unit: int = SEGMENT) -> np.ndarray:
    """Join each group of `lanes` rows into one chain, to which they give `unit` draws in turn."""
    if lanes == 1:
        return draws
    count, rest = len(draws) // lanes, draws.shape[2:]
    return draws.reshape(count, lanes, -1, unit, *rest).swapaxes(1, 2).reshape(count, -1, *rest)


def by_lane(draws: np.ndarray, lanes: int) -> np.ndarray:
    """Reorder chains whose lanes take turns, so that each lane's draws are together.

    Lanes are independent, so the autocorrelations of the result are those within a lane, however
    short it is. Its R-hat compares groups of lanes, as in Margossian and others, "Nested R-hat:
    assessing the convergence of Markov chain Monte Carlo when running many short chains" (2024).
    """
    if lanes == 1:
        return draws
    return draws[:, np.argsort(np.arange(draws.shape[1]) // SEGMENT % lanes, kind="stable")]


def r_hat(draws: np.ndarray) -> np.ndarray:
    """The larger of the R-hats of the ranks and of the ranks of |draw - median|.

    It is NaN for a quantity that never moved. One with two values may have only the first.
    """
    halves = _halves(draws)
    folded = np.abs(halves - np.median(halves, axis=(0, 1)))
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.fmax(*(diagnostics.gelman_rubin(_normal_scores(x)) for x in (halves, folded)))


def bulk_ess(draws: np.ndarray) -> np.ndarray:
    """The effective sample size of the ranks; zero for a quantity that never moved."""
    scores = _normal_scores(_halves(draws))
    total = scores.shape[0] * scores.shape[1]
    with np.errstate(invalid="ignore", divide="ignore"):
        time = total / np.asarray(diagnostics.effective_sample_size(scores))
    return np.nan_to_num(total / np.maximum(time, 1 / np.log10(total)))


def _halves(draws: np.ndarray) -> np.ndarray:
    half = draws.shape[1] // 2
    return np.concatenate([draws[:, :half], draws[:, -half:]])


def _normal_scores(draws: np.ndarray) -> np.ndarray:
    pooled = draws.reshape(-1, *draws.shape[2:])
    ranks = stats.rankdata(pooled, axis=0).reshape(draws.shape)
    # Blom's offsets, as in the paper.
    return special.ndtri((ranks - 3 / 8) / (len(pooled) + 1 / 4))
