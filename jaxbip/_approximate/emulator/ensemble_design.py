"""The design for tens of unknowns: Kalman rounds, then draws of the emulated posterior.

Calibrating first and emulating afterwards is the scheme of Cleary, Garbuno-Inigo, Lan, Schneider
and Stuart, "Calibrate, emulate, sample" (2021). Here the emulator also chooses the later rounds.
"""

import math

import numpy as np

from ..._problem.problem import InverseProblem
from .fit import MOST_RUNS, fitted, is_reducible
from .kalman import Replay, kalman_rounds, too_few_successes
from .process import SMOOTHNESS
from .reduced import ReducedProcess
from .runs import Runs
from .surrogate import Surrogate
from .survival import log_survival

MOST_UNKNOWNS = 256  # the most runs that an emulator takes are then only five Kalman rounds

_GROWTH = 0.5  # a later round adds this share to the runs, so that the fits number only a few
_LANES = 96  # they only propose inputs, so rough mixing is enough
_WARMUP = 3  # stages, likewise
_JITTER = 0.02  # of the members' spread, too little to take one out of a curved posterior
_SMOOTHNESSES = [SMOOTHNESS["matern52"], SMOOTHNESS["squared-exponential"]]


class EnsembleDesign:
    """The function from the runs so far to the next inputs, which do not depend on the budget.

    `given` counts runs from elsewhere, which come first.
    """

    def __init__(self, problem: InverseProblem, members: int, seed: list[int], given: int = 0):
        self.problem, self.seed = problem, seed
        self.kalman = Replay(kalman_rounds(problem, members, np.random.default_rng(seed), given))

    def __call__(self, made: Runs) -> np.ndarray:
        if len(members := self.kalman(made)):
            return members
        *_, first, last = self._ends(len(made) + 1)
        generator = np.random.default_rng([*self.seed, first])
        surrogate = surrogate_of(self.problem, made[:first])
        draws = math.ceil((last - first) / _LANES)
        points = surrogate.chains(_LANES, draws, _WARMUP, generator).swapaxes(0, 1)
        # A chain that stayed put would spend a run on a point that is known already.
        points = points.reshape(-1, made.inputs.shape[1])[: last - first]
        points += _JITTER * (points[generator.permutation(len(points))] - points.mean(axis=0))
        return points[len(made) - first :]

    def rounds(self, made: Runs) -> int:
        """Count the rounds that these runs took."""
        if len(self.kalman(made)):
            return self.kalman.count + (len(made) > self.kalman.start)
        return self.kalman.count + len(self._ends(len(made))) - 1

    def _ends(self, count: int) -> list[int]:
        """Return where the Kalman rounds end, and the later ones up to so many runs."""
        ends = [self.kalman.start]
        while ends[-1] < count:
            ends.append(ends[-1] + math.ceil(_GROWTH * ends[-1]))
        return ends


def surrogate_of(problem: InverseProblem, made: Runs) -> Surrogate:
    """Fit a process to the latest runs that an emulator can take, and learn where runs fail."""
    latest = made[-MOST_RUNS:]
    if not is_reducible(latest):
        raise too_few_successes(problem, latest)
    law, used, _ = fitted(problem, latest, False, _SMOOTHNESSES, True, np.finfo(float).eps)
    process, runs = law.process, latest[used]
    assert isinstance(process, ReducedProcess)
    survival = log_survival(latest, runs.inputs.mean(axis=0), runs.inputs.std(axis=0))
    return Surrogate(problem, process, runs, survival)
