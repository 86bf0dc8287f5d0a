"""Pseudo-marginal Metropolis steps for a batch of lanes, on the host."""

import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np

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
        seeds = np.where(kept, lanes.seeds, seeds)
        proposed = Walkers(points, seeds, *self.estimates(points, seeds))
        old, new = self.proposal.log_density(np.vstack([lanes.points, points])).reshape(2, -1)
        if power == 1:
            is_plausible = new > np.median(old) - _IMPLAUSIBLE - points.shape[1]
            self.estimates.require_known(points, np.isnan(proposed.log_estimate) & is_plausible)
        before, after = (x.log_prior + power * x.log_estimate for x in (lanes, proposed))
        with np.errstate(invalid="ignore"):
            gain = after - new - np.where(np.isnan(before), -np.inf, before - old)
        chance = np.exp(np.minimum(np.nan_to_num(gain, nan=-np.inf), 0))
        moves = generator.random(count) < chance
        ends = jax.tree.map(lambda a, b: np.where(moves, a.T, b.T).T, proposed, lanes)
        failed = ~np.isfinite(proposed.log_estimate) & np.isfinite(proposed.log_prior)
        return ends, Outcome(chance, chance * (1 - np.cos(angles)), failed)
