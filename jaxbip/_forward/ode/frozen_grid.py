"""Choose one grid of steps for many values of u, on which they can be solved side by side.

Error control runs once for all the values together, and each step is as short as the worst of them
needs. The grid proves nothing about other values, so its users check the error on their results.
"""

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..._core.derivatives import depends_on_first
from ..._core.inputs import PyTree, epsilon
from ..._problem.forward import FrozenGrid
from ..._runtime.devices import on_cpu
from ..._runtime.resources import power_of_two_above
from .adaptive import error_ratio, next_length
from .dynamics import Dynamics, regularity_of
from .fixed_step import FrozenODE, has_adjoint
from .methods import as_method
from .pairs import Pair, RosenbrockPair, as_pair
from .rosenbrock import RODAS4
from .system import System
from .times import Timeline, grid_through, within

_PAIRS = {"tsit5": as_pair("tsit5"), "rodas4": RosenbrockPair(RODAS4, unrolls=False)}
_MOST_STEPS = 4096  # beyond one for each stop; a longer grid's states would outgrow the cache
_ATTEMPTS_PER_STEP = 2  # error control rejects far fewer than half of its steps
_STIFF_COST = 4  # of a Rosenbrock step's gradient, in explicit ones
_FEW_STEPS = 256  # beyond the stops; so short an explicit grid does not repay a second compilation
_SMALLEST_SHARE = 1e-2  # of a component's peak, under which its error counts as absolute
_CAPACITY = 128  # a CPU pads a grid to this, or a stiff one to twice it, so most share a program
_NEGLIGIBLE = 1e-12  # of the largest component; a smaller one may be all rounding error


def chosen_grid(
    system: System,
    timeline: Timeline,
    points: PyTree,
    tolerance: float,
    stiff: bool,
    compares: bool = True,
) -> FrozenGrid | None:
    """Return the cheaper of an explicit and a Rosenbrock grid, or None if both are too long.

    `points` holds values of u along a first axis, and `stiff` says which method to expect.
    Unless it `compares` them, that method is the only one tried.
    """
    stops, costs = len(timeline.legs[0].stops), {}
    for method, cost in [("tsit5", 1), ("rodas4", _STIFF_COST)][:: -1 if stiff else 1]:
        control = functools.partial(_controlled, system, timeline, points, pair=_PAIRS[method])
        peaks = control(tolerance, np.full(_starts.eval_shape(system, points).shape, np.inf)).peaks
        found = jax.device_get(control(tolerance, peaks))
        if found.stop == stops:
            nodes = np.unique(found.nodes[: found.steps + 1]).astype(float)
            costs[cost * len(nodes)] = FrozenGrid(method, nodes.tolist())
        if not compares or (costs and min(costs) <= stops + _FEW_STEPS):
            break
    return costs[min(costs)] if costs else None


def on_frozen_grid(
    system: System, timeline: Timeline, grid: FrozenGrid | None, u: PyTree, stiff: bool
) -> FrozenODE | None:
    """Return the solver on this grid, or on the stops alone; None if no grid suits the system."""
    stops = jax.device_get(timeline.legs[0].stops).astype(float)
    if len(timeline.legs) > 1 or not stops[-1] or _has_moving_jumps(system, u):
        return None
    if not has_adjoint(system, u):
        return None
    method, nodes = grid or FrozenGrid(
        "rodas4" if stiff else "tsit5", np.union1d(stops, 0).tolist()
    )
    steps = grid_through(timeline, np.array(nodes))
    if on_cpu():
        capacity = max(_CAPACITY * (1 + (method == "rodas4")), power_of_two_above(steps.size))
        steps = steps.padded(capacity, steps.has_partial_steps)
    return FrozenODE(system, steps, as_method(method))


def _has_moving_jumps(system: System, u: PyTree) -> bool:
    """Say whether the state or its slope may jump at a time that depends on u."""
    if system.events or system.breaks is not None:
        return True
    return regularity_of(system, u) == "jumps" and eqx.filter_eval_shape(_switches_move, system, u)


