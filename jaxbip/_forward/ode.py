"""The exact solution of an initial value problem as a forward model."""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import numpy as np

from .._core.functions import as_unknown
from .._core.inputs import PyTree, as_count, as_positive, epsilon, on_device
from .._core.module import replaced
from .._model.forward import AdaptiveModel, OutOfSteps
from .adaptive import Integrator, integrate
from .grid import build_grid
from .methods import as_method
from .pairs import as_solver
from .stepping import SteppedODE
from .system import System
from .timeline import Timeline

_DEFAULT_STEPS, _MOST_STEPS = 2**14, 2**18


class ODE(AdaptiveModel):
    """G(u) = observe(z at `times`, u), where z' = vector_field(t, z, u) and z(t0) is given.

    Args:
        vector_field: `(t, z, u) -> z'`. The state is a scalar, an array or a pytree.
        initial_state: a value, or a function of u.
        times: in any order, with repeats allowed. The output has shape (times, *state).
        t0: the initial time.
        observe: `(path, u) -> prediction`, from the states at all the times, in their order.
            A pytree state needs it.
        breaks: times at which the field switches or `jump` acts. Every solver lands on them.
        jump: `(t, z, u) -> z`, applied at each break, before an observation at that time.
        solver: "tsit5", "dopri8", "kvaerno5" for stiff systems, or an adaptive diffrax solver.
        rtol: relative tolerance; by default 1e-10, or 1e-6 in float32.
        atol: absolute tolerance, by default `rtol / 100`. Where the largest component of the
            state is below one, it is multiplied by that component.
        max_steps: the budget between two consecutive times or breaks.
    """

    system: System
    timeline: Timeline
    integrator: Integrator

    def __init__(
        self,
        vector_field: Callable[[Any, PyTree, PyTree], PyTree],
        initial_state: Any,
        times: Any,
        *,
        t0: Any = 0.0,
        observe: Callable[[PyTree, PyTree], Any] | None = None,
        breaks: Any = (),
        jump: Callable[[Any, PyTree, PyTree], PyTree] | None = None,
        solver: Any = "tsit5",
        rtol: Any = None,
        atol: Any = None,
        max_steps: int = _DEFAULT_STEPS,
    ):
        self.system = System(vector_field, initial_state, observe, jump)
        self.timeline = Timeline(times, t0, breaks)
        if jump is not None and not self.timeline.has_breaks:
            raise ValueError("jump needs breaks, the times at which it acts; got none")
        rtol = as_positive(max(1e-10, 8 * epsilon()) if rtol is None else rtol, "rtol")
        atol = as_positive(rtol / 100 if atol is None else atol, "atol")
        self.integrator = Integrator(
            on_device(rtol), on_device(atol), as_solver(solver), as_count(max_steps, "max_steps")
        )

    def solve(self, u: PyTree) -> tuple[jax.Array, Any]:
        path, out_of_steps = integrate(self.system, self.timeline, self.integrator, u)
        return self.system.predict(path, u), out_of_steps

    def __call__(self, u: PyTree) -> jax.Array:
        """G(u), NaN after a blow-up. Running out of steps raises, so that it passes for neither."""
        u = as_unknown(u)
        return _checked(self.frozen(u), u)

    def frozen(self, u: PyTree) -> Self:
        return replaced(self, system=self.system.frozen(u, len(self.timeline.observed_stop)))

    @property
    def tolerance(self) -> float:
        return float(self.integrator.rtol)

    @property
    def budget(self) -> int:
        return self.integrator.max_steps

    def with_tolerance(self, factor: float) -> Self:
        rtol, atol = np.asarray(self.integrator.rtol), np.asarray(self.integrator.atol)
        factor = max(factor, min(1.0, epsilon() / 8 / float(rtol)))
        return self._with(rtol=on_device(rtol * factor), atol=on_device(atol * factor))

    def with_more_steps(self) -> Self | None:
        steps = self.integrator.max_steps
        if steps >= _MOST_STEPS:
            return None
        return self._with(max_steps=_DEFAULT_STEPS if self.has_small_budget else _MOST_STEPS)

    @property
    def has_small_budget(self) -> bool:
        return self.integrator.max_steps < _DEFAULT_STEPS

    def on_grid(self, steps: int) -> SteppedODE:
        method = as_method("implicit-midpoint" if self.integrator.is_implicit else "rk4")
        return SteppedODE(self.system, build_grid(self.timeline, steps), method)

    def _with(self, **changes: Any) -> Self:
        return replaced(self, integrator=replaced(self.integrator, **changes))


@eqx.filter_jit
def _checked(ode: ODE, u: PyTree) -> jax.Array:
    prediction, out_of_steps = ode.solve(u)
    return eqx.error_if(prediction, out_of_steps, str(OutOfSteps("at this u")))
