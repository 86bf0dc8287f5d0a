"""Warm-up for lanes: one step size, trajectory length and metric, adapted across all of them.

A segment of a hundred lanes measures the acceptance and the autocorrelations so well that a few
rounds do the work of hundreds of updates from one chain. As in ChEES (Hoffman, Radul and Sountsov,
2021), the length follows how fast the coordinates and their sizes decorrelate.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from .diagnostics import SEGMENT
from .lanes import Segment, Tuning

_QUARTER_TURN = math.pi / 2  # a trajectory this long gives an independent draw from N(0, I)
_STEP_FACTORS = 0.4, 1.4  # of one round; the law that they come from holds only for stable steps
_CAUTION = 0.6  # times a step that diverged, which later ones do not exceed
_ACCEPTANCE_SLACK = 0.05  # by which a tuned step may miss its target
_SLOW = 0.6  # an autocorrelation above which longer trajectories are tried
_TOO_SLOW = 0.85  # one with which a draw is worth under a twelfth of an independent one
_GROWTH = 1.6  # of the length in one round
_MOST_STEPS = 256  # of a trajectory; a target that needs more needs lengths that vary with place
_RELAXATIONS = 20  # autocorrelation times in warm-up; the tails fill more slowly than the bulk
_FEWEST_ROUNDS = 3  # one to leave the starts, one to fit the metric, and one to check it
SHORTEST_WARMUP = _FEWEST_ROUNDS * SEGMENT
_NOTABLE_FRAME = 0.01  # a share of the draws; too few lanes visit a rarer frame to judge its jumps
_LARGEST_DRIFT = 4.0  # standard errors between two rounds, in any coordinate's mean or size
_FALSE_DRIFT = 0.05  # with few lanes, the chance that noise prolongs warm-up by a round
_LARGEST_KURTOSIS = 25.0  # a curved ridge stays under it, and a t law with three degrees does not
_MOST_DIVERGENT = 2e-3  # of transitions; more show a region that the step is too long for


class Verdict(NamedTuple):
    """Whether warm-up may end, and whether lanes suit the target."""

    settled: bool
    suitable: bool


class Adaptation:
    """The present `tuning`, which `update` improves from each segment of warm-up."""

    def __init__(self, tuning: Tuning, target_acceptance: float, few_lanes: bool = False):
        """With `few_lanes`, the worst of many coordinates is largely noise, and is judged so."""
        self.tuning, self.target, self._few_lanes = tuning, target_acceptance, few_lanes
        self._length, self._relaxations, self._rounds = _QUARTER_TURN, 0.0, 0
        self._longest_step = math.inf
        self._segments: list[Segment] = []

    @staticmethod
    def first_steps(dimension: int) -> tuple[float, int]:
        """The size and number of steps for N(0, I), whose error in energy grows like d step^4."""
        steps = math.ceil(_QUARTER_TURN * dimension**0.25 / 0.8)
        return _QUARTER_TURN / steps, steps

    def update(self, segment: Segment) -> Verdict:
        """Judge the tuning that made this segment, and change it unless it has settled."""
        frames, size, steps = self.tuning
        self._rounds += 1
        self._segments = [*self._segments, segment][-max(1, self._rounds // 2) - 1 :]
        acceptance, features = float(segment.acceptance.mean()), self._features(segment)
        local, members = np.split(features, [2 * frames.dimension], axis=-1)
        within = _autocorrelation(local, 0.0)
        correlation = max(within, _autocorrelation(members, _NOTABLE_FRAME))
        self._relaxations += SEGMENT * (1 - correlation)
        stable = segment.divergences.mean() <= _MOST_DIVERGENT
        tuned = stable and acceptance > self.target - _ACCEPTANCE_SLACK
        if self._few_lanes:  # sizes stay correlated by a half at any length, which is near _SLOW
            within = _autocorrelation(local[..., : frames.dimension], 0.0)
        lengthens = tuned and self._rounds > 1 and within > _SLOW and steps < _MOST_STEPS
        waited = self._rounds >= _FEWEST_ROUNDS and self._relaxations >= _RELAXATIONS
        if tuned and waited and not lengthens and not self._drifts(features):
            return Verdict(True, self._is_suitable(segment, correlation))

        # The acceptance is 2 Phi(-c step^2) (Beskos et al., 2013).
        errors = special.ndtri(np.clip([self.target, acceptance], 1e-3, 0.999) / 2)
        if not stable and self._rounds > 1:  # the first round has the worst starts and metric
            self._longest_step = _CAUTION * size
        size *= float(np.clip(np.sqrt(errors[0] / errors[1]), *_STEP_FACTORS))
        size = min(size, self._longest_step)
        self._length *= _GROWTH if lengthens else 1
        steps = min(math.ceil(self._length / size), _MOST_STEPS)
        later = self._segments[self._rounds == 2 :]  # the first is still near the starts
        labels, points = (np.hstack([x[i] for x in later]) for i in range(2))
        self.tuning = Tuning(
            frames.refitted(labels, points), min(size, self._length / steps), steps
        )
        return Verdict(False, steps < _MOST_STEPS)

    def _features(self, segment: Segment) -> np.ndarray:
        """Each draw's coordinates in its frame, their sizes, and which frame that is."""
        frames, local = self.tuning.frames, np.empty(segment.points.shape)
        for label in range(frames.count):
            own = segment.labels == label
            local[own] = frames.to_local(label, segment.points[own])
        members = segment.labels[..., None] == np.arange(frames.count)
        return np.concatenate([local, np.abs(local), members], axis=-1)

    def _drifts(self, features: np.ndarray) -> bool:
        """Lanes are independent, so their own changes give the error of the mean change."""
        changes = features.mean(axis=1) - self._features(self._segments[-2]).mean(axis=1)
        errors = changes.std(axis=0) / math.sqrt(len(changes))
        by_chance = -special.stdtrit(len(changes) - 1, _FALSE_DRIFT / (2 * len(errors)))
        largest = by_chance if self._few_lanes else _LARGEST_DRIFT
        return bool(np.any(np.abs(changes.mean(axis=0)) > largest * errors))

    def _is_suitable(self, segment: Segment, correlation: float) -> bool:
        size = segment.points.shape[-1]
        local = np.hstack([self._features(x)[..., :size] for x in self._segments[-2:]])
        local = local - local.mean(axis=(0, 1))
        kurtosis = np.mean(local**4, axis=(0, 1)) / np.mean(local**2, axis=(0, 1)) ** 2
        return bool(correlation < _TOO_SLOW and kurtosis.max() < _LARGEST_KURTOSIS)


def _autocorrelation(features: np.ndarray, least_variance: float) -> float:
    """The largest correlation of a feature between successive draws, about its pooled mean."""
    variance, jumps = features.var(axis=(0, 1)), np.mean(np.diff(features, axis=1) ** 2, (0, 1))
    judged = variance > least_variance
    return float(1 - np.min(jumps[judged] / variance[judged], initial=2) / 2)
