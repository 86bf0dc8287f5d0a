"""Small experiments, as a user's file would hold them. Other processes run these too."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import jaxbip as jb


def curve(u):
    return jnp.stack([u[0] + u[1] ** 3 / 4, jnp.sin(u[1]) + u[0]])


def problem(data=(0.7, 0.4), sd=0.3, scale=1.0, forward=curve):
    return jb.InverseProblem(dist.Normal(np.zeros(2), scale), forward, data, jb.GaussianNoise(sd))


PROBLEM = problem()


def approximate(size, gain=1.0):
    return jb.RandomProblem(
        PROBLEM, lambda u, key: curve(u) + gain * jax.random.normal(key, (2,)) / size
    )


both = PROBLEM, approximate, [16, 64]


def study(**options):
    options = {"sizes": [16, 64], "key": 0, "realisations": 700, "cost": float} | options
    result = jb.convergence_study(PROBLEM, approximate, **options)
    return [*result.sample.distance, *result.marginal.distance, *result.sample.stderr]


def chain(**options):
    options = {
        "key": 0,
        "chains": 3,
        "warmup": 60,
        "draws": 1500,
        "method": "laplace-pcn",
    } | options
    return jb.sample(PROBLEM, **options).draws["u"][:, ::50].ravel().tolist()
