"""Turn a problem with an ODE into a random problem, by perturbing the steps of its solver."""

import dataclasses
import math
from types import ModuleType
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from numpy.typing import ArrayLike

from ..._core.inputs import (
    Array,
    KeyLike,
    PyTree,
    as_count,
    as_finite,
    as_key,
    as_number,
    as_positive,
    as_vector,
    check_choice,
    is_traced,
    on_device,
    squeezed,
    tree_size,
)
from ..._core.tables import Printed, Table
from ..._forward.ode.dynamics import regularity_of
from ..._forward.ode.fixed_step import Form
from ..._forward.ode.methods import Method, MethodLike, as_method
from ..._forward.ode.model import ODE
from ..._forward.ode.system import as_state, flat_size
from ..._forward.ode.times import build_grid
from ..._problem.problem import InverseProblem, check_problem
from ..._problem.random_problem import RandomProblem
from ..._runtime.resources import require_memory
from ..._runtime.results import Result
from .calibration import calibrated_scale, reference_path
from .law import SolverNoise

_DEFAULT_TIMES = 501  # of `paths`: enough for a smooth plot
_TIME_SLACK = 1e-6  # of the span: times in single precision may overshoot its ends by rounding
_NEGATIVE_SLACK = 1e-9  # of the largest state: a component at rest on zero may round below it
_FORMS = {
    "add": "added to the state",
    "multiply": "relative to the state",
    "stretch": "in the steps' lengths",
}


def randomise_solver(
    problem: InverseProblem,
    steps: int,
    method: MethodLike = "rk4",
    *,
    order: float | Array | None = None,
    scale: PyTree = None,
    noise: str = "gaussian",
    perturb: str = "state",
    positive: bool = False,
    bias: float | Array = 0.0,
) -> "RandomisedSolver":
    """Replace a problem's ODE solver by Z_(k+1) = Psi(Z_k) + xi_k, with xi independent of u.

    The step tau is the span of t0 and the times over `steps`, and xi_k has the sd
    `scale * tau**(order + 1/2)`. For a method of order q and noise of order p, the sample posterior
    converges at the rate min(q, p) and the marginal posterior at min(q, 2p). Steps are split where
    the field jumps or an event fires, which keeps these rates for q up to 4.

    The method is that of Conrad, Girolami, Särkkä, Stuart and Zygalakis (2016), or with random step
    lengths that of Abdulle and Garegnani (2020). Lie, Sullivan and Teckentrup (arXiv:1712.05717)
    bound its effect on the posterior.

    Args:
        problem: an `InverseProblem` whose forward model is an `ODE`.
        steps: the number of steps. Each break off the grid splits one more.
        method: "euler", "midpoint", "heun", "rk4", "tsit5", a Butcher tableau `(a, b)`, or an
            explicit diffrax solver; for stiff systems "rodas4", "implicit-euler" or
            "implicit-midpoint".
        order: p; by default q.
        scale: one number, or one per component, shaped like the state. By default it is
            calibrated so that the paths' spread matches the method's error at the mode.
        noise: "gaussian", or "bounded" for uniform noise of the same variance.
        perturb: "state", or "time" for random step lengths with mean tau and the sd above.
            That form keeps the linear invariants of the system, such as a total population.
        positive: use Z_(k+1) = |Psi(Z_k)| exp(xi_k), for states that cannot be negative.
            `scale` is then relative.
        bias: the mean of xi_k in units of its sd. Both rates fall to min(q, p - 1/2).
    """
    check_problem(problem)
    problem.likelihood.check_single("randomise_solver")
    ode = problem.forward
    if not isinstance(ode, ODE):
        raise ValueError(
            "problem must have an ODE as its forward model; its observe=... transforms the states"
        )
    steps, psi = as_count(steps, "steps"), as_method(method)
    order = as_positive(psi.order if order is None else order, "order")
    check_choice(noise, "noise", ["gaussian", "bounded"])
    check_choice(perturb, "perturb", ["state", "time"])
    if positive and perturb == "time":
        raise ValueError("positive=True needs perturb='state', got perturb='time'")
    form: Form = "stretch" if perturb == "time" else "multiply" if positive else "add"
    bias, grid = as_number(bias, "bias"), build_grid(ode.timeline, steps)
    state = ode.system.state_template(problem.prior.template)
    if positive and flat_size(state) > tree_size(state):
        raise ValueError("positive=True needs real states, got complex ones")
    if scale is not None:
        scale = _as_scale(scale, state, form)
    if positive:
        _check_positive(problem, psi)
    if scale is None:
        scale = calibrated_scale(problem, psi, form, order)
    scale, order, bias = map(on_device, (scale, order, bias))
    size, bounded = flat_size(state), noise == "bounded"
    regularity = regularity_of(ode.system, problem.prior.template)
    law = SolverNoise(ode.system, grid, scale, order, bias, size, psi, form, bounded, regularity)
    return RandomisedSolver(problem, law, steps)


