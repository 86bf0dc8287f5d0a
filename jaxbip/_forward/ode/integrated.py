"""What all models on the adaptive solver share: its settings, its retries and its errors."""

import abc
from typing import Self

import diffrax
import equinox as eqx
import jax
import numpy as np
from numpy.typing import ArrayLike

from ..._core.functions import as_unknown
from ..._core.inputs import PyTree, as_count, as_positive, epsilon, is_tracing, on_device
from ..._core.module import replaced
from ..._problem.forward import AdaptiveModel
from ..._runtime.batch import map_rows
from .adaptive import Integrator
from .dynamics import CHATTERING, OUT_OF_STEPS, SOLVED, Chattering, raise_unless_solved
from .pairs import KvaernoPair, RosenbrockPair, as_pair

DEFAULT_STEPS = 2**14  # between two stops; a batch waits this long for its worst solve
_MOST_STEPS = 2**18  # on a retry; a problem that needs more is out of reach
_PATIENCE = 2000.0  # explicit steps, which cost about as much as a whole stiff solve
_DEFAULT_RTOL = 1e-10  # well below the errors of the approximations that are compared with it
_DEFAULT_RTOL_ROUNDINGS = 8  # the default is at least this many times the machine's precision
_LEAST_RTOL_ROUNDINGS = 1 / 8  # `with_tolerance` stops here, where rounding has long dominated
_RTOL_PER_ATOL = 100  # components this much smaller than the largest still meet about rtol


def as_integrator(
    solver: str | diffrax.AbstractAdaptiveSolver,
    rtol: ArrayLike | None,
    atol: ArrayLike | None,
    max_steps: int,
) -> Integrator:
    """Check a user's settings of the solver, and fill in the defaults."""
    scaled, default_rtol = atol is None, max(_DEFAULT_RTOL, _DEFAULT_RTOL_ROUNDINGS * epsilon())
    rtol = as_positive(default_rtol if rtol is None else rtol, "rtol")
    atol = as_positive(rtol / _RTOL_PER_ATOL if atol is None else atol, "atol")
    return Integrator(
        rtol=on_device(rtol),
        atol=on_device(atol),
        fewest_steps=on_device(1.0),
        patience=on_device(np.inf),
        pair=as_pair(solver),
        stiff_pair=as_pair("rodas4") if isinstance(solver, str) and solver == "auto" else None,
        falls_back=False,
        max_steps=as_count(max_steps, "max_steps"),
        scaled=scaled,
    )


class IntegratedModel(AdaptiveModel):
    """A forward model whose `integrator` solves one or more initial value problems."""

    integrator: eqx.AbstractVar[Integrator]

    @abc.abstractmethod
    def prediction_and_status(self, u: PyTree) -> tuple[jax.Array, jax.Array]:
        """Return G(u), and the worst status of its solves."""

    @abc.abstractmethod
    def frozen(self, u: PyTree) -> Self: ...

    def solve(self, u: PyTree) -> tuple[jax.Array, jax.Array]:
        prediction, status = self.prediction_and_status(u)
        return prediction, status != SOLVED

    def __call__(self, u: PyTree) -> jax.Array:
        """Return G(u), NaN after a blow-up. Raise if the solver runs out of steps or chatters."""
        u = as_unknown(u)
        ode = self.frozen(u)
        if not is_tracing(ode, u) and (found := _compiled(ode, u))[1] != OUT_OF_STEPS:
            return raise_unless_solved(*found)
        return raise_unless_solved(*_compiled(ode.with_fallback(), u))

    def map(self, points: PyTree) -> jax.Array:
        return AdaptiveModel.map(self.with_fallback(), points)

    def check_solvable(self, points: PyTree) -> None:
        """Raise if the ODE chatters at any of these draws from the prior."""
        chattering = map_rows(_prediction_and_status, self, points)[1] == CHATTERING
        if chattering.any():
            raise Chattering(f"at {chattering.mean():.0%} of the draws from the prior")

    @property
    def tolerance(self) -> float:
        return float(jax.device_get(self.integrator.rtol))

    @property
    def budget(self) -> int:
        return self.integrator.max_steps

    def with_tolerance(self, factor: float) -> Self:
        rtol, atol = jax.device_get((self.integrator.rtol, self.integrator.atol))
        factor = max(factor, min(1.0, _LEAST_RTOL_ROUNDINGS * epsilon() / float(rtol)))
        return self._with(rtol=on_device(rtol * factor), atol=on_device(atol * factor))

    def with_more_steps(self) -> Self | None:
        steps = self.integrator.max_steps
        if self.has_small_budget:
            return self._with(max_steps=DEFAULT_STEPS)
        if steps >= _MOST_STEPS and self.with_fallback() is self:
            return None
        return self.with_fallback()._with(max_steps=max(steps, _MOST_STEPS))

    def with_fallback(self) -> Self:
        if self.integrator.stiff_pair is None or self.integrator.falls_back:
            return self
        if (
            not self.traits.traceable
        ):  # its gradient needs second derivatives, which host code lacks
            return self
        return self.impatient()._with(falls_back=True)

    def impatient(self) -> Self:
        return self._with(patience=on_device(_PATIENCE))

    @property
    def is_stiff(self) -> bool:
        """Whether the user chose a stiff solver, or set-up found that it needs one."""
        pair = self.integrator.pair
        return self.integrator.falls_back or isinstance(pair, KvaernoPair | RosenbrockPair)

    @property
    def has_small_budget(self) -> bool:
        return self.integrator.max_steps < DEFAULT_STEPS

    def with_fewest_steps(self, steps: int) -> Self:
        budget = max(self.budget, DEFAULT_STEPS)
        return self._with(fewest_steps=on_device(float(steps)), max_steps=budget)

    def _with(self, **changes: jax.Array | int) -> Self:
        return replaced(self, integrator=replaced(self.integrator, **changes))


def _prediction_and_status(model: IntegratedModel, u: PyTree) -> tuple[jax.Array, jax.Array]:
    return model.prediction_and_status(u)


_compiled = jax.jit(_prediction_and_status)
