"""Rounds of an ensemble Kalman method, which carry a Gaussian from the prior to the posterior.

A round regresses its members' outputs on their white inputs, and applies the Kalman update for that
line to the prior. The next members are drawn afresh from the result. This is the iterated posterior
linearisation of Garcia-Fernandez, Svensson, Morelande and Sarkka (2015), with an ensemble for their
sigma points. For a linear model and a Gaussian prior, one round gives the exact posterior.
"""

import math
from collections.abc import Generator
from typing import NamedTuple

import numpy as np
from scipy import linalg

from ..._modes.starts import prior_scale
from ..._problem.problem import InverseProblem
from ..._problem.reduced import gaussian_observations
from .law import observations_of
from .runs import Runs

_PRIOR_DRAWS = 4096  # for coordinates that are not normal; a design needs only rough quantiles
_MOST_ROUNDS = 12  # an ensemble that has not settled by then only jitters
_SETTLED = 0.1  # a Kullback-Leibler divergence for each unknown: a shift of under half an sd
_CAUTION_DECAY = 0.25  # in each round, so that a very nonlinear model cannot stall the ensemble
_BLOW_UP = 30  # times the upper quartile of the residuals: such a run would decide the regression
_SETBACK = 2.0  # a rise of the median energy by this factor is no accident of sampling


def refusal(problem: InverseProblem) -> str | None:
    """Say what the problem lacks for a Kalman update, or return None."""
    observations = gaussian_observations(problem.likelihood)
    if problem.forward is None:
        return "a forward model, data and noise, got a potential or a likelihood"
    if observations is None:
        return "the exact model with a GaussianNoise, got other noise or an approximation"
    if observations.fixed is None:
        return "noise of a known size, got one that depends on u; `emulate` takes that"
    if observations.is_complex:
        return "real outputs, got complex ones; return the real and imaginary parts separately"
    return None if problem.prior.is_proper else "a proper prior to start from, got an improper one"


