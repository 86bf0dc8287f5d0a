"""The Gaussian law of z under the prior N(0, I) and the potential offset + |C z - t|^2 / 2."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._core.products import product
from .._optimise.roots import Root


class Gaussian(NamedTuple):
    """C = diag(lengths) axes, where None stands for the identity, and L L' = I + C C'.

    `lower` is L, or its diagonal if the axes are orthonormal. The covariance has the root
    F = I - C' L^-T (L + I)^-1 C, which varies smoothly with C and needs no N x N matrix.
    """

    lengths: Any
    axes: Any
    lower: Any
    targets: Any
    offset: Any

    @classmethod
    def along(cls, lengths: Any, axes: Any, targets: Any, offset: Any) -> "Gaussian":
        return cls(lengths, axes, jnp.sqrt(1 + lengths**2), targets, offset)

    @classmethod
    def from_rows(cls, rows: jax.Array, targets: Any, offset: Any) -> "Gaussian":
        lower = jnp.linalg.cholesky(jnp.eye(len(rows)) + product(rows, rows.T))
        return cls(jnp.ones(len(rows)), rows, lower, targets, offset)

    def seen(self, z: jax.Array) -> jax.Array:
        """C z."""
        return self.lengths * (z if self.axes is None else product(self.axes, z))

    def _spread(self, c: jax.Array) -> jax.Array:
        """C' c."""
        return self.lengths * c if self.axes is None else product(self.lengths * c, self.axes)

    def _solve(self, c: jax.Array, shift: int = 0, transposed: bool = False) -> jax.Array:
        if self.lower.ndim == 1:
            return c / (self.lower + shift)
        matrix = self.lower + shift * jnp.eye(len(self.lower))
        return jax.scipy.linalg.solve_triangular(matrix, c, int(transposed), lower=True)

    def response(self, c: jax.Array) -> jax.Array:
        """C' (I + C C')^-1 c: how the mean moves with the targets."""
        return self._spread(self._solve(self._solve(c), transposed=True))

    @property
    def centre(self) -> jax.Array:
        return self.response(self.targets)

    @property
    def log_det(self) -> jax.Array:
        return -jnp.sum(jnp.log(self.lower if self.lower.ndim == 1 else jnp.diagonal(self.lower)))

    @property
    def log_evidence(self) -> jax.Array:
        return self.log_det - self.offset - jnp.sum(self._solve(self.targets) ** 2) / 2

    def times(self, w: jax.Array) -> jax.Array:
        return w - self._spread(self._solve(self._solve(self.seen(w), 1), transposed=True))

    def point(self, w: jax.Array) -> jax.Array:
        """centre + F w, in one pass over the axes."""
        c = self._solve(self.targets) - self._solve(self.seen(w), 1)
        return w + self._spread(self._solve(c, transposed=True))

    def local(self, z: jax.Array) -> jax.Array:
        """The inverse of `point`."""
        gap = z - self.centre
        return gap + self._spread(self._solve(self.seen(gap), 1, transposed=True))

    def informed_share(self) -> jax.Array:
        """One less the variance of each coordinate."""
        if self.axes is None:
            return (self.lengths / self.lower) ** 2
        return jnp.sum(jax.vmap(self._solve, 1)(self.lengths[:, None] * self.axes) ** 2, axis=1)


class FixedGaussian(NamedTuple):
    """A Laplace approximation that does not follow the hyperparameters."""

    centre: Any
    root: Root
    log_evidence: Any

    @property
    def log_det(self) -> Any:
        return self.root.log_det

    def point(self, w: jax.Array) -> jax.Array:
        return self.centre + self.root.times(w)

    def local(self, z: jax.Array) -> jax.Array:
        return self.root.solve(z - self.centre)

    def informed_share(self) -> jax.Array:
        return jnp.full_like(self.centre, 0.5)
