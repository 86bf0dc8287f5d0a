"""Choose where to run the simulator, in white coordinates.

Sobol points and grids fill the prior. The sequential design starts from Sobol points. Each later
batch is chosen among draws of the current emulator's posterior, to reduce its variance there.
"""

import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from scipy import special
from scipy.stats import qmc

from ..._core.inputs import PyTree
from ..._core.products import product
from ..._priors.product import ProductPrior
from ..._problem.likelihood import Likelihood
from ..._problem.problem import InverseProblem, white_potential
from ..._runtime.batch import map_rows
from ..._runtime.devices import device_count
from ..._runtime.progress import progress_bar
from ..._runtime.resources import power_of_two_above
from ..._runtime.workers import run_all
from ..._sample.methods import as_kernel
from ..._sample.smc import run_smc
from .budget import Plan
from .fit import Fit
from .process import GaussianProcess, correlation
from .runs import Runs

_FIRST_RUNS_PER_UNKNOWN = 3  # fill the prior before the first fit, which needs a length for each
_FIRST_RUNS = 4  # and these besides
_RUNS_PER_NEW_RUN = 8  # batches grow with the design, so that the fits number only its logarithm
_SMALLEST_BATCH = 2  # a fit and its particles cost too much to repeat after every run
_PARTICLES = 256  # for each power; choosing among them costs their square
_MOVES = 3  # at each temperature; they only propose inputs, so rough mixing is enough
TEMPERED_POWER = 0.25  # of the likelihood: it doubles a Gaussian's width, and reaches minor modes
_HALF_SOBOL_CELL = 2.0**-31  # SciPy's points are multiples of 2^-30, and zero has no quantile
_QUANTILE_DRAWS = 4096  # for coordinates that are not normal; a design needs only rough quantiles
_PADDING = 32  # failed runs are padded to a multiple of this, so that rounds share a program
_MOST_SHARE = 1 - 1e-15  # of a variance that one run removes; at one its logarithm is infinite


