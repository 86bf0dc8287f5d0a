"""The distances at one size, from a table of Phi_N over realisations and integration points.

Each row of the table turns the points' weights into those of one sample posterior. With p the
exact posterior's normalised weights and q the row's, d^2 = sum (sqrt p - sqrt q)^2 / 2.

- The sample distance is the root of the mean of d^2 over the rows.
- The marginal posterior has the mean of the rows' likelihoods. Its d^2 is biased upwards by the
  finite number of rows, which a jackknife over groups of rows corrects.
- The average posterior has the mean of the rows' normalised weights.

The points are drawn for the exact posterior. If they miss where the approximations have mass,
they are drawn again from a wider proposal. If rare, large errors carry the mean, the rows are
chosen by a `Screen`. The table is reduced on its device, by the programs of `posteriors.py`.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from .._core.inputs import Array
from .._core.weights import normalised
from .._distance.estimators import Tail, summed_estimate, without_inner_floor
from .._distance.floors import rounding_floor
from .._distance.result import Comparison, Distance, Estimate, resolve, unknown
from .._problem.identity import digest
from .._problem.law import Realisations
from .._problem.likelihood import potential_at
from .._problem.marginal import GROUPS, slabs_of
from .._runtime.batch import map_rows
from .._runtime.checkpoint import Checkpoint
from .._runtime.progress import Progress, Stretch
from .._sample.mixture import Mixture
from .posteriors import FEWEST_EFFECTIVE_POINTS, Pooled, Reduction, RowSums, compiling
from .reference import Reference, Rule
from .screen import UNSEEN_EVENTS, Concentration, Screen, ScreeningPlan

PROBED_REALISATIONS = 32  # are tested for rounding and spurious modes; a 16th of the default
_CLAIMED_ENTRIES = np.s_[:4, ::16]  # of the probes' table, which a checkpoint holds and compares
_LARGEST_DOUBT = 0.02  # of d^2 may come from posteriors on too few points; its error is larger
_LARGEST_UNSEEN = 0.02  # of d^2; a study's error from 512 realisations is about three times that
_MOST_WIDENINGS = 4  # each evaluates the whole table again
_MOST_GROWTH = 8  # of the number of points by widening, which bounds its cost
_SPURIOUS_SHARE = 0.5  # of the points go to spurious modes; twice as many are drawn in all
_WIDENED_SHARE = 0.7  # of the points go to a widened proposal; the rest cover the exact posterior
_MOST_KEPT_ENTRIES = 2**21  # of a table that is kept for `analyse`; a slab takes as much memory


class Level(NamedTuple):
    """The distances at one size.

    Attributes:
        evaluations: how many values of Phi_N are behind them.
        floor: the distance that rounding and the exact solver would hide.
        rule, screen: the final integration points and the screen, if the approximation is random.
        potentials: the rows of Phi_N on those points, in slabs; none if they are too many.
        heavy_tailed: whether the intervals allow for rare, large errors.
        unbounded: whether nothing but d^2 <= 1 limits what such errors may add.
    """

    sample: Distance
    marginal: Distance
    average: Distance
    evaluations: int
    floor: float
    rule: Rule | None = None
    screen: Screen | None = None
    potentials: Sequence[Array] = ()
    heavy_tailed: bool = False
    unbounded: bool = False


class _Measured(NamedTuple):
    """An estimate of d^2. `squared` is its plain value, on the weights behind `comparison`."""

    estimate: Estimate
    comparison: Comparison
    squared: float
    influence: np.ndarray  # of each point on d^2


@dataclasses.dataclass(frozen=True)
class _Evaluation:
    """What all the realisations give on one rule. An estimate that is not to be trusted is None."""

    sample: _Measured | None
    marginal: _Measured | None
    average: _Measured | None
    covered: bool  # whether the points cover the approximate posteriors
    log_pooled: np.ndarray  # the weights of the approximate posteriors, all together
    failures: int
    concentration: Concentration  # of the realisations' d^2
    slabs: Sequence[Array]  # of Phi_N, if they were kept


def measure_level(
    reference: Reference,
    realisations: Realisations,
    count: int,
    plan: ScreeningPlan,
    generator: np.random.Generator,
    checkpoint: Checkpoint,
    name: str,
    bar: Progress | None,
) -> Level:
    """Estimate the three distances from `count` realisations. `name` is for the checkpoint."""
    probed = np.arange(min(count, PROBED_REALISATIONS))
    probes = realisations.table(probed, reference.probes).astype(float)
    part = f"approximation of {name.replace('-', ' ')}"
    checkpoint.claim(name, lambda: {part: probes[_CLAIMED_ENTRIES]})
    floor = reference.floor + rounding_floor(probes)
    stretch = None if bar is None else Stretch(bar, count * len(reference.rule.points))

    def evaluate(rule: Rule) -> _Evaluation:
        # The label holds the points, so that a stored table on other points is never mixed in.
        label = f"{name}-{digest(rule.points)[:16]}"
        slabs = slabs_of(realisations, count, rule.u, checkpoint, label, stretch)
        with compiling(len(rule.points), count):  # for a rule of another size than the usual
            return _evaluate(rule, realisations, count, slabs)

    rule, proposal = reference.rule, reference.mixture
    if proposal is not None and (spurious := reference.spurious_modes(realisations, probed)):
        proposal = proposal.blended(spurious, _SPURIOUS_SHARE)
        rule = reference.rule_from(proposal, 2 * len(rule.points), generator)
    screen = Screen(realisations, reference.rule, generator.spawn(1)[0], checkpoint, name)
    needs_screen = not realisations.law.light_tailed
    with screen.compiling(when=needs_screen):
        found = evaluate(rule)
    if proposal is not None:
        rule, found = _widen(reference, proposal, rule, found, evaluate, floor, generator)

    heavy, unbounded = found.concentration.is_heavy(floor), False
    if needs_screen:
        screen.extend(plan.at_first)
        heavy = heavy or plan.suspected or screen.is_heavy(floor)
    estimates = found.sample, found.marginal, found.average
    if heavy:
        screen.extend(plan.if_heavy)
        share = screen.unseen_share(floor)
        unbounded, screened = share is None, _by_screen(rule, screen, count, share)
        marginal_tail, average_tail = (_with_tail(x, screened, count) for x in estimates[1:])
        estimates = screened, marginal_tail, average_tail

    def resolved(each: _Measured | None) -> Distance:
        if each is None:
            return unknown(rule.method, found.failures)
        distance = resolve(each.estimate, floor, rule.method, found.failures)
        return distance.compared(each.comparison, each.squared)

    sample, marginal, average = map(resolved, estimates)
    evaluations = count * len(rule.points)
    return Level(
        sample, marginal, average, evaluations, floor, rule, screen, found.slabs, heavy, unbounded
    )


def _evaluate(
    rule: Rule, realisations: Realisations, count: int, slabs: Iterable[Array]
) -> _Evaluation:
    """Estimate the distances from the slabs of a table of Phi_N."""
    kept: list[Array] = []
    if count * len(rule.points) <= _MOST_KEPT_ENTRIES:
        slabs = kept = list(slabs)
    reduction = Reduction(rule.log_base, rule.log_exact, count)
    totals = reduction.added_up(slabs, np.full(count, 1 / count), realisations.paired)
    closed = realisations.law.marginal(realisations.exact)
    closed_form = None if closed is None else map_rows(potential_at, closed, rule.u.u)
    marginal, average = reduction.pooled(totals, closed_form)
    (rows, influence), likelihoods = totals.fetched(), totals.likelihoods

    units = math.ceil(count / (1 + realisations.paired))  # a pair is one independent draw
    scatter = max(rows.unit_squares - rows.units**2 / units, 0) / (units - 1)
    sample = _of_samples(rule, rows, influence, scatter / units, units - 1)
    sample_covered = rows.doubt <= _LARGEST_DOUBT * sample.squared

    is_exact, groups = closed is not None, min(units, GROUPS)
    has_enough = is_exact or not marginal.sums.alive or likelihoods.has_enough(marginal.weights)
    is_spread = 0 < marginal.weights @ marginal.weights <= 1 / (2 * FEWEST_EFFECTIVE_POINTS)
    marginal_covered = is_spread or marginal.sums.squared > 1 - _LARGEST_DOUBT
    with np.errstate(divide="ignore"):
        log_pooled = np.log(rows.alive * average.weights + marginal.weights)
    return _Evaluation(
        sample=sample if sample_covered else None,
        marginal=(
            _of_pooled(rule, marginal, 0 if is_exact else groups)
            if has_enough and marginal_covered
            else None
        ),
        average=_of_pooled(rule, average, groups) if sample_covered and not rows.thin else None,
        covered=bool(sample_covered and (marginal_covered or not has_enough)),
        log_pooled=log_pooled,
        failures=likelihoods.failures,
        concentration=Concentration(
            rows.squared, rows.squared**2 / (count * rows.fourth) if rows.fourth else 1.0
        ),
        slabs=kept,
    )


def _of_samples(
    rule: Rule, rows: RowSums, influence: np.ndarray, variance: float, freedom: float
) -> _Measured:
    """Estimate the mean d^2, with this variance from the realisations added to the points'."""
    estimate = summed_estimate(rows.squared, influence, rule.replicates)
    estimate = estimate.with_variance(variance, freedom).allowing(rows.doubt)
    return _Measured(estimate, rows.comparison, rows.squared, influence)


