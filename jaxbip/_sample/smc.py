"""Tempered sequential Monte Carlo, from the prior to the posterior."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, special
from tqdm import tqdm

from .._core.derivatives import guarded
from .._core.inputs import PyTree, as_count, child_key, host_generator
from .._core.policy import MOST_DENSE_UNKNOWNS
from .._core.randomness import folded_in
from .._core.weights import log_sum, resampled
from .._linalg.roots import DenseRoot, LowRankRoot, Root
from .._modes.search import ModeSearch, search_modes
from .._modes.starts import prior_scale
from .._problem.forward import OutOfSteps
from .._problem.problem import InverseProblem, white_potential, with_enough_steps
from .._runtime.batch import map_rows
from .._runtime.checkpoint import Arrays, Checkpoint
from .._runtime.progress import progress_bar
from .._runtime.resources import require_memory
from .chain import first_log_step
from .checks import MOST_UNSOLVED, NOTABLE_SHARE, has_same_energies
from .frames import Frames
from .kernels.kernel import Kernel
from .kernels.names import as_kernel
from .sampler import Job, Sampler
from .samples import Samples
from .solvers import attempt_label

_KEPT_SHARE = 0.6  # of effective particles after a rise; more would take more temperatures
_FORGOTTEN = 0.2  # a rank correlation with the potentials before the moves that ends them
_FEWEST_MOVES = 3  # the potential alone can look forgotten while copies of a particle are not
MOST_TEMPERATURES = 1000  # only ends a run that makes no progress
_ADAPTATION_RATE = 2  # of the log step; it can be large, as each acceptance is a mean of many
_LEAST_LOG_RISE = -745  # its exponential is the least positive number
_RISE_TOLERANCE = 1e-3  # relative; any rise is valid, so it need not be accurate
_LEAST_SPREAD = 1e-12  # of the prior's, so that identical particles still have a Cholesky factor


@dataclasses.dataclass(frozen=True)
class SMC(Sampler):
    """Tempered sequential Monte Carlo (Del Moral, Doucet and Jasra, 2006), for `sample`.

    Each of `chains` populations has `draws` particles. A rise in temperature keeps 60% of them
    effective. `kernel` then moves them until the ranks of their potentials have a correlation
    under 0.2 with those before, for at most `moves` transitions. A preconditioned kernel uses the
    particles' covariance, or beyond 256 unknowns, the tempered Laplace approximation.
    """

    kernel: str | Kernel = "laplace-hmc"
    moves: int = 100

    options = ("target_acceptance", "checkpoint", "progress")
    extends = False

    def __post_init__(self) -> None:
        as_kernel(self.kernel, argument="kernel")
        as_count(self.moves, "moves")

    @property
    def uses_gradient(self) -> bool:
        return as_kernel(self.kernel).uses_gradient

    def settings(self, job: Job) -> dict[str, Any]:
        return super().settings(job) | {"draws": job.draws}  # a population cannot be extended

    def run(self, job: Job) -> Samples:
        kernel, shape = as_kernel(self.kernel, job.target_acceptance), (job.chains, job.draws)

        def attempt(problem: InverseProblem) -> Samples:
            generator, where = host_generator(job.key), (job.checkpoint, attempt_label(problem))
            with progress_bar(100, "tempering", job.progress) as bar:
                result = run_smc(problem, kernel, self.moves, shape, generator, bar, *where)
            if problem.near is not None:
                _check_reached(job.rests_on(search_modes(problem)), result.points)
            job.problem = problem  # the checks of the draws need its budget of steps
            return job.samples(**result._asdict())

        return with_enough_steps(attempt, job.problem)


class Populations(NamedTuple):
    """The last particles, as white (population, particle, dimension), and the run's summary."""

    points: np.ndarray
    log_evidence: float
    log_evidence_stderr: float
    failures: int
    evaluations: int


class _Particles(NamedTuple):
    """All the populations, one after another, at the inverse temperature `beta`."""

    points: np.ndarray
    potentials: np.ndarray
    beta: float
    log_evidences: np.ndarray
    log_step: float
    failures: int
    evaluations: int


