"""Coordinates in which each subject's effects are nearly standard normal, whatever g is.

Effects that the data pin down must follow the population's mean and spread, and effects that they
do not must keep their white coordinates. Either choice alone leaves a funnel. So we take
x_i = m_i(g) + L_i(g)^-T xi_i, where m_i and L_i L_i^T are the mean and the precision of a normal
approximation to the law of x_i given g and the data.

That law takes no solve. A subject's misfit is replaced by a quadratic in its features, which are
the coefficients of its ODE on the scale where they are most nearly affine in x_i. The map is one to
one and its Jacobian is known, so a poor approximation costs time and changes no result.
"""

from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._core.module import Module
from .joint import Joint

_LARGEST_GAIN = 10.0  # in the logarithm of the noise's precision, far beyond its posterior range
_SCALES = "log", "plain", "logit"
_CLEARLY_BETTER = 0.1  # times the bend on an earlier scale, which wins ties
_NO_BEND = 1e-3  # a second difference this much smaller than the first does no harm


class Features(Module):
    """The coefficients that depend on w, each with the scale on which it is taken."""

    chosen: tuple[tuple[int, str], ...] = eqx.field(static=True)

    @classmethod
    def of(cls, below: np.ndarray, middle: np.ndarray, above: np.ndarray) -> Self:
        """Choose from coefficients at x - d, x and x + d, each as (point, subject, coefficient)."""
        chosen = []
        for j, values in enumerate(np.moveaxis(np.stack([below, middle, above]), -1, 0)):
            if not np.isfinite(values).all() or not np.ptp(values, axis=(0, 1)).any():
                continue
            signed = np.sign(values)
            bends: dict[str, float] = {}
            has_sign = signed.any() and np.all(signed == signed[:1, :1])
            allowed = has_sign, True, np.all((values > 0) & (values < 1))
            for scale in (scale for scale, fits in zip(_SCALES, allowed) if fits):
                low, mid, high = _scaled(values, scale, np)
                bend = np.abs(low - 2 * mid + high).sum() / (np.abs(high - low).sum() or np.inf)
                if max(bend, _NO_BEND) < _CLEARLY_BETTER * min(bends.values(), default=np.inf):
                    bends[scale] = bend
            chosen.append((j, list(bends)[-1]))
        return cls(tuple(chosen or [(0, "plain")]))

    def __call__(self, coefficients: Any) -> Any:
        """Return the features along a first axis, in place of the coefficients along the last."""
        xp = np if isinstance(coefficients, np.ndarray) else jnp
        return xp.stack([_scaled(coefficients[..., j], scale, xp) for j, scale in self.chosen])


def _scaled(value: Any, scale: str, xp: Any) -> Any:
    """It is finite everywhere, as a probe cannot show that a coefficient keeps its sign."""

    def log(x: Any) -> Any:
        return xp.log(xp.where(x == 0, 1, xp.abs(x)))

    return value if scale == "plain" else log(value) - (log(1 - value) if scale == "logit" else 0)


class Transport(Module):
    """The model behind the map from (g, xi) to w. Subjects run along the last axis of arrays.

    With d the change of a subject's features from the reference, its misfit is taken to be
    exp(gain . (g - shared)) (slope . d + d . information d / 2).

    Attributes:
        shared, effects, reference: g, x and the features at the point of linearisation.
        stiffness: further curvature in each effect, from its part in the noise.
        offset: it makes the point of linearisation the image of xi = 0.
        drift: the derivative of m in g. The features are expanded at the x that it predicts.
    """

    features: Features
    shared: Any
    effects: Any
    reference: Any
    slope: Any
    information: Any
    gain: Any
    stiffness: Any
    offset: Any
    drift: Any

    def given(self, joint: Joint, g: jax.Array) -> "Gaussians":
        """Return the approximate law of each subject's effects."""
        layout, change = joint.layout, g - self.shared
        x = (self.effects + jnp.sum(self.drift * change[:, None, None], axis=0)).T

        def features(x: jax.Array) -> jax.Array:
            return self.features(joint.coefficients(layout.joined(g, x)))

        # Subjects do not interact, so one tangent gives a column of every subject's Jacobian.
        (values, push), units = jax.linearize(features, x), np.eye(layout.own)
        jacobian = jax.vmap(lambda unit: push(jnp.broadcast_to(unit, x.shape)))(units)
        gain = jnp.exp(jnp.clip(jnp.sum(self.gain * change), -_LARGEST_GAIN, _LARGEST_GAIN))
        weighted = gain * jnp.sum(jacobian[:, :, None] * self.information, axis=1)
        prior_slope, prior_curvature = joint.prior_expansion(g, x)
        slope = jnp.sum(gain * jacobian * self.slope + weighted * (values - self.reference), axis=1)
        precision = jnp.sum(weighted[:, None] * jacobian, axis=2)
        precision += units[..., None] * (prior_curvature.T + self.stiffness)
        return Gaussians.of(x.T + self.offset, slope + prior_slope.T, precision)


class Gaussians(NamedTuple):
    """A normal law for each subject, along the last axis: x = origin + L^-T (xi + shift).

    The linear algebra is written out, so that it vectorises over the subjects.

    Attributes:
        scales, columns: the reciprocals of L's diagonal, and its columns below that.
    """

    origin: jax.Array
    shift: list[jax.Array]
    scales: list[jax.Array]
    columns: list[jax.Array]

    @classmethod
    def of(cls, origin: jax.Array, slope: jax.Array, precision: jax.Array) -> Self:
        """Factorise the energy with this slope at `origin`, and the Hessian L L^T."""
        laws = cls(origin, [], [], [])
        for _ in origin:
            laws.scales.append(scale := jax.lax.rsqrt(precision[0, 0]))
            laws.columns.append(column := scale * precision[1:, 0])
            laws.shift.append(shift := -scale * slope[0])
            precision = precision[1:, 1:] - column[:, None] * column
            slope = slope[1:] + column * shift
        return laws

    @property
    def log_det(self) -> jax.Array:
        """log |det dx/dxi| of each subject."""
        return jnp.sum(jnp.log(jnp.stack(self.scales)), axis=0)

    def point(self, xi: jax.Array) -> jax.Array:
        """Return x."""
        later = xi[:0]
        for j in reversed(range(len(xi))):
            right = xi[j] + self.shift[j] - jnp.sum(self.columns[j] * later, axis=0)
            later = jnp.concatenate([(self.scales[j] * right)[None], later])
        return self.origin + later

    def standardised(self, x: jax.Array) -> jax.Array:
        """Return xi."""
        gap, rows = x - self.origin, enumerate(zip(self.shift, self.scales, self.columns))
        return jnp.stack(
            [gap[j] / s + jnp.sum(c * gap[j + 1 :], axis=0) - shift for j, (shift, s, c) in rows]
        )


def centre_at(shared: tuple[Joint, Transport], g: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the w that has xi = 0, and log |det dx/dxi|, in the form that `on_rows` takes."""
    joint, transport = shared
    laws = transport.given(joint, g)
    return joint.layout.joined(g, laws.point(0 * laws.origin).T), jnp.sum(laws.log_det)
