"""The Hellinger distance between two posteriors.

`distance_between` takes the first of three estimators that can be trusted: the closed form
(`gaussian.py`), importance sampling from a proposal for each side (`_by_weights`), and pooled MCMC
draws (`_by_draws`).
"""

import dataclasses
from typing import Any, cast

import jax
import numpy as np

from .._core.inputs import KeyLike, as_key, as_positive, check_choice, child_key, host_generator
from .._core.policy import LEAST_IMPORTANCE_EFFICIENCY, MOST_UNKNOWNS_FOR_CLOSED_FORM
from .._core.weights import effective_size, normalised
from .._modes.search import ModeSearch, check_concrete, search_modes
from .._problem.estimator import is_estimated
from .._problem.meshes import on_one_mesh
from .._problem.problem import InverseProblem, check_problem, with_enough_steps
from .._problem.random_problem import RandomProblem
from .._runtime.programs import call_type
from .._runtime.resources import power_of_two_above
from .._runtime.workers import meanwhile
from .._sample.diagnostics import bulk_ess
from .._sample.mixture import Mixture
from .._sample.sample import sample
from .estimated import estimated_distance
from .estimators import (
    Tail,
    influences,
    pooled_estimate,
    pooled_weights,
    squared_distance,
    summed_estimate,
    with_comparison,
    without_inner_floor,
)
from .floors import probe_lines, problem_floor
from .gaussian import gaussian_distance, has_closed_form
from .pair import Pair, Sample, View
from .proposal import Proposal, fit_proposal
from .result import Distance, Estimate, resolve
from .support import NEGLIGIBLE_SHARE, UNSEEN_POINTS, OneSidedMass, with_edges

_RTOL = 0.005  # by default; a 95% interval then reaches 1% each way
_REPLICATES = 32  # their scatter gives a standard error to within an eighth of itself
_FEWEST_PER_SET = 64  # points in a replicate from one side; fewer would hide a heavy tail
_MOST_PER_SET = 2048  # bounds the time spent on an `rtol` that is out of reach
_MOST_NUMBERS = 2**24  # in the points of a sample, which then take 128 MB
_MOST_WORK = 2**28  # points times data; it bounds the time where each point is dear
_REFITS = 4  # of the proposals to the terms of d^2; each costs a sample
_MOST_GROWTH = 8  # of one sample over the last, whose error is only a rough forecast
_SPARE_GROWTH = 1.2  # over that forecast, so that the next sample is usually the last
_OVERSHOOT = 0.5  # of rtol, which a last sample's error may exceed by chance
_CHAINS = 4  # enough for R-hat, and long enough to cut into blocks
_FIRST_DRAWS = 4096  # for each chain; a second attempt has four times as many
_CAREFUL: dict[str, Any] = {"warmup": 4096, "target_acceptance": 0.97}  # of the second attempt
_MOST_DIVERGENT = 1e-4  # the share of transitions; more show a region that chains cannot enter
_FEWEST_EFFECTIVE_DRAWS = 10 * _REPLICATES  # so that blocks are nearly independent


def hellinger(
    a: InverseProblem | RandomProblem,
    b: InverseProblem | RandomProblem,
    *,
    key: KeyLike = 0,
    method: str = "auto",
    rtol: float | None = None,
) -> Distance:
    """Estimate the distance d between two posteriors, where d^2 = (1/2) int (sqrt p - sqrt q)^2.

    The priors may differ, even in support or in the grids of their fields. A marginal posterior
    stands for its limit of infinitely many realisations: their bias is removed and their error is
    in `stderr`. A random problem without an exact one stands for its marginal posterior. The priors
    must then be the same, and only an `rtol` asks for more than 64 estimates at 512 points.

    Args:
        key: a JAX key or an integer seed, for the points.
        method: "auto" takes the first of these that can be trusted. "gaussian" is the closed
            form, for `Linear` models with Gaussian priors and fixed Gaussian noise. "qmc" uses
            scrambled Sobol points from the Laplace approximations at all modes of both
            posteriors. "importance" first refits those to weighted points, until no heavy
            tail is left in the terms of the sum. "draws" uses MCMC draws from both sides.
        rtol: the relative standard error to aim for, with up to 131,072 points, or fewer beyond
            2048 data. By default it is 0.005, but then "draws" stops once its chains can be
            trusted, and a `BlackBox` once its 4096 points can.
    """
    rtol = None if rtol is None else float(as_positive(rtol, "rtol"))
    if is_estimated((a, b)):
        check_choice(method, "method, for a likelihood that is only estimated,", ["auto"])
        return estimated_distance(a, b, as_key(key), rtol)
    check_problem(a, "a")
    check_problem(b, "b")
    check_choice(method, "method", ["auto", "gaussian", "qmc", "importance", "draws"])
    a, b = cast(tuple[InverseProblem, InverseProblem], (a, b))
    return distance_between(a, b, as_key(key), method, rtol or _RTOL, insist=rtol is not None)


