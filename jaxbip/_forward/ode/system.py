"""The user's functions that define an ODE, and their action on the solvers' flat, real states."""

from collections.abc import Callable, Hashable, Sequence
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from numpy.typing import ArrayLike

from ..._core.functions import Function, frozen, optional_function, signature_of, value_at
from ..._core.inputs import (
    Array,
    PyTree,
    Shape,
    as_finite_complex,
    as_pairs,
    as_vector,
    float_dtype,
    from_pairs,
    on_device,
    squeezed,
)
from ..._core.module import Module, replaced
from ..._problem.forward import as_prediction
from .methods import Scalar

StateFunction = Callable[[jax.Array, PyTree, PyTree], PyTree]  # of (t, z, u)


class System(Module):
    """An ODE's functions. Its methods convert between the user's state and a flat, real array.

    A complex component takes two places in the flat state: its real and imaginary parts.

    Attributes:
        breaks: the function for breaks that depend on u. Fixed breaks belong to the `Timeline`.
        observes_tuple: whether `observe` gets the path as a tuple of its components.
        made_complex: the numbers of the state's leaves that start real and become complex.
        frozen_for: the signature of u and the number of times for which the functions are frozen.
    """

    vector_field: Function
    initial_state: PyTree | Function
    observe: Function | None
    jump: Function | None
    breaks: Function | None
    events: tuple["Event", ...]
    observes_tuple: bool = eqx.field(static=True)
    made_complex: frozenset[int] = eqx.field(static=True, default=frozenset())
    frozen_for: Hashable = eqx.field(static=True, default=None)

    def __init__(
        self,
        vector_field: StateFunction,
        initial_state: PyTree,
        observe: Callable[[PyTree, PyTree], ArrayLike] | None,
        jump: StateFunction | None,
        breaks: Callable[[PyTree], ArrayLike] | None,
        events: tuple["Event", ...],
    ):
        self.vector_field = Function(vector_field, "vector_field")
        self.observe = optional_function(observe, "observe")
        self.jump = optional_function(jump, "jump")
        self.breaks, self.events = optional_function(breaks, "breaks"), events
        self.observes_tuple = type(initial_state) is tuple  # `frozen` revises it from the field
        if callable(initial_state):
            self.initial_state = Function(initial_state, "initial_state")
        else:
            self.initial_state = as_state(
                initial_state, lambda leaf: on_device(as_finite_complex(leaf, "initial_state"))
            )

    def frozen(self, u: PyTree, times: int) -> Self:
        """Freeze every function for unknowns like u and this many times; see `Function.frozen`."""
        signature = (signature_of((u,)), times)
        if self.frozen_for == signature:
            return self
        system = replaced(self, initial_state=frozen(self.initial_state, u), frozen_for=signature)
        system, state, is_tuple = system._with_frozen_dynamics(u)
        system = replaced(system, observes_tuple=is_tuple and hasattr(state, "shape"))
        path = jax.ShapeDtypeStruct((times, flat_size(state)), float_dtype())
        observed = jax.eval_shape(lambda *a: system._for_observe(*a), path, u)
        return replaced(
            system, observe=frozen(self.observe, observed, u), breaks=frozen(self.breaks, u)
        )

    def _with_frozen_dynamics(self, u: PyTree) -> tuple[Self, PyTree, bool]:
        """Freeze the field, the jumps and the events.

        Also return the state's template, and whether the user holds the state as a tuple.
        """
        state = self.state_template(u)
        examples = jax.ShapeDtypeStruct((), float_dtype()), state, u
        field, jump = self.vector_field.frozen(*examples), frozen(self.jump, *examples)
        events = tuple(event.frozen(*examples) for event in self.events)
        maps = [field, *filter(None, [jump]), *(event.jump for event in events)]

        def outputs(*args: PyTree) -> tuple[PyTree, PyTree, list[PyTree]]:
            results = [function(*args) for function in maps]
            start = value_at(self.initial_state, args[2])
            return start, results[0], [as_state(result, _as_array) for result in results]

        start, slope, results = jax.eval_shape(outputs, *examples)
        # A real start becomes complex as soon as the field or a jump makes it so.
        if wider := set().union(*map(_complex_leaves, results)) - _complex_leaves(state):
            system = replaced(self, made_complex=self.made_complex | wider)
            if system.made_complex != self.made_complex:
                return system._with_frozen_dynamics(u)
        # A tuple of numbers is an array, unless the field too returns a tuple, as for a pytree.
        is_tuple = (self.observes_tuple or type(start) is tuple) and type(slope) is tuple
        return replaced(self, vector_field=field, jump=jump, events=events), state, is_tuple

    @property
    def jumps_anywhere(self) -> bool:
        """Whether the state may jump at times that are not known beforehand."""
        return bool(self.events) or (self.breaks is not None and self.jump is not None)

    def start(self, u: PyTree) -> PyTree:
        """Return the initial state in the user's form."""
        leaves, structure = jax.tree.flatten(as_state(value_at(self.initial_state, u), _as_array))
        return jax.tree.unflatten(
            structure,
            [x.astype(complex) if i in self.made_complex else x for i, x in enumerate(leaves)],
        )

    def state_template(self, u: PyTree) -> PyTree:
        """Return the shapes and types of the state's arrays."""
        return jax.eval_shape(lambda u: self.start(u), u)

    def flat_start(self, u: PyTree) -> jax.Array:
        return _flat(self.start(u))

    def flat_field(self, t: Scalar, z: jax.Array, u: PyTree) -> jax.Array:
        return self.apply(self.vector_field, "vector_field", t, z, u)

    def flat_jump(self, t: Scalar, z: jax.Array, u: PyTree) -> jax.Array:
        return z if self.jump is None else self.apply(self.jump, "jump", t, z, u)

    def conditions(self, t: Scalar, z: jax.Array, u: PyTree) -> jax.Array:
        """Return the value of each event's condition."""
        values = [jnp.asarray(x.condition(t, self._state(z, u), u)) for x in self.events]
        for value in values:
            if value.size != 1 or value.dtype.kind not in "fi":
                raise ValueError(
                    "an event's condition must return one real number that crosses zero, such as "
                    f"z[0] - level; got {value.dtype} of shape {value.shape}"
                )
        return jnp.array([value.reshape(()) for value in values], float)

    def sorted_breaks(self, u: PyTree) -> jax.Array:
        """Return the breaks that depend on u in rising order, followed by infinity."""
        breaks = () if self.breaks is None else as_vector(self.breaks(u), "breaks")
        return jnp.append(jnp.sort(jnp.asarray(breaks, float)), jnp.inf)

    def apply(
        self, function: Callable[..., PyTree], name: str, t: Scalar, z: jax.Array, u: PyTree
    ) -> jax.Array:
        """Apply the field or a jump to a flat state, and check the shape of its result."""
        state = self._state(z, u)
        result = as_state(function(t, state, u), _as_array)
        if _layout(result) != _layout(state):
            got, wanted = (jax.tree.map(jnp.shape, tree) for tree in (result, state))
            raise ValueError(f"{name} must return the state's shape {wanted}, got {got}")
        return _flat(jax.tree.map(lambda x, like: x.astype(like.dtype), result, state))

    def _state(self, z: jax.Array, u: PyTree) -> PyTree:
        start = self.start(u)
        pairs = ravel_pytree(jax.tree.map(as_pairs, start))[1](z)
        return jax.tree.map(
            lambda x, like: from_pairs(x) if jnp.iscomplexobj(like) else x, pairs, start
        )

    def unflatten(self, path: jax.Array, u: PyTree) -> PyTree:
        """Return flat states in the user's form, each array with a first axis of times."""
        return jax.vmap(lambda z: self._state(z, u))(path)

    def _for_observe(self, path: jax.Array, u: PyTree) -> PyTree:
        states = self.unflatten(path, u)
        return tuple(states.T) if self.observes_tuple else states

    def predict(self, path: jax.Array, u: PyTree) -> PyTree:
        """Turn the flat states at the observation times into the model's prediction."""
        if self.observe is None:
            return self.unflatten(path, u)
        prediction = as_prediction(self.observe(self._for_observe(path, u), u), "observe")
        # `observe` may drop or clip the component that failed.
        hidden = ~jnp.all(jnp.isfinite(path)) & jnp.all(jnp.isfinite(prediction))
        return jnp.where(hidden, jnp.nan, prediction)


