"""The search for the modes at which the subjects are linearised.

The joint mode is of no use, since it lies in the neck of a funnel or far from the bulk. So the
effects are integrated out by Laplace's method, and g descends on what is left. Steps in the effects
alternate with steps in g.
"""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .._core.inputs import epsilon
from .._core.module import remembered, replaced
from .._priors.product import white_point
from .._problem.forward import OutOfSteps
from .joint import Joint, on_rows
from .linearise import Linearisation, energies_and_misfits
from .solvers import Solvers
from .transport import Features, Transport, centre_at

_SCREENED = 256  # draws of g from its prior
_NARROWINGS = 1.0, 1.0, 0.5, 0.1  # of equal parts of them, as a vague prior's own draws are absurd
_SCREENING_TOLERANCE = 1e-4  # of the solver; it only has to rank the draws
_STARTS = 16  # the best of those
_MOST_ROUNDS = 64  # of steps; warm-up finishes what they leave
_FIRST_REGRID = 4  # the solver is chosen again after this many rounds, and at each doubling
_LENGTHS = np.array([0, 2, 1, 0.5, 0.25, 0.08, 0.02, 0.002])  # of a step, which are tried together
_RADIUS = 3.0  # the longest step from the origin, in white coordinates
_SETTLED = 0.02  # a fall in energy, which is that of a fifth of a standard deviation
_NEGLIGIBLE = 12.0  # a mode's log mass under the best; Laplace's method may be off by a few units
_HOPEFUL_ROUNDS = 20  # a descent goes on if this many like its last would bring it level
_SAME_MODE = 2.0  # standard deviations between two points
_LEAST_CURVATURE = 0.1  # in g; white coordinates have a spread of about one under the prior
_RESTARTS = 8  # of each subject's effects, from draws of their prior
_RESTART_WIDTH = 2.0  # times the prior's, since a mode far out in it may be wide
_RESTART_ROUNDS = 24  # Gauss-Newton's method seldom takes more from there
_NEGLIGIBLE_SUBJECT = 9.0  # a log mass under the subject's best; it changes by a few units with g
_BETTER_SUBJECT = 1.0  # a gain in log mass for which g descends again; chains jump across less
_MOST_REVISIONS = 3  # times that g descends again after some subject has found a better mode


@dataclasses.dataclass
class Mode:
    """The end of a descent, or a point on its way.

    Attributes:
        energy: minus the log density of g, with the effects integrated out.
        precision: its Hessian, made positive definite.
        fall: of the energy in the last round.
        alternative: the transport at the second modes of those subjects that have one with mass.
        ambiguous: the numbers of those subjects.
    """

    point: np.ndarray
    transport: Transport
    energy: float
    precision: np.ndarray
    fall: float
    alternative: Transport | None = None
    ambiguous: tuple[int, ...] = ()

    @property
    def log_mass(self) -> float:
        return float(-self.energy - np.linalg.slogdet(self.precision)[1] / 2)

    def contains(self, other: "Mode") -> bool:
        gap = other.transport.shared - self.transport.shared
        return bool(gap @ self.precision @ gap < _SAME_MODE**2)


