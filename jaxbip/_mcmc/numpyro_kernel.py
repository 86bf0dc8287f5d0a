"""Any of the kernels, for NumPyro's `MCMC`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer.mcmc import MCMCKernel
from numpyro.util import is_prng_key

from .._core.inputs import PyTree
from .._model.problem import InverseProblem, check_problem
from .._optimise.search import survey
from .chain import Chain, advance, first_log_step
from .methods import as_kernel, default_method, frames_and_starts

_STARTS = 64


class NumPyroState(NamedTuple):
    white: Any
    chain: Chain
    warmup_left: Any
    accept_prob: Any
    diverging: Any
    step_size: Any
    rng_key: Any


class NumPyroKernel(MCMCKernel):
    """A kernel of `sample`, by name or as an object, for `numpyro.infer.MCMC`.

    The search for modes runs here. Chains start near the modes, or from `init_params`, which are
    values of u. The step size adapts during warm-up, and the frames stay as they are.
    """

    sample_field = "white"
    default_fields = ("white",)

    def __init__(self, problem: InverseProblem, method: Any = "auto"):
        check_problem(problem)
        automatic = isinstance(method, str) and method == "auto"
        self.kernel = as_kernel(default_method(problem, exact=False) if automatic else method)
        found, generator = survey(problem), np.random.default_rng(0)
        frames, _, starts = frames_and_starts(
            found, found.landscape, self.kernel, _STARTS, generator
        )
        self.problem, self.frames, self.starts = jax.device_put((found.problem, frames, starts))

    def init(
        self, rng_key: Any, num_warmup: int, init_params: Any, model_args: Any, model_kwargs: Any
    ) -> NumPyroState:
        start = functools.partial(self._start, num_warmup)
        return jax.jit(start if is_prng_key(rng_key) else jax.vmap(start))(rng_key, init_params)

    def _start(self, warmup: int, key: Any, u: PyTree) -> NumPyroState:
        prior, frames, (key, start_key, label_key) = (
            self.problem.prior,
            self.frames,
            jax.random.split(key, 3),
        )
        if u is None:
            w = jax.random.choice(start_key, self.starts)
        else:
            wrapped = isinstance(u, dict) and not isinstance(prior.blocks, dict)
            w = prior.to_white(u["u"] if wrapped else u)
        label = jax.random.categorical(label_key, frames.claims(w))
        energy = functools.partial(frames.energy, self.problem, label)
        log_step = jnp.asarray(first_log_step(self.kernel, len(w)), w.dtype)
        chain = Chain.starting(label, self.kernel.init(energy, frames.to_local(label, w)), log_step)
        rest = jnp.asarray(warmup, int), 0 * log_step, jnp.array(False), jnp.exp(log_step), key
        return NumPyroState(w, chain, *rest)

    def sample(self, state: NumPyroState, model_args: Any, model_kwargs: Any) -> NumPyroState:
        return (self._step if is_prng_key(state.rng_key) else jax.vmap(self._step))(state)

    def _step(self, state: NumPyroState) -> NumPyroState:
        key, step_key = jax.random.split(state.rng_key)
        chain, info = advance(
            self.problem, self.frames, self.kernel, step_key, state.chain, state.warmup_left > 0
        )
        return NumPyroState(
            self.frames.to_white(chain.label, chain.state.x),
            chain,
            jnp.maximum(state.warmup_left - 1, 0),
            info.acceptance,
            info.diverging,
            jnp.minimum(jnp.exp(chain.log_step), self.kernel.longest_step),
            key,
        )

    def postprocess_fn(self, model_args: Any, model_kwargs: Any) -> Callable[[Any], Any]:
        prior = self.problem.prior
        return lambda w: prior.named(prior.to_u(w))
