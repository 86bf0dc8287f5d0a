"""The interface of a whole sampling method, and the job that `sample` gives it."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from .._core.inputs import PyTree, as_count, as_finite, float_dtype, host_generator
from .._core.module import Module
from .._linalg.roots import Root
from .._modes.descent import Objective
from .._modes.search import ModeSearch, check_concrete, check_reference, search_modes
from .._priors.product import ProductPrior
from .._problem.forward import OutOfSteps
from .._problem.identity import run_identity
from .._problem.problem import InverseProblem, check_problem, with_enough_steps
from .._problem.random_problem import RandomProblem, exact_of
from .._runtime.batch import map_rows
from .._runtime.checkpoint import Checkpoint
from .._runtime.files import provenance
from .._runtime.progress import progress_bar
from .checks import MOST_UNSOLVED, check_marginal, require_gradient
from .recorder import Recorder
from .samples import Samples
from .starts import starts_near_modes

CHAIN_OPTIONS = ("warmup", "thin", "target_acceptance")
_REFERENCE_CHECKS = 4  # draws at which an ODE is solved again, with thousands of steps


class Sampler(abc.ABC):
    """A whole sampling method, as a `method` of `sample`. For one transition, see `Kernel`.

    A subclass supplies `run`. It says what it needs by the attributes, and by `refusal`.

    Attributes:
        options: those of "warmup", "thin", "target_acceptance", "checkpoint" and "progress" that
            `run` honours. `sample` refuses the others.
        usual_warmup, usual_thin: the defaults of those two options.
        extends: whether a run with more draws can go on from the checkpoint of a shorter one.
    """

    options: Collection[str] = ()
    usual_warmup = 400
    usual_thin = 1
    extends = True

    @abc.abstractmethod
    def run(self, job: "Job") -> Samples:
        """Draw white points from `job.problem`, and return `job.samples(points)`."""

    @property
    def name(self) -> str:
        """The `method` of the result."""
        return type(self).__name__

    @property
    def uses_gradient(self) -> bool:
        """Whether `run` differentiates the model. If so, one without a gradient is refused."""
        return False

    def refusal(self, problem: Any) -> str | None:
        """Why this sampler cannot take the `target` problem, or None if it can."""
        return None

    def target(self, problem: "Problem") -> "Problem":
        """The problem that `run` gets: an `InverseProblem`, so a random one needs a closed form.

        If it has more white coordinates than `problem`, the leading ones are dropped from draws.
        """
        if isinstance(target := closed_form(problem), RandomProblem):
            raise ValueError(
                "this RandomProblem's marginal has no closed form, so method must be 'joint' or "
                "one of 'pseudo-marginal', 'monte-carlo-within-metropolis', 'delayed-acceptance'; "
                "or sample its .draw(key) or .marginal(key, n)"
            )
        return target

    def suits(self, problem: InverseProblem | RandomProblem) -> bool:
        """Whether the method "auto" may choose this sampler for `problem`."""
        return (
            isinstance(problem, InverseProblem)
            and (problem.traits.gradient or not self.uses_gradient)
            and self.refusal(problem) is None
        )

    def check(self, problem: Any, options: Collection[str]) -> None:
        """Raise unless this sampler takes the `target` problem, and honours the given `options`."""
        if unused := [option for option in options if option not in self.options]:
            reason = " is for Markov chains, and" * (unused[0] in CHAIN_OPTIONS)
            raise ValueError(f"{unused[0]}{reason} does not apply to method {self.name}")
        if (refusal := self.refusal(problem)) is not None:
            raise ValueError(refusal)
        if self.uses_gradient:
            require_gradient(problem, self.name)

    def settings(self, job: "Job") -> dict[str, Any]:
        """What tells this sampler's checkpoints from another's: by default, its attributes."""
        return {"method": described(self)}

    def identity(self, job: "Job") -> dict[str, Any]:
        """All that a checkpoint must share with the call that resumes it."""
        settings = self.settings(job) | {"target_acceptance": str(job.target_acceptance)}
        settings |= {"chains": job.chains, "warmup": job.warmup, "thin": job.thin}
        own = run_identity("samples", job.key, job.problem, **settings, **job.recorder.identity())
        return own | {f"setting of {name}": None for name in {*CHAIN_OPTIONS} - {*self.options}}


@dataclasses.dataclass(kw_only=True)
class Job:
    """What one call of `sample` asks of a `Sampler`.

    Attributes:
        problem: the posterior to draw from. Its `white_log_density` is a pure JAX function.
        key: the call's JAX key.
        chains, draws: the shape of the draws that are wanted.
        warmup, thin, target_acceptance: as given to `sample`, or the sampler's usual values.
    """

    problem: Any
    key: jax.Array
    chains: int
    draws: int
    warmup: int
    thin: int
    target_acceptance: float | None
    progress: bool | None
    name: str
    recorder: Recorder
    checkpoint: Checkpoint = dataclasses.field(default_factory=Checkpoint)
    _search: dict[str, int] = dataclasses.field(default_factory=dict)
    _evaluations: int = 0
    _failures: int = 0
    _unsolved: int = 0

    @property
    def dimension(self) -> int:
        """The number of white coordinates."""
        return exact_of(self.problem).prior.dimension

    @functools.cached_property
    def generator(self) -> np.random.Generator:
        """A NumPy generator that the key determines."""
        return host_generator(self.key)

    def log_density(self, points: ArrayLike) -> np.ndarray:
        """The unnormalised log posterior of white points, (..., dimension), on all cores.

        It is -inf where the model fails. A solver that runs out of steps is given more. The result
        of the job counts these evaluations and failures.
        """
        array = as_finite(points, "points")
        if array.shape[-1:] != (self.dimension,):
            raise ValueError(f"points must have shape (..., {self.dimension}), got {array.shape}")
        rows = array.reshape(-1, self.dimension)
        allowed = MOST_UNSOLVED * (self._evaluations + len(rows)) - self._unsolved

        def evaluate(problem: InverseProblem) -> np.ndarray:
            values = map_rows(InverseProblem.log_target, problem, rows).astype(float)
            if (unsolved := np.isnan(values).sum()) > allowed:
                raise OutOfSteps(f"at {unsolved} of the sampler's points")
            self.problem = problem  # later calls keep the larger budget
            return values

        values = with_enough_steps(evaluate, self.problem) if len(rows) else np.zeros(0)
        self._evaluations += len(rows)
        self._failures += int(np.sum(~np.isfinite(values)))
        self._unsolved += int(np.sum(np.isnan(values)))
        return np.where(np.isnan(values), -np.inf, values).reshape(array.shape[:-1])

    def starts(self, count: int) -> np.ndarray:
        """White points, (count, dimension), from the Laplace approximations at the modes."""
        found, count = self.rests_on(search_modes(self.problem)), as_count(count, "count")
        return starts_near_modes(found, found.objective, count, self.generator)[1]

    def samples(self, points: ArrayLike, **summary: Any) -> Samples:
        """The result for white draws of equal weight, as (chains, draws, dimension).

        The diagnostics read each chain in order, so keep copies of a resampled point together.

        Args:
            **summary: any of `acceptance` and `step_size` (one number, or one a chain),
                `divergences`, `failures`, `evaluations`, `log_evidence`, `log_evidence_stderr`.
        """
        moments = self.recorder.start(None, self.checkpoint)
        record, moments = self.recorder.digest(self._as_draws(points, self.draws), 0, moments)
        self.recorder.absorb(record)
        return self._checked(self.recorded(moments, **summary))

    def samples_in_blocks(
        self,
        step: Callable[[int, PyTree], tuple[ArrayLike, PyTree]],
        state: PyTree = None,
        *,
        name: str = "blocks",
        root: Root | None = None,
    ) -> Samples:
        """Like `samples`, a block at a time, which honours "checkpoint" and "progress".

        `step(first, state)` returns the white draws from number `first` on, as (chains, some,
        dimension), and the next state, a pytree of arrays. A run that resumes starts from a stored
        state, so random numbers must depend only on the key, `first` and the state.

        Args:
            name: of the blocks' files in a checkpoint.
            root: a covariance root, whose best-informed directions the diagnostics watch.
        """

        def block(first: int, carry: PyTree) -> PyTree:
            points, state = step(first, carry[0])
            points = self._as_draws(points)[:, : self.draws - first]
            record, moments = self.recorder.digest(points, first, carry[1])
            bar.update(first + points.shape[1] - bar.n)
            return points.shape[1], record, (state, moments)

        def check(_: PyTree) -> None:
            self.recorder.check(self.checkpoint)

        with progress_bar(self.draws, "sampling", self.progress) as bar:
            start = state, self.recorder.start(root, self.checkpoint)
            for record in self.checkpoint.resumed(name, self.draws, block, start, loaded=check):
                self.recorder.absorb(record)
        return self._checked(self.recorded(self.checkpoint.state[1]))

    def rests_on(self, found: ModeSearch) -> ModeSearch:
        """Note the search for modes that the result is to report."""
        self._search = {"modes": len(found.modes), "starts": found.starts}
        return found

    def recorded(self, moments: PyTree, **summary: Any) -> Samples:
        """The result for the draws that the recorder has absorbed, with their running `moments`."""
        for name in {"acceptance", "step_size"} & summary.keys():
            summary[name] = np.broadcast_to(summary[name], self.chains).copy()
        own = {"evaluations": self._evaluations, "failures": self._failures, **self._search}
        summary = own | summary | {"provenance": provenance(self.key)}
        return self.recorder.samples(self.name, moments, **summary)

    def _as_draws(self, points: ArrayLike, count: int | None = None) -> np.ndarray:
        array = np.asarray(points, float_dtype())
        some = array.shape[1] if array.ndim == 3 and array.shape[1] else "some"
        if array.shape != (wanted := (self.chains, count or some, self.dimension)):
            raise ValueError(
                f"the draws of {self.name} must have shape (chains, draws, dimension) = {wanted}, "
                f"got {array.shape}"
            )
        if not np.isfinite(array).all():
            raise ValueError(f"the draws of {self.name} must be finite")
        return array

    def _checked(self, samples: Samples) -> Samples:
        """Raise if the likelihood cannot be trusted where the draws lie."""
        spots = samples.spot_checks
        if isinstance(self.problem, RandomProblem):  # its likelihood is only estimated
            return samples
        check_reference(Objective(self.problem, np.ones(self.dimension)), spots[:_REFERENCE_CHECKS])
        check_marginal(self.problem, spots)
        return samples


class Compound(Module):
    """A problem that brings its own samplers, as a hierarchical one does."""

    @property
    @abc.abstractmethod
    def prior(self) -> ProductPrior:
        """The prior of everything that is sampled."""

    @abc.abstractmethod
    def conditional(self, w: jax.Array) -> tuple[InverseProblem | RandomProblem, jax.Array]:
        """The ordinary problem at a white point, and the point's coordinates in it."""

    @abc.abstractmethod
    def sampler(self, method: Any) -> Sampler:
        """The sampler that `method` stands for."""


Problem = InverseProblem | RandomProblem | Compound


def closed_form(problem: Any) -> InverseProblem | RandomProblem:
    """The marginal posterior of a random problem if it has a closed form; otherwise `problem`."""
    if not isinstance(problem, RandomProblem):
        check_problem(problem)
    elif problem.law.marginal(problem.exact.likelihood) is not None:
        problem = problem.marginal()
    check_concrete(problem)
    return problem


def described(method: object) -> str:
    """A method and its options as text, which checkpoints store and compare.

    A screen is compared by its values instead, and a default inner kernel goes unmentioned.
    """
    if not dataclasses.is_dataclass(method) and not isinstance(method, Sampler):
        return repr(method)
    options = (
        f"{name}={described(value)}"
        for name, value in sorted(vars(method).items())
        if name not in ("screen", "_call") and not (name == "kernel" and value is None)
    )
    return f"{type(method).__name__}({', '.join(options)})"
