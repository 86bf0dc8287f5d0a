"""The distances at one size, where the reference or the approximation is only estimated."""

import math

import numpy as np

from .._core.inputs import epsilon
from .._core.weights import normalised
from .._distance.estimated import (
    FLOOR,
    GROWTH,
    MOST_GROWTH,
    REPLICATES,
    Comparer,
    Logs,
    Nodes,
    Posterior,
    jackknifed,
    resolved,
)
from .._distance.estimators import from_roots, summed_estimate
from .._distance.result import Comparison, Distance, compare
from .._problem.random_problem import RandomProblem
from .._sample.estimated.estimates import Estimates
from .level import Level

_GROUPS = 4  # of the reference's estimates, in a jackknife of its small share in a sample distance
_ROWS_PER_SAMPLE = 2  # realisations for each sample posterior; each of those is far less noisy
_PRECISE = 0.1  # a relative error at which a distance no longer asks for more estimates


def estimated_level(
    comparer: Comparer, member: Posterior, points: int, count: int, resolution: float = 1.0
) -> Level:
    """Measure from `count` estimates at each point.

    More are spent while their noise alone keeps the marginal distance's limit over `resolution`.
    """
    growth = 1
    while True:
        marginal, nodes, work = comparer.marginal(member, points, growth * count)
        is_enough = (
            marginal.interval[1] <= resolution or marginal.stderr < _PRECISE * marginal.distance
        )
        if is_enough or growth >= MOST_GROWTH:
            break
        growth *= GROWTH
    floor = FLOOR * epsilon()
    if not isinstance(member, RandomProblem):
        return Level(marginal, marginal, marginal, work, floor)
    reference = comparer.own_logs(nodes, growth * count)
    rows = nodes.logs(Estimates(member), math.ceil(count / _ROWS_PER_SAMPLE), is_shared=True)
    if marginal.distance == 1 and not marginal.resolved:  # the points may miss a posterior
        return Level(marginal, marginal, marginal, work + rows.values.size, floor)
    posteriors = normalised(nodes.log_base + rows.values)
    relative = np.where(
        np.isfinite(posteriors), posteriors - np.nan_to_num(nodes.log_base), -np.inf
    )
    average = jackknifed(nodes.log_base, reference, Logs(relative, rows.failures), is_shared=True)
    sample = _sample_distance(nodes, reference, posteriors, rows.failures + marginal.failures)
    return Level(sample, marginal, average, work + rows.values.size, floor)


def _sample_distance(
    nodes: Nodes, reference: Logs, posteriors: np.ndarray, failures: int
) -> Distance:
    """Estimate the root of the mean d^2 over these rows of normalised log weights."""
    count, roots = len(posteriors), np.exp(posteriors / 2)
    log_p = normalised(nodes.log_base + reference.without_each_group(_GROUPS))
    (squares, influence), *others = (
        from_roots(np.exp(x / 2), roots, np.full(count, 1 / count)) for x in log_p
    )
    left_out = np.mean([each[0] for each in others], axis=1)
    squared = _GROUPS * squares.mean() - (_GROUPS - 1) * left_out.mean()
    estimate = summed_estimate(squared, influence, REPLICATES)
    estimate = estimate.with_variance(np.var(squares, ddof=1) / count, count - 1)
    # Noise in a normaliser makes a posterior seem to overlap more, by about its variance.
    scatter = np.sum((roots**2 - np.exp(log_p[0])) ** 2, axis=1)
    estimate = estimate.allowing(np.mean(scatter * (1 - squares)))
    comparison = Comparison(*(float(np.mean(x)) for x in compare(log_p[0], posteriors)))
    return resolved(estimate, failures).compared(comparison, float(squares.mean()))
