"""One sketching matrix, stored or generated block by block."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from .._batch.memory import MOST_STORED
from .._core.inputs import PyTree
from .._core.module import Module
from .kinds import Kind


def _layout(kind: Kind, rows: int) -> tuple[int, int]:
    """The number of blocks, and their length."""
    count = max(1, math.ceil(rows / kind.longest_block))
    return count, math.ceil(rows / count)


def numbers_held(kind: Kind, rows: int) -> int:
    """The whole matrix if it is small enough to store, and otherwise one block."""
    count, length = _layout(kind, rows)
    whole = count * kind.numbers(length)
    return whole if whole <= MOST_STORED else kind.numbers(length)


class Sketch(Module):
    """Sigma, with `rows` rows. It is the same matrix whether or not it is stored."""

    kind: Kind
    key: jax.Array
    blocks: PyTree | None
    rows: int = eqx.field(static=True)

    def __init__(self, kind: Kind, rows: int, key: jax.Array, store: bool = True):
        self.kind, self.rows, self.key = kind, rows, key
        count, length = _layout(kind, rows)
        store = store and count * kind.numbers(length) <= MOST_STORED
        self.blocks = jax.lax.map(self._block, jnp.arange(count)) if store else None

    def _block(self, number: Any) -> PyTree:
        length = _layout(self.kind, self.rows)[1]
        return self.kind.draw(jax.random.fold_in(self.key, number), length)

    def __call__(self, x: jax.Array) -> jax.Array:
        """Sigma' x, along the first axis."""
        (count, length), columns = _layout(self.kind, self.rows), math.prod(x.shape[1:])
        parts = jnp.pad(x.reshape(self.rows, columns), ((0, count * length - self.rows), (0, 0)))

        def apply(number: Any, block: PyTree, part: jax.Array) -> jax.Array:
            return self.kind.apply(self._block(number) if block is None else block, part)

        if count == 1:
            total = apply(0, jax.tree.map(lambda leaf: leaf[0], self.blocks), parts)
        else:
            # Otherwise reverse mode would keep every block that was generated or unpacked.
            term = jax.checkpoint(apply, prevent_cse=False)
            total = jax.lax.scan(
                lambda total, each: (total + term(*each), None),
                jnp.zeros((self.kind.size, columns), x.dtype),
                (jnp.arange(count), self.blocks, parts.reshape(count, length, columns)),
            )[0]
        return total.reshape(self.kind.size, *x.shape[1:])
