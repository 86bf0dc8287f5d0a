"""Run chains through warm-up and sampling, a compiled block at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._batch.engine import map_chunks
from .._batch.workers import on_cpu
from .._model.problem import InverseProblem
from .._optimise.roots import DenseRoot
from .chain import Chain, advance, first_log_step
from .frames import Frames
from .kernel import Kernel

_MOST_RECORDS, _MOST_NUMBERS = 500, 2**21  # in a block of one chain
_WARMUP_SHARES = (0.2, 0.4, 0.4)


class Tally(NamedTuple):
    """Sums over the transitions of a block, and its last white point of failure or NaN."""

    acceptance: Any
    divergences: Any
    evaluations: Any
    failures: Any
    failed_at: Any


class Trace(NamedTuple):
    """A block of records, as (chain, draw, ...), and each chain's tally."""

    labels: Any
    points: Any
    tally: Tally


class _Block(NamedTuple):
    """`count` records of `thin` transitions each, numbered from `first`."""

    first: Any
    count: Any
    thin: Any
    adapting: Any


class Chains:
    """Chains from given starts. `run` continues them."""

    def __init__(
        self,
        problem: Any,
        frames: Frames,
        kernel: Kernel,
        labels: np.ndarray,
        points: np.ndarray,
        generator: np.random.Generator,
    ):
        self.problem, self.kernel, self.generator = problem, kernel, generator
        log_steps = np.full(len(points), first_log_step(kernel, points.shape[1]))
        self._restart(frames, labels, points, log_steps)

    def _restart(self, frames: Frames, labels: Any, points: Any, log_steps: np.ndarray) -> None:
        xs = np.array([frames.to_local(label, w) for label, w in zip(labels, points)])
        self.frames, self.shared = frames, jax.device_put((self.problem, frames, self.kernel))
        self.keys = self.generator.integers(2**32, size=(len(points), 2), dtype=np.uint32)
        seeds = self.generator.integers(2**31, size=len(points))
        state = self.kernel.unseen(xs)
        if type(self.kernel).memory is not Kernel.memory:
            state = state._replace(memory=map_chunks(_memories, self.shared, seeds, len(seeds)))
        self.chains, self.done = Chain.starting(labels, state, log_steps), 0
        self._advance(1, 1, False)  # only evaluates the starts

    def warm_up(self, length: int, bar: Any, retune: Any = None) -> None:
        """Adapt the steps, in stages.

        Between stages, dense Laplace frames are refitted, and `retune(self, points)` may give
        another kernel. Of a hierarchical problem's points it gets only the hyperparameters.
        """
        refits = self.kernel.preconditioned and self.frames.is_dense
        shares = np.cumsum([0, *_WARMUP_SHARES]) if refits or retune else np.arange(2)
        stages = [n for n in np.diff(np.round(length * shares)).astype(int) if n]
        watched = (self.problem.prior.hyperparameters or self.problem.prior).dimension
        for stage, steps in enumerate(stages, 1):
            width = watched * (stage < len(stages))
            blocks = [
                (trace.labels, trace.points[..., :width].copy())
                for trace in self.run(steps, 1, bar, adapting=True)
            ]
            if not width:
                return
            labels, points = (np.hstack(parts)[:, steps // 5 :] for parts in zip(*blocks))
            frames = self.frames.refitted(labels, points) if refits else self.frames
            if retune is not None:
                self.kernel = retune(self, points.reshape(-1, width))
            label, x = self.chains.label, self.chains.state.x
            ends = np.array([self.frames.to_white(*each) for each in zip(label, x)])
            self._restart(frames, label, ends, self.chains.log_step)

    def run(self, draws: int, thin: int, bar: Any, adapting: bool = False) -> Iterator[Trace]:
        most = max(1, _block_length(self.problem.prior.dimension) // max(1, thin // 20))
        for first in range(0, draws, most):
            count = min(most, draws - first)
            trace = self._advance(count, thin, adapting)
            bar.update(len(self.keys) * count * thin)
            yield trace._replace(labels=trace.labels[:, :count], points=trace.points[:, :count])

    @property
    def step_size(self) -> np.ndarray:
        return np.minimum(np.exp(self.chains.log_step), self.kernel.longest_step)

    def _advance(self, count: int, thin: int, adapting: bool) -> Trace:
        """A CPU gives each chain a thread; an accelerator runs them side by side."""
        block = jax.tree.map(np.asarray, _Block(self.done, count, thin, adapting))
        self.done += count * thin
        rows, size = (self.keys, self.chains), 1 if on_cpu() else len(self.keys)
        self.chains, trace = map_chunks(_run_block, (*self.shared, block), rows, size)
        return trace


def compile_chains(problem: InverseProblem, kernel: Kernel, chains: int) -> None:
    """Compile the program for one dense frame."""
    size, count = problem.prior.dimension, 1 if on_cpu() else chains
    frames = Frames.around(np.zeros((1, size)), [DenseRoot(np.eye(size))], [0])
    starts = np.zeros(count, int), np.zeros((count, size))
    Chains(problem, frames, kernel, *starts, np.random.default_rng(0))


def _block_length(dimension: int) -> int:
    return int(np.clip(_MOST_NUMBERS // dimension, 1, _MOST_RECORDS))


def _stored(memory: Any) -> Any:
    """Keys as raw words, which the host can hold."""
    return jax.tree.map(lambda x: jax.random.key_data(x) if _is_key(x) else x, memory)


def _is_key(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


@jax.jit
def _memories(shared: Any, seeds: jax.Array) -> Any:
    problem, _, kernel = shared
    return _stored(jax.lax.map(lambda seed: kernel.memory(problem, jax.random.key(seed)), seeds))


def _with_memory(chain: Chain, memory: Any) -> Chain:
    return chain._replace(state=chain.state._replace(memory=memory))


@jax.jit
def _run_block(shared: Any, rows: Any) -> tuple[Chain, Trace]:
    problem, frames, kernel, block = shared

    def run(key: jax.Array, chain: Chain) -> tuple[Chain, Trace]:
        key, x = jax.random.wrap_key_data(key, impl="threefry2x32"), chain.state.x

        like = jax.eval_shape(kernel.memory, problem, key)
        memory = jax.tree.map(
            lambda x, kind: jax.random.wrap_key_data(x) if _is_key(kind) else x,
            chain.state.memory,
            like,
        )
        chain = _with_memory(chain, memory)

        def transition(number: Any, loop: Any) -> Any:
            chain, tally, failed_label = loop
            step_key = jax.random.fold_in(key, block.first + number)
            moved, info = advance(problem, frames, kernel, step_key, chain, block.adapting)
            failed = ~jnp.isnan(info.failed_at[0])
            sums = map(jnp.add, tally, (*info[:3], failed))
            tally = Tally(*sums, jnp.where(failed, info.failed_at, tally.failed_at))  # type: ignore
            return moved, tally, jnp.where(failed, chain.label, failed_label)

        def record(i: Any, loop: Any) -> Any:
            inner, labels, points = loop
            inner = jax.lax.fori_loop(i * block.thin, (i + 1) * block.thin, transition, inner)
            label, x = inner[0].label, inner[0].state.x
            return inner, labels.at[i].set(label), points.at[i].set(frames.to_white(label, x))

        length, none = _block_length(len(x)), jnp.zeros((), int)
        inner = chain, Tally(jnp.zeros((), float), none, none, none, jnp.nan * x), chain.label
        empty = jnp.zeros(length, chain.label.dtype), jnp.zeros((length, len(x)))
        (chain, tally, label), *records = jax.lax.fori_loop(0, block.count, record, (inner, *empty))
        tally = tally._replace(failed_at=frames.to_white(label, tally.failed_at))
        return _with_memory(chain, _stored(chain.state.memory)), Trace(
            records[0], records[1], tally
        )

    if len(rows[0]) > 1:
        return jax.vmap(run)(*rows)
    return jax.tree.map(lambda part: part[None], run(*jax.tree.map(lambda part: part[0], rows)))
