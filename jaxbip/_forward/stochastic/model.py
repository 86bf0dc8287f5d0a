"""What random dynamics share: a start, moves between the observation times, and `observe`."""

import abc
import contextlib
import functools
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpy.typing import ArrayLike

from ..._core.functions import Function, as_unknown, frozen, optional_function, value_at
from ..._core.inputs import (
    KeyLike,
    PyTree,
    as_count,
    as_key,
    as_number,
    as_vector,
    on_device,
    tree_size,
)
from ..._core.module import Module, replaced
from ..._core.policy import MOST_SCALARISED_STATE_COMPONENTS
from ..._core.randomness import folded_in, neighbours, quickly
from ..._runtime.resources import require_memory
from ..ode.system import as_state
from .observation import StateObservation


class Schedule(Module):
    """The moves of a model, in the order of time.

    Attributes:
        start, length: of each move.
        bounds: the moves from `bounds[k]` up to `bounds[k + 1]` lead to the k-th observation.
        halvings: how often a move is halved to give the steps of an SDE.
        is_regular: whether one move leads to each observation, which spares a loop.
    """

    start: jax.Array
    length: jax.Array
    bounds: jax.Array
    halvings: int = eqx.field(static=True)
    is_regular: bool = eqx.field(static=True)

    def __init__(self, nodes: np.ndarray, counts: np.ndarray, halvings: int = 0):
        """Divide the interval between each two `nodes` into so many equal moves."""
        require_memory(8 * int(counts.sum()), f"a grid of {counts.sum()} steps")
        bounds, lengths = np.append(0, np.cumsum(counts)), np.diff(nodes) / np.maximum(counts, 1)
        interval = np.repeat(np.arange(len(counts)), counts) if counts.any() else np.zeros(1, int)
        start = nodes[interval] + (np.arange(len(interval)) - bounds[interval]) * lengths[interval]
        self.start, self.length = on_device(start), on_device(lengths[interval])
        self.bounds, self.halvings = on_device(bounds.astype(np.int32)), halvings
        self.is_regular = bool(np.all(counts == 1))


class StochasticModel(Module):
    """A Markov process that depends on u, and is observed at `times`.

    Particles are a list of arrays with the particles along their first axis: one for each entry
    of a small state, or else one for each of its leaves.
    """

    initial_state: Function  # of (key, u)
    observation: StateObservation
    reset: Function | None
    times: jax.Array
    t0: jax.Array
    kinds: Any = eqx.field(static=True)  # the state's leaves and structure, once it is frozen

    def _set_up(
        self,
        initial_state: PyTree,
        times: ArrayLike,
        t0: ArrayLike,
        observe: Callable[[PyTree, PyTree], ArrayLike] | None,
        reset: Callable[[PyTree], PyTree] | None,
    ) -> None:
        times, t0 = as_vector(times, "times"), as_number(t0, "t0")
        if times.size == 0 or times.min() < t0:
            raise ValueError(f"times must hold one or more times from t0 = {t0} on, got {times}")
        self.times, self.t0 = on_device(times), on_device(t0)
        self.observation, self.kinds = StateObservation(observe), None
        self.reset = optional_function(reset, "reset")
        start = jax.tree_util.Partial(_drawn_start, initial_state)
        self.initial_state = Function(start, "initial_state")

    @abc.abstractmethod
    def schedule(self, steps: int | None) -> Schedule:
        """Return the moves, with this many steps over the whole span if the model has any."""

    @abc.abstractmethod
    def moved(
        self, key: jax.Array, schedule: Schedule, move: jax.Array, particles: PyTree, u: PyTree
    ) -> PyTree:
        """Return the particles after the move with this number."""

    @abc.abstractmethod
    def _widened(self, start: PyTree, u: PyTree) -> PyTree:
        """Convert an initial state to the types that the state has later."""

    @abc.abstractmethod
    def _with_frozen_dynamics(self, u: PyTree) -> Self: ...

    def frozen(self, u: PyTree) -> Self:
        """Return the model as it behaves now, for unknowns shaped like u."""
        start = self.initial_state.frozen(as_key(0), u)
        like = jax.eval_shape(
            lambda u: self._widened(jax.tree.map(jnp.asarray, start(as_key(0), u)), u), u
        )
        observation = self.observation.frozen(like, u, len(self.times))
        leaves, structure = jax.tree.flatten(like)
        kinds = tuple((x.shape, x.dtype) for x in leaves), structure
        model = replaced(self, initial_state=start, observation=observation, kinds=kinds)
        model = replaced(model, reset=frozen(self.reset, like))
        return model._with_frozen_dynamics(u)

    @property
    def state_type(self) -> PyTree:
        """The shapes and types of one state of a frozen model."""
        return self.kinds[1].unflatten(jax.ShapeDtypeStruct(*kind) for kind in self.kinds[0])

    @property
    def order(self) -> np.ndarray:
        """The numbers of the times, from the earliest to the latest."""
        return np.argsort(np.asarray(self.times), kind="stable")

    @property
    def nodes(self) -> np.ndarray:
        """The initial time, and then the sorted times."""
        return np.append(self.t0, np.sort(np.asarray(self.times))).astype(float)

    def started(self, key: jax.Array, u: PyTree, count: int) -> PyTree:
        """Draw so many particles at the initial time."""
        like = self.state_type

        def one(key: jax.Array) -> PyTree:
            return packed(conformed(self.initial_state(key, u), like, "initial_state"))

        return jax.vmap(one)(neighbours(key, count))

    def advanced(
        self, key: jax.Array, schedule: Schedule, k: jax.Array, particles: PyTree, u: PyTree
    ) -> PyTree:
        """Take the particles on to the k-th observation in time."""

        def move(number: jax.Array, particles: PyTree) -> PyTree:
            return self.moved(folded_in(key, number), schedule, number, particles, u)

        def reset(particle: PyTree) -> PyTree:
            state = value_at(self.reset, unpacked(particle, self.state_type))
            return packed(conformed(state, self.state_type, "reset"))

        if self.reset is not None:  # data of one time all see the state before it
            is_due = (k > 0) & (schedule.bounds[k + 1] > schedule.bounds[k])
            both = zip(jax.vmap(reset)(particles), particles)
            particles = [jnp.where(is_due, new, old) for new, old in both]
        if schedule.is_regular:
            return move(k, particles)
        return jax.lax.fori_loop(schedule.bounds[k], schedule.bounds[k + 1], move, particles)

    def simulate(
        self, u: PyTree, *, key: KeyLike, steps: int | None = None, paths: int | None = None
    ) -> PyTree:
        """Draw the observed path without noise, as (times, ...), or so many as (paths, times, ...).

        `steps` is as for `particle_filter`.
        """
        u, count = as_unknown(u), as_count(1 if paths is None else paths, "paths")
        model, schedule, order = self.frozen(u), self.schedule(steps), self.order
        require_memory(2 * count * (len(order) + 2**schedule.halvings), f"{count} paths")
        drawn = _simulated(model, schedule, order, as_key(key), u, count)
        return jax.tree.map(lambda x: x[0], drawn) if paths is None else drawn


