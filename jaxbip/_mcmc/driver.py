"""Run chains through warm-up and sampling, a compiled block at a time."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpyro.infer import hmc_util

from .._batch.engine import map_chunks
from .._batch.workers import on_cpu
from .._model.problem import InverseProblem
from .frames import Frames
from .nuts import Info, State, jump_transition, nuts_transition

_BLOCK = 200
_WARMUP_SHARES = (0.2, 0.4, 0.4)


class Trace(NamedTuple):
    """Arrays of shape (chain, draw, ...)."""

    labels: Any
    points: Any
    info: Info


class _Chain(NamedTuple):
    key: Any  # as raw words
    state: State
    averaging: Any  # NumPyro's dual averaging of the log step size


class _Block(NamedTuple):
    """`count` transitions of a stage from `first` on. Number zero only evaluates the start."""

    first: Any
    count: Any
    adapting: Any
    target_acceptance: Any


def run_chains(
    problem: InverseProblem,
    frames: Frames,
    labels: np.ndarray,
    points: np.ndarray,
    generator: np.random.Generator,
    warmup: int,
    draws: int,
    target_acceptance: float,
    bar: Any,
) -> Trace:
    """Sample from the given starts. Each stage of warm-up but the last refits the frames."""
    log_steps = np.full(len(points), math.log(0.8 * points.shape[1] ** -0.25))
    stages = np.diff(np.round(warmup * np.cumsum([0, *_WARMUP_SHARES]))).astype(int)
    for stage, length in enumerate([*stages, draws]):
        if length == 0:
            continue
        chains, blocks = _new_chains(frames, labels, points, log_steps, generator), []
        for first in range(0, length + 1, _BLOCK):
            count = min(_BLOCK, length + 1 - first)
            block = _Block(first, count, stage < len(stages), target_acceptance)
            chains, trace = _advance(problem, frames, block, chains)
            blocks.append(jax.tree.map(lambda part, count=count: part[:, :count], trace))
            bar.update(len(points) * (count - (first == 0)))
        trace = jax.tree.map(lambda *parts: np.concatenate(parts, axis=1)[:, 1:], *blocks)
        labels, points, log_steps = trace.labels[:, -1], trace.points[:, -1], chains.averaging[1]
        if stage < len(stages) - 1:
            frames = frames.refitted(trace.labels[:, length // 5 :], trace.points[:, length // 5 :])
    return trace


def compile_chains(problem: InverseProblem, chains: int) -> None:
    """Compile the program that `run_chains` needs for a posterior with one mode."""
    size, count = problem.prior.dimension, 1 if on_cpu() else chains
    frames = Frames.around(np.zeros((1, size)), np.eye(size)[None], np.zeros(1))
    starts = np.zeros(count, int), np.zeros((count, size)), np.zeros(count)
    idle = _new_chains(frames, *starts, np.random.default_rng(0))
    _advance(problem, frames, _Block(0, 0, False, 0.8), idle)


def _new_chains(
    frames: Frames, labels: np.ndarray, points: np.ndarray, log_steps: np.ndarray, generator: Any
) -> _Chain:
    xs = np.einsum("cij,cj->ci", frames.inverses[labels], points - frames.centres[labels])
    keys = generator.integers(2**32, size=(len(points), 2), dtype=np.uint32)
    averaging = (log_steps, log_steps, 0 * log_steps, np.zeros(len(points), int), log_steps)
    return _Chain(keys, State.unseen(labels, xs), averaging)


def _advance(problem: InverseProblem, frames: Frames, block: _Block, chains: _Chain) -> Any:
    """A CPU gives each chain a thread; an accelerator runs them side by side."""
    shared = (problem, frames, jax.tree.map(np.asarray, block))
    return map_chunks(_run_block, shared, chains, 1 if on_cpu() else len(chains.key))


@jax.jit
def _run_block(shared: Any, chains: _Chain) -> tuple[_Chain, Trace]:
    problem, frames, block = shared
    _, average = hmc_util.dual_averaging()

    def transition(number: Any, chain: _Chain) -> tuple[_Chain, Trace]:
        key = jax.random.fold_in(jax.random.wrap_key_data(chain.key, impl="threefry2x32"), number)
        latest, settled = chain.averaging[:2]
        step_size = jnp.exp(jnp.where(block.adapting, latest, settled))
        jumps = len(frames.centres) > 1
        key, jump_key = jax.random.split(key) if jumps else (key, key)
        state, info = nuts_transition(problem, frames, key, chain.state, step_size)
        if jumps:
            state = jump_transition(problem, frames, jump_key, state)
        averaged = average(block.target_acceptance - info.acceptance, chain.averaging)
        averaged = optax.tree.where(block.adapting & (number > 0), averaged, chain.averaging)
        record = Trace(state.label, frames.to_white(state.label, state.x), info)
        return _Chain(chain.key, state, averaged), record

    def run(chain: _Chain) -> tuple[_Chain, Trace]:
        state = chain.state
        row = Trace(
            state.label, state.x, Info(state.energy, jnp.array(False), state.label, state.x)
        )
        empty = jax.tree.map(lambda part: jnp.zeros((_BLOCK, *part.shape), part.dtype), row)

        def step(i: Any, loop: Any) -> Any:
            chain, record = transition(block.first + i, loop[0])
            return chain, jax.tree.map(lambda rows, row: rows.at[i].set(row), loop[1], record)

        return jax.lax.fori_loop(0, block.count, step, (chain, empty))

    if len(chains.key) > 1:
        return jax.vmap(run)(chains)
    return jax.tree.map(lambda part: part[None], run(jax.tree.map(lambda part: part[0], chains)))
