"""A Markov model in discrete time."""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from ..._core.functions import Function, signature_of
from ..._core.inputs import PyTree, as_key
from ..._core.module import replaced
from ..._core.randomness import neighbours, quickly
from .model import Schedule, StochasticModel, as_arrays, conformed, packed, unpacked

_WHOLE = 1e-6  # times that are nearer to a whole number have only been rounded


class MarkovModel(StochasticModel):
    """z(t + 1) = transition(key, t, z(t), u), from z(t0), for `particle_filter`.

    Args:
        transition: it draws the next state of one particle, with `jax.random` or NumPyro. The
            state is a number, an array or a pytree, and may hold whole numbers, as t does.
        initial_state: a value or a NumPyro distribution, or a function of u that returns either.
        times: of the data, in any order. They are whole numbers, from t0 on.
        observe: `(path, u) -> prediction` as for `ODE`, or the same for one state. Each row may
            depend only on the state at its own time.
        t0: the initial time.
        reset: `z -> z`, applied after each of the times, as to zero a count of new cases.
    """

    transition: Function

    def __init__(
        self,
        transition: Callable[[jax.Array, jax.Array, PyTree, PyTree], PyTree],
        initial_state: PyTree,
        times: ArrayLike,
        observe: Callable[[PyTree, PyTree], ArrayLike] | None = None,
        *,
        t0: ArrayLike = 0,
        reset: Callable[[PyTree], PyTree] | None = None,
    ):
        self._set_up(initial_state, times, t0, observe, reset)
        quick = jax.tree_util.Partial(quickly, Function(transition, "transition"))
        self.transition = Function(quick, "transition")
        if (off := np.abs(self.nodes - np.round(self.nodes)) > _WHOLE).any():
            raise ValueError(f"times and t0 must be whole numbers, got {self.nodes[off][0]}")

    def schedule(self, steps: int | None) -> Schedule:
        if steps is not None:
            raise ValueError("steps is for an SDE; a MarkovModel takes one for each unit of time")
        return Schedule(self.nodes, np.round(np.diff(self.nodes)).astype(int))

    def moved(
        self, key: jax.Array, schedule: Schedule, move: jax.Array, particles: PyTree, u: PyTree
    ) -> PyTree:
        like, t = self.state_type, jnp.round(schedule.start[move]).astype(int)

        def one(key: jax.Array, particle: PyTree) -> PyTree:
            state = self.transition(key, t, unpacked(particle, like), u)
            return packed(conformed(state, like, "transition"))

        return jax.vmap(one)(neighbours(key, len(particles[0])), particles)

    def _widened(self, start: PyTree, u: PyTree) -> PyTree:
        """Whole numbers become real wherever some number of transitions makes them so."""
        end = as_arrays(self.transition(as_key(0), jnp.zeros((), int), start, u), "transition")
        conformed(end, start, "transition")
        wider = jax.tree.map(lambda a, b: a.astype(jnp.result_type(a, b)), start, end)
        return (
            start if signature_of((wider,)) == signature_of((start,)) else self._widened(wider, u)
        )

    def _with_frozen_dynamics(self, u: PyTree) -> Self:
        examples = as_key(0), jnp.zeros((), int), self.state_type, u
        return replaced(self, transition=self.transition.frozen(*examples))
