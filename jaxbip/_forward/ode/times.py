"""The times at which a solver must stop.

A `Timeline` holds the observations and the fixed breaks, which is all that the adaptive solver
needs. A `Grid` lays fixed steps over a timeline, and says where each observation falls among them.
"""

import dataclasses
from types import ModuleType
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from ..._core.inputs import Array, PyTree, as_number, as_vector, epsilon, is_traced, on_device
from ..._core.module import Module, replaced
from ..._runtime.resources import require_memory

_ULPS = 4  # by which two ways to compute one time may differ: 3 * 0.1 is the same moment as 0.3
_MOST_SLACK = 1e-3  # of a step: times further apart stay distinct, however coarse their rounding
_NUMBERS_PER_STEP = 16  # a generous count of what building a grid holds


class Timeline(Module):
    """An ODE's times: a leg from t0 onward and, if any time may precede t0, a leg back from it."""

    t0: jax.Array
    legs: tuple["Leg", ...]
    is_past: jax.Array  # for each time
    precision: jax.Array  # times that differ by a smaller share are one

    def __init__(self, times: Any, t0: Any, breaks: Any, jumps: bool):
        coarsest = max(map(_rounding, (times, t0, breaks)))
        # In single precision, fewer units in the last place already span distinct times.
        precision = max(_ULPS * epsilon(), coarsest)
        times, breaks = as_vector(times, "times"), as_vector(breaks, "breaks")
        t0 = as_number(t0, "t0")
        if times.size == 0:
            raise ValueError("times must hold at least one time, got none")
        xp: ModuleType = jnp if is_traced(times, t0, breaks) else np
        slack = _ULPS * epsilon() * xp.maximum(xp.abs(times).max(), xp.abs(t0))
        breaks = xp.sort(_snapped(breaks, t0[None], slack + precision * xp.abs(t0), xp))
        known = xp.sort(xp.append(breaks, t0))
        times = _snapped(times, known, slack + precision * xp.abs(times), xp)
        if jumps and not is_traced(breaks, t0) and (breaks < t0).any():
            raise ValueError(
                f"breaks must not precede t0 = {t0}, as a jump cannot be undone; got {breaks[0]}"
            )
        is_past = times < t0
        self.t0, self.is_past, self.precision = map(on_device, (t0, is_past, precision))
        directions = (1, -1) if is_traced(is_past) or is_past.any() else (1,)
        self.legs = tuple(_leg(times, t0, breaks, sign, slack, xp) for sign in directions)

    @property
    def has_breaks(self) -> bool:
        return len(self.legs[0].stops) > len(self.is_past)

    @property
    def limits(self) -> tuple[float, float]:
        """The earliest and the latest time, with t0 among them."""
        t0, clocks = jax.device_get((self.t0, [leg.clock for leg in self.legs]))
        ends = [float(t0), *(float(clock[-1]) for clock in clocks)]
        return min(ends), max(ends)


class Leg(Module):
    """The stops on one side of t0, in the order in which a solution reaches them.

    Stops count from t0, so that a late start costs no precision. A break comes before an
    observation at the same time. Breaks beyond the last observation are inert.
    """

    stops: jax.Array
    clock: jax.Array  # the stops as the user wrote them
    is_break: jax.Array
    windows: jax.Array  # for the approach to each stop; see `_windows`
    observed_stop: jax.Array  # for each time, in the user's order; one on the other side is at t0


def _rounding(values: ArrayLike) -> float:
    """Return the machine precision of the coarsest type that these times are held in."""
    listed = values if isinstance(values, list | tuple) else [values]
    kinds = {
        np.asarray(x).dtype if hasattr(x, "isna") else getattr(x, "dtype", None) for x in listed
    }
    return max(
        [0.0, *(float(jnp.finfo(k).eps) for k in kinds if k and jnp.issubdtype(k, jnp.floating))]
    )


def _snapped(times: Array, known: Array, slack: Array, xp: ModuleType) -> Array:
    """Move each time that lies within `slack` of one of the sorted `known` times onto it."""
    near = xp.take(known, xp.minimum(xp.searchsorted(known, times - slack), known.size - 1))
    shift = xp.where(xp.abs(near - times) <= slack, near - times, 0)
    return times + (shift if xp is np else jax.lax.stop_gradient(shift))


