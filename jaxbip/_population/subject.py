"""The user's functions for one subject, and their action on the solvers' flat states."""

from collections.abc import Callable
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._core.functions import Function, frozen
from .._core.inputs import PyTree, float_dtype
from .._core.module import Module, replaced
from .._core.policy import MOST_SCALARISED_ARRAY_ENTRIES
from .._forward.ode.methods import Scalar
from .._forward.ode.routines import Routine
from .._forward.ode.system import System, as_state
from .._problem.forward import as_prediction


class Subject(Module):
    """One subject's ODE. Its methods take p, which is what `parameters` makes of the subject's u.

    Attributes:
        system: the field, the initial state and the events.
        jump: `(t, z, p, amount) -> z`, or None if there are no doses.
    """

    system: System
    parameters: Function | None
    observe: Function | None
    jump: Function | None

    def frozen(self, u: PyTree) -> Self:
        """Freeze every function for a subject's unknowns like u; see `Function.frozen`."""
        subject = replaced(self, parameters=frozen(self.parameters, u))
        p = jax.eval_shape(lambda u: subject.parameters_at(u), u)
        system, number = self.system.frozen(p, 1), jax.ShapeDtypeStruct((), float_dtype())
        examples = number, system.state_template(p), p
        observe, jump = frozen(self.observe, *examples), frozen(self.jump, *examples, number)
        return replaced(subject, system=system, observe=observe, jump=jump)

    def parameters_at(self, u: PyTree) -> PyTree:
        """Return p."""
        p = u if self.parameters is None else self.parameters(u)
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, float), p)

    def dosed(self, t: Scalar, z: jax.Array, p: PyTree, amount: jax.Array) -> jax.Array:
        """Return the flat state after a dose. An amount of zero is no dose."""
        if (jump := self.jump) is None:
            return z

        def rule(t: Scalar, z: PyTree, p: PyTree) -> PyTree:
            # A rule that is singular at zero would spoil the gradient, though it is discarded.
            return jump(t, z, p, jnp.where(amount == 0, 1, amount))

        return jnp.where(amount == 0, z, self.system.apply(rule, "jump", t, z, p))

    def with_doses(self, times: jax.Array, amounts: jax.Array) -> System:
        """Return the system whose jump at a break gives the dose that is listed for its time."""
        if self.jump is None:
            return self.system
        return replaced(self.system, jump=Function(_Doses(self.jump, times, amounts), "jump"))

    def observed(self, times: jax.Array, path: jax.Array, p: PyTree) -> jax.Array:
        """Return the predictions from flat states, with a first axis of times."""
        states = self.system.unflatten(path, p)
        if self.observe is None and not isinstance(states, jax.Array):
            raise ValueError("a Population whose state is not one array needs observe=...")

        def one(t: jax.Array, z: PyTree) -> jax.Array:
            return as_prediction(z if self.observe is None else self.observe(t, z, p), "observe")

        # `observe` may drop or clip the component that failed.
        return jnp.where(jnp.all(jnp.isfinite(path)), jax.vmap(one)(times, states), jnp.nan)

    def coefficients(self, p: PyTree) -> jax.Array:
        """Return the numbers through which p acts, such as rate constants, as a vector.

        They are the initial state, and all that the traced functions compute before they first
        read t or z. Large arrays, such as a table of a forcing, are left out.
        """
        start = self.system.flat_start(p)

        def everything(t: jax.Array, z: jax.Array, amount: jax.Array) -> PyTree:
            system, seen = self.system, self.observed(t[None], z[None], p)
            jumps = [system.apply(event.jump, "jump", t, z, p) for event in system.events]
            rates = system.flat_field(t, z, p), system.conditions(t, z, p)
            return rates, jumps, self.dosed(t, z, p, amount), seen

        number = jax.ShapeDtypeStruct((), float_dtype())
        held = Routine.of(everything, number, start, number).closed()[0]
        real = (x for x in held if x.dtype.kind == "f" and x.size <= MOST_SCALARISED_ARRAY_ENTRIES)
        return jnp.concatenate([start, *map(jnp.ravel, real)])


class _Doses(Module):
    """The jump of one subject. Its breaks are among the `times`, to within rounding."""

    jump: Function
    times: jax.Array
    amounts: jax.Array

    def __call__(self, t: jax.Array, z: PyTree, p: PyTree) -> PyTree:
        amount = self.amounts[jnp.argmin(jnp.abs(self.times - t))]
        dosed = as_state(self.jump(t, z, p, jnp.where(amount == 0, 1, amount)), jnp.asarray)
        return jax.tree.map(lambda old, new: jnp.where(amount == 0, old, new), z, dosed)


class Bolus(Module):
    """Adds a dose to the entry of the state that has this key or index."""

    into: str | int = eqx.field(static=True)

    def __call__(self, t: jax.Array, z: PyTree, p: PyTree, amount: jax.Array) -> PyTree:
        if isinstance(z, dict) and self.into in z:
            return z | {self.into: z[self.into] + amount}
        is_vector = isinstance(z, jax.Array) and z.ndim <= 1
        if is_vector and self.into in range(z.size):
            return z + amount * (np.arange(z.size) == self.into).reshape(z.shape)
        entries = list(z) if isinstance(z, dict) else list(range(z.size)) if is_vector else []
        raise ValueError(
            f"into must be one of the state's entries {entries}, got {self.into!r}; for any other "
            "kind of dose, give jump=..."
        )


def as_jump(into: str | int | None, jump: Callable[..., PyTree] | None) -> Function | None:
    """Return the effect of a dose, from either way to give it."""
    if into is not None and jump is not None:
        raise ValueError("give either into or jump, got both")
    jump = jump if into is None else Bolus(into)
    return None if jump is None else Function(jump, "jump")
