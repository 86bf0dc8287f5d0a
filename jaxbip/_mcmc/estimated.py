"""Metropolis kernels for a likelihood that is only estimated."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._batch.memory import require_memory
from .._core.inputs import PyTree, as_count, check_choice, child_key
from .._core.module import Module, replaced
from .._model.law import Points
from .._model.marginal import log_sum
from .._model.prior import Prior
from .._model.random_problem import RandomProblem
from .function_space import PCN, accepted, proposed
from .kernel import Info, State

_BLOCKS, _MOST_REALISATIONS, _LARGEST_VARIANCE = 4, 512, 2.0
_PILOT_POINTS, _PILOT_GROUPS = 16, 16


class Estimated(Module):
    """The posterior whose likelihood is the mean over given realisations."""

    random: RandomProblem

    @property
    def prior(self) -> Prior:
        return self.random.exact.prior

    def noises(self, key: jax.Array, count: int) -> PyTree:
        """In antithetic pairs, where the law has them and `count` is even."""
        numbered = self.random.realisations(key, self.random.law.symmetric and count % 2 == 0)
        return jax.vmap(numbered.noise)(jnp.arange(count))

    def white_log_density(self, w: jax.Array, noises: PyTree) -> jax.Array:
        law, exact, u = self.random.law, self.random.exact.likelihood, self.prior.to_u(w)
        potentials = jax.vmap(lambda noise: law.batch_potential(exact, noise, u))(noises)
        return self.prior.white_log_density(w) + jax.nn.logsumexp(-potentials)

    def variance(self, points: np.ndarray, count: int, generator: np.random.Generator) -> float:
        """Of the log-likelihood estimate from `count` realisations, averaged over `points`."""
        paired = self.random.law.symmetric and count % 2 == 0
        numbered = self.random.realisations(child_key(generator), paired)
        u = Points(self.prior.to_u_rows(np.resize(points, (_PILOT_POINTS, points.shape[1]))))
        numbers = np.arange(count * _PILOT_GROUPS)
        # Slabs of one height share a compiled program.
        slabs = [numbered.table(top + np.arange(64), u) for top in range(0, len(numbers), 64)]
        estimates = log_sum(-np.vstack(slabs)[numbers].reshape(_PILOT_GROUPS, count, -1), axis=1)
        return float(np.mean(np.var(np.maximum(estimates, estimates.max() - 1e3), axis=0, ddof=1)))


class PseudoMarginal(PCN):
    """pCN on an unbiased estimate of the marginal likelihood, kept until a move is accepted.

    Its target is exactly the marginal posterior.

    Args:
        realisations: in each estimate. By default warm-up finds the least power of two, up to 512,
            whose log estimate has a variance under 2.
        refresh: "block" redraws a quarter of them with each proposal; "all" redraws all.
    """

    realisations: int | None = eqx.field(static=True)
    refresh: str = eqx.field(static=True)

    def __init__(self, *, realisations: int | None = None, refresh: str = "block", **options: Any):
        super().__init__(**{"preconditioned": True, **options})
        check_choice(refresh, "refresh", ["block", "all"])
        self.refresh = refresh
        self.realisations = None if realisations is None else as_count(realisations, "realisations")

    @property
    def usual_acceptance(self) -> float:
        return 0.2

    def tuned(self, target: Estimated, points: np.ndarray, generator: Any) -> "PseudoMarginal":
        count = self.realisations or 1 + target.random.law.symmetric
        while self.realisations is None and count < _MOST_REALISATIONS:
            if target.variance(points, count, generator) <= _LARGEST_VARIANCE:
                break
            count *= 2
        require_memory(4 * count * target.random.law.noise_size, f"{count} realisations")
        return replaced(self, realisations=count)

    def memory(self, target: Any, key: jax.Array) -> PyTree:
        return target.noises(key, self.realisations)

    def evaluated(self, energy: Any, state: State) -> State:
        return state._replace(energy=energy(state.x, state.memory))

    def _refreshed(self, energy: Any, key: jax.Array, noises: PyTree) -> PyTree:
        count, target = self.realisations or 1, energy.target
        unit = 1 + (target.random.law.symmetric and count % 2 == 0)
        blocks = (
            1
            if self.refresh == "all"
            else max(b for b in range(1, _BLOCKS + 1) if count % (b * unit) == 0)
        )
        place_key, noise_key = jax.random.split(key)
        first = jax.random.randint(place_key, (), 0, blocks) * (count // blocks)
        fresh = target.noises(noise_key, count // blocks)
        return jax.tree.map(
            lambda x, new: jax.lax.dynamic_update_slice_in_dim(x, new, first, 0), noises, fresh
        )

    def transition(
        self, energy: Any, key: jax.Array, state: State, step_size: Any
    ) -> tuple[State, Info]:
        move_key, noise_key = jax.random.split(key)
        x, uniform = proposed(move_key, state.x, step_size)
        noises = self._refreshed(energy, noise_key, state.memory)
        proposal = self.evaluated(energy, State(x, None, None, noises))
        return accepted(uniform, state, proposal, self.realisations)


class MonteCarloWithinMetropolis(PseudoMarginal):
    """Redraws the current state's estimate too. It mixes well, but its target is not exact."""

    def __init__(self, *, realisations: int | None = None, **options: Any):
        super().__init__(realisations=realisations, refresh="all", **options)

    def transition(
        self, energy: Any, key: jax.Array, state: State, step_size: Any
    ) -> tuple[State, Info]:
        key, own_key = jax.random.split(key)
        again = self.evaluated(energy, state._replace(memory=self.memory(energy.target, own_key)))
        moved, info = super().transition(energy, key, again, step_size)
        return moved, info._replace(evaluations=2 * info.evaluations)
