"""Fixed-step ODE solutions, with an optional perturbation after each step."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from .._core.functions import as_unknown
from .._core.inputs import PyTree
from .._model.forward import ForwardModel
from .grid import Grid, Steps
from .hoisting import hoisted
from .methods import ExplicitMethod, Method, State
from .system import System

_MOST_SPLIT_COMPONENTS = 8


class Kicks(eqx.Module):
    """One realisation of a solver's noise, a row per step.

    The forms are "add", Psi(Z) + kick; "multiply", |Psi(Z)| kick; and "stretch", a step of Psi
    whose length is multiplied by the kick.
    """

    whole: jax.Array
    partial: jax.Array | None
    form: str = eqx.field(static=True)


class SteppedODE(ForwardModel):
    """An ODE solved by `method` on `grid`.

    With `batched`, step counts are loop bounds and only the observed states are kept. That is
    the fastest way to run many solves, but it has no reverse-mode derivative.
    """

    system: System
    grid: Grid
    method: Method = eqx.field(static=True)
    kicks: Kicks | None = None
    batched: bool = eqx.field(static=True, default=False)

    def solve(self, u: PyTree) -> tuple[jax.Array, Any]:
        return self.system.predict(self.path(u), u), False

    def __call__(self, u: PyTree) -> jax.Array:
        return self.solve(as_unknown(u))[0]

    def path(self, u: PyTree) -> jax.Array:
        """Flat states at the observation times."""
        grid, stepper = self.grid, _Stepper(self, u)
        observations = jnp.arange(len(grid.reached))
        if self.batched:

            def next_observation(carry: Any, j: jax.Array) -> Any:
                done, z = carry
                z = jax.lax.fori_loop(done, grid.reached[j], stepper.whole, z)
                return (grid.reached[j], z), stepper.partial(j, z)

            start = (jnp.zeros_like(grid.reached[0]), stepper.start)
            _, states = jax.lax.scan(next_observation, start, observations)
        else:
            last, before = jax.lax.scan(
                lambda z, k: (stepper.whole(k, z), z), stepper.start, jnp.arange(grid.size)
            )
            nodes = jax.tree.map(
                lambda z, zs: jnp.concatenate([zs, z[None]])[grid.reached], last, before
            )
            states = jax.vmap(stepper.partial)(observations, nodes)
        path = stepper.join(states)
        return path if grid.rank is None else path[grid.rank]


class _Stepper:
    """The steps of one solve.

    A small state is carried as a tuple of scalars. XLA then cancels the user's `jnp.stack`
    against our indexing, and under `vmap` each component is a contiguous vector.
    """

    def __init__(self, model: SteppedODE, u: PyTree):
        self.model, self.u = model, u
        system, grid = model.system, model.grid
        z0, t0 = system.flat_start(u), grid.steps.start[0]
        self.is_split = z0.size <= _MOST_SPLIT_COMPONENTS and isinstance(
            model.method, ExplicitMethod
        )
        self.flat_field = hoisted(lambda t, z: system.flat_field(t, z, u), t0, z0)
        self.start = self._jump(grid.starts_at_break, t0, self.split(z0))

    def split(self, z: jax.Array) -> State:
        return tuple(z[i] for i in range(len(z))) if self.is_split else z

    def join(self, z: State) -> jax.Array:
        return jnp.stack(z, axis=-1) if self.is_split else z

    def whole(self, k: jax.Array, z: State) -> State:
        grid, kicks = self.model.grid, self.model.kicks
        z = self._step(grid.steps, None if kicks is None else kicks.whole, k, z)
        return self._jump(_row(grid.ends_at_break, k), _row(grid.end, k), z)

    def partial(self, j: jax.Array, z: State) -> State:
        grid, kicks = self.model.grid, self.model.kicks
        if not grid.has_partial_steps:
            return z
        return self._step(grid.partial, None if kicks is None else kicks.partial, j, z)

    def _step(self, steps: Steps, kicks: jax.Array | None, index: jax.Array, z: State) -> State:
        step = jax.tree.map(lambda array: _row(array, index), steps)

        def field(t: Any, z: State) -> State:
            t = jnp.clip(t, step.window[0], step.window[1])
            return self.split(self.flat_field(t, self.join(z)))

        advance: Callable[..., State] = self.model.method.step
        if kicks is None or self.model.kicks is None:
            return advance(field, step.start, step.length, z)
        kick, form = _row(kicks, index), self.model.kicks.form
        if form == "stretch":
            return advance(field, step.start, step.length, z, kick[0])
        perturb = jnp.add if form == "add" else lambda z, kick: jnp.abs(z) * kick
        return jax.tree.map(perturb, advance(field, step.start, step.length, z), self.split(kick))

    def _jump(self, is_break: jax.Array, t: jax.Array, z: State) -> State:
        system = self.model.system
        if system.jump is None:
            return z
        return jax.lax.cond(
            is_break,
            lambda z: self.split(system.flat_jump(t, self.join(z), self.u)),
            lambda z: z,
            z,
        )


def _row(array: jax.Array, index: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)
