"""Fit a proposal to one posterior."""

import dataclasses

import numpy as np

from .._core.weights import effective_size
from .._model.problem import InverseProblem
from .._optimise.search import Survey
from .density import density_at
from .mixture import Mixture

_GOOD_EFFICIENCY = 0.5
LEAST_EFFICIENCY = 0.05
_ROUNDS, _MOST_COMPONENTS = 8, 32


@dataclasses.dataclass(frozen=True)
class Proposal:
    """`efficiency` is the effective share of its points; `method`, whether it was adapted."""

    mixture: Mixture
    efficiency: float
    method: str


def fit_proposal(
    problem: InverseProblem, found: Survey, generator: np.random.Generator, adapt: bool = True
) -> Proposal:
    """The Laplace approximations at the modes, refitted to weighted points while that helps."""
    laplace = fitted = mixture = Mixture.of_modes(found)
    size = laplace.dimension
    count = 1024
    best = None
    for attempt in range(_ROUNDS if adapt else 1):
        points = mixture.draw(generator, 1, count)
        density, log_proposal = density_at(problem, points), mixture.log_density(points)
        density.require_solved(log_proposal)
        log_weights = density.log_posterior - log_proposal
        effective = float(effective_size(log_weights))
        if best is None or effective / count > best.efficiency:
            best = Proposal(
                mixture,
                effective / count,
                "qmc" if laplace.is_dense and not attempt else "importance",
            )
        if best.efficiency >= _GOOD_EFFICIENCY or effective == 0 or not laplace.is_dense:
            break
        components = 2 * len(fitted.shares)
        if (
            attempt
            and components <= _MOST_COMPONENTS
            and effective > components * size * (size + 3)
        ):
            fitted = fitted.split(generator)
        fitted = fitted.refitted(points, log_weights)
        mixture = fitted.blended(laplace, 0.1)  # so that a refit cannot lose a mode
        count = 4096 if size <= 16 else 16384
    assert best is not None
    return best
