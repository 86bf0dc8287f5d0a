"""Fixed time grids, and where the observations fall on them."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import numpy as np

from .._batch.memory import require_memory
from .._core.inputs import epsilon, on_device
from .._core.module import Module
from .timeline import Timeline


class Steps(Module):
    """Steps along a first axis."""

    start: Any  # in the user's time
    length: Any
    window: Any  # see `windows_between`


class Grid(Module):
    """Equal steps of length tau, split at the breaks.

    Observation j, in time order, follows `reached[j]` whole steps and then the partial step
    `partial[j]`, which covers `fraction[j]` of the next whole one.
    """

    tau: Any
    steps: Steps
    end: jax.Array  # of each step, in the user's time
    ends_at_break: Any
    starts_at_break: Any
    reached: jax.Array
    partial: Steps
    fraction: jax.Array
    rank: Any  # of each of the user's times; None if they are sorted
    has_partial_steps: bool = eqx.field(static=True)

    @property
    def size(self) -> int:
        return len(self.end)

    def padded(self, size: int, has_partial_steps: bool) -> "Grid":
        """The grid with further steps that no observation reaches."""

        def pad(array: jax.Array) -> jax.Array:
            return on_device(np.take(np.asarray(array), np.arange(size), axis=0, mode="clip"))

        steps, end, flags = jax.tree.map(pad, (self.steps, self.end, self.ends_at_break))
        return dataclasses.replace(
            self, steps=steps, end=end, ends_at_break=flags, has_partial_steps=has_partial_steps
        )


def build_grid(timeline: Timeline, steps: int, times: np.ndarray | None = None) -> Grid:
    """The grid over the timeline, observed at its own times or else at `times`."""
    require_memory(16 * steps, f"a grid of {steps} steps")
    t0, stops, clock = (np.asarray(x, float) for x in (timeline.t0, timeline.stops, timeline.clock))
    is_break, span = np.asarray(timeline.is_break), stops[-1]
    breaks = stops[is_break]
    slack = min(4 * epsilon() * max(abs(t0), abs(clock[-1]), span), 1e-3 * span / steps)

    # A node within rounding of a break gives way to it.
    nodes = np.linspace(0, span, steps + 1)
    clear = np.searchsorted(breaks, nodes - slack) == np.searchsorted(
        breaks, nodes + slack, "right"
    )
    nodes = np.sort(np.concatenate([nodes[clear], breaks]))
    if len(nodes) == 1:  # everything happens at t0
        nodes = np.append(nodes, 1.0)
    node_is_break, node_clock = np.zeros(len(nodes), bool), t0 + nodes
    node_is_break[np.searchsorted(nodes, breaks)] = True
    node_clock[node_is_break] = clock[is_break]
    next_stop = np.minimum(np.searchsorted(stops, nodes + slack, "right"), len(stops) - 1)
    windows = np.asarray(timeline.windows)[next_stop]
    lengths = np.diff(nodes)

    wanted = stops[np.asarray(timeline.observed_stop)] if times is None else times - t0
    order = np.argsort(wanted, stable=True)
    times = wanted[order]
    reached = np.searchsorted(nodes, times + slack, "right") - 1
    rest = np.where(times - nodes[reached] > slack, times - nodes[reached], 0.0)
    whole = lengths[np.minimum(reached, len(lengths) - 1)]
    grid = Grid(
        tau=np.float64(span / steps),
        steps=Steps(node_clock[:-1], lengths, windows[:-1]),
        end=node_clock[1:],
        ends_at_break=node_is_break[1:],
        starts_at_break=node_is_break[0],
        reached=reached,
        partial=Steps(node_clock[reached], rest, windows[reached]),
        fraction=np.divide(rest, whole, out=np.zeros_like(rest), where=rest > 0),
        rank=None if (np.diff(order) > 0).all() else np.argsort(order),
        has_partial_steps=bool(rest.any()),
    )
    return jax.tree.map(on_device, grid)
