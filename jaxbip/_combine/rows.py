"""Pytrees of one structure as a single pytree, in which the leaves that differ are stacked."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._core.inputs import PyTree, is_traced, on_device
from .._core.module import Module


class Rows(Module):
    """Stands for a leaf that differs between the trees. `values` has a row for each."""

    values: Any


class Sealed(Module):
    """A node whose `Rows` are its own, and not those of a tree that holds it."""


def stacked(trees: Sequence[PyTree]) -> PyTree:
    """Join trees of one structure. A leaf that is the same object in all of them is kept once."""

    def join(first: Any, *others: Any) -> Any:
        if all(other is first for other in others):
            return first
        if is_traced(first, others) or is_key(first):
            return Rows(jnp.stack([first, *others]))
        return Rows(on_device(np.stack(jax.device_get([first, *others]))))

    return jax.tree.map(join, *trees)


def row(tree: PyTree, number: int) -> PyTree:
    """Return one of the trees that were `stacked`."""

    def pick(values: Any) -> Any:
        if is_traced(values) or is_key(values):
            return values[number]
        return on_device(jax.device_get(values)[number])

    return _with_rows(pick, tree)


def shapes_of_a_row(tree: PyTree) -> PyTree:
    """Return one of the trees with only the shapes of the leaves that differ, at no cost."""
    return _with_rows(lambda values: jax.ShapeDtypeStruct(values.shape[1:], values.dtype), tree)


def mapped(function: Callable[..., PyTree], trees: tuple[PyTree, ...], in_turn: bool) -> PyTree:
    """Return `function(*trees)` for each row, along a first axis. It is traced once."""
    leaves, structure = jax.tree.flatten(trees, is_leaf=_is_rows)

    def call(rows: list[Any]) -> PyTree:
        own = [leaf if values is None else values for leaf, values in zip(leaves, rows)]
        return function(*jax.tree.unflatten(structure, own))

    rows = [leaf.values if _is_rows(leaf) else None for leaf in leaves]
    return jax.lax.map(call, rows) if in_turn else jax.vmap(call)(rows)


def transformed(function: Callable[..., PyTree], trees: tuple[PyTree, ...]) -> PyTree:
    """Return `function(*trees)` for each row as `stacked` trees. Shared leaves stay shared."""
    shared, found = set(map(id, jax.tree.leaves(trees))), []

    def moving(*own: PyTree) -> list[Any]:
        leaves, structure = jax.tree.flatten(function(*own))
        kept = [None if is_traced(x) and id(x) not in shared else x for x in leaves]
        found.append((kept, structure))
        return [leaf if same is None else None for leaf, same in zip(leaves, kept)]

    rows = mapped(moving, trees, in_turn=False)
    ((kept, structure),) = found
    return jax.tree.unflatten(structure, [Rows(y) if x is None else x for x, y in zip(kept, rows)])


def nodes_of(tree: PyTree, kind: type) -> list[Any]:
    """Return the outermost nodes of this class."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [leaf for leaf in leaves if isinstance(leaf, kind)]


def is_key(leaf: Any) -> bool:
    """Say whether a leaf is a random key, which NumPy cannot hold."""
    return jax.dtypes.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key)


def _is_rows(node: object) -> bool:
    return isinstance(node, Rows)


def _is_end(node: object) -> bool:
    return isinstance(node, Rows | Sealed)


def _with_rows(function: Callable[[Any], Any], tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: function(x.values) if _is_rows(x) else x, tree, is_leaf=_is_end)


class Pickled:
    """Unpickles as a `stacked` tree. A function is traced again on loading, for one row alone."""

    def __init__(self, tree: PyTree):
        self.tree = tree

    def __reduce__(self) -> tuple[Any, ...]:
        rows = [x if _is_rows(x) else None for x in jax.tree.leaves(self.tree, _is_end)]
        return _restacked, (row(self.tree, 0), rows)


def _restacked(first: PyTree, rows: list[Rows | None]) -> PyTree:
    leaves, structure = jax.tree.flatten(first, _is_end)
    own = [x if y is None else y for x, y in zip(leaves, rows, strict=True)]
    return jax.tree.unflatten(structure, own)
