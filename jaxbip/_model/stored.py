"""NumPyro distributions as pytrees that lose nothing."""

from typing import Any

import equinox as eqx
import jax
import numpyro.distributions as dist

from .._core.inputs import as_floats, on_device
from .._core.module import Module


class StoredDistribution(Module):
    """A distribution's attributes, with every parameter a floating-point array.

    NumPyro's own flattening drops attributes that a class did not declare, as users' subclasses
    seldom do, and keeps Python numbers, which would compile again for each value.
    """

    parameters: dict[str, Any]
    kind: type = eqx.field(static=True)
    settings: tuple[tuple[str, Any], ...] = eqx.field(static=True)

    def __init__(self, distribution: Any, name: str):
        def store(leaf: Any) -> Any:
            if _is_distribution(leaf):
                return StoredDistribution(leaf, name)
            return on_device(as_floats(leaf, name))

        def varies(value: Any) -> bool:
            leaves = jax.tree.leaves(value, is_leaf=_is_distribution)
            return any(_is_distribution(leaf) or eqx.is_inexact_array(leaf) for leaf in leaves)

        self.kind, declared = type(distribution), distribution.gather_pytree_data_fields()
        attributes = vars(distribution)
        self.parameters = {
            key: jax.tree.map(store, value, is_leaf=_is_distribution)
            for key, value in attributes.items()
            if key in declared or varies(value)
        }
        self.settings = tuple(item for item in attributes.items() if item[0] not in self.parameters)

    def restored(self) -> Any:
        distribution: Any = object.__new__(self.kind)
        parameters = jax.tree.map(
            lambda leaf: leaf.restored() if _is_stored(leaf) else leaf,
            self.parameters,
            is_leaf=_is_stored,
        )
        vars(distribution).update(self.settings, **parameters)
        return distribution


def _is_distribution(node: Any) -> bool:
    return isinstance(node, dist.Distribution)


def _is_stored(node: Any) -> bool:
    return isinstance(node, StoredDistribution)
