"""Evaluate a function over rows, or over realisations x points, in chunks of one shape.

Short chunks are padded by repeating their last row, so that a program compiles once.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .._core.inputs import PyTree, float_dtype
from .memory import footprint_of, lanes_for, power_of_two_above, require_memory
from .workers import on_cpu, run_all

_CPU_ROWS = 64  # adaptive solves in a chunk wait for its slowest member
_CPU_POINTS = 256
_TILES_PER_TASK = 16


def row_count(rows: PyTree) -> int:
    return len(jax.tree.leaves(rows)[0])


def map_rows(function: Callable[[Any, Any], Any], shared: PyTree, rows: PyTree) -> PyTree:
    """`function(shared, row)` for every row, stacked on the host. Rows run side by side."""
    first = jax.tree.map(lambda leaf: leaf[0], rows)
    lanes = lanes_for(footprint_of(function, shared, first))
    return map_chunks(
        vectorised(function), shared, rows, min(lanes, _CPU_ROWS if on_cpu() else 4096)
    )


def map_chunks(
    program: Callable[[Any, Any], Any], shared: PyTree, rows: PyTree, size: int
) -> PyTree:
    """`program(shared, chunk)` over chunks of `size` rows, joined on the host."""
    count = row_count(rows)

    def work(start: int) -> PyTree:
        return jax.tree.map(np.asarray, program(shared, _chunk(rows, start, size)))

    pieces = run_all(work, range(0, count, size))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *pieces)


def map_table(
    realise: Callable[[Any, Any], Any],
    evaluate: Callable[[Any, Any, Any], jax.Array],
    shared: PyTree,
    rows: PyTree,
    columns: PyTree,
    footprint: int,
    bar: Any = None,
) -> np.ndarray:
    """The matrix of `evaluate(shared, realise(shared, row), column)`.

    `realise` runs once for many columns. `footprint` is the numbers that one entry holds.
    """
    height, width = row_count(rows), row_count(columns)
    require_memory(height * width, f"a table of {height} realisations x {width} points")
    lanes = lanes_for(footprint)
    tile_width = min(lanes, _CPU_POINTS if on_cpu() else 1024, power_of_two_above(width))
    tile_height = min(lanes // tile_width, power_of_two_above(height))
    if on_cpu():
        tile_height = min(tile_height, 256)  # each row holds its own noise
    table = np.empty((height, width), float_dtype())
    tiles = [
        (left, jax.device_put(_chunk(columns, left, tile_width)))
        for left in range(0, width, tile_width)
    ]

    def work(corner: tuple[int, int]) -> None:
        top, first_tile = corner
        noise = vectorised(realise)(shared, _chunk(rows, top, tile_height))
        for left, points in tiles[first_tile : first_tile + _TILES_PER_TASK]:
            target = table[top : top + tile_height, left : left + tile_width]
            values = np.asarray(_tiled(evaluate)(shared, noise, points))
            target[:] = values[: target.shape[0], : target.shape[1]]
            if bar is not None:
                bar.update(target.size)

    tops, firsts = range(0, height, tile_height), range(0, len(tiles), _TILES_PER_TASK)
    run_all(work, [(top, first) for top in tops for first in firsts])
    return table


def _chunk(rows: PyTree, start: int, size: int) -> PyTree:
    indices = np.arange(start, start + size)
    return jax.tree.map(lambda leaf: np.take(leaf, indices, axis=0, mode="clip"), rows)


@functools.cache
def vectorised(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return jax.jit(jax.vmap(jax.jit(function), (None, 0)))


@functools.cache
def _tiled(evaluate: Callable[[Any, Any, Any], jax.Array]) -> Callable[..., jax.Array]:
    options = {"xla_cpu_prefer_vector_width": 512} if on_cpu() else None
    tile = jax.vmap(jax.vmap(evaluate, (None, None, 0)), (None, 0, None))
    return jax.jit(tile, compiler_options=options)
