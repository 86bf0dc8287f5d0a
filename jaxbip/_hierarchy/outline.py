"""What set-up learns of a family: its charts, and where the hyperparameters lie."""

from typing import Any, NamedTuple

import jax
import numpy as np

from .._batch.workers import meanwhile
from .._core.inputs import is_traced
from .._core.memo import remembered
from .._core.module import replaced
from .._mcmc.targets import STAND_IN_REALISATIONS
from .charts import Atlas
from .linearise import approximate_atlas
from .proposal import Proposal, fitted, from_hyperprior
from .structure import Structure, exact_atlas, structure_of

_MOST_LINEARISATIONS, _PRIOR_DRAWS = 6, 64


class Outline(NamedTuple):
    """`draws` follow the marginal posterior of eta under the atlas."""

    structure: Structure
    atlas: Atlas
    proposal: Proposal
    draws: np.ndarray
    prior_draws: np.ndarray


def outline_of(family: Any) -> Outline:
    if is_traced(family):
        raise ValueError("a Hierarchical problem must be concrete: set-up cannot run under jit")
    return remembered(family, "outline", lambda: _outline(replaced(family)))


def _outline(family: Any) -> Outline:
    if family.is_random:
        family = family.guided_by(jax.random.key(0), STAND_IN_REALISATIONS)

    with meanwhile(_from_prior, family):
        structure = structure_of(family)
        atlas = exact_atlas(family, structure)
    (prior_draws, eta), generator = _from_prior(family), np.random.default_rng(1)
    wide = from_hyperprior(prior_draws, eta)
    if atlas is not None:
        return Outline(structure, atlas, *fitted(atlas, wide, generator), prior_draws)
    for _ in range(_MOST_LINEARISATIONS):
        atlas = approximate_atlas(family, structure, eta)
        if not atlas.has_evidence:  # warm-up must find the hyperparameters
            draws = eta + generator.standard_normal((_PRIOR_DRAWS, len(eta)))
            return Outline(structure, atlas, Proposal.around(draws), draws, prior_draws)
        proposal, draws = fitted(atlas, wide, generator)
        if has_not_moved(atlas, proposal, 0.5):
            break
        eta = np.median(draws, axis=0)
    assert atlas is not None
    return Outline(structure, atlas, proposal, draws, prior_draws)


def _from_prior(family: Any) -> tuple[np.ndarray, np.ndarray]:
    return family.hyperprior.white_draws(np.random.default_rng(0), _PRIOR_DRAWS), family.origin


def has_not_moved(atlas: Atlas, proposal: Proposal, sds: float) -> bool:
    gap = atlas.family.untruncated(proposal.mean) - atlas.reference
    return bool(np.all(np.abs(gap) < sds * proposal.sd))
