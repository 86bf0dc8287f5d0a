"""Choose the kind of matrix and the cheapest law that a model allows."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._batch.memory import MOST_STORED
from .._core.functions import Function
from .._core.inputs import as_count, as_number, check_choice, epsilon, is_traced, on_device
from .._core.memo import remembered
from .._forward.linear import Linear
from .._forward.rows import RowModel, SourceModel
from .._model.problem import InverseProblem
from .._model.reduced import NoiseLevel, RowWeights
from .kinds import Gaussian, Kind, Rademacher, Sparse, SparseSign, Subsample, Transform
from .law import SketchLaw
from .projection import Projection
from .reduction import Reduction, Separable

KINDS = (
    "sparse",
    "gaussian",
    "rademacher",
    "achlioptas",
    "countsketch",
    "sparse-sign",
    "transform",
    "rows",
)
_SPARSITY, _ENTRIES = 0.95, 8


def as_kind(name: str, size: int, sparsity: Any, entries: Any) -> Kind:
    check_choice(name, "kind", KINDS)
    sparsity = _SPARSITY if sparsity is None else float(as_number(sparsity, "sparsity"))
    if not 0 <= sparsity < 1:
        raise ValueError(f"sparsity must be at least 0 and less than 1, got {sparsity}")
    entries = min(_ENTRIES, size) if entries is None else as_count(entries, "entries")
    if entries > size:
        raise ValueError(f"entries must be at most the size {size}, got {entries}")
    if name in ("sparse", "rademacher", "achlioptas"):
        density = 1 - {"rademacher": 0, "achlioptas": 2 / 3}.get(name, sparsity)
        return Rademacher(size) if density == 1 else Sparse(size, density)
    if name in ("countsketch", "sparse-sign"):
        return SparseSign(size, entries if name == "sparse-sign" else 1)
    return {"gaussian": Gaussian, "transform": Transform, "rows": Subsample}[name](size)


def default_kind(problem: InverseProblem) -> str:
    weights = _row_weights(problem)
    if weights is None:
        return "sparse"
    combines = isinstance(problem.forward, SourceModel) and _separable(problem, weights)
    return "rademacher" if combines else "rows"


def plain_law(problem: InverseProblem, kind: Kind) -> SketchLaw:
    """The law without deflation or compression."""
    exact: Any = problem.likelihood
    forward, observations, weights = problem.forward, exact.observations, _row_weights(problem)
    draws_rows = isinstance(kind, Subsample)
    reduces = weights is not None and (draws_rows or isinstance(forward, SourceModel))
    rows = forward.rows if reduces else observations.values.size
    if draws_rows:
        eligible = remembered(exact, ("eligible", rows), lambda: _eligible(observations, rows))
        kind = Subsample(kind.size, eligible)
    if weights is None or not reduces:
        return Projection(kind, rows, None, False)
    separable = None if draws_rows else _separable(problem, weights)
    if not draws_rows:
        if separable is None:
            raise ValueError(
                "sources can be combined only if the noise sd is a factor for each source times "
                "one for each receiver, and only whole sources or receivers are missing; pass "
                "kind='rows' to draw sources instead"
            )
        _check_sources(problem)
    stored = jax.tree.leaves((forward.inputs, observations.values, observations.values))
    return Reduction(kind, rows, weights, separable, sum(leaf.size // rows for leaf in stored))


def compressible(problem: InverseProblem, size: int) -> tuple[bool, NoiseLevel | None]:
    """Whether a sketch of `size` can be multiplied out, and the unknown noise level if any."""
    exact: Any = problem.likelihood
    forward, template = problem.forward, problem.prior.template
    if not isinstance(forward, Linear) or size * forward.shape[1] > MOST_STORED:
        return False, None
    level = NoiseLevel.of(exact.observations, template)
    if exact.observations.fixed is None and (level is None or level.counts.size > 1):
        return False, None
    if isinstance(forward.operator, Function):
        remembered(exact, "linear", lambda: _check_linear(forward, template, "Linear's function"))
    return True, level


def _row_weights(problem: InverseProblem) -> RowWeights | None:
    if not isinstance(problem.forward, RowModel):
        return None
    return RowWeights.of(problem.likelihood, problem.prior.template)


def _separable(problem: Any, weights: RowWeights) -> Separable | None:
    return Separable.of(np.asarray(weights.at(problem.likelihood.observations, slice(None))))


def _eligible(observations: Any, rows: int) -> jax.Array | None:
    """The rows that hold data, if some do not."""
    if is_traced(observations.observed):
        return None
    present = np.asarray(observations.observed).reshape(rows, -1).any(axis=1)
    return None if present.all() or not present.any() else on_device(np.flatnonzero(present))


def _check_sources(problem: InverseProblem) -> None:
    forward, prior = problem.forward, problem.prior

    def check() -> None:
        u = prior.to_u_compiled(np.random.default_rng(0).standard_normal(prior.dimension) / 4)
        source = jax.tree.map(lambda sources: sources[0], forward.inputs)
        response = jax.tree_util.Partial(forward.function, u)
        _check_linear(response, source, "SourceModel's function, in its source,")

    remembered(problem, "sources", check)


def _check_linear(function: Callable[[Any], jax.Array], example: Any, name: str) -> None:
    generator = np.random.default_rng(0)

    def three(leaf: Any) -> np.ndarray:
        x, y = generator.standard_normal((2, *leaf.shape))
        return np.stack([x, y, 2 * x - 3 * y])

    images = _on_each(function, jax.tree.map(three, example))
    if is_traced(images):
        return
    x, y, combined = np.asarray(images)
    error, scale = np.linalg.norm(2 * x - 3 * y - combined), np.linalg.norm([x, y])
    # Iterative solvers are linear only to their tolerance.
    if error > max(1e-3, math.sqrt(epsilon())) * scale:
        raise ValueError(f"{name} must be linear, got a relative error of {error / scale:.2g}")


@jax.jit
def _on_each(function: Any, rows: Any) -> jax.Array:
    return jax.lax.map(lambda row: jnp.ravel(jnp.asarray(function(row))), rows)
