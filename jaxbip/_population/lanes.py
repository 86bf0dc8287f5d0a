"""The target of a population's chains, their coordinates, and their compiled transitions.

A lane is at a vector v, which holds g and then xi, and has a vector of labels. The first says which
mode's transports carry v to w, and each of the others which of two serves that subject. As in
`Frames`, the labels have a law given w that favours the transport that fits there, and any such law
leaves the posterior exact. A jump changes one label and keeps the local coordinates.
"""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from .._core.inputs import PyTree, as_key
from .._core.module import Module, replaced
from .._core.randomness import folded_in, quick_normals
from .._linalg.roots import DenseRoot
from .._priors.product import ProductPrior
from .._sample.diagnostics import SEGMENT
from .._sample.frames import DRAWS_PER_EFFECTIVE, FREEDOM, Frames, signal_share
from .._sample.kernels.leapfrog import Leapfrog
from .._sample.lanes import Position, Segment
from .fit import Mode
from .joint import Joint
from .transport import Transport

_MOST_JUMPS = 16  # after each trajectory, which then costs about as much as they do
_LEAST_SCALE = 1e-3  # of xi; lanes that have not yet moved show no spread at all


class Target(Module):
    """The density of a lane's labels and v.

    Attributes:
        transports: its arrays have two more leading axes: the modes, and one or two alternatives.
        sites: the places of the labels that have more than one value.
    """

    joint: Joint
    transports: Transport
    sites: Any

    @classmethod
    def of(cls, joint: Joint, modes: list[Mode]) -> Self:
        ambiguous = sorted({1 + i for mode in modes for i in mode.ambiguous})
        pairs = [(m.transport, m.alternative or m.transport)[: 1 + bool(ambiguous)] for m in modes]
        transports = _stacked([_stacked(pair) for pair in pairs])
        return cls(joint, transports, np.array([0] * (len(modes) > 1) + ambiguous, np.int32))

    @property
    def prior(self) -> ProductPrior:
        return self.joint.prior

    def carried(self, labels: jax.Array, v: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return w, and the log of |det dw/dv| times the probability of the subjects' labels."""
        layout, (modes, alternatives) = self.joint.layout, self.transports.gain.shape[:2]
        g, xi = v[: layout.shared], v[layout.shared :].reshape(layout.own, -1)
        transports = jax.tree.map(lambda x: x[labels[0] if modes > 1 else 0], self.transports)
        both = jax.vmap(lambda transport: transport.given(self.joint, g))(transports)
        laws = jax.tree.map(lambda x: jnp.where(labels[1:] == 0, x[0], x[-1]), both)
        x, log_weights = laws.point(xi), laws.log_det
        if alternatives > 1:

            def log_density(laws: Any) -> jax.Array:
                tails = jnp.log1p(jnp.sum(laws.standardised(x) ** 2, axis=0) / FREEDOM)
                return -laws.log_det - (FREEDOM + layout.own) / 2 * tails

            shares = jax.nn.log_softmax(jax.vmap(log_density)(both), axis=0)
            shares = jnp.where(labels[1:] == 0, shares[0], shares[1])
            # A label that never changes must have probability one.
            log_weights += jnp.where(
                jnp.isin(1 + np.arange(layout.subjects), self.sites), shares, 0
            )
        return layout.joined(g, x.T), jnp.sum(log_weights)

    def white(self, row: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        """Return w and its features, for a pair of labels and v."""
        w = self.carried(*row)[0]
        return w, self.transports.features(self.joint.coefficients(w))


def _stacked(trees: Any) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


class Metric(Module):
    """Local coordinates for v: a dense frame for g in each mode, and a scale for each entry of xi.

    It has the methods of `Frames` that `Adaptation` uses.
    """

    frames: Frames
    scales: Any

    @classmethod
    def of(cls, modes: list[Mode]) -> Self:
        roots = [DenseRoot(np.linalg.cholesky(np.linalg.inv(mode.precision))) for mode in modes]
        centres, masses = [m.transport.shared for m in modes], [m.log_mass for m in modes]
        frames = Frames.around(centres, roots, np.subtract(masses, max(masses)))
        return cls(frames, np.ones(modes[0].transport.effects.size))

    @property
    def count(self) -> int:
        return self.frames.count

    @property
    def dimension(self) -> int:
        return self.frames.dimension + len(self.scales)

    def from_local(self, mode: Any, x: Any) -> Any:
        xp, size = np if isinstance(x, np.ndarray) else jnp, self.frames.dimension
        parts = self.frames.from_local(mode, x[..., :size]), x[..., size:] * self.scales
        return xp.concatenate(parts, axis=-1)

    def to_local(self, mode: Any, v: Any) -> Any:
        xp, size = np if isinstance(v, np.ndarray) else jnp, self.frames.dimension
        parts = self.frames.to_local(mode, v[..., :size]), v[..., size:] / self.scales
        return xp.concatenate(parts, axis=-1)

    def log_weight(self, mode: jax.Array, v: jax.Array) -> jax.Array | float:
        """Return the log of |det dv/dx| times the probability of the mode, up to a constant."""
        if self.count == 1:
            return 0.0
        shares = self.frames.log_responsibilities(v[: self.frames.dimension])
        return shares[mode] + self.frames.roots.log_det[mode]

    def refitted(self, modes: np.ndarray, points: np.ndarray) -> Self:
        """Fit it to draws. The scales move only as far as these differ by more than noise."""
        g, xi = np.split(points, [self.frames.dimension], axis=-1)
        logs = np.log(np.maximum(xi.std(axis=(0, 1)), _LEAST_SCALE))
        scales = np.exp(logs * signal_share(logs, DRAWS_PER_EFFECTIVE / modes.size))
        return replaced(self, frames=self.frames.refitted(modes, g), scales=scales)


def run_segment(shared: PyTree, rows: tuple[jax.Array, Position]) -> tuple[Position, Segment]:
    """Take lanes through one segment, like the function of this name for plain problems.

    A segment's labels are whole vectors, and its `diverged_at` is a pair of labels and v.
    """
    target, metric, (step_size, steps, number, thin) = shared
    jumps = min(len(target.sites), _MOST_JUMPS)

    def move(i: jax.Array, key: jax.Array, lane: PyTree) -> PyTree:
        """Move 0 evaluates the start. Then each trajectory is followed by some jumps.

        Both of these are transitions with a step of zero, so that the model is compiled once.
        """
        labels, state, acceptance, divergences, diverged_at = lane
        is_trajectory = (i > 0) & ((i - 1) % (1 + jumps) == 0)
        proposed = labels
        if jumps:
            jumped = _jumped(folded_in(key, 2 * i + 1), labels, target.sites, metric.count)
            proposed = jnp.where((i > 0) & ~is_trajectory, jumped, labels)

        def energy(x: jax.Array) -> jax.Array:
            v = metric.from_local(proposed[0], x)
            w, log_weight = target.carried(proposed, v)
            return -target.joint.log_target(w) - log_weight - metric.log_weight(proposed[0], v)

        kernel = Leapfrog(jnp.where(is_trajectory, steps, 1))
        moved, info = kernel.transition(
            energy, folded_in(key, 2 * i), state, is_trajectory * step_size
        )
        diverging = is_trajectory & info.diverging
        at = labels, metric.from_local(labels[0], info.failed_at)
        return (
            jnp.where(moved.energy == state.energy, labels, proposed),
            moved,
            acceptance + jnp.where(is_trajectory, info.acceptance, 0),
            divergences + diverging,
            optax.tree.where(diverging, at, diverged_at),
        )

    def first(key: jax.Array, position: Position) -> PyTree:
        x = metric.to_local(position.label[0], position.point)
        lane = position.label, Leapfrog(steps).unseen(x), (position.label, jnp.nan * x)
        return folded_in(as_key(key), number), lane

    keys, lanes = jax.vmap(first)(*rows)

    def draw(lanes: PyTree, j: jax.Array) -> PyTree:
        def each(i: jax.Array, lanes: PyTree) -> PyTree:
            return jax.vmap(move, (None, 0, 0))(i, keys, lanes)

        moves, counts = thin * (1 + jumps), (jnp.zeros(len(keys)), jnp.zeros(len(keys), jnp.int32))
        labels, states, *counts, diverged_at = jax.lax.fori_loop(
            j * moves + (j > 0), (j + 1) * moves + 1, each, (*lanes[:2], *counts, lanes[2])
        )
        points = jax.vmap(metric.from_local)(labels[:, 0], states.x)
        return (labels, states, diverged_at), (labels, points, *counts)

    numbers = jnp.arange(SEGMENT, dtype=jnp.int32)
    (labels, states, diverged_at), draws = jax.lax.scan(draw, lanes, numbers)
    end = Position(labels, draws[1][-1], states.energy)
    return end, Segment._make([*(x.swapaxes(0, 1) for x in draws), diverged_at])


def _jumped(key: jax.Array, labels: jax.Array, sites: jax.Array, modes: int) -> jax.Array:
    """Give one of the labels another of its values. The reverse change is as likely."""
    which, other = quick_normals(key, 0, uniforms=2)[1]
    site = sites[(which * len(sites)).astype(int)]
    values = jnp.where(site == 0, modes, 2)
    value = (labels[site] + 1 + (other * (values - 1)).astype(int)) % values
    return labels.at[site].set(value.astype(labels.dtype))
