"""diffrax's embedded Runge-Kutta pairs, stepped in the way that suits inverse problems."""

import abc
from typing import Any, ClassVar, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._core.inputs import check_choice
from .methods import ExplicitMethod, Field, combine, explicit_method
from .newton import find_root, inverse_of


class Arguments(NamedTuple):
    """The `args` of a solve: the field's own, and the tolerances for implicit stages."""

    field: Any
    rtol: Any
    atol: Any


class _Pair(diffrax.AbstractAdaptiveSolver):
    """A pair whose last stage is the next step's first. It stops once the state is not finite."""

    term_structure: ClassVar = diffrax.AbstractTerm
    interpolation_cls: ClassVar = diffrax.LocalLinearInterpolation

    @abc.abstractmethod
    def attempt(self, field: Field, t: Any, h: Any, z: Any, first: Any, args: Arguments) -> Any:
        """The new state, its error, and the slope there."""

    def func(self, terms: Any, t0: Any, y0: Any, args: Any) -> Any:
        return terms.vf(t0, y0, args)

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any) -> Any:
        return terms.vf(t0, y0, args)

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, solver_state: Any, made_jump: Any
    ) -> Any:
        y1, error, last = self.attempt(
            lambda t, z: terms.vf(t, z, args), t0, t1 - t0, y0, solver_state, args
        )
        results = diffrax.RESULTS
        result = results.where(jnp.all(jnp.isfinite(y0)), results.successful, results.nonfinite)
        return y1, error, {"y0": y0, "y1": y1}, last, result


class ExplicitPair(_Pair):
    """Stages written out: diffrax loops over them, which slows a small system up to tenfold."""

    method: ExplicitMethod = eqx.field(static=True)
    error_weights: tuple[float, ...] = eqx.field(static=True)

    def __init__(self, tableau: diffrax.ButcherTableau):
        self.method = explicit_method(tableau.a_lower, tableau.b_sol)
        self.error_weights = tuple(tableau.b_error.tolist())

    def order(self, terms: Any) -> int:
        return self.method.order

    def attempt(self, field: Field, t: Any, h: Any, z: Any, first: Any, args: Arguments) -> Any:
        slopes = self.method.slopes(field, t, h, z, first)
        error = combine(jnp.zeros_like(z), h, self.error_weights, slopes)
        return combine(z, h, self.method.b, slopes), error, slopes[-1]


class StiffPair(_Pair):
    """A Kvaerno pair. diffrax's own raises when a gradient meets a step that failed."""

    solver: Any = eqx.field(static=True)

    def order(self, terms: Any) -> int:
        return self.solver.order(terms)

    def attempt(self, field: Field, t: Any, h: Any, z: Any, first: Any, args: Arguments) -> Any:
        tableau = self.solver.tableau
        stages, gain = len(tableau.b_sol), h * float(tableau.a_diagonal[-1])
        jacobian = jax.lax.stop_gradient(jnp.eye(len(z)) - gain * jax.jacfwd(field, 1)(t, z))
        precondition = inverse_of(jacobian)
        allowed = jax.lax.stop_gradient(0.03 * (args.atol + args.rtol * jnp.abs(z)) / gain)

        def weighted(weights: Any, slopes: jax.Array) -> jax.Array:
            return h * jnp.sum(jnp.asarray(weights, z.dtype)[:, None] * slopes, axis=0)

        def stage(slopes: jax.Array, row: Any) -> Any:
            index, weights, guess_weights, node = row
            base = z + weighted(weights, slopes)
            slope = find_root(
                lambda k: k - field(t + node * h, base + gain * k),
                jnp.sum(guess_weights[:, None] * slopes, axis=0),
                lambda k: allowed + 0.03 * args.rtol * jnp.abs(k),
                10,
                precondition,
            )
            return slopes.at[index].set(slope), None

        def padded(rows: Any) -> np.ndarray:
            return np.array([np.pad(row, (0, stages - len(row))) for row in rows])

        rows = (
            np.arange(1, stages),
            padded(tableau.a_lower),
            padded(tableau.a_predictor),
            tableau.c,
        )
        slopes, _ = jax.lax.scan(stage, jnp.zeros((stages, len(z))).at[0].set(first), rows)
        error = weighted(tableau.b_error, slopes)
        return z + weighted(tableau.b_sol, slopes), error, slopes[-1]


_NAMED: dict[str, Any] = {
    "tsit5": diffrax.Tsit5,
    "dopri8": diffrax.Dopri8,
    "kvaerno5": diffrax.Kvaerno5,
}


def as_solver(solver: Any) -> diffrax.AbstractSolver:
    if not isinstance(solver, diffrax.AbstractAdaptiveSolver):
        check_choice(solver, "solver, unless an adaptive diffrax solver,", _NAMED)
        solver = _NAMED[solver]()
    if isinstance(solver, diffrax.Kvaerno3 | diffrax.Kvaerno4 | diffrax.Kvaerno5):
        return StiffPair(solver)
    if isinstance(solver, diffrax.AbstractImplicitSolver):
        raise ValueError(
            f"solver must be of the Kvaerno family if implicit, got {type(solver).__name__}"
        )
    tableau = getattr(solver, "tableau", None)
    if isinstance(tableau, diffrax.ButcherTableau) and tableau.fsal:
        return ExplicitPair(tableau)
    return solver
