"""Priors as bijections from white coordinates w to the unknown u."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from .._batch.engine import map_chunks, vectorised
from .._core.inputs import PyTree, Shape, as_floats, as_key, is_traced, on_device, squeezed
from .._core.module import Module
from .bijections import GAUSSIAN, bijection_for, unwrapped
from .stored import StoredDistribution


class _Block(Module):
    """One NumPyro distribution and its bijection from white coordinates."""

    stored: StoredDistribution
    family: type = eqx.field(static=True)
    shape: Shape = eqx.field(static=True)
    white_shape: Shape = eqx.field(static=True)

    def __init__(self, distribution: Any, name: str):
        if not isinstance(distribution, dist.Distribution):
            raise ValueError(
                f"{name} must be a NumPyro distribution or a dict of them, "
                f"got {type(distribution).__name__}"
            )
        if distribution.support.is_discrete:
            raise ValueError(f"{name} must be continuous, got {type(distribution).__name__}")
        self.stored = StoredDistribution(distribution, name)
        self.family = type(unwrapped(distribution))
        self.shape = tuple(distribution.shape())
        self.white_shape = tuple(dist.biject_to(distribution.support).inverse_shape(self.shape))

    @property
    def distribution(self) -> Any:
        return self.stored.restored()

    @property
    def is_gaussian(self) -> bool:
        return self.family in GAUSSIAN

    @property
    def is_white(self) -> bool:
        """Whether w is exactly standard normal."""
        return self.is_gaussian or self.family is dist.LogNormal

    def to_u(self, w: jax.Array) -> jax.Array:
        return bijection_for(self.distribution)(w.reshape(self.white_shape))

    def to_white(self, u: jax.Array) -> jax.Array:
        w = bijection_for(self.distribution).inv(u).reshape(-1)
        return jnp.where(jnp.all(self.distribution.support(u)), w, jnp.nan)

    def log_jacobian(self, w: jax.Array) -> jax.Array:
        terms = bijection_for(self.distribution).log_abs_det_jacobian(
            w.reshape(self.white_shape), self.to_u(w)
        )
        return jnp.sum(terms)

    def log_prob(self, u: jax.Array) -> jax.Array:
        inside = jnp.all(self.distribution.support(u))
        return jnp.where(inside, jnp.sum(self.distribution.log_prob(u)), -jnp.inf)

    def white_sample(self, key: jax.Array, count: int) -> jax.Array:
        """Standard normals stand in where the distribution cannot be sampled."""
        normals = jax.random.normal(key, (count, math.prod(self.white_shape)))
        draws = normals if self.is_white else _white_draws(self, key, count)
        return jnp.where(jnp.isfinite(draws), draws, normals)

    def variance(self, w: jax.Array, spread: jax.Array) -> jax.Array:
        """Of each entry of u, to first order, when w has independent errors of sd `spread`."""
        push = jax.linearize(self.to_u, w)[1]
        if not unwrapped(self.distribution).event_shape:
            return push(spread) ** 2

        def add(i: Any, total: jax.Array) -> jax.Array:
            return total + push(spread * (jnp.arange(w.size) == i)) ** 2

        return jax.lax.fori_loop(0, w.size, add, jnp.zeros(self.shape))

    def white_log_density(self, w: jax.Array) -> jax.Array:
        if self.is_white:
            return -0.5 * (jnp.sum(w**2) + w.size * math.log(2 * math.pi))
        return self.log_prob(self.to_u(w)) + self.log_jacobian(w)


class Prior(Module):
    """A prior on u, an array or a dict of arrays, with flat, unconstrained white coordinates w.

    For normal and log-normal distributions w is N(0, I). For others its density is
    `white_log_density`. The blocks of a dict stand in w in the order of their sorted names.
    """

    blocks: Any

    def __init__(self, prior: Any):
        if isinstance(prior, Prior):
            self.blocks = prior.blocks
        elif isinstance(prior, Mapping):
            if not prior or not all(isinstance(name, str) for name in prior):
                raise ValueError(f"prior must have strings as its keys, got {list(prior)}")
            self.blocks = {name: _Block(prior[name], f"prior[{name!r}]") for name in sorted(prior)}
        else:
            self.blocks = _Block(prior, "prior")

    def named(self, tree: PyTree) -> dict[str, Any]:
        """A value shaped like u as a dict; a lone array is called "u"."""
        return dict(tree) if isinstance(self.blocks, dict) else {"u": tree}

    def _map(self, function: Any, *trees: PyTree) -> PyTree:
        if isinstance(self.blocks, dict):
            return {
                name: function(block, *(tree[name] for tree in trees))
                for name, block in self.blocks.items()
            }
        return function(self.blocks, *trees)

    def _total(self, function: Any, tree: PyTree) -> Any:
        return sum(jax.tree.leaves(self._map(function, tree)))

    def _split(self, w: jax.Array) -> PyTree:
        if jnp.shape(w) != (self.dimension,):
            raise ValueError(f"w must have shape ({self.dimension},), got {jnp.shape(w)}")
        pieces = iter(jnp.split(w, np.cumsum(self._sizes)[:-1]))
        return self._map(lambda block: next(pieces))

    @property
    def _list(self) -> list[_Block]:
        return list(self.named(self.blocks).values())

    @property
    def _sizes(self) -> list[int]:
        return [math.prod(block.white_shape) for block in self._list]

    @property
    def dimension(self) -> int:
        return sum(self._sizes)

    @property
    def is_gaussian(self) -> bool:
        return all(block.is_gaussian for block in self._list)

    @property
    def white_mask(self) -> np.ndarray:
        """Which coordinates of w are exactly standard normal."""
        return np.repeat([block.is_white for block in self._list], self._sizes)

    @property
    def distributions(self) -> PyTree:
        return self._map(lambda block: block.distribution)

    @property
    def template(self) -> PyTree:
        """The shapes of u."""
        return self._map(lambda block: jax.ShapeDtypeStruct(block.shape, jnp.result_type(float)))

    def to_u(self, w: jax.Array) -> PyTree:
        return self._map(_Block.to_u, self._split(w))

    def to_white(self, u: PyTree) -> jax.Array:
        """The inverse of `to_u`; NaN outside the support."""
        return jnp.concatenate(jax.tree.leaves(self._map(_Block.to_white, self.as_point(u))))

    def log_jacobian(self, w: jax.Array) -> jax.Array:
        """log |det du/dw|."""
        return self._total(_Block.log_jacobian, self._split(w))

    def white_log_density(self, w: jax.Array) -> jax.Array:
        return self._total(_Block.white_log_density, self._split(w))

    def variance(self, w: jax.Array, spread: jax.Array) -> PyTree:
        return self._map(_Block.variance, self._split(w), self._split(spread))

    def log_prob(self, u: PyTree) -> jax.Array:
        return self._total(_Block.log_prob, self.as_point(u))

    def sample(self, key: Any, shape: Shape = ()) -> PyTree:
        keys = iter(jax.random.split(as_key(key), len(self._list)))
        return self._map(lambda block: block.distribution.sample(next(keys), shape))

    def white_draws(self, generator: np.random.Generator, count: int) -> np.ndarray:
        """Prior draws of w on the host. Blocks that cannot be sampled get standard normals."""
        columns = []
        for block, size in zip(self._list, self._sizes):
            draws = generator.standard_normal((count, size))
            if not block.is_white:
                sampled = np.asarray(_compiled_white_draws(block, generator.integers(2**31), count))
                draws = np.where(np.isfinite(sampled), sampled, draws)
            columns.append(draws)
        return np.hstack(columns)

    def white_sample(self, key: jax.Array, count: int) -> jax.Array:
        """`white_draws` as a pure function."""
        keys = jax.random.split(key, len(self._list))
        return jnp.hstack([block.white_sample(key, count) for block, key in zip(self._list, keys)])

    def to_u_rows(self, points: np.ndarray) -> PyTree:
        """`to_u` for each row, on the host."""
        return map_chunks(
            vectorised(Prior.to_u), self, points, min(1024, 1 + 2**20 // self.dimension)
        )

    def to_u_compiled(self, w: np.ndarray) -> PyTree:
        """`to_u` through the program of `to_u_rows`, which spares set-up a compilation."""
        return jax.tree.map(lambda rows: on_device(rows[0]), self.to_u_rows(w[None]))

    def as_point(self, u: Any) -> PyTree:
        return self._conform(u, "u", batched=False)

    def as_points(self, points: Any) -> PyTree:
        """Values of u stacked along a first axis."""
        points = self._conform(points, "points", batched=True)
        counts = {len(leaf) for leaf in jax.tree.leaves(points)}
        if len(counts) > 1 or 0 in counts:
            raise ValueError(f"points needs one positive length throughout, got {sorted(counts)}")
        return points

    def _conform(self, value: Any, name: str, batched: bool) -> PyTree:
        if isinstance(self.blocks, dict):
            names = sorted(value.keys()) if hasattr(value, "keys") else type(value).__name__
            if names != list(self.blocks):
                raise ValueError(f"{name} must be a dict of {list(self.blocks)}, got {names}")

        def conform(block: _Block, leaf: Any) -> Any:
            ready = isinstance(leaf, jax.Array) and leaf.dtype.kind == "f"
            array = leaf if ready else as_floats(leaf, name)
            lead = array.shape[:1] if batched else ()
            if len(lead) != batched or squeezed(array.shape[batched:]) != squeezed(block.shape):
                wanted = ("count", *block.shape) if batched else block.shape
                raise ValueError(f"{name} must have shape {wanted}, got {array.shape}")
            array = array if is_traced(array) or not batched else np.asarray(array)
            return array.reshape(lead + block.shape).astype(jnp.result_type(float))

        return self._map(conform, value)


def _white_draws(block: _Block, key: jax.Array, count: int) -> jax.Array:
    try:
        draws = block.distribution.sample(key, (count,))
    except NotImplementedError:  # improper priors
        return jnp.array(jnp.nan)
    return jax.vmap(block.to_white)(draws)


@functools.partial(
    jax.jit, static_argnames="count", compiler_options={"xla_backend_optimization_level": 0}
)  # runs once, so compiling is all its cost
def _compiled_white_draws(block: _Block, seed: Any, count: int) -> jax.Array:
    return _white_draws(block, jax.random.key(seed), count)
