"""Mass that only one of two posteriors has, where no integration point may fall.

A mass m outside the other posterior's support adds m / 2 to d^2. A small distance can thus come
wholly from a sliver that thousands of points all miss, and their scatter does not show it. So the
edge of the common support is sought by bisection: along lines from the modes, where the priors
differ, and between points at which a likelihood does and does not vanish.

Points just beyond that edge get components of the proposal. What the sample may still lack there
is added to the error.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy import spatial

from .._core.weights import log_sum
from .._sample.mixture import Mixture
from .density import log_prior_at
from .pair import Pair, Sample, View

UNSEEN_POINTS = 3.7  # a region that expects this many points gets none 2.5% of the time
NEGLIGIBLE_SHARE = 1e-5  # of d^2: a thousandth of its usual error
_NOTICEABLE_SHARE = 1e-3  # of d^2; where one point would carry more, the proposal is too thin
_EDGE_SHARE = 0.25  # of a side's points go to its edges; the rest keep most of their precision
_MOST_COMPONENTS = 64  # at the edges of one side; each adds to the cost of every point

_MOST_LINES = 2048  # for each side; their memory grows with their number times the unknowns
_REACH = -8, 40  # log2 of the nearest and furthest distance along a line, in posterior sds
_LINE_BITS = 13  # these place an edge to within 0.5% of its distance
_PRIOR_FALL = 70.0  # in log density; further out, any mass is under the rounding floor of d^2

_MOST_FAILURES = 256  # that are matched with a neighbour; each costs a pass over the sample
_MOST_SEGMENTS = 8  # that are searched; more would find rarer differences, and cost evaluations
_SEGMENT_BITS = 45  # a thinner sliver is within a hundred roundings of the coordinates
_POINTS_AT_ONCE = 31  # on each segment, which fills a chunk; an expensive model takes one
_LOCATED_BITS = 5  # a segment is short, so this is close enough once a difference has been seen


class OneSidedMass:
    """Points just outside the common support, at which one of the posteriors has density.

    Args:
        modes: each side's Laplace approximations.
        sample: points from a proposal that covers both posteriors.
        squared: d^2 as far as it is known. Edges that are negligible beside it are left out.
    """

    def __init__(self, pair: Pair, modes: Sequence[Mixture], sample: Sample, squared: float):
        self._modes = modes
        # Each group has a side, both views of its points, and the widths of their slivers in sds.
        self._groups: list[tuple[int, list[View], np.ndarray]] = []
        for side in range(1 if pair.shares_prior else 2):
            edges = _prior_edges(pair, side, modes[side])
            walls, widths = _walls(pair, side, modes[side], sample, NEGLIGIBLE_SHARE * squared)
            if len(points := np.vstack([edges, walls])):
                widths = np.append(np.full(len(edges), np.inf), widths)
                self._groups.append((side, pair.views_from(side, points), widths))

    def unseen(self, mixtures: Sequence[Mixture], sample: Sample) -> float:
        """Return about the 97.5% limit of what a sample from `mixtures` lacks of d^2 there."""
        return UNSEEN_POINTS * math.hypot(*map(np.linalg.norm, self._terms(mixtures, sample)))

    def components(
        self, mixtures: Sequence[Mixture], sample: Sample, squared: float
    ) -> dict[int, Mixture]:
        """Return components for the edges that `mixtures` cover too thinly, by their side."""
        found = {}
        for (side, views, widths), terms in zip(self._groups, self._terms(mixtures, sample)):
            # No Gaussian helps with a sliver that is thinner than the spacing of the points.
            wide = widths * len(sample.log_proposal) > 1
            thin = np.flatnonzero(wide & (terms > _NOTICEABLE_SHARE * squared))
            if thin.size:
                chosen = thin[np.argsort(-terms[thin])[:_MOST_COMPONENTS]]
                found[side] = self._modes[side].moved_to(views[side].points[chosen])
        return found

    def _terms(self, mixtures: Sequence[Mixture], sample: Sample) -> list[np.ndarray]:
        """What each point would add to d^2 as a member of the sample, or less for a thin sliver."""
        terms = []
        for _, views, widths in self._groups:
            totals = log_sum(sample.log_weights, keepdims=True)
            log_weights = Sample.under(mixtures, views).log_weights - totals
            one_sided = np.isfinite(log_weights).sum(axis=0) == 1
            weights = one_sided * np.exp(np.minimum(log_weights.max(axis=0), 0))
            terms.append(weights / 2 * np.minimum(1, widths * len(sample.log_proposal)))
        return terms


def with_edges(mixtures: Sequence[Mixture], edges: dict[int, Mixture]) -> list[Mixture]:
    """Give each side's mixture its `OneSidedMass.components`."""
    return [
        mixture.blended(edges[side], _EDGE_SHARE) if side in edges else mixture
        for side, mixture in enumerate(mixtures)
    ]


