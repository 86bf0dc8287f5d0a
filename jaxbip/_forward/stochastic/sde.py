"""Ito stochastic differential equations on a grid of steps."""

from collections.abc import Callable
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from numpy.typing import ArrayLike

from ..._core.functions import Function
from ..._core.inputs import PyTree, as_count, check_choice, float_dtype, tree_size
from ..._core.module import replaced
from ..._core.randomness import folded_in, random_words, unrolled
from ..ode.rewriting import rewritten_field
from ..ode.system import StateFunction
from .brownian import increments, steps_between
from .model import Schedule, StochasticModel, as_arrays, conformed, is_separate, packed

Coefficient = Callable[[jax.Array, jax.Array], jax.Array]  # of the time and the flat state

WEAK_ORDERS = {"euler": 1, "platen": 2}


class SDE(StochasticModel):
    """The Ito equation dz = drift(t, z, u) dt + diffusion(t, z, u) dW, for `particle_filter`.

    Args:
        drift: it returns the state's shape. The state is a real number, array or pytree.
        diffusion: it returns one number or the state's shape, for a Brownian motion of its own
            on each entry; or the state's shape and a last axis, for so many shared ones.
        initial_state: a value or a NumPyro distribution, or a function of u that returns either.
        times: of the data, in any order, from t0 on.
        observe: `(path, u) -> prediction` as for `ODE`, or the same for one state. Each row may
            depend only on the state at its own time.
        t0: the initial time.
        reset: `z -> z`, applied after each of the times, as to zero a count of new cases.
        method: "euler" for Euler-Maruyama, of weak order one, or "platen" for Platen's explicit
            scheme of weak order two (Kloeden and Platen, 1992, section 15.1). With m Brownian
            motions that evaluates the diffusion 4 m + 1 times in a step.
    """

    drift: Function
    diffusion: Function
    method: str = eqx.field(static=True)

    def __init__(
        self,
        drift: StateFunction,
        diffusion: StateFunction,
        initial_state: PyTree,
        times: ArrayLike,
        observe: Callable[[PyTree, PyTree], ArrayLike] | None = None,
        *,
        t0: ArrayLike = 0.0,
        reset: Callable[[PyTree], PyTree] | None = None,
        method: str = "euler",
    ):
        check_choice(method, "method", WEAK_ORDERS)
        self._set_up(initial_state, times, t0, observe, reset)
        self.drift, self.diffusion = Function(drift, "drift"), Function(diffusion, "diffusion")
        self.method = method

    def schedule(self, steps: int | None) -> Schedule:
        return steps_between(self.nodes, as_count(steps, "steps"))

    def _widened(self, start: PyTree, u: PyTree) -> PyTree:
        return jax.tree.map(lambda x: x.astype(float), start)

    def _with_frozen_dynamics(self, u: PyTree) -> Self:
        examples = jax.ShapeDtypeStruct((), float_dtype()), self.state_type, u
        drift, diffusion = (f.frozen(*examples) for f in (self.drift, self.diffusion))
        return replaced(self, drift=drift, diffusion=diffusion)

    def moved(
        self, key: jax.Array, schedule: Schedule, move: jax.Array, particles: PyTree, u: PyTree
    ) -> PyTree:
        like, count, steps = self.state_type, len(particles[0]), 2**schedule.halvings
        flat, unflat = ravel_pytree(jax.tree.map(lambda x: jnp.zeros(x.shape), like))
        start, h = schedule.start[move], schedule.length[move] / steps

        def a(t: jax.Array, y: jax.Array) -> jax.Array:
            return ravel_pytree(conformed(self.drift(t, unflat(y), u), like, "drift"))[0]

        def b(t: jax.Array, y: jax.Array) -> jax.Array:
            return _flat_diffusion(self.diffusion(t, unflat(y), u), like)

        size, motions = len(flat), jax.eval_shape(b, h, flat).shape[-1]
        areas = motions**2 * (self.method == "platen" and motions > 1)

        def scheme(t: PyTree, inputs: jax.Array) -> jax.Array:
            y, dw, signs = jnp.split(inputs, [size, size + motions])
            dw *= jnp.sqrt(schedule.length[move])
            if self.method == "euler":
                return y + h * a(t, y) + _times(b(t, y), dw)
            return _platen(a, b, t, y, h, dw, signs.reshape(motions, motions) if areas else 0)

        dws = increments(key, schedule.halvings, (motions, count))
        rewritten = rewritten_field(scheme, h, jnp.zeros(size + motions + areas))

        def one(t: jax.Array, particle: PyTree, noise: jax.Array) -> PyTree:
            if is_separate(like):
                return list(rewritten(t, (*particle, *noise)))
            return packed(unflat(rewritten(t, jnp.append(ravel_pytree(particle)[0], noise))))

        def step(i: jax.Array, particles: PyTree) -> PyTree:
            words = random_words(unrolled(folded_in(key, i)), (areas, count))
            noise = jnp.concatenate([dws[i], 2.0 * (words & 1) - 1])
            return jax.vmap(one, (None, 0, 1))(start + i * h, particles, noise)

        return jax.lax.fori_loop(0, steps, step, particles)


