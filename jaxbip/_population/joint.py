"""A plain or a hierarchical problem with a population, as one density of all white coordinates."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._core.inputs import PyTree
from .._core.module import Module, replaced
from .._forward.ode.adaptive import Integrator
from .._priors.product import ProductPrior
from .._problem.problem import InverseProblem
from .._problem.random_problem import conditional_of
from .._runtime.batch import RowFunction, map_chunks, vectorised
from .._runtime.devices import on_cpu
from .grid import FrozenPopulation, Lattice

_CPU_ROWS = 8  # in a chunk; each holds a whole population, so few fill the vector units
_ACCELERATOR_ROWS = 64  # about as many as set-up evaluates at once
_LEAST_CURVATURE = 0.1  # of a prior; its white coordinates have a spread of about one


class Layout(Module):
    """How w divides into the shared coordinates g, and the effects x with a row for each subject.

    Attributes:
        blocks: for each block of w, its length and whether it belongs to x.
    """

    subjects: int = eqx.field(static=True)
    blocks: tuple[tuple[int, bool], ...] = eqx.field(static=True)

    @classmethod
    def of(cls, problem: Any) -> Self:
        """An effect whose white coordinates do not run over the subjects counts as shared."""
        plain = abstract(problem)
        count, effects = len(plain.forward.labels), plain.forward.effects
        blocks = [
            (block.size, name in effects and block.white_shape[:1] == (count,))
            for name, block in plain.prior.blocks.items()
        ]
        return cls(count, ((problem.prior.dimension - plain.prior.dimension, False), *blocks))

    @property
    def shared(self) -> int:
        """The length of g."""
        return sum(size for size, is_own in self.blocks if not is_own)

    @property
    def own(self) -> int:
        """The length of a row of x."""
        return sum(size for size, is_own in self.blocks if is_own) // self.subjects

    def split(self, w: Any) -> tuple[Any, Any]:
        """Return g and x. Leading axes are kept, and NumPy arrays stay on the host."""
        xp = np if isinstance(w, np.ndarray) else jnp
        pieces = xp.split(w, np.cumsum([size for size, _ in self.blocks])[:-1], axis=-1)
        parts: tuple[list[Any], list[Any]] = [], []
        for piece, (_, is_own) in zip(pieces, self.blocks):
            parts[is_own].append(
                piece.reshape(*w.shape[:-1], self.subjects, -1) if is_own else piece
            )
        return xp.concatenate(parts[0], axis=-1), xp.concatenate(parts[1], axis=-1)

    def joined(self, g: Any, x: Any) -> Any:
        """Invert `split`. The leading axes of g and x are broadcast."""
        xp = np if isinstance(g, np.ndarray) and isinstance(x, np.ndarray) else jnp
        lead, pieces = np.broadcast_shapes(g.shape[:-1], x.shape[:-2]), []
        for size, is_own in self.blocks:
            if is_own:
                piece, x = xp.split(x, [size // self.subjects], axis=-1)
                piece = piece.reshape(*piece.shape[:-2], size)
            else:
                piece, g = xp.split(g, [size], axis=-1)
            pieces.append(xp.broadcast_to(piece, (*lead, size)))
        return xp.concatenate(pieces, axis=-1)


class Joint(Module):
    """The posterior of the hyperparameters, if any, and u, with the population on `solver`."""

    problem: Any
    layout: Layout
    row_subjects: jax.Array
    solver: Integrator | Lattice

    @classmethod
    def of(cls, problem: Any) -> Self:
        """Start with the population's own solver."""
        population = population_at(problem, np.zeros(problem.prior.dimension))
        return cls(problem, Layout.of(problem), population.rows[0], population.integrator)

    @property
    def prior(self) -> ProductPrior:
        return self.problem.prior

    def given(self, w: jax.Array) -> tuple[InverseProblem, jax.Array]:
        """Return the plain problem at w, with its own solver, and the part of w that it sees."""
        return conditional_of(self.problem, w)

    def _solved(self, plain: InverseProblem) -> InverseProblem:
        if isinstance(self.solver, Lattice):
            return plain.with_forward(FrozenPopulation(plain.forward, self.solver))
        return plain.with_forward(replaced(plain.forward, integrator=self.solver))

    def log_target(self, w: jax.Array) -> jax.Array:
        """Return the log density up to a constant; NaN where the solver ran out of steps."""
        plain, z = self.given(w)
        rest = self._log_hyperprior(w) - plain.likelihood.constant
        return jnp.where(jnp.isfinite(rest), self._solved(plain).log_target(z) + rest, -jnp.inf)

    def log_prior(self, w: jax.Array) -> jax.Array:
        """Return the log density of w under the prior."""
        plain, z = self.given(w)
        return self._log_hyperprior(w) + plain.prior.white_log_density(z)

    def _log_hyperprior(self, w: jax.Array) -> jax.Array | float:
        prior = self.prior.hyperparameters
        return 0.0 if prior is None else prior.white_log_density(w[: prior.dimension])

    def evaluated(self, w: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Return the energy, the prediction and the coefficients, from one program."""
        plain, z = self.given(w)
        prediction = self._solved(plain).forward.solve(plain.prior.to_u(z))[0]
        return -self.log_target(w), prediction, self.coefficients(w)

    def parameters(self, w: jax.Array) -> PyTree:
        """Return each subject's p."""
        plain, z = self.given(w)
        return plain.forward.parameters(plain.prior.to_u(z))

    def coefficients(self, w: jax.Array) -> jax.Array:
        """Return the `Subject.coefficients`, with a row for each subject."""
        return jax.vmap(self.given(w)[0].forward.subject.coefficients)(self.parameters(w))

    def prior_expansion(self, g: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the slope and the curvature in each entry of x of -log p(x | g)."""

        def energy(x: jax.Array) -> jax.Array:
            plain, z = self.given(self.layout.joined(g, x))
            return -plain.prior.white_log_density(z)

        slope, curvature = jax.jvp(jax.grad(energy), (x,), (jnp.ones_like(x),))
        return slope, jnp.maximum(curvature, _LEAST_CURVATURE)

    def energies(self, points: np.ndarray) -> np.ndarray:
        """Return -`log_target` for each row."""
        return on_rows(Joint.evaluated, self, points)[0]


def on_rows(function: RowFunction, shared: PyTree, rows: PyTree) -> PyTree:
    """Evaluate `function(shared, row)` for a few rows, each of which holds a whole population."""
    size = _CPU_ROWS if on_cpu() else _ACCELERATOR_ROWS
    found = map_chunks(vectorised(function), shared, rows, size)
    return jax.tree.map(lambda leaf: np.asarray(leaf, float), found)


def abstract(problem: Any) -> InverseProblem:
    """Return the plain problem, with shapes in place of its arrays."""
    return _conditional.eval_shape(problem, np.zeros(problem.prior.dimension))


def population_at(problem: Any, w: np.ndarray) -> Any:
    """Return the `Population` of the plain problem at w."""
    return (problem if isinstance(problem, InverseProblem) else _conditional(problem, w)).forward


@jax.jit
def _conditional(problem: Any, w: jax.Array) -> InverseProblem:
    return conditional_of(problem, w)[0]
