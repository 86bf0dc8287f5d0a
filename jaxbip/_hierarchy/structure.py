"""Find what can be exploited in a family, and build the exact chart of a linear one."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._batch.memory import MOST_STORED
from .._core.derivatives import depends_on_first
from .._core.inputs import epsilon
from .._forward.linear import Linear
from .._optimise.conjugate import least_squares_form
from .charts import Anchor, Atlas, Chart, Quadratic, Refitted
from .family import Family
from .shorthand import Shorthand

MOST_REFACTORED = 256  # rows of a Gram matrix that is factorised at each step
_MOST_DECOMPOSED, _PROBES = 4096, 4
_SMALL_MATRIX = 2**12  # entries; using it costs less than compiling the search for a diagonal


class Structure(NamedTuple):
    """`form` and `shifted` are as in `Quadratic`; `form` is None if z is not normal at some h.

    `proportional` says that h changes the likelihood only by the level of the noise.
    """

    linear: bool
    form: str | None
    shifted: bool
    proportional: bool


def structure_of(family: Family) -> Structure:
    prior, eta = family.example, np.zeros(family.size)
    outline = jax.eval_shape(family.given, eta)
    linear = prior.is_gaussian and outline.likelihood.is_least_squares
    linear = linear and (isinstance(outline.forward, Linear) or _is_affine(family, outline))
    if isinstance(family, Shorthand):
        alike = prior.is_gaussian or not family.has("delta")
        scalar = alike and not family.has("theta") and not family.has("modes")
        form = ("scalar" if scalar else "diagonal") if prior.white_mask.all() else None
        return Structure(linear, form, False, True)
    if not prior.is_gaussian:
        return Structure(False, None, False, False)
    generator = np.random.default_rng(0)
    etas = generator.standard_normal((_PROBES, family.size))
    gaps = np.array(_departures(family, etas, generator.standard_normal(prior.dimension)))
    finite = np.isfinite(gaps).all(axis=0)
    diagonal, scalar, unshifted, proportional = np.all(gaps[:, finite] < epsilon() ** 0.6, axis=1)
    if finite.sum() < _PROBES / 2:
        return Structure(linear, None, False, False)
    form = "dense" if not diagonal else "scalar" if scalar else "diagonal"
    return Structure(linear, form, not unshifted, bool(proportional))


def _is_affine(family: Family, outline: Any) -> bool:
    """Whether the program of the model's derivative never reads u."""
    if outline.is_external:
        return False

    def derivative(u: Any, eta: jax.Array, v: Any) -> Any:
        likelihood = family.given(eta).likelihood
        outputs, pull = jax.vjp(lambda u: likelihood.outputs(u)[0], u)
        return pull(v * jnp.ones_like(outputs))

    return not depends_on_first(derivative, family.example.template, np.zeros(family.size), 1.0)


