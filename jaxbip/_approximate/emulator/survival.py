"""Where a simulator fails, by logistic regression on its runs."""

from collections.abc import Callable

import numpy as np
from scipy import special

from .runs import Runs

_FOLDS = 4  # of the cross-validation, which tells a pattern of failures from chance
_EVIDENCE = 8.0  # in held-out log likelihood, which chance exceeds in about one case of e^8
_PENALTIES = 1.0, 1e-1, 1e-2, 1e-3  # on the coefficients' squares; a small one gives a sharp edge
_NEWTON_STEPS = 8  # at each penalty, from the solution at the one before
_LONGEST_STEP = 4.0  # in the RMS logit of the doubtful runs, beyond which Newton's model is poor

LogChance = Callable[[np.ndarray], np.ndarray]


def log_survival(runs: Runs, centre: np.ndarray, spread: np.ndarray) -> LogChance | None:
    """Return the log chance that a run succeeds, or None if the failures show no pattern.

    The logit is linear in the white inputs, or has their squares too, whichever predicts better.
    """
    succeeded, folds = ~runs.failed, np.arange(len(runs)) // 2 % _FOLDS  # mirror images together
    if succeeded.all():
        return None

    def features(points: np.ndarray, degree: int) -> np.ndarray:
        x = (points - centre) / spread
        return np.hstack([np.ones((len(x), 1)), x, x**2][: degree + 1])

    def held_out(degree: int) -> np.ndarray:
        x, total = features(runs.inputs, degree), np.zeros(len(_PENALTIES))
        for left in (folds == fold for fold in range(_FOLDS)):
            logits = _logistic_path(x[~left], succeeded[~left]) @ x[left].T
            total += special.log_expit(np.where(succeeded[left], logits, -logits)).sum(axis=1)
        return total

    scores = np.array([held_out(degree) for degree in range(3)])
    if scores.max() < scores[0].max() + _EVIDENCE:
        return None
    degree, penalty = divmod(int(scores.argmax()), len(_PENALTIES))
    coefficients = _logistic_path(features(runs.inputs, degree), succeeded)[penalty]
    return lambda points: special.log_expit(features(points, degree) @ coefficients)


def _logistic_path(x: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return a row of coefficients for each of the penalties."""
    coefficients, path = np.zeros(x.shape[1]), []
    for penalty in _PENALTIES:
        for _ in range(_NEWTON_STEPS):
            chances = special.expit(x @ coefficients)
            doubt = chances * (1 - chances)
            hessian = x.T @ (doubt[:, None] * x) + penalty * np.eye(x.shape[1])
            step = np.linalg.solve(hessian, x.T @ (labels - chances) - penalty * coefficients)
            length = np.sqrt(step @ hessian @ step / (doubt.sum() + penalty))
            coefficients = coefficients + step / max(1, length / _LONGEST_STEP)
        path.append(coefficients)
    return np.array(path)
