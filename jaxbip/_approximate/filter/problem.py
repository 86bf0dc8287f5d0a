"""`particle_filter`: the posterior of a state-space model's parameters."""

import jax
import numpy as np

from ..._core.inputs import KeyLike, PyTree, as_count, as_key, is_tracing, on_device
from ..._core.module import assembled
from ..._forward.stochastic.model import StochasticModel
from ..._priors.product import PriorLike
from ..._problem.distribution_noise import NoiseFunction
from ..._problem.gaussian_noise import GaussianNoise
from ..._problem.random_problem import RandomProblem, intractable_problem
from ..._runtime.resources import require_memory
from ..._sample.samples import Samples
from .data import timed_data
from .law import BootstrapFilter
from .paths import FilteredPaths, filtered_paths

_FEWEST_FILTERED = 1000  # particles by default; fewer would bias the filtering moments visibly


class ParticleFilter(RandomProblem):
    """The `RandomProblem` that `particle_filter` returns."""

    law: BootstrapFilter

    def filtered(
        self, u: PyTree | Samples, *, key: KeyLike, runs: int = 64, particles: int | None = None
    ) -> FilteredPaths:
        """Return the hidden states at one value of u, or over the posterior draws in `Samples`.

        Each of the `runs` has so many `particles`; by default, at least 1000.
        """
        prior, runs = self.exact.prior, as_count(runs, "runs")
        usual = max(self.law.count, _FEWEST_FILTERED)
        count = as_count(usual if particles is None else particles, "particles")
        require_memory(8 * count * len(self.law.order), f"the paths of {count} particles")
        if not isinstance(u, Samples):
            points = jax.tree.map(lambda x: np.repeat([x], runs, axis=0), prior.as_point(u))
        elif u.has_prior(prior):
            points = prior.to_u_rows(u.spot_checks[np.arange(runs) * len(u.spot_checks) // runs])
        else:
            raise ValueError("samples must come from jb.sample, on a problem with the same prior")
        return filtered_paths(self.law.with_particles(count), as_key(key), points)


def particle_filter(
    prior: PriorLike,
    model: StochasticModel,
    data: object,
    noise: GaussianNoise | NoiseFunction,
    *,
    particles: int = 64,
    steps: int | None = None,
) -> ParticleFilter:
    """The posterior of u under random dynamics, whose likelihood a bootstrap filter estimates.

    The particles are resampled systematically whenever fewer than half are effective. The estimate
    is unbiased, so the marginal posterior depends on `steps` but not on `particles`.

    Args:
        prior: as for `InverseProblem`.
        model: an `SDE` or a `MarkovModel`.
        data: a row for each of the model's times; NaN where missing.
        noise: as for `InverseProblem`, but independent between times. A `GaussianNoise` may have
            a matrix over the entries of one row.
        particles: in one estimate. `sample` takes more if it needs them.
        steps: of an `SDE`, over the whole span from t0. They end on every time of the data, so
            uneven times get more and shorter ones. Where one grid halves the steps of another,
            one key gives both the same Brownian paths.
    """
    if not isinstance(model, StochasticModel):
        raise ValueError(f"model must be a jb.SDE or a jb.MarkovModel, got {type(model).__name__}")
    exact = intractable_problem(prior)
    u = exact.prior.to_u_compiled(np.zeros(exact.prior.dimension))
    if is_tracing(u, model, data):
        raise ValueError("particle_filter cannot run under jit, vmap or grad; its result can")
    schedule, order, model = model.schedule(steps), on_device(model.order), model.frozen(u)
    row = jax.eval_shape(model.observation, model.state_type, order[0], u)
    if not isinstance(row, jax.ShapeDtypeStruct):
        raise ValueError("a model with a pytree state needs observe=..., which returns one array")
    model.observation.check_own_time(model.state_type, u)
    timed = timed_data(data, noise, (len(order), *row.shape), u)
    law = BootstrapFilter(model, schedule, timed, order, 1)
    law = law.with_particles(as_count(particles, "particles"))
    jax.eval_shape(law.log_estimate, u, as_key(0))
    return assembled(ParticleFilter, {"exact": exact, "law": law})
