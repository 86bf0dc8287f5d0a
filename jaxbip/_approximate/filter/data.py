"""The density of the data at one time, given a particle's prediction."""

import abc
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..._core.functions import Function, value_at
from ..._core.inputs import PyTree, Shape, as_floats
from ..._core.module import Module, replaced
from ..._problem.distribution_noise import DistributionObservations, NoiseFunction
from ..._problem.gaussian_noise import GaussianNoise, GaussianObservations, Whitening

_PROBED_ROWS = 8  # each costs as much as all the data


class TimedData(Module):
    """Data with a row for each time, whose noise is independent between times."""

    whole: Any  # the `Observations` of all the data, of the kind that each subclass knows

    def prepared(self, u: PyTree) -> PyTree:
        """Do the work that depends on u alone."""
        return u

    @abc.abstractmethod
    def log_density(self, prepared: PyTree, row: jax.Array, prediction: jax.Array) -> jax.Array:
        """Return log p(y | prediction) for the data in this row, which is zero if it has none."""


class _Gaussian(TimedData):
    """Gaussian noise that is independent between all entries."""

    def prepared(self, u: PyTree) -> Whitening:
        ones, shape = jnp.ones(self.whole.values.shape), self.whole.values.shape
        factor = self.whole.whiten(ones, u)
        terms = jnp.where(self.whole.observed, jnp.log(factor) - math.log(2 * math.pi) / 2, 0)
        return Whitening(factor, -terms.reshape(shape[0], -1).sum(axis=1), dense=False)

    def log_density(self, prepared: PyTree, row: jax.Array, prediction: jax.Array) -> jax.Array:
        values, factor = self.whole.values[row], prepared.factor[row]
        gaps = jnp.where(self.whole.observed[row], values - prediction.reshape(values.shape), 0)
        return -jnp.sum((factor * gaps) ** 2) / 2 - prepared.log_scale[row]


class _ByRow(TimedData):
    """Noise with the same law at each time. `part` is its observations of one row."""

    part: GaussianObservations | DistributionObservations
    has_gaps: bool = eqx.field(static=True)  # within a row; without, their handling compiles away

    def __init__(self, whole: PyTree, part: PyTree):
        rows = np.asarray(whole.observed).reshape(len(whole.observed), -1)
        self.whole, self.part, self.has_gaps = whole, part, bool((rows != rows[:, :1]).any())

    def log_density(self, prepared: PyTree, row: jax.Array, prediction: jax.Array) -> jax.Array:
        values, observed = (x[row][None] for x in (self.whole.values, self.whole.observed))
        mask = observed if self.has_gaps else np.ones(observed.shape, bool)
        own = replaced(self.part, values=values, observed=mask)
        value = -own.misfit(prediction.reshape(own.prediction_shape), prepared) - own.constant
        return jnp.where(observed.any(), value, 0)


class _AmongAll(TimedData):
    """Noise whose law changes with the time, so that all rows are evaluated and one is kept."""

    def log_density(self, prepared: PyTree, row: jax.Array, prediction: jax.Array) -> jax.Array:
        repeated = jnp.broadcast_to(prediction, (len(self.whole.values), *prediction.shape))
        return _one_row_of(self.whole, row, repeated, prepared)


def _one_row_of(whole: PyTree, row: jax.Array, predictions: jax.Array, u: PyTree) -> jax.Array:
    return whole.log_densities(predictions.reshape(whole.prediction_shape), u)[row].sum()


def _is_refuted(timed: TimedData, u: PyTree) -> bool:
    """Say whether made-up predictions show that it is not the density of the whole data."""
    whole, generator = timed.whole, np.random.default_rng(0)
    rows = np.flatnonzero(np.reshape(whole.observed, (len(whole.values), -1)).any(axis=1))
    predictions = generator.uniform(0.1, 0.9, whole.prediction_shape)  # fit for rates and chances
    rows = generator.permutation(rows)[:_PROBED_ROWS]
    alone, within = _alone_and_within(timed, rows, predictions, u)
    return not np.allclose(alone, within, equal_nan=True)


@jax.jit
def _alone_and_within(
    timed: TimedData, rows: jax.Array, predictions: jax.Array, u: PyTree
) -> PyTree:
    def both(row: jax.Array) -> PyTree:
        within = _one_row_of(timed.whole, row, predictions, u)
        return timed.log_density(u, row, predictions[row]), within

    return jax.vmap(both)(rows)


def timed_data(
    data: object, noise: GaussianNoise | NoiseFunction, shape: Shape, u: PyTree
) -> TimedData:
    """Join the data and their noise, for predictions of this shape at all the times.

    `u` is a concrete value, at which the noise function is tried.
    """
    values = as_floats(data, "data")
    prediction, one = (jax.ShapeDtypeStruct(s, float) for s in (shape, (1, *shape[1:])))
    if isinstance(noise, GaussianNoise):
        return _gaussian(values, noise, prediction, one, u)
    whole: Any = DistributionObservations(values, noise, prediction, u)
    if whole.values.shape[:1] != shape[:1] or not _is_by_time(whole.noise, prediction, u):
        raise ValueError(
            f"noise must return a distribution with a batch entry for each of the {shape[0]} "
            "times, which are independent given the states"
        )
    try:
        missing = np.full((1, *whole.values.shape[1:]), np.nan)
        forms = [_ByRow(whole, DistributionObservations(missing, whole.noise, one, u))]
    except (TypeError, ValueError):  # it has parameters for each time
        forms = []
    for form in (*forms, _AmongAll(whole)):
        if not _is_refuted(form, u):
            return form
    raise ValueError("noise mixes the predictions of several times; a datum may use only its own")


def _is_by_time(noise: Function, prediction: jax.ShapeDtypeStruct, u: PyTree) -> bool:
    law = jax.eval_shape(noise, prediction, u)
    while hasattr(law, "reinterpreted_batch_ndims"):
        law = law.base_dist
    return bool(law.batch_shape)


def _gaussian(
    values: np.ndarray,
    noise: GaussianNoise,
    prediction: jax.ShapeDtypeStruct,
    one: jax.ShapeDtypeStruct,
    u: PyTree,
) -> TimedData:
    scale = jax.eval_shape(lambda u: jnp.asarray(value_at(noise.value, u)), u)
    if noise.is_dense(scale, prediction.size):
        raise ValueError(
            f"a filter needs noise that is independent between times, got a {noise.kind} over all "
            "the data; put what persists into the state"
        )
    if not noise.is_dense(scale, one.size):
        return _Gaussian(GaussianObservations(values, noise, prediction, u))
    # As a function of u, the matrix is factorised anew for each pattern of missing entries.
    matrix = GaussianNoise(**{noise.kind: jax.tree_util.Partial(value_at, noise.value)})
    whole = GaussianObservations(values, GaussianNoise(1.0), prediction, u)
    return _ByRow(whole, GaussianObservations(np.zeros(one.shape), matrix, one, u))