def run_smc(
    problem: InverseProblem,
    kernel: Kernel,
    moves: int,
    shape: tuple[int, int],
    generator: np.random.Generator,
    bar: tqdm,
    checkpoint: Checkpoint | None = None,
    label: str = "tempering",
) -> Populations:
    """Temper `shape` = (populations, particles) draws of the prior. `bar` counts to 100."""
    prior, count = problem.prior, math.prod(shape)
    prior.require_proper("sequential Monte Carlo starts from the prior")
    require_memory(4 * count * prior.dimension, f"{count} particles")
    points = prior.white_draws(generator, count)
    centre = np.where(prior.white_mask, 0, np.median(points, axis=0))
    of_prior = centre, prior_scale(prior, points)
    potentials = map_rows(white_potential, problem, points).astype(float)
    if np.isnan(potentials).mean() > MOST_UNSOLVED:
        raise OutOfSteps("at some of the draws from the prior")
    seed, checkpoint = int(generator.integers(2**63)), checkpoint or Checkpoint()

    def step(stage: int, particles: _Particles) -> tuple[int, Arrays, _Particles]:
        own = np.random.default_rng([seed, stage])
        particles = _tempered(problem, kernel, moves, of_prior, particles, own)
        bar.update(round(100 * particles.beta) - bar.n)
        return MOST_TEMPERATURES - stage if particles.beta == 1 else 1, {}, particles

    def check(stored: _Particles) -> None:
        if not checkpoint.is_proven and not has_same_energies(
            white_potential, problem, stored.points, stored.potentials, problem.traits.expensive
        ):
            checkpoint.refuse("model or noise", " (its particles have other potentials now)")

    failures, log_step = np.sum(~np.isfinite(potentials)), first_log_step(kernel, prior.dimension)
    start = _Particles(points, potentials, 0.0, np.zeros(shape[0]), log_step, failures, count)
    for _ in checkpoint.resumed(label, MOST_TEMPERATURES, step, start, loaded=check):
        pass
    points, _, beta, log_evidences, _, failures, evaluations = checkpoint.state
    if beta < 1:
        raise RuntimeError(f"tempering reached only {beta:.2g} in {MOST_TEMPERATURES} steps")
    evidences = np.exp(log_evidences - log_evidences.max())
    spread = evidences.std(ddof=1) / evidences.mean() if shape[0] > 1 else math.nan
    log_evidence = log_evidences.max() + math.log(evidences.mean()) - problem.likelihood.constant
    summary = float(log_evidence), spread / math.sqrt(shape[0]), int(failures), int(evaluations)
    return Populations(points.reshape(*shape, -1), *summary)


def _tempered(
    problem: InverseProblem,
    kernel: Kernel,
    moves: int,
    of_prior: tuple[np.ndarray, np.ndarray],
    particles: _Particles,
    generator: np.random.Generator,
) -> _Particles:
    """Raise the temperature, resample and move. `of_prior` is the prior's centre and scale."""
    points, potentials, beta, log_evidences, log_step, failures, evaluations = particles
    table = np.where(np.isnan(potentials), np.inf, potentials).reshape(len(log_evidences), -1)
    if np.isinf(table).all(axis=1).any():
        raise RuntimeError("the potential is infinite at all of a population's particles")
    rise = next_rise(table, 1 - float(beta))
    beta = 1.0 if rise == 1 - beta else float(beta + rise)
    log_evidences = log_evidences + log_sum(-rise * table) - math.log(table.shape[1])
    # Each population is resampled by itself. Relatives stay adjacent, so the ESS sees them.
    weights = special.softmax(-rise * table, axis=1)
    parents = np.concatenate([i * len(w) + resampled(w, generator) for i, w in enumerate(weights)])
    points, before = points[parents], potentials[parents]
    frame = _frame(problem, kernel, beta, points, *of_prior)
    target, numbers = jax.device_put((problem, kernel, beta, *frame)), np.arange(len(points))
    for move in range(1, moves + 1):
        shared = target, child_key(generator), np.exp(log_step)
        moved = map_rows(_move, shared, (numbers, points), spread=True)
        points, potentials, (acceptance, failed, runs) = moved
        failures, evaluations = failures + failed.sum(), evaluations + runs.sum()
        if kernel.step_size is None:
            surplus = float(acceptance.mean()) - kernel.target_acceptance
            log_step = min(log_step + _ADAPTATION_RATE * surplus, math.log(kernel.longest_step))
        if move >= _FEWEST_MOVES and _rank_correlation(before, potentials) < _FORGOTTEN:
            break
    return _Particles(points, potentials, beta, log_evidences, log_step, failures, evaluations)


