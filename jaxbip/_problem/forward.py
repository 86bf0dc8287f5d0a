"""Forward models: their base class, and the forms that a user's function or subclass takes."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._core.derivatives import without_derivative
from .._core.functions import Function, as_unknown, frozen_method
from .._core.inputs import PyTree, epsilon, is_tracing, on_device
from .._core.module import overrides, replaced
from .._core.proofs import is_affine
from .._core.traits import HasTraits, Traits, combined, marked
from .._priors.product import ProductPrior
from .._runtime.batch import map_rows

# A value, and whether it is unknown because a solver ran out of steps or a simulator crashed.
Solution = tuple[jax.Array, jax.Array | bool]

_NO_GRADIENT = (
    "this model has no gradient: give it an adjoint, emulate it, or use a method that needs "
    "none, such as the default"
)
_LINEAR_TOLERANCE = 1e-3  # relative; an iterative solver is linear only to its own tolerance


class ForwardModel(HasTraits):
    """A map G from the unknown u to a prediction of the data.

    A subclass is a dataclass and a pytree. It defines `predict`, and may define `adjoint` and
    `traits`, as in `traits = jb.Traits(linear=True)`. A problem keeps the model as it behaved when
    the problem was built.
    """

    def __check_init__(self) -> None:
        if not any(overrides(self, ForwardModel, name) for name in ("predict", "solve")):
            raise TypeError(f"{type(self).__name__} must define predict(self, u)")

    def predict(self, u: PyTree) -> ArrayLike:
        """Return G(u) as one real or complex array. NaN means zero likelihood."""
        return self.solve(u)[0]

    def adjoint(self, u: PyTree, v: jax.Array) -> PyTree:
        """Return G'(u)* v, shaped like u, for a v that is shaped like G(u).

        Gradients in u use it, if it is defined, and JAX then never differentiates `predict` in u.
        The star is the conjugate transpose, and the real part of the result is taken.
        """
        raise NotImplementedError(f"{type(self).__name__} defines no adjoint of its own")

    def __call__(self, u: PyTree) -> jax.Array:
        """Return G(u). A function that calls a model in this way inherits its traits."""
        return self.solve(as_unknown(u))[0]

    def map(self, points: PyTree) -> jax.Array:
        """Evaluate G at values of u along a first axis, in chunks on all cores."""
        rows = as_unknown(points, np.asarray)
        frozen = self.frozen(jax.tree.map(lambda leaf: on_device(leaf[0]), rows))
        return jax.tree.map(on_device, map_rows(prediction_at, frozen, rows))

    def solve(self, u: PyTree) -> Solution:
        """Return G(u), and whether it is unknown. A model that has a solver overrides this."""
        return _UserModel.of(self, u).solve(u)

    def frozen(self, u: PyTree) -> "ForwardModel":
        """Return the model as it behaves now, for unknowns shaped like u; see `Function.frozen`."""
        if overrides(self, ForwardModel, "solve"):
            return self
        model = _UserModel.of(self, u)
        if model.traits.linear:
            check_declared_linear(model.function, u)
        return model

    def for_lanes(self, u: PyTree) -> "ForwardModel":
        """Return the same model in the form that suits many gradients side by side."""
        return self


class FrozenGrid(NamedTuple):
    """The name of a one-step method and the times of its steps, in a form that JSON can hold."""

    method: str
    nodes: list[float]


class GridModel(ForwardModel):
    """A model on a frozen grid, which does the same work at every u.

    Its gradients are far cheaper side by side than one by one, and it has no other derivatives.
    """


class AdaptiveModel(ForwardModel):
    """A forward model that is exact only up to a tolerance and within a budget of steps."""

    @property
    @abc.abstractmethod
    def tolerance(self) -> float:
        """The relative tolerance."""

    @property
    @abc.abstractmethod
    def budget(self) -> int:
        """The most steps that it may take."""

    @property
    @abc.abstractmethod
    def has_small_budget(self) -> bool:
        """Whether ordinary problems could exhaust the budget."""

    @abc.abstractmethod
    def with_tolerance(self, factor: float) -> Self:
        """Return the model with its tolerances multiplied by `factor`."""

    @abc.abstractmethod
    def with_more_steps(self) -> Self | None:
        """Return the model with a larger budget, or None if it has the largest worth trying."""

    @abc.abstractmethod
    def with_fewest_steps(self, steps: int) -> Self:
        """Return the model with no step longer than its span over `steps`."""

    @property
    def is_stiff(self) -> bool:
        """Whether its solves are stiff, and so far dearer than those on a frozen grid."""
        return False

    def with_fallback(self) -> Self:
        """Return the model with a second solver for stiff solves, or itself if it needs none."""
        return self

    def impatient(self) -> Self:
        """Return the model that gives up early on a solve that needs `with_fallback`."""
        return self

    def grid_for(self, points: PyTree, tolerance: float) -> FrozenGrid | None:
        """Choose steps that meet a relative tolerance at all these values of u, if it can."""
        return None

    def merged_grid(self, grid: FrozenGrid, other: FrozenGrid) -> FrozenGrid:
        """Return the first grid with the nodes of both."""
        return FrozenGrid(grid.method, np.union1d(grid.nodes, other.nodes).tolist())

    def on_frozen_grid(self, grid: FrozenGrid | None, u: PyTree) -> GridModel | None:
        """Return the model on that grid, for gradients in batches, or None if it can have none.

        The grid comes from `grid_for`, and may have passed through JSON, which makes tuples lists.
        Without a grid, the result only stands in for a typical one, to compile a program early.
        """
        return None

    def check_solvable(self, points: PyTree) -> None:
        """Raise if these values of u show a cause of failure that more steps cannot cure."""


class ExternalModel(ForwardModel):
    """A model that runs on the host, where it can be run and differenced without JAX."""

    @property
    @abc.abstractmethod
    def simulators(self) -> list[Any]:
        """The runners of its function and of its derivative."""

    @abc.abstractmethod
    def each(self, points: PyTree, recall: bool) -> Generator[np.ndarray, None, None]:
        """Yield G at each value of u along a first axis, while later runs are under way."""

    @abc.abstractmethod
    def with_derivative(self, prior: ProductPrior) -> Self:
        """Return the model with finite differences if it has nothing better."""


class OutOfSteps(RuntimeError):
    """A solver gave up, or a simulator crashed, where the posterior may have mass."""

    def __init__(self, where: str):
        super().__init__(
            f"the solver ran out of steps, or the simulator crashed, {where}. For an ODE, raise "
            "max_steps or narrow the prior, and if it is stiff, leave solver='auto'. For a "
            "BlackBox see its last_error, and return NaN where the likelihood is truly zero"
        )


class FunctionModel(ForwardModel):
    """A user's function of u, with any further arguments fixed."""

    function: Function
    arguments: tuple[PyTree, ...] = ()

    def solve(self, u: PyTree) -> Solution:
        convert = functools.partial(as_prediction, name=self.function.name)
        return self.function.solve(convert, u, *self.arguments)

    def frozen(self, u: PyTree) -> Self:
        return replaced(self, function=self.function.frozen(u, *self.arguments))