def _leg(times: Array, t0: Array, breaks: Array, sign: int, slack: Array, xp: ModuleType) -> Leg:
    """Build the leg in the direction `sign`, working in sign * t so that it runs forward."""
    times, t0, breaks = sign * times, sign * t0, (sign * breaks)[::sign]
    times = xp.where(times < t0, t0, times)
    active = (xp.diff(breaks, prepend=-np.inf) > slack) & (breaks <= times.max())
    active &= breaks >= t0 if sign > 0 else breaks > t0
    clock = xp.concatenate([xp.where(active, breaks, xp.clip(breaks, t0, times.max())), times])
    order = xp.argsort(clock, stable=True)
    clock = clock[order]
    is_break = xp.concatenate([active, xp.zeros(times.size, bool)])[order]
    windows = sign * _windows(breaks, xp.append(t0, clock[:-1]), slack, xp)[:, ::sign]
    parts = clock - t0, sign * clock, is_break, windows, xp.argsort(order)[breaks.size :]
    return Leg(*map(on_device, parts))


def _windows(breaks: Array, starts: Array, slack: Array, xp: ModuleType) -> Array:
    """For steps that begin at `starts`, return the open interval between the breaks around each.

    Solvers clip stage times to it. A field that switches at a break is then evaluated on the step's
    own side, whether the user wrote `<` or `<=`.
    """
    edges = xp.concatenate([xp.array([-np.inf]), breaks, xp.array([np.inf])])
    below = xp.searchsorted(breaks, starts + slack, side="right")
    return xp.stack([edges[below] + slack, edges[below + 1] - slack], axis=1)


def within(window: PyTree, t: jax.Array | float) -> jax.Array:
    """Clip a stage's time to its window. That moves it by rounding, so its derivative stays one."""
    fixed = jax.lax.stop_gradient(t)
    return jnp.clip(fixed, *jax.lax.stop_gradient(window)) + (t - fixed)


class Grid(Module):
    """Steps of length tau, or of that on average, split at the breaks.

    Observation j, in time order, follows `reached[j]` whole steps and then the partial step
    `partial[j]`, which covers `fraction[j]` of the next whole one. Steps back from t0, and the
    observations that they reach, come after all the others.
    """

    tau: jax.Array
    steps: "Steps"
    end: jax.Array  # of each step, in the user's time
    ends_at_break: jax.Array
    starts_at_break: jax.Array
    reached: jax.Array
    partial: "Steps"
    fraction: jax.Array
    precision: jax.Array  # the timeline's
    rank: jax.Array | None  # of each of the user's times; None if they are sorted
    has_partial_steps: bool = eqx.field(static=True)

    @property
    def size(self) -> int:
        """The number of whole steps."""
        return len(self.end)

    def padded(self, size: int, has_partial_steps: bool) -> "Grid":
        """Lengthen the grid by steps that no observation reaches, so that grids share programs."""

        def pad(array: jax.Array) -> jax.Array:
            return on_device(np.take(jax.device_get(array), np.arange(size), axis=0, mode="clip"))

        steps, end, flags = jax.tree.map(pad, (self.steps, self.end, self.ends_at_break))
        return dataclasses.replace(
            self, steps=steps, end=end, ends_at_break=flags, has_partial_steps=has_partial_steps
        )


class Steps(Module):
    """The steps of a grid, along the first axis of each array."""

    start: jax.Array  # in the user's time
    length: jax.Array
    window: jax.Array  # the times between the breaks around each step
    direction: jax.Array | None = None  # -1 for a step back from t0; None if there is no such step
    restarts: jax.Array | None = (
        None  # whether it is the first of those, and so starts from the initial state
    )


def build_grid(timeline: Timeline, steps: int, times: np.ndarray | None = None) -> Grid:
    """Lay `steps` equal steps over the timeline, observed at its own times or else at `times`."""
    return _grid(timeline, steps, times, None)