def next_rise(potentials: np.ndarray, most: float) -> float:
    """The rise in beta, up to `most`, whose weights keep the wanted share of effective ones."""
    finite = potentials[np.isfinite(potentials)]
    finite = finite - finite.min()

    def surplus(log_rise: float) -> float:
        weights = np.exp(-math.exp(log_rise) * finite)
        return weights.mean() ** 2 / np.mean(weights**2) - _KEPT_SHARE

    if surplus(math.log(most)) >= 0:
        return most
    return math.exp(optimize.brentq(surplus, _LEAST_LOG_RISE, math.log(most), xtol=_RISE_TOLERANCE))


def _frame(
    problem: InverseProblem,
    kernel: Kernel,
    beta: float,
    points: np.ndarray,
    centre: np.ndarray,
    scale: np.ndarray,
) -> tuple[np.ndarray, Root]:
    """The centre and the root of the coordinates in which the particles move."""
    if not kernel.preconditioned:
        return centre, LowRankRoot.diagonal(scale)
    mean, size = points.mean(axis=0, dtype=float), points.shape[1]
    if size <= MOST_DENSE_UNKNOWNS:
        # Not by BLAS, whose threads would go on spinning on the cores that the moves need.
        cov = np.einsum("ni,nj->ij", points - mean, points - mean) / (len(points) - 1)
        ridge = np.diag(np.diagonal(cov) * (size / len(points)) ** 2 + (_LEAST_SPREAD * scale) ** 2)
        return mean, DenseRoot(np.linalg.cholesky(cov + ridge))
    full: Any = search_modes(problem).modes[0].spread
    # Outside the informed directions, the particles' mean is mostly noise.
    shift = ((mean - centre) / full.spread) @ full.axes.T @ full.axes * full.spread
    return centre + shift, LowRankRoot(full.spread, full.axes, beta * full.eigenvalues, 0, 0)


def _move(shared: PyTree, row: tuple[jax.Array, jax.Array]) -> PyTree:
    """One transition of a numbered particle: its end, its potential there, and what it cost."""
    ((problem, kernel, beta, centre, root), key, step_size), (number, w) = shared, row

    def tempered(w: jax.Array) -> jax.Array:
        return beta * white_potential(problem, w) - problem.prior.white_log_density(w)

    def energy(x: jax.Array) -> jax.Array:
        return guarded(tempered, centre + root.times(x))

    state = kernel.init(energy, root.solve(w - centre))
    state, info = kernel.transition(energy, folded_in(key, number), state, step_size)
    w = centre + root.times(state.x)
    failed = ~jnp.isnan(info.failed_at[0])
    runs = info.evaluations + 2  # with those of the first state and of the last potential
    return w, white_potential(problem, w), (info.acceptance, failed, runs)


def _rank_correlation(a: np.ndarray, b: np.ndarray) -> float:
    if np.ptp(a) == 0:
        return 0.0
    return float(np.corrcoef(np.argsort(np.argsort(a)), np.argsort(np.argsort(b)))[0, 1])


def _check_reached(found: ModeSearch, points: np.ndarray) -> None:
    """Particles start from the prior, so modes that the user gave can only check them."""
    frames = Frames.at_modes(found.modes, found.shares)
    nearest = frames.squared_distances(points.reshape(-1, points.shape[-1])).argmin(axis=0)
    if (missed := np.delete(found.shares, nearest).sum()) > NOTABLE_SHARE:
        raise RuntimeError(
            f"no particle reached modes that hold {missed:.0%} of the mass; use the default "
            "method, whose chains jump between modes"
        )