def distance_between(
    a: InverseProblem,
    b: InverseProblem,
    key: jax.Array,
    method: str,
    rtol: float,
    insist: bool = False,
    points: int = 0,
) -> Distance:
    """Do the work of `hellinger`, on at least this many points.

    To `insist` on `rtol` is to pay for it even in MCMC draws or in runs of an expensive model.
    """
    a, b = on_one_mesh(a, b)
    shapes = [jax.tree.map(lambda leaf: leaf.shape, problem.prior.template) for problem in (a, b)]
    if shapes[0] != shapes[1] or a.prior.dimension != b.prior.dimension:
        raise ValueError(
            f"a and b must have the same unknowns, got shapes {shapes[0]} and {shapes[1]}"
        )
    if method in ("auto", "gaussian") and has_closed_form(a, b):
        return gaussian_distance(a, b)
    if method == "gaussian":
        raise ValueError(
            "method='gaussian' needs Linear models with Gaussian priors and fixed GaussianNoise, "
            f"and at most {MOST_UNKNOWNS_FOR_CLOSED_FORM} unknowns"
        )
    check_concrete(a)
    with meanwhile(search_modes, b, when=call_type((a,)) != call_type((b,))):
        first = search_modes(a)
    searches = first, search_modes(b)

    def measure(*problems: InverseProblem) -> Distance:
        generator = host_generator(key)
        lines = [probe_lines(found.modes[0], generator) for found in searches]
        floor = sum(map(problem_floor, problems, lines))
        task = _Task(Pair(*problems), searches, generator, floor, rtol, insist, points)
        if method != "draws" and (distance := _by_weights(task, adapt=method != "qmc")):
            return distance
        if method not in ("auto", "draws"):
            raise RuntimeError(f"too few points carry weight under method={method!r}; use 'auto'")
        return _by_draws(task, a, b)

    return dataclasses.replace(
        with_enough_steps(measure, *(found.problem for found in searches)),
        modes=max(len(found.modes) for found in searches),
        starts=max(found.starts for found in searches),
    )


@dataclasses.dataclass(frozen=True)
class _Task:
    """What both Monte Carlo estimators need. `floor` is the least distance that can be seen."""

    pair: Pair
    searches: tuple[ModeSearch, ModeSearch]
    generator: np.random.Generator
    floor: float
    rtol: float
    insist: bool
    points: int