class _UserModel(ForwardModel):
    """A user's subclass of `ForwardModel`, with its methods frozen."""

    function: Function
    pullback: Function | None
    declared: Traits = eqx.field(static=True)

    @classmethod
    def of(cls, model: ForwardModel, u: PyTree) -> Self:
        function, pullback = frozen_method(model, "predict", u), None
        traits = declared_traits(model, function)
        if overrides(model, ForwardModel, "adjoint"):
            prediction = jax.eval_shape(FunctionModel(function), u)
            pullback = frozen_method(model, "adjoint", u, prediction)
            jax.eval_shape(_adjoint, pullback, u, prediction)
            traits = dataclasses.replace(traits, gradient=True)
        return cls(function, pullback, traits)

    @property
    def traits(self) -> Traits:
        return self.declared

    def solve(self, u: PyTree) -> Solution:
        model, u = FunctionModel(self.function), as_declared(u, self.declared)
        if self.pullback is None:
            prediction, unsolved = model.solve(u)
        else:
            prediction, unsolved = _with_adjoint((model, self.pullback, u))
        return marked(prediction, self.declared), unsolved


def as_model(forward: ForwardModel | Callable[[PyTree], ArrayLike]) -> ForwardModel:
    """Accept a forward model or any function of u."""
    if isinstance(forward, ForwardModel):
        return forward
    return FunctionModel(Function(forward, "forward"))


