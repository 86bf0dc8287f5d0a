"""Batches of likelihood estimates at white points, and how noisy they are."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from ..._core.inputs import PyTree, as_key, float_dtype
from ..._core.module import remembered
from ..._core.weights import failed_as_zero, log_sum
from ..._priors.product import ProductPrior
from ..._problem.estimator import with_particles
from ..._problem.problem import InverseProblem
from ..._problem.random_problem import RandomProblem, exact_of
from ..._runtime.batch import chunk_of
from ..._runtime.devices import on_cpu
from ..._runtime.programs import with_lapack_lock
from ..._runtime.workers import CORES, run_all

_CPU_TILE = 8  # estimates side by side; a step of the chains has only a few for each core
_CPU_ROWS, _ACCELERATOR_ROWS = 256, 2048  # in one call, which evaluates only the tiles in use
_MOST_REALISATIONS = 512  # in an estimate; this and the next bound the cost of a transition
_MOST_PARTICLES = 2**16


class Noise(NamedTuple):
    """How estimates scatter at fixed points.

    Attributes:
        acceptance: of a new estimate at the same point. Unlike the variance of their logarithms,
            it makes sense where estimates can be zero.
        correlation: between the log estimates that one key gives at different points.
    """

    acceptance: float
    correlation: float

    @property
    def variance(self) -> float:
        """The variance of the logarithm of a log-normal estimate that is accepted as often."""
        return 2 * float(special.ndtri(self.acceptance / 2)) ** 2


@dataclasses.dataclass(frozen=True)
class Estimates:
    """A problem whose likelihood is estimated by the mean of so many realisations.

    It may be an `InverseProblem`, whose estimates do not depend on their seeds.
    """

    problem: InverseProblem | RandomProblem
    realisations: int = 1

    @property
    def prior(self) -> ProductPrior:
        return exact_of(self.problem).prior

    @property
    def particles(self) -> int | None:
        """The particles of an estimate, if all its noise is that of particle filters."""
        return self.problem.law.particles if isinstance(self.problem, RandomProblem) else None

    def refined(self, factor: int) -> Self:
        """Spend up to `factor` times the effort. More particles gain more than more filters do."""
        if factor == 1 or isinstance(self.problem, InverseProblem):
            return self
        if self.particles is None or self.particles * factor > _MOST_PARTICLES:
            most = _MOST_REALISATIONS if self.particles is None else 1
            count = max(self.realisations, min(most, factor * self.realisations))
            return self if count == self.realisations else type(self)(self.problem, count)
        return type(self)(with_particles(self.problem, lambda n: factor * n), self.realisations)

    def seeds(self, generator: np.random.Generator, *shape: int) -> np.ndarray:
        """Draw the raw keys of an array of estimates."""
        # The realisations come first, so that estimates of any number share the first ones.
        words = generator.integers(2**32, size=(self.realisations, *shape, 2), dtype=np.uint32)
        return np.moveaxis(words, 0, -2)

    def __call__(self, points: np.ndarray, seeds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the log prior and the log estimate. The leading axes of `seeds` give the shape."""
        shape, size = seeds.shape[:-1], points.shape[-1]
        rows = np.broadcast_to(points[..., None, :], (*shape, size)).astype(float_dtype())
        both = _evaluated(self.problem, rows.reshape(-1, size), seeds.reshape(-1, 2))
        log_prior, terms = both.T.reshape(2, *shape)
        log_prior = failed_as_zero(log_prior[..., 0])
        log_mean = log_sum(terms) - math.log(self.realisations)
        return log_prior, np.where(np.isfinite(log_prior), log_mean, -np.inf)

    def noise(
        self, points: np.ndarray, repeats: int, generator: np.random.Generator, power: float = 1.0
    ) -> Noise:
        """Measure the noise of the estimates to this `power`, from so many at each point."""
        seeds = np.repeat(self.seeds(generator, repeats, 1), len(points), axis=1)
        logs = power * failed_as_zero(self(points, seeds)[1])
        weights = np.exp(logs - np.nan_to_num(logs.max(axis=0), neginf=0))
        # In equilibrium, a fresh estimate W' replaces W with the chance E min(W, W') / E W.
        pairs = np.minimum(weights[:, None], weights).sum(axis=(0, 1)) - weights.sum(axis=0)
        chances = pairs / (repeats - 1) / np.maximum(weights.sum(axis=0), 1)
        ranks = special.ndtri((np.argsort(np.argsort(logs, axis=0), axis=0) + 0.5) / repeats)
        shared = np.var(ranks.mean(axis=1)) / np.var(ranks)
        return Noise(float(chances.mean()), (len(points) * shared - 1) / (len(points) - 1))

    def require_known(self, points: np.ndarray, is_unknown: np.ndarray) -> None:
        """Raise if an estimate is NaN at any of these points, where the posterior may have mass."""
        if is_unknown.any():
            u = jax.device_get(self.prior.to_u_compiled(points[np.argmax(is_unknown)]))
            raise ValueError(
                f"log_likelihood returned NaN or +inf where the posterior may have mass, as at u = "
                f"{jax.tree.map(np.ndarray.tolist, u)}. For an estimate of zero, return -inf"
            )