def _of_pooled(rule: Rule, pooled: Pooled, groups: int) -> _Measured:
    """Estimate d^2 to one posterior, with a jackknife if it rests on any groups."""
    squared = pooled.sums.squared
    estimate = summed_estimate(squared, pooled.influence, rule.replicates)
    if groups:
        estimate = without_inner_floor(estimate, pooled.left_out[:groups])
    return _Measured(estimate, pooled.sums.comparison, squared, pooled.influence)


def _widen(
    reference: Reference,
    proposal: Mixture,
    rule: Rule,
    found: _Evaluation,
    evaluate: Callable[[Rule], _Evaluation],
    floor: float,
    generator: np.random.Generator,
) -> tuple[Rule, _Evaluation]:
    """Move the proposal and evaluate again, for as long as the points miss what carries d^2."""
    for attempt in range(_MOST_WIDENINGS):
        if reference.mixture is None or not proposal.is_dense or np.isinf(found.log_pooled).all():
            break
        if not found.covered:
            proposal = proposal.refitted(rule.points, found.log_pooled)
        elif (log_weights := _beyond_the_points(found, floor)) is not None:
            proposal = proposal.extended(rule.points, log_weights, rule.log_proposal)
        else:
            break
        # Points that cover the posteriors may only need a better place.
        growth = 1 if found.covered and not attempt else 2
        size = min(growth * len(rule.points), _MOST_GROWTH * len(reference.rule.points))
        blend = reference.mixture.blended(proposal, _WIDENED_SHARE)
        rule = reference.rule_from(blend, size, generator)
        found = evaluate(rule)
    return rule, found


