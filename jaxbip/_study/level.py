"""The sample and marginal distances at one size."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from .._batch.engine import map_rows
from .._core.inputs import PyTree
from .._distance.estimators import (
    effective_size,
    influence_variance,
    normalised,
    squared_distances,
    weighted_estimate,
    without_inner_floor,
)
from .._distance.floors import rounding_floor
from .._distance.mixture import Mixture
from .._distance.result import Distance, Estimate, resolve, unknown
from .._model.law import Realisations
from .._model.likelihood import Likelihood
from .._model.marginal import LikelihoodSums
from .._model.random_problem import RandomProblem
from .._optimise.search import survey
from .reference import Reference, Rule

_FEWEST_EFFECTIVE_POINTS = 30
_LARGEST_DOUBT = 0.02
_WIDENINGS = 4
_PROBED_REALISATIONS = 32


class Level(NamedTuple):
    sample: Distance
    marginal: Distance
    evaluations: int


@dataclasses.dataclass(frozen=True)
class _Pass:
    """One evaluation of all realisations on one rule. An estimate is None if not to be trusted."""

    sample: Estimate | None
    marginal: Estimate | None
    covered: bool
    log_pooled: np.ndarray  # weights of the approximate posteriors, all together
    failures: int


def measure_level(
    reference: Reference,
    random: RandomProblem,
    realisations: Realisations,
    count: int,
    generator: np.random.Generator,
    bar: Any,
) -> Level:
    """Use the exact posterior's points, widening them while they miss the approximations."""
    rule, exact = reference.rule, reference.mixture
    probed = np.arange(min(count, _PROBED_REALISATIONS))
    floor = reference.floor + rounding_floor(
        realisations.table(probed, reference.probes).astype(float)
    )
    wide = exact
    if exact is not None and (remote := _remote_modes(reference, random, realisations, probed)):
        wide = exact.blended(remote, 0.5)
        rule = reference.rule_from(wide, 2 * len(rule.points), generator, "importance")
    result = _evaluate(rule, realisations, count, bar)
    for _ in range(_WIDENINGS):
        if result.covered or exact is None or wide is None or not wide.is_dense:
            break
        if np.isinf(result.log_pooled).all():
            break
        wide = wide.refitted(rule.points, result.log_pooled)
        size = min(2 * len(rule.points), 8 * len(reference.rule.points))
        rule = reference.rule_from(exact.blended(wide, 0.7), size, generator, "importance")
        result = _evaluate(rule, realisations, count, None)
    sample, marginal = (
        unknown(rule.method, result.failures)
        if estimate is None
        else resolve(estimate, floor, rule.method, result.failures)
        for estimate in (result.sample, result.marginal)
    )
    return Level(sample, marginal, count * len(rule.points))


def _evaluate(rule: Rule, realisations: Realisations, count: int, bar: Any) -> _Pass:
    sums = LikelihoodSums(realisations, count, rule.u)
    squares, thin = [], []
    influence, pooled = np.zeros(rule.replicates), np.zeros(len(rule.points))
    for log_likelihoods in sums.accumulate(bar):
        log_weights = rule.log_base + log_likelihoods
        squared, influences = squared_distances(rule.log_exact, log_weights, rule.replicates)
        weights = np.exp(normalised(log_weights))
        squares.append(squared)
        thin.append(np.einsum("mi,mi->m", weights, weights) > 1 / _FEWEST_EFFECTIVE_POINTS)
        influence += influences.sum(axis=0) / count
        pooled += weights.sum(axis=0) / count
    squared = np.concatenate(squares)
    units = np.arange(count) // (1 + realisations.paired)
    means = np.bincount(units, squared) / np.bincount(units)
    sample = Estimate(float(squared.mean()), influence_variance(influence), rule.replicates - 1)
    sample = sample.with_variance(float(means.var(ddof=1)) / len(means), len(means) - 1)
    # Where few points carry a posterior, its overlap 1 - d^2 may be wrong by its own size.
    doubt = float(np.mean(np.concatenate(thin) * (1 - squared)))
    sample_covered = doubt <= _LARGEST_DOUBT * sample.squared
    sample = sample.with_variance((doubt / 2) ** 2, np.inf)

    closed = realisations.law.marginal(realisations.exact)
    log_mean = sums.log_mean if closed is None else -map_rows(_potential, closed, rule.u.u)
    log_marginal = normalised(rule.log_base + np.where(np.isnan(log_mean), -np.inf, log_mean))
    marginal = weighted_estimate(rule.log_exact, log_marginal, rule.replicates)
    disjoint = marginal.squared > 1 - _LARGEST_DOUBT
    marginal_covered = disjoint or effective_size(log_marginal) >= 2 * _FEWEST_EFFECTIVE_POINTS
    enough = (
        closed is not None or np.isinf(log_marginal).all() or sums.has_enough(np.exp(log_marginal))
    )
    if closed is None and enough:
        variants = sums.reweighted_without_each_group(log_marginal)
        marginal = without_inner_floor(marginal, squared_distances(rule.log_exact, variants, 1)[0])
    with np.errstate(divide="ignore"):
        log_pooled = np.log(pooled + np.exp(log_marginal))
    return _Pass(
        sample if sample_covered else None,
        marginal if enough and marginal_covered else None,
        bool(sample_covered and (marginal_covered or not enough)),
        log_pooled,
        sums.failures,
    )


def _potential(likelihood: Likelihood, u: PyTree) -> Any:
    return likelihood.potential(u)


def _remote_modes(
    reference: Reference, random: RandomProblem, realisations: Realisations, probed: np.ndarray
) -> Mixture | None:
    """Modes of an approximation that is dense where the exact posterior has no mass at all."""
    if (outposts := reference.outposts) is None:
        return None
    far, near = np.hsplit(outposts.log_prior - realisations.table(probed, outposts.u), 2)
    suspect = np.flatnonzero(far.max(axis=1) > near.max(axis=1) - 10)
    if not suspect.size:
        return None
    likelihood = realisations.law.likelihood(
        realisations.exact, realisations.noise(int(suspect[0]))
    )
    return Mixture.of_modes(survey(random.exact.with_likelihood(likelihood)))
