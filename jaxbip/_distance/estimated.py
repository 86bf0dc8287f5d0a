"""Distances between posteriors of which one or both have only an estimated likelihood.

Each point gets estimates of its own, so their errors are independent between points, and average
out. Both sides use the same keys at a point, so errors that they share cancel. What noise is left
inflates d^2, and a jackknife over groups of estimates removes that.
"""

import dataclasses
import math
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np

from .._core.inputs import epsilon, host_generator
from .._core.weights import effective_size, failed_as_zero, log_sum, normalised
from .._modes.search import check_concrete, search_modes
from .._priors.product import same_prior
from .._problem.estimator import is_estimated, with_particles
from .._problem.marginal import MarginalLikelihood, without_each_group
from .._problem.problem import InverseProblem, check_problem, with_enough_steps
from .._problem.random_problem import RandomProblem, exact_of
from .._runtime.resources import power_of_two_above, require_memory
from .._sample.estimated.estimates import Estimates
from .._sample.estimated.pilot import pilot_of
from .._sample.mixture import Mixture
from .density import density_at, log_prior_at
from .estimators import influences, summed_estimate, with_comparison
from .proposal import fit_proposal
from .result import FLOOR_MARGIN, Distance, Estimate, resolve, unknown

Posterior = InverseProblem | RandomProblem

METHOD = "estimates"
REPLICATES = 16  # independent sets of points, whose spread gives the error
POINTS, REALISATIONS = 256, 64  # by default; at a variance of one they resolve a distance of 0.03
GROWTH, MOST_GROWTH = 4, 16  # of the work, at once and in all, where more precision is asked for
_LARGEST_VARIANCE = 1.0  # of a log estimate; the noise of a mean grows exponentially with it
_WIDTH = 2.0  # times a proposal's volume, as the tails carry most of a small distance
_GROUPS = 8  # of the jackknife; its error comes from the points, so more would gain nothing
_FEWEST_EFFECTIVE = 64  # points under each posterior; with fewer, the error is itself unreliable
_MOST_DOUBLINGS = 4  # of the points, in search of that many
_COVERED = 0.5  # the effective share of one proposal's points for another, if it can serve both
_NOTABLE_PROPOSAL = 0.05  # a quantile of the proposal's density, over which a NaN would matter
FLOOR = FLOOR_MARGIN * 100  # in machine epsilons; a log-likelihood is seldom larger than 100


class Logs(NamedTuple):
    """Log-likelihoods as (estimates, points), and how many of them failed."""

    values: np.ndarray
    failures: int

    def without_each_group(self, groups: int) -> np.ndarray:
        """Return the log mean of all estimates, and then of those outside each group."""
        count, peak = len(self.values), np.nan_to_num(self.values.max(axis=0), neginf=0)
        members = np.arange(count) % groups == np.arange(groups)[:, None]
        others = without_each_group(groups) @ members if count > 1 else np.ones((groups, 1))
        rows = np.vstack([np.ones(count), others])
        with np.errstate(divide="ignore"):
            return peak + np.log(rows @ np.exp(self.values - peak) / rows.sum(1, keepdims=True))

    def noise(self, log_weights: np.ndarray) -> float:
        """Return the relative variance of the mean of the estimates, averaged over a posterior."""
        shares = np.exp(2 * normalised(self.values.T)).sum(axis=1)
        return max(0.0, float(np.exp(normalised(log_weights)) @ shares) - 1 / len(self.values))


@dataclasses.dataclass(frozen=True)
class Nodes:
    """Integration points. A posterior's log weights are `log_base` plus its log-likelihood."""

    points: np.ndarray
    log_proposal: np.ndarray
    log_base: np.ndarray
    seed: int  # of the estimates

    def logs(self, estimates: Estimates, count: int, is_shared: bool = False) -> Logs:
        """Estimate `count` times at each point. If `is_shared`, a row has one key for all."""
        problem, points = estimates.problem, self.points
        if isinstance(problem, InverseProblem) and not is_estimated(problem):
            values = with_enough_steps(self._solved, problem)[None]
            return Logs(values, int(np.sum(np.isinf(values))))
        count = count if isinstance(problem, RandomProblem) else 1
        require_memory(8 * count * estimates.realisations * points.size, f"{count} realisations")
        generator = np.random.default_rng([self.seed, is_shared])
        seeds = estimates.seeds(generator, count, 1 if is_shared else len(points))
        values = estimates(points, np.repeat(seeds, len(points) if is_shared else 1, axis=1))[1]
        is_notable = self.log_proposal > np.quantile(self.log_proposal, _NOTABLE_PROPOSAL)
        estimates.require_known(points, np.isnan(values).any(axis=0) & is_notable)
        return Logs(failed_as_zero(values), int(np.sum(~np.isfinite(values))))

    def _solved(self, problem: InverseProblem) -> np.ndarray:
        density = density_at(problem, self.points)
        density.require_solved(self.log_proposal)
        return failed_as_zero(density.log_likelihood)


