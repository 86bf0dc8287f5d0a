"""Find an estimated posterior by tempering from the prior, and tune the steps and the estimates.

The tempering is that of Duan and Fulop, "Density-tempered marginalized sequential Monte Carlo
samplers" (2015). Its result only shapes proposals and starts, so all keys share it.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from scipy import special

from ..._core.module import remembered, replaced
from ..._core.weights import failed_as_zero, resampled
from ..._problem.problem import InverseProblem
from ..._problem.random_problem import RandomProblem
from ..._runtime.resources import power_of_two_above
from ..mixture import Mixture
from ..smc import MOST_TEMPERATURES, next_rise
from .estimates import Estimates, Noise
from .moves import RIGHT_ANGLE, Move, Walkers

_FEWEST_WALKERS, _WALKERS_PER_UNKNOWN = 256, 32  # enough to fit a covariance, and to keep modes
_FEWEST_ALIVE = 1 / 8  # of the walkers must start with an estimate above zero
_MOST_BATCHES = 64  # of draws from the prior that are searched for them
_STAGE_JUMPS, _LAST_JUMPS = 0.6, 2.0  # sums of `Outcome.jump`; after one, a start is half forgotten
_MOST_MOVES = 50  # at one temperature; it bounds the time that is lost on a hopeless target
_MOST_FITTED = 16  # states of the walkers in one fit; more follow each other too closely to help
_LEAST_SHARE = 1 / 8  # of the walkers are distinct, even if none could move
_RELATIVE_ACCEPTANCE = 0.3  # of what the noise allows; at less, shorter steps go further
_ADAPTATION_RATE = 2  # of the log angle; it can be large, as each acceptance is a mean of many
_SUSPICIOUS_ACCEPTANCE = 0.2  # under it the noise may be to blame, and is measured
_PROBES = 16  # points at which it is, and estimates at each
# The largest variances of a log estimate. The best is near one for fresh noise (Doucet and others,
# 2015), and higher if part of the noise is kept. Tempering only has to keep moving.
_FRESH_VARIANCE, _KEPT_VARIANCE, _TEMPERING_VARIANCE = 1.3, 2.3, 3.0
_HOPELESS_VARIANCE = 7.0  # chains then accept under 6% of their steps, and stick for far longer
_LONGEST_STRIDE = 8  # in effort; a large variance is measured too poorly to go further at once
_CORRELATED = 0.75  # with less, kept noise hardly cancels, and only slows its own mixing
_REFRESHED = 1 / 3  # of correlated realisations; fewer would leave the noise slow to mix


class Pilot(NamedTuple):
    """A tuned `move`, with `walkers` that have settled under it.

    Attributes:
        jump: the mean `Outcome.jump`, which is about one over the autocorrelation time.
        variance: of the log estimate.
    """

    move: Move
    walkers: Walkers
    jump: float
    variance: float


def pilot_of(problem: InverseProblem | RandomProblem, realisations: int | None = None) -> Pilot:
    """Run the pilot, once for each problem. The effort is tuned unless `realisations` is given."""
    own = replaced(problem)  # what is remembered must not hold its owner
    return remembered(problem, ("pilot", realisations), lambda: _Tempering(own, realisations).run())


class _Tempering:
    def __init__(self, problem: InverseProblem | RandomProblem, realisations: int | None):
        self.least, self.is_fixed = Estimates(problem, realisations or 1), realisations is not None
        self.generator, self.ceiling = np.random.default_rng(0), 1.0  # of the acceptance
        self.least.prior.require_proper(
            "an estimated posterior is found by tempering from the prior"
        )
        self.count = max(_FEWEST_WALKERS, _WALKERS_PER_UNKNOWN * self.least.prior.dimension)
        self.walkers = self._from_prior()
        self.move = Move(self.least, _fitted([self.walkers], 1))

    def run(self) -> Pilot:
        power = 0.0
        for _ in range(MOST_TEMPERATURES):
            logs = failed_as_zero(self.walkers.log_estimate)
            rise = next_rise(-logs, 1 - power)
            power = 1.0 if rise == 1 - power else power + rise
            weights = special.softmax(rise * logs)
            self.walkers = self.walkers.take(resampled(weights, self.generator))
            self._change(proposal=_fitted([self.walkers], 1 / 2))
            self._walk(power, _STAGE_JUMPS)
            if power == 1:
                return self._finished()
        raise RuntimeError(f"tempering reached only {power:.2g} in {MOST_TEMPERATURES} steps")

    def _from_prior(self) -> Walkers:
        """Draw from the prior, until enough of the estimates are above zero."""
        batches: list[Walkers] = []
        while len(batches) < _MOST_BATCHES:
            points = self.least.prior.white_draws(self.generator, self.count)
            batches.append(Walkers.at(self.least, points, self.generator))
            if np.isnan(batches[-1].log_estimate).all():
                self.least.require_known(points, np.ones(self.count, bool))
            found = Walkers(*map(np.concatenate, zip(*batches)))
            alive = np.flatnonzero(np.isfinite(found.log_estimate))
            if len(alive) >= _FEWEST_ALIVE * self.count:
                return found.take(np.resize(alive, self.count))
        raise RuntimeError(
            f"only {len(alive)} of {len(found.points)} draws from the prior have an estimate above "
            "zero, too few to start from. Check that the model can give these data, or use more "
            "particles or a narrower prior"
        )

    def _walk(self, power: float, jumps: float) -> tuple[list[Walkers], float]:
        """Move until the walkers have gone so far. Return their states, and their mean jump."""
        visited: list[Walkers] = []
        total, has_measured = 0.0, False
        while total < jumps and len(visited) < _MOST_MOVES * math.ceil(jumps):
            self.walkers, outcome = self.move(self.walkers, self.generator, power)
            acceptance, total = outcome.chance.mean(), total + outcome.jump.mean()
            visited.append(self.walkers)
            if acceptance < _SUSPICIOUS_ACCEPTANCE * self.ceiling and not has_measured:
                has_measured = True
                self._spend(self._enough(self.move.estimates, power, _TEMPERING_VARIANCE))
            surplus = min(acceptance / self.ceiling, 1) - _RELATIVE_ACCEPTANCE
            self._change(
                angle=min(RIGHT_ANGLE, self.move.angle * math.exp(_ADAPTATION_RATE * surplus))
            )
        return visited, total / len(visited)

    def _finished(self) -> Pilot:
        """Choose the effort afresh, as the way here may have needed more, and fit the proposal."""
        is_correlated = self._noise(self.move.estimates, 1).correlation > _CORRELATED
        chosen = self._enough(self.least, 1, _KEPT_VARIANCE if is_correlated else _FRESH_VARIANCE)
        if (variance := chosen[1].variance) > _HOPELESS_VARIANCE and not self.is_fixed:
            particles = f" of {chosen[0].particles} particles" * bool(chosen[0].particles)
            raise RuntimeError(
                f"the log-likelihood estimate is too noisy to sample: even {chosen[0].realisations}"
                f" realisations{particles} leave it a variance over {_HOPELESS_VARIANCE:g}"
            )
        self._spend(chosen)
        self._change(proposal=_fitted([self.walkers], 1 / 2))
        visited, jump = self._walk(1, _LAST_JUMPS)
        proposal = _fitted(visited, min(1, jump * len(visited) / 2))
        self._change(proposal=proposal, refreshed=_REFRESHED if is_correlated else 1.0)
        return Pilot(self.move, self.walkers, jump, variance)

    def _enough(self, estimates: Estimates, power: float, most: float) -> tuple[Estimates, Noise]:
        """Add effort until the variance of the tempered log estimate is at `most` this."""
        while (noise := self._noise(estimates, power)).variance > most and not self.is_fixed:
            factor = power_of_two_above(math.ceil(min(noise.variance / most, _LONGEST_STRIDE)))
            if (finer := estimates.refined(factor)) is estimates:
                break
            estimates = finer
        return estimates, noise

    def _noise(self, estimates: Estimates, power: float) -> Noise:
        points = self.generator.choice(self.walkers.points, _PROBES, replace=False)
        return estimates.noise(points, _PROBES, self.generator, power)

    def _spend(self, chosen: tuple[Estimates, Noise]) -> None:
        self.ceiling = max(chosen[1].acceptance, 1 / self.count)
        if chosen[0] is not self.move.estimates:
            self._change(estimates=chosen[0])
            self.walkers = Walkers.at(chosen[0], self.walkers.points, self.generator)

    def _change(self, **fields: object) -> None:
        self.move = dataclasses.replace(self.move, **fields)  # type: ignore[arg-type]


def _fitted(visited: list[Walkers], share: float) -> Mixture:
    """Fit a proposal to these states, which are worth this `share` of one independent batch."""
    stride = math.ceil(len(visited) / _MOST_FITTED)
    points = np.vstack([each.points for each in visited[::-stride]])
    return Mixture.of_draws(points, max(share, _LEAST_SHARE) * len(visited[0].points))
