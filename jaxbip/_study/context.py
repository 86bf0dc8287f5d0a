"""What the sizes of a study share: the exact problem, its integration points, and the key."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from .._core.inputs import KeyLike, as_count, as_key, child_key, host_generator
from .._distance.estimated import POINTS, REALISATIONS, Comparer, as_posterior, check_same_prior
from .._distance.floors import PROBE_POINTS
from .._distance.hellinger import distance_between
from .._distance.result import Distance
from .._modes.search import check_concrete, search_modes
from .._priors.format_1 import as_checkpointed
from .._priors.product import same_prior
from .._problem.estimator import is_estimated
from .._problem.identity import approximation_identity, identity_of
from .._problem.law import Law, Points, Realisations
from .._problem.problem import InverseProblem, check_problem, with_enough_steps
from .._problem.random_problem import RandomProblem
from .._runtime.checkpoint import Checkpoint
from .._runtime.progress import Progress
from .._runtime.resources import require_memory
from .._runtime.workers import meanwhile
from .curve import CURVES
from .estimated import estimated_level
from .level import PROBED_REALISATIONS, Level, measure_level
from .posteriors import compiling
from .reference import Reference, usual_points
from .screen import ScreeningPlan

Approximation = RandomProblem | InverseProblem
Family = Callable[[int], Approximation]

_REALISATIONS = 512  # by default; under Gaussian errors they give the sample distance to about 3%
_FEWEST_REALISATIONS = 4  # two antithetic pairs, from which a variance can be estimated
_RELATIVE_ERROR = 0.02  # that is sought in the distance of an approximation that is not random
_NUMBERS_PER_POINT = 256  # a rough count of those in memory, so that absurd sizes are refused


class Stream(enum.IntEnum):
    """The independent streams of random numbers at each size. Checkpoints rest on the values."""

    REALISATIONS = 1
    MAP_ERRORS = 2
    PRIOR_DRAWS = 3
    SOLVER_POINTS = 4
    INTEGRATION = 5


class StudyContext:
    """An exact problem and a key, against which sizes are measured one at a time.

    The result at one size depends on the others only through `screening`, so a study can be
    extended by more sizes.

    Attributes:
        count: the number of realisations at each size.
        points: the least number of integration points, or None for the default.
    """

    def __init__(
        self, problem: InverseProblem, key: KeyLike, realisations: int | None, points: int | None
    ):
        check_problem(problem)
        check_concrete(problem)
        self.problem, self.key = problem, as_key(key)
        self.count = realisation_count(realisations)
        self.points = None if points is None else as_count(points, "points")
        numbers = _NUMBERS_PER_POINT * (self.points or 0) + self.count
        require_memory(numbers, "these points and realisations")
        self.screening = ScreeningPlan.of(self.count, problem.likelihood.size)
        self.checkpoint = Checkpoint()
        self._needs_random = realisations is not None
        self._reference: tuple[InverseProblem, Reference] | None = None

    def suited_to(self, member: object) -> "StudyContext":
        """Return this context, or another if the likelihood of `member` is only estimated."""
        if not is_estimated(member):
            return self
        count = self.count if self._needs_random else None
        context = EstimatedContext(self.problem, self.key, count, self.points)
        context.checkpoint = self.checkpoint
        return context

    def level(
        self,
        size: int,
        member: Approximation,
        laws: Sequence[Law] = (),
        bar: Progress | None = None,
    ) -> Level:
        """Measure the distances to `member`, which is the approximation of this size.

        `laws` are those of other sizes, with which it may share compiled programs.
        """
        if isinstance(member, InverseProblem):
            return self._deterministic_level(size, member)
        law = member.law.for_study([member.law, *laws])
        realisations = dataclasses.replace(self.realisations(size, member), law=law)

        def attempt(problem: InverseProblem) -> Level:
            return measure_level(
                self._reference_for(problem),
                realisations,
                self.count,
                self.screening,
                self.generator(size, Stream.INTEGRATION),
                self.checkpoint,
                f"size-{size}",
                bar,
            )

        # Both compile while the reference is built. Other tables need the real points.
        is_plain = self._reference is None and type(law).table is Law.table
        with (
            compiling(usual_points(self.points), self.count),
            meanwhile(_first_probes, member, realisations, when=is_plain),
        ):
            level = with_enough_steps(attempt, self.solved)
        counts: dict[str, Any] = self.search_counts
        return level._replace(
            **{name: dataclasses.replace(getattr(level, name), **counts) for name in CURVES}
        )

    def _deterministic_level(self, size: int, member: InverseProblem) -> Level:
        def measure() -> dict[str, Any]:
            pair, points = (self.problem, member), self.points or 0
            return vars(distance_between(*pair, self.key, "auto", _RELATIVE_ERROR, points=points))

        self.checkpoint.claim(f"size-{size}", lambda: _member_identity(member, size))
        distance = Distance(**self.checkpoint.remembered(f"size-{size}-distance", measure))
        return Level(distance, distance, distance, evaluations=0, floor=0.0)

    def _reference_for(self, problem: InverseProblem) -> Reference:
        """The reference is built again only if the exact solver needed a larger budget of steps."""
        if self._reference is None or self._reference[0] is not problem:
            found, generator = search_modes(self.problem), host_generator(self.key)
            reference = Reference(problem, found, generator, self.points, self.checkpoint)
            self._reference = problem, reference
        return self._reference[1]

    def checked(self, member: object, size: int) -> Approximation:
        """Refuse what `approximate(size)` returned, unless it suits this study and checkpoint."""
        own = as_checkpointed(_as_member(member, size), self.checkpoint.folder)
        if isinstance(own, RandomProblem):
            if not same_prior(self.problem.prior, own.exact.prior):
                raise ValueError(
                    f"approximate({size}) must have the same prior as problem, got another"
                )
            self.checkpoint.claim(f"law-{size}", lambda: approximation_identity(own, size))
        elif self._needs_random:
            raise ValueError(
                f"realisations needs a RandomProblem, but approximate({size}) is not random"
            )
        return own

    def generator(self, size: int, stream: Stream) -> np.random.Generator:
        """Return a fresh generator, which depends on nothing but the key, size and stream."""
        return host_generator(self.key, size, int(stream))

    def realisations(self, size: int, random: RandomProblem) -> Realisations:
        """Return the realisations that are measured at this size."""
        key = child_key(self.generator(size, Stream.REALISATIONS))
        return random.realisations(key, paired=random.law.symmetric)

    @property
    def search_counts(self) -> dict[str, int]:
        """The numbers of the exact posterior's modes, and of the starts that found them."""
        found = search_modes(self.problem)
        return {"modes": len(found.modes), "starts": found.starts}

    @property
    def solved(self) -> InverseProblem:
        """The exact problem, with a budget of solver steps that has proved enough."""
        return search_modes(self.problem).problem if self._reference is None else self._reference[0]