def _by_weights(task: _Task, adapt: bool) -> Distance | None:
    """Half the points come from each side's proposal. None if the weights cannot be trusted."""
    problems, least = task.pair.problems, task.floor**2
    proposals = [
        fit_proposal(problem, found, task.generator, adapt)
        for problem, found in zip(problems, task.searches)
    ]
    if min(proposal.efficiency for proposal in proposals) < LEAST_IMPORTANCE_EFFICIENCY:
        return None
    size, most = _set_sizes(task)
    refits = _REFITS * (adapt and proposals[0].laplace.is_dense)
    thrifty = not task.insist and any(problem.traits.expensive for problem in problems)
    one_sided: OneSidedMass | None = None
    edges: dict[int, Mixture] = {}
    final = False
    while True:
        mixtures = with_edges([proposal.mixture for proposal in proposals], edges)
        drawn = _drawn(task, mixtures, size)
        log_p, log_q = normalised(drawn.log_weights)
        squared, influence = influences(log_p, log_q)
        tail, fewest = Tail.of(influence), min(effective_size(log_p), effective_size(log_q))
        degenerate = fewest < LEAST_IMPORTANCE_EFFICIENCY * _REPLICATES * size / 2
        if one_sided is None and not degenerate:
            modes = [proposal.laplace for proposal in proposals]
            one_sided = OneSidedMass(task.pair, modes, drawn, max(squared, least))
            if edges := one_sided.components(mixtures, drawn, max(squared, least)):
                continue
        matters = squared > least and tail.unseen > NEGLIGIBLE_SHARE * squared
        usable = not degenerate and (tail.is_usable or not matters)
        heavy = not usable or (matters and not tail.is_light and not final)
        if fewest and refits and heavy:
            proposals = _refitted(proposals, drawn, np.abs(influence) / max(squared, least))
            refits, final = refits - 1, False
            continue
        if degenerate or one_sided is None or (size >= most and not usable):
            return None
        plain = summed_estimate(squared, influence, _REPLICATES)
        plain = plain.allowing(one_sided.unseen(mixtures, drawn))
        estimate = _allow_for_realisations(plain, drawn.sides, [log_p, log_q])
        # More points cannot reduce the error that comes from the realisations.
        inner = plain._replace(variance=estimate.variance - plain.variance).relative_error
        excess = plain.relative_error / max(task.rtol, inner / 2)
        # Uneven terms seem most precise where they fall short, so a run that stopped at its
        # first good sample would be biased. That sample only fixes the size of a last one.
        fitted = any(proposal.fitted for proposal in proposals)
        precise = usable and excess <= (1 + _OVERSHOOT * final) and (final or not fitted)
        if size >= most or squared <= least or precise or (thrifty and usable):
            method = "qmc" if all(p.method == "qmc" for p in proposals) else "importance"
            distance = resolve(estimate, task.floor, method, _failures(drawn.sides))
            return with_comparison(distance, log_p, log_q)
        growth = _SPARE_GROWTH * excess**2
        final = fitted and growth < _MOST_GROWTH
        size = min(most, power_of_two_above(int(size * np.clip(growth, 1, _MOST_GROWTH)) + 1))


