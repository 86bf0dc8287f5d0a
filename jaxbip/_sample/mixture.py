"""Proposal densities on white coordinates: heavy-tailed mixtures, fitted to weighted points.

Points come from scrambled Sobol sequences (Owen, "Scrambling Sobol and Niederreiter-Xing points",
1998), and the fit is by expectation-maximisation.
"""

import dataclasses
import functools
import math

import numpy as np
from scipy import special
from scipy.stats import qmc

from .._core.weights import flattened, log_sum, normalised
from .._linalg.mixture import GaussianMixture
from .._linalg.roots import DenseRoot, LowRankRoot, Root
from .._modes.search import ModeSearch

_TAIL_SHARE = 0.2  # of each component; more would bound the weights better, and waste more points
_TAIL_FREEDOM = 3  # of the Student-t; the fewest whole degrees that leave it a variance
_BITS = 30  # of SciPy's Sobol points
_FURTHEST_TAIL = 1e-12  # a quantile of the Student-t; rounding must not send a point to infinity
_TINY = 1e-100  # stands for zero, since exponentials that underflow are slow
_CACHED_ENTRIES = 2**15  # points times components at once, so that the work stays in a CPU's cache
_MODE_BONUS = 0.1  # a share for the modes to split evenly, as another posterior may favour any
_BONUS_SHARE = 1e-6  # a mode with less mass gets only the smaller bonus
_SMALL_MODE_BONUS = 0.02  # enough that such a mode is still visited
_MOST_COMPONENTS = 64  # each adds to the cost of every point
_MOST_FOR_DRAWS = 8  # components; a few hundred draws cannot shape more
_OUTLYING = 20  # a new component starts where one draw in so many is fitted worse
_POINTS_PER_PARAMETER = 8  # with fewer, a fit would follow the noise of its points
_EFFECTIVE_PER_CENTRE = 20  # points for each coordinate of a centre, to which weights are tempered
_MOST_EFFECTIVE = 1 / 8  # of the points; to ask for more would flatten the weights needlessly
_STEPS = 3  # of expectation-maximisation; the next round of points continues the fit
_REPLACED = 6  # one component in so many makes way for a new one, so that a poor one cannot stay
_SHARE_BONUS = 0.01  # split evenly, so that a component without points survives a step
_NEGLIGIBLE_WEIGHT = 1e-3  # times the mean one; lighter points only cost time
_EMPTY = 1e-9  # a component with less weight has no points to be fitted to


