"""Local minimisation of a problem's energy from many starts."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from .._batch.engine import map_chunks
from .._batch.workers import on_cpu
from .._core.inputs import epsilon
from .._model.problem import InverseProblem

Objective = Callable[[jax.Array], jax.Array]
_PATIENCE = 3
_FAILED, _UNSOLVED = 2.0**100, 2.0**101  # stand for inf and NaN, which a line search would lose


class Descent(NamedTuple):
    point: Any
    energy: Any
    gradient: Any
    stopped: Any  # by its own rule, not by the step limit


@dataclasses.dataclass(frozen=True)
class Landscape:
    """The energy -log density over white coordinates: the density of w, or if `of_u`, of u.

    Optimisers move in units of `scale`, the prior's spread in each coordinate.
    """

    problem: InverseProblem
    scale: np.ndarray
    of_u: bool = False

    def descend(self, starts: np.ndarray, max_steps: int, optimiser: Any = None) -> Descent:
        shared = jax.device_put((self.problem, self.scale, float(self.of_u), max_steps))
        program = functools.partial(_descend, optimiser=optimiser)
        found = map_chunks(program, shared, starts / self.scale, 8 if on_cpu() else 256)
        point, energy, gradient = (np.asarray(part, float) for part in found[:3])
        energy = np.select([energy >= _UNSOLVED, energy >= _FAILED], [np.nan, np.inf], energy)
        return Descent(point * self.scale, energy, gradient / self.scale, found.stopped)

    def evaluate(self, points: np.ndarray) -> Descent:
        """Energies and gradients. A descent of no steps needs no program of its own."""
        return self.descend(points, 0)

    def with_tolerance(self, factor: float) -> "Landscape":
        return dataclasses.replace(self, problem=self.problem.with_tolerance(factor))


@functools.partial(jax.jit, static_argnames="optimiser")
def _descend(shared: Any, starts: jax.Array, optimiser: Any) -> Descent:
    problem, scale, of_u, max_steps = shared

    def energy(x: jax.Array) -> jax.Array:
        w = x * scale
        log_density = problem.white_log_density(w)
        value = of_u * problem.prior.log_jacobian(w) - log_density
        failure = jnp.where(jnp.isnan(log_density), _UNSOLVED, _FAILED)
        return jnp.where(jnp.abs(value) < _FAILED, value, failure)

    def descend(start: jax.Array) -> Descent:
        return minimise(energy, start, max_steps, optimiser)

    # Side by side, every start would wait for the longest line search and the stiffest solve.
    return jax.lax.map(descend, starts) if on_cpu() else jax.vmap(descend)(starts)


def minimise(
    objective: Objective, start: jax.Array, max_steps: Any, optimiser: Any = None
) -> Descent:
    """Run an optax optimiser, by default L-BFGS, until the objective stops changing."""
    state, step = (
        _lbfgs(objective, start) if optimiser is None else _plain(objective, start, optimiser)
    )

    def iterate(carry: Any) -> Any:
        count, stalls, last, point, state = carry
        current, point, state = step(count, point, state)
        change = jnp.abs(current.energy - last.energy)
        moving = change > 64 * epsilon() * (1 + jnp.abs(current.energy))
        stalls = jnp.where(moving, 0, stalls + 1)
        stopped = (stalls >= _PATIENCE) | ~(current.energy < _FAILED)
        return count + 1, stalls, current._replace(stopped=stopped), point, state

    unseen = Descent(
        start, jnp.array(jnp.inf, start.dtype), jnp.zeros_like(start), jnp.array(False)
    )
    carry = (0, 0, unseen, start, state)
    return jax.lax.while_loop(lambda c: (c[0] <= max_steps) & ~c[2].stopped, iterate, carry)[2]


def _plain(objective: Objective, start: jax.Array, optimiser: Any) -> Any:
    optimiser = optax.with_extra_args_support(optimiser)

    def step(count: Any, point: jax.Array, state: Any) -> Any:
        value, grad = jax.value_and_grad(objective)(point)
        change, state = optimiser.update(
            grad, state, point, value=value, grad=grad, value_fn=objective
        )
        return Descent(point, value, grad, False), point + change, state

    return optimiser.init(start), step


def _lbfgs(objective: Objective, start: jax.Array) -> Any:
    """L-BFGS in which only the line search evaluates, so that the model is compiled once.

    Step zero searches along a zero direction, which yields the value and gradient at the start.
    """
    direction = optax.scale_by_lbfgs(memory_size=20)
    search = optax.scale_by_zoom_linesearch(max_linesearch_steps=20, initial_guess_strategy="one")

    def step(count: Any, point: jax.Array, state: Any) -> Any:
        memory, found = state
        ascent, updated = direction.update(found.grad, memory, point)
        memory = optax.tree.where(count > 0, updated, memory)
        change, found = search.update(
            -ascent, found, point, value=found.value, grad=found.grad, value_fn=objective
        )
        point = point + change
        return Descent(point, found.value, found.grad, False), point, (memory, found)

    return (direction.init(start), search.init(start)), step
