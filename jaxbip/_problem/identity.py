"""What tells one problem from another, for checkpoints.

JAX code is known by its traced program and constants. Those change with an upgrade, so its values
at a few points are kept too, which can still refute. A simulator is known by its declared version
and by its runs.
"""

import hashlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from .._core.fingerprint import Fingerprint, fingerprint
from .._core.inputs import KeyLike, PyTree, as_key, float_dtype
from .._runtime.batch import map_rows
from .._runtime.claims import Program, Simulators
from .._runtime.files import key_text
from .estimator import is_estimated
from .forward import ExternalModel
from .problem import white_potential
from .random_problem import RandomProblem, conditional_of, exact_of

# These three fix values that checkpoints store, so a change needs a new file format.
_POINTS = 8  # at which a problem is evaluated
_FREQUENCY = 7  # of the sines that make those points
_MOST_ENTRIES = 64  # of each block of u that are kept


def digest(*parts: str | ArrayLike) -> str:
    """Hash text and arrays together."""
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(part.encode() if isinstance(part, str) else np.ascontiguousarray(part).data)
    return hashed.hexdigest()


def probes(dimension: int) -> np.ndarray:
    """Return white points that depend on no random generator."""
    return np.sin(
        np.outer(np.arange(1, _POINTS + 1), np.sqrt(np.arange(2, dimension + 2))) * _FREQUENCY
    )


def run_identity(kind: str, key: KeyLike, problem: Any, **settings: object) -> dict[str, Any]:
    """Return all that a checkpoint compares: the kind of run, its key, settings and problem."""
    common: dict[str, Any] = {"kind": kind, "precision": float_dtype().name, "key": key_text(key)}
    if near := jax.tree.leaves(getattr(exact_of(problem), "near", None)):
        common["set of given modes"] = np.concatenate([np.ravel(x) for x in near])
    return common | {f"setting of {n}": x for n, x in settings.items()} | identity_of(problem)


def prior_identity(problem: Any) -> np.ndarray:
    """Return the values of u and of the log prior density at the `probes`."""
    points = probes((prior := exact_of(problem).prior).dimension)
    u = [
        x.reshape(_POINTS, -1)[:, :_MOST_ENTRIES] for x in jax.tree.leaves(prior.to_u_rows(points))
    ]
    return np.column_stack([*u, map_rows(_log_prior, problem, points)])


def traced(function: Callable[..., PyTree], shared: PyTree, dimension: int) -> Fingerprint:
    """Fingerprint `function(shared, w)`. What it does not read of `shared` leaves no mark."""
    return fingerprint(jax.make_jaxpr(lambda w: function(shared, w))(np.zeros(dimension)))


def identity_of(problem: Any) -> dict[str, Any]:
    """Return the parts of an ordinary, random or hierarchical problem that checkpoints compare."""
    plain, points = problem, probes(size := exact_of(problem).prior.dimension)
    if hasattr(problem, "conditional"):
        plain = jax.jit(type(problem).conditional)(problem, points[0])[0]
    exact = exact_of(plain)
    values = {"prior": prior_identity(problem)}
    programs: dict[str, Callable[..., PyTree]] = {"prior": _whole_prior}
    if exact is plain or not is_estimated(plain):
        values["model or noise"] = map_rows(_potential, problem, points)
        programs["model or noise"] = _whole_likelihood
    if exact is not plain:
        values["approximation"] = map_rows(_drawn_potential, problem, points)
        programs["approximation"] = _drawn_potential
    marks = {part: traced(function, problem, size) for part, function in programs.items()}
    data = "" if exact.data is None else digest(np.nan_to_num(exact.data, nan=np.pi))
    parts = {part: (values[part], Program.of(mark)) for part, mark in marks.items()}
    return {"data": data, **parts, **_simulators(*marks.values())}


def approximation_identity(random: RandomProblem, size: int) -> dict[str, Any]:
    """Return the parts that a checkpoint compares for one member of a family."""
    mark = traced(_drawn_potential, random, random.exact.prior.dimension)
    parts = {"approximation": ("", Program.of(mark)), **_simulators(mark)}
    return {f"{part} of size {size}": x for part, x in parts.items()}


def _simulators(*marks: Fingerprint) -> dict[str, Simulators]:
    """The black boxes that these programs call, and whether they have other callbacks too."""
    callbacks = [call for mark in marks for call in mark.callbacks]
    boxes = [call for call in callbacks if hasattr(call, "runner")]
    opaque = not all(getattr(call, "recalls", False) for call in callbacks)
    return {"simulator": Simulators(list(dict.fromkeys(boxes)), opaque)}


def _conditional(problem: Any, w: jax.Array) -> tuple[Any, Any, jax.Array]:
    """The ordinary or random problem at w, its exact problem, and the part of w that they see."""
    own, z = conditional_of(problem, w)
    return own, exact_of(own), z


def _log_prior(problem: Any, w: jax.Array) -> jax.Array:
    _, exact, z = _conditional(problem, w)
    leading = problem.hyperprior.white_log_density(w[: -len(z)]) if len(z) < len(w) else 0
    return leading + exact.prior.white_log_density(z)


def _potential(problem: Any, w: jax.Array) -> Any:
    _, exact, z = _conditional(problem, w)

    def of_a_part(part: Any, u: PyTree, _: object) -> jax.Array:
        if not isinstance(getattr(part, "forward", None), ExternalModel):
            return part.potential(u)
        # A made-up prediction shows the noise model at no cost in runs.
        return part.score(1 + w[0] ** 2 + np.zeros(part.observations.prediction_shape), u)

    return sum(jax.tree.leaves(exact.likelihood.over_parts(of_a_part, exact.prior.to_u(z))))


def _whole_prior(problem: Any, w: jax.Array) -> PyTree:
    return _log_prior(problem, w), exact_of(problem).prior.to_u(w)


def _whole_likelihood(problem: Any, w: jax.Array) -> PyTree:
    _, exact, z = _conditional(problem, w)
    return white_potential(exact, z), exact.likelihood.constant


def _drawn_potential(problem: Any, w: jax.Array) -> jax.Array:
    random, exact, z = _conditional(problem, w)
    drawn = random.law.drawn(exact.likelihood, as_key(0))
    return drawn.potential(exact.prior.to_u(z))
