"""One step of a chain: a kernel's transition, a jump between modes, and adaptation."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from numpyro.infer import hmc_util

from .._core.randomness import ordinary, unrolled
from .frames import FrameEnergy, Frames
from .kernel import UNSEEN, Info, Kernel, State, chosen


class Chain(NamedTuple):
    label: Any
    state: State
    averaging: Any  # NumPyro's dual averaging of the log step size

    @classmethod
    def starting(cls, label: Any, state: State, log_step: Any) -> "Chain":
        return cls(label, state, (log_step, log_step, 0 * log_step, 0 * label, log_step))

    @property
    def log_step(self) -> Any:
        return self.averaging[1]


def first_log_step(kernel: Kernel, dimension: int) -> float:
    return math.log(min(kernel.step_size or kernel.first_step(dimension), kernel.longest_step))


def advance(
    problem: Any, frames: Frames, kernel: Kernel, key: Any, chain: Chain, adapting: Any
) -> tuple[Chain, Info]:
    label, unseen, jumps = chain.label, chain.state.energy == UNSEEN, len(frames.centres) > 1
    step_size = jnp.exp(jnp.where(adapting, chain.averaging[0], chain.log_step))
    step_size = jnp.where(unseen, 0, jnp.minimum(step_size, kernel.longest_step))
    key, jump_key = jax.random.split(unrolled(key)) if jumps else (key, key)
    energy = FrameEnergy(problem, frames, label)
    state, info = kernel.transition(energy, ordinary(key), chain.state, step_size)
    moved = Chain(label, state, chain.averaging)
    if kernel.step_size is None:
        moved = moved._replace(
            averaging=_adapted(kernel, chain, info, adapting & ~unseen & info.tunes)
        )
    return _jump(problem, frames, kernel, jump_key, moved) if jumps else moved, info


def _adapted(kernel: Kernel, chain: Chain, info: Info, adapting: Any) -> Any:
    shortfall = kernel.target_acceptance - info.acceptance
    # At the longest step a surplus of acceptance cannot be spent, so it must not pile up.
    capped = chain.averaging[0] >= math.log(kernel.longest_step)
    shortfall = jnp.where(capped, jnp.maximum(shortfall, 0), shortfall)
    averaged = hmc_util.dual_averaging()[1](shortfall, chain.averaging)
    return optax.tree.where(adapting, averaged, chain.averaging)


def _jump(problem: Any, frames: Frames, kernel: Kernel, key: Any, chain: Chain) -> Chain:
    """A Metropolis-Hastings move to the same x in another mode's frame."""
    label_key, accept_key = jax.random.split(key)
    log_odds = frames.log_shares / 2  # flattened, as the shares are only estimates
    label = jax.random.categorical(label_key, log_odds).astype(chain.label.dtype)
    state = kernel.evaluated(FrameEnergy(problem, frames, label), chain.state)
    log_ratio = chain.state.energy - state.energy + log_odds[chain.label] - log_odds[label]
    accept = jnp.log(jax.random.uniform(accept_key)) < log_ratio
    return chosen(accept, chain._replace(label=label, state=state), chain)