def as_prediction(value: Any, name: str) -> jax.Array:
    """Convert what a user's function returns to a real or complex array of full precision."""
    if isinstance(value, dict) or value is None:
        raise ValueError(f"{name} must return one array of numbers, got {value!r}")
    array = jnp.asarray(value)
    return array.astype(complex if jnp.iscomplexobj(array) else float)


def prediction_at(model: ForwardModel, u: PyTree) -> jax.Array:
    """Return G(u), in the form that `map_rows` takes."""
    return model.solve(u)[0]


def declared_traits(owner: HasTraits, function: Function) -> Traits:
    """Return what a user's class declares, limited by what the trace of its function reveals."""
    if not overrides(owner, HasTraits, "traits"):
        return function.traits
    if not isinstance(declared := owner.traits, Traits):
        raise ValueError(f"{type(owner).__name__}.traits must be a jb.Traits, got {declared!r}")
    return dataclasses.replace(combined([declared, function.traits]), linear=declared.linear)


def as_declared(u: PyTree, traits: Traits) -> PyTree:
    """Return u, through which a derivative raises if the traits say that there is none."""
    return u if traits.gradient else without_derivative(_NO_GRADIENT, u)


@eqx.filter_custom_vjp
def _with_adjoint(inputs: tuple[FunctionModel, Function, PyTree]) -> Solution:
    model, _, u = inputs
    prediction, unsolved = model.solve(u)
    return prediction, jnp.asarray(unsolved)


@_with_adjoint.def_fwd
def _forward_pass(perturbed: PyTree, inputs: PyTree) -> tuple[Solution, None]:
    return _with_adjoint(inputs), None


@_with_adjoint.def_bwd
def _backward_pass(_: None, cotangents: PyTree, perturbed: PyTree, inputs: PyTree) -> PyTree:
    """The adjoint says nothing of the model's own arrays, so JAX differentiates in those."""
    (model, pullback, u), v = inputs, cotangents[0]
    own, unused, slope = jax.tree.map(lambda leaf: None, inputs)
    if v is not None:
        slope = _adjoint(pullback, u, v)
        if any(jax.tree.leaves(perturbed[0])):
            (own,) = eqx.filter_vjp(lambda model: model.solve(u)[0], model)[1](v)
    return own, unused, slope


def _adjoint(pullback: Function, u: PyTree, cotangent: jax.Array) -> PyTree:
    """JAX's cotangents pair with a derivative without a conjugate, unlike an adjoint's argument."""
    slope = pullback(u, jnp.conj(cotangent))
    got, needed = (jax.tree.map(jnp.shape, tree) for tree in (slope, u))
    if got != needed:
        raise ValueError(f"{pullback.name} must return the shape {needed} of u, got {got}")
    return jax.tree.map(lambda part: jnp.real(part).astype(float), slope)


def check_declared_linear(function: Function, u: PyTree) -> None:
    """Raise if a probe refutes that the function is affine, which no proof has shown."""
    if not is_affine(function, u):
        name = f"{function.name}, whose traits say so,"
        refute_linearity(function, u, name, offset=True, finite=True)


def refute_linearity(
    function: Callable[[PyTree], jax.Array],
    example: PyTree,
    name: str,
    *,
    offset: bool,
    finite: bool = False,
) -> None:
    """Raise if three points show a function not to be linear, or with `offset`, not affine.

    With `finite`, a value that is not finite refutes it too.
    """
    if is_tracing(function):
        return
    # An affine function preserves only those combinations whose weights sum to one.
    generator, weights = np.random.default_rng(0), np.array([4 if offset else 2, -3])

    def three(leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        pair = generator.standard_normal((2, *leaf.shape))
        return np.stack([*pair, np.tensordot(weights, pair, 1)]).astype(leaf.dtype)

    images = np.asarray(_on_each(function, jax.tree.map(three, example)))
    if finite and not np.isfinite(images).all():
        raise ValueError(f"{name} must be linear, got a value that is not finite")
    error, scale = np.linalg.norm(weights @ images[:2] - images[2]), np.linalg.norm(images[:2])
    if error > max(_LINEAR_TOLERANCE, math.sqrt(epsilon())) * scale:
        raise ValueError(f"{name} must be linear, got a relative error of {error / scale:.2g}")


@jax.jit
def _on_each(function: Callable[[PyTree], jax.Array], rows: PyTree) -> jax.Array:
    return jax.lax.map(lambda row: jnp.ravel(jnp.asarray(function(row))), rows)
