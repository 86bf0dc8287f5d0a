"""The subjects of a population side by side, each on its own frozen grid.

All take their k-th step together, whatever its time and length, so a batch needs only as many
steps as its busiest subject. The others end with steps of length zero.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._core.inputs import PyTree, on_device
from .._core.module import Module
from .._forward.ode.adjoint import states_with_adjoint
from .._forward.ode.dynamics import Dynamics
from .._forward.ode.frozen_grid import chosen_grid
from .._forward.ode.methods import Method, Scalar, State, as_method
from .._forward.ode.rewriting import rewritten_field
from .._forward.ode.times import Timeline, within
from .._problem.forward import FrozenGrid, GridModel, Solution
from .._runtime.devices import on_cpu
from .._runtime.resources import power_of_two_above

if TYPE_CHECKING:
    from .population import Population

_LEAST_CAPACITY = 32  # a CPU pads the steps to a power of two, so that grids share programs
_SPACING = 2  # of the subjects in a `FrozenGrid`, whose own nodes take up to half of that


class Lattice(Module):
    """The steps of all subjects. The last axis of each array runs over the subjects.

    Attributes:
        steps: for each step, its start, its length, the two ends of its window, and its dose.
        first_dose: the amount that is given at t0.
        reached: the number of steps before each observation.
        count: the number of steps of the busiest subject.
    """

    steps: tuple[jax.Array, ...]
    first_dose: jax.Array
    reached: jax.Array
    count: jax.Array
    method: Method = eqx.field(static=True)

    @classmethod
    def of(cls, population: "Population", grid: FrozenGrid, splits: int = 1) -> Self:
        """Step through the subjects' stops and a grid's nodes, with each gap cut in `splits`."""
        coded, (times, amounts) = np.array(grid.nodes), jax.device_get(population.doses)
        tables, first_doses, reached = [], [], []
        for i, timeline in enumerate(_timelines(population)):
            (leg,) = timeline.legs
            stops = leg.stops.astype(float)
            own = coded[slice(*np.searchsorted(coded, _SPACING * (i + np.arange(2))))]
            nodes = np.union1d(np.append(stops, 0), (own - _SPACING * i) * stops[-1])
            nodes = np.unique(np.linspace(nodes, np.append(nodes[1:], nodes[-1]), splits, False))
            doses, breaks = np.zeros(len(nodes)), leg.clock[leg.is_break]
            nearest = np.abs(times[i] - breaks[:, None]).argmin(axis=1)
            doses[np.searchsorted(nodes, stops[leg.is_break])] = amounts[i, nearest]
            following = np.searchsorted(stops, nodes, "right").clip(max=len(stops) - 1)
            lengths = np.diff(nodes, append=nodes[-1])
            columns = timeline.t0 + nodes, lengths, leg.windows[following], np.append(doses[1:], 0)
            tables.append(np.column_stack(columns))
            first_doses.append(doses[0])
            reached.append(np.searchsorted(nodes, stops[leg.observed_stop]))
        count = max(1, max(map(len, tables)) - 1)
        rows = np.arange(max(_LEAST_CAPACITY, power_of_two_above(count)) if on_cpu() else count)
        steps = np.stack([table.take(rows, axis=0, mode="clip").T for table in tables], axis=-1)
        arrays = tuple(steps), np.array(first_doses), np.transpose(reached), np.array(count)
        placed: PyTree = jax.tree.map(on_device, arrays)
        return cls(placed[0], placed[1], placed[2], placed[3], as_method(grid.method))


class FrozenPopulation(GridModel):
    """A population on a lattice, with a discrete adjoint. It locates no switch."""

    population: "Population"
    lattice: Lattice

    def solve(self, u: PyTree) -> Solution:
        population, lattice = self.population, self.lattice
        own = lattice.steps, lattice.first_dose, lattice.reached, population.observed_times.T
        predictions = jax.vmap(self._one, (0, -1))(population.parameters(u), own)
        return population.by_row(predictions), False

    def _one(self, p: PyTree, own: PyTree) -> jax.Array:
        (steps, first_dose, reached, times), subject = own, self.population.subject
        dynamics, method, t0 = Dynamics(subject.system, p), self.lattice.method, steps[0][0]
        z0, size = subject.dosed(t0, dynamics.z0, p, first_dose), len(steps[0])
        field = rewritten_field(dynamics.plain_field, t0, z0)

        def advance(k: jax.Array, z: State) -> State:
            start, length, low, high, amount = (
                jax.lax.dynamic_index_in_dim(x, k, keepdims=False, allow_negative_indices=False)
                for x in steps
            )

            def inside(t: Scalar, z: State) -> State:
                return field(within((low, high), t), z)

            z = method.step(inside, start, length, z)
            dose = rewritten_field(lambda t, z: subject.dosed(t, z, p, amount), t0, z0)
            return dose(start + length, z)

        # Subjects are observed after different numbers of steps, so all the states are kept.
        is_split = method.takes_scalars(z0.size, in_batch=True)
        numbers = jnp.minimum(jnp.arange(size + 1), self.lattice.count)
        states = states_with_adjoint(advance, tuple(z0) if is_split else z0, size, numbers)
        path = jax.tree.map(lambda rows: rows[reached], states)
        return subject.observed(times, jnp.stack(path, axis=1) if is_split else path, p)


def grid_of(
    population: "Population", points: PyTree, tolerance: float, stiff: bool
) -> FrozenGrid | None:
    """Choose each subject's steps for these values of its p, given as (point, subject, ...).

    A node that lies the share s of the way through the span of subject i is listed as 2 i + s, so
    that the union of two grids is again one. Stops are not listed.
    """
    coded, doses = [], jax.device_get(population.doses)
    for i, timeline in enumerate(_timelines(population)):
        system = population.subject.with_doses(doses[0][i], doses[1][i])
        own = jax.tree.map(lambda rows, i=i: rows[:, i], points)
        grid = chosen_grid(system, timeline, own, tolerance, stiff, compares=not stiff)
        if grid is None:
            return None
        if grid.method != "tsit5" and not stiff:  # all the subjects share one method
            return grid_of(population, points, tolerance, stiff=True)
        stops = timeline.legs[0].stops
        coded += (_SPACING * i + np.setdiff1d(grid.nodes, [0, *stops]) / stops[-1]).tolist()
    return FrozenGrid("rodas4" if stiff else "tsit5", coded)


def _timelines(population: "Population") -> Iterator[Timeline]:
    leaves, structure = jax.tree.flatten(jax.device_get(population.timelines))
    return (jax.tree.unflatten(structure, row) for row in zip(*leaves))