@functools.partial(jax.jit, static_argnames="count")
def _simulated(
    model: StochasticModel,
    schedule: Schedule,
    order: jax.Array,
    key: jax.Array,
    u: PyTree,
    count: int,
) -> PyTree:
    start_key, key, like = folded_in(key, 0), folded_in(key, 1), model.state_type

    def step(particles: PyTree, k: jax.Array) -> tuple[PyTree, PyTree]:
        particles = model.advanced(key, schedule, k, particles, u)
        observed = jax.vmap(lambda x: model.observation(unpacked(x, like), order[k], u))
        return particles, observed(particles)

    rows = jax.lax.scan(step, model.started(start_key, u, count), jnp.arange(len(order)))[1]
    return jax.tree.map(lambda x: x[jnp.argsort(order)].swapaxes(0, 1), rows)


def _drawn_start(initial_state: Any, key: jax.Array, u: PyTree) -> PyTree:
    def is_law(part: object) -> bool:
        return isinstance(part, dist.Distribution)

    is_function = callable(initial_state) and not is_law(initial_state)
    parts, structure = jax.tree.flatten(
        initial_state(u) if is_function else initial_state, is_leaf=is_law
    )
    drawn = (quickly(x.sample, folded_in(key, i)) if is_law(x) else x for i, x in enumerate(parts))
    return as_arrays(jax.tree.unflatten(structure, drawn), "initial_state")


def as_arrays(state: PyTree, name: str) -> PyTree:
    """Convert a state to real arrays. Whole numbers stay whole."""

    def convert(leaf: ArrayLike) -> jax.Array:
        with contextlib.suppress(TypeError, ValueError):
            if (array := jnp.asarray(leaf)).dtype.kind in "biuf":
                return array.astype({"b": bool, "f": float}.get(array.dtype.kind, int))
        raise ValueError(f"{name} must give real numbers, got {leaf!r}")

    return as_state(state, convert)


def conformed(value: PyTree, like: PyTree, name: str) -> PyTree:
    """Give what a user's function returned the types of the state, or say how it differs."""
    value = as_arrays(value, name)
    got, wanted = (jax.tree.map(lambda x: x.shape, tree) for tree in (value, like))
    if got != wanted:
        raise ValueError(f"{name} must return the state's shape {wanted}, got {got}")
    return jax.tree.map(lambda x, kind: x.astype(kind.dtype), value, like)


def is_separate(state: PyTree) -> bool:
    """Say whether each entry of such a state is an array of its own over the particles."""
    return tree_size(state) <= MOST_SCALARISED_STATE_COMPONENTS


def packed(state: PyTree) -> list[jax.Array]:
    """Return one state as a particle."""
    leaves = jax.tree.leaves(state)
    if not is_separate(state):
        return leaves
    return [x[index] for x in leaves for index in np.ndindex(x.shape)]


def unpacked(particle: list[jax.Array], like: PyTree) -> PyTree:
    """Invert `packed`."""
    kinds, structure = jax.tree.flatten(like)
    if not is_separate(like):
        return jax.tree.unflatten(structure, particle)
    entries = iter(particle)
    leaves = [jnp.stack([next(entries) for _ in range(x.size)]).reshape(x.shape) for x in kinds]
    return jax.tree.unflatten(structure, leaves)
