"""The distances at one size."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .._batch.engine import map_rows
from .._batch.workers import Stretch
from .._core.weights import effective_size, normalised
from .._distance.comparison import Comparison, compare
from .._distance.estimators import (
    from_roots,
    influence_variance,
    squared_distances,
    weighted_estimate,
    without_inner_floor,
)
from .._distance.floors import rounding_floor
from .._distance.result import Distance, Estimate, resolve, unknown
from .._model.identity import digest
from .._model.law import Realisations
from .._model.likelihood import potential_at
from .._model.marginal import LikelihoodSums
from .._storage.checkpoint import Checkpoint
from .reference import Reference, Rule

_FEWEST_EFFECTIVE_POINTS = 30
_LARGEST_DOUBT = 0.02
_WIDENINGS = 4
_PROBED_REALISATIONS = 32
_CACHED_ENTRIES = 2**15


class Level(NamedTuple):
    sample: Distance
    marginal: Distance
    average: Distance
    evaluations: int
    floor: float
    rule: Any = None


class _Measured(NamedTuple):
    """`squared` is d^2 on the weights that `comparison` is from."""

    estimate: Estimate
    comparison: Comparison
    squared: float


@dataclasses.dataclass(frozen=True)
class _Pass:
    """One evaluation of all realisations on one rule. A result is None if not to be trusted."""

    results: tuple[_Measured | None, ...]
    covered: bool
    log_pooled: np.ndarray  # weights of the approximate posteriors, all together
    failures: int


def measure_level(
    reference: Reference,
    realisations: Realisations,
    count: int,
    generator: np.random.Generator,
    checkpoint: Checkpoint,
    name: str,
    bar: Any,
) -> Level:
    """Use the exact posterior's points, widening them while they miss the approximations."""
    rule, exact = reference.rule, reference.mixture
    probed = np.arange(min(count, _PROBED_REALISATIONS))
    table = realisations.table(probed, reference.probes).astype(float)
    checkpoint.claim(name, lambda: {f"approximation of {name.replace('-', ' ')}": table[:4, ::16]})
    floor = reference.floor + rounding_floor(table)

    stretch = None if bar is None else Stretch(bar, count * len(rule.points))

    def evaluate(rule: Rule) -> _Pass:
        """Tables are kept under their points, so that those of other points are never mixed in."""
        sums = LikelihoodSums(realisations, count, rule.u)
        label = f"{name}-{digest(rule.points)[:16]}"
        return _evaluate(rule, sums, sums.accumulate(checkpoint, label, stretch))

    wide = exact
    if exact is not None and (remote := reference.remote_modes(realisations, probed)):
        wide = exact.blended(remote, 0.5)
        rule = reference.rule_from(wide, 2 * len(rule.points), generator, "importance")
    result = evaluate(rule)
    for _ in range(_WIDENINGS):
        if result.covered or exact is None or wide is None or not wide.is_dense:
            break
        if np.isinf(result.log_pooled).all():
            break
        wide = wide.refitted(rule.points, result.log_pooled)
        size = min(2 * len(rule.points), 8 * len(reference.rule.points))
        rule = reference.rule_from(exact.blended(wide, 0.7), size, generator, "importance")
        result = evaluate(rule)
    sample, marginal, average = (
        unknown(rule.method, result.failures)
        if each is None
        else resolve(each.estimate, floor, rule.method, result.failures).compared(*each[1:])
        for each in result.results
    )
    return Level(sample, marginal, average, count * len(rule.points), floor, rule)


def _evaluate(rule: Rule, sums: LikelihoodSums, slabs: Iterator[np.ndarray]) -> _Pass:
    realisations, count, log_exact = sums.realisations, sums.count, normalised(rule.log_exact)
    rows, done = [], 0
    influence, pooled = np.zeros(rule.replicates), np.zeros(sums.log_sums.shape)
    for slab in slabs:
        # A few rows at a time stay in the cache through all their passes.
        for part in np.array_split(slab, max(1, min(len(slab), slab.size // _CACHED_ENTRIES))):
            log_weights = normalised(rule.log_base + part)
            roots = np.exp(log_weights / 2)
            squared, influences = from_roots(np.exp(log_exact / 2), roots, rule.replicates)
            weights = np.square(roots, out=roots)
            thin = np.vecdot(weights, weights) > 1 / _FEWEST_EFFECTIVE_POINTS
            rows.append(np.array([squared, thin, *compare(log_exact, log_weights, weights)]))
            influence += influences.sum(axis=0) / count
            for group, row in zip(sums.group_of[done:], weights):
                pooled[group] += row
            done += len(part)
    squared, thin, *comparisons = np.hstack(rows)
    units = np.arange(count) // (1 + realisations.paired)
    means = np.bincount(units, squared) / np.bincount(units)
    estimate = Estimate(float(squared.mean()), influence_variance(influence), rule.replicates - 1)
    estimate = estimate.with_variance(float(means.var(ddof=1)) / len(means), len(means) - 1)
    # Where few points carry a posterior, its overlap 1 - d^2 may be wrong by its own size.
    doubt = float(np.mean(thin * (1 - squared)))
    sample_covered = doubt <= _LARGEST_DOUBT * estimate.squared
    estimate = estimate.with_variance((doubt / 2) ** 2, np.inf)
    sample = _Measured(estimate, Comparison(*map(np.mean, comparisons)), estimate.squared)

    closed = realisations.law.marginal(realisations.exact)
    log_mean = sums.log_mean if closed is None else -map_rows(potential_at, closed, rule.u.u)
    log_marginal = normalised(rule.log_base + np.where(np.isnan(log_mean), -np.inf, log_mean))
    enough = (
        closed is not None or np.isinf(log_marginal).all() or sums.has_enough(np.exp(log_marginal))
    )
    estimated = closed is None and enough
    variants = sums.reweighted_without_each_group(log_marginal) if estimated else None
    marginal = _measured(rule, log_marginal, variants)
    disjoint = marginal.squared > 1 - _LARGEST_DOUBT
    marginal_covered = disjoint or effective_size(log_marginal) >= 2 * _FEWEST_EFFECTIVE_POINTS
    total = pooled.sum(axis=0)
    with np.errstate(divide="ignore"):
        average = _measured(rule, normalised(np.log(total)), np.log(np.maximum(total - pooled, 0)))
        log_pooled = np.log(total / count + np.exp(log_marginal))
    trusted = sample_covered, enough and marginal_covered, sample_covered and not thin.any()
    results = tuple(x if ok else None for x, ok in zip((sample, marginal, average), trusted))
    covered = bool(sample_covered and (marginal_covered or not enough))
    return _Pass(results, covered, log_pooled, sums.failures)


def _measured(rule: Rule, log_weights: np.ndarray, variants: np.ndarray | None) -> _Measured:
    """`variants` are the weights with each group of realisations left out."""
    plain = estimate = weighted_estimate(rule.log_exact, log_weights, rule.replicates)
    if variants is not None:
        estimate = without_inner_floor(plain, squared_distances(rule.log_exact, variants, 1)[0])
    return _Measured(estimate, compare(normalised(rule.log_exact), log_weights), plain.squared)
