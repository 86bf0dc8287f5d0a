"""The Hellinger distance between two posteriors."""

from typing import Any

import jax
import numpy as np

from .._batch.memory import power_of_two_above
from .._batch.programs import call_type
from .._batch.workers import meanwhile
from .._core.inputs import as_key, as_positive, check_choice, child_key, host_generator
from .._core.weights import effective_size
from .._mcmc.sample import sample
from .._model.effort import with_enough_steps
from .._model.meshes import on_one_mesh
from .._model.problem import InverseProblem, check_problem
from .._optimise.search import check_concrete, survey
from .estimators import pooled_estimate, pooled_weights, weighted_estimate, with_comparison
from .floors import probe_lines, problem_floor
from .gaussian import gaussian_distance, has_closed_form
from .pair import View, allow_for_realisations, views
from .proposal import LEAST_EFFICIENCY, Proposal, fit_proposal
from .result import Distance, Estimate, resolve

_REPLICATES = 32
_FEWEST_PER_SET, _MOST_PER_SET = 64, 2048
_MOST_NUMBERS, _MOST_WORK = 2**24, 2**28


def hellinger(
    a: InverseProblem, b: InverseProblem, *, key: Any = 0, method: str = "auto", rtol: float = 0.005
) -> Distance:
    """The distance d between two posteriors, where d^2 = (1/2) int (sqrt p - sqrt q)^2.

    The priors may differ, even in support or in the grids of their fields. A marginal posterior
    stands for its limit of infinitely many realisations: their bias is removed and their error is
    in `stderr`.

    Args:
        method: "auto" takes the first of these that can be trusted. "gaussian" is the closed
            form, for `Linear` models with Gaussian priors and fixed Gaussian noise. "qmc" uses
            scrambled Sobol points from the Laplace approximations at all modes of both
            posteriors. "importance" first refits those to weighted points. "draws" uses MCMC
            draws from both sides.
        rtol: the relative standard error that "qmc" and "importance" aim for, with up to
            131,072 points, or fewer beyond 2048 data.
    """
    check_problem(a, "a")
    check_problem(b, "b")
    check_choice(method, "method", ["auto", "gaussian", "qmc", "importance", "draws"])
    key, rtol = as_key(key), float(as_positive(rtol, "rtol"))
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
            "and at most 4096 unknowns"
        )
    check_concrete(a)
    with meanwhile(survey, b, when=call_type((a,)) != call_type((b,))):
        first = survey(a)
    surveys = first, survey(b)

    def measure(*problems: InverseProblem) -> Distance:
        generator = host_generator(key)
        lines = [probe_lines(found.modes[0], generator) for found in surveys]
        floor = sum(map(problem_floor, problems, lines))
        if method != "draws":
            proposals = [
                fit_proposal(problem, found, generator, adapt=method != "qmc")
                for problem, found in zip(problems, surveys)
            ]
            if (distance := _by_weights(problems, proposals, generator, floor, rtol)) is not None:
                return distance
            if method != "auto":
                raise RuntimeError(
                    f"too few points carry weight under method={method!r}; use 'auto'"
                )
        return _by_draws(problems, [posterior_blocks(p, generator) for p in (a, b)], floor)

    return with_enough_steps(measure, *(found.problem for found in surveys))


def _by_weights(
    problems: tuple[InverseProblem, ...],
    proposals: list[Proposal],
    generator: np.random.Generator,
    floor: float,
    rtol: float,
) -> Distance | None:
    """Half the points come from each side's proposal. None if the weights cannot be trusted."""
    if min(proposal.efficiency for proposal in proposals) < LEAST_EFFICIENCY:
        return None
    dimension = problems[0].prior.dimension
    outputs = max(problem.likelihood.size for problem in problems)
    most = min(_MOST_PER_SET, power_of_two_above(_MOST_NUMBERS // (2 * _REPLICATES * dimension)))
    most = min(most, power_of_two_above(1 + _MOST_WORK // (2 * _REPLICATES * outputs)))
    size = _FEWEST_PER_SET
    most = size if any(problem.is_external for problem in problems) else most
    while True:
        sets = [
            p.mixture.draw(generator, _REPLICATES, size).reshape(_REPLICATES, size, -1)
            for p in proposals
        ]
        sides = views(problems, sets)
        own = [p.mixture.log_density(side.points) for p, side in zip(proposals, sides)]
        log_proposal = np.logaddexp(*(q - side.log_jacobian for q, side in zip(own, sides)))
        log_proposal[np.isinf(log_proposal)] = 0  # beyond floating point for both priors
        for side, log_density in zip(sides, own):
            side.density.require_solved(np.where(np.isinf(side.log_jacobian), np.inf, log_density))
        log_p, log_q = (side.log_posterior - log_proposal for side in sides)
        if (
            min(effective_size(log_p), effective_size(log_q))
            < LEAST_EFFICIENCY * _REPLICATES * size / 2
        ):
            return None
        plain = weighted_estimate(log_p, log_q, _REPLICATES)
        estimate = allow_for_realisations(plain, sides, [log_p, log_q])
        # More points cannot reduce the error that comes from the realisations.
        aim = max(rtol, _realisation_error(plain, estimate) / 2)
        if size >= most or plain.squared <= floor**2 or plain.relative_error <= aim:
            method = "qmc" if all(p.method == "qmc" for p in proposals) else "importance"
            return with_comparison(resolve(estimate, floor, method, _failures(sides)), log_p, log_q)
        size = min(
            most,
            power_of_two_above(int(size * min(1.2 * (plain.relative_error / aim) ** 2, 8)) + 1),
        )


def _realisation_error(plain: Estimate, estimate: Estimate) -> float:
    return plain._replace(variance=estimate.variance - plain.variance).relative_error


def posterior_blocks(problem: InverseProblem, generator: np.random.Generator) -> np.ndarray:
    """White posterior draws, as nearly independent blocks: (blocks, draws, dimension)."""
    for draws in (4096, 16384):
        samples = sample(problem, key=child_key(generator), draws=draws, warmup=draws // 4)
        if samples.converged and samples.divergences - samples.failures <= 0.01 * 4 * draws:
            return samples.white_draws.reshape(_REPLICATES, -1, problem.prior.dimension).astype(
                float
            )
    raise RuntimeError(
        "no estimator can be trusted on this posterior: importance weights degenerate, and MCMC "
        f"does not converge.\n{samples}"
    )


def _by_draws(
    problems: tuple[InverseProblem, ...], blocks: list[np.ndarray], floor: float
) -> Distance:
    size = min(block.shape[1] for block in blocks)
    sides = views(problems, [block[:, :: block.shape[1] // size] for block in blocks])
    log_ratio = sides[1].log_posterior - sides[0].log_posterior
    estimate = pooled_estimate(log_ratio.reshape(_REPLICATES, -1))
    weights = pooled_weights(log_ratio)
    estimate = allow_for_realisations(estimate, sides, list(weights))
    return with_comparison(resolve(estimate, floor, "draws", _failures(sides)), *weights)


def _failures(sides: list[View]) -> int:
    return sum(side.density.failures for side in sides)
