"""A check for modes that an approximation has where the exact posterior has no mass.

Points that are drawn for the exact posterior never reach such a mode, so the distance would seem
small. "Energy" below is the negative log posterior density in white coordinates.
"""

import jax
import numpy as np

from .._distance.density import density_at
from .._modes.search import ModeSearch, TooManyModes, search_modes
from .._modes.starts import discrete_minima, may_raise, tail_design
from .._problem.law import Points, Realisations
from .._problem.problem import InverseProblem
from .._runtime.batch import map_rows
from .._sample.mixture import Mixture

_GROUP_SIZE = 256  # points; it is the width of a table's tile, so no new program compiles
_MOST_KNOWN_MINIMA = _GROUP_SIZE // 4  # which leaves most of the remote group to prior draws
_SEARCHED_REALISATIONS = 4  # are searched for local minima, which takes a k-d tree for each
_MOST_MINIMA = 8  # of each of those are compared with the exact energy, at a model run each
_REMOTE = 20  # in energy above the lowest; the exact density there is negligible
_SUSPECT_DROP = 10  # in energy below the exact one, which errors near the posterior seldom reach
_PRIOR_SHARE = 0.25  # of the proposal is left for the modes of other realisations

_likelihood = jax.jit(Realisations.likelihood)


class SpuriousModeCheck:
    """Points all over the prior, at which realisations are compared with the exact posterior.

    They form three groups: points `near` the exact posterior; remote local minima and prior
    draws; and an even design that reaches into the prior's tails. The last is left out if a
    model may raise an error there.
    """

    def __init__(
        self, problem: InverseProblem, found: ModeSearch, near: np.ndarray, example: Realisations
    ):
        self.problem, self.found = problem, found
        self.lowest = min(mode.energy for mode in found.modes)
        # An approximation's own mode is most often a shallow one of the exact posterior, deepened.
        minima = found.minima[:_MOST_KNOWN_MINIMA]
        energies = -density_at(problem, minima).log_posterior if len(minima) > 1 else [self.lowest]
        is_remote = ~(np.append(energies, found.candidate_energies) < self.lowest + _REMOTE)
        remote = np.vstack([minima, found.candidates])[is_remote]
        self.has_remote, shape = bool(len(remote)), (_GROUP_SIZE, near.shape[1])
        groups = [np.resize(each, shape) for each in (near, remote if self.has_remote else near)]
        draw = problem.with_likelihood(jax.eval_shape(_likelihood, example, 0))
        self.tails_are_safe = not (may_raise(problem) or may_raise(draw))
        if self.tails_are_safe:
            groups.append(tail_design(found.candidates, np.random.default_rng(0)))
        self.white = np.vstack(groups)
        self.u = Points(problem.prior.to_u_rows(self.white))
        self.log_prior = map_rows(type(problem.prior).white_log_density, problem.prior, self.white)

    def proposal(self, realisations: Realisations, numbers: np.ndarray) -> Mixture | None:
        """Return a proposal for such modes, if any of these realisations seems to have one."""
        suspect = self._suspect(realisations.table(numbers, self.u) - self.log_prior)
        if suspect is None:
            return None
        draw = self.problem.with_likelihood(_likelihood(realisations, numbers[suspect]))
        prior = Mixture.of_prior(self.found)
        try:
            modes = Mixture.of_modes(search_modes(draw))
        except TooManyModes:  # a rough approximation has mass all over the prior
            return prior
        return modes.blended(prior, _PRIOR_SHARE) if self.tails_are_safe else modes

    def _suspect(self, energies: np.ndarray) -> int | None:
        """Return the first row that is low at a remote point, or has a local minimum of its own."""
        with np.errstate(invalid="ignore"):
            energies = energies - energies[:, :_GROUP_SIZE].min(axis=1, keepdims=True)
        remote = energies[:, _GROUP_SIZE : 2 * _GROUP_SIZE]
        if self.has_remote and (is_low := (remote < _REMOTE - _SUSPECT_DROP).any(axis=1)).any():
            return int(np.argmax(is_low))
        rows = enumerate(energies[:_SEARCHED_REALISATIONS])
        return next((number for number, row in rows if self._has_own_minimum(row)), None)

    def _has_own_minimum(self, energies: np.ndarray) -> bool:
        """Even a high local minimum is suspect, since the energy between the points may be low."""
        low = discrete_minima(self.white / self.found.objective.scale, energies, _MOST_MINIMA)[0]
        if not (low := low[low >= _GROUP_SIZE]).size:
            return False
        exact = -density_at(self.problem, self.white[low]).log_posterior - self.lowest
        return bool(np.any(exact > np.maximum(energies[low] + _SUSPECT_DROP, _REMOTE)))
