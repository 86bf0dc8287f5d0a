"""Run a simulator on the host: in parallel, once for each input, with failures counted."""

import collections
import functools
import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from .._core.inputs import PyTree, Shape, as_count, as_floats, squeezed

_MOST_REMEMBERED, _MOST_REMEMBERED_NUMBERS = 2**14, 2**24


class Runner:
    """Recent results are remembered, so padded and repeated inputs cost nothing."""

    def __init__(self, function: Callable[[Any], Any], name: str, pool: Executor):
        if not callable(function):
            raise ValueError(f"{name} must be a function, got {type(function).__name__}")
        self.function, self.name, self.pool = function, name, pool
        self.runs = self.failures = 0
        self.last_error: BaseException | None = None
        self._lock = threading.RLock()
        self._results: collections.OrderedDict[Any, Future[Any]] = collections.OrderedDict()

    def __call__(self, rows: PyTree, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
        """The outputs for inputs along a first axis, NaN after a crash, and which crashed."""
        outputs, crashed = zip(*self.each(rows, shape))
        return np.array(outputs), np.array(crashed)

    def each(self, rows: PyTree, shape: Shape) -> Iterator[tuple[np.ndarray, bool]]:
        """The same a row at a time, while later ones run."""
        leaves, structure = jax.tree.flatten(jax.tree.map(np.asarray, rows))
        most = min(_MOST_REMEMBERED, 1 + _MOST_REMEMBERED_NUMBERS // math.prod(shape))
        pending = [self._submit(structure, row, most) for row in zip(*leaves)]
        try:
            for result in pending:
                if isinstance(error := result.exception(), KeyboardInterrupt | SystemExit):
                    raise error
                crashed = error is not None
                yield self._shaped(np.array(np.nan) if crashed else result.result(), shape), crashed
        finally:
            for result in pending:  # after an interruption, the queue must not run on
                result.cancel()

    def _submit(self, structure: Any, row: tuple[Any, ...], most: int) -> Future[Any]:
        name = structure, *((np.shape(leaf), leaf.tobytes()) for leaf in row)
        with self._lock:
            result = self._results.get(name)
            if result is None or result.cancelled():
                u = structure.unflatten([np.array(leaf, float)[()] for leaf in row])
                result = self.pool.submit(functools.partial(_copied, self.function), u)
                self._results[name], self.runs = result, self.runs + 1
                result.add_done_callback(functools.partial(self._count, name))
            if len(self._results) > most:
                self._results.popitem(last=False)
        return result

    def _count(self, name: Any, result: Future[Any]) -> None:
        with self._lock:
            if result.cancelled():
                self.runs -= 1
            elif (error := result.exception()) is not None:
                self.failures, self.last_error = self.failures + 1, error
                self._results.pop(name, None)  # it may work next time
            elif not np.isfinite(result.result()).all():
                self.failures += 1

    def _shaped(self, output: np.ndarray, shape: Shape) -> np.ndarray:
        if output.size == 1 and not np.isfinite(output).all():
            return np.full(shape, np.nan)
        if squeezed(output.shape) != squeezed(shape):
            raise ValueError(f"{self.name} must return the shape {shape}, got {output.shape}")
        return output.reshape(shape)


def _copied(function: Callable[[Any], Any], u: Any) -> np.ndarray:
    """Simulators often return a buffer that their next run overwrites."""
    return as_floats(function(u), "the simulator's output")


def as_pool(workers: Any) -> Executor:
    if isinstance(workers, Executor):
        return workers
    return ThreadPoolExecutor(as_count(workers, "workers"))
