"""Keep programs with batched LAPACK calls from running at the same time.

Such a call blocks one of XLA's threads while it waits for the others. If a program on every core
does so at once, none is left, and the process hangs.
"""

import contextlib
import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params

from .workers import on_cpu

_LAPACK = {
    *("cholesky", "lu", "triangular_solve", "tridiagonal_solve", "qr", "geqrf", "geqp3", "svd"),
    *("householder_product", "ormqr", "eig", "eigh", "schur", "hessenberg", "tridiagonal"),
}
_LEAST_SHARED_WORK = 20_000  # a smaller batch stays on its own thread
_turn = threading.RLock()


def taking_turns(program: Any) -> Callable[..., Any]:
    """A jitted function, or a partial of one, that also waits for its result."""
    guards: list[Any] = []

    def run(*args: Any) -> Any:
        if not guards:
            traced = getattr(program, "func", program).trace(
                *args, **getattr(program, "keywords", {})
            )
            shares = on_cpu() and shares_threads(traced.jaxpr.jaxpr, 1)
            guards.append(_turn if shares else contextlib.nullcontext())
        with guards[0]:
            return jax.block_until_ready(program(*args))

    return run


@functools.lru_cache(maxsize=256)
def shares_threads(jaxpr: Any, lanes: int) -> bool:
    """Whether the program would, with `lanes` copies side by side."""
    for equation in jaxpr.eqns:
        if equation.primitive.name in _LAPACK:
            shape = max((variable.aval.shape for variable in equation.invars), key=math.prod)
            work = lanes * math.prod(shape) * max(shape[-2:])
            if lanes * math.prod(shape[:-2]) > 1 and work >= _LEAST_SHARED_WORK:
                return True
        if any(shares_threads(inner, lanes) for inner in jaxprs_in_params(equation.params)):
            return True
    return False
