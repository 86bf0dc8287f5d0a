"""Run chains through warm-up and sampling, a compiled block at a time."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import hmc_util

from .._batch.workers import on_cpu, run_all
from .._core.inputs import child_key, float_dtype
from .._model.problem import InverseProblem
from .frames import Frames
from .nuts import Info, State, jump_transition, nuts_transition

_BLOCK = 100
_WARMUP_SHARES = (0.2, 0.4, 0.4)


class Trace(NamedTuple):
    """Arrays of shape (chain, draw, ...)."""

    labels: Any
    points: Any
    info: Info


class _Tuning(NamedTuple):
    averaging: Any  # NumPyro's dual averaging of the log step size
    adapting: Any
    target: Any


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
    dtype = float_dtype()
    log_steps = np.full(len(points), math.log(0.8 * points.shape[1] ** -0.25), dtype)
    stages = np.diff(np.round(warmup * np.cumsum([0, *_WARMUP_SHARES]))).astype(int)
    for stage, length in enumerate([*stages, draws]):
        if length == 0:
            continue
        adapting = stage < len(stages)
        xs = np.einsum("cij,cj->ci", frames.inverses[labels], points - frames.centres[labels])
        chains = [
            (
                child_key(generator),
                State.unseen(np.int32(label), x.astype(dtype)),
                _Tuning(
                    _averaging_from(log_step), np.bool_(adapting), dtype.type(target_acceptance)
                ),
            )
            for label, x, log_step in zip(labels, xs, log_steps)
        ]
        trace, log_steps = _run_stage(jax.device_put((problem, frames)), chains, length, bar)
        labels, points = trace.labels[:, -1], trace.points[:, -1]
        if stage < len(stages) - 1:
            frames = frames.refitted(trace.labels[:, length // 5 :], trace.points[:, length // 5 :])
    return trace


def _averaging_from(log_step: Any) -> Any:
    count = np.zeros((), jax.dtypes.canonicalize_dtype(int))
    return (log_step, log_step, 0 * log_step, count, log_step)


def _run_stage(shared: Any, chains: list[Any], length: int, bar: Any) -> tuple[Trace, np.ndarray]:
    """A CPU gives each chain a thread; an accelerator runs them side by side."""
    groups = [[chain] for chain in chains] if on_cpu() else [chains]

    def run(group: list[Any]) -> Any:
        keys, states, tunings = zip(*group)
        carry = jax.tree.map(lambda *parts: np.stack(parts), *zip(states, tunings))
        key_data = np.stack([jax.random.key_data(key) for key in keys])
        blocks = []
        for first in range(0, length + 1, _BLOCK):  # transition zero only evaluates the start
            count = min(_BLOCK, length + 1 - first)
            # On the host, every call has the same types, and so the same program.
            carry, block = jax.device_get(_run_block(shared, key_data, carry, first, count))
            blocks.append(jax.tree.map(lambda part, n=count: part[:, :n], block))
            bar.update(len(group) * (count - (first == 0)))
        trace = jax.tree.map(lambda *parts: np.concatenate(parts, axis=1)[:, 1:], *blocks)
        return trace, carry[1].averaging[1]

    return jax.tree.map(lambda *parts: np.concatenate(parts), *run_all(run, groups))


@jax.jit
def _run_block(shared: Any, key_data: jax.Array, carry: Any, first: Any, count: Any) -> Any:
    problem, frames = shared
    _, average = hmc_util.dual_averaging()

    def transition(key: jax.Array, number: Any, state: State, tuning: _Tuning) -> Any:
        key = jax.random.fold_in(key, number)
        log_step = jnp.where(tuning.adapting, *tuning.averaging[:2])
        jumps = len(frames.centres) > 1
        key, jump_key = jax.random.split(key) if jumps else (key, key)
        state, info = nuts_transition(problem, frames, key, state, jnp.exp(log_step))
        if jumps:
            state = jump_transition(problem, frames, jump_key, state)
        averaged = average(tuning.target - info.acceptance, tuning.averaging)
        adapts = tuning.adapting & (number > 0)
        averaged = jax.tree.map(
            lambda new, old: jnp.where(adapts, new, old), averaged, tuning.averaging
        )
        record = Trace(state.label, frames.to_white(state.label, state.x), info)
        return (state, tuning._replace(averaging=averaged)), record

    def chain(key_data: jax.Array, carry: Any) -> Any:
        key, state = jax.random.wrap_key_data(key_data), carry[0]
        info = Info(state.energy, jnp.array(False), jnp.zeros((), int), state.x)
        empty = jax.tree.map(
            lambda row: jnp.zeros((_BLOCK, *row.shape), row.dtype),
            Trace(state.label, state.x, info),
        )

        def step(i: Any, loop: Any) -> Any:
            carry, record = transition(key, first + i, *loop[0])
            return carry, jax.tree.map(lambda rows, row: rows.at[i].set(row), loop[1], record)

        return jax.lax.fori_loop(0, count, step, (carry, empty))

    if len(key_data) > 1:
        return jax.vmap(chain)(key_data, carry)
    result = chain(*jax.tree.map(lambda part: part[0], (key_data, carry)))
    return jax.tree.map(lambda part: part[None], result)
