"""Emulators as random problems."""

import contextlib
import json
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._batch.workers import progress_bar
from .._core.inputs import PyTree, as_count, as_key, check_choice, child_key, host_generator
from .._core.memo import remembered
from .._distance.density import density_at
from .._distance.estimators import pooled_weights, squared_distances
from .._model.identity import digest, run_identity
from .._model.law import Points
from .._model.likelihood import DataLikelihood
from .._model.problem import InverseProblem, check_problem
from .._model.random_problem import RandomProblem
from .._optimise.search import check_searchable
from .._storage import netcdf
from .._storage.checkpoint import Checkpoint, opened
from .._storage.files import provenance
from . import design as designs
from .covariances import SMOOTHNESS
from .law import Emulation
from .runs import Runs, fitted
from .saved import emulator_groups

_MOST_RUNS, _MOST_UNKNOWNS = 4096, 64


class LeaveOneOut(NamedTuple):
    """Each run less its prediction from the others, and that over its predicted sd."""

    errors: np.ndarray
    scores: np.ndarray

    @property
    def coverage(self) -> float:
        """The share of errors within their 95% intervals."""
        return float(np.mean(np.abs(self.scores) < 1.96))


class Emulator(RandomProblem):
    """The `RandomProblem` that `emulate` returns. `used` marks the runs that it is fitted to."""

    law: Emulation
    white_points: Any
    outputs: Any
    used: Any
    origin: Any  # the provenance as the bytes of JSON, since static text would compile again

    def __init__(
        self, exact: InverseProblem, law: Emulation, runs: Runs, used: np.ndarray, origin: Any
    ):
        self.origin = np.frombuffer(json.dumps(origin).encode().ljust(512), np.uint8)
        self.exact, self.law, self.white_points, self.used = exact, law, runs.inputs, used
        shape = getattr(getattr(exact.likelihood, "observations", None), "prediction_shape", ())
        self.outputs = runs.outputs.reshape(len(runs), *shape)

    @property
    def points(self) -> PyTree:
        """The values of u at which `outputs` were computed, in order."""
        return self.exact.prior.to_u_rows(np.asarray(self.white_points))

    @property
    def provenance(self) -> dict[str, str]:
        """The key, precision, device and library versions of the fit."""
        return json.loads(np.asarray(self.origin).tobytes())

    def to_xarray(self) -> Any:
        """A `DataTree` with the groups "runs", "points" and "process"."""
        return netcdf.as_tree("emulator", self.provenance, emulator_groups(self))

    def save(self, path: Any) -> None:
        """As netCDF, which `jb.load` opens. The simulator itself is not stored."""
        netcdf.write(self.to_xarray(), path)

    @property
    def runs(self) -> int:
        return len(self.outputs)

    @property
    def failures(self) -> int:
        return int(np.sum(~np.isfinite(self.outputs).reshape(self.runs, -1).all(axis=1)))

    @property
    def mean(self) -> InverseProblem:
        """The posterior with the emulator's mean in place of the model."""
        return self.exact.with_likelihood(self.law.likelihood(self.exact.likelihood, None))

    def stand_in(self, key: Any, realisations: int) -> InverseProblem:
        return self.exact.with_likelihood(self.law.cautious(self.exact.likelihood))

    def predict(self, u: PyTree) -> tuple[jax.Array, jax.Array]:
        """The mean and the standard deviation of what is emulated."""
        return _predict(self.law, self.exact.likelihood, self.exact.prior.as_point(u))

    def leave_one_out(self) -> LeaveOneOut:
        """For the runs that are `used`, with the fitted mean, components and length scales."""
        errors, sd = self.law.process.left_out()
        shape = -1, *self.law.model(self.exact.likelihood).shape
        scores = np.divide(errors, sd, out=np.zeros_like(errors), where=sd > 0)
        return LeaveOneOut(errors.reshape(shape), scores.reshape(shape))

    def spread(self, key: Any = 0, realisations: int = 64) -> float:
        """The RMS Hellinger distance between two sample posteriors. It runs no simulator.

        If the process is calibrated, the exact posterior lies about this far from one of them.
        """
        generator, count = host_generator(key), as_count(realisations, "realisations", minimum=2)
        base = self.stand_in(key, 1)
        # Half come from a flatter posterior, as sample posteriors differ most in minor modes.
        powers = (1, designs.FLATTER) * 8
        points = np.vstack([designs.particles(base, generator, power) for power in powers])
        own = density_at(base, points).log_likelihood
        log_base = pooled_weights((designs.FLATTER - 1) * own)[0] - own
        numbered = self.realisations(child_key(generator), paired=False)
        table = numbered.table(np.arange(count), Points(base.prior.to_u_rows(points)))
        log_weights = log_base - table
        squares = squared_distances(log_weights, np.roll(log_weights, 1, axis=0), 1)[0]
        return float(np.sqrt(squares.mean()))


@jax.jit
def _predict(law: Emulation, exact: Any, u: PyTree) -> tuple[jax.Array, jax.Array]:
    model = law.model(exact)
    variances = model.variance(u) * jnp.sum(law.process.loadings**2, axis=0)
    return model.solve(u)[0], jnp.sqrt(variances).reshape(model.shape)