class Event(Module):
    """Replaces the state z by `jump(t, z, u)` wherever `condition(t, z, u)` crosses zero.

    Starting on zero is not a crossing, and neither is being moved across by a jump.

    Args:
        condition: it returns one real number, such as `z[0] - level`.
        jump: it returns the new state.
        direction: 1 to act only where the condition rises, -1 only where it falls, 0 for both.
    """

    condition: Function
    jump: Function
    direction: int = eqx.field(static=True)

    def __init__(
        self,
        condition: StateFunction,
        jump: StateFunction,
        *,
        direction: int = 0,
    ):
        self.condition, self.jump = Function(condition, "condition"), Function(jump, "jump")
        if direction not in (-1, 0, 1):
            raise ValueError(f"direction must be -1, 0 or 1, got {direction!r}")
        self.direction = int(direction)

    def frozen(self, *examples: PyTree) -> Self:
        """Freeze both functions for arguments (t, z, u) like `examples`."""
        condition, jump = self.condition.frozen(*examples), self.jump.frozen(*examples)
        return replaced(self, condition=condition, jump=jump)


def as_events(events: Event | Sequence[Event] | None) -> tuple[Event, ...]:
    """Accept one event, a list of them, or None."""
    listed: PyTree = (
        events if isinstance(events, list | tuple) else [] if events is None else [events]
    )
    if not all(isinstance(event, Event) for event in listed):
        raise ValueError(f"events must be an Event or a list of them, got {events!r}")
    return tuple(listed)


def flat_size(state: PyTree) -> int:
    """Return the length of the flat form of a state."""
    return sum(x.size * (1 + jnp.iscomplexobj(x)) for x in jax.tree.leaves(state))


def as_state(value: PyTree, convert: Callable[[ArrayLike], Array]) -> PyTree:
    """Convert a state to a pytree of arrays. A list or plain tuple of numbers is one array."""

    def is_array(node: PyTree) -> bool:
        if type(node) is tuple:
            return all(getattr(item, "shape", ()) == () and _is_numeric(item) for item in node)
        return type(node) is list and _is_numeric(node)

    return jax.tree.map(convert, value, is_leaf=is_array)


def _as_array(leaf: ArrayLike) -> jax.Array:
    return as_prediction(leaf, "an ODE's function")


def _flat(state: PyTree) -> jax.Array:
    return ravel_pytree(jax.tree.map(as_pairs, state))[0]


def _complex_leaves(state: PyTree) -> set[int]:
    return {i for i, leaf in enumerate(jax.tree.leaves(state)) if jnp.iscomplexobj(leaf)}


def _is_numeric(node: PyTree) -> bool:
    if type(node) is list:
        alike = len({getattr(item, "shape", ()) for item in node}) == 1
        return alike and all(map(_is_numeric, node))
    return jax.tree_util.all_leaves([node])


def _layout(state: PyTree) -> tuple[object, list[Shape]]:
    leaves, structure = jax.tree.flatten(state)
    return structure, [squeezed(leaf.shape) for leaf in leaves]