def usual_members(dimension: int) -> int:
    """Return enough for 1.5 times the mirrored pairs that a regression needs, as some may fail."""
    return 2 * (dimension + dimension // 2 + 2)


def whitened(problem: InverseProblem, rows: np.ndarray) -> np.ndarray:
    """Apply Gamma^(-1/2) to the observed entries of each row of flat outputs."""
    observations = observations_of(problem.likelihood)
    whitening = observations.fixed  # type: ignore[attr-defined]
    rows, factor = np.where(np.ravel(observations.observed), rows, 0), np.asarray(whitening.factor)
    return rows @ factor.T if whitening.dense else rows * factor.ravel()


def residuals(problem: InverseProblem, outputs: np.ndarray) -> np.ndarray:
    """Return Gamma^(-1/2) (y - G) for each row of flat outputs."""
    return whitened(problem, np.ravel(observations_of(problem.likelihood).values) - outputs)


class Gaussian(NamedTuple):
    """The law of mean + root z, for standard normal z."""

    mean: np.ndarray
    root: np.ndarray

    @classmethod
    def like_prior(cls, problem: InverseProblem) -> "Gaussian":
        """Return the white prior or, where that is not normal, one with its median and spread."""
        prior = problem.prior
        draws = prior.white_draws(np.random.default_rng(0), _PRIOR_DRAWS)
        centre = np.where(prior.white_mask, 0, np.median(draws, axis=0))
        return cls(centre, np.diag(prior_scale(prior, draws)))

    def standardised(self, points: np.ndarray) -> np.ndarray:
        """Return z for each row."""
        return np.linalg.solve(self.root, (points - self.mean).T).T

    def members(self, count: int, generator: np.random.Generator) -> np.ndarray:
        """Draw mirrored pairs, so that a model's even terms do not disturb the regression."""
        normals = generator.standard_normal((math.ceil(count / 2), len(self.mean)))
        mirrored = np.stack([normals, -normals], axis=1).reshape(-1, len(self.mean))
        return self.mean + mirrored[:count] @ self.root.T

    def updated(self, line: "Line") -> "Gaussian":
        """Return the Kalman update, in its square-root form, for a residual with unit noise."""
        size, slopes = len(self.mean), self.root.T @ line.slopes
        axes, triangle = np.linalg.qr(np.vstack([np.eye(size), slopes.T]))
        root = self.root @ linalg.solve_triangular(triangle, np.eye(size))
        return Gaussian(self.mean - root @ (line.at(self.mean) @ axes[size:]), root)

    def divergence(self, other: "Gaussian") -> float:
        """Return the Kullback-Leibler divergence of this law from the other."""
        ratio = np.linalg.solve(other.root, self.root)
        squares = np.sum(ratio**2) + np.sum(other.standardised(self.mean) ** 2)
        return (squares - len(ratio)) / 2 - np.linalg.slogdet(ratio)[1]


class Line(NamedTuple):
    """The residual r(w) = value + (w - origin) slopes."""

    origin: np.ndarray
    value: np.ndarray
    slopes: np.ndarray

    @classmethod
    def through(cls, inputs: np.ndarray, values: np.ndarray) -> "Line":
        """Fit by least squares."""
        origin, value, spread = inputs.mean(axis=0), values.mean(axis=0), inputs.std(axis=0)
        slopes = np.linalg.lstsq((inputs - origin) / spread, values - value)[0]
        return cls(origin, value, slopes / spread[:, None])

    def at(self, points: np.ndarray) -> np.ndarray:
        return self.value + (points - self.origin) @ self.slopes


def with_more_noise(rows: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Whiten rows again, for noise whose covariance I has grown by errors' errors."""
    sizes, axes = np.linalg.svd(errors, full_matrices=False)[1:]
    return rows - (rows @ axes.T * (1 - 1 / np.sqrt(1 + sizes**2))) @ axes


def spans(inputs: np.ndarray) -> bool:
    """Say whether the inputs determine a line, with one to spare."""
    if len(inputs) < inputs.shape[1] + 2 or not np.ptp(inputs, axis=0).all():
        return False
    centred = inputs - inputs.mean(axis=0)
    return np.linalg.matrix_rank(centred / centred.std(axis=0)) == inputs.shape[1]


def sound_runs(problem: InverseProblem, runs: Runs) -> tuple[np.ndarray, np.ndarray]:
    """Return the inputs and the residuals of the runs that neither failed nor blew up."""
    runs = runs[~runs.failed]
    values = residuals(problem, runs.outputs)
    sizes = np.abs(values).max(axis=1)
    kept = sizes <= _BLOW_UP * np.quantile(sizes, 0.75, method="lower") if len(runs) else []
    return runs.inputs[kept], values[kept]


def kalman_rounds(
    problem: InverseProblem,
    members: int,
    generator: np.random.Generator,
    given: int = 0,
    most: int = _MOST_ROUNDS,
) -> Generator[np.ndarray, Runs, tuple[Gaussian, int]]:
    """Yield each round's members, and be sent all the runs up to the last of them.

    It returns the Gaussian once that settles, with the number of runs. `given` runs from elsewhere
    join the first round.

    What the line leaves unexplained counts as more noise, though less so in each round. A round
    that fits the data far worse than the one before is repeated from half way back.
    """
    prior = law = accepted = Gaussian.like_prior(problem)
    first, level, caution = 0, math.inf, 1.0
    for number in range(min(most, _MOST_ROUNDS)):
        made = yield law.members(members if number else max(members, given), generator)
        inputs, values = sound_runs(problem, made[first:])
        if made.failed.all():
            raise too_few_successes(problem, made)
        squares = np.sum(values**2, axis=1) + np.sum(prior.standardised(inputs) ** 2, axis=1)
        is_setback = not len(inputs) or np.median(squares) > _SETBACK * level
        if is_setback or not spans(inputs):  # the next round adds to too few runs
            law = Gaussian((law.mean + accepted.mean) / 2, law.root)
            first = len(made) if is_setback else first
            continue
        line = Line.through(inputs, values)
        errors = (values - line.at(inputs)) * math.sqrt(caution / (len(inputs) - len(law.mean) - 1))
        # So few errors miss some directions of the outputs, which their variances stand in for.
        sd = np.sqrt(1 + np.sum(errors**2, axis=0))
        value, slopes = (with_more_noise(x / sd, errors / sd) for x in (line.value, line.slopes))
        accepted, law = law, prior.updated(Line(line.origin, value, slopes))
        if number and law.divergence(accepted) < _SETTLED * len(law.mean):
            break
        first, level, caution = len(made), np.median(squares), caution * _CAUTION_DECAY
    return law, len(made)


def too_few_successes(problem: InverseProblem, runs: Runs) -> RuntimeError:
    """Return the error for runs that determine no regression, caused by the simulator's last."""
    cause = problem.last_error
    error = RuntimeError(
        f"only {np.sum(~runs.failed)} of {len(runs)} runs succeeded, which is too few to go on"
        + ("" if cause is None else f"; the last error was {cause!r}")
    )
    error.__cause__ = cause
    return error


class Replay:
    """Follows rounds through the runs made so far, so that those alone decide what comes next."""

    def __init__(self, rounds: Generator[np.ndarray, Runs, object]):
        self._rounds, self._members = rounds, next(rounds)
        self.start = 0  # of the present round, or the end of the last
        self.count = 0  # of the rounds that are complete

    def __call__(self, made: Runs) -> np.ndarray:
        """Return the members that the present round still lacks, or none after the last round."""
        while len(self._members) and len(made) >= self.start + len(self._members):
            self.start, self.count = self.start + len(self._members), self.count + 1
            try:
                self._members = self._rounds.send(made[: self.start])
            except StopIteration:
                self._members = self._members[:0]
        return self._members[len(made) - self.start :]
