"""Error-controlled ODE solutions, through diffrax."""

from typing import Any, ClassVar

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp

from .._core.derivatives import forward_differentiated
from .._core.inputs import PyTree, check_choice, epsilon, tree_size
from .tracing import uses_first_argument
from .methods import ExplicitMethod, combine, explicit_method
from .system import System
from .timeline import Timeline

_MOST_FORWARD_UNKNOWNS = 64
_FEWEST_FORCED_STEPS = 512


class _Unrolled(diffrax.AbstractAdaptiveSolver):
    """One of diffrax's first-same-as-last pairs with its stages written out.

    diffrax loops over stages, which costs a small system two to ten times the arithmetic.
    """

    method: ExplicitMethod = eqx.field(static=True)
    error_weights: tuple[float, ...] = eqx.field(static=True)
    term_structure: ClassVar = diffrax.AbstractTerm
    interpolation_cls: ClassVar = diffrax.LocalLinearInterpolation

    def __init__(self, tableau: diffrax.ButcherTableau):
        self.method = explicit_method(tableau.a_lower, tableau.b_sol)
        self.error_weights = tuple(tableau.b_error.tolist())

    def order(self, terms: Any) -> int:
        return self.method.order

    def func(self, terms: Any, t0: Any, y0: Any, args: Any) -> Any:
        return terms.vf(t0, y0, args)

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any) -> Any:
        return terms.vf(t0, y0, args)

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, solver_state: Any, made_jump: Any
    ) -> Any:
        h = t1 - t0
        slopes = self.method.slopes(lambda t, z: terms.vf(t, z, args), t0, h, y0, solver_state)
        y1 = combine(y0, h, self.method.b, slopes)
        error = combine(jnp.zeros_like(y0), h, self.error_weights, slopes)
        results = diffrax.RESULTS
        result = results.where(jnp.all(jnp.isfinite(y0)), results.successful, results.nonfinite)
        return y1, error, {"y0": y0, "y1": y1}, slopes[-1], result


_SOLVERS = {
    "tsit5": lambda: _Unrolled(diffrax.Tsit5.tableau),
    "dopri8": lambda: _Unrolled(diffrax.Dopri8.tableau),
    "kvaerno5": diffrax.Kvaerno5,
}


def as_solver(solver: Any) -> diffrax.AbstractSolver:
    if isinstance(solver, diffrax.AbstractAdaptiveSolver):
        return solver
    check_choice(solver, "solver, unless an adaptive diffrax solver,", _SOLVERS)
    return _SOLVERS[solver]()


class Integrator(eqx.Module):
    rtol: jax.Array
    atol: jax.Array
    solver: diffrax.AbstractSolver = eqx.field(static=True)
    max_steps: int = eqx.field(static=True)

    @property
    def is_implicit(self) -> bool:
        return isinstance(self.solver, diffrax.AbstractImplicitSolver)


@jax.jit
def integrate(
    system: System, timeline: Timeline, integrator: Integrator, u: PyTree
) -> tuple[jax.Array, jax.Array]:
    """Flat states at the observation times, NaN after a failure, and whether steps ran out."""
    if tree_size(u) > _MOST_FORWARD_UNKNOWNS:
        return _integrate(system, timeline, integrator, u, diffrax.RecursiveCheckpointAdjoint())
    return forward_differentiated(
        lambda u: _integrate(system, timeline, integrator, u, diffrax.ForwardMode()), u
    )


def _integrate(
    system: System, timeline: Timeline, integrator: Integrator, u: PyTree, adjoint: Any
) -> tuple[jax.Array, jax.Array]:
    """Solve from stop to stop: interpolation between steps would be less accurate than a step."""
    z0 = system.flat_start(u)
    span = jax.lax.stop_gradient(jnp.where(timeline.stops[-1] > 0, timeline.stops[-1], 1))
    # Where a field is at rest, error control would stride over a pulse that nobody declared.
    forced = not timeline.has_breaks and uses_first_argument(system.flat_field, span, z0, u)
    longest = span / _FEWEST_FORCED_STEPS if forced else span

    def field(t: Any, z: jax.Array, args: Any) -> jax.Array:
        u, t0, window = args
        return system.flat_field(jnp.clip(t0 + t, window[0], window[1]), z, u)

    def advance(carry: Any, stop: Any) -> Any:
        z, now, h, out_of_steps = carry
        end, clock, is_break, window = stop
        alive = jnp.all(jnp.isfinite(z))
        end = jnp.where(alive, end, now)
        size = jax.lax.stop_gradient(jnp.max(jnp.abs(z)))
        controller = diffrax.PIDController(
            integrator.rtol,
            # States in small units, such as nanomolar, keep their relative accuracy.
            integrator.atol * jnp.where((size > 1e-30) & (size < 1), size, 1),
            dtmax=longest,
            # Forcing the shortest step carries a blow-up to overflow, which identifies it.
            dtmin=4 * epsilon() * jax.lax.stop_gradient(end),
        )
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(field), integrator.solver, now, end, h, z, (u, timeline.t0, window),
            stepsize_controller=controller, adjoint=adjoint, max_steps=integrator.max_steps, throw=False,
        )  # fmt: skip
        z, solved = solution.ys[0], solution.result == diffrax.RESULTS.successful
        out_of_steps |= ~solved & jnp.all(jnp.isfinite(z))
        z = jnp.where(is_break, system.flat_jump(clock, z, u), z)
        z = jnp.where(solved & jnp.all(jnp.isfinite(z)), z, jnp.nan)
        taken = solution.stats["num_accepted_steps"]
        h = jnp.where(taken > 1, (end - now) / jnp.maximum(taken - 1, 1), jnp.maximum(h, end - now))
        return (z, end, jax.lax.stop_gradient(jnp.minimum(h, longest)), out_of_steps), z

    start = (z0, jnp.zeros_like(span), span / 1024, jnp.array(False))
    stops = (timeline.stops, timeline.clock, timeline.is_break, timeline.windows)
    (*_, out_of_steps), states = jax.lax.scan(advance, start, stops)
    return states[timeline.observed_stop], out_of_steps