def planner(
    problem: InverseProblem,
    design: str,
    budget: int,
    given: int,
    seed: list[int],
    fit: Callable[[Runs], Fit],
) -> Plan:
    """Return the function from the runs so far to the next inputs.

    `given` counts the user's own runs, which come first. Sequential batches do not depend on the
    budget, so a larger design begins with a smaller one.
    """
    prior = problem.prior

    def space_filling(made: Runs, upto: int) -> np.ndarray:
        return _sobol(prior, upto - given, np.random.default_rng(seed))[len(made) - given :]

    def sequential(made: Runs) -> np.ndarray:
        first, last = 0, max(given, _FIRST_RUNS_PER_UNKNOWN * prior.dimension + _FIRST_RUNS)
        while last <= len(made):
            first, last = last, last + max(_SMALLEST_BATCH, last // _RUNS_PER_NEW_RUN)
        before = made[:first]
        if np.sum(~before.failed) < prior.dimension + 2:  # too few to show more than a plane
            return space_filling(made, last)
        law, used, units = fit(before)
        assert isinstance(law.process, GaussianProcess)
        cautious = problem.with_likelihood(law.cautious(problem.likelihood))
        points, weights = _candidates(cautious, np.random.default_rng([*seed, first]))
        chosen = _most_informative(
            law.process, points, weights, before.inputs[~used], units, last - first
        )
        return chosen[len(made) - first :]

    return {
        "sequential": sequential,
        "sobol": lambda made: space_filling(made, budget),
        "grid": lambda made: _grid(prior, budget - given)[len(made) - given :],
    }[design]


def _sobol(prior: ProductPrior, count: int, generator: np.random.Generator) -> np.ndarray:
    """Return scrambled Sobol points. A longer design starts with the shorter one."""
    engine = qmc.Sobol(prior.dimension, rng=generator)
    return _from_cube(prior, engine.random(power_of_two_above(count))[:count] + _HALF_SOBOL_CELL)


def _grid(prior: ProductPrior, count: int) -> np.ndarray:
    """Return the largest even grid of at most `count` points. A finer one is also wider."""
    side = int((count + 0.5) ** (1 / prior.dimension))  # an exact root must not round down
    if side < 2:
        raise ValueError(f"a grid needs at least {2**prior.dimension} runs, got {count}")
    places = np.indices((side,) * prior.dimension).reshape(prior.dimension, -1).T
    low, high = _from_cube(prior, np.outer([side**-2, 1 - side**-2], np.ones(prior.dimension)))
    return low + (high - low) * places / (side - 1)


def _from_cube(prior: ProductPrior, shares: np.ndarray) -> np.ndarray:
    """Map points of the unit cube through the quantiles of each white coordinate."""
    if prior.white_mask.all():
        return special.ndtri(shares)
    draws = prior.white_draws(np.random.default_rng(0), _QUANTILE_DRAWS)
    empirical = np.transpose([np.quantile(x, q) for x, q in zip(draws.T, shares.T)])
    return np.where(prior.white_mask, special.ndtri(shares), empirical)


class _Tempered(Likelihood):
    """A likelihood raised to a power."""

    likelihood: Likelihood
    power: np.ndarray

    def potential(self, u: PyTree) -> jax.Array:
        return self.power * self.likelihood.potential(u)


def particles(
    problem: InverseProblem, generator: np.random.Generator, powers: Sequence[float]
) -> np.ndarray:
    """Return white draws by sequential Monte Carlo, with the likelihood at each power in turn."""

    def draws(task: tuple[float, np.random.Generator]) -> np.ndarray:
        own = problem.with_likelihood(_Tempered(problem.likelihood, np.asarray(task[0], float)))
        with progress_bar(100, "design", False) as bar:
            kernel = as_kernel("laplace-pcn")
            return run_smc(own, kernel, _MOVES, (1, _PARTICLES), task[1], bar).points[0]

    tasks = list(zip(powers, generator.spawn(len(powers))))
    return np.vstack(run_all(draws, tasks, serial=device_count() > 1))


def _candidates(
    problem: InverseProblem, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return draws of the posterior and of a tempered one, with weights of at most one."""
    points = particles(problem, generator, (1, TEMPERED_POWER))
    whole = problem.with_likelihood(_Tempered(problem.likelihood, np.asarray(1.0)))
    potentials = map_rows(white_potential, whole, points)
    log_weights = (1 - TEMPERED_POWER) * (
        np.median(potentials[:_PARTICLES]) - potentials[_PARTICLES:]
    )
    return points, np.r_[np.ones(_PARTICLES), np.exp(np.minimum(0, log_weights))]


def _most_informative(
    process: GaussianProcess,
    candidates: np.ndarray,
    weights: np.ndarray,
    failed: np.ndarray,
    units: np.ndarray,
    count: int,
) -> np.ndarray:
    """Greedily choose the candidates whose runs most lower sum weight * log(1 + variance).

    The sum is over all candidates, and the variance is in `units`. Failed runs count as made, so
    that they are not tried again.
    """
    size = len(candidates)
    padded = np.pad(failed, ((0, -len(failed) % _PADDING), (0, 0)))
    cov = np.array(_posterior_correlation(process, np.vstack([candidates, padded])), float)
    gain, nugget = np.sum((np.asarray(process.loadings) / units) ** 2), float(process.nugget)
    chosen: list[int] = []
    for step in range(len(failed) + count):
        variances = np.maximum(np.diagonal(cov), 0)
        if step < len(failed):
            best = size + step
        else:
            before = variances[:size, None]
            learnt = cov[:size, :size] ** 2 / (variances[:size] + nugget)
            share = gain * np.minimum(learnt, before) / (1 + gain * before)
            merit = -weights @ np.log1p(-np.minimum(share, _MOST_SHARE))
            merit[chosen] = -math.inf
            chosen.append(best := int(np.argmax(merit)))
        cov -= np.outer(cov[best], cov[best]) / (variances[best] + nugget)
    return candidates[chosen]


@jax.jit
def _posterior_correlation(process: GaussianProcess, points: jax.Array) -> jax.Array:
    explained, scaled = jax.vmap(process.explained)(points), points / process.lengths
    known = product(explained, explained.T)
    return correlation(process.smoothness, scaled, scaled) - known