class Fit:
    """A finished search.

    Attributes:
        modes: those that carry mass, most massive first.
        starts: the number of descents.
    """

    def __init__(self, joint: Joint):
        self.layout, self.generator = joint.layout, np.random.default_rng(0)
        draws = self._prior_draws(joint)
        self.solvers = Solvers(joint, draws[-1])
        with np.errstate(all="ignore"):  # failures are infinite energies
            starts = self._screened(draws)
            self.starts, self.features = len(starts), self._features(starts)
            modes = self._descend(starts)
            for revisions in range(_MOST_REVISIONS + 1):
                points = np.array([self._explored(mode) for mode in modes])
                if revisions == _MOST_REVISIONS or np.all(points == [m.point for m in modes]):
                    break
                modes = self._descend(points)
        best = max(mode.log_mass for mode in modes)
        massive = (mode for mode in modes if mode.log_mass > best - _NEGLIGIBLE)
        self.modes = sorted(massive, key=lambda mode: -mode.log_mass)

    def _prior_draws(self, joint: Joint) -> np.ndarray:
        """Draws of g, with every subject at the median of the effects, and any given modes."""
        g, x = self.layout.split(joint.prior.white_draws(self.generator, _SCREENED))
        centre, widths = np.median(g, axis=0), np.resize(_NARROWINGS, _SCREENED)[:, None]
        x = np.broadcast_to(np.median(x, axis=(0, 1)), x.shape[1:])
        given = [white_point(joint.prior, u) for u in getattr(joint.problem, "landmarks", ())]
        return np.vstack([*given, self.layout.joined(centre + widths * (g - centre), x)])

    def _screened(self, draws: np.ndarray) -> np.ndarray:
        """The best draws. A solver that gives up on most of them is strengthened."""
        solvers = self.solvers
        while True:
            energies = solvers.on(_SCREENING_TOLERANCE).energies(draws)
            finite, unsolved = np.isfinite(energies).sum(), np.isnan(energies).sum()
            if finite >= unsolved or not solvers.strengthen():
                break
        if unsolved and not finite:
            raise OutOfSteps("for a subject, at the draws from the prior")
        if not finite:
            raise ValueError(
                f"the likelihood is zero at all of {len(draws)} draws from the prior: the ODE "
                "blows up, or the noise cannot give the data, as when a prediction of zero has "
                "log-normal or proportional noise"
            )
        return draws[np.argsort(energies)[: min(_STARTS, finite)]]

    def _features(self, starts: np.ndarray) -> Features:
        g, x = self.layout.split(starts)
        move = self.generator.standard_normal(x.shape)
        joint = self.solvers.on(_SCREENING_TOLERANCE)
        points = (self.layout.joined(g, x + side * move) for side in (-1, 0, 1))
        return Features.of(*(on_rows(Joint.evaluated, joint, each)[2] for each in points))

    def _descend(self, points: np.ndarray) -> list[Mode]:
        """Descend from all the points in step, dropping those that meet or fall behind."""
        joint = self.solvers.rough(points)
        modes = [self._round(joint, point) for point in points]
        for count in range(1, _MOST_ROUNDS):
            modes = _promising(modes)
            # Descents that seem settled may only have met the edge of their grid's stability.
            is_due = count >= _FIRST_REGRID and count.bit_count() == 1
            if regrids := is_due or all(mode.fall < _SETTLED for mode in modes):
                joint = self.solvers.rough(np.array([mode.point for mode in modes]))
            modes = [
                self._round(joint, mode.point) if regrids or mode.fall >= _SETTLED else mode
                for mode in modes
            ]
            if regrids and all(mode.fall < _SETTLED for mode in modes):
                break
        return _promising(modes)

    def _round(self, joint: Joint, w: np.ndarray) -> Mode:
        """Take a step in every subject's effects, and then one in g that carries them along."""
        model = Linearisation(joint, w, with_shared=False)
        w, energies = self._effects_step(model, model)
        transport = Linearisation(joint, w, with_shared=True).transport(self.features)

        def marginal(moves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            points, log_det = on_rows(centre_at, (joint, transport), transport.shared + moves)
            values = joint.energies(points) - log_det
            return points, np.where(np.isfinite(values), values, np.inf)

        gradient, hessian = _differences(lambda moves: marginal(moves)[1], self.layout.shared)
        curvatures, axes = np.linalg.eigh(hessian)
        precision = axes * np.maximum(np.abs(curvatures), _LEAST_CURVATURE) @ axes.T
        points, values = marginal(_LENGTHS[:, None] * _step(transport.shared, gradient, precision))
        best = values.argmin()
        fall = np.nan_to_num(values[0] - values[best] + np.sum(energies[0] - energies.min(axis=0)))
        return Mode(points[best] if best else w, transport, values[best], precision, float(fall))

    def _effects_step(
        self, model: Linearisation, base: Linearisation
    ) -> tuple[np.ndarray, np.ndarray]:
        """Move each subject as far as suits it. Also return the energies at all the `_LENGTHS`.

        The prior's part in them is its expansion at `base`, which has the same g.
        """
        trials = model.x + _LENGTHS[:, None, None] * _step(model.x, model.gradient, model.precision)
        gaps, (slope, curvature) = trials - base.x, base.prior
        energies = energies_and_misfits(model.joint, self.layout.joined(model.g, trials))[1]
        energies += np.sum(gaps * (slope + curvature * gaps / 2), axis=-1)
        best = trials[energies.argmin(axis=0), np.arange(self.layout.subjects)]
        return self.layout.joined(model.g, best), energies

    def _explored(self, mode: Mode) -> np.ndarray:
        """Search each subject's effects again, and give the mode its `alternative`.

        Return its point with every subject in the most massive mode that was found for it.
        """
        layout, each = self.layout, np.arange(self.layout.subjects)
        base = Linearisation(self.solvers.rough(mode.point[None]), mode.point, with_shared=False)
        slope, curvature = base.prior
        normals = _RESTART_WIDTH * self.generator.standard_normal((_RESTARTS, *base.x.shape))
        draws = layout.joined(base.g, base.x - slope / curvature + normals / curvature**0.5)
        joint = self.solvers.rough(starts := np.vstack([mode.point, draws]))
        found = [self._effects_modes(joint, start, base) for start in starts]
        ends, precisions, masses = map(np.array, zip(*found))
        gaps = ends - ends[0]
        distances = (
            np.einsum("...j,...jk,...k", gaps, x, gaps) for x in (precisions, precisions[0])
        )
        others = np.where(np.minimum(*distances) > _SAME_MODE**2, masses, -np.inf)
        second, ratios = ends[others.argmax(axis=0), each], others.max(axis=0) - masses[0]

        def moved(which: np.ndarray) -> np.ndarray:
            return layout.joined(base.g, np.where(which[:, None], second, base.x))

        if (ambiguous := ratios > -_NEGLIGIBLE_SUBJECT).any():
            mode.ambiguous = tuple(each[ambiguous].tolist())
            model = Linearisation(joint, moved(ambiguous), with_shared=True)
            mode.alternative = model.transport(self.features)
        return moved(ratios > _BETTER_SUBJECT)

    def _effects_modes(
        self, joint: Joint, w: np.ndarray, base: Linearisation
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Descend in x alone. Return each subject's end, its precision and its log mass.

        A descent that is still under way has found no mode, and so no mass.
        """
        for _ in range(_RESTART_ROUNDS):
            model = Linearisation(joint, w, with_shared=False)
            w, energies = self._effects_step(model, base)
            if not (falling := energies[0] - energies.min(axis=0) > _SETTLED).any():
                break
        masses = -energies.min(axis=0) - np.linalg.slogdet(model.precision)[1] / 2
        return self.layout.split(w)[1], model.precision, np.where(falling, -np.inf, masses)


def fit_of(problem: Any) -> Fit:
    """Return the search for this problem, which is made once and depends on no key."""

    def search() -> Fit:
        return Fit(jax.device_put(Joint.of(replaced(problem))))  # a memo must not hold its owner

    fit = copy.copy(remembered(problem, "population", search))
    fit.solvers = copy.copy(fit.solvers)  # a run may strengthen them, which the next must not see
    return fit


def _promising(modes: list[Mode]) -> list[Mode]:
    kept: list[Mode] = []
    for mode in sorted(modes, key=lambda mode: mode.energy):
        hope = mode.log_mass + _HOPEFUL_ROUNDS * mode.fall + _NEGLIGIBLE
        if not kept or (hope > kept[0].log_mass and not any(x.contains(mode) for x in kept)):
            kept.append(mode)
    return kept


def _step(point: np.ndarray, gradient: np.ndarray, precision: np.ndarray) -> np.ndarray:
    """Newton's step along the last axis, damped to stay within a radius."""
    radius = _RADIUS + np.linalg.norm(point, axis=-1)
    damping = np.linalg.norm(gradient, axis=-1) / radius
    curvatures, axes = np.linalg.eigh(np.nan_to_num(precision))
    along = (gradient[..., None, :] @ axes)[..., 0, :] / (np.abs(curvatures) + damping[..., None])
    return -np.nan_to_num((axes @ along[..., None])[..., 0])


def _differences(
    function: Callable[[np.ndarray], np.ndarray], size: int
) -> tuple[np.ndarray, np.ndarray]:
    """The gradient and the Hessian at zero of a function of rows, by central differences."""
    step, units = epsilon() ** 0.25, np.eye(size)
    first, second = np.triu_indices(size, 1)
    moves = step * np.vstack([units, units[first] + units[second]])
    values = function(np.vstack([np.zeros(size), moves, -moves]))
    above, below = np.split(np.where(np.isfinite(values - values[0]), values - values[0], 0)[1:], 2)
    bends = (above + below) / step**2
    hessian, mixed = np.diag(bends[:size]), (bends[size:] - bends[first] - bends[second]) / 2
    hessian[first, second] = hessian[second, first] = mixed
    return (above - below)[:size] / (2 * step), hessian
