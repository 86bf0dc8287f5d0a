"""Two state-space models, for jaxbip and as a hand-written filter in plain JAX has them."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import jaxbip as jb

SIR_STEPS = 4  # in a day


class Task(NamedTuple):
    """`problem(particles)` is ours. The rest is for a plain filter, on arrays of particles."""

    problem: Callable
    data: np.ndarray
    start: Callable
    move: Callable
    log_density: Callable


def volatility(length=400):
    """x(t + 1) = mu + rho (x(t) - mu) + sigma N(0, 1), and y(t) ~ N(0, exp x(t))."""
    prior = {"mu": dist.Normal(0, 2), "rho": dist.Beta(9, 1), "sigma": dist.Gamma(2, 2)}

    def stationary(u):
        return dist.Normal(u["mu"], u["sigma"] / jnp.sqrt(1 - u["rho"] ** 2))

    def move(key, x, u):
        return u["mu"] + u["rho"] * (x - u["mu"]) + u["sigma"] * jax.random.normal(key, x.shape)

    def noise(x, u):
        return dist.Normal(0, jnp.exp(x / 2))

    model = jb.MarkovModel(lambda key, t, x, u: move(key, x, u), stationary, 1 + np.arange(length))
    path = model.simulate({"mu": -1.0, "rho": 0.9, "sigma": 0.35}, key=1)
    data = np.exp(np.asarray(path) / 2) * np.random.default_rng(1).standard_normal(length)
    return Task(
        lambda **options: jb.particle_filter(prior, model, data, noise, **options),
        data,
        lambda key, u, count: stationary(u).sample(key, (count,)),
        move,
        lambda y, x, u: -(x + y**2 * jnp.exp(-x) + np.log(2 * np.pi)) / 2,
    )


def epidemic(days=40):
    """The diffusion approximation of SIR in 1000 people, with Poisson counts of the infected."""
    prior = {"beta": dist.LogNormal(-0.5, 0.5), "gamma": dist.LogNormal(-1.5, 0.5)}
    prior["share"], h = dist.Beta(4, 4), 1 / SIR_STEPS

    def rates(s, i, u):
        return u["beta"] * jnp.maximum(s, 0) * jnp.maximum(i, 0) / 1000, u["gamma"] * jnp.maximum(
            i, 0
        )

    def drift(t, z, u):
        infection, recovery = rates(z[0], z[1], u)
        return jnp.array([-infection, infection - recovery])

    def diffusion(t, z, u):
        infection, recovery = map(jnp.sqrt, rates(z[0], z[1], u))
        return jnp.array([[-infection, 0], [infection, -recovery]])

    def expected(infected, u):
        return u["share"] * jnp.maximum(infected, 0) + 0.1

    def move(key, z, u):
        def step(z, dws):
            infection, recovery = (h * r + jnp.sqrt(r) * w for r, w in zip(rates(*z, u), dws))
            return (z[0] - infection, z[1] + infection - recovery), None

        dws = np.sqrt(h) * jax.random.normal(key, (SIR_STEPS, 2, len(z[0])))
        return jax.lax.scan(step, z, dws)[0]

    times, steps = 1 + np.arange(days), SIR_STEPS * days
    model = jb.SDE(drift, diffusion, [990, 10], times, lambda path, u: expected(path[:, 1], u))
    mean = model.simulate({"beta": 0.6, "gamma": 0.2, "share": 0.6}, key=1, steps=steps)
    data = np.random.default_rng(1).poisson(np.asarray(mean)).astype(float)

    def noise(mean, u):
        return dist.Poisson(mean)

    return Task(
        lambda **options: jb.particle_filter(prior, model, data, noise, steps=steps, **options),
        data,
        lambda key, u, count: (jnp.full(count, 990.0), jnp.full(count, 10.0)),
        move,
        lambda y, z, u: jax.scipy.stats.poisson.logpmf(y, expected(z[1], u)),
    )


def plain_filter(task, count, adaptive):
    """Return `log_likelihood(u, key)`, with systematic resampling always or where it is due."""

    def log_likelihood(u, key):
        def step(carry, row):
            (z, log_weights), (move_key, draw_key) = carry, jax.random.split(row[0])
            z = task.move(move_key, z, u)
            log_weights = log_weights + task.log_density(row[1], z, u)
            gain = jax.nn.logsumexp(log_weights)
            weights = jnp.exp(log_weights - gain)

            def resampled():
                points = (jnp.arange(count) + jax.random.uniform(draw_key)) / count
                chosen = jnp.searchsorted(jnp.cumsum(weights), points)
                return jax.tree.map(lambda x: x[chosen], z), even

            if not adaptive:
                return resampled(), gain
            is_due = weights @ weights > 2 / count
            return jax.lax.cond(is_due, resampled, lambda: (z, log_weights - gain)), gain

        keys, even = jax.random.split(key, 1 + len(task.data)), jnp.full(count, -np.log(count))
        start = task.start(keys[0], u, count), even
        return jax.lax.scan(step, start, (keys[1:], task.data))[1].sum()

    return log_likelihood