@eqx.filter_jit
def _switches_move(system: System, u: PyTree) -> bool:
    def switching_values(moving: PyTree) -> jax.Array:
        dynamics = Dynamics(system, moving[0])
        return dynamics.switching_values(0.0, moving[1], dynamics.zero_regime).value

    return depends_on_first(switching_values, (u, system.flat_start(u)))


_starts = jax.jit(jax.vmap(System.flat_start, (None, 0)))


class _Control(NamedTuple):
    """The state of the loop. `z` and `peaks` have a row for each value of u."""

    nodes: jax.Array
    steps: jax.Array
    attempts: jax.Array
    stop: jax.Array  # the number of the next one
    h: jax.Array
    z: jax.Array
    peaks: jax.Array  # of each component's size so far


@functools.partial(jax.jit, static_argnames="pair")
def _controlled(
    system: System,
    timeline: Timeline,
    points: PyTree,
    tolerance: float,
    peaks: jax.Array,
    pair: Pair,
) -> _Control:
    """Step through the stops. Errors are relative, but for components far under their `peaks`.

    While those are not known they are infinite, and the largest component stands in for them.
    """
    leg = timeline.legs[0]
    capacity, span = len(leg.stops) + _MOST_STEPS, leg.stops[-1]

    def attempt(now: _Control, h: jax.Array, u: PyTree, z: jax.Array, peak: jax.Array) -> PyTree:
        dynamics, s = Dynamics(system, u, differentiable=False), now.nodes[now.steps]

        def field(s: PyTree, z: jax.Array) -> jax.Array:
            return dynamics.plain_field(within(leg.windows[now.stop], timeline.t0 + s), z)

        trial = pair.attempt(field, s, h, z, field(s, z), jnp.asarray(tolerance), jnp.zeros(()))
        size = jnp.fmax(jnp.abs(z), jnp.abs(trial.z))
        floor = jnp.where(jnp.isfinite(peak), peak + _NEGLIGIBLE * peak.max(), size.max())
        allowed = tolerance * (size + _SMALLEST_SHARE * floor) + jnp.finfo(z.dtype).tiny
        jumped = system.flat_jump(leg.clock[now.stop], trial.z, u)
        return trial.z, jumped, error_ratio(trial.error, allowed)

    def step(now: _Control) -> _Control:
        s, end = now.nodes[now.steps], leg.stops[now.stop]
        # Equal steps up to the stop leave no sliver before it.
        left = jnp.maximum(jnp.ceil((end - s) / now.h), 1)
        h, lands = (end - s) / left, left == 1
        z, jumped, ratios = jax.vmap(functools.partial(attempt, now, h))(points, now.z, peaks)
        z = jnp.where(lands & leg.is_break[now.stop], jumped, z)
        moved = now._replace(
            steps=now.steps + 1, stop=now.stop + lands, z=z, peaks=jnp.fmax(now.peaks, jnp.abs(z))
        )
        return optax.tree.where(ratios.max() <= 1, moved, now)._replace(
            nodes=now.nodes.at[now.steps + 1].set(jnp.where(lands, end, s + h)),
            attempts=now.attempts + 1,
            h=next_length(now.h, jnp.where(h > 0, h, now.h), ratios.max(), pair.order),
        )

    def running(now: _Control) -> jax.Array:
        within_budget = (now.steps < capacity) & (now.attempts < _ATTEMPTS_PER_STEP * capacity)
        resolved = now.h > epsilon() * now.nodes[now.steps]
        return (now.stop < len(leg.stops)) & within_budget & resolved

    z0, zero = _starts(system, points), jnp.zeros((), int)
    start = _Control(jnp.zeros(capacity + 1), zero, zero, zero, span, z0, jnp.abs(z0))
    return jax.lax.while_loop(running, step, start)