class RandomisedSolver(Printed, RandomProblem):
    """The `RandomProblem` that `randomise_solver` returns.

    One key fixes the noise of every step, and so one approximate forward model for all u.

    Attributes:
        exact: the problem with the adaptive solver.
        steps: the number of steps over the span of t0 and the observations.
    """

    law: SolverNoise
    steps: int = eqx.field(static=True)

    def __init__(self, exact: InverseProblem, law: SolverNoise, steps: int):
        self.exact, self.law, self.steps = exact, law, steps

    @property
    def scale(self) -> jax.Array:
        """The noise scale of each component of the flattened state."""
        return self.law.scale

    def parts(self) -> list[str | Table]:
        law, scale = self.law, np.asarray(self.scale)
        low, high = f"{scale.min():.3g}", f"{scale.max():.3g}"
        kind = "uniform" if law.bounded else "Gaussian"
        rows = [
            ["steps", f"{self.steps} of length {float(law.grid.tau):.3g}"],
            ["method", f"of order {law.method.order}"],
            ["noise", f"{kind}, of order {float(law.order):g}, {_FORMS[law.form]}"],
            ["scale", low if low == high else f"{low} to {high}"],
        ]
        if float(law.bias) != 0:
            rows.append(["bias", f"{float(law.bias):g} sd"])
        if (rates := law.predicted_rates) is not None:
            rows.append(["predicted rates", f"sample {rates[0]:g}, marginal {rates[1]:g}"])
        return [Table(["RandomisedSolver", ""], rows, "<")]

    def paths(
        self, key: KeyLike, u: PyTree, realisations: int, times: ArrayLike | None = None
    ) -> "Paths":
        """Draw random solutions Z(t; u). Path m is the one behind `draw(fold_in(key, m))`.

        Args:
            u: one value of the unknown.
            realisations: how many paths to draw.
            times: where to evaluate them, within the span of t0 and the observations. By default
                they are 501 equally spaced times over that span.
        """
        timeline, count = self.exact.forward.timeline, as_count(realisations, "realisations")
        first, last = timeline.limits
        times = (
            np.linspace(first, last, _DEFAULT_TIMES) if times is None else as_vector(times, "times")
        )
        slack = _TIME_SLACK * (last - first)
        if not times.size or times.min() < first - slack or times.max() > last + slack:
            raise ValueError(f"times must lie between {first} and {last}, got {times}")
        u = self.exact.prior.as_point(u)
        require_memory(count * (len(times) + self.steps) * self.law.size, f"{count} paths")
        grid = build_grid(timeline, self.steps, np.clip(times, first, last))
        law = dataclasses.replace(self.law, grid=grid)
        return Paths(times, _paths(law, as_key(key), np.arange(count), u))


class _PathArrays(NamedTuple):
    times: np.ndarray
    states: PyTree


class Paths(Result, _PathArrays):
    """Random solutions of an ODE at one u. It unpacks as `times, states`.

    Attributes:
        times: the times at which the solutions are given.
        states: a pytree like the ODE's state. Each array has two more axes in front, of
            realisations and of times.
    """

    def parts(self) -> list[str | Table]:
        leaves = jax.tree.leaves(self.states)
        components = sum(math.prod(leaf.shape[2:]) for leaf in leaves)
        return [
            f"Paths: {len(leaves[0])} realisations of a state of size {components}, at "
            f"{len(self.times)} times from {self.times.min():g} to {self.times.max():g}"
        ]


@jax.jit
def _paths(law: SolverNoise, key: jax.Array, numbers: jax.Array, u: PyTree) -> PyTree:
    def path(number: jax.Array) -> PyTree:
        perturbations = law.realise(None, jax.random.fold_in(key, number), 1)
        return law.system.unflatten(law.model(perturbations, batched=True).path(u), u)

    return jax.vmap(path)(numbers)


def _as_scale(scale: PyTree, state: PyTree, form: Form) -> Array:
    """Return a number for each component of the flat state, or one for random step lengths."""
    tree = as_state(scale, lambda leaf: as_finite(leaf, "scale"))
    parts = jax.tree.leaves(tree)
    structure: Any = jax.tree.structure(tree)
    leaves = jax.tree.leaves(state)
    shapes = [leaf.shape for leaf in leaves]
    xp: ModuleType = jax.numpy if is_traced(parts) else np
    if len(parts) == 1 and parts[0].size == 1:
        flat = xp.full(1 if form == "stretch" else flat_size(state), parts[0].reshape(()))
    elif form == "stretch":
        raise ValueError(f"scale must be one number with perturb='time', got {scale}")
    elif structure == jax.tree.structure(state) and all(
        part.size == 1 or squeezed(part.shape) == squeezed(shape)
        for part, shape in zip(parts, shapes)
    ):
        flat = xp.concatenate(
            [
                xp.repeat(part.ravel() * xp.ones(leaf.size), flat_size(leaf) // leaf.size)
                for part, leaf in zip(parts, leaves)
            ]
        )
    else:
        wanted = jax.tree.map(lambda leaf: leaf.shape, state)
        raise ValueError(
            f"scale must be one number or have the state's shape {wanted}, got {scale}"
        )
    if xp is np and (flat < 0).any():
        raise ValueError(f"scale must not be negative, got {scale}")
    return flat


def _check_positive(problem: InverseProblem, method: Method) -> None:
    """Raise if the solution at the mode is negative by more than the solver's error."""
    _, path, error = reference_path(problem, method)
    negative = np.flatnonzero(path.min(axis=0) < -error - _NEGATIVE_SLACK * np.abs(path).max())
    if negative.size:
        raise ValueError(
            f"positive=True needs states that stay positive, but at the mode component "
            f"{negative[0]} reaches {path[:, negative[0]].min():.3g}"
        )
