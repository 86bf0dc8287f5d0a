"""Ensemble Kalman inversion, whose ensemble collapses onto the MAP estimate.

After the usual rounds the ensemble shrinks, so that its regression tends to the model's Jacobian,
and each update to a Gauss-Newton step. See Chada, Chen and Sanz-Alonso, "Iterative ensemble Kalman
methods: a unified perspective with some new variants" (2021).
"""

import math
from collections.abc import Generator

import jax
import numpy as np

from .._approximate.emulator.kalman import Gaussian, Line, kalman_rounds, sound_runs, spans
from .._approximate.emulator.runs import Runs
from .._modes.optimisers import bfgs
from .._priors.product import ProductPrior
from .._problem.problem import InverseProblem
from .._runtime.batch import gradients_of

_SHRINKAGE = 0.2  # of the ensemble's width in each round
_LEAST_WIDTH = 0.01  # in posterior sds; a narrower ensemble would see only a simulator's rounding
_TOLERANCE = 0.01  # the length of a step that counts as none, in posterior sds
_MOST_STEPS = 200  # of BFGS on the regression, which runs no simulator
_SLACK = 0.01  # in the energy, which an ensemble's mean output gives only roughly


class Inversion:
    """Makes the rounds. `estimate` is the best white point so far."""

    def __init__(self, problem: InverseProblem):
        self.problem, self.prior = problem, Gaussian.like_prior(problem)
        self.estimate = self.prior.mean
        self._penalty = gradients_of(_penalty, problem.prior, problem.prior.dimension, lanes=1)

    def rounds(
        self, members: int, generator: np.random.Generator, budget: int
    ) -> Generator[np.ndarray, Runs, None]:
        """Yield rounds until a step is negligible. A step that raises the energy is halved."""
        wide = max(1, budget // members // 2)  # leaves half of the rounds for closing in
        law, first = yield from kalman_rounds(self.problem, members, generator, most=wide)
        (centre, root), width, least = law, _SHRINKAGE, math.inf
        self.estimate = best = centre
        while True:
            made = yield Gaussian(centre, width * root).members(members, generator)
            inputs, values = sound_runs(self.problem, made[first:])
            first, energy, was_narrow = len(made), math.inf, width == _LEAST_WIDTH
            if spans(inputs):
                line = Line.through(inputs, values)
                energy = np.sum(line.at(centre) ** 2) / 2 + self._penalty(centre[None])[0][0]
            if energy < least + _SLACK:
                root = self.prior.updated(line).root
                best, least, centre = centre, energy, self._minimiser(line, centre, root)
            else:
                centre = (centre + best) / 2
            self.estimate = centre
            step = np.linalg.norm(np.linalg.solve(root, centre - best))
            if was_narrow and step < _TOLERANCE and math.isfinite(least):
                return
            width = max(_SHRINKAGE * width, _LEAST_WIDTH)

    def _minimiser(self, line: Line, centre: np.ndarray, root: np.ndarray) -> np.ndarray:
        """Minimise the line's misfit under the true prior, which need not be Gaussian."""

        def gradients(z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            points = centre + z @ root.T
            residual, (penalty, slope) = line.at(points), self._penalty(points)
            value = np.sum(residual**2, axis=1) / 2 + penalty
            return value, (residual @ line.slopes.T + slope) @ root

        return centre + root @ bfgs(gradients, np.zeros((1, len(centre))), _MOST_STEPS).point[0]


def _penalty(prior: ProductPrior, w: jax.Array) -> jax.Array:
    return -prior.log_prob_at(w)
