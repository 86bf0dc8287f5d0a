"""Affine coordinates around each mode, in which the posterior is nearly white."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol, Self, cast, runtime_checkable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._core.inputs import PyTree
from .._core.module import replaced
from .._linalg.mixture import GaussianMixture
from .._linalg.roots import DenseRoot, LowRankRoot, Rows
from .._modes.curvature import Mode
from .._priors.product import ProductPrior
from .._problem.forward import Traits

FREEDOM = 4  # of the Student-t responsibilities; fewer would blur distinct modes together
_FEWEST_DISTINCT = 20  # draws in a frame; fewer say too little to refit it
DRAWS_PER_EFFECTIVE = 2  # assumed of warm-up draws, to judge the noise in their moments


class Density(Protocol):
    """What chains run on. Most have a `log_target`; a hierarchical sweep needs none."""

    @property
    def prior(self) -> ProductPrior: ...


@runtime_checkable
class FixedDensity(Density, Protocol):
    """A density whose energy depends on the position alone, so that a stored one can be checked."""

    @property
    def traits(self) -> Traits: ...

    def log_target(self, w: jax.Array) -> jax.Array: ...


class Frames(GaussianMixture):
    """A chain at (label, x) is at the white point centres[label] + roots[label] x.

    The chain's target gives the white point the posterior, and the label, given that point, the
    `log_responsibilities`. Any such law of the label leaves the posterior exact.
    """

    heavy_tailed: bool = eqx.field(static=True, default=True)  # false in checkpoints of format 1

    @classmethod
    def at_modes(cls, modes: Sequence[Mode], shares: np.ndarray) -> Self:
        return cls.around([m.point for m in modes], [m.spread for m in modes], np.log(shares))

    @classmethod
    def identity(cls, dimension: int) -> Self:
        return cls.around([np.zeros(dimension)], [LowRankRoot.diagonal(np.ones(dimension))], [0])

    def log_responsibilities(self, points: Rows) -> Rows:
        """The log probability of each label at a point, in a mixture of Student-t laws.

        Gaussian tails would put a quadratic wall between two frames on one curved ridge, and chains
        would miss the mass beyond it. These walls are only logarithmic.
        """
        if not self.heavy_tailed:
            return super().log_responsibilities(points)
        tails = jnp.log1p(self.squared_distances(points) / FREEDOM)
        terms = self.log_heights(points.ndim - 1) - (FREEDOM + self.dimension) / 2 * tails
        return cast(Rows, jax.nn.log_softmax(terms, axis=0))

    def energy(self, target: Any, label: PyTree, x: jax.Array, *arguments: PyTree) -> jax.Array:
        """-log density of (label, x). `arguments` go to the `log_target` of `target`."""
        w = self.from_local(label, x)
        energy = -target.log_target(w, *arguments)
        if self.count == 1:
            return energy
        labelling = self.log_responsibilities(w)[label] + self.roots.log_det[label]
        return energy - jnp.where(jnp.isfinite(energy), labelling, 0)

    def refitted(self, labels: np.ndarray, points: np.ndarray) -> Self:
        """Dense frames moved to the mean and covariance of draws.

        Several frames each get few draws, and noise in them spoils the jumps. So they move only
        as far as the draws differ from N(0, I) by more than noise.
        """
        centres, roots = np.array(self.centres), [self.root(k) for k in range(self.count)]
        for label, root in enumerate(roots):
            local = np.asarray(self.to_local(label, points[labels == label]))
            if len(np.unique(local[:, 0])) < _FEWEST_DISTINCT:
                continue
            mean, sd = local.mean(axis=0), local.std(axis=0)
            effective = len(local) / DRAWS_PER_EFFECTIVE
            if self.count > 1:
                mean = mean * signal_share(mean / sd, 1 / effective)
                sd = sd ** signal_share(np.log(sd), 1 / effective)
            centres[label] = self.from_local(label, mean)
            own = sd[:, None] * _correlation_root(local, effective)
            roots[label] = DenseRoot(root.as_matrix() @ own)
        fitted = self.around(centres, roots, self.log_weights)
        return replaced(fitted, heavy_tailed=self.heavy_tailed)


@dataclasses.dataclass(frozen=True)
class FrameEnergy:
    """The energy that a kernel sees, as a function of x in one frame."""

    target: Density
    frames: Frames
    label: PyTree

    def __call__(self, x: jax.Array, *arguments: PyTree) -> jax.Array:
        return self.frames.energy(self.target, self.label, x, *arguments)


def signal_share(estimates: np.ndarray, variance: float) -> float:
    """The James-Stein factor, for estimates that each have this variance."""
    noise, total = estimates.size * variance, float(np.sum(estimates**2))
    return 1 - noise / total if total > noise else 0.0


def _correlation_root(draws: np.ndarray, effective: float) -> np.ndarray:
    """A root of the draws' correlations, which are shrunk by their share of noise."""
    identity = np.eye(draws.shape[1])
    excess = np.atleast_2d(np.corrcoef(draws.T)) - identity
    keep = min(signal_share(excess[identity == 0], 1 / effective), 1 - 1 / effective)
    return np.linalg.cholesky(identity + keep * excess)
