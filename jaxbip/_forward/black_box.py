"""Simulators that are not written in JAX."""

import functools
import math
from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from .._core.functions import as_unknown
from .._core.inputs import PyTree, Shape, as_count, float_dtype, is_tracing, on_device
from .._core.module import replaced
from .._model.forward import ExternalModel
from .runner import Runner, as_pool

_DIFFERENCE = 1e-4  # relative; long enough to stand clear of a solver's tolerance


class BlackBox(ExternalModel):
    """Any Python function of u, which it gets as NumPy arrays.

    A NaN output is a failure that means zero likelihood. An exception is a failure whose
    likelihood is unknown. Both are counted in `failures`, beside `runs`.

    Args:
        shape: of the output.
        jacobian: a function of u that returns (outputs, unknowns), with u flattened in row-major
            order and a dict by sorted name.
        workers: a number of threads, or a `concurrent.futures.Executor` such as a process pool.
            The default of one is safe for a simulator that is not.
    """

    runner: Runner = eqx.field(static=True)
    jacobian: Runner | None = eqx.field(static=True)
    shape: Shape = eqx.field(static=True)
    differences: bool = eqx.field(static=True)

    def __init__(
        self,
        function: Callable[[Any], Any],
        shape: Any,
        *,
        jacobian: Callable[[Any], Any] | None = None,
        workers: Any = 1,
    ):
        self.shape = tuple(as_count(n, "shape") for n in (shape if np.ndim(shape) else [shape]))
        pool = as_pool(workers)
        self.runner, self.differences = Runner(function, "function", pool), False
        self.jacobian = None if jacobian is None else Runner(jacobian, "jacobian", pool)

    @classmethod
    def from_umbridge(
        cls, url: str, name: str = "forward", *, config: Any = None, workers: Any = 1
    ) -> "BlackBox":
        """A UM-Bridge server's model. The flattened u fills its inputs; its outputs are joined."""
        import umbridge  # an optional extra

        model, config = umbridge.HTTPModel(url, name), config or {}
        function = functools.partial(_ask_server, model, config, model.get_input_sizes(config))
        return cls(function, sum(model.get_output_sizes(config)), workers=workers)

    @property
    def runs(self) -> int:
        return self.runner.runs

    @property
    def failures(self) -> int:
        return self.runner.failures

    @property
    def last_error(self) -> BaseException | None:
        return self.runner.last_error

    @property
    def has_derivative(self) -> bool:
        return self.jacobian is not None or self.differences

    def with_derivative(self) -> Self:
        return self if self.has_derivative else replaced(self, differences=True)

    def __call__(self, u: PyTree) -> jax.Array:
        if is_tracing(u):
            return super().__call__(u)
        return self.map(jax.tree.map(lambda leaf: leaf[None], as_unknown(u)))[0]

    def map(self, points: PyTree) -> jax.Array:
        return on_device(self.runner(as_unknown(points), self.shape)[0])

    def solve(self, u: PyTree) -> tuple[jax.Array, Any]:
        output, crashed = _solve(self, u)
        return output, crashed > 0


def _ask_server(model: Any, config: Any, sizes: list[int], u: Any) -> np.ndarray:
    flat = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(u)])
    if len(flat) != sum(sizes):
        raise ValueError(f"the server takes {sum(sizes)} inputs, but u has {len(flat)}")
    parts = [part.tolist() for part in np.split(flat, np.cumsum(sizes)[:-1])]
    return np.concatenate(model(parts, config))


def _on_host(runner: Runner, shape: Shape, u: PyTree) -> tuple[jax.Array, jax.Array]:
    """One callback serves a whole `vmap`, so that the pool gets the whole batch."""
    dtype, template = float_dtype(), jax.tree.map(jnp.shape, jax.tree.leaves(u))
    structure: Any
    structure, template = jax.tree.structure(u), [tuple(each) for each in template]

    def run(leaves: list[Any]) -> Any:
        batch = leaves[0].shape[: leaves[0].ndim - len(template[0])]
        rows = [np.asarray(leaf).reshape(-1, *own) for leaf, own in zip(leaves, template)]
        outputs, crashed = runner(structure.unflatten(rows), shape)
        return outputs.reshape(*batch, *shape).astype(dtype), crashed.reshape(batch).astype(dtype)

    results = jax.ShapeDtypeStruct(shape, dtype), jax.ShapeDtypeStruct((), dtype)
    return jax.pure_callback(run, results, jax.tree.leaves(u), vmap_method="broadcast_all")


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _solve(box: BlackBox, u: PyTree) -> tuple[jax.Array, jax.Array]:
    return _on_host(box.runner, box.shape, u)


@_solve.defjvp
def _solve_jvp(box: BlackBox, primals: Any, tangents: Any) -> Any:
    if not box.has_derivative:
        raise ValueError(
            "this BlackBox has no gradient: pass jacobian=..., emulate it, or use a method that "
            "needs none, such as the default or 'laplace-pcn'"
        )
    (output, crashed), (flat, unravel) = _solve(box, *primals), ravel_pytree(primals[0])
    if box.jacobian is not None:
        jacobian = _on_host(box.jacobian, (math.prod(box.shape), len(flat)), *primals)[0]
    else:
        steps = _DIFFERENCE * jnp.maximum(jnp.abs(flat), 1e-3 * jnp.abs(flat).max())
        steps = jnp.where(steps > 0, steps, _DIFFERENCE)
        moves = jnp.concatenate([jnp.diag(steps), -jnp.diag(steps)])
        ends = jax.vmap(lambda move: _solve(box, unravel(flat + move))[0].ravel())(moves)
        jacobian = (ends[: len(flat)] - ends[len(flat) :]).T / (2 * steps)
    change = jnp.sum(jnp.nan_to_num(jacobian) * ravel_pytree(tangents[0])[0], axis=1)
    return (output, crashed), (change.reshape(box.shape), jnp.zeros_like(crashed))
