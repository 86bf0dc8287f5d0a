"""The prior of a problem: independent blocks, with one vector w of white coordinates for all."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from .._core.functions import signature_of
from .._core.inputs import (
    SEEDS,
    Array,
    KeyLike,
    PyTree,
    as_floats,
    as_key,
    as_shape,
    is_traced,
    on_device,
    squeezed,
)
from .._core.module import Module
from .._runtime.batch import map_chunks, vectorised
from .blocks import Block, FixedBlock
from .distribution_block import DistributionBlock
from .distributions import unwrapped
from .frozen import FrozenPrior, needs_freezing
from .prior import Prior

PriorLike: TypeAlias = (
    "Prior | dist.Distribution | Mapping[str, Prior | dist.Distribution] | ProductPrior"
)

_SHORTEST_RUN = 8  # of like blocks that share a program; fewer compile quickly one by one
_MOST_ROWS = 1024  # in a chunk of `to_u_rows`: more saves calls, and wastes work on short batches
_MOST_CHUNK_ENTRIES = 2**20  # 8 MB of white coordinates, which bounds the memory of a chunk


class ProductPrior(Module):
    """A prior on u, an array or a dict of arrays, with flat, unconstrained white coordinates w.

    It is what `problem.prior` holds. For fields, normals and log-normals w is N(0, I). For others
    its density is `white_log_density`. The blocks of a dict are independent, and stand in w in the
    order of their sorted names.
    """

    blocks: Any  # one `Block`, or a dict of them

    def __init__(self, prior: PriorLike):
        if isinstance(prior, ProductPrior):
            self.blocks = prior.blocks
        elif isinstance(prior, Mapping):
            if not prior or not all(isinstance(name, str) for name in prior):
                raise ValueError(f"prior must have strings as its keys, got {list(prior)}")
            self.blocks = {
                name: _as_block(prior[name], f"prior[{name!r}]") for name in sorted(prior)
            }
        else:
            self.blocks = _as_block(prior, "prior")
        if not self.dimension:
            raise ValueError("prior must leave something unknown, got only Delta or empty arrays")

    def named(self, tree: PyTree) -> dict[str, Any]:
        """A value shaped like u as a dict; a lone array is called "u"."""
        return dict(tree) if isinstance(self.blocks, dict) else {"u": tree}

    def each(self, function: str | Callable[..., PyTree], *trees: PyTree) -> PyTree:
        """`function(block, ...)` for each block and its part of `trees`; or a method by name."""
        if isinstance(function, str):
            return self.each(lambda block, *args: getattr(block, function)(*args), *trees)
        if isinstance(self.blocks, dict):
            return {
                name: function(block, *(tree[name] for tree in trees))
                for name, block in self.blocks.items()
            }
        return function(self.blocks, *trees)

    def _total(self, function: str | Callable[..., jax.Array], w: jax.Array) -> Any:
        return sum(x if len(names) == 1 else x.sum() for names, x in self._in_runs(function, w))

    def _in_runs(
        self, function: str | Callable[..., jax.Array], w: jax.Array
    ) -> Iterator[tuple[list[str], jax.Array]]:
        """`function(block, its w)` by name. A long run of like blocks makes one call."""
        blocks, runs = self.named(self.blocks), []
        for _, run in itertools.groupby(blocks, lambda name: signature_of((blocks[name],))):
            names = list(run)
            runs += [names] if len(names) >= _SHORTEST_RUN else [[name] for name in names]

        def call(block: Block, w: jax.Array) -> jax.Array:
            return getattr(block, function)(w) if isinstance(function, str) else function(block, w)

        sizes = [len(names) * blocks[names[0]].size for names in runs]
        for names, piece in zip(runs, self._pieces(w, sizes)):
            if len(names) == 1:
                yield names, call(blocks[names[0]], piece)
            else:
                rows = jax.tree.map(lambda *x: jnp.stack(x), *(blocks[name] for name in names))
                yield names, jax.vmap(call)(rows, piece.reshape(len(names), blocks[names[0]].size))

    def _pieces(self, w: jax.Array, sizes: list[int]) -> list[jax.Array]:
        if jnp.shape(w) != (self.dimension,):
            raise ValueError(f"w must have shape ({self.dimension},), got {jnp.shape(w)}")
        return jnp.split(w, np.cumsum(sizes)[:-1])

    def _split(self, w: jax.Array) -> PyTree:
        pieces = iter(self._pieces(w, self._sizes))
        return self.each(lambda block: next(pieces))

    @property
    def _list(self) -> list[Block]:
        return list(self.named(self.blocks).values())

    @property
    def _sizes(self) -> list[int]:
        return [block.size for block in self._list]

    @property
    def dimension(self) -> int:
        """The length of w."""
        return sum(self._sizes)

    @property
    def is_gaussian(self) -> bool:
        """Whether w is standard normal and u is known to be an affine function of it."""
        return all(block.is_gaussian for block in self._list)

    @property
    def white_mask(self) -> np.ndarray:
        """Which coordinates of w are exactly standard normal."""
        return np.repeat([block.is_white for block in self._list], self._sizes)

    @property
    def hyperparameters(self) -> "ProductPrior | None":
        """The prior of the leading coordinates of w, if the rest of the prior depends on them."""
        return None

    @property
    def is_proper(self) -> bool:
        """Whether the density is known to integrate to one, and can be sampled."""
        return all(block.is_proper for block in self._list)

    @property
    def has_angles(self) -> bool:
        """Whether some of u lies on circles, which the white coordinates cut open."""
        return any(block.has_angles for block in self._list)

    def centred_at(self, u: PyTree) -> "ProductPrior":
        """The same law, in white coordinates that cut each circle opposite u."""
        return ProductPrior(self.each("centred_at", u))

    def numpyro_sample(self) -> PyTree:
        """u within a NumPyro model, from sites with the blocks' names or "u"."""
        sites = {name: b.numpyro_sample(name) for name, b in self.named(self.blocks).items()}
        return sites if isinstance(self.blocks, dict) else sites["u"]

    @property
    def template(self) -> PyTree:
        """The shapes and types of u, for tracing."""
        return self.each(lambda block: jax.ShapeDtypeStruct(block.shape, jnp.result_type(float)))

    def to_u(self, w: jax.Array) -> PyTree:
        """The unknown that has the white coordinates w."""
        u: dict[str, jax.Array] = {}
        for names, x in self._in_runs("to_u", w):
            u.update(zip(names, [x] if len(names) == 1 else jnp.unstack(x)))
        return u if isinstance(self.blocks, dict) else u["u"]

    def to_white(self, u: PyTree) -> jax.Array:
        """The inverse of `to_u`; NaN outside the support."""
        u = self.as_point(u)
        return self._joined(self.each("to_white", u), u)

    def _joined(self, pieces: PyTree, u: PyTree) -> jax.Array:
        w = jnp.concatenate(jax.tree.leaves(pieces))
        for block, value in zip(self._list, jax.tree.leaves(u)):
            if not block.size:  # it has no coordinate of its own to be NaN
                w = jnp.where(jnp.isfinite(block.log_prob(value)), w, jnp.nan)
        return w

    def converted(self, other: "ProductPrior", w: jax.Array) -> jax.Array:
        """`other.to_white(self.to_u(w))`, accurate also where u rounds to an end of its range."""
        return other._joined(self.each("converted", other.blocks, self._split(w)), self.to_u(w))

    def carried(self, other: "ProductPrior", w: jax.Array) -> jax.Array:
        """`other.to_white(self.to_u(w))`, for a prior that differs only in its parameters."""
        return jnp.concatenate(jax.tree.leaves(self.each("carried", other.blocks, self._split(w))))

    def resolved(self, w: jax.Array) -> jax.Array:
        """The nearest w whose u floating point can tell from an end of the support."""
        return jnp.concatenate(jax.tree.leaves(self.each("resolved", self._split(w))))

    def log_prob_at(self, w: jax.Array) -> jax.Array:
        """`log_prob(to_u(w))`, without inverting the map."""
        w = self.resolved(w)
        return self.white_log_density(w) - self.log_jacobian(w)

    def log_jacobian(self, w: jax.Array) -> jax.Array:
        """log |det du/dw|."""
        return self._total("log_jacobian", w)

    def log_jacobian_if(self, wanted: jax.Array | float, w: jax.Array) -> jax.Array:
        """`log_jacobian(w)` if `wanted`, which may be traced, is one, and zero if it is zero."""
        return self._total(lambda block, w: block.log_jacobian_if(wanted, w), w)

    def log_jacobian_gradient(self, w: jax.Array) -> jax.Array:
        """The gradient of `log_jacobian`, with zeros where w is standard normal or it has none."""

        def term(block: Block, w: jax.Array) -> jax.Array:
            return jnp.zeros(()) if block.is_white else block.log_jacobian_if(1.0, w)

        return jax.grad(lambda w: self._total(term, w))(w)

    def require_density(self, purpose: str) -> None:
        """Raise unless the density of u itself, which `purpose` needs, can be evaluated."""
        self.each(lambda block: block.require_density(purpose))

    def require_proper(self, purpose: str) -> None:
        """Raise unless the prior can be sampled. The message starts with `purpose`."""
        self.each(lambda block: block.require_proper(purpose))

    def white_log_density(self, w: jax.Array) -> jax.Array:
        """The normalised log density of w."""
        return self._total("white_log_density", w)

    def variance(self, w: jax.Array, spread: jax.Array) -> PyTree:
        """The variances of u, to first order, when w has independent errors of sd `spread`."""
        return self.each("variance", self._split(w), self._split(spread))

    def log_prob(self, u: PyTree) -> jax.Array:
        """The log density of u, and -inf outside the support."""
        terms: Any = jax.tree.leaves(self.each("log_prob", self.as_point(u)))
        return sum(terms[1:], terms[0])

    def sample(self, key: KeyLike, shape: int | Sequence[int] = ()) -> PyTree:
        """Independent draws of u, along leading axes of the given shape."""
        shape = as_shape(shape, "shape")
        keys = iter(jax.random.split(as_key(key), len(self._list)))
        return self.each(lambda block: block.sample(next(keys), shape))

    def white_draws(self, generator: np.random.Generator, count: int) -> np.ndarray:
        """Prior draws of w on the host. Blocks that cannot be sampled get standard normals."""
        columns = []
        for block, size in zip(self._list, self._sizes):
            draws = generator.standard_normal((count, size))
            if not block.is_white:
                seed = generator.integers(SEEDS)
                sampled = jax.device_get(_compiled_white_draws(block, seed, count))
                block.check_draws(sampled)
                draws = np.where(np.isfinite(sampled), sampled, draws)
            columns.append(draws)
        return np.hstack(columns)

    def white_sample(self, key: KeyLike, count: int) -> jax.Array:
        """`white_draws` as a pure function."""
        keys = jax.random.split(as_key(key), len(self._list))
        return jnp.hstack([block.white_sample(key, count) for block, key in zip(self._list, keys)])

    def to_u_rows(self, points: np.ndarray) -> PyTree:
        """`to_u` for each row, on the host."""
        rows = min(_MOST_ROWS, 1 + _MOST_CHUNK_ENTRIES // self.dimension)
        return map_chunks(vectorised(type(self).to_u), self, points, rows)

    def to_u_compiled(self, w: np.ndarray) -> PyTree:
        """`to_u` through the program of `to_u_rows`, which spares set-up a compilation."""
        return jax.tree.map(lambda rows: on_device(rows[0]), self.to_u_rows(w[None]))

    def as_point(self, u: PyTree) -> PyTree:
        """One value of u as people hold it, checked and given the prior's shapes."""
        return self._conform(u, "u", batched=False)

    def as_points(self, points: PyTree) -> PyTree:
        """`as_point` for values of u that are stacked along a first axis."""
        points = self._conform(points, "points", batched=True)
        counts = {len(leaf) for leaf in jax.tree.leaves(points)}
        if len(counts) > 1 or 0 in counts:
            raise ValueError(f"points needs one positive length throughout, got {sorted(counts)}")
        return points

    def _conform(self, value: PyTree, name: str, batched: bool) -> PyTree:
        if isinstance(self.blocks, dict):
            names = sorted(value.keys()) if hasattr(value, "keys") else type(value).__name__
            if names != list(self.blocks):
                raise ValueError(f"{name} must be a dict of {list(self.blocks)}, got {names}")

        def conform(block: Block, leaf: object) -> Array:
            is_ready = isinstance(leaf, jax.Array) and leaf.dtype.kind == "f"
            array: Any = leaf if is_ready else as_floats(leaf, name)
            lead = array.shape[:1] if batched else ()
            if len(lead) != batched or squeezed(array.shape[batched:]) != squeezed(block.shape):
                wanted = ("count", *block.shape) if batched else block.shape
                raise ValueError(f"{name} must have shape {wanted}, got {array.shape}")
            array = array if is_traced(array) or not batched else np.asarray(array)
            return array.reshape(lead + block.shape).astype(jnp.result_type(float))

        return self.each(conform, value)


white_point = jax.jit(ProductPrior.to_white)


def _as_block(prior: Prior | dist.Distribution, name: str) -> Block:
    if isinstance(prior, Block) and not needs_freezing(prior):
        return prior
    if isinstance(prior, Prior):
        return FrozenPrior(prior)
    if not isinstance(prior, dist.Distribution):
        got = f"the class {prior.__name__}" if isinstance(prior, type) else type(prior).__name__
        raise ValueError(
            f"{name} must be a NumPyro distribution, a field, a jb.Prior or a dict of them, "
            f"got {got}"
        )
    is_fixed = isinstance(unwrapped(prior), dist.Delta)
    return FixedBlock(prior, name) if is_fixed else DistributionBlock(prior, name)


def same_prior(a: ProductPrior | Block, b: ProductPrior | Block) -> bool:
    """Whether two priors have the same kinds, code and parameters, and so the same w."""
    return bool(
        eqx.tree_equal(*(jax.tree.map(np.asarray, jax.device_get(prior)) for prior in (a, b)))
    )


@functools.partial(
    jax.jit, static_argnames="count", compiler_options={"xla_backend_optimization_level": 0}
)  # runs once, so compiling is all its cost
def _compiled_white_draws(block: Block, seed: jax.Array, count: int) -> jax.Array:
    return block.sampled_white(jax.random.key(seed), count)