@dataclasses.dataclass(frozen=True)
class Mixture:
    """Each component is a Gaussian with a share of a Student-t, which bounds the weights."""

    shares: np.ndarray
    means: np.ndarray
    roots: tuple[Root, ...]

    @classmethod
    def of_modes(cls, found: ModeSearch) -> "Mixture":
        """Return the Laplace approximations, in which minor modes get more than their share."""
        bonus = _MODE_BONUS * (found.shares > _BONUS_SHARE) + _SMALL_MODE_BONUS
        shares = found.shares + bonus / len(found.modes)
        means = np.array([mode.point for mode in found.modes])
        return cls(shares / shares.sum(), means, tuple(mode.spread for mode in found.modes))

    @classmethod
    def of_prior(cls, found: ModeSearch) -> "Mixture":
        """Return one component with about the centre and spread of the prior."""
        root: Root = LowRankRoot.diagonal(found.objective.scale)
        if isinstance(found.modes[0].spread, DenseRoot):
            root = DenseRoot(root.as_matrix())
        return cls(np.ones(1), np.median(found.candidates, axis=0)[None], (root,))

    @classmethod
    def of_draws(cls, points: np.ndarray, effective: float) -> "Mixture":
        """Fit as many components as Schwarz's criterion allows for so many `effective` draws."""
        size, even = points.shape[1], np.zeros(len(points))
        root = DenseRoot(np.diag(np.maximum(points.std(axis=0), _TINY)))
        trial, best = cls(np.ones(1), points.mean(axis=0)[None], (root,)), None
        penalty = (size * (size + 3) / 2 + 1) * math.log(effective) / (2 * effective)
        while True:
            for _ in range(_STEPS):
                trial = trial.refitted(points, even)
            logs = trial.gaussians.log_density(points)
            score, count = logs.mean() - penalty * len(trial.shares), len(trial.shares)
            if best is not None and (score <= best[0] or count > _MOST_FOR_DRAWS):
                return best[1]
            best, poorly_fitted = (score, trial), np.argsort(logs)[len(logs) // _OUTLYING]
            trial = trial.blended(trial.moved_to(points[None, poorly_fitted]), 1 / (count + 1))

    def widened(self, volume: float) -> "Mixture":
        """Stretch each dense component to so many times its volume."""
        if not self.is_dense:
            return self
        roots = (DenseRoot(volume ** (1 / self.dimension) * x.as_matrix()) for x in self.roots)
        return dataclasses.replace(self, roots=tuple(roots))

    def blended(self, other: "Mixture", share: float) -> "Mixture":
        """Return the components of both, with this `share` for those of `other`."""
        return Mixture(
            np.concatenate([(1 - share) * self.shares, share * other.shares]),
            np.concatenate([self.means, other.means]),
            self.roots + other.roots,
        )

    @functools.cached_property
    def gaussians(self) -> GaussianMixture:
        """The mixture without its Student-t parts."""
        return GaussianMixture.around(self.means, self.roots, np.log(self.shares))

    @property
    def dimension(self) -> int:
        return self.means.shape[1]

    @property
    def is_dense(self) -> bool:
        """Whether the roots are matrices. Only then can the mixture be refitted."""
        return isinstance(self.roots[0], DenseRoot)

    def draw(self, generator: np.random.Generator, replicates: int, size: int) -> np.ndarray:
        """Draw independent sets of `size` points, one after another: Sobol points if dense."""
        width = self.dimension + 1
        if self.is_dense:
            # Digital shifts make sets independent given their net, which is slow to scramble.
            net = (qmc.Sobol(width, rng=generator).random(size) * 2**_BITS).astype(np.uint32)
            cells = net ^ generator.integers(2**_BITS, size=(replicates, 1, width), dtype=np.uint32)
            uniform = (cells.reshape(-1, width) + 0.5) / 2**_BITS
            local = special.ndtri(uniform[:, 1:])
        else:
            uniform = generator.random((replicates * size, 1))
            local = generator.standard_normal((replicates * size, self.dimension))
        # The first coordinate picks a component, then Gaussian or tail, then the tail's radius.
        labels, within = self.gaussians.choose(uniform[:, 0])
        tail = within < _TAIL_SHARE
        quantiles = np.maximum(within[tail], _FURTHEST_TAIL) / _TAIL_SHARE
        gamma = special.gammaincinv(_TAIL_FREEDOM / 2, quantiles)
        local[tail] *= np.sqrt(_TAIL_FREEDOM / (2 * gamma))[:, None]
        return self.gaussians.from_labelled(labels, local)

    def rotated(
        self, points: np.ndarray, angles: np.ndarray, generator: np.random.Generator
    ) -> np.ndarray:
        """Move each point by a step that is reversible for this mixture, which must be dense.

        A Student-t is a mixture of Gaussians too. One of them all is drawn given the point, and
        the step is pCN's for that Gaussian. At a right angle the result is an independent draw.
        """
        count, size = points.shape
        squares, anew = self.gaussians.squared_distances(points), angles >= math.pi / 2
        shares = np.outer([1 - _TAIL_SHARE, _TAIL_SHARE], self.shares).reshape(-1, 1)
        terms = np.where(anew, np.log(shares), np.vstack(self._parts(squares)))
        tail, labels = np.divmod(
            np.argmax(terms + generator.gumbel(size=terms.shape), axis=0), len(self.shares)
        )
        seen = _TAIL_FREEDOM + np.where(anew, 0, squares[labels, np.arange(count)])
        variances = seen / generator.chisquare(_TAIL_FREEDOM + size * ~anew)
        noise = np.where(tail, np.sqrt(variances), 1) * np.sin(angles)
        fresh = self.gaussians.from_labelled(
            labels, noise[:, None] * generator.standard_normal(points.shape)
        )
        return fresh + np.where(anew, 0, np.cos(angles))[:, None] * (points - self.means[labels])

    def log_density(self, points: np.ndarray) -> np.ndarray:
        parts = np.array_split(points, 1 + len(points) * len(self.shares) // _CACHED_ENTRIES)
        return np.concatenate([self._log_density(part) for part in parts])

    def _log_density(self, points: np.ndarray) -> np.ndarray:
        gaussian, tail = self._parts(self.gaussians.squared_distances(points))
        return log_sum(np.vstack([np.maximum(gaussian, tail + math.log(_TINY)), tail]), axis=0)

    def _parts(self, squares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log densities of each component's two parts, given the squared distances."""
        constant = math.log(1 - _TAIL_SHARE) - self.dimension * math.log(2 * math.pi) / 2
        return self.gaussians.log_heights(1) + constant - squares / 2, self._tails(squares)

    def _tails(self, squares: np.ndarray) -> np.ndarray:
        """The log density of each component's Student-t part, given the squared distances."""
        size, nu = self.dimension, _TAIL_FREEDOM
        constant = math.lgamma((nu + size) / 2) - math.lgamma(nu / 2) + math.log(_TAIL_SHARE)
        heights = self.gaussians.log_heights(1) + constant - size * math.log(nu * math.pi) / 2
        return heights - (nu + size) / 2 * np.log(1 + squares / nu)

    def moved_to(self, points: np.ndarray) -> "Mixture":
        """Return equal components at the points, each a copy of the one that is nearest.

        A dense copy is stretched along the way there.
        """
        roots = []
        nearest = self._tails(self.gaussians.squared_distances(points)).argmax(axis=0)
        for k, point in zip(nearest, points):
            root = self.roots[k]
            if self.is_dense:
                step = root.solve(point - self.means[k]) / 2
                stretch = np.outer(step, step) / (1 + math.sqrt(1 + step @ step))
                root = DenseRoot(root.as_matrix() @ (np.eye(len(point)) + stretch))
            roots.append(root)
        return Mixture(np.full(len(points), 1 / len(points)), points, tuple(roots))

    def extended(
        self, points: np.ndarray, log_weights: np.ndarray, log_proposal: np.ndarray
    ) -> "Mixture":
        """Add components at the heaviest points, and fit them all to the weighted points.

        The weights are the ratio of a density to that of the points, which is `log_proposal`.
        """
        parameters = self.dimension * (self.dimension + 3) // 2
        room = len(points) // (_POINTS_PER_PARAMETER * parameters)
        total = max(len(self.shares), min(room, _MOST_COMPONENTS, 2 * len(self.shares) + 1))
        mixture, left = self._pruned(total - total // _REPLACED, points, log_weights), log_weights
        while (count := len(mixture.shares) + 1) <= total:
            new = mixture.moved_to(points[None, np.argmax(left)])
            mixture = mixture.blended(new, 1 / count)
            gain = new.log_density(points) - math.log(count) - log_proposal
            left = left - np.logaddexp(0, gain)
        fitted = mixture.refitted(points, log_weights)
        # Small components lie in the tails, where a surplus of points is a cheap safeguard.
        roots = np.sqrt(fitted.shares)
        return dataclasses.replace(fitted, shares=roots / roots.sum())

    def refitted(self, points: np.ndarray, log_weights: np.ndarray) -> "Mixture":
        """Expectation-maximisation on weighted points, tempered until enough of them count."""
        most = _MOST_EFFECTIVE * np.isfinite(log_weights).sum()
        wanted = min(most, _EFFECTIVE_PER_CENTRE * self.means.size)
        weights, mixture = flattened(log_weights, wanted)[0], self
        counted = weights > _NEGLIGIBLE_WEIGHT / len(weights)
        points, weights = points[counted], weights[counted]
        for _ in range(1 if len(self.shares) == 1 else _STEPS):
            members = weights * mixture._members(points)
            fits = [self._fit_component(k, points, row) for k, row in enumerate(members)]
            shares = members.sum(axis=1) + _SHARE_BONUS / len(members)
            means, roots = zip(*fits)
            mixture = Mixture(shares / shares.sum(), np.array(means), roots)
        return mixture

    def _pruned(self, count: int, points: np.ndarray, log_weights: np.ndarray) -> "Mixture":
        """Drop the components whose points others could take over."""
        if count >= len(self.shares):
            return self
        members, weights = self._members(points), np.exp(normalised(log_weights))
        kept = list(range(len(self.shares)))
        while len(kept) > count:
            own = members[kept] / (members[kept].sum(axis=0) + _TINY)
            del kept[np.argmin(own**2 @ weights / (own @ weights + _TINY))]
        shares = self.shares[kept] / self.shares[kept].sum()
        return Mixture(shares, self.means[kept], tuple(self.roots[k] for k in kept))

    def _members(self, points: np.ndarray) -> np.ndarray:
        """The chance that each point is from each Gaussian, as (components, points)."""
        terms = self.gaussians.log_components(points)
        terms = np.exp(np.maximum(terms - terms.max(axis=0), math.log(_TINY)))
        return terms / terms.sum(axis=0)

    def _fit_component(
        self, k: int, points: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, Root]:
        """Weighted moments, shrunk towards the component's own while the points are few."""
        if weights.sum() < _EMPTY:
            return self.means[k], self.roots[k]
        near = np.flatnonzero(weights > _NEGLIGIBLE_WEIGHT * weights.mean())
        points, weights = points.take(near, axis=0), weights.take(near)
        weights /= weights.sum()
        trust = 1 / (1 + (self.dimension + 2) * np.sum(weights**2))
        local = self.roots[k].solve(points - self.means[k])
        shift = trust * (weights @ local)
        scatter = ((local - shift).T * weights) @ (local - shift)
        root = np.linalg.cholesky(trust * scatter + (1 - trust) * np.eye(self.dimension))
        factor = self.roots[k].as_matrix()
        return self.means[k] + factor @ shift, DenseRoot(factor @ root)
