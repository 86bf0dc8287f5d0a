"""Noise that is given as a NumPyro distribution of the data."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from .._core.derivatives import with_finite_slopes
from .._core.functions import Function
from .._core.inputs import (
    PyTree,
    Shape,
    as_floats,
    as_key,
    from_pairs,
    is_traced,
    on_device,
)
from .._core.module import replaced
from .._priors.distributions import (
    check_density,
    mended,
    parameter_checks,
    parts_of,
    unwrapped,
)
from .counts import lifted, lifted_prediction, usual_slack
from .observations import Observations

NoiseFunction = Callable[[jax.Array, PyTree], dist.Distribution]  # of the prediction and u


class DistributionObservations(Observations):
    """Phi = -log p(y), where p is the NumPyro distribution `noise(prediction, u)`."""

    noise: Function | None  # None where several data sets share this one's programs
    score: Function
    sampler: Function
    slack: jax.Array

    def __init__(
        self, data: object, noise: NoiseFunction, prediction: jax.ShapeDtypeStruct, u: PyTree
    ):
        if isinstance(noise, dist.Distribution) or not callable(noise):
            raise ValueError(
                "noise must be a GaussianNoise or a function (prediction, u) -> NumPyro "
                f"distribution, got {type(noise).__name__}"
            )
        self.noise = noise if isinstance(noise, Function) else Function(noise, "noise")
        self.prediction_shape, self.is_complex = prediction.shape, jnp.iscomplexobj(prediction)
        law = _describe(self.noise, prediction, u)
        values = as_floats(data, "data, unless the noise is a GaussianNoise,")
        self._set_data(values, law.shape, "the distribution that noise returns", law.has_bounds)
        if not is_traced(self.values, self.observed):
            _check_data(np.asarray(self.values), np.asarray(self.observed), law)
        misfit = _dividing_misfit if law.divides else _misfit
        score = Function(jax.tree_util.Partial(misfit, self.noise), "noise")
        self.slack = on_device(usual_slack())
        self.score = score.frozen(self.values, self.observed, self.slack, prediction, u)
        self.sampler = Function(jax.tree_util.Partial(_draw, self.noise), "noise")
        with contextlib.suppress(Exception):  # only `predictive` needs draws, and raises it again
            self.sampler = self.sampler.frozen(as_key(0), prediction, u)

    def with_slack(self, slack: float) -> Self:
        return replaced(self, slack=on_device(max(float(slack), usual_slack())))

    def misfit(self, prediction: jax.Array, u: PyTree) -> jax.Array:
        return -jnp.sum(self.log_densities(prediction, u))

    def log_densities(self, prediction: jax.Array, u: PyTree) -> jax.Array:
        """Return the term of log p(y) for each event, which is zero where that is missing."""
        if self.is_complex and not jnp.iscomplexobj(prediction):
            prediction = from_pairs(prediction)
        return self.score(self.values, self.observed, self.slack, prediction, u)

    def check_noise(self, prediction: jax.Array, u: PyTree) -> None:
        if self.noise is not None and np.isfinite(np.asarray(prediction)).all():
            check_density(_law(self.noise, prediction, u), "noise")

    def draw(self, key: jax.Array, prediction: jax.Array, u: PyTree) -> jax.Array:
        """Draw new data, missing entries included."""
        return self.sampler(key, prediction, u)


def _draw(noise: Function, key: jax.Array, prediction: jax.Array, u: PyTree) -> jax.Array:
    return mended(noise(prediction, u)).sample(key)


class _Description(NamedTuple):
    """What is known of the noise distribution before any value of u."""

    name: str
    shape: Shape
    event_dim: int
    is_discrete: bool
    support: dist.constraints.Constraint | None  # None if it depends on u
    has_bounds: bool  # whether each datum is an interval
    divides: bool  # by the expected count, as a negative binomial does


def _describe(noise: Function, prediction: jax.ShapeDtypeStruct, u: PyTree) -> _Description:
    found = []

    def inspect(prediction: jax.Array, u: PyTree) -> None:
        law = _law(noise, prediction, u)
        if isinstance(unwrapped(law), dist.ImproperUniform):
            raise ValueError("noise must return a proper distribution, got an ImproperUniform")
        check_density(law, "noise")
        has_bounds = _has_bounds(law)
        support = None if is_traced(law.support) or has_bounds else law.support
        facts = tuple(law.shape()), law.event_dim, law.support.is_discrete, support, has_bounds
        divides = any(isinstance(part, dist.GammaPoisson) for part in parts_of(law))
        found.append(_Description(type(law).__name__, *facts, divides))

    jax.eval_shape(inspect, prediction, u)
    return found[0]


def _has_bounds(law: dist.Distribution) -> bool:
    return isinstance(unwrapped(law), dist.IntervalCensoredDistribution)


def _check_data(values: np.ndarray, observed: np.ndarray, law: _Description) -> None:
    events = tuple(range(-law.event_dim, 0))
    if (observed.any(events) != observed.all(events)).any():
        raise ValueError(
            f"data may lack only whole events of a {law.name}, got part of one; "
            "GaussianNoise(cov=...) allows any pattern"
        )
    inside = np.all((values == np.round(values)) | (not law.is_discrete), axis=events)
    if law.support is not None:
        with jax.ensure_compile_time_eval():
            inside = inside & np.asarray(law.support(values))
    outside = observed.all(events) & ~inside
    if outside.any():
        raise ValueError(f"data must lie in the support of a {law.name}, got {values[outside][0]}")


def _law(noise: Function, prediction: jax.Array, u: PyTree) -> Any:
    law = noise(prediction, u)
    if not isinstance(law, dist.Distribution):
        raise ValueError(f"noise must return a NumPyro distribution, got {type(law).__name__}")
    if any(map(jnp.iscomplexobj, filter(eqx.is_array, jax.tree.leaves(law)))):
        raise ValueError(
            f"noise must return a distribution with real parameters, got a {type(law).__name__} "
            "with complex ones; complex data take a GaussianNoise"
        )
    while isinstance(law, dist.Independent):
        law = law.base_dist
    return mended(law)


def _dividing_misfit(noise: Function, *args: PyTree) -> jax.Array:
    return with_finite_slopes(functools.partial(_misfit, noise), *args)


def _misfit(
    noise: Function,
    values: jax.Array,
    mask: jax.Array,
    slack: jax.Array,
    prediction: jax.Array,
    u: PyTree,
) -> jax.Array:
    law = _law(noise, prediction, u)
    observed = jnp.all(mask, tuple(range(-law.event_dim, 0)))
    # Missing entries borrow a real datum, so that their discarded terms have finite gradients.
    events = values.reshape(-1, *law.event_shape)
    filled = jnp.where(mask, values, events[jnp.argmax(observed)])
    are_counts = law.support.is_discrete and not _has_bounds(law)
    aligned = values.shape == prediction.shape
    if (are_counts or aligned) and not jnp.iscomplexobj(prediction):
        has_nan = sum(jnp.isnan(leaf).sum() for leaf in jax.tree.leaves(law)) > 0
        absent = ((values == 0) if are_counts else ~mask) if aligned else True
        reach = jnp.where(mask, slack, jnp.inf) if aligned else slack
        law = _law(noise, lifted_prediction(prediction, absent, reach, has_nan), u)
    if are_counts:
        filled = filled.astype(int)
        law = lifted(law, filled, observed, slack)
    try:
        terms = law.log_prob(filled)
    except NotImplementedError as error:
        raise ValueError(f"noise needs a density, which this {type(law).__name__} lacks") from error
    for _, valid in parameter_checks(law):
        fits = jnp.shape(valid) == observed.shape
        terms = jnp.where(valid if fits else jnp.all(valid), terms, -jnp.inf)
    return jnp.where(observed, terms, 0)
