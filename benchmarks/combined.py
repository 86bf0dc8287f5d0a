"""`combine` beside the same problem stacked by hand, and beside NumPyro's NUTS.

Each experiment is a decay with its own dose and times, and all share a rate and a gain. Every
timing has a process of its own, so that cold includes building the problem and all compilation.
"""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

import jaxbip as jb

from .lockstep import summary
from .timing import in_fresh_process, print_table, seconds

PRIOR, SD = {"gain": dist.LogNormal(0.0, 0.5), "rate": dist.LogNormal(0.0, 0.5)}, 0.1
COUNTS = 2, 20, 200
_MOST_SUMMED = {"closed form": 20, "ODE": 2}  # a longer Python sum compiles too slowly


def experiments(count):
    """Doses, times and data, with a row for each experiment."""
    generator = np.random.default_rng(0)
    doses, times = generator.uniform(1, 3, count), np.sort(generator.uniform(0.1, 4, (count, 8)))
    return doses, times, generator.normal(doses[:, None] * np.exp(-0.8 * times), SD)


def closed_form(dose, times):
    return lambda u: u["gain"] * dose * jnp.exp(-u["rate"] * times)


def by_ode(dose, times):
    return jb.ODE(lambda t, z, u: -u["rate"] * z, lambda u: u["gain"] * dose, times)


def parts(model, count):
    return [
        jb.InverseProblem(PRIOR, model(float(dose), times), data, jb.GaussianNoise(SD))
        for dose, times, data in zip(*experiments(count))
    ]


def by_hand(model, count):
    """One array expression; or one ODE for all the doses, with each one's own times picked out."""
    doses, times, data = experiments(count)
    forward = closed_form(doses[:, None], times)
    if model is by_ode:
        own = np.arange(times.size), np.repeat(np.arange(count), times.shape[1])
        forward = jb.ODE(
            lambda t, z, u: -u["rate"] * z,
            lambda u: u["gain"] * doses,
            times.ravel(),
            observe=lambda path, u: path[own].reshape(times.shape),
        )
    return jb.InverseProblem(PRIOR, forward, data, jb.GaussianNoise(SD))


def by_numpyro(count):
    """Four vectorised chains of the closed form, compiled once."""
    doses, times, data = experiments(count)

    def model():
        u = {name: numpyro.sample(name, law) for name, law in PRIOR.items()}
        numpyro.sample("y", dist.Normal(closed_form(doses[:, None], times)(u), SD), obs=data)

    @jax.jit
    def run(key):
        options = {"num_chains": 4, "chain_method": "vectorized", "progress_bar": False}
        mcmc = MCMC(NUTS(model, dense_mass=True), num_warmup=300, num_samples=1000, **options)
        mcmc.run(key)
        return mcmc.get_samples(group_by_chain=True)

    return lambda seed: (run(jax.random.key(seed)), 1)


def sampling(way, model, count):
    def build():
        if way == "numpyro":
            return by_numpyro(count)
        problem = jb.combine(*parts(model, count)) if way == "combine" else by_hand(model, count)
        return lambda seed: ((samples := jb.sample(problem, key=seed)).draws, samples.lanes)

    building, run = seconds(build)
    first = seconds(lambda: run(0))[0]
    warm, (draws, lanes) = min((seconds(lambda s=s: run(s)) for s in (1, 2)), key=lambda x: x[0])
    return summary(jax.device_get(draws), warm, lanes) | {"cold": building + first}


def compiling(way, model, count):
    own, u = parts(model, count), dict.fromkeys(PRIOR, jnp.ones(()))
    joining, joined = seconds(lambda: [jb.combine(*own)] if way == "combine" else own)
    gradient = jax.jit(jax.grad(lambda u, all_of: sum(x.likelihood.potential(u) for x in all_of)))
    return {"joining": joining, "compiling": seconds(lambda: gradient(u, joined))[0]}


def measured(task, way, model, count):
    return in_fresh_process(__name__, task.__name__, way, model.__name__, count)


def combined():
    rows = []
    for model, name, count in (closed_form, "closed form", 200), (by_ode, "ODE", 20):
        for way in ["combine", "by hand", *["numpyro"] * (model is closed_form)]:
            x = measured(sampling, way, model, count)
            speed = f"{x['cold']:.1f}", f"{x['seconds']:.3f}", f"{x['ess'] / x['seconds']:,.0f}"
            rows.append([f"{count} x {name}", way, *speed, f"{x['mean'][1]:.4f}"])
    print_table(["Parts", "Made by", "Cold (s)", "Warm (s)", "ESS/s", "Mean rate"], rows)
    rows = []
    for model, name in (closed_form, "closed form"), (by_ode, "ODE"):
        for count in COUNTS:
            x = measured(compiling, "combine", model, count)
            skipped = count > _MOST_SUMMED[name]
            loop = "" if skipped else f"{measured(compiling, 'sum', model, count)['compiling']:.2f}"
            rows.append([f"{count} x {name}", f"{x['joining']:.2f}", f"{x['compiling']:.2f}", loop])
    print_table(["Parts", "`combine` (s)", "First gradient (s)", "That of a Python sum (s)"], rows)


if __name__ == "__main__":
    task, way, model, count = sys.argv[1:]
    print(json.dumps(globals()[task](way, globals()[model], int(count))))