class Comparer:
    """One posterior, against which others are measured. They share its points where they can."""

    def __init__(self, problem: Posterior, key: jax.Array):
        self.problem, self.key = problem, key
        self.estimates, self.proposal = _prepared(self.problem, key)
        self._logs: dict[tuple[int, int], Logs] = {}

    def nodes(self, proposal: Mixture, count: int) -> Nodes:
        """Draw at least so many points. They depend on nothing else but the key."""
        size, generator = 2 ** math.ceil(math.log2(count / REPLICATES)), host_generator(self.key)
        points = proposal.draw(generator, REPLICATES, max(1, size))
        log_proposal, prior = proposal.log_density(points), self.estimates.prior
        log_prior = log_prior_at(prior, points)
        return Nodes(points, log_proposal, log_prior - log_proposal, int(generator.integers(2**63)))

    def own_logs(self, nodes: Nodes, count: int) -> Logs:
        label = hash(nodes.points.tobytes()), count
        if label not in self._logs:
            self._logs[label] = nodes.logs(self.estimates, count)
        return self._logs[label]

    def marginal(self, other: Posterior, points: int, count: int) -> tuple[Distance, Nodes, int]:
        """Measure the distance to a marginal posterior. Also return the points and the work."""
        is_same = _has_same_marginal(self.problem, other)
        estimates, own = (self.estimates, self.proposal) if is_same else _prepared(other, self.key)
        proposal = self.proposal if self._covers(own) else self.proposal.blended(own, 1 / 2)
        for doublings in range(1 + _MOST_DOUBLINGS):
            nodes = self.nodes(proposal, points << doublings)
            p = self.own_logs(nodes, count)
            q = p if is_same else nodes.logs(estimates, count)
            means = np.array([log_sum(x.values, axis=0) for x in (p, q)])
            if effective_size(nodes.log_base + means).min() >= _FEWEST_EFFECTIVE:
                return jackknifed(nodes.log_base, p, q), nodes, q.values.size * (not is_same)
        return unknown(METHOD, q.failures), nodes, q.values.size

    def _covers(self, other: Mixture) -> bool:
        if other is self.proposal:
            return True
        points = other.draw(np.random.default_rng(0), REPLICATES, POINTS // REPLICATES)
        ratios = other.log_density(points) - self.proposal.log_density(points)
        return bool(math.log(len(points)) - log_sum(ratios) > math.log(_COVERED))


def estimated_distance(a: Posterior, b: Posterior, key: jax.Array, rtol: float | None) -> Distance:
    """Do the work of `hellinger`. With `rtol`, more points and estimates are spent to meet it."""
    a, b = as_posterior(a, "a"), as_posterior(b, "b")
    check_same_prior(a, b, "a and b")
    comparer, growth = Comparer(a, key), 1
    while True:
        each = math.isqrt(growth)
        found = comparer.marginal(b, 2 * each * POINTS, each * REALISATIONS)[0]
        is_precise = rtol is None or found.stderr <= rtol * found.distance
        if is_precise or growth >= MOST_GROWTH or found.upper <= 2 * FLOOR * epsilon():
            return found
        growth *= GROWTH


def jackknifed(log_base: np.ndarray, p: Logs, q: Logs, is_shared: bool = False) -> Distance:
    """Estimate the distance between the posteriors with the mean likelihoods of `p` and `q`.

    If the rows of `q` have `is_shared` noise, that adds an error which the points cannot show.
    """
    groups = min([_GROUPS, *(len(x.values) for x in (p, q) if len(x.values) > 1)])
    log_p, log_q = (log_base + x.without_each_group(groups) for x in (p, q))
    squares, terms = map(np.array, zip(*map(influences, log_p, log_q)))
    squared, influence = (
        groups * x[0] - (groups - 1) * x[1:].mean(axis=0) for x in (squares, terms)
    )
    estimate = summed_estimate(squared, influence, REPLICATES)
    if is_shared:
        estimate = estimate.with_variance((groups - 1) * np.var(squares[1:]), groups - 1)
    # The jackknife leaves a bias of the next order in the noise of a mean.
    noise = max(p.noise(log_p[0]), q.noise(log_q[0]))
    estimate = estimate.allowing(2 * noise * abs(squares[0] - squared))
    return with_comparison(resolved(estimate, q.failures), log_p[0], log_q[0])


def resolved(estimate: Estimate, failures: int) -> Distance:
    return resolve(estimate, FLOOR * epsilon(), METHOD, failures)


def as_posterior(problem: Posterior, name: str) -> Posterior:
    """Check an argument. A marginal of an estimator stands for its limit, the estimator itself."""
    if not isinstance(problem, Posterior):
        check_problem(problem, name)
    check_concrete(problem)  # type: ignore[arg-type]
    if isinstance(marginal := getattr(problem, "likelihood", None), MarginalLikelihood):
        numbered = marginal.realisations
        return RandomProblem.of(exact_of(problem).with_likelihood(numbered.exact), numbered.law)
    return problem


def check_same_prior(a: Posterior, b: Posterior, names: str) -> None:
    if not same_prior(exact_of(a).prior, exact_of(b).prior):
        raise ValueError(f"{names} must have the same prior, as a likelihood is only estimated")


def _prepared(problem: Posterior, key: jax.Array) -> tuple[Estimates, Mixture]:
    """Return estimates of the marginal likelihood with little noise, and a proposal for it."""
    if isinstance(problem, RandomProblem) or is_estimated(problem):
        pilot = pilot_of(problem)
        factor = power_of_two_above(math.ceil(max(1, pilot.variance / _LARGEST_VARIANCE)))
        return pilot.move.estimates.refined(factor), pilot.move.proposal.widened(_WIDTH)
    found = search_modes(problem)
    proposal = fit_proposal(found.problem, found, host_generator(key)).mixture
    return Estimates(found.problem), proposal.widened(_WIDTH)


def _has_same_marginal(a: Posterior, b: Posterior) -> bool:
    """Say whether two random problems are equal but for their numbers of particles."""
    if not isinstance(a, RandomProblem) or not isinstance(b, RandomProblem):
        return False
    return bool(
        eqx.tree_equal(*(with_particles((x.law, x.exact.likelihood), lambda _: 1) for x in (a, b)))
    )
