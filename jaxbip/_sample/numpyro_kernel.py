"""Any of the Markov chain samplers, as a kernel for NumPyro's `MCMC`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.mcmc import MCMCKernel
from numpyro.util import is_prng_key

from .._core.inputs import PyTree
from .._problem.estimator import require_exact
from .._problem.random_problem import exact_of
from .chain import Chain, advance
from .frames import FrameEnergy
from .mcmc import MarkovChains
from .methods import Method, as_sampler
from .sampler import Problem

_STARTS = 64  # points that chains choose from, as their number is not known at construction


class NumPyroState(NamedTuple):
    """The state of a chain in NumPyro, whose `extra_fields` may name any of these."""

    white: jax.Array
    chain: Chain
    warmup_left: jax.Array
    accept_prob: jax.Array
    diverging: jax.Array
    step_size: jax.Array
    rng_key: jax.Array


class NumPyroKernel(MCMCKernel):
    """A kernel of `sample`, by name or as an object, for `numpyro.infer.MCMC`.

    The search for modes runs here. Chains start near the modes, or from `init_params`, which are
    values of u. The step size adapts during warm-up, and the frames stay as they are.
    """

    sample_field = "white"
    default_fields = ("white",)

    def __init__(self, problem: Problem, method: Method = "auto"):
        require_exact(problem)
        sampler = as_sampler(method, problem, ["warmup"])
        if not isinstance(sampler, MarkovChains):
            raise ValueError(f"method must run Markov chains for NumPyro, got {sampler.name}")
        sampler.check(target := sampler.target(problem), [])
        density, frames, kernel, _, starts = sampler.set_up(
            target, _STARTS, np.random.default_rng(0)
        )
        self.prior = exact_of(problem).prior
        self.hidden = starts.shape[1] - self.prior.dimension  # leading coordinates of noise
        parts = jax.device_put((density, frames, starts, kernel))
        self.density, self.frames, self.starts, self.kernel = parts

    def init(
        self,
        rng_key: jax.Array,
        num_warmup: int,
        init_params: PyTree,
        model_args: tuple[Any, ...],
        model_kwargs: dict[str, Any],
    ) -> NumPyroState:
        """The first state of a chain, or of one for each key."""
        if model_args or model_kwargs:
            raise ValueError("a NumPyroKernel holds its problem, so run takes no model arguments")
        start = functools.partial(self._start, num_warmup)
        return jax.jit(start if is_prng_key(rng_key) else jax.vmap(start))(rng_key, init_params)

    def sample(self, state: NumPyroState, model_args: object, model_kwargs: object) -> NumPyroState:
        """The state after one transition."""
        return (self._step if is_prng_key(state.rng_key) else jax.vmap(self._step))(state)

    def postprocess_fn(self, model_args: object, model_kwargs: object) -> Callable[..., PyTree]:
        """The map from a white draw to u, by name."""
        return lambda w: self.prior.named(self.prior.to_u(w[self.hidden :]))

    def _start(self, warmup: int, key: jax.Array, u: PyTree) -> NumPyroState:
        prior, frames, kernel = self.prior, self.frames, self.kernel
        key, start_key, label_key, memory_key = jax.random.split(key, 4)
        w = jax.random.choice(start_key, self.starts)
        if u is not None:
            wrapped = isinstance(u, dict) and not isinstance(prior.blocks, dict)
            w = w.at[self.hidden :].set(prior.to_white(u["u"] if wrapped else u))
        label = jax.random.categorical(label_key, frames.log_responsibilities(w))
        memory = kernel.memory(self.density, memory_key)
        chain = Chain.starting(kernel, label, frames.to_local(label, w), memory)
        # NumPyro may record the very first transition, so that must be a real one.
        state = kernel.evaluated(FrameEnergy(self.density, frames, label), chain.state)
        chain, step_size = chain._replace(state=state), jnp.exp(chain.log_step)
        left = jnp.asarray(warmup, int)
        return NumPyroState(w, chain, left, 0 * step_size, jnp.array(False), step_size, key)

    def _step(self, state: NumPyroState) -> NumPyroState:
        key, step_key = jax.random.split(state.rng_key)
        chain, info = advance(
            self.density, self.frames, self.kernel, step_key, state.chain, state.warmup_left > 0
        )
        return NumPyroState(
            self.frames.from_local(chain.label, chain.state.x),
            chain,
            jnp.maximum(state.warmup_left - 1, 0),
            info.acceptance,
            info.diverging,
            jnp.minimum(jnp.exp(chain.log_step), self.kernel.longest_step),
            key,
        )
