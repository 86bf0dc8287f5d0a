"""The unknowns of several parts as one u: their prior, and points from which to search."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._core.inputs import is_traced
from .._priors.blocks import Block
from .._priors.product import ProductPrior, same_prior
from .forms import array_form


def merged_prior(priors: Sequence[ProductPrior]) -> ProductPrior:
    """Merge priors by name. An array is called "u", and stays an array if all are arrays."""
    blocks: dict[str, Block] = {}
    owners: dict[str, int] = {}
    for number, prior in enumerate(priors):
        for name, block in prior.named(prior.blocks).items():
            owner = owners.setdefault(name, number)
            if (shared := _shared(blocks.get(name, block), block)) is None:
                raise ValueError(_clash(name, (owner, blocks[name]), (number, block)))
            blocks[name] = shared
    has_names = any(isinstance(prior.blocks, dict) for prior in priors)
    return ProductPrior(blocks if has_names else blocks["u"])


def _shared(a: Block, b: Block) -> Block | None:
    """The one law that both blocks are, or None if they differ."""
    if a is b:
        return a
    if not is_traced(a, b):
        return a if same_prior(a, b) else None
    if array_form(a) != array_form(b):
        return None
    pairs = [(x, y) for x, y in zip(*map(jax.tree.leaves, (a, b))) if x is not y]
    if not all(_may_be_equal(*pair) for pair in pairs):
        return None
    # Traced parameters cannot be compared now. Wherever they differ, the prior has no density.
    return jax.tree.map(
        lambda x, y: jnp.where(x == y, x, jnp.nan) if is_traced(x) and x is not y else x, a, b
    )


def _may_be_equal(x: Any, y: Any) -> bool:
    if is_traced(x) and is_traced(y):
        return jnp.issubdtype(x.dtype, jnp.inexact)  # only those can be made NaN
    return not is_traced(x, y) and np.array_equal(x, y)


def _clash(name: str, *sides: tuple[int, Block]) -> str:
    first, second = (
        f"{getattr(block, 'family', type(block)).__name__} of shape {block.shape}"
        for _, block in sides
    )
    second = "one with other parameters" if first == second else f"a {second}"
    return (
        f"the shared unknown {name!r} must have one prior, but problems[{sides[0][0]}] gives it a "
        f"{first} and problems[{sides[1][0]}] {second}. Give both the same distribution, or "
        "use dict priors with different names for different unknowns"
    )


def joined_points(points: Sequence[Sequence[dict[str, Any]]]) -> list[dict[str, Any]]:
    """Return the points of every part, each completed from the first points of the other parts.

    A part's first point adds nothing new unless it shares a name with an earlier part.
    """
    firsts = {name: x for own in reversed(points) if own for name, x in own[0].items()}
    others = [p for own in points for p in own if any(x is not firsts[n] for n, x in p.items())]
    return [firsts | point for point in [{}, *others]] if firsts else []