def _set_sizes(task: _Task) -> tuple[int, int]:
    """The first and the largest number of points in a replicate from one side."""
    problems, sets = task.pair.problems, 2 * _REPLICATES
    outputs = max(problem.likelihood.size for problem in problems)
    most = min(
        _MOST_PER_SET,
        power_of_two_above(_MOST_NUMBERS // (sets * problems[0].prior.dimension)),
        power_of_two_above(1 + _MOST_WORK // (sets * outputs)),
    )
    return max(_FEWEST_PER_SET, power_of_two_above(1 + task.points // sets)), most


def _sets(mixtures: list[Mixture], generator: np.random.Generator, size: int) -> list[np.ndarray]:
    return [m.draw(generator, _REPLICATES, size).reshape(_REPLICATES, size, -1) for m in mixtures]


def _drawn(task: _Task, mixtures: list[Mixture], size: int) -> Sample:
    sides = task.pair.views(_sets(mixtures, task.generator, size))
    own = [mixture.log_density(side.points) for mixture, side in zip(mixtures, sides)]
    for side, log_density in zip(sides, own):
        side.density.require_solved(np.where(np.isinf(side.log_jacobian), np.inf, log_density))
    return Sample.from_densities(own, sides)


def _refitted(proposals: list[Proposal], drawn: Sample, carried: np.ndarray) -> list[Proposal]:
    """Each side covers its own mass, and its part of the share of d^2 that is `carried` there."""
    log_weights = normalised(drawn.log_weights)
    with np.errstate(divide="ignore", invalid="ignore"):
        gain = np.logaddexp(0, np.nan_to_num(np.log(carried) - np.logaddexp(*log_weights)))
    return [
        proposal.extended(side.points, own + gain, drawn.log_proposal + side.log_jacobian)
        for proposal, side, own in zip(proposals, drawn.sides, log_weights)
    ]


def _by_draws(task: _Task, a: InverseProblem, b: InverseProblem) -> Distance:
    """`a` and `b` are the user's own problems, whose searches `sample` can reuse."""

    def attempt(count: int) -> Distance:
        blocks = [posterior_blocks(problem, task.generator, count) for problem in (a, b)]
        size = min(block.shape[1] for block in blocks)
        sides = task.pair.views([block[:, :: block.shape[1] // size] for block in blocks])
        log_ratio = sides[1].log_posterior - sides[0].log_posterior
        estimate = pooled_estimate(log_ratio.reshape(_REPLICATES, -1))
        if np.isinf(log_ratio).reshape(_REPLICATES, -1).any(axis=1).mean() < 1 / 2:
            estimate = estimate.allowing(_unseen_by_draws(task, estimate.squared))
        weights = pooled_weights(log_ratio)
        estimate = _allow_for_realisations(estimate, sides, list(weights))
        return with_comparison(resolve(estimate, task.floor, "draws", _failures(sides)), *weights)

    distance = attempt(task.points // 2)
    if task.insist and distance.resolved and distance.stderr > task.rtol * distance.distance:
        return attempt(max(task.points // 2, _REPLICATES * _MOST_PER_SET))
    return distance


def _unseen_by_draws(task: _Task, squared: float) -> float:
    """What the draws may lack of d^2, where most of their blocks never left the common support.

    Points from the Laplace approximations show whether there is any mass outside it. Their weights
    may be poor, but chains that have mixed cannot have missed more than a few effective draws.
    """
    modes = [Mixture.of_modes(found) for found in task.searches]
    sets = _sets(modes, task.generator.spawn(1)[0], _FEWEST_PER_SET)
    drawn, most = (
        Sample.under(modes, task.pair.views(sets)),
        UNSEEN_POINTS / _FEWEST_EFFECTIVE_DRAWS,
    )
    if not np.isfinite(drawn.log_weights).any(axis=1).all():
        return most / 2
    one_sided = OneSidedMass(task.pair, modes, drawn, max(squared, task.floor**2))
    return min(one_sided.unseen(modes, drawn), most / 2)


def posterior_blocks(
    problem: InverseProblem, generator: np.random.Generator, count: int = 0
) -> np.ndarray:
    """Return at least `count` white draws, as nearly independent (blocks, draws, dimension).

    Chains that diverge have met a part of the posterior that they cannot enter, and R-hat does not
    show that. So they get shorter steps, and are not trusted if they still diverge.
    """
    for draws, options in (_FIRST_DRAWS, {}), (4 * _FIRST_DRAWS, _CAREFUL):
        draws = max(draws, power_of_two_above(1 + count // _CHAINS))
        samples = sample(problem, key=child_key(generator), chains=_CHAINS, draws=draws, **options)
        mixed = samples.converged and np.all(bulk_ess(samples.monitors) >= _FEWEST_EFFECTIVE_DRAWS)
        if mixed and samples.divergences - samples.failures <= _MOST_DIVERGENT * _CHAINS * draws:
            blocks = samples.white_draws.reshape(_REPLICATES, -1, problem.prior.dimension)
            return blocks.astype(float)
    raise RuntimeError(
        "no estimator can be trusted on this posterior: importance weights degenerate, and MCMC "
        f"does not converge.\n{samples}"
    )


def _allow_for_realisations(
    estimate: Estimate, sides: list[View], log_weights: list[np.ndarray]
) -> Estimate:
    """Remove the inner Monte Carlo floor of marginal posteriors, and add their error."""
    variants = list(log_weights)
    for i, side in enumerate(sides):
        if (sums := side.density.sums) is not None:
            sums.require_enough(np.exp(normalised(log_weights[i])))
            variants[i] = sums.reweighted_without_each_group(log_weights[i])
    marginal = [i for i, variant in enumerate(variants) if variant.ndim == 2]
    # Two marginals may share their realisations, so equal groups are left out together.
    if len(marginal) == 2 and variants[0].shape == variants[1].shape:
        return without_inner_floor(estimate, squared_distance(variants[0], variants[1]))
    plain = estimate.squared
    for i in marginal:
        left_out = squared_distance(variants[i], log_weights[1 - i])
        corrected = without_inner_floor(estimate._replace(squared=plain), left_out)
        estimate = corrected._replace(squared=estimate.squared + corrected.squared - plain)
    return estimate


def _failures(sides: list[View]) -> int:
    return sum(side.density.failures for side in sides)