def emulate(
    problem: InverseProblem,
    runs: int,
    *,
    key: Any = 0,
    target: str | None = None,
    design: str = "sequential",
    kernel: str = "auto",
    finished: Any = None,
    checkpoint: Any = None,
    progress: bool | None = None,
) -> Emulator:
    """Replace the model by a Gaussian process over white coordinates, fitted to a few runs.

    With the same problem and arguments, a larger budget continues from the runs of a smaller one.

    Args:
        runs: the budget, which counts failed and `finished` runs.
        target: "forward", the default where there is a forward model, or "potential".
        design: "sequential" starts from a few Sobol points, then adds batches where they teach
            most about the posterior. "sobol" and "grid" fill the prior.
        kernel: "matern32", "matern52" or "squared-exponential". "auto" takes whichever of the last
            two has the higher marginal likelihood.
        finished: your own runs, as a pair of values of u and the forward model's outputs.
        checkpoint: a folder that keeps the runs. The same call resumes; more `runs` extend it.
    """
    check_problem(problem)
    check_searchable(problem, dense=False)
    budget, key = as_count(runs, "runs", minimum=2), as_key(key)
    target = target or ("potential" if problem.forward is None else "forward")
    plain = type(problem.likelihood) is DataLikelihood
    check_choice(target, "target", ["forward", "potential"][not plain :])
    check_choice(design, "design", ["sequential", "sobol", "grid"])
    check_choice(kernel, "kernel", ["auto", *SMOOTHNESS])
    if budget > _MOST_RUNS or problem.prior.dimension > _MOST_UNKNOWNS:
        raise ValueError(
            f"an emulator takes at most {_MOST_RUNS} runs and {_MOST_UNKNOWNS} unknowns, got "
            f"{budget} and {problem.prior.dimension}"
        )
    if problem.forward is not None and not plain:
        raise ValueError("emulate needs the exact problem, got a sketch or another approximation")
    names = ["matern52", "squared-exponential"] if kernel == "auto" else [kernel]

    def fit(made: Runs) -> Any:
        return fitted(problem, made, target == "potential", [SMOOTHNESS[name] for name in names])

    nothing = Runs(np.zeros((0, problem.prior.dimension)), np.zeros((0, 0)))
    start = nothing if finished is None else Runs.given(problem, finished)
    if len(start) > budget:
        raise ValueError(f"runs must count the {len(start)} finished ones, got {budget}")
    seed = np.asarray(jax.random.key_data(key)).tolist()
    settings = (*seed, design, start.inputs.tobytes(), start.outputs.tobytes())
    settings += {"sequential": (target, kernel), "grid": (budget,), "sobol": ()}[design]
    ledger = remembered(problem, ("runs", *settings), lambda: [start])
    plan = _planner(problem, design, budget, len(start), seed, fit)

    def identity() -> dict[str, Any]:
        own = {"design": design, "finished": digest(start.outputs), "finished points": start.inputs}
        own |= zip(
            {"sequential": ("target", "kernel"), "grid": ("runs",)}.get(design, ()), settings[5:]
        )
        return run_identity("emulator", key, problem, **own)

    with opened(checkpoint, identity) as kept, progress_bar(budget, "runs", progress) as bar:
        made = _extended(ledger, problem, plan, start, budget, kept, bar)
    law, used, _ = fit(made)
    return Emulator(problem, law, made, used, provenance(key))


def _extended(
    ledger: list[Runs], problem: Any, plan: Any, made: Runs, budget: int, kept: Checkpoint, bar: Any
) -> Runs:
    """Runs come from the checkpoint, then from the ledger of earlier calls, then from the model."""
    total = budget - len(made)

    def further() -> Generator[Runs, None, None]:
        if len(ledger[0]) > len(made):
            yield ledger[0][len(made) : budget]
        while len(inputs := plan(made)[: budget - len(made)]):
            yield from Runs.as_they_finish(problem, inputs)

    def step(done: int, _: None) -> Any:
        runs = next(fresh, made[:0])  # a grid may leave part of the budget unused
        return len(runs) or total - done, vars(runs), None

    with contextlib.closing(further()) as fresh:
        for record in kept.resumed("runs", total, step, overshoot=True):
            made += Runs(**record)
            ledger[0] = max(ledger[0], made, key=len)
            bar.update(len(made) - bar.n)
    return made[:budget]


def _planner(
    problem: InverseProblem, design: str, budget: int, given: int, seed: list[int], fit: Any
) -> Callable[[Runs], np.ndarray]:
    """From the runs so far to the next inputs. Batches do not depend on the budget."""
    prior = problem.prior

    def filling(made: Runs, upto: int) -> np.ndarray:
        return designs.sobol(prior, upto - given, np.random.default_rng(seed))[len(made) - given :]

    def sequential(made: Runs) -> np.ndarray:
        first, last = 0, max(given, 3 * prior.dimension + 4)
        while last <= len(made):
            first, last = last, last + max(2, last // 8)
        before = made[:first]
        if np.sum(~before.failed) < prior.dimension + 2:
            return filling(made, last)
        law, used, units = fit(before)
        cautious = problem.with_likelihood(law.cautious(problem.likelihood))
        points, weights = designs.weighted_particles(
            cautious, np.random.default_rng([*seed, first])
        )
        chosen = designs.most_informative(
            law.process, points, weights, before.inputs[~used], units, last - first
        )
        return chosen[len(made) - first :]

    return {
        "sequential": sequential,
        "sobol": lambda made: filling(made, budget),
        "grid": lambda made: designs.grid(prior, budget - given)[len(made) - given :],
    }[design]
