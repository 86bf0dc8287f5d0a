"""Convergence studies."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .._batch.memory import require_memory
from .._batch.workers import meanwhile, progress_bar
from .._core.inputs import as_count, as_key, as_vector, child_key, host_generator
from .._distance.density import density_at
from .._model.effort import with_enough_steps
from .._model.prior import same_prior
from .._model.problem import InverseProblem, check_problem
from .._model.random_problem import RandomProblem
from .._optimise.search import check_searchable, survey
from .deterministic import deterministic_study
from .level import measure_level
from .map_errors import measure_map_errors
from .reference import Reference
from .results import Curve, Study


def convergence_study(
    problem: InverseProblem,
    approximate: Callable[[int], RandomProblem | InverseProblem],
    sizes: Any,
    *,
    key: Any,
    realisations: int = 512,
    points: int | None = None,
    map_errors: bool = False,
    progress: bool | None = None,
) -> Study:
    """Hellinger distances from `problem`'s posterior to those of `approximate(N)`, and their rates.

    The sample curve is sqrt(E d^2) over sample posteriors. The marginal curve is the distance to
    the posterior with likelihood E exp(-Phi_N), with the bias from finitely many realisations
    removed. Standard errors cover both the realisations and the integration points.

    Args:
        approximate: from a size N to a `RandomProblem` with the same prior; or to an
            `InverseProblem`, whose fields may lie on another grid. Then both curves are the same.
        sizes: distinct whole numbers; the results keep their order.
        realisations: per size, in antithetic pairs where the law has them.
        points: the least number of integration points; by default 1024.
        map_errors: also compare MAP estimates, on up to 128 realisations of each size.
    """
    check_problem(problem)
    sizes = np.array([as_count(size, "sizes") for size in as_vector(sizes, "sizes")])
    if not len(sizes) or len(set(sizes)) < len(sizes):
        raise ValueError(f"sizes must hold one or more distinct numbers, got {sizes}")
    key, count = as_key(key), as_count(realisations, "realisations", minimum=4)
    points = None if points is None else as_count(points, "points")
    require_memory(256 * (points or 0) + count, "the points and realisations of this study")
    if not callable(approximate):
        raise ValueError(
            f"approximate must be a function of the size, got {type(approximate).__name__}"
        )
    check_searchable(problem, dense=False)
    with meanwhile(lambda: density_at(problem, np.zeros((1, problem.prior.dimension)))):
        randoms = [_checked(problem, approximate(int(size)), size) for size in sizes]
        found = survey(problem)
    fixed = [isinstance(each, InverseProblem) for each in randoms]
    if any(fixed):
        if not all(fixed) or map_errors:
            raise ValueError("map_errors and mixed families need a RandomProblem at every size")
        return deterministic_study(problem, randoms, sizes, key, progress)
    laws = [random.law for random in randoms]

    def stream(size: int, purpose: int) -> np.random.Generator:
        # A size's result does not depend on which other sizes there are.
        return np.random.default_rng([*np.asarray(jax.random.key_data(key)), size, purpose])

    def run(problem: InverseProblem) -> Any:
        reference = Reference(problem, found, host_generator(key), points)
        levels = []
        with progress_bar(
            len(sizes) * count * len(reference.rule.points), "study", progress
        ) as bar:
            for size, random in zip(sizes, randoms):
                generator = stream(size, 1)
                numbered = random.realisations(child_key(generator), paired=random.law.symmetric)
                numbered = dataclasses.replace(numbered, law=random.law.for_study(laws))
                levels.append(measure_level(reference, random, numbered, count, generator, bar))
        return zip(*levels)

    sample, marginal, evaluations = with_enough_steps(run, found.problem)
    errors: tuple[Any, Any] = None, None
    if map_errors:
        keys = [child_key(stream(size, 2)) for size in sizes]
        families = [random.realisations(key, paired=False) for random, key in zip(randoms, keys)]
        errors = measure_map_errors(found, families, count)
    predictions = {law.predicted_rates for law in laws}
    predicted = (predictions.pop() if len(predictions) == 1 else None) or (None, None)
    return Study(
        sizes,
        Curve.through(sizes, sample, predicted[0]),
        Curve.through(sizes, marginal, predicted[1]),
        count,
        np.array([distance.failures for distance in sample]),
        np.array(evaluations),
        tuple(distance.method for distance in sample),
        *errors,
    )


def _checked(problem: InverseProblem, random: Any, size: int) -> Any:
    if isinstance(random, InverseProblem):
        return random
    if not isinstance(random, RandomProblem):
        raise ValueError(
            f"approximate({size}) must return a RandomProblem or an InverseProblem, "
            f"got {type(random).__name__}"
        )
    if not same_prior(problem.prior, random.exact.prior):
        raise ValueError(f"approximate({size}) must have the same prior as problem, got another")
    return random
