"""The exact solution of an initial value problem as a forward model."""

from collections.abc import Callable, Sequence
from typing import Self

import diffrax
import jax
import numpy as np
from numpy.typing import ArrayLike

from ..._core.inputs import PyTree, is_traced
from ..._core.module import replaced
from ..._problem.forward import FrozenGrid
from .adaptive import Integrator, integrate
from .fixed_step import FrozenODE, SteppedODE
from .frozen_grid import chosen_grid, on_frozen_grid
from .integrated import DEFAULT_STEPS, IntegratedModel, as_integrator
from .methods import as_method
from .system import Event, StateFunction, System, as_events
from .times import Timeline, build_grid


class ODE(IntegratedModel):
    """G(u) = observe(z at `times`, u), where z' = vector_field(t, z, u) and z(t0) is given.

    The field may switch, through `jnp.where`, `sign`, `floor`, `lax.cond` and the like. Each
    crossing is located, and derivatives include its movement with u.

    Args:
        vector_field: `(t, z, u) -> z'`. The state is a real or complex scalar, array or pytree.
        initial_state: a value, or a function of u.
        times: in any order and on either side of t0, with repeats allowed. The output has shape
            (times, *state).
        t0: the initial time.
        observe: `(path, u) -> prediction`, from the states at all the times, in their order.
            A pytree state needs it.
        breaks: times at which `jump` acts, or a function of u that returns them. Every solver
            lands on them.
        jump: `(t, z, u) -> z`, applied at each break, before an observation at that time.
        events: an `Event`, or a list of them.
        solver: "auto" is "tsit5", and "rodas4" wherever the system proves stiff. Also "dopri8",
            "kvaerno5", or an adaptive diffrax solver.
        rtol: relative tolerance; by default 1e-10, or 1e-6 in float32.
        atol: absolute tolerance, which is multiplied by the largest component of the state where
            that is below one. By default it is `rtol / 100`, and smaller still for each component
            that never grows so large.
        max_steps: the budget between two consecutive times or breaks.
    """

    system: System
    timeline: Timeline
    integrator: Integrator

    def __init__(
        self,
        vector_field: StateFunction,
        initial_state: PyTree | Callable[[PyTree], PyTree],
        times: ArrayLike,
        *,
        t0: ArrayLike = 0.0,
        observe: Callable[[PyTree, PyTree], ArrayLike] | None = None,
        breaks: ArrayLike | Callable[[PyTree], ArrayLike] = (),
        jump: StateFunction | None = None,
        events: Event | Sequence[Event] | None = None,
        solver: str | diffrax.AbstractAdaptiveSolver = "auto",
        rtol: ArrayLike | None = None,
        atol: ArrayLike | None = None,
        max_steps: int = DEFAULT_STEPS,
    ):
        moving, fixed = (breaks, ()) if callable(breaks) else (None, breaks)
        self.system = System(vector_field, initial_state, observe, jump, moving, as_events(events))
        self.timeline = Timeline(times, t0, fixed, jump is not None)
        if jump is not None and moving is None and not self.timeline.has_breaks:
            raise ValueError("jump needs breaks, the times at which it acts; got none")
        past = self.timeline.is_past
        if self.system.jumps_anywhere and not is_traced(past) and np.any(past):
            raise ValueError(
                "times must not precede t0 with events, or with jumps at breaks that depend on u, "
                f"as a jump cannot be undone; got {self.timeline.limits[0]}"
            )
        self.integrator = as_integrator(solver, rtol, atol, max_steps)

    def prediction_and_status(self, u: PyTree) -> tuple[jax.Array, jax.Array]:
        path, status = integrate(self.system, self.timeline, self.integrator, u)
        return self.system.predict(path, u), status

    def frozen(self, u: PyTree) -> Self:
        return replaced(self, system=self.system.frozen(u, len(self.timeline.is_past)))

    def grid_for(self, points: PyTree, tolerance: float) -> FrozenGrid | None:
        return chosen_grid(self.system, self.timeline, points, tolerance, self.is_stiff)

    def on_frozen_grid(self, grid: FrozenGrid | None, u: PyTree) -> FrozenODE | None:
        return on_frozen_grid(self.system, self.timeline, grid, u, self.is_stiff)

    def on_grid(self, steps: int) -> SteppedODE:
        """Return an independent solver for the same ODE, which takes equal steps."""
        method = as_method("rodas4" if self.is_stiff else "rk4")
        return SteppedODE(self.system, build_grid(self.timeline, steps), method)
