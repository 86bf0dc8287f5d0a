"""Keep programs with batched LAPACK calls from running at the same time.

Such a call blocks one of XLA's threads while it waits for the others. If a program on every core
does so at once, none is left, and the process hangs.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import jax

from .programs import profile_of
from .workers import on_cpu

_turn = threading.RLock()


def taking_turns(program: Any) -> Callable[..., Any]:
    """`program`, for arguments of one shape. It also waits for its result."""
    guards: list[Any] = []
    tracing = threading.Lock()  # or every thread would trace it at once

    def run(*args: Any) -> Any:
        with tracing:
            if not guards:
                shares = on_cpu() and profile_of(program, *args).shares_threads()
                guards.append(_turn if shares else contextlib.nullcontext())
        with guards[0]:
            return jax.block_until_ready(program(*args))

    return run
