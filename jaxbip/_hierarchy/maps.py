"""Moves on (eta, w), where a map takes a standard normal w to a near draw of z given y and h.

The Laplace map is a chart's affine one. The implicit map then solves z + P n(z) = that point, for
the chart's `response` P and `defect` n, which is randomise-then-optimise. Its weight is exp(-Psi).
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._core.inputs import epsilon
from .._core.products import full_precision
from .._core.randomness import quick_normals
from .._mcmc.kernel import chosen
from .charts import Atlas
from .holding import Site
from .proposal import Proposal

STAY, REDRAW, SHIFT, JUMP = range(4)
_MOST_ITERATIONS, _WALK_SHARE = 50, 0.25


def placed(
    family: Any, atlas: Atlas, implicit: bool, label: Any, eta: Any, w: Any, noises: Any
) -> tuple[jax.Array, jax.Array]:
    """z and Psi. Psi is NaN where the model fails or the implicit map finds no root."""
    gaussian, chart = atlas.gaussian(eta, label), atlas.chart(label)
    z, log_det = gaussian.point(w), gaussian.log_det
    if implicit:

        def residual(n: jax.Array, straight: jax.Array = z) -> jax.Array:
            return n - chart.defect(atlas.family, eta, gaussian, straight - gaussian.response(n))

        n = _root(residual, len(chart.lengths))
        z -= gaussian.response(n)
        log_det -= jnp.linalg.slogdet(jax.jacrev(residual)(n))[1]
    energy = family.energy(eta, z, noises) - atlas.claims(eta, z)[label]
    return z, energy - log_det - jnp.sum(w**2) / 2


def _root(residual: Any, size: int) -> jax.Array:
    """By Broyden's method from zero, where the Jacobian is near the identity; NaN if it fails."""
    tolerance = epsilon() ** 0.4

    def iterate(carry: Any) -> Any:
        count, x, value, inverse, step = carry
        trial = residual(x + step)
        image, row = inverse @ (trial - value), step @ inverse
        updated = inverse + jnp.outer(step - image, row) / (step @ image)
        inverse = jnp.where(jnp.isfinite(updated).all(), updated, inverse)
        accept = (count == 0) | (trial @ trial < 2 * value @ value)
        x, value = chosen(accept, (x + step, trial), (x, value))
        return count + 1, x, value, inverse, jnp.where(accept, -inverse @ value, step / 3)

    def unsolved(carry: Any) -> jax.Array:
        return (carry[0] < _MOST_ITERATIONS) & (carry[2] @ carry[2] > tolerance**2)

    start = 0, jnp.zeros(size), jnp.ones(size), jnp.eye(size), jnp.zeros(size)
    with full_precision():
        _, x, value, *_ = jax.lax.while_loop(unsolved, iterate, start)
    return jnp.where(value @ value <= tolerance**2, x, jnp.nan)


def remapped(
    family: Any,
    atlas: Atlas,
    proposal: Proposal,
    key: jax.Array,
    site: Site,
    moves: Sequence[int],
    implicit: bool = False,
    samples: int = 1,
) -> tuple[Site, Any]:
    """Metropolis moves that REDRAW w, SHIFT eta or JUMP to another chart; and whether one failed.

    With several `samples` of w, the mean weight is a pseudo-marginal estimate of the evidence.

    The implicit map may have several roots. Its moves are reversible only from the root that the
    solver finds, so from any other the chain stays, and other moves must take it on.
    """
    label_key, start_key, move_key = jax.random.split(key, 3)
    label, size = atlas.label(label_key, site.eta, site.z), len(site.z)
    gaussian, straight = atlas.gaussian(site.eta, label), site.z
    if implicit:
        defect = atlas.chart(label).defect(atlas.family, site.eta, gaussian, site.z)
        straight += gaussian.response(defect)
    companions = quick_normals(start_key, (samples - 1) * size, 0)[0].reshape(-1, size)
    kinds = jnp.array([STAY, *moves])

    def move(i: Any, carry: Any) -> Any:
        (label, eta, w, z, psi), failed = carry
        own_key, fresh_key = jax.random.split(jax.random.fold_in(move_key, i))
        normals, uniforms = quick_normals(own_key, len(eta), 4)
        shifted, gain = proposal.step(eta, normals, uniforms[0], uniforms[1] < _WALK_SHARE)
        new_eta, gain = chosen(kinds[i] == SHIFT, (shifted, gain), (eta, 0 * gain))
        new_label = jnp.where(kinds[i] == JUMP, (uniforms[0] * atlas.count).astype(int), label)
        new_w = w
        if REDRAW in moves:
            fresh = quick_normals(fresh_key, w.size, 0)[0].reshape(w.shape)
            new_w = jnp.where(kinds[i] == REDRAW, fresh, w)

        def place(w: jax.Array) -> Any:
            return placed(family, atlas, implicit, new_label, new_eta, w, site.noises)

        if samples == 1:
            new_z, new_psi = place(new_w[0])
        else:
            zs, psis = jax.vmap(place)(new_w)
            log_weights = jnp.where(jnp.isnan(psis), -jnp.inf, -psis)
            shares = jnp.cumsum(jax.nn.softmax(log_weights))
            new_z, new_psi = zs[jnp.sum(shares[:-1] < uniforms[2])], -jax.nn.logsumexp(log_weights)
        accept = (i == 0) | (jnp.log(uniforms[3]) < psi - new_psi - gain)
        failed |= jnp.isnan(new_psi)
        if implicit:
            gap = jnp.linalg.norm(new_z - z) + jnp.linalg.norm(gaussian.seen(new_z - z))
            new_psi = jnp.where((i > 0) | (gap < epsilon() ** 0.2), new_psi, -jnp.inf)
        new_z = jnp.where((i == 0) & ((samples == 1) | ~jnp.isfinite(new_psi)), z, new_z)
        new = new_label, new_eta, new_w, new_z, new_psi
        return chosen(accept, new, (label, eta, w, z, psi)), failed

    w = jnp.vstack([gaussian.local(straight), companions])
    start = jnp.asarray(label, int), site.eta, w, site.z, 0 * site.eta[0]
    (_, eta, _, z, _), failed = jax.lax.fori_loop(0, len(kinds), move, (start, jnp.array(False)))
    return Site(eta, z, site.noises), failed
