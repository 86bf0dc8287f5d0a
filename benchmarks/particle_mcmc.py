"""Particle MCMC beside a plain JAX sampler and, with PEER_PYTHON, the `particles` package.

The peers get what we must find: a start, the posterior's covariance and their best number of
particles. Their compilation is not timed.
"""

import functools
import os
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

import jaxbip as jb
from jaxbip._sample.diagnostics import bulk_ess, by_lane

from .state_space_models import epidemic, plain_filter, volatility
from .timing import in_peer_python, print_table, seconds

CORES = len(os.sched_getaffinity(0))
SCALING = 2.562**2 / 3  # of the covariance (Sherlock and others, 2015)


def least_ess(draws):
    """Over the means and the spreads, of draws as (chain, draw, unknown)."""
    return min(bulk_ess(x).min() for x in (draws, np.abs(draws - np.median(draws, axis=(0, 1)))))


def columns(named):
    return np.stack([named[name] for name in sorted(named)], axis=-1)


def plain(task, prior, white, count, adaptive, steps):
    """Return the seconds and the draws of a random walk on each core, in white coordinates."""
    estimate = plain_filter(task, count, adaptive)
    root = np.linalg.cholesky(SCALING * np.cov(white.T))

    def log_target(w, key):
        return prior.white_log_density(w) + estimate(prior.to_u(w), key)

    def step(state, key):
        move, noise, accept = jax.random.split(key, 3)
        w = state[0] + root @ jax.random.normal(move, state[0].shape)
        proposal = w, log_target(w, noise)
        moves = jnp.log(jax.random.uniform(accept)) < proposal[1] - state[1]
        state = jax.tree.map(functools.partial(jnp.where, moves), proposal, state)
        return state, prior.to_u(state[0])

    def chain(key):
        keys, start = jax.random.split(key, steps + 1), white.mean(axis=0)
        return jax.lax.scan(step, (start, log_target(start, keys[0])), keys[1:])[1]

    keys = list(jax.random.split(jax.random.key(0), CORES))
    run = jax.jit(chain).lower(keys[0]).compile()
    with ThreadPoolExecutor(CORES) as pool:
        return seconds(lambda: np.array(list(pool.map(lambda key: columns(run(key)), keys))))


def particle_mcmc():
    rows = []
    for make, counts, steps in (epidemic, (16, 32, 64), 12000), (volatility, (32, 64, 128), 12000):
        task = make()
        cold, _ = seconds(lambda t=task: jb.sample(t.problem(), key=0, draws=4000, progress=False))
        problem = task.problem()
        call = functools.partial(jb.sample, problem, draws=4000, progress=False)
        (first, _), (warm, samples) = (seconds(lambda k=k, c=call: c(key=k)) for k in (1, 2))
        draws = by_lane(columns(samples.draws), samples.lanes)
        pooled, effective = draws.reshape(-1, 3), least_ess(draws)

        def row(name, count, time, own, m=make, p=pooled, ours=effective / first):
            gap = np.abs((own.mean(axis=(0, 1)) - p.mean(axis=0)) / p.std(axis=0)).max()
            speed = least_ess(own) / time
            figures = f"{time:.1f}", f"{least_ess(own):.0f}", f"{speed:.3g}", f"{ours / speed:.3g}"
            return [m.__name__, name, count, *figures, f"{gap:.2f}"]

        for name, time in ("cold", cold), ("with its pilot", first), ("again", warm):
            rows.append(row(f"jaxbip, {name}", samples.particles, time, draws))
        white = samples.white_draws.reshape(-1, 3)
        tried = [
            row(
                "plain JAX", count, *plain(task, problem.exact.prior, white, count, adaptive, steps)
            )
            for count in counts
            for adaptive in (False, True)
        ]
        rows.append(max(tried, key=lambda each: float(each[5])))
        if "PEER_PYTHON" in os.environ:
            # Python's overhead dwarfs the work, so more particles cost it little.
            given = {"name": make.__name__, "data": task.data, "particles": 256, "steps": 3000}
            given |= {"start": pooled.mean(axis=0), "cov": SCALING * np.cov(pooled.T)}
            time, chain = in_peer_python("particles_pmmh.py", **given)
            rows.append(row("particles, per core", 256, time / CORES, np.transpose(chain)[None]))
    header = ["model", "sampler", "particles", "s", "least ESS", "ESS/s", "ours / this", "gap, sd"]
    print_table(header, rows)