def _gap(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.max(jnp.abs(a - b) / (jnp.abs(a) + jnp.abs(b) + 1e-3 * jnp.mean(jnp.abs(a)) + 1e-30))


@jax.jit
def _departures(family: Family, etas: jax.Array, v: jax.Array) -> Any:
    """From a diagonal, scalar and unshifted change of prior, and from a proportional likelihood."""
    base = family.given(0 * etas[0])
    u = base.prior.to_u(v)

    def departures(eta: jax.Array) -> Any:
        shift, push = jax.linearize(lambda z: family.carried(eta, 0 * eta, z), 0 * v)
        scales, change = push(0 * v + 1), jnp.ones(())
        if base.likelihood.is_least_squares:
            old, new = base.likelihood.residual(u), family.given(eta).likelihood.residual(u)
            change = _gap(old * jnp.linalg.norm(new), new * jnp.linalg.norm(old))
        return _gap(push(v), scales * v), _gap(scales, scales[0]), jnp.abs(shift).max(), change

    return jax.lax.map(departures, etas)


def exact_atlas(family: Family, structure: Structure) -> Atlas | None:
    """None if the problem is not linear-Gaussian, or too large to factorise."""
    if not structure.linear:
        return None
    eta, unknowns = family.untruncated(np.zeros(family.size)), family.example.dimension
    data = jax.eval_shape(family.given, eta).likelihood.size
    fewer, storable = min(data, unknowns), data * unknowns <= 2 * MOST_STORED
    chart: Chart | None = None
    if structure.proportional and structure.form is not None:
        parts = None
        small = structure.form == "scalar" and fewer * unknowns <= _SMALL_MATRIX
        if structure.form != "dense" and unknowns > 16 and data > 64 and not small:
            parts = _diagonal(family, eta)
        most = _MOST_DECOMPOSED if structure.form == "scalar" else MOST_REFACTORED
        if parts is None and storable and fewer <= most:
            parts = _thin(family, eta, structure.form == "scalar")
        if parts is not None:
            level, anchor = anchored(family, eta, np.zeros(unknowns))
            fields: Any = eta, *parts, level, anchor, None, None, structure.form, structure.shifted
            chart = Quadratic(*fields)
    elif storable and fewer <= MOST_REFACTORED:
        chart = Refitted()
    if chart is None:
        return None
    charts = jax.tree.map(lambda leaf: np.asarray(leaf)[None], chart)
    return Atlas(family, charts, eta, np.zeros((1, unknowns)), "direct")


def anchored(family: Family, eta: np.ndarray, z: np.ndarray) -> tuple[Any, Anchor | None]:
    return (0.0, None) if isinstance(family, Shorthand) else _anchored(family, eta, z)


@jax.jit
def _anchored(family: Family, eta: jax.Array, z: jax.Array) -> tuple[jax.Array, Anchor]:
    problem = family.given(eta)
    u = problem.prior.to_u(z)
    outputs = problem.likelihood.outputs(u)[0]
    anchor = Anchor(outputs, u, jnp.cos(jnp.arange(outputs.size)).reshape(outputs.shape), 1.0)
    level, curvature = anchor.under(problem.likelihood)
    return level, anchor._replace(curvature=curvature)


def _thin(family: Family, eta: np.ndarray, orthonormal: bool) -> Any:
    rows, targets, floor = (np.asarray(part, float) for part in _rows(family, eta))
    if not np.isfinite(rows).all():
        raise RuntimeError("the linear model or the prior is not finite")
    if not orthonormal:  # the Jacobian's small columns keep their precision
        return np.ones(len(rows)), rows, targets, floor
    # Several times faster than an SVD. Only lengths times axes is used, and that keeps its digits.
    squares, left = np.linalg.eigh(rows @ rows.T)
    lengths = np.sqrt(np.maximum(squares, 1e-18 * squares[-1] + 1e-30))
    return lengths, left.T @ rows / lengths[:, None], targets @ left, floor


@jax.jit
def _rows(family: Family, eta: jax.Array) -> Any:
    return least_squares_form(family.given(eta))


def _diagonal(family: Family, eta: np.ndarray) -> Any:
    """The parts of a `Quadratic` whose Hessian is diagonal in z; None if it is not."""
    probe = np.random.default_rng(0).uniform(1, 2, family.example.dimension)
    scales, flat, probed, slopes, start = (
        np.asarray(x, float) for x in _probed(family, eta, probe)
    )
    rounding = 1024 * epsilon() * np.abs(flat).max()
    if not np.all(np.abs(probed - probe * flat) <= rounding):
        return None
    roots = np.sqrt(np.where(flat > rounding, flat, 0))
    targets = -np.divide(slopes, roots, out=np.zeros_like(roots), where=roots > 0)
    return scales * roots, None, targets, start - np.sum(targets**2) / 2


@jax.jit
def _probed(family: Family, eta: jax.Array, probe: jax.Array) -> Any:
    """In unscaled coefficients, so that a smooth prior hides nothing beneath rounding."""
    problem = family.given(eta)
    blocks = problem.prior.named(problem.prior.blocks).values()
    scales = jnp.concatenate([getattr(b, "scales", 1) * jnp.ones(b.size) for b in blocks])

    def potential(c: jax.Array) -> jax.Array:
        return jnp.sum(problem.likelihood.residual(problem.prior.to_u(c / scales)) ** 2) / 2

    (start, slopes), curve = jax.linearize(jax.value_and_grad(potential), 0 * probe)
    return scales, *jax.lax.map(curve, jnp.stack([0 * probe + 1, probe]))[1], slopes, start


def check_exact(atlas: Atlas, points: np.ndarray) -> None:
    """Structure that was only probed must hold where the chains went."""
    if isinstance(atlas.family, Shorthand):
        return
    chosen = points[np.linspace(0, len(points) - 1, 16).astype(int)]
    true, assumed = np.asarray(_both_energies(atlas, chosen))
    if not np.all(np.abs(true - assumed) <= 0.01 + epsilon() ** 0.5 * np.abs(true)):
        raise RuntimeError(
            "build changes the form of the problem between values of the hyperparameters, so its "
            "exact draws are not valid; use jb.kernels.Gibbs('interweaving', inner='hmc')"
        )


@jax.jit
def _both_energies(atlas: Atlas, points: jax.Array) -> jax.Array:
    def both(x: jax.Array) -> jax.Array:
        eta, z = jnp.split(x, [atlas.family.size])
        gaussian = atlas.gaussian(eta)
        own = (jnp.sum(gaussian.local(z) ** 2) + len(z) * jnp.log(2 * jnp.pi)) / 2
        assumed = own + gaussian.log_det - atlas.log_marginal(eta)
        return jnp.stack([atlas.family.energy(eta, z), assumed])

    return jax.lax.map(both, points).T