def grid_through(timeline: Timeline, nodes: np.ndarray) -> Grid:
    """Make the grid with these rising `nodes`, which count from t0 and end at the last time."""
    return _grid(timeline, len(nodes) - 1, None, nodes)


def _grid(
    timeline: Timeline, steps: int, times: np.ndarray | None, nodes: np.ndarray | None
) -> Grid:
    require_memory(_NUMBERS_PER_STEP * steps, f"a grid of {steps} steps")
    timeline = jax.device_get(timeline)
    t0, (first, last) = float(timeline.t0), timeline.limits
    legs = timeline.legs[: 1 + (first < t0)]
    spans = np.array([leg.stops[-1] for leg in legs], float)
    tau = spans.sum() / steps
    slack = min(_ULPS * epsilon() * max(abs(first), abs(last), last - first), _MOST_SLACK * tau)
    if times is None:
        elapsed = [leg.stops[leg.observed_stop].astype(float) for leg in legs]
        offsets = np.where(timeline.is_past, -elapsed[-1], elapsed[0])
    else:
        offsets = times - t0
    is_past = offsets < -slack
    order = np.lexsort((np.abs(offsets), is_past))
    nearest = np.round(spans / (tau or 1))
    counts = np.maximum(nearest, spans > 0).astype(int)
    even = [np.linspace(0, span or 1.0, n + 1) for span, n in zip(spans, counts if tau else [1])]
    parts = [
        _one_way(leg, t0, sign, own, np.abs(offsets[order[is_past[order] == (sign < 0)]]), slack)
        for leg, sign, own in zip(legs, (1, -1), even if nodes is None else [nodes])
    ]
    if len(parts) == 2:
        parts[1]["reached"] += len(parts[0]["end"])
    else:
        for name in ("steps", "partial"):
            parts[0][name] = replaced(parts[0][name], direction=None, restarts=None)
    fields = jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
    fields["starts_at_break"], fields["tau"] = fields["starts_at_break"][0], np.float64(tau)
    fields["rank"] = None if (np.diff(order) > 0).all() else np.argsort(order)
    grid = Grid(
        **fields,
        precision=timeline.precision,
        has_partial_steps=bool(fields["fraction"].any()),
    )
    return jax.tree.map(on_device, grid)


def _one_way(
    leg: Leg, t0: float, sign: int, nodes: np.ndarray, elapsed: np.ndarray, slack: float
) -> dict[str, PyTree]:
    """Return the arrays of a grid over one leg, with observations at the sorted times `elapsed`."""
    stops = leg.stops.astype(float)
    breaks = stops[leg.is_break]
    # A node within rounding of a break gives way to it.
    clear = np.searchsorted(breaks, nodes - slack) == np.searchsorted(
        breaks, nodes + slack, "right"
    )
    nodes = np.sort(np.concatenate([nodes[clear], breaks]))
    is_break, clock = np.zeros(len(nodes), bool), t0 + sign * nodes
    is_break[np.searchsorted(nodes, breaks)] = True
    clock[is_break] = leg.clock[leg.is_break]
    windows = leg.windows[
        np.minimum(np.searchsorted(stops, nodes + slack, "right"), len(stops) - 1)
    ]
    lengths = np.diff(nodes)

    def steps_from(node: np.ndarray, length: np.ndarray) -> Steps:
        direction = np.full(len(node), float(sign))
        arrays: PyTree = clock[node], length, windows[node], direction, (node == 0) & (sign < 0)
        return Steps(*arrays)

    reached = np.searchsorted(nodes, elapsed + slack, "right") - 1
    rest = np.where(elapsed - nodes[reached] > slack, elapsed - nodes[reached], 0.0)
    whole = np.append(lengths, lengths[-1:] if len(lengths) else 1)[reached]
    return {
        "steps": steps_from(np.arange(len(lengths)), lengths),
        "end": clock[1:],
        "ends_at_break": is_break[1:],
        "starts_at_break": is_break[:1],
        "reached": reached,
        "partial": steps_from(reached, rest),
        "fraction": np.divide(rest, whole, out=np.zeros_like(rest), where=rest > 0),
    }
