"""Two posteriors evaluated on shared points, whether or not they share a prior.

Each side has its own white coordinates. Densities are compared on the space of u if the priors
differ, and otherwise on the white coordinates that both then share.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from .._priors.product import ProductPrior, same_prior
from .._problem.problem import InverseProblem
from .._runtime.batch import map_rows
from .._sample.mixture import Mixture
from .density import Density, density_at


@dataclasses.dataclass(frozen=True)
class View:
    """Shared points in one problem's white coordinates.

    Subtracting `log_jacobian` turns a log density there into one on the shared space. It is
    +inf for points outside the prior's support, and `points` then holds a stand-in.
    """

    points: np.ndarray
    log_jacobian: np.ndarray
    density: Density

    @property
    def log_posterior(self) -> np.ndarray:
        return self.density.log_posterior - self.log_jacobian


class Sample(NamedTuple):
    """Both views of some points, and the log density of the proposal there, up to a constant."""

    sides: list[View]
    log_proposal: np.ndarray

    @classmethod
    def under(cls, mixtures: Sequence[Mixture], sides: list[View]) -> "Sample":
        """Weigh the points as if each side's mixture had given half of them."""
        own = [mixture.log_density(side.points) for mixture, side in zip(mixtures, sides)]
        return cls.from_densities(own, sides)

    @classmethod
    def from_densities(cls, own: list[np.ndarray], sides: list[View]) -> "Sample":
        """The same, given each mixture's log density in its own coordinates."""
        log_proposal = np.logaddexp(*(q - side.log_jacobian for q, side in zip(own, sides)))
        log_proposal[np.isinf(log_proposal)] = 0  # beyond floating point for both priors
        return cls(sides, log_proposal)

    @property
    def log_weights(self) -> np.ndarray:
        """The unnormalised importance weights, with a row for each side."""
        return np.array([side.log_posterior - self.log_proposal for side in self.sides])


class Pair:
    """The two problems whose posteriors are compared. A side is the index of one."""

    def __init__(self, *problems: InverseProblem):
        self.problems = problems
        self.shares_prior = same_prior(problems[0].prior, problems[1].prior)

    def views(self, sets: Sequence[np.ndarray]) -> list[View]:
        """Evaluate each problem at both sets of points, which are in their own sides' coordinates.

        The sets are (replicates, size, dimension), and are joined within each replicate.
        """
        result = []
        for side, problem in enumerate(self.problems):
            parts = [own if i == side else self.across(i, own) for i, own in enumerate(sets)]
            joined = np.concatenate(parts, axis=1).reshape(-1, problem.prior.dimension)
            inside = np.isfinite(joined).all(axis=1)
            stand_in = joined[np.argmax(inside)] if inside.any() else 0
            joined = np.where(inside[:, None], joined, stand_in)
            log_jacobian = np.zeros(len(joined))
            if not self.shares_prior:
                log_jacobian = map_rows(_log_jacobian, problem.prior, joined)
            log_jacobian = np.where(inside & np.isfinite(log_jacobian), log_jacobian, np.inf)
            result.append(View(joined, log_jacobian, density_at(problem, joined)))
        return result

    def views_from(self, side: int, points: np.ndarray) -> list[View]:
        """Evaluate both problems at rows of one side's coordinates."""
        return self.views([points[None, : len(points) * (i == side)] for i in range(2)])

    def across(self, side: int, points: np.ndarray) -> np.ndarray:
        """Carry one side's points into the other's coordinates; NaN outside the other's support."""
        if self.shares_prior or not points.size:
            return points
        priors = self.problems[side].prior, self.problems[1 - side].prior
        rows = map_rows(_converted, priors, points.reshape(-1, points.shape[-1]))
        return rows.reshape(points.shape)


def _log_jacobian(prior: ProductPrior, w: jax.Array) -> jax.Array:
    return prior.log_jacobian(w)


def _converted(priors: tuple[ProductPrior, ProductPrior], w: jax.Array) -> jax.Array:
    return priors[0].converted(priors[1], w)
