"""Error-controlled ODE solutions, through diffrax."""

from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp

from .._core.derivatives import depends_on_first, forward_differentiated
from .._core.inputs import PyTree, epsilon, tree_size
from .._core.module import Module
from .pairs import Arguments, StiffPair
from .system import System
from .timeline import Timeline

_MOST_FORWARD_UNKNOWNS = 64
_FEWEST_FORCED_STEPS = 512


class Integrator(Module):
    rtol: jax.Array
    atol: jax.Array
    solver: diffrax.AbstractSolver = eqx.field(static=True)
    max_steps: int = eqx.field(static=True)

    @property
    def is_implicit(self) -> bool:
        return isinstance(self.solver, StiffPair)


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
    forced = not timeline.has_breaks and depends_on_first(system.flat_field, span, z0, u)
    longest = span / _FEWEST_FORCED_STEPS if forced else span

    def field(t: Any, z: jax.Array, args: Any) -> jax.Array:
        u, t0, window = args.field
        return system.flat_field(jnp.clip(t0 + t, window[0], window[1]), z, u)

    def advance(carry: Any, stop: Any) -> Any:
        z, now, h, out_of_steps = carry
        end, clock, is_break, window = stop
        alive = jnp.all(jnp.isfinite(z))
        end = jnp.where(alive, end, now)
        size = jax.lax.stop_gradient(jnp.max(jnp.abs(z)))
        # States in small units, such as nanomolar, keep their relative accuracy.
        atol = integrator.atol * jnp.where((size > 1e-30) & (size < 1), size, 1)
        # Forcing the shortest step carries a blow-up to overflow, which identifies it.
        shortest = 4 * epsilon() * jax.lax.stop_gradient(end)
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(field),
            integrator.solver,
            now,
            end,
            h,
            z,
            Arguments((u, timeline.t0, window), integrator.rtol, atol),
            stepsize_controller=diffrax.PIDController(
                integrator.rtol, atol, dtmin=shortest, dtmax=longest
            ),
            adjoint=adjoint,
            max_steps=integrator.max_steps,
            throw=False,
        )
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
