"""The directions of data space that a sketch keeps exact."""

from collections.abc import Sequence

import jax
import numpy as np

from .._core.inputs import on_device
from .._core.module import Module
from .._core.products import product
from .._core.subspaces import new_directions
from .._model.likelihood import Likelihood
from .linearisation import Linearisation, data_directions

MOST_BASIS_NUMBERS = 2**27
_NEGLIGIBLE = 1e-9  # of a unit vector


class Deflation(Module):
    """Q', with orthonormal rows."""

    basis: jax.Array

    @classmethod
    def spanning(cls, exact: Likelihood, linearisations: Sequence[Linearisation]) -> "Deflation":
        parts = [data_directions(exact, each) for each in linearisations]
        rows = parts.pop() if len(parts) == 1 else np.vstack(parts)
        norms = np.sqrt(np.einsum("ij,ij->i", rows, rows))
        rows /= np.where(norms > 0, norms, 1)[:, None]
        rows = new_directions(rows[:0], rows, _NEGLIGIBLE)
        return cls(on_device(rows))


def split(deflation: Deflation | None, residual: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Q' r and (I - Q Q') r."""
    if deflation is None:
        return residual[:0], residual
    kept = product(deflation.basis, residual)
    return kept, residual - product(kept, deflation.basis)
