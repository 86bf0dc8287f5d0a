"""Pure transitions: NumPyro's No-U-Turn trajectory, and a jump between modes."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from numpyro.infer import hmc_util

from .._model.problem import InverseProblem
from .frames import Frames

_MAX_DEPTH = 10
_UNSEEN = 1e30


class State(NamedTuple):
    label: Any
    x: Any
    energy: Any
    gradient: Any

    @classmethod
    def unseen(cls, label: Any, x: Any) -> "State":
        """A state whose next NUTS transition stays put, and fills in energy and gradient."""
        return cls(label, x, x[..., 0] * 0 + _UNSEEN, x * 0)


class Info(NamedTuple):
    acceptance: Any
    diverging: Any
    gradients: Any
    failed_at: Any  # the white point at which the model failed, or NaN


def nuts_transition(
    problem: InverseProblem, frames: Frames, key: jax.Array, state: State, step_size: Any
) -> tuple[State, Info]:
    def kinetic(_: Any, momentum: jax.Array) -> jax.Array:
        return 0.5 * jnp.sum(momentum**2)

    _, leapfrog = hmc_util.velocity_verlet(
        lambda x: frames.energy(problem, state.label, x), kinetic
    )
    momentum_key, tree_key = jax.random.split(key)
    momentum = jax.random.normal(momentum_key, state.x.shape)
    start = hmc_util.IntegratorState(state.x, momentum, state.energy, state.gradient)
    # One leapfrog of length zero evaluates a new state without compiling the model again.
    unseen = state.energy == _UNSEEN
    tree = hmc_util.build_tree(
        leapfrog,
        kinetic,
        start,
        jnp.ones_like(state.x),
        jnp.where(unseen, 0, step_size),
        tree_key,
        max_tree_depth=(jnp.where(unseen, 1, _MAX_DEPTH), _MAX_DEPTH),
    )
    # A failure ends the trajectory, and the model's own gradient there is zero.
    ends = jnp.stack([tree.z_left, tree.z_right])
    gradients = jnp.stack([tree.z_left_grad, tree.z_right_grad])
    failed = tree.diverging & jnp.all(gradients == 0, axis=1)
    failed_at = jnp.where(
        failed.any(), frames.to_white(state.label, ends[jnp.argmax(failed)]), jnp.nan
    )
    acceptance = tree.sum_accept_probs / tree.num_proposals
    moved = State(state.label, tree.z_proposal, tree.z_proposal_pe, tree.z_proposal_grad)
    return moved, Info(acceptance, tree.diverging, tree.num_proposals, failed_at)


def jump_transition(problem: InverseProblem, frames: Frames, key: jax.Array, state: State) -> State:
    """A Metropolis-Hastings move to the same x in another mode's frame."""
    label_key, accept_key = jax.random.split(key)
    log_odds = frames.log_shares / 2  # flattened, as the shares are only estimates
    label = jax.random.categorical(label_key, log_odds).astype(state.label.dtype)
    energy, gradient = jax.value_and_grad(lambda x: frames.energy(problem, label, x))(state.x)
    log_ratio = state.energy - energy + log_odds[state.label] - log_odds[label]
    accept = jnp.log(jax.random.uniform(accept_key)) < log_ratio
    proposal = State(label, state.x, energy, gradient)
    return optax.tree.where(accept, proposal, state)
