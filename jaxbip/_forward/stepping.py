"""Fixed-step ODE solutions, with an optional perturbation after each step."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._batch.workers import on_cpu
from .._core.derivatives import forward_differentiated
from .._core.inputs import PyTree, tree_size
from .._core.module import Module
from .._model.forward import ForwardModel
from .grid import Grid, Steps
from .methods import MOST_SPLIT_COMPONENTS, ExplicitMethod, Method, State
from .system import System
from .tracing import specialised

_MOST_FORWARD_UNKNOWNS = 8


class Kicks(Module):
    """One realisation of a solver's noise, a row per step.

    The forms are "add", Psi(Z) + kick; "multiply", |Psi(Z)| kick; and "stretch", a step of Psi
    whose length is multiplied by the kick.
    """

    whole: jax.Array
    partial: jax.Array | None
    form: str = eqx.field(static=True)


class SteppedODE(ForwardModel):
    """An ODE solved by `method` on `grid`.

    Step counts are loop bounds and only the observed states are kept, so derivatives run in
    forward mode. With many unknowns, a scan that stores every state allows reverse mode instead.
    `batched` tunes the steps for many solves side by side, and gives up derivatives.
    """

    system: System
    grid: Grid
    method: Method = eqx.field(static=True)
    kicks: Kicks | None = None
    batched: bool = eqx.field(static=True, default=False)
    reversible: bool = eqx.field(static=True, default=False)  # for derivatives in the kicks

    def solve(self, u: PyTree) -> tuple[jax.Array, Any]:
        return self.system.predict(self.path(u), u), False

    def path(self, u: PyTree) -> jax.Array:
        """Flat states at the observation times."""
        if self.batched or self.reversible or tree_size(u) > _MOST_FORWARD_UNKNOWNS:
            return self._path(u, reversible=not self.batched)
        return forward_differentiated(lambda u: (self._path(u, reversible=False), None), u)[0]

    def _path(self, u: PyTree, reversible: bool) -> jax.Array:
        grid, stepper = self.grid, _Stepper(self, u)
        if reversible:
            last, before = jax.lax.scan(
                lambda z, k: (stepper.whole(k, z), z), stepper.start, jnp.arange(grid.size)
            )
            nodes = jax.tree.map(
                lambda z, earlier: jnp.concatenate([earlier, z[None]])[grid.reached], last, before
            )
            states = jax.vmap(stepper.partial)(jnp.arange(len(grid.reached)), nodes)
        else:
            _, states = stepper.visit_observations(lambda _, j, z: (None, z), None)
        path = jnp.stack(states).T if stepper.is_split else states
        return path if grid.rank is None else path[grid.rank]

    def weighted_squares(self, u: PyTree, targets: jax.Array, weights: jax.Array) -> jax.Array:
        """sum (weights (path - targets))^2, added up in the loop so that no path is stored."""
        stepper = _Stepper(self, u)
        if self.grid.rank is not None:
            order = jnp.argsort(self.grid.rank)
            targets, weights = targets[order], weights[order]

        def square(z: jax.Array, target: jax.Array, weight: jax.Array) -> jax.Array:
            return jnp.sum(jnp.where(weight == 0, 0, weight * (z - target)) ** 2)

        def add(total: jax.Array, j: jax.Array, z: State) -> tuple[jax.Array, None]:
            rows = (stepper.split(_row(table, j)) for table in (targets, weights))
            return sum(jax.tree.leaves(jax.tree.map(square, z, *rows)), total), None

        return stepper.visit_observations(add, jnp.zeros(()))[0]


class _Stepper:
    """The steps of one solve.

    A small state is carried as a tuple of scalars, so that under `vmap` each component is a
    contiguous vector.
    """

    def __init__(self, model: SteppedODE, u: PyTree):
        self.model, self.u = model, u
        system, grid = model.system, model.grid
        z0, t0 = system.flat_start(u), grid.steps.start[0]
        self.is_split = z0.size <= MOST_SPLIT_COMPONENTS and isinstance(
            model.method, ExplicitMethod
        )
        self.field = specialised(lambda t, z: system.flat_field(t, z, u), t0, z0)
        self.start = self._jump(grid.starts_at_break, t0, self.split(z0))

    def split(self, z: jax.Array) -> State:
        return tuple(z[i] for i in range(len(z))) if self.is_split else z

    def join(self, z: State) -> jax.Array:
        return jnp.stack(z) if self.is_split else z

    def visit_observations(self, visit: Callable[..., Any], total: Any) -> Any:
        """Scan `visit(total, j, state) -> (total, output)` over the observations in time order."""
        reached = self.model.grid.reached

        def next_observation(carry: Any, j: jax.Array) -> Any:
            done, z, total = carry
            z = jax.lax.fori_loop(done, _row(reached, j), self.whole, z)
            total, output = visit(total, j, self.partial(j, z))
            return (_row(reached, j), z, total), output

        start: Any = (jnp.zeros_like(reached[0]), self.start, total)
        (*_, total), outputs = jax.lax.scan(next_observation, start, jnp.arange(len(reached)))
        return total, outputs

    def whole(self, k: jax.Array, z: State) -> State:
        grid, kicks = self.model.grid, self.model.kicks
        z = self._step(grid.steps, None if kicks is None else kicks.whole, k, z)
        if self.is_split and self.model.batched and on_cpu():
            z = _in_one_kernel(z)
        return self._jump(_row(grid.ends_at_break, k), _row(grid.end, k), z)

    def partial(self, j: jax.Array, z: State) -> State:
        grid, kicks = self.model.grid, self.model.kicks
        if not grid.has_partial_steps:
            return z
        return self._step(grid.partial, None if kicks is None else kicks.partial, j, z)

    def _step(self, steps: Steps, kicks: jax.Array | None, index: jax.Array, z: State) -> State:
        step = jax.tree.map(lambda array: _row(array, index), steps)

        def field(t: Any, z: State) -> State:
            return self.field(jnp.clip(t, step.window[0], step.window[1]), z)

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


def _in_one_kernel(z: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    """z itself, as the sums z_i / 2 + z_i / 2, in one variadic reduction.

    On a CPU, XLA gives each output its own kernel, and each repeats the stages of the whole step.
    A variadic reduction is the one kernel with several outputs, so the stages are computed once.
    """
    zero = np.array(-0.0, z[0].dtype)
    pairs = tuple(jnp.broadcast_to(component / 2, (2,)) for component in z)
    return jax.lax.reduce(pairs, (zero,) * len(z), lambda a, b: tuple(map(jnp.add, a, b)), (0,))


def _row(array: jax.Array, index: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)
