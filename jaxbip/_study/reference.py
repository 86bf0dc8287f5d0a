"""The exact posterior on integration points, prepared once for comparison with every size."""

import dataclasses
import math

import numpy as np

from .._core.policy import LEAST_IMPORTANCE_EFFICIENCY
from .._distance.density import density_at
from .._distance.floors import probe_lines, problem_floor
from .._distance.hellinger import posterior_blocks
from .._distance.proposal import fit_proposal
from .._modes.search import ModeSearch
from .._problem.law import Points, Realisations
from .._problem.problem import InverseProblem
from .._runtime.checkpoint import Checkpoint
from .._runtime.resources import power_of_two_above
from .._sample.mixture import Mixture
from .spurious_modes import SpuriousModeCheck

_POINTS = 1024  # by default; the realisations then add more to the error than the points do
_EFFECTIVE_POINTS = 320  # a fitted proposal is too wide on purpose, so a third of those must do
_DRAWS = 4096  # of a chain, where no proposal fits; they are correlated, so more are needed
_REPLICATES = 16  # independent sets of points, whose spread gives the error of the integration
_TIGHTER = 0.01  # times the exact solver's tolerance, so that its error hides no fine size


@dataclasses.dataclass(frozen=True)
class Rule:
    """Integration points. A posterior's log weights are `log_base` plus its log-likelihood."""

    points: np.ndarray  # in white coordinates
    u: Points
    log_base: np.ndarray  # the log of the prior's density over the proposal's
    log_exact: np.ndarray  # the exact posterior's log weights
    log_prior: np.ndarray
    replicates: int  # the points come in so many independent blocks
    method: str
    mixture: Mixture | None = None  # that the points were drawn from

    @property
    def log_proposal(self) -> np.ndarray:
        """The log density of the points, or zero outside the prior's support."""
        inside = np.isfinite(self.log_prior)
        return np.subtract(self.log_prior, self.log_base, np.zeros(len(inside)), where=inside)


class Reference:
    """The exact side of every comparison.

    Attributes:
        rule: the first integration points of every size. They come from `mixture`, a proposal
            that is fitted to the posterior. If none fits, that is None and they come from chains.
        probes: closely spaced points, on which a potential shows its rounding error.
        floor: the distance that the exact problem's own rounding and solver would hide.
    """

    def __init__(
        self,
        problem: InverseProblem,
        found: ModeSearch,
        generator: np.random.Generator,
        points: int | None,
        checkpoint: Checkpoint,
    ):
        self.problem, self.found = problem.with_tolerance(_TIGHTER), found
        lines = checkpoint.pinned("lines", probe_lines(found.modes[0], generator))
        self.floor = problem_floor(self.problem, lines)
        self.probes = Points(problem.prior.to_u_rows(lines))
        proposal = fit_proposal(problem, found, generator)
        if proposal.efficiency >= LEAST_IMPORTANCE_EFFICIENCY:
            count = max(usual_points(points), math.ceil(_EFFECTIVE_POINTS / proposal.efficiency))
            drawn = checkpoint.pinned("points", _drawn(proposal.mixture, count, generator))
            self.rule = self._importance_rule(drawn, proposal.method, proposal.mixture)
        else:
            blocks = posterior_blocks(problem, generator, points or 0)
            self.rule = self._rule_on_draws(blocks, max(points or 0, _DRAWS), checkpoint)
        self.mixture = self.rule.mixture
        self._check: SpuriousModeCheck | None = None

    def spurious_modes(self, realisations: Realisations, numbers: np.ndarray) -> Mixture | None:
        """Return a proposal for modes of these realisations that the exact posterior lacks."""
        if self._check is None:
            self._check = SpuriousModeCheck(
                self.problem, self.found, self.rule.points, realisations
            )
        return self._check.proposal(realisations, numbers)

    def rule_from(self, mixture: Mixture, count: int, generator: np.random.Generator) -> Rule:
        """Return a rule on at least `count` new points from `mixture`."""
        return self._importance_rule(_drawn(mixture, count, generator), "importance", mixture)

    def _importance_rule(
        self, drawn: tuple[np.ndarray, np.ndarray], method: str, mixture: Mixture
    ) -> Rule:
        points, log_proposal = drawn
        density = density_at(self.problem, points)
        density.require_solved(log_proposal)
        log_base, log_exact = density.log_prior - log_proposal, density.log_posterior - log_proposal
        u = Points(self.problem.prior.to_u_rows(points))
        return Rule(points, u, log_base, log_exact, density.log_prior, _REPLICATES, method, mixture)

    def _rule_on_draws(self, blocks: np.ndarray, count: int, checkpoint: Checkpoint) -> Rule:
        """`blocks` are draws of the exact posterior, as (block, draw, dimension)."""
        stride = len(blocks) * blocks.shape[1] // count
        points = checkpoint.pinned("draws", blocks[:, ::stride].reshape(-1, blocks.shape[-1]))
        density, u = density_at(self.problem, points), Points(self.problem.prior.to_u_rows(points))
        log_base, log_exact = -density.log_likelihood, np.zeros(len(points))
        return Rule(points, u, log_base, log_exact, density.log_prior, len(blocks), "draws")


def usual_points(points: int | None) -> int:
    """Return how many points a rule has if the proposal fits well, given the least number."""
    return power_of_two_above(points or _POINTS)


def _drawn(
    mixture: Mixture, count: int, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    points = mixture.draw(generator, _REPLICATES, power_of_two_above(count) // _REPLICATES)
    return points, mixture.log_density(points)
