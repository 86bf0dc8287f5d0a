"""Many chains that share one step size and trajectory length, and stay on the device.

Each such chain is a lane. A CPU gives its cores a tile of lanes each, and an accelerator runs them
all at once. One call of the compiled program takes its lanes through a segment of transitions.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._core.inputs import PyTree, as_key
from .._core.randomness import folded_in
from .._problem.forward import GridModel
from .._problem.problem import InverseProblem, white_potential
from .._runtime.batch import chunk_of, row_count
from .._runtime.devices import compiled, device_count, gathered, on_cpu, placed
from .._runtime.programs import profile_of, with_lapack_lock
from .._runtime.resources import lanes_for, power_of_two_above
from .._runtime.workers import run_all
from .chain import Chain, advance
from .diagnostics import SEGMENT
from .frames import Density, Frames
from .kernels.leapfrog import Leapfrog

CPU_TILE = 32  # lanes; more gain nothing from the vector units, and leave the first-level cache
_MOST_LANES = 2**16  # on an accelerator; a large GPU runs a few times as many threads at once
_IDLE_NUMBERS = 2**20  # in all lanes; a kernel over fewer takes about as long as its launch


def gains_from_lanes(problem: InverseProblem) -> bool:
    """Say whether a tile of the model fits in the cache, and no lane would wait for another."""
    if problem.traits.expensive or not is_even(problem):
        return False
    profile = profile_of(white_potential, problem, np.zeros(problem.prior.dimension))
    return lanes_for(profile.footprint) >= CPU_TILE and not (on_cpu() and profile.factorised)


def is_even(problem: InverseProblem) -> bool:
    """Say whether the traced model does the same work at every point."""
    if isinstance(problem.forward, GridModel):  # its loops end with its grid
        return True
    return not profile_of(white_potential, problem, np.zeros(problem.prior.dimension)).branches


def lanes_per_chain(chains: int, draws: int, numbers: int) -> int:
    """How many lanes of so many numbers an accelerator has room for, up to a segment for each."""
    room = 1 if on_cpu() else min(_MOST_LANES, _IDLE_NUMBERS // numbers) // chains
    return max(1, min(room, power_of_two_above(math.ceil(draws / SEGMENT))))


class Position(NamedTuple):
    """Where each lane is: the label of its frame, its white point, and its energy in that frame."""

    label: PyTree
    point: PyTree
    energy: PyTree


class Tuning(NamedTuple):
    """What all lanes share: their frames, and the size and number of a trajectory's steps."""

    frames: Frames
    step_size: float
    steps: int


class Segment(NamedTuple):
    """What lanes drew, as (lane, draw, ...), with sums over the transitions behind each draw.

    `diverged_at` is the last white point at which each lane diverged, or NaN.
    """

    labels: PyTree
    points: PyTree
    acceptance: PyTree
    divergences: PyTree
    diverged_at: PyTree


class Lanes:
    """The keys of some lanes, split into the parts that one call runs: on a CPU, `tile` each.

    `program` stands in for `run_segment`, with the same arguments.
    """

    def __init__(
        self,
        density: Density,
        keys: np.ndarray,
        tile: int = CPU_TILE,
        program: Callable[..., PyTree] | None = None,
    ):
        self.density, self.count, devices = (
            placed(jax.device_put(density)),
            len(keys),
            device_count(),
        )
        self.size = tile if on_cpu() and devices == 1 else -(-self.count // devices) * devices
        self._keys = self.on_device(keys)
        options = {"xla_cpu_prefer_vector_width": 512} if on_cpu() else {}
        self._run = with_lapack_lock(compiled(program or run_segment, (False, True), **options))

    def on_device(self, rows: PyTree) -> list[PyTree]:
        """Split arrays with a row for each lane into parts."""
        starts = range(0, row_count(rows), self.size)
        return [placed(jax.device_put(chunk_of(rows, i, self.size)), split=True) for i in starts]

    def on_host(self, parts: list[PyTree], stride: int = 1) -> PyTree:
        """Join the rows of every `stride`-th lane. Only an undivided batch may have a stride."""
        parts = parts if stride == 1 else [jax.tree.map(lambda x: x[::stride], *parts)]
        rows = -(-self.count // stride)
        return jax.tree.map(lambda *x: np.concatenate(list(map(gathered, x)))[:rows], *parts)

    def advance(
        self, positions: list[Position], tuning: Tuning, number: int, thin: int = 1
    ) -> tuple[list[Position], list[Segment]]:
        """Run the segment with this number, on which its random numbers depend."""
        sizes = np.asarray(tuning.step_size, float), *map(np.int32, (tuning.steps, number, thin))
        shared = self.density, *placed(jax.device_put((tuning.frames, sizes)))
        ends = run_all(lambda rows: self._run(shared, rows), list(zip(self._keys, positions)))
        return [end[0] for end in ends], [end[1] for end in ends]


def run_segment(shared: PyTree, rows: tuple[jax.Array, Position]) -> tuple[Position, Segment]:
    """Take the lanes in `rows`, which also holds their raw keys, through one segment."""
    density, frames, (step_size, steps, number, thin) = shared

    def transition(i: jax.Array, key: jax.Array, lane: PyTree) -> PyTree:
        chain, acceptance, divergences, diverged_at = lane
        # The first transition only evaluates the start, so that the model is compiled once.
        kernel, key = Leapfrog(jnp.where(i == 0, 1, steps)), folded_in(key, i)
        moved, info = advance(density, frames, kernel, key, chain, False)
        at = frames.from_local(chain.label, info.failed_at)
        counts = acceptance + (i > 0) * info.acceptance, divergences + info.diverging
        return moved, *counts, jnp.where(info.diverging, at, diverged_at)

    def first(key: jax.Array, position: Position) -> PyTree:
        x = frames.to_local(position.label, position.point)
        chain = Chain.starting(Leapfrog(steps), position.label, x, None, jnp.log(step_size))
        return folded_in(as_key(key), number), chain, jnp.nan * x

    keys, chains, nowhere = jax.vmap(first)(*rows)

    def draw(carry: PyTree, j: jax.Array) -> PyTree:
        def each(i: jax.Array, lanes: PyTree) -> PyTree:
            return jax.vmap(transition, (None, 0, 0))(i, keys, lanes)

        lanes = carry[0], jnp.zeros(len(keys)), jnp.zeros(len(keys), jnp.int32), carry[1]
        chains, *counts, diverged_at = jax.lax.fori_loop(
            j * thin + (j > 0), (j + 1) * thin + 1, each, lanes
        )
        points = jax.vmap(frames.from_local)(chains.label, chains.state.x)
        return (chains, diverged_at), (chains.label, points, *counts)

    numbers = jnp.arange(SEGMENT, dtype=jnp.int32)
    (chains, diverged_at), draws = jax.lax.scan(draw, (chains, nowhere), numbers)
    end = Position(chains.label, draws[1][-1], chains.state.energy)
    return end, Segment._make([*(x.swapaxes(0, 1) for x in draws), diverged_at])
