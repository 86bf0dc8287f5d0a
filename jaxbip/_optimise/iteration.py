"""Run an optax optimiser to a standstill."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from .._core.inputs import epsilon

Objective = Callable[[jax.Array], jax.Array]
PATIENCE = 3
_FAILED, _UNSOLVED = 2.0**100, 2.0**101  # stand for inf and NaN, which a line search would lose


class Descent(NamedTuple):
    point: Any
    energy: Any
    gradient: Any
    stopped: Any  # by its own rule, not by the step limit or a failure


def energy_slack(energy: Any) -> Any:
    """The change in an energy that rounding could explain."""
    return 64 * epsilon() * (1 + abs(energy))


def minimise(objective: Objective, start: jax.Array, max_steps: Any, optimiser: Any) -> Descent:
    """Run "lbfgs" or an optax optimiser until the objective stops changing."""

    def finite(x: jax.Array) -> jax.Array:
        value = objective(x)
        failure = jnp.where(jnp.isnan(value), _UNSOLVED, _FAILED)
        return jnp.where(jnp.abs(value) < _FAILED, value, failure)

    state, step = (
        _lbfgs(finite, start) if optimiser == "lbfgs" else _plain(finite, start, optimiser)
    )

    def iterate(carry: Any) -> Any:
        count, stalls, last, point, state = carry
        current, point, state = step(count, point, state)
        change = jnp.abs(current.energy - last.energy)
        moving = change > energy_slack(current.energy)
        stalls = jnp.where(moving, 0, stalls + 1)
        stopped = (stalls >= PATIENCE) | ~(current.energy < _FAILED)
        return count + 1, stalls, current._replace(stopped=stopped), point, state

    unseen = Descent(
        start, jnp.array(jnp.inf, start.dtype), jnp.zeros_like(start), jnp.array(False)
    )
    carry = (0, 0, unseen, start, state)
    end = jax.lax.while_loop(lambda c: (c[0] <= max_steps) & ~c[2].stopped, iterate, carry)[2]
    failure = jnp.where(end.energy >= _UNSOLVED, jnp.nan, jnp.inf)
    valid = end.energy < _FAILED
    return end._replace(energy=jnp.where(valid, end.energy, failure), stopped=end.stopped & valid)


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
