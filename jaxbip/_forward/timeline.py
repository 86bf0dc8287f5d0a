"""The times at which an ODE is observed or interrupted."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._core.inputs import as_number, as_vector, epsilon, is_traced, on_device
from .._core.module import Module


class Timeline(Module):
    """Observation times and breaks, merged into sorted stops.

    Stops count from t0, so that a late start costs no precision. A break comes before an
    observation at the same time. Breaks after the last observation are inert.
    """

    t0: jax.Array
    stops: jax.Array
    clock: jax.Array  # the stops as the user wrote them
    is_break: jax.Array
    windows: jax.Array  # for the approach to each stop; see `windows_between`
    observed_stop: jax.Array  # for each observation time, in the user's order

    def __init__(self, times: Any, t0: Any, breaks: Any):
        times, breaks = as_vector(times, "times"), as_vector(breaks, "breaks")
        t0 = as_number(t0, "t0")
        if times.size == 0:
            raise ValueError("times must hold at least one time, got none")
        for name, values in (("times", times), ("breaks", breaks)):
            if not is_traced(values, t0) and (values < t0).any():
                raise ValueError(f"{name} must not precede t0 = {t0}, got {values.min()}")
        xp: Any = jnp if is_traced(times, t0, breaks) else np
        slack = 4 * epsilon() * xp.maximum(xp.abs(times).max(), xp.abs(t0))
        breaks = xp.sort(breaks)
        if breaks.size:  # 3 * 0.1 is the same moment as 0.3
            near = breaks[xp.minimum(xp.searchsorted(breaks, times - slack), breaks.size - 1)]
            times = xp.where(xp.abs(near - times) <= slack, near, times)
        active = (xp.diff(breaks, prepend=-np.inf) > slack) & (breaks <= times.max())
        clock = xp.concatenate([xp.minimum(breaks, times.max()), times])
        order = xp.argsort(clock, stable=True)
        clock = clock[order]
        is_break = xp.concatenate([active, xp.zeros(times.size, bool)])[order]
        self.t0, self.stops, self.clock = on_device(t0), on_device(clock - t0), on_device(clock)
        self.is_break = on_device(is_break)
        self.windows = on_device(windows_between(breaks, xp.append(t0, clock[:-1]), slack, xp))
        self.observed_stop = on_device(xp.argsort(order)[breaks.size :])

    @property
    def has_breaks(self) -> bool:
        return len(self.stops) > len(self.observed_stop)


def windows_between(breaks: Any, starts: Any, slack: Any, xp: Any) -> Any:
    """For steps that begin at `starts`, the open interval between the breaks around each.

    Solvers clip stage times to it. A field that switches at a break is then evaluated on the
    step's own side, whether the user wrote `<` or `<=`.
    """
    edges = xp.concatenate([xp.array([-np.inf]), breaks, xp.array([np.inf])])
    below = xp.searchsorted(breaks, starts + slack, side="right")
    return xp.stack([edges[below] + slack, edges[below + 1] - slack], axis=1)
