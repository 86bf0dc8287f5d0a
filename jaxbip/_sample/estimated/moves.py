"""Pseudo-marginal Metropolis steps for a batch of lanes, on the host."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from ..._core.weights import failed_as_zero, normalised
from ..mixture import Mixture
from .estimates import Estimates

RIGHT_ANGLE = math.pi / 2
_OTHER_SHARE = 0.1  # of the steps are independent draws, to change modes, and as many are short
_SHORT = 0.25  # of the usual angle; such steps leave a tail that the proposal underrates
_IMPLAUSIBLE = 3.0  # and one for each unknown, in log proposal density, under that of a usual lane


class Walkers(NamedTuple):
    """Where each lane is, the raw keys of its estimate, and the two terms of its log density."""

    points: np.ndarray
    seeds: np.ndarray
    log_prior: np.ndarray
    log_estimate: np.ndarray

    @classmethod
    def at(
        cls, estimates: Estimates, points: np.ndarray, generator: np.random.Generator
    ) -> "Walkers":
        seeds = estimates.seeds(generator, len(points))
        return cls(points, seeds, *estimates(points, seeds))

    @property
    def failed(self) -> np.ndarray:
        """Whether the estimate is zero or unknown at a point that the prior allows."""
        return np.isfinite(self.log_prior) & ~np.isfinite(self.log_estimate)

    def take(self, rows: np.ndarray) -> "Walkers":
        return Walkers(*(x[rows] for x in self))


class Outcome(NamedTuple):
    """For each lane: its chance of moving, that times its squared step, and whether it failed.

    The step is scaled so that the mean is one if successive points are independent.
    """

    chance: np.ndarray
    jump: np.ndarray
    failed: np.ndarray


@dataclasses.dataclass(frozen=True)
class Move:
    """A step that is reversible for the `proposal`, on an estimate that is kept until it moves.

    Its target is exactly the marginal posterior (Andrieu and Roberts, 2009).

    Attributes:
        angle: of most steps; see `Mixture.rotated`.
        refreshed: the chance that a realisation is drawn again. Keeping some correlates the
            successive estimates, as in Tran and others, "The block pseudo-marginal sampler" (2016).
    """

    estimates: Estimates
    proposal: Mixture
    angle: float = RIGHT_ANGLE
    refreshed: float = 1.0

    def __call__(
        self, lanes: Walkers, generator: np.random.Generator, power: float = 1.0
    ) -> tuple[Walkers, Outcome]:
        """Take one step, on the prior times the estimate to this `power`."""
        count, kinds = len(lanes.points), [RIGHT_ANGLE, _SHORT * self.angle, self.angle]
        angles = np.take(kinds, (generator.random(count) / _OTHER_SHARE).astype(int), mode="clip")
        points = self.proposal.rotated(lanes.points, angles, generator)
        seeds = self.estimates.seeds(generator, count)
        kept = generator.random((*seeds.shape[:-1], 1)) >= self.refreshed
        both, logs = self._weighed(lanes, points, np.where(kept, lanes.seeds, seeds), power)
        with np.errstate(invalid="ignore"):
            chance = np.exp(np.minimum(failed_as_zero(logs[count:] - logs[:count]), 0))
        ends = both.take(np.arange(count) + count * (generator.random(count) < chance))
        return ends, Outcome(chance, chance * (1 - np.cos(angles)), both.failed[count:])

    @property
    def is_independent(self) -> bool:
        """Whether most proposals owe nothing to the lanes, so that `resampled` does better."""
        return self.angle == RIGHT_ANGLE and self.refreshed == 1

    def resampled(
        self, lanes: Walkers, proposals: int, draws: int, generator: np.random.Generator
    ) -> tuple[Walkers, np.ndarray, np.ndarray]:
        """Pool each lane with so many independent `proposals`, and resample `draws` from the pool.

        In equilibrium each draw has the exact posterior (Andrieu, Doucet and Holenstein, 2010).
        It takes about half the proposals that Metropolis steps do, as none of them is rejected.
        Return the last draw of each lane, all their points, and how many proposals failed.
        """
        count, size = lanes.points.shape
        anywhere = np.zeros((proposals * count, size))
        points = self.proposal.rotated(anywhere, np.full(len(anywhere), RIGHT_ANGLE), generator)
        pool, logs = self._weighed(lanes, points, self.estimates.seeds(generator, len(points)), 1)
        weights = np.exp(normalised(logs.reshape(-1, count).T))
        weights[:, 0] += ~weights.any(axis=1)  # a lane without an estimate above zero stays
        # Copies stay together, for the diagnostics. The shift gives every draw the same law.
        marks = (np.arange(draws) / draws + generator.random((count, 1))) % 1
        sums = np.cumsum(weights, axis=1)
        chosen = np.array([np.searchsorted(x, x[-1] * own, "right") for x, own in zip(sums, marks)])
        rows = chosen * count + np.arange(count)[:, None]
        failed = pool.failed[count:].reshape(-1, count).sum(axis=0)
        return pool.take(rows[:, -1]), pool.points[rows], failed

    def _weighed(
        self, lanes: Walkers, points: np.ndarray, seeds: np.ndarray, power: float
    ) -> tuple[Walkers, np.ndarray]:
        """Append new points to the lanes. Also return their log densities over the proposal's."""
        new, count = Walkers(points, seeds, *self.estimates(points, seeds)), len(lanes.points)
        both = Walkers(*map(np.concatenate, zip(lanes, new)))
        log_proposal = self.proposal.log_density(both.points)
        if power == 1:
            least = np.median(log_proposal[:count]) - _IMPLAUSIBLE - points.shape[1]
            is_unknown = np.isnan(new.log_estimate) & (log_proposal[count:] > least)
            self.estimates.require_known(points, is_unknown)
        return both, failed_as_zero(both.log_prior + power * both.log_estimate - log_proposal)