def _prior_edges(pair: Pair, side: int, modes: Mixture) -> np.ndarray:
    """Points where lines from this side's modes leave the other prior's support.

    Along each line one coordinate moves, and the rest follow their mean given that one. So it meets
    a bound on that coordinate where the Gaussian is highest. No model runs here.
    """
    own, other = pair.problems[side].prior, pair.problems[1 - side].prior
    if pair.shares_prior or other.is_gaussian:
        return modes.means[:0]

    def is_outside(points: np.ndarray) -> np.ndarray:
        return ~np.isfinite(pair.across(side, points)).all(axis=-1)

    coordinates = np.argsort(other.white_mask, kind="stable")[: _MOST_LINES // 2]
    labels = np.flatnonzero(~is_outside(modes.means))[: _MOST_LINES // (2 * len(coordinates))]
    if not labels.size:
        return modes.means[:0]
    columns = [modes.roots[label].regression_lines(coordinates) for label in labels]
    lines = np.vstack([np.vstack([each, -each]) for each in columns])
    origins = np.repeat(modes.means[labels], 2 * len(coordinates), axis=0)
    leave = is_outside(origins + 2.0 ** _REACH[1] * lines)
    if not leave.any():
        return modes.means[:0]
    origins, lines = origins[leave], lines[leave]
    inner, outer = (np.full((len(lines), 1), float(end)) for end in _REACH)
    for _ in range(_LINE_BITS):
        middle = (inner + outer) / 2
        outside = is_outside(origins + 2**middle * lines)[:, None]
        inner, outer = np.where(outside, inner, middle), np.where(outside, middle, outer)
    edges = origins + 2**outer * lines
    # This also drops the points at which u overflows, where a model might raise.
    at_edges, at_origins = np.split(log_prior_at(own, np.vstack([edges, origins])), 2)
    return edges[at_edges > at_origins - _PRIOR_FALL]


def _walls(
    pair: Pair, side: int, modes: Mixture, sample: Sample, negligible: float
) -> tuple[np.ndarray, np.ndarray]:
    """Points at which one likelihood vanishes and the other does not, and their slivers' widths.

    They are sought between points of the sample at which a likelihood vanishes and their nearest
    neighbours with a density on both sides, unless those neighbours' weights are `negligible`.
    """
    points, nothing = sample.sides[side].points, (modes.means[:0], np.zeros(0))
    vanishes = np.any([np.isneginf(view.density.log_likelihood) for view in sample.sides], axis=0)
    in_priors = np.all([np.isfinite(view.log_jacobian) for view in sample.sides], axis=0)
    failed = np.flatnonzero(vanishes & in_priors)[:_MOST_FAILURES]
    if not failed.size:
        return nothing
    log_weights = sample.log_weights
    common = np.flatnonzero(np.isfinite(log_weights).all(axis=0))
    if not common.size:
        return nothing
    local = modes.gaussians.to_local(0, points)
    gaps = spatial.distance.cdist(local[failed], local[common])
    nearest, lengths = common[gaps.argmin(axis=1)], gaps.min(axis=1)
    weights = np.exp(log_weights - log_sum(log_weights, keepdims=True)).max(axis=0)[nearest]
    chosen = np.flatnonzero(weights > negligible)[:_MOST_SEGMENTS]

    def densities(points: np.ndarray) -> np.ndarray:
        return np.sum([np.isfinite(v.log_posterior) for v in pair.views_from(side, points)], axis=0)

    ends = points[nearest[chosen]], points[failed[chosen]]
    at_ends = np.isfinite(log_weights[:, failed[chosen]]).sum(axis=0)
    dear = any(problem.traits.expensive for problem in pair.problems)
    found, shares = _bisected(densities, *ends, at_ends, 1 if dear else _POINTS_AT_ONCE)
    differ = shares > 0
    return found[differ], (shares * lengths[chosen])[differ]


def _bisected(
    densities: Callable[[np.ndarray], np.ndarray],
    starts: np.ndarray,
    ends: np.ndarray,
    at_ends: np.ndarray,
    at_once: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Find where each segment leaves the common support, trying `at_once` points a round.

    `densities` counts the posteriors that have density at each point: two at `starts`, and
    `at_ends` at the `ends`. The second result bounds the share of each segment on which just one
    has density. It is zero if both vanish together, and infinite if no end to that part was seen.
    """
    inner, outer, beyond = np.zeros(len(starts)), np.ones(len(starts)), at_ends.copy()
    empty = np.where(at_ends == 0, 1.0, np.inf)  # the nearest place known to have no density
    spans, grid = ends - starts, np.linspace(0, 1, at_once + 2)
    for bits in range(0, _SEGMENT_BITS, at_once.bit_length()):
        rows = np.flatnonzero((beyond == 0) | (bits < _LOCATED_BITS))
        if not rows.size:
            break
        places = inner[rows, None] + (outer - inner)[rows, None] * grid
        points = starts[rows, None] + places[:, 1:-1, None] * spans[rows, None]
        counts = densities(points.reshape(-1, points.shape[-1])).reshape(len(rows), at_once)
        counts = np.c_[np.full(len(rows), 2), counts, beyond[rows]]
        each, first = np.arange(len(rows)), np.argmax(counts < 2, axis=1)
        inner[rows], outer[rows] = places[each, first - 1], places[each, first]
        beyond[rows] = counts[each, first]
        empty[rows] = np.minimum(empty[rows], np.where(counts == 0, places, np.inf).min(axis=1))
    return starts + outer[:, None] * spans, np.where(beyond == 1, empty - inner, 0)
