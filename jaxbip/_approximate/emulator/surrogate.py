"""The posterior with a reduced process for the model, evaluated and sampled on the host.

The process has a new size in every round, so a JAX program would be compiled each time, which
takes longer than all the sampling.
"""

import math

import jax
import numpy as np

from ..._core.inputs import float_dtype
from ..._priors.product import ProductPrior
from ..._problem.problem import InverseProblem
from ..._runtime.batch import map_rows
from .kalman import Gaussian, Line, residuals, whitened, with_more_noise
from .moves import hamiltonian_chains
from .reduced import ReducedProcess
from .reduction import correlations
from .runs import Runs
from .survival import LogChance

_TILE = 32  # points at a time, whose correlations with the runs then stay in the cache


class Surrogate:
    """The energy -log prior(w) + |r(w)|^2 / 2, where r is the process's whitened residual.

    The process's leave-one-out errors count as more noise, so that a poor fit rules out less.

    Args:
        runs: those that the process is fitted to.
        survival: the log chance that a run succeeds, as a further factor of the likelihood.
    """

    def __init__(
        self,
        problem: InverseProblem,
        process: ReducedProcess,
        runs: Runs,
        survival: LogChance | None = None,
    ):
        self.problem, self.runs, self.survival = problem, runs, survival
        self.process = own = jax.tree.map(lambda x: np.asarray(x, float), process)
        count, size = runs.inputs.shape
        offset = residuals(problem, own.centre[None])
        rows = np.vstack([offset, -whitened(problem, np.r_[own.slopes, own.loadings])])
        rows = np.transpose(np.linalg.qr(rows.T, mode="r"))  # only their inner products matter
        rows = with_more_noise(rows, own.errors @ rows[size + 1 :] / math.sqrt(count))
        self.line, self.loadings = Line(own.origin, rows[0], rows[1 : size + 1]), rows[size + 1 :]

    @property
    def is_gaussian(self) -> bool:
        """Whether the Kalman update of `line` is the whole posterior."""
        is_white = bool(self.problem.prior.white_mask.all())
        return is_white and self.survival is None and not self.loadings.any()

    def misfit(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return |r|^2 / 2 and its gradient for each row."""
        tiles = [self._misfit(points[i : i + _TILE]) for i in range(0, len(points), _TILE)]
        values, gradients = map(np.concatenate, zip(*tiles))
        return values, gradients

    def _misfit(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        process = self.process
        z = (points - process.origin) @ process.directions
        values, slopes = correlations(float(process.smoothness), z, process.inputs)
        residual = self.line.at(points) + values @ process.weights @ self.loadings
        slopes *= residual @ self.loadings.T @ process.weights.T
        along = slopes @ process.inputs - slopes.sum(axis=1, keepdims=True) * z
        gradient = residual @ self.line.slopes.T + along @ process.directions.T
        return np.sum(residual**2, axis=1) / 2, gradient

    def error(self, runs: Runs) -> float:
        """Return the sd of the true Phi less the `misfit`, over those new runs that succeeded."""
        if len(runs := runs[~runs.failed]) < 2:
            return math.inf
        exact = np.sum(residuals(self.problem, runs.outputs) ** 2, axis=1) / 2
        return float(np.std(exact - self.misfit(runs.inputs)[0], ddof=1))

    def energy(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the energy, without the survival, and its gradient for each row."""
        (misfit, slope), prior = self.misfit(points), self.problem.prior
        if prior.white_mask.all():
            return misfit + np.sum(points**2, axis=1) / 2, slope + points
        value, gradient = map_rows(_log_prior, prior, points.astype(float_dtype()))
        return misfit - value, slope - gradient

    def chains(
        self, lanes: int, draws: int, warmup: int, generator: np.random.Generator
    ) -> np.ndarray:
        """Draw (lanes, draws, dimension) white points, from chains that start at the best runs."""
        inputs, prior = self.runs.inputs, Gaussian.like_prior(self.problem)
        values = residuals(self.problem, self.runs.outputs)
        if self.is_gaussian:
            return _matched_draws(prior.updated(self.line), (lanes, draws), generator)
        squares = np.sum(values**2, axis=1) + np.sum(prior.standardised(inputs) ** 2, axis=1)
        best = np.argsort(squares)[: max(len(inputs) // 2, inputs.shape[1] + 2)]
        starts = inputs[np.resize(generator.permutation(best), lanes)]
        root = prior.updated(Line.through(inputs[best], values[best])).root
        return hamiltonian_chains(
            self.energy, self.survival, starts, root, draws, warmup, generator
        )


def _log_prior(prior: ProductPrior, w: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jax.value_and_grad(prior.white_log_density)(w)


def _matched_draws(
    law: Gaussian, shape: tuple[int, int], generator: np.random.Generator
) -> np.ndarray:
    """Return draws that have exactly the law's mean and covariance, if there are enough."""
    normals = generator.standard_normal((math.prod(shape), size := len(law.mean)))
    if len(normals) > size:
        left, _, right = np.linalg.svd(normals - normals.mean(axis=0), full_matrices=False)
        normals = left @ right * math.sqrt(len(normals) - 1)
    return (law.mean + normals @ law.root.T).reshape(*shape, size)
