"""Which parts of a combined problem have one form, and so can share one compiled program.

Parts have one form if their pytrees, their shapes and the programs of their functions are equal.
Their arrays may differ, and so may the names of their unknowns, which are matched in sorted order.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from .._core.functions import Function
from .._core.inputs import PyTree, is_traced
from .._core.module import replaced
from .._core.traits import HasTraits
from .._forward.ode.adaptive import Integrator
from .._forward.ode.system import System
from .._problem.distribution_noise import DistributionObservations
from .._problem.law import Law
from .._problem.likelihood import Likelihood
from .programs import as_one_program, program_form
from .rows import Sealed, is_key, nodes_of


class Part(NamedTuple):
    """One experiment.

    Attributes:
        law: its approximation, or None if it is not random.
        written: the keys of the dict u that it takes, or None if it takes an array.
        names: what the combined problem calls each of those unknowns.
    """

    likelihood: Likelihood
    law: Law | None
    written: tuple[str, ...] | None
    names: tuple[str, ...]


def grouped(items: Sequence[Any], form: Callable[[Any], Hashable]) -> list[list[int]]:
    """Return the places of the items of each form, in the order of their first appearance."""
    groups: dict[Hashable, list[int]] = {}
    for place, item in enumerate(items):
        groups.setdefault(form(item), []).append(place)
    return list(groups.values())


def array_form(tree: PyTree) -> Hashable:
    """Return a value that is equal for trees whose arrays can be stacked."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple((kind.shape, kind.dtype) for kind in map(jax.typeof, leaves))


def part_form(part: Part, u: dict[str, Any]) -> Hashable:
    """Return a value that is equal for parts that can be `unified`, for unknowns shaped like u."""
    tree = _anonymous((part.likelihood, part.law))
    # Host code reads the names in u, and is too slow to gain from a shared program.
    traits = [node.traits for node in nodes_of(tree, HasTraits) + nodes_of(tree, Function)]
    if not all(each.traceable and each.gradient and not each.expensive for each in traits):
        return object()
    if nodes_of(tree, Sealed):
        return object()
    functions = nodes_of(tree, Function)
    programs = tuple(program_form(each) for each in functions if each.recording is not None)
    # Nothing is known of what a function that was never traced does with the names.
    names = part.written if len(programs) < len(functions) else part.written is None
    # Retries and tolerances then change one solver for all the parts.
    solvers = tuple(map(_contents, jax.tree.leaves(nodes_of(tree, Integrator))))
    rest = jax.tree.map(lambda x: None if _is_frozen(x) else x, tree, is_leaf=_is_frozen)
    return array_form(rest), programs, solvers, names, tuple(u[name].shape for name in part.names)


def unified(parts: Sequence[Part]) -> list[tuple[Likelihood, Law | None]]:
    """Give parts of one form one structure, in which equal leaves are the same object."""
    trees: list[PyTree] = [(part.likelihood, part.law) for part in parts]
    if len(trees) == 1:
        return trees
    trees = _across(list(map(_anonymous, trees)), _with_one_program, _is_frozen)
    return _across(trees, _with_one_copy, None)


def _across(
    trees: list[PyTree],
    change: Callable[[Sequence[Any]], Sequence[Any]],
    is_leaf: Callable[[Any], bool] | None,
) -> list[PyTree]:
    """Replace the leaves that stand at one place in all the trees by `change(leaves)`."""
    structure = jax.tree.structure(trees[0], is_leaf)
    columns = zip(*(jax.tree.leaves(tree, is_leaf) for tree in trees))
    changed = list(map(change, columns))
    return [
        jax.tree.unflatten(structure, [column[i] for column in changed]) for i in range(len(trees))
    ]


def _with_one_program(leaves: Sequence[Any]) -> Sequence[Any]:
    return as_one_program(leaves) if _is_frozen(leaves[0]) else leaves


def _with_one_copy(leaves: Sequence[Any]) -> Sequence[Any]:
    first = _contents(leaves[0])
    return [leaves[0]] * len(leaves) if all(_contents(x) == first for x in leaves) else leaves


def _contents(leaf: Any) -> Hashable:
    return id(leaf) if is_traced(leaf) or is_key(leaf) else np.asarray(leaf).tobytes()


def _anonymous(tree: PyTree) -> PyTree:
    """Drop what holds the names of the unknowns, and plays no part in an evaluation."""

    def without_names(node: Any) -> Any:
        if isinstance(node, System):
            return replaced(node, frozen_for=None)
        return replaced(node, noise=None) if isinstance(node, DistributionObservations) else node

    holders = System | DistributionObservations | Function
    return jax.tree.map(without_names, tree, is_leaf=lambda node: isinstance(node, holders))


def _is_frozen(node: object) -> bool:
    return isinstance(node, Function) and node.recording is not None
