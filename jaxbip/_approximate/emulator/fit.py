"""Fit a Gaussian process to a simulator's runs, by maximising its marginal likelihood.

For tens of unknowns, `reduction.py` fits the runs that are chosen here.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import linalg
from scipy import special

from ..._core.inputs import epsilon
from ..._core.products import product
from ..._modes.optimisers import Descent, bfgs
from ..._problem.problem import InverseProblem
from ..._problem.reduced import gaussian_observations
from ..._runtime.batch import gradients_of, map_rows
from ..._runtime.resources import power_of_two_above
from .kalman import spans
from .law import Emulation, observations_of
from .process import LEAST_NUGGET, NEGLIGIBLE, GaussianProcess, correlation
from .reduction import fit_reduced
from .runs import Runs

MOST_RUNS = 4096  # each step of a fit costs their cube

_RUNS_PER_SLOPE = 1.5  # with fewer, the trend leaves too little to tell its own error by
_RAREST = 1e-3  # the chance that a Gaussian's draw lies beyond its edge
_REACH = 2.0  # in squared distances of that edge: runs further out teach little, and cost accuracy
_OUTLIER = 1e4  # times the typical deviation: no stationary process could follow such a run
_TYPICAL = 0.9  # the quantile of the runs' deviations that counts as typical
_UNITS_PER_SD = 100  # without a known noise, a hundredth of an output's spread is taken to matter
_MOST_COMPONENTS = 64  # each adds to the cost of every prediction
_LEAST_CAPACITY = 64  # runs are padded to this many, so that small designs share a program
_LEAST_WIDTH = 16  # and components to this many
_MOST_NUGGET = 0.1  # beyond it the fit would explain a deterministic model as noise
_NUGGET_SLOPE = 4  # its logit for each unit of x, since it spans more decades than the lengths do
_LOG_LENGTH_RANGE = 5  # length scales stay within a factor e^5 of the inputs' spread
_TRIAL_NUGGETS = [-6.0, -3.5, -1.5]  # as x: from nearly the least to about 2e-4
_TRIAL_LENGTHS = [-1.0, 0.0, 1.0, 2.0]  # as x: from about 0.4 to 7 times the inputs' spread
_MOST_STEPS = 60  # of BFGS; a fit that stops short is still a valid process
_TOLERANCE = 1e-3  # in log likelihood, far less than the runs can tell apart


class Fit(NamedTuple):
    """A fitted law, which runs it uses, and the size of an error that matters in each output."""

    law: Emulation
    used: np.ndarray
    units: np.ndarray


def fitted(
    problem: InverseProblem,
    runs: Runs,
    of_potential: bool,
    smoothnesses: list[float],
    reduced: bool = False,
    rounding: float | None = None,
) -> Fit:
    """Fit the forward model or the potential, leaving out failed runs, repeats and blow-ups.

    A `reduced` process, which needs runs that are `is_reducible`, also leaves out those far from
    the posterior. `rounding` is that of its evaluation, if that is not by JAX.
    """
    values = runs.outputs
    if of_potential and problem.forward is not None:
        values = map_rows(_misfit, problem, (runs.inputs, values))[:, None].astype(float)
    used = np.isfinite(values).all(axis=1)
    distinct = np.unique(np.c_[runs.inputs, values], return_index=True, axis=0)[1]
    used &= np.isin(np.arange(len(runs)), distinct)
    if used.sum() < 2:
        cause = problem.last_error
        raise RuntimeError(
            f"an emulator needs two distinct runs that succeed, got {used.sum()} of {len(runs)}"
            + ("" if cause is None else f"; the last error was {cause!r}")
        ) from cause
    deviations = np.abs(values - np.median(values[used], axis=0)).max(axis=1)
    typical = np.quantile(deviations[used], _TYPICAL, method="lower")
    sound = used & (deviations <= _OUTLIER * (typical or np.inf))
    if reduced:
        sound = next(rows for rows in (sound, used, ~runs.failed) if is_reducible(runs[rows]))
        near = _near_posterior(problem, runs[sound])
        if is_reducible(runs[sound][near]):
            sound[np.flatnonzero(sound)[~near]] = False
    units = np.ones(1) if of_potential else _units(problem, values[sound])
    regression = runs.inputs[sound], values[sound], units, smoothnesses
    process = (
        fit_reduced(*regression, rounding or epsilon()) if reduced else fit_process(*regression)
    )
    return Fit(Emulation(process, problem.prior, of_potential), sound, units)


def fewest_runs(dimension: int) -> int:
    """Return how many runs a reduced process needs."""
    return math.ceil(_RUNS_PER_SLOPE * dimension) + 3


def is_reducible(runs: Runs) -> bool:
    """Say whether enough runs succeeded, in all directions, for a reduced process."""
    inputs = runs.inputs[~runs.failed]
    return len(inputs) >= fewest_runs(inputs.shape[1]) and spans(inputs)


def _near_posterior(problem: InverseProblem, runs: Runs) -> np.ndarray:
    """Mark the runs that lie around the most probable half, or around the latest quarter.

    The latest are where the last emulator put the posterior, so they correct it if it was wrong.
    """
    (count, size), near = runs.inputs.shape, np.zeros(len(runs), bool)
    energies = map_rows(_energy, problem, (runs.inputs, runs.outputs))
    fewest = 2 * fewest_runs(size)
    edge = _REACH * special.chdtri(size, _RAREST) / special.chdtri(size, 0.5)
    best, latest = np.argsort(energies), np.arange(count)[::-1]
    for rows in (best[: max(count // 2, fewest)], latest[: max(count // 4, fewest)]):
        offsets = (runs.inputs - runs.inputs[rows].mean(axis=0)) / runs.inputs.std(axis=0)
        inverse = np.linalg.pinv(np.linalg.qr(offsets[rows], mode="r"))
        squares = np.sum((offsets @ inverse) ** 2, axis=1)
        near |= squares <= edge * np.median(squares[rows])
    return near


def _energy(problem: InverseProblem, row: tuple[jax.Array, jax.Array]) -> jax.Array:
    return _misfit(problem, row) - problem.prior.white_log_density(row[0])


def _units(problem: InverseProblem, outputs: np.ndarray) -> np.ndarray:
    """Return the noise's sd where it is known, and otherwise a share of each output's spread."""
    spread = np.where(np.ptp(outputs, axis=0) > 0, outputs.std(axis=0), np.abs(outputs[0]) + 1)
    observations = gaussian_observations(problem.likelihood)
    if observations is None or observations.fixed is None:
        return spread / _UNITS_PER_SD
    factor = np.asarray(observations.fixed.factor)
    sd = 1 / (np.linalg.norm(factor, axis=0) if observations.fixed.dense else factor.ravel())
    return np.where(np.ravel(observations.observed), sd, spread)


def _misfit(problem: InverseProblem, row: tuple[jax.Array, jax.Array]) -> jax.Array:
    observations = observations_of(problem.likelihood)
    prediction = row[1].reshape(observations.prediction_shape)
    return observations.misfit(prediction, problem.prior.to_u(row[0]))


def fit_process(
    inputs: np.ndarray, outputs: np.ndarray, units: np.ndarray, smoothnesses: list[float]
) -> GaussianProcess:
    """Maximise the marginal likelihood over the smoothness, the length scales and a nugget.

    The components are the principal ones of outputs / units, and each has its own amplitude.
    """
    count, centre = len(inputs), outputs.mean(axis=0)
    scores, sizes, axes = np.linalg.svd((outputs - centre) / units, full_matrices=False)
    rank = min(_MOST_COMPONENTS, int(np.sum(sizes > NEGLIGIBLE * math.sqrt(count))))
    width = power_of_two_above(min(outputs.shape[1], max(rank, _LEAST_WIDTH)))
    spare = max(_LEAST_CAPACITY, power_of_two_above(count)) - count
    scores = np.pad(scores[:, :rank], ((0, spare), (0, width - rank)))
    loadings = np.pad(sizes[:rank, None] * axes[:rank] * units, ((0, width - rank), (0, 0)))
    spread = np.where(np.ptp(inputs, axis=0) > 0, inputs.std(axis=0), 1)
    padded = np.pad(inputs, ((0, spare), (0, 0))), np.pad(np.ones(count), (0, spare))
    regressions = [
        _Regression._make([*padded, scores, spread, np.asarray(x)]) for x in smoothnesses
    ]
    regression, end = min(
        ((regression, _maximised(regression)) for regression in regressions),
        key=lambda fit: fit[1].energy[0],
    )
    return _process(regression, end.point[0], centre, loadings)


class _Regression(NamedTuple):
    """The principal components' `scores` at the padded inputs, and one choice of smoothness.

    Its methods take the unconstrained hyperparameters x: first the nugget's, then one for each
    length.
    """

    inputs: jax.Array
    present: jax.Array
    scores: jax.Array
    spread: jax.Array
    smoothness: jax.Array

    def settings(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the length scales and the nugget."""
        least = LEAST_NUGGET * epsilon() * jnp.sum(self.present)
        nugget = least + (_MOST_NUGGET - least) * jax.nn.sigmoid(_NUGGET_SLOPE * x[0])
        return self.spread * jnp.exp(
            _LOG_LENGTH_RANGE * jnp.tanh(x[1:] / _LOG_LENGTH_RANGE)
        ), nugget

    def matrix(self, x: jax.Array) -> jax.Array:
        """Return the runs' correlation matrix K, which is the identity on the padding."""
        lengths, nugget = self.settings(x)
        matrix = correlation(self.smoothness, self.inputs / lengths, self.inputs / lengths)
        matrix *= self.present[:, None] * self.present
        return matrix + jnp.diag(jnp.where(self.present > 0, nugget, 1))

    def solved(self, matrix: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Return the inverse Cholesky factor, and each component's variance and weights."""
        root = jax.lax.linalg.cholesky(matrix, symmetrize_input=False)
        inverse = linalg.solve_triangular(root, jnp.eye(len(root)), lower=True)
        white = linalg.solve_triangular(root, self.scores, lower=True)
        squares = jnp.sum(white**2, axis=0)
        variances = jnp.where(squares == 0, 1, squares / jnp.sum(self.present))
        weights = linalg.solve_triangular(root, white / jnp.sqrt(variances), 1, lower=True)
        return inverse, variances, weights


def _maximised(regression: _Regression) -> Descent:
    size = 1 + len(regression.spread)
    gradients = gradients_of(_objective, regression, size, lanes=1)
    # The likelihood is flat far from its peak, so a coarse scan comes first.
    grid = np.stack(np.meshgrid(_TRIAL_NUGGETS, _TRIAL_LENGTHS), axis=-1).reshape(-1, 2)
    starts = np.repeat(grid, [1, size - 1], axis=1)
    return bfgs(
        gradients,
        starts[np.argsort(gradients(starts)[0])[:1]],
        _MOST_STEPS,
        tolerance=_TOLERANCE,
    )


def _objective(regression: _Regression, x: jax.Array) -> jax.Array:
    """Return -log marginal likelihood per component, with the variances at their best.

    Its derivative is <K^-1 - mean(w w'), dK> / 2. The last term, whose value is zero, supplies
    that, so that the factorisation need not be differentiated.
    """
    matrix, used = (
        regression.matrix(x),
        jnp.maximum(jnp.sum(jnp.any(regression.scores != 0, axis=0)), 1),
    )
    fixed = jax.lax.stop_gradient(matrix)
    inverse, variances, weights = regression.solved(fixed)
    value = jnp.sum(regression.present) / (2 * used) * jnp.sum(jnp.log(variances))
    slope = product(inverse.T, inverse) - product(weights, weights.T) / used
    return value - jnp.sum(jnp.log(jnp.diagonal(inverse))) + jnp.sum(slope * (matrix - fixed)) / 2


@jax.jit
def _process(
    regression: _Regression, x: jax.Array, centre: jax.Array, loadings: jax.Array
) -> GaussianProcess:
    inverse, variances, weights = regression.solved(regression.matrix(x))
    outputs = centre, jnp.sqrt(variances)[:, None] * loadings
    fit = *regression.settings(x), inverse, weights
    return GaussianProcess(
        regression.inputs, regression.present, *outputs, regression.smoothness, *fit
    )
