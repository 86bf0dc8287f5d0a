"""Phi_N over many sketches and points, from residuals that are computed once."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._batch.engine import map_rows
from .._batch.memory import MOST_STORED, require_memory
from .._core.inputs import float_dtype, key_words
from .._core.memo import remembered
from .._core.products import product
from .._model.law import Points
from .._model.likelihood import Likelihood
from .matrix import Sketch
from .residuals import MOST_RANK, Residuals, in_full, of_least_rank

_SMALLEST_RANK = 8
_LEAST_WORK = 32  # multiplications for each datum; with fewer, looking for a basis cannot pay


def sketched_table(
    law: Any, exact: Likelihood, key: jax.Array, numbers: np.ndarray, points: Points
) -> np.ndarray:
    require_memory(len(numbers) * points.count, f"a table of {len(numbers)} realisations")
    shared, group = (exact, law.deflation), max(1, MOST_STORED // law.rows)

    def residuals() -> Residuals | None:
        fits, most = points.count <= group, min(points.count // 2, group, MOST_RANK)
        if most >= _SMALLEST_RANK and (law.in_law or len(numbers) * law.kind.work > _LEAST_WORK):
            return of_least_rank(shared, points, most, keep=fits)
        return in_full(shared, points.u) if fits else None

    if (whole := remembered(points, shared, residuals)) is None:
        groups = np.array_split(np.arange(points.count), math.ceil(points.count / group))
        parts = (in_full(shared, points.take(members)) for members in groups)
        return np.hstack([_by_paths(law, key, numbers, part) for part in parts])
    if not law.in_law:
        return _by_paths(law, key, numbers, whole)
    root = remembered(points, (shared, "root"), lambda: _gram_root(whole))
    return whole.known + _gaussian_in_law(law.kind.size, key, numbers, root)


def _by_paths(law: Any, key: jax.Array, numbers: np.ndarray, residuals: Residuals) -> np.ndarray:
    shared = jax.device_put((law.kind, key, residuals.columns, residuals.coefficients))
    return (residuals.known + map_rows(_sketched_misfits, shared, numbers, spread=True)).astype(
        float_dtype()
    )


def _sketched_misfits(shared: Any, number: jax.Array) -> jax.Array:
    kind, key, columns, coefficients = shared
    sketched = Sketch(kind, len(columns), jax.random.fold_in(key, number), store=False)(columns)
    if coefficients is not None:
        if kind.size > 4 * len(coefficients):
            sketched = jnp.linalg.qr(sketched, mode="r")
        sketched = product(sketched, coefficients)
    return jnp.sum(sketched**2, axis=0) / 2


def _gram_root(residuals: Residuals) -> np.ndarray:
    """A matrix with few rows whose columns have the inner products of the residuals."""
    triangle: Any = np.linalg.qr(np.asarray(residuals.columns, float), mode="r")
    return triangle if residuals.coefficients is None else triangle @ residuals.coefficients


def _gaussian_in_law(size: int, key: jax.Array, numbers: np.ndarray, root: np.ndarray) -> Any:
    """|Z root|^2 / 2N, which depends on a Gaussian Z only through the Wishart matrix Z'Z.

    Its triangular factor has chi variables on the diagonal and normal ones above (Bartlett), so
    the cost does not grow with N or with the number of data.
    """
    rank, seed = min(size, len(root)), key_words(key)
    table = np.empty((len(numbers), root.shape[1]))
    above = np.triu(np.ones((rank, len(root)), bool), 1)
    for row, number in zip(table, numbers):
        generator, factor = np.random.default_rng([*seed, number]), np.zeros(above.shape)
        factor[above] = generator.standard_normal(np.count_nonzero(above))
        np.fill_diagonal(factor, np.sqrt(generator.chisquare(size - np.arange(rank))))
        sketched = factor @ root
        row[:] = np.einsum("ij,ij->j", sketched, sketched) / (2 * size)
    return table