def _beyond_the_points(found: _Evaluation, floor: float) -> np.ndarray | None:
    """Return log weights of what carries a distance, if its error lies beyond the points."""
    for each in (found.sample, found.marginal):
        if each is not None and each.squared > floor**2:
            unseen = Tail.of(each.influence).unseen
            if unseen > _LARGEST_UNSEEN * each.squared and 4 * unseen**2 > each.estimate.variance:
                with np.errstate(divide="ignore"):
                    own = normalised(np.log(np.abs(each.influence)))
                return np.logaddexp(own, normalised(found.log_pooled))
    return None


def _by_screen(rule: Rule, screen: Screen, count: int, share: float | None) -> _Measured | None:
    """Estimate the mean d^2 of all screened realisations, from about `count` of them.

    Each is weighted by the inverse of its chance of being chosen (Horvitz and Thompson, 1952).
    `share` is the part of the mean that may lie beyond them all, if their tail can say.
    """
    numbers, shares = screen.chosen(count)
    if len(numbers) < 2:
        return None
    reduction = Reduction(rule.log_base, rule.log_exact, count)
    rows, influence = reduction.added_up(screen.tables(numbers, rule), shares, False).fetched()
    found = _of_samples(rule, rows, influence, rows.fourth, len(numbers) - 1)
    unseen = UNSEEN_EVENTS / len(screen.squares)
    if share is not None:
        unseen = min(unseen, share * found.squared)
    return found._replace(estimate=found.estimate.allowing(unseen))


def _with_tail(pooled: _Measured | None, sample: _Measured | None, count: int) -> _Measured | None:
    """Widen the error of a marginal or average posterior for the rare realisations that it lacks.

    They can move it no further than they lie from the exact posterior themselves.
    """
    if pooled is None or sample is None:
        return None
    whole = sample.squared + 2 * sample.estimate.variance**0.5
    return pooled._replace(estimate=pooled.estimate.allowing(min(UNSEEN_EVENTS / count, whole)))
