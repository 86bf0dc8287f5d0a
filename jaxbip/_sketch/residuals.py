"""The residuals at many points, computed once for all sketches, in a small basis if possible."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._batch.engine import map_rows
from .._core.inputs import PyTree, epsilon, on_device
from .._core.subspaces import new_directions
from .._model.law import Points
from .._model.likelihood import infinite_if_invalid
from .deflation import split
from .law import half_square

_PILOT, _PADDING = 24, 8
_ROUNDING = 32  # epsilons of the data and the residual, within which a basis must hold


@dataclasses.dataclass(frozen=True)
class Residuals:
    """Phi_N = known + |Sigma' columns coefficients|^2 / 2 at each point.

    With `coefficients`, the columns are orthonormal or zero. Without, there is one for each point.
    """

    known: np.ndarray
    columns: jax.Array
    coefficients: np.ndarray | None


def in_full(shared: Any, u: PyTree) -> Residuals:
    """`shared` is the exact likelihood and the deflation."""
    known, rest, _ = map_rows(_parts, shared, u)
    return Residuals(known, _transposed(rest), None)


def of_low_rank(shared: Any, points: Points, most: int) -> Residuals | None:
    """A basis that holds every residual to rounding, or None if it needs over `most` vectors.

    The basis grows from a few residuals at a time. Each point is checked against it, and the
    points that it misses by most supply the next vectors.
    """
    basis, known = np.zeros((0, shared[0].size)), np.zeros(points.count)
    coefficients = np.zeros((most + _PILOT + _PADDING, points.count))
    pending, unused = np.arange(points.count), np.random.default_rng(0).permutation(points.count)
    while len(pending):
        pilot, unused = unused[: min(_PILOT, most)], unused[min(_PILOT, most) :]
        _, rest, allowed = map_rows(_parts, shared, points.take(pilot))
        found = new_directions(basis, rest / allowed[:, None], 0.25)
        basis = np.vstack([basis, found])
        if len(basis) > most:
            return None
        if len(found) == len(pilot) and len(unused):
            continue  # the rank is still growing
        padded = on_device(np.pad(basis, ((0, -len(basis) % _PADDING), (0, 0))))
        known[pending], along, excess = map_rows(
            _projected, (*shared, padded), points.take(pending)
        )
        coefficients[: len(padded), pending] = along.T
        if not len(found) and (excess > 1).sum() == len(pending):
            return None
        pending = unused = pending[np.argsort(-excess)[: np.sum(excess > 1)]]
    return Residuals(known, _transposed(padded), coefficients[: len(padded)])


_transposed = jax.jit(jnp.transpose)


def _parts(shared: Any, u: PyTree) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The exact part of Phi_N, the rest of the residual, and the error that rounding allows it."""
    exact, deflation = shared
    (prediction, out_of_steps), observations = exact.predict(u), exact.observations
    residual = observations.whitened_residual(prediction, u).reshape(-1)
    kept, rest = split(deflation, residual)
    misfit, known = half_square(residual), half_square(kept) + observations.log_scale(u)
    valid = jnp.isfinite(misfit)
    known = jnp.where(out_of_steps, jnp.nan, infinite_if_invalid(jnp.where(valid, known, misfit)))
    data = half_square(observations.whitened_residual(jnp.zeros_like(prediction), u))
    allowed = _ROUNDING * epsilon() * jnp.sqrt(2 * (misfit + data))
    return known, jnp.where(valid, rest, 0), jnp.where(valid & (allowed > 0), allowed, 1)


def _projected(shared: Any, u: PyTree) -> tuple[jax.Array, jax.Array, jax.Array]:
    (known, rest, allowed), basis = _parts(shared[:2], u), shared[2]
    along = jnp.matmul(basis, rest, precision="highest")
    missed = rest - jnp.matmul(along, basis, precision="highest")
    return known, along, jnp.linalg.norm(missed) / allowed