class EstimatedContext(StudyContext):
    """A reference and a key, where it or the approximations have only an estimated likelihood.

    Nothing is searched for modes or screened. `resolution` is as for `estimated_level`.
    """

    def __init__(
        self, problem: Approximation, key: KeyLike, realisations: int | None, points: int | None
    ):
        self.problem = as_posterior(problem, "problem")  # type: ignore[assignment]
        self.key = as_key(key)
        self.count = realisation_count(REALISATIONS if realisations is None else realisations)
        self.points = None if points is None else as_count(points, "points")
        self.screening = ScreeningPlan.of(self.count, 1)
        self.checkpoint, self.resolution = Checkpoint(), 1.0

    def suited_to(self, member: object) -> StudyContext:
        return self

    @functools.cached_property
    def _comparer(self) -> Comparer:
        return Comparer(self.problem, self.key)

    def checked(self, member: object, size: int) -> Approximation:
        own = _as_member(member, size)
        check_same_prior(self.problem, own, f"problem and approximate({size})")
        self.checkpoint.claim(f"size-{size}", lambda: _member_identity(own, size))
        return own

    def level(
        self,
        size: int,
        member: Approximation,
        laws: Sequence[Law] = (),
        bar: Progress | None = None,
    ) -> Level:
        def measure() -> list[Any]:
            own = as_posterior(member, f"approximate({size})")
            points = self.points or POINTS
            level = estimated_level(self._comparer, own, points, self.count, self.resolution)
            return [*map(vars, level[:3]), level.evaluations, level.floor]

        stored = self.checkpoint.remembered(f"size-{size}-from-{self.count}", measure)
        distances = [Distance(**x | {"interval": tuple(x["interval"])}) for x in stored[:3]]
        return Level(*distances, *stored[3:])  # type: ignore[arg-type, call-arg]


def context_of(
    problem: Approximation, key: KeyLike, realisations: int | None, points: int | None
) -> StudyContext:
    """Return the context that suits this reference."""
    if is_estimated(problem):
        return EstimatedContext(problem, key, realisations, points)
    return StudyContext(cast(InverseProblem, problem), key, realisations, points)


def _as_member(member: object, size: int) -> Approximation:
    if not isinstance(member, Approximation):
        raise ValueError(
            f"approximate({size}) must return a RandomProblem or an InverseProblem, "
            f"got {type(member).__name__}"
        )
    return member


def _member_identity(member: Approximation, size: int) -> dict[str, Any]:
    return {f"{part} at size {size}": x for part, x in identity_of(member).items()}


def _first_probes(member: RandomProblem, realisations: Realisations) -> None:
    """Compile the table of a model that is cheap enough to be run for nothing."""
    if not member.traits.expensive:
        prior = member.exact.prior
        centre = Points(prior.to_u_rows(np.zeros((PROBE_POINTS, prior.dimension))))
        realisations.device_table(np.arange(PROBED_REALISATIONS), centre)


def realisation_count(realisations: int | None) -> int:
    """Check the argument `realisations`, or supply its default."""
    if realisations is None:
        return _REALISATIONS
    return as_count(realisations, "realisations", minimum=_FEWEST_REALISATIONS)


def check_family(approximate: object) -> None:
    """Refuse an argument `approximate` that is not a function."""
    if not callable(approximate):
        raise ValueError(
            f"approximate must be a function of the size, got {type(approximate).__name__}"
        )
