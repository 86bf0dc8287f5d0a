"""The bootstrap particle filter of Gordon, Salmond and Smith (1993), as an estimator."""

import math
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp

from ..._core.inputs import PyTree
from ..._core.module import replaced
from ..._core.randomness import folded_in, unrolled
from ..._forward.stochastic.model import Schedule, StochasticModel, unpacked
from ..._problem.estimator import Estimator
from ..._problem.likelihood import Likelihood
from ..._runtime.arrays import row_sums
from ..._runtime.devices import on_cpu
from ..._runtime.resources import require_memory
from .data import TimedData

_FEWEST_EFFECTIVE = 0.5  # of the particles; resampling sooner would add more noise than it saves


class Generation(NamedTuple):
    """The particles at one time, their log weights, and which of the last they descend from."""

    particles: PyTree
    log_weights: jax.Array
    parents: jax.Array


class BootstrapFilter(Estimator):
    """Particles follow the model and are weighted by the data.

    The product of their mean weights between resamplings is an unbiased estimate of the likelihood
    (Del Moral, 2004). A particle whose weight is not a number has weight zero.

    Attributes:
        order: the row of the data for each observation in time.
    """

    model: StochasticModel
    schedule: Schedule
    data: TimedData
    order: jax.Array
    count: int = eqx.field(static=True)

    @property
    def particles(self) -> int:
        return self.count

    def with_particles(self, count: int) -> Self:
        require_memory(16 * count * 2**self.schedule.halvings, f"{count} particles")
        return replaced(self, count=count)

    def lanes(self, exact: Likelihood, u: PyTree) -> int:
        """Alone, a filter skips the resamplings that are not due. Its particles fill a core."""
        return 1 if on_cpu() else super().lanes(exact, u)

    def log_estimate(self, u: PyTree, key: jax.Array) -> jax.Array:
        return self.run(u, key, keep=False)[0]

    def run(self, u: PyTree, key: jax.Array, keep: bool) -> tuple[jax.Array, Generation | None]:
        """Return the log estimate, and with `keep` every generation, in the order of time."""
        model, count, prepared = self.model, self.count, self.data.prepared(u)
        start_key, move_key, draw_key = (folded_in(key, i) for i in range(3))
        uniforms = jax.random.uniform(unrolled(draw_key), self.order.shape)
        like, everyone = model.state_type, jnp.arange(count, dtype=jnp.int32)
        even = jnp.full(count, -math.log(count))

        def step(carry: PyTree, k: jax.Array) -> PyTree:
            particles, log_weights, total, parents = carry
            particles, row = model.advanced(move_key, self.schedule, k, particles, u), self.order[k]

            def log_density(particle: PyTree) -> jax.Array:
                prediction = model.observation(unpacked(particle, like), row, u)
                return self.data.log_density(prepared, row, prediction.astype(float))

            log_weights += jax.vmap(log_density)(particles)
            log_weights = jnp.where(log_weights < jnp.inf, log_weights, -jnp.inf)
            weights = jax.lax.optimization_barrier(jnp.exp(log_weights))  # a sum is not vectorised
            mass, squares = row_sums(weights, weights**2)

            def resampled() -> PyTree:
                peak = jnp.maximum(log_weights.max(), jnp.finfo(log_weights.dtype).min)
                sums = jnp.cumsum(jnp.exp(log_weights - peak))
                chosen = systematic(sums, uniforms[k])
                kept = [x.at[chosen].get(mode="clip") for x in particles]
                return kept, even, total + peak + jnp.log(sums[-1]), chosen if keep else None

            def unchanged() -> PyTree:
                gain = jnp.log(mass)
                return particles, log_weights - gain, total + gain, everyone if keep else None

            # Weights that underflow or overflow fail this test too, so it needs no maximum.
            is_even = mass**2 - _FEWEST_EFFECTIVE * count * squares > 0
            is_even &= (squares > 0) & (mass**2 < jnp.inf)
            generation = Generation(particles, log_weights, parents) if keep else None
            return jax.lax.cond(is_even, unchanged, resampled), generation

        start = model.started(start_key, u, count), even, jnp.zeros(()), everyone if keep else None
        (_, _, total, _), kept = jax.lax.scan(step, start, jnp.arange(len(self.order)))
        return total, kept


def systematic(sums: jax.Array, uniform: jax.Array) -> jax.Array:
    """Return the particles under the equally spaced points (j + 1 - `uniform`) / n of the weights.

    `sums` are the running sums of the weights. Each particle has n times its share of copies,
    rounded up or down, and that many on average.
    """
    count = len(sums)
    ends = jnp.floor(sums / sums[-1] * count + uniform).astype(jnp.int32)
    # Place j belongs to the first particle whose copies end after it.
    return jnp.cumsum(jnp.zeros(count, jnp.int32).at[ends[:-1]].add(1, mode="drop"))