def _evaluated(
    problem: InverseProblem | RandomProblem, points: np.ndarray, seeds: np.ndarray
) -> np.ndarray:
    """Return the log prior and the log of one realisation's likelihood, for each row."""
    tile = remembered(problem, ("tile", on_cpu()), lambda: _tile(problem))
    leaves, structure = remembered(problem, "leaves", lambda: jax.tree.flatten(problem))
    rows, cores = (_CPU_ROWS, CORES) if on_cpu() else (tile, 1)
    run = _program(structure, tile, on_cpu())
    share = min(rows, tile * math.ceil(len(points) / (cores * tile)))

    def part(first: int) -> np.ndarray:
        count = min(share, len(points) - first)
        chunk = chunk_of((points, seeds), first, rows)
        return jax.device_get(run(leaves, chunk, np.int32(math.ceil(count / tile))))[:count]

    parts = run_all(part, range(0, len(points), share), serial=cores == 1)
    return np.concatenate(parts, dtype=float)


def _tile(problem: InverseProblem | RandomProblem) -> int:
    most = _CPU_TILE if on_cpu() else _ACCELERATOR_ROWS
    if isinstance(problem, InverseProblem):  # a mean over realisations is a batch already
        return 1 if on_cpu() else _CPU_ROWS
    u = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), problem.exact.prior.template)
    return min(most, problem.law.lanes(problem.exact.likelihood, u))


@functools.lru_cache(maxsize=256)
def _program(structure: Any, tile: int, is_cpu: bool) -> Any:
    """It takes the problem's leaves, as its structure would add to the time of each call."""

    def run(leaves: list[jax.Array], rows: PyTree, tiles: jax.Array) -> jax.Array:
        one = functools.partial(_log_terms, structure.unflatten(leaves))
        if tile > 1:
            rows, one = jax.tree.map(lambda x: x.reshape(-1, tile, x.shape[1]), rows), jax.vmap(one)

        def fill(i: jax.Array, found: jax.Array) -> jax.Array:
            return found.at[i].set(one(rows[0][i], rows[1][i]))

        return jax.lax.fori_loop(0, tiles, fill, jnp.zeros(rows[1].shape)).reshape(-1, 2)

    options = {"xla_cpu_prefer_vector_width": 512} if is_cpu else {}
    return with_lapack_lock(jax.jit(run, compiler_options=options))


def _log_terms(problem: InverseProblem | RandomProblem, w: jax.Array, seed: jax.Array) -> jax.Array:
    exact = exact_of(problem)
    u, likelihood = exact.prior.to_u(w), exact.likelihood
    if isinstance(problem, RandomProblem):
        noise = problem.law.realise(likelihood, as_key(seed), 1)
        potential = problem.law.batch_potential(likelihood, noise, u)
    else:
        potential = likelihood.potential(u)
    return jnp.stack([exact.prior.white_log_density(w), -potential])
