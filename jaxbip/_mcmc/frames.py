"""Affine coordinates around each mode, in which the posterior is nearly white."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._model.problem import InverseProblem


class Frames(NamedTuple):
    """A chain at (label, x) is at the white point centres[label] + factors[label] @ x."""

    centres: Any
    factors: Any
    inverses: Any
    log_volumes: Any
    log_shares: Any

    @classmethod
    def around(cls, centres: np.ndarray, factors: np.ndarray, log_shares: np.ndarray) -> "Frames":
        return cls(
            centres, factors, np.linalg.inv(factors), np.linalg.slogdet(factors)[1], log_shares
        )

    def to_white(self, label: Any, x: jax.Array) -> jax.Array:
        index = label if len(self.centres) > 1 else 0
        return self.centres[index] + jnp.matmul(self.factors[index], x, precision="highest")

    def energy(self, problem: InverseProblem, label: Any, x: jax.Array) -> jax.Array:
        """-log density of (label, x), under which the white point follows the posterior.

        Given the point, the label follows the responsibilities of a Gaussian mixture.
        """
        w = self.to_white(label, x)
        energy = -problem.white_log_density(w)
        if len(self.centres) == 1:
            return energy
        local = jnp.einsum("kij,kj->ki", self.inverses, w - self.centres, precision="highest")
        claims = self.log_shares - self.log_volumes - 0.5 * jnp.sum(local**2, axis=1)
        labelling = jax.nn.log_softmax(claims)[label] + self.log_volumes[label]
        return energy - jnp.where(jnp.isfinite(energy), labelling, 0)

    def refitted(self, labels: np.ndarray, points: np.ndarray) -> "Frames":
        """Frames moved to the mean and covariance of warm-up draws."""
        centres, factors = self.centres.copy(), self.factors.copy()
        for label in range(len(centres)):
            members = points[labels == label]
            local = (members - centres[label]) @ self.inverses[label].T
            if len(np.unique(local[:, 0])) >= 20:
                centres[label] = members.mean(axis=0)
                factors[label] = factors[label] @ _shrunk_root(local)
        return Frames.around(centres, factors, self.log_shares)


def _shrunk_root(draws: np.ndarray) -> np.ndarray:
    """A root of the draws' covariance, whose correlations are shrunk by their share of noise."""
    size, effective = draws.shape[1], len(draws) / 2
    excess = np.atleast_2d(np.corrcoef(draws.T)) - np.eye(size)
    noise = size * (size - 1) / effective
    keep = np.clip(1 - noise / max(np.sum(excess**2), 1e-12), 0, 1 - 1 / effective)
    return draws.std(axis=0)[:, None] * np.linalg.cholesky(np.eye(size) + keep * excess)
