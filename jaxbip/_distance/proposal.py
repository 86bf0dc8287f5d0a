"""Adaptive importance sampling: fit a proposal to one posterior, starting from its modes."""

import dataclasses
import math

import numpy as np

from .._core.policy import MOST_UNKNOWNS_FOR_ANNEALED_PROPOSAL
from .._core.weights import effective_size, normalised
from .._modes.search import ModeSearch
from .._modes.starts import may_raise
from .._problem.problem import InverseProblem
from .._sample.mixture import Mixture
from .density import density_at
from .estimators import Tail

_GOOD_EFFICIENCY = 0.5  # a refit could then at most halve the points that are needed
_RELAXING_ROUNDS = 4  # after as many rounds, half of that efficiency will do
_ROUNDS = 12  # bounds the time lost on a posterior that no mixture fits
_FIRST_POINTS = 1024  # enough to judge the Laplace approximations, which most often suffice
_FITTING_POINTS = 4096  # for a fit in few unknowns; more allow more components
_MANY_FITTING_POINTS = 16384  # for a fit in more, where each component has many parameters
_LAPLACE_SHARE = 0.1  # of a fitted proposal; it trades points against the safety of the modes
_LEAST_POWER = 0.3  # of a density; three of its sds are then over five of the density's own
_THIN_RIDGE = 0.15  # an efficiency; where Laplace does better, its tails reach along any ridge
_PATIENCE = 2  # rounds of plain refits, after which annealing is worth its cost anyway
_ROUNDS_TO_GROW = 3  # for an annealed fit to reach the ends of a ridge, against the prior
_FIRST_BETA = 1e-20  # small enough to flatten any misfit that draws from the prior have
_BETAS = 100  # that are compared at each stage; more would place it more finely
_ANNEALING_LOSS = 2  # the factor by which a stage may cut the number of effective points
_ANNEALING_TOLERANCE = 1e-4  # of a solver; far from the mode, exact solves would take most time
_MOST_ANNEALINGS = 40  # bounds the time lost where the stages make no progress


@dataclasses.dataclass(frozen=True)
class Proposal:
    """The Laplace approximations at the modes, and perhaps a mixture that was `fitted` to points.

    `efficiency` is the effective share of its points.
    """

    laplace: Mixture
    fitted: Mixture | None = None
    efficiency: float = 0.0

    @property
    def mixture(self) -> Mixture:
        """The whole proposal. The Laplace approximations keep a share, lest a fit lose a mode."""
        fitted = self.fitted
        return self.laplace if fitted is None else fitted.blended(self.laplace, _LAPLACE_SHARE)

    @property
    def method(self) -> str:
        return "qmc" if self.fitted is None and self.laplace.is_dense else "importance"

    def extended(
        self, points: np.ndarray, log_weights: np.ndarray, log_proposal: np.ndarray
    ) -> "Proposal":
        """Refit it to cover the density of these weighted points, and somewhat beyond."""
        wider = _widened(log_weights, log_proposal, self.laplace.dimension)
        log_proposal = np.where(np.isfinite(log_proposal), log_proposal, 0)
        fitted = (self.fitted or self.laplace).extended(points, wider, log_proposal)
        return dataclasses.replace(self, fitted=fitted)


def fit_proposal(
    problem: InverseProblem, found: ModeSearch, generator: np.random.Generator, adapt: bool = True
) -> Proposal:
    """Refit the Laplace approximations until the weights are even and have a light tail."""
    problem = found.objective.of(problem).stand_in or problem  # errors here cost only efficiency
    best = proposal = Proposal(Mixture.of_modes(found))
    count, size, annealed = _FIRST_POINTS, problem.prior.dimension, None
    few = size <= MOST_UNKNOWNS_FOR_ANNEALED_PROPOSAL
    for attempt in range(_ROUNDS):
        mixture = proposal.mixture
        points = mixture.draw(generator, 1, count)
        density, log_proposal = density_at(problem, points), mixture.log_density(points)
        density.require_solved(log_proposal)
        log_weights = normalised(density.log_posterior - log_proposal)
        efficiency = float(effective_size(log_weights)) / count
        proposal = dataclasses.replace(proposal, efficiency=efficiency)
        # A later fit has seen more of the tails, so only a clear loss counts against it.
        best = proposal if efficiency >= best.efficiency / 2 else best
        tested = _widened(log_weights, log_proposal, size) if attempt else log_weights
        even = efficiency >= _GOOD_EFFICIENCY / (1 + attempt / _RELAXING_ROUNDS)
        grown = annealed is None or attempt > annealed + _ROUNDS_TO_GROW
        if even and grown and Tail.of(np.exp(tested)).is_light:
            return proposal
        if not (adapt and mixture.is_dense and efficiency):
            break
        count = _FITTING_POINTS if few else _MANY_FITTING_POINTS
        thin = (efficiency < _THIN_RIDGE or attempt == _PATIENCE) and few
        if thin and annealed is None and not may_raise(problem):
            annealed, fitted = attempt, _annealed(problem, found, generator, count)
            proposal = Proposal(proposal.laplace, fitted)
        else:
            proposal = proposal.extended(points, log_weights, log_proposal)
    return best


def _widened(log_weights: np.ndarray, log_proposal: np.ndarray, dimension: int) -> np.ndarray:
    """The weights of a power of the density, which reaches further along any ridge or funnel."""
    # At this power, half of the points of a Gaussian stay effective.
    power = max(_LEAST_POWER, 1 - math.sqrt(1 - 0.25 ** (1 / dimension)))
    wider = power * log_weights + (power - 1) * log_proposal
    return normalised(np.where(np.isfinite(wider), wider, -np.inf))


def _annealed(
    problem: InverseProblem, found: ModeSearch, generator: np.random.Generator, count: int
) -> Mixture:
    """Fit a mixture to wide^(1 - beta) posterior^beta as beta rises, for a prior-like `wide`.

    A fit that grows from the mode can stop partway along a thin ridge with even weights, since
    hardly a point lands on the rest. One that shrinks onto the ridge keeps all of it.
    """
    problem = problem.loosened_to(_ANNEALING_TOLERANCE)
    wide = fitted = Mixture.of_prior(found)
    beta = 0.0
    for _ in range(_MOST_ANNEALINGS):
        points = fitted.draw(generator, 1, count)
        log_wide, log_proposal = wide.log_density(points), fitted.log_density(points)
        base, gain = log_wide - log_proposal, density_at(problem, points).log_posterior - log_wide
        if np.isinf(gain).all():
            return Mixture.of_modes(found)
        betas = np.geomspace(max(beta, _FIRST_BETA), _LEAST_POWER, _BETAS)
        sizes = effective_size(base + betas[:, None] * gain)
        beta = betas[np.flatnonzero(sizes >= sizes[0] / _ANNEALING_LOSS)[-1]]
        fitted = fitted.extended(points, base + beta * gain, log_proposal)
        if beta == betas[-1]:
            return fitted
    return Mixture.of_modes(found)
