"""A user's `observe`, applied to the state at one time."""

from collections.abc import Callable
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from ..._core.functions import Function, optional_function
from ..._core.inputs import PyTree
from ..._core.module import Module, replaced
from ..._problem.forward import as_prediction


class StateObservation(Module):
    """`observe` is written for a whole path, as an ODE's is, or else for one state.

    Attributes:
        rows: the number of times if it takes a path, and zero if it takes a state.
    """

    function: Function | None
    rows: int = eqx.field(static=True)

    def __init__(self, observe: Callable[[PyTree, PyTree], ArrayLike] | None):
        self.function, self.rows = optional_function(observe, "observe"), 0

    def frozen(self, state: PyTree, u: PyTree, times: int) -> Self:
        if (function := self.function) is None:
            return self
        path = jax.tree.map(lambda x: jax.ShapeDtypeStruct((times, *x.shape), x.dtype), state)
        try:
            shape = jax.eval_shape(lambda *a: as_prediction(function(*a), "observe"), path, u).shape
        except (TypeError, ValueError, IndexError):  # it may be for one state
            shape = ()
        if shape[:1] == (times,):
            return replaced(self, function=function.frozen(path, u), rows=times)
        try:
            return replaced(self, function=function.frozen(state, u))
        except (TypeError, IndexError) as error:
            raise ValueError(
                f"observe must take the path and return a row for each of the {times} times, or "
                f"take one state; {_OWN_TIME}"
            ) from error

    def __call__(self, state: PyTree, row: jax.Array, u: PyTree) -> PyTree:
        """Return the prediction for the time with this number."""
        if self.function is None:
            return state
        if not self.rows:
            return as_prediction(self.function(state, u), "observe")
        # XLA computes only the row that is read.
        path = jax.tree.map(lambda x: jnp.broadcast_to(x, (self.rows, *x.shape)), state)
        return as_prediction(self.function(path, u), "observe")[row]

    def check_own_time(self, state: PyTree, u: PyTree) -> None:
        """Raise if a made-up path shows that a row of `observe` depends on other times."""
        if self.function is None or not self.rows:
            return
        generator = np.random.default_rng(0)
        path = jax.tree.map(
            lambda x: generator.uniform(0.1, 3, (self.rows, *x.shape)).astype(x.dtype), state
        )
        whole, by_rows = _whole_and_by_rows(self, path, u)
        if not np.allclose(whole, by_rows, atol=0, equal_nan=True):
            raise ValueError(f"observe mixes the states at several times; {_OWN_TIME}")


_OWN_TIME = (
    "a datum may depend only on the state at its own time. For new cases since the last datum, "
    "count them in the state, and zero that count with reset="
)


@jax.jit
def _whole_and_by_rows(observation: StateObservation, path: PyTree, u: PyTree) -> PyTree:
    assert observation.function is not None
    by_rows = jax.vmap(observation, (0, 0, None))(path, jnp.arange(observation.rows), u)
    return observation.function(path, u), by_rows
