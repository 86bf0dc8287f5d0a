"""The Gauss-Newton model of every subject's misfit at one point.

Derivatives of the solution are central differences. One pair of solves serves an effect of all the
subjects at once, and no gradient has to be compiled. The model only shapes starts and proposals,
so it may treat the noise and the prior as independent between subjects whether or not they are.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from .._core.inputs import PyTree, epsilon
from .._core.module import replaced
from .._problem.gaussian_noise import GaussianObservations
from .joint import Joint, on_rows
from .transport import Features, Transport, centre_at

_RANK_MARGIN = 30  # times the root of the precision; a smaller singular value may be all error


class NoiseTerms(NamedTuple):
    """Each row's misfit, and the slope and the curvature of the total in each prediction.

    The prior's slope and curvature in the effects come along, to spare a program.
    """

    misfit: Any
    slope: Any
    curvature: Any
    prior: tuple[Any, Any]


class Linearisation:
    """The model at w, on the host. Without `with_shared`, it covers only changes of the effects.

    Attributes:
        gradient, precision: of each subject's energy in its effects, with a first axis of subjects.
        prior: the slope and the curvature of the prior's part in that.
    """

    def __init__(self, joint: Joint, w: np.ndarray, with_shared: bool):
        members = _members(joint)
        self.joint, layout, step = joint, joint.layout, epsilon() ** (1 / 3)
        self.g, self.x = layout.split(w)
        units = np.eye(layout.own + layout.shared)[: None if with_shared else layout.own]
        moves = _moves(step * units)
        of_x, of_g = np.split(moves, [layout.own], axis=1)
        points = layout.joined(self.g + of_g, self.x + of_x[:, None])
        _, predictions, self._coefficients = on_rows(Joint.evaluated, joint, points)
        fixed = np.broadcast_to(predictions[0], predictions.shape)
        terms, self._step = on_rows(noise_terms, joint, (points, fixed)), step
        rows, own = members.shape[1], slice(layout.own)

        def by_subject(x: np.ndarray) -> np.ndarray:
            return (members @ x.reshape(rows, -1)).reshape(-1, *x.shape[1:])

        jacobian = self._derivative(predictions).reshape(rows, -1, len(units))
        slope, weight = (x[0].reshape(rows, -1, 1) for x in (terms.slope, terms.curvature))
        self._slope = by_subject(np.sum(slope * jacobian, axis=1))
        self._information = by_subject((weight * jacobian).mT @ jacobian)
        # An effect may also set the noise. The square of its score stands for its information.
        direct = self._derivative(terms.misfit)[:, own]
        self._stiffness, self._weights = by_subject(direct**2), terms.curvature
        self.prior = terms.prior[0][0], terms.prior[1][0]
        self.gradient = self._slope[:, own] + by_subject(direct) + self.prior[0]
        diagonal = np.eye(layout.own) * (self._stiffness + self.prior[1])[:, None]
        self.precision = self._information[:, own, own] + diagonal

    def _derivative(self, values: np.ndarray) -> np.ndarray:
        """Differences along the moves, as a last axis. They are zero where the model failed."""
        above, below = np.split(values[1:], 2)
        slopes = np.moveaxis(above - below, 0, -1) / (2 * self._step)
        return np.where(np.isfinite(slopes), slopes, 0)

    def transport(self, features: Features) -> Transport:
        """Express the model in the features, in which it holds for other values of g too."""
        values, own = np.moveaxis(features(self._coefficients), 0, -1), self.joint.layout.own
        jacobian = self._derivative(values)
        sizes = np.linalg.norm(jacobian, axis=-1, keepdims=True)
        sizes[sizes == 0] = 1
        inverse = np.linalg.pinv(jacobian / sizes, _RANK_MARGIN * epsilon() ** 0.5) / sizes.mT
        weights = self._weights.reshape(len(self._weights), -1)
        gains = self._derivative(np.log(weights[:, weights[0] > 0]))[:, own:]
        transport = Transport(
            features,
            shared=self.g,
            effects=self.x.T,
            reference=values[0].T,
            slope=np.einsum("iq,iqm->mi", self._slope, inverse),
            information=np.moveaxis(inverse.mT @ self._information @ inverse, 0, -1),
            gain=np.median(gains, axis=0) if len(gains) else 0 * self.g,
            stiffness=self._stiffness.T,
            offset=0 * self.x.T,
            drift=np.zeros((len(self.g), *self.x.T.shape)),
        )
        moves = _moves(self._step * np.eye(len(self.g)))
        images = on_rows(centre_at, (self.joint, transport), self.g + moves)[0]
        means = self.joint.layout.split(images)[1]
        return replaced(transport, offset=(self.x - means[0]).T, drift=self._derivative(means).T)


def _moves(steps: np.ndarray) -> np.ndarray:
    """No move, each of the steps, and each of their opposites."""
    return np.vstack([0 * steps[0], steps, -steps])


def energies_and_misfits(joint: Joint, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each point's energy, and each subject's misfit, which is infinite where it fails."""
    energies, predictions, _ = on_rows(Joint.evaluated, joint, points)
    misfits = (_members(joint) @ on_rows(noise_terms, joint, (points, predictions)).misfit.T).T
    return energies, np.where(np.isfinite(misfits), misfits, np.inf)


def _members(joint: Joint) -> sparse.csr_array:
    """The matrix that sums over the rows of each subject."""
    subjects = np.ravel(joint.row_subjects)
    return sparse.csr_array((np.ones(len(subjects)), (subjects, np.arange(len(subjects)))))


def noise_terms(joint: Joint, row: tuple[jax.Array, jax.Array]) -> NoiseTerms:
    """Return the terms for a white point and a prediction, which need not belong together."""
    w, prediction = row
    plain, z = joint.given(w)
    u = plain.prior.to_u(z)
    likelihood: Any = plain.likelihood
    slope, curvature = jax.jvp(
        jax.grad(lambda prediction: likelihood.score(prediction, u)),
        (prediction,),
        (jnp.ones_like(prediction),),
    )
    # Laplace noise has no curvature, and the square of its score is its information.
    curvature = jnp.where(curvature == 0, slope**2, jnp.abs(curvature))
    slope, curvature = (jnp.where(jnp.isfinite(x), x, 0) for x in (slope, curvature))
    misfits = _misfits(likelihood.observations, prediction, u).reshape(joint.row_subjects.size, -1)
    prior = joint.prior_expansion(*joint.layout.split(w))
    return NoiseTerms(misfits.sum(axis=1), slope, curvature, prior)


def _misfits(observations: Any, prediction: jax.Array, u: PyTree) -> jax.Array:
    if not isinstance(observations, GaussianObservations):
        return -observations.log_densities(prediction, u)
    scales = observations.whiten(jnp.ones_like(observations.values), u)
    squares = observations.whitened_residual(prediction, u) ** 2
    return squares / 2 - jnp.log(jnp.where(observations.observed, scales, 1))
