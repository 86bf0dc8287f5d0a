"""`convergence_study`: the distances at each of several sizes, and their rates."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from .._core.inputs import KeyLike, as_count, as_positive, as_vector, child_key
from .._distance.density import density_at
from .._modes.search import search_modes
from .._priors.format_1 import as_checkpointed
from .._problem.estimator import is_estimated
from .._problem.identity import digest, run_identity
from .._problem.random_problem import RandomProblem, exact_of
from .._runtime.checkpoint import opened
from .._runtime.files import PathLike, provenance
from .._runtime.progress import progress_bar
from .._runtime.workers import meanwhile
from .context import (
    Approximation,
    EstimatedContext,
    Family,
    Stream,
    StudyContext,
    check_family,
    context_of,
)
from .cost import evaluation_seconds, timer
from .finer import FINER, with_error_of_finer
from .level import Level
from .map_errors import MapErrors, measure_map_errors
from .results import Study


def convergence_study(
    problem: Approximation | None,
    approximate: Family,
    sizes: ArrayLike,
    *,
    key: KeyLike,
    realisations: int | None = None,
    points: int | None = None,
    map_errors: bool = False,
    cost: Callable[[int], float] | None = None,
    checkpoint: PathLike | None = None,
    progress: bool | None = None,
) -> Study:
    """Hellinger distances from `problem`'s posterior to those of `approximate(N)`, and their rates.

    The sample curve is sqrt(E d^2) over sample posteriors. The marginal curve is the distance to
    the posterior with likelihood E exp(-Phi_N), with the bias from finitely many realisations
    removed. These are the two errors that Lie, Sullivan and Teckentrup bound (arXiv:1712.05717).
    Standard errors cover both the realisations and the integration points. A law without a theory
    of its rates is screened for rare, large errors, which the standard errors then cover too.

    Args:
        problem: the exact one; or a `RandomProblem` that has none, for its marginal posterior.
            With None, four times the largest size stands in for it. The marginal distances are
            then corrected for that size's own error, which the intervals allow for too.
        approximate: a function from a size N to a `RandomProblem` with the same prior. It may
            instead return an `InverseProblem`, whose fields may lie on another grid; then all
            curves are the same.
        sizes: distinct whole numbers; the results keep their order.
        realisations: how many to draw at each size, in antithetic pairs where the law has them;
            by default 512, or 64 where a likelihood is only estimated. A family that is not
            random refuses this argument.
        points: the least number of integration points; by default 1024, or there 256.
        map_errors: whether to compare MAP estimates too, on up to 128 realisations of each size.
        cost: a function from a size to its cost, in any unit. By default one evaluation of Phi_N
            is timed, in seconds.
        checkpoint: a folder. The same call resumes from it; more sizes or realisations extend it.
    """
    sizes = as_sizes(sizes)
    check_family(approximate)
    finer = FINER * int(sizes.max()) * (problem is None)
    problem = as_checkpointed(_stand_in(approximate, finer) if finer else problem, checkpoint)
    context = context_of(cast(Approximation, problem), key, realisations, points)
    costs = None if cost is None else [float(as_positive(cost(int(n)), "cost")) for n in sizes]

    def identity() -> dict[str, Any]:
        return run_identity("study", key, problem, points=str(context.points))

    with opened(checkpoint, identity) as context.checkpoint:
        context, members, set_up = _build_members(context, approximate, sizes)
        if map_errors and isinstance(context, EstimatedContext):
            raise ValueError("map_errors needs modes, which an estimated likelihood does not have")
        randoms = [member for member in members if isinstance(member, RandomProblem)]
        if len(randoms) < len(members) and (randoms or map_errors):
            raise ValueError("map_errors and mixed families need a RandomProblem at every size")
        laws = [random.law for random in randoms]
        levels: dict[int, Level] = {}
        with (
            meanwhile(timer, members[0], laws, when=costs is None),
            progress_bar(len(sizes), "study", progress) as bar,
        ):
            for i in np.argsort(sizes):
                level = context.level(sizes[i], members[i], laws, bar)
                levels[i] = level._replace(rule=None, screen=None, potentials=())  # for memory
                # A rare error at one size may only have become rarer at the next.
                context.screening = context.screening._replace(suspected=level.heavy_tailed)
                bar.update(len(levels) - bar.n)
        minimiser, minimum = _map_errors(context, sizes, randoms) if map_errors else (None, None)
    costs = costs or [evaluation_seconds(member, laws) for member in members]
    ordered = [levels[i] for i in sorted(levels)]
    ordered = with_error_of_finer(sizes, ordered) if finer else ordered
    study = Study.of(sizes, ordered, laws, context.count, costs, set_up)
    return dataclasses.replace(
        study, minimiser=minimiser, minimum=minimum, finer=finer, provenance=provenance(key)
    )


def as_sizes(sizes: ArrayLike) -> np.ndarray:
    """Check that `sizes` holds distinct positive whole numbers, and return them as an array."""
    counts = np.array([as_count(size, "sizes") for size in as_vector(sizes, "sizes")])
    if not len(counts) or len(set(counts)) < len(counts):
        raise ValueError(f"sizes must hold one or more distinct numbers, got {counts}")
    return counts


def _stand_in(approximate: Family, size: int) -> Approximation:
    member = approximate(size)
    if isinstance(member, RandomProblem) and not is_estimated(member):
        raise ValueError("problem must be given where the family has one; use its .exact")
    return member


def _build_members(
    context: StudyContext, approximate: Family, sizes: np.ndarray
) -> tuple[StudyContext, list[Approximation], list[float]]:
    """Return the context that suits the approximations, those, and the seconds each took."""
    members, seconds, problem = [], [], context.problem
    centre, has_modes = np.zeros((1, exact_of(problem).prior.dimension)), not is_estimated(problem)
    with meanwhile(density_at, problem, centre, when=has_modes):
        for size in sizes:
            start = time.perf_counter()
            context = context.suited_to(member := approximate(int(size)))
            members.append(context.checked(member, size))
            seconds.append(time.perf_counter() - start)
        if has_modes:
            search_modes(problem)
    return context, members, seconds


def _map_errors(
    context: StudyContext, sizes: np.ndarray, randoms: Sequence[RandomProblem]
) -> list[MapErrors]:
    """Return the errors of the minimiser and of the minimum, from the checkpoint if it has them."""

    def measure() -> list[dict[str, np.ndarray]]:
        keys = [child_key(context.generator(size, Stream.MAP_ERRORS)) for size in sizes]
        families = [random.realisations(key, paired=False) for random, key in zip(randoms, keys)]
        both = measure_map_errors(search_modes(context.problem), families, context.count)
        return [vars(errors) for errors in both]

    name = f"map-errors-{context.count}-{digest(sizes)[:16]}"
    stored = context.checkpoint.remembered(name, measure)
    return [MapErrors(**{field: np.array(x) for field, x in each.items()}) for each in stored]
