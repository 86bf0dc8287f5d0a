"""What tells one problem from another, for checkpoints.

Models are known by their values, which survive upgrades and harmless edits. A simulator's runs
are too dear for that, so it is known by its code.
"""

import functools
import hashlib
import inspect
from typing import Any

import jax
import numpy as np

from .._batch.engine import map_rows
from .._core.inputs import float_dtype
from .._storage.files import key_text
from .problem import white_potential
from .random_problem import conditional_of, exact_of

_POINTS, _MOST_DEPTH = 8, 4


def digest(*parts: Any) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(part.encode() if isinstance(part, str) else np.ascontiguousarray(part).data)
    return hashed.hexdigest()


def probes(dimension: int) -> np.ndarray:
    """White points that depend on no random generator."""
    return np.sin(np.outer(np.arange(1, _POINTS + 1), np.sqrt(np.arange(2, dimension + 2))) * 7)


def run_identity(kind: str, key: Any, problem: Any, **settings: Any) -> dict[str, Any]:
    common = {"kind": kind, "precision": float_dtype().name, "key": key_text(key)}
    return common | {f"setting of {n}": x for n, x in settings.items()} | identity_of(problem)


def prior_identity(problem: Any) -> np.ndarray:
    points = probes((prior := exact_of(problem).prior).dimension)
    u = [x.reshape(_POINTS, -1)[:, :64] for x in jax.tree.leaves(prior.to_u_rows(points))]
    return np.column_stack([*u, map_rows(_log_prior, problem, points)])


def identity_of(problem: Any) -> dict[str, Any]:
    plain, points = problem, probes(exact_of(problem).prior.dimension)
    if hasattr(problem, "conditional"):
        plain = jax.jit(type(problem).conditional)(problem, points[0])[0]
    exact = exact_of(plain)
    identity = {
        "data": "" if exact.data is None else digest(np.nan_to_num(exact.data, nan=np.pi)),
        "prior": prior_identity(problem),
    }
    if exact.is_external:
        identity["simulator"] = digest(*_code_of(exact.forward.runner.function, 0))
    identity["model or noise"] = map_rows(_potential, problem, points)
    if exact is not plain:
        identity["approximation"] = map_rows(_drawn_potential, problem, points)
    return identity


def _conditional(problem: Any, w: jax.Array) -> tuple[Any, Any, jax.Array]:
    own, z = conditional_of(problem, w)
    return own, exact_of(own), z


def _log_prior(problem: Any, w: jax.Array) -> jax.Array:
    _, exact, z = _conditional(problem, w)
    leading = problem.hyperprior.white_log_density(w[: -len(z)]) if len(z) < len(w) else 0
    return leading + exact.prior.white_log_density(z)


def _potential(problem: Any, w: jax.Array) -> jax.Array:
    _, exact, z = _conditional(problem, w)
    if not exact.is_external:
        return white_potential(exact, z)
    prediction = 1 + w[0] ** 2 + np.zeros(exact.likelihood.observations.prediction_shape)
    return exact.likelihood.score(prediction, exact.prior.to_u(z))


def _drawn_potential(problem: Any, w: jax.Array) -> jax.Array:
    random, _, z = _conditional(problem, w)
    return white_potential(random.draw(jax.random.key(0)), z)


def _code_of(value: Any, depth: int) -> list[Any]:
    """Names and constants of functions, with the floats and functions that they refer to."""
    if isinstance(value, float | np.ndarray | jax.Array):
        return [np.asarray(value)] if np.asarray(value).dtype.kind == "f" else []
    if depth > _MOST_DEPTH or not callable(value) or inspect.isclass(value):
        return []
    if isinstance(value, functools.partial):
        given = [*value.args, *value.keywords.values()]
        plain = repr([x for x in given if isinstance(x, int | str)])
        return [plain, *(part for x in (value.func, *given) for part in _code_of(x, depth + 1))]
    function = getattr(value, "__func__", value)
    if not inspect.isfunction(function):
        owned = [
            *getattr(value, "__dict__", {}).values(),
            inspect.getattr_static(value, "__call__"),
        ]
        parts = (
            part
            for x in owned
            if inspect.isfunction(x) or not callable(x)
            for part in _code_of(x, depth + 1)
        )
        return [type(value).__qualname__, *parts]
    closure, code = inspect.getclosurevars(function), function.__code__
    seen = [*(function.__defaults__ or ()), *closure.nonlocals.values(), *closure.globals.values()]
    own = [
        x
        for x in seen
        if getattr(x, "__module__", function.__module__) == function.__module__ or not callable(x)
    ]
    return [*_instructions(code), *(part for x in own for part in _code_of(x, depth + 1))]


def _instructions(code: Any) -> list[str]:
    parts = [code.co_code.hex(), repr(code.co_names)]
    for constant in code.co_consts:
        ordered = sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant
        parts += _instructions(constant) if inspect.iscode(constant) else [repr(ordered)]
    return parts
