"""The hidden states of a state-space model, as particle filters see them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from ..._core.inputs import PyTree
from ..._core.randomness import folded_in
from ..._core.tables import Table
from ..._forward.stochastic.model import unpacked
from ..._runtime.batch import map_rows
from ..._runtime.results import Result
from .law import BootstrapFilter, Generation


@dataclasses.dataclass(frozen=True, repr=False)
class FilteredPaths(Result):
    """The states at the `times` of the data, from several runs of a filter.

    Attributes:
        mean, sd: of the state given the data up to each time, pooled over the runs.
        paths: one from each run, as (runs, times, ...), given all the data.
        predictions: what `observe` makes of those paths, to compare with the `data`.
        effective_particles: at each time, averaged over the runs. A dip marks a datum that the
            model finds surprising.
        log_likelihood: the estimate of each run.
        failures: the runs in which all particles died. They are left out.
    """

    times: np.ndarray
    mean: PyTree
    sd: PyTree
    paths: PyTree
    predictions: np.ndarray
    data: np.ndarray
    effective_particles: np.ndarray
    log_likelihood: np.ndarray
    failures: int

    def parts(self) -> list[str | Table]:
        worst = np.argmin(self.effective_particles)
        return [
            f"{len(self.log_likelihood)} filtered paths at {len(self.times)} times, "
            f"{self.failures} failed runs; the fewest effective particles are "
            f"{self.effective_particles[worst]:.0f}, at time {self.times[worst]:g}"
        ]


def filtered_paths(law: BootstrapFilter, key: jax.Array, points: PyTree) -> FilteredPaths:
    """Run the filter once at each of the values of u along a first axis."""
    count = len(jax.tree.leaves(points)[0])
    estimates, runs = map_rows(_summary, (law, key), (np.arange(count), points))
    if not (alive := np.isfinite(estimates)).any():
        raise RuntimeError("all particles died in every run: the model cannot give these data at u")
    rank = np.argsort(law.order)
    means, variances, paths, predictions, effective = jax.tree.map(
        lambda x: x[alive][:, rank], runs
    )
    return FilteredPaths(
        times=np.asarray(law.model.times),
        mean=jax.tree.map(lambda x: x.mean(axis=0), means),
        sd=jax.tree.map(lambda x, v: np.sqrt(x.var(axis=0) + v.mean(axis=0)), means, variances),
        paths=paths,
        predictions=predictions,
        data=np.asarray(law.data.whole.data),
        effective_particles=effective.mean(axis=0),
        log_likelihood=estimates[alive],
        failures=int(np.sum(~alive)),
    )


def _summary(shared: tuple[BootstrapFilter, jax.Array], run: PyTree) -> PyTree:
    (law, key), (number, u) = shared, run
    run_key, path_key = jax.random.split(folded_in(key, number))
    (estimate, generations), like = law.run(u, run_key, keep=True), law.model.state_type
    assert generations is not None

    def earlier(chosen: jax.Array, both: tuple[Generation, jax.Array]) -> PyTree:
        (particles, log_weights, parents), row = both
        states = jax.vmap(lambda x: unpacked(x, like))(particles)
        weights = jax.nn.softmax(log_weights)

        def average(x: jax.Array) -> jax.Array:
            return jnp.sum(jnp.where(weights > 0, weights * x.T, 0), axis=-1).T

        mean = jax.tree.map(average, states)
        variance = jax.tree.map(lambda x, m: average((x - m) ** 2), states, mean)
        state = jax.tree.map(lambda x: x[chosen], states)
        prediction = law.model.observation(state, row, u)
        return parents[chosen], (mean, variance, state, prediction, 1 / jnp.sum(weights**2))

    last = jax.random.categorical(path_key, generations.log_weights[-1]).astype(jnp.int32)
    return estimate, jax.lax.scan(earlier, last, (generations, law.order), reverse=True)[1]
