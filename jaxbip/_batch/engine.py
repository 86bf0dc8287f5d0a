"""Evaluate a function over rows, or over realisations x points, in chunks of one shape.

Short chunks are padded by repeating their last row, so that a program compiles once.
"""

import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .._core.inputs import PyTree, float_dtype
from .devices import compiled, device_count, gathered, placed
from .memory import aligned_empty, lanes_for, power_of_two_above, require_memory, rows_for
from .programs import WORTH_A_CALL, profile_of
from .turns import taking_turns
from .workers import CORES, on_cpu, run_all

# Adaptive solves that run side by side wait for the slowest, so a CPU takes few at a time.
_CPU_ROWS, _ACCELERATOR_ROWS, _TILES_PER_CHUNK = 64, 1024, (4, 32)
_CPU_TILE, _ACCELERATOR_TILE = 256, 2**14  # in points
_TILES_PER_BLOCK = max(4, 64 // power_of_two_above(CORES))  # work for every core
_BLOCKS_PER_TASK = 16


def row_count(rows: PyTree) -> int:
    return len(jax.tree.leaves(rows)[0])


def map_rows(
    function: Callable[[Any, Any], Any], shared: PyTree, rows: PyTree, spread: bool = False
) -> PyTree:
    """`function(shared, row)` for every row, stacked on the host. Rows run side by side."""
    program, size = row_program(function, shared, rows)
    return map_chunks(program, shared, rows, size, spread)


def row_program(function: Callable[[Any, Any], Any], shared: PyTree, rows: PyTree) -> Any:
    """A compiled map of `function` over a chunk, and the size of chunk that suits it."""
    profile = profile_of(function, shared, jax.tree.map(lambda leaf: leaf[0], rows))
    lanes = min(lanes_for(profile.footprint), _CPU_ROWS if on_cpu() else _ACCELERATOR_ROWS)
    tiles = int(np.clip(WORTH_A_CALL / max(1, lanes * profile.work), *_TILES_PER_CHUNK))
    tiles = tiles if lanes > 1 else 1  # padding would repeat an expensive row
    # LAPACK gains nothing from a batch, and without one the cores need not take turns.
    apart = on_cpu() and profile.shares_threads(lanes)
    return _tilewise(function, 1 if apart else lanes), tiles * lanes


def map_chunks(
    program: Callable[[Any, Any], Any],
    shared: PyTree,
    rows: PyTree,
    size: int,
    spread: bool = False,
) -> PyTree:
    """`program(shared, chunk)` over chunks of `size` rows, joined on the host.

    With `spread`, each device takes a chunk. All hosts must then make this call, in one order.
    """
    count, lock = row_count(rows), threading.Lock()
    joined: list[PyTree] = []

    def store(start: int, piece: PyTree) -> None:
        with lock:
            if not joined:
                joined.append(
                    jax.tree.map(lambda x: aligned_empty((count, *x.shape[1:]), x.dtype), piece)
                )
        for target, part in zip(jax.tree.leaves(joined), jax.tree.leaves(piece)):
            target[start : start + size] = gathered(part)[: count - start]

    if spread and (devices := device_count()) > 1:
        size = devices * min(size, power_of_two_above(math.ceil(count / devices)))
        program, shared = compiled(program, (False, True)), placed(shared)
        for start in range(0, count, size):
            store(start, program(shared, placed(_chunk(rows, start, size), split=True)))
    else:
        each_chunk(program, shared, rows, size, store)
    return joined[0]


def each_chunk(
    program: Any, shared: PyTree, rows: PyTree, size: int, use: Callable[[int, PyTree], Any]
) -> list[Any]:
    """`use(first row, result)` for each chunk, whose result is on the device and may be padded."""

    run = taking_turns(program)

    def work(start: int) -> Any:
        return use(start, run(shared, _chunk(rows, start, size)))

    return run_all(work, range(0, row_count(rows), size))


def map_table(
    realise: Callable[[Any, Any], Any],
    evaluate: Callable[[Any, Any, Any], jax.Array],
    shared: PyTree,
    rows: PyTree,
    columns: PyTree,
    lanes: int,
    row_size: int = 1,
    bar: Any = None,
) -> np.ndarray:
    """The matrix of `evaluate(shared, realise(shared, row), column)`.

    A tile of at most `lanes` entries runs side by side, and one call of the compiled program
    works through a block of tiles. `realise` runs once for many blocks, and returns `row_size`
    numbers. The rows are spread over all devices.
    """
    height, width, devices = row_count(rows), row_count(columns), device_count()
    require_memory(height * width, f"a table of {height} realisations x {width} points")
    widest, own_height = _CPU_TILE if on_cpu() else _ACCELERATOR_TILE, math.ceil(height / devices)
    tile_width = _even_share(width, min(lanes, widest))
    most_rows = rows_for(row_size)
    tile_height = _even_share(own_height, min(lanes // tile_width, most_rows))
    across = _even_share(math.ceil(width / tile_width), min(_TILES_PER_BLOCK, widest // tile_width))
    down = _even_share(
        math.ceil(own_height / tile_height),
        max(1, min(_TILES_PER_BLOCK // across, most_rows) // tile_height),
    )
    block_height, block_width = devices * down * tile_height, across * tile_width
    options = {"xla_cpu_prefer_vector_width": 512} if on_cpu() else {}
    program = compiled(
        blockwise(evaluate, tile_height, tile_width), (False, True, False), **options
    )
    draw, shared = taking_turns(compiled(vectorised(realise), (False, True))), placed(shared)
    run = taking_turns(program)
    table = aligned_empty((height, width), float_dtype())
    lefts = range(0, width, block_width)
    blocks = [(left, placed(_chunk(columns, left, block_width))) for left in lefts]

    def work(corner: tuple[int, int]) -> None:
        top, first = corner
        noise = draw(shared, placed(_chunk(rows, top, block_height), split=True))
        for left, points in blocks[first : first + _BLOCKS_PER_TASK]:
            target = table[top : top + block_height, left : left + block_width]
            values = gathered(run(shared, noise, points))
            target[:] = values[: target.shape[0], : target.shape[1]]
            if bar is not None:
                bar.update(target.size)

    tops, firsts = range(0, height, block_height), range(0, len(blocks), _BLOCKS_PER_TASK)
    run_all(work, [(top, first) for top in tops for first in firsts], in_turn=devices > 1)
    return table


def _even_share(count: int, most: int) -> int:
    """A size of at most `most` that covers `count` with little padding, in whole SIMD vectors."""
    share = math.ceil(count / math.ceil(count / most))
    return share if share < 8 else min(most, 8 * math.ceil(share / 8))


def _chunk(rows: PyTree, start: int, size: int) -> PyTree:
    if start + size <= row_count(rows):
        return jax.tree.map(lambda leaf: np.asarray(leaf)[start : start + size], rows)
    indices = np.arange(start, start + size)
    return jax.tree.map(lambda leaf: np.take(leaf, indices, axis=0, mode="clip"), rows)


@functools.cache
def vectorised(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return jax.jit(jax.vmap(jax.jit(function), (None, 0)))


@functools.cache
def _tilewise(function: Callable[[Any, Any], Any], lanes: int) -> Callable[..., Any]:
    def chunk(shared: PyTree, rows: PyTree) -> PyTree:
        batch = lanes if lanes > 1 else None
        return jax.lax.map(lambda row: jax.jit(function)(shared, row), rows, batch_size=batch)

    return jax.jit(chunk)


@functools.cache
def blockwise(
    evaluate: Callable[[Any, Any, Any], jax.Array], tile_height: int, tile_width: int
) -> Callable[..., jax.Array]:
    def block(shared: PyTree, noises: PyTree, points: PyTree) -> jax.Array:
        def row(noise: PyTree) -> jax.Array:
            return jax.lax.map(lambda u: evaluate(shared, noise, u), points, batch_size=tile_width)

        return jax.lax.map(row, noises, batch_size=tile_height if tile_height > 1 else None)

    return block