def _flat_diffusion(value: PyTree, like: PyTree) -> jax.Array:
    """Return a vector for independent noise on each entry, or else a matrix (entries, motions)."""
    value = as_arrays(value, "diffusion")
    if isinstance(value, jax.Array) and not value.ndim:
        return jnp.full(tree_size(like), value, float)
    parts, kinds = jax.tree.leaves(value), jax.tree.leaves(like)
    if len({jax.tree.structure(value), jax.tree.structure(like)}) == 1:
        if all(x.shape in (kind.shape, ()) for x, kind in zip(parts, kinds)):
            whole = [jnp.broadcast_to(x, kind.shape) for x, kind in zip(parts, kinds)]
            return ravel_pytree(whole)[0].astype(float)
        motions = parts[0].shape[-1:]
        if all(x.shape == kind.shape + motions for x, kind in zip(parts, kinds)):
            return jnp.concatenate([x.reshape(-1, *motions) for x in parts], dtype=float)
    got, wanted = (jax.tree.map(lambda x: x.shape, tree) for tree in (value, like))
    raise ValueError(
        f"diffusion must return one number, the state's shape {wanted}, or that with a last axis "
        f"of Brownian motions; got {got}"
    )


def _times(b: jax.Array, dw: jax.Array) -> jax.Array:
    """Multiply a diffusion by increments. Sums of products fuse, and a matrix product does not."""
    if b.ndim == 1:
        return b * dw
    return sum((b[:, j] * dw[j] for j in range(1, len(dw))), b[:, 0] * dw[0])


def _platen(
    a: Coefficient,
    b: Coefficient,
    t: jax.Array,
    y: jax.Array,
    h: jax.Array,
    dw: jax.Array,
    signs: jax.Array | float,
) -> jax.Array:
    """Take one step. Random `signs` under the diagonal stand for the Levy areas."""
    own = np.eye(len(dw), dtype=bool)

    def matrix(t: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.where(own, value, 0) if (value := b(t, y)).ndim == 1 else value

    slope, here, root = a(t, y), matrix(t, y), jnp.sqrt(h)
    lower = signs * np.tri(len(dw), k=-1)
    products = dw[:, None] * dw + h * (lower - lower.T - own)
    ahead, noise = y + h * slope, _times(here, dw)
    total = y + h * (slope + a(t + h, ahead + noise)) / 2 + noise
    for r in range(len(dw)):
        # Column r of the diffusion is taken a step ahead, and the others at the start.
        up, down = (
            jnp.where(own[r], matrix(t + h, ahead + shift), matrix(t, y + shift))
            for shift in (root * here[:, r], -root * here[:, r])
        )
        total += (_times(up + down - 2 * here, dw) + _times(up - down, products[r]) / root) / 4
    return total
