"""Populations of a one-compartment model with oral doses, beside NumPyro.

The theophylline data are those of Boeckmann, Sheiner and Beal (1994), from R's datasets package.

The peer for speed is NUTS over diffrax, with a chain on each core. A long run of the closed form
gives it the better of the centred and the non-centred model, a tuned step and metric, and starts
in the posterior. So it pays for no warm-up, while our time includes the search and warm-up. Its
tolerance is the loosest whose error in Phi has an sd under 1e-3, which is our own rule.

The subjects' parameters are compared as logarithms. One absorption rate has so long a tail that its
plain sd varies by a sixth between stretches of 4000 of NumPyro's own draws.
"""

import json
import sys
import time
from pathlib import Path

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, init_to_median

import jaxbip as jb
from jaxbip._population.sampler import tile_for
from jaxbip._runtime.workers import run_all

from .lockstep import ERROR, speed, summary
from .timing import in_fresh_process, print_table, race, seconds

THEOPH = Path(__file__).parents[1] / "tests/population/theoph.csv"
TYPICAL = np.log([1.5, 0.04, 0.5])  # absorption rate in 1/h, clearance in L/h/kg, volume in L/kg
HOURS = np.array([0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24])
LONG_DRAWS, PEER_DRAWS = 10_000, 500
NAMES = "mu", "sigma", "tau", "theta"


def theoph():
    return np.genfromtxt(THEOPH, delimiter=",", names=True)


def simulated(subjects):
    """A table like that of theophylline. Each subject has its own times, and misses some."""
    generator = np.random.default_rng(0)
    theta = np.exp(TYPICAL + [0.5, 0.25, 0.15] * generator.standard_normal((subjects, 3)))
    which, hour = np.nonzero(generator.random((subjects, len(HOURS))) < 0.8)
    times = HOURS[hour] * np.exp(0.1 * generator.standard_normal(len(hour)))
    table = {"Subject": which, "Time": times, "Dose": generator.uniform(3, 6, subjects)[which]}
    return table | {"conc": closed_form(table)(theta) + 0.5 * generator.standard_normal(len(hour))}


def hyperprior():
    return {
        "mu": dist.Normal(TYPICAL, 0.5),
        "tau": dist.HalfNormal(np.full(3, 0.5)),
        "sigma": dist.HalfNormal(1.0),
    }


def one_compartment(t, z, theta):
    ka, clearance, volume = theta
    return jnp.array([-ka * z[0], ka * z[0] - clearance / volume * z[1]])


def hierarchy(table):
    model = jb.Population(
        lambda t, z, u: one_compartment(t, z, u["theta"]),
        lambda u: [u["Dose"], 0],
        table,
        effects="theta",
        covariates="Dose",
        observe=lambda t, z, u: z[1] / u["theta"][2],
        subject="Subject",
        time="Time",
        value="conc",
    )

    def build(h):
        prior = {"theta": dist.LogNormal(h["mu"], h["tau"]).expand([len(model.subjects), 3])}
        return jb.InverseProblem(prior, model, model.data, jb.GaussianNoise(h["sigma"]))

    return jb.Hierarchical(hyperprior(), build)


def in_logs(draws):
    return {name: np.log(draws[name]) if name == "theta" else draws[name] for name in NAMES}


def ours(table, key):
    """A new problem, so that the time includes the search for modes."""
    elapsed, samples = seconds(lambda: (s := jb.sample(hierarchy(table), key=key), s.draws)[0])
    return summary(in_logs(samples.draws), elapsed, samples.lanes)


def closed_form(table):
    which, t = np.unique(table["Subject"], return_inverse=True)[1], table["Time"]

    def concentrations(theta):
        ka, clearance, volume = theta[which].T
        ke = clearance / volume
        return table["Dose"] * ka / volume / (ka - ke) * (jnp.exp(-ke * t) - jnp.exp(-ka * t))

    return concentrations


def by_diffrax(table, rtol):
    """The table's rows are sorted by subject."""
    _, first, counts = np.unique(table["Subject"], return_index=True, return_counts=True)
    order = np.lexsort((table["Time"], table["Subject"]))
    rows = order[first[:, None] + np.minimum(np.arange(counts.max()), counts[:, None] - 1)]
    places = np.unique(rows, return_index=True)[1]

    def solve(theta, dose, times):
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(one_compartment),
            diffrax.Tsit5(),
            0.0,
            times[-1],
            None,
            jnp.array([dose, 0]),
            theta,
            saveat=diffrax.SaveAt(ts=times),
            stepsize_controller=diffrax.PIDController(rtol, rtol),
            max_steps=256,
            throw=False,
        )
        return solution.ys[:, 1] / theta[2]

    own = table["Dose"][first], table["Time"][rows]
    return lambda theta: jax.vmap(solve)(theta, *own).ravel()[places]


def nuts(table, forward, centred, warmup, draws, **options):
    """Return a function from a key and a start to draws, their gradients and the tuning."""
    shape = len(np.unique(table["Subject"])), 3

    def model():
        h = {name: numpyro.sample(name, law) for name, law in hyperprior().items()}
        law = dist.Normal(h["mu"], h["tau"]) if centred else dist.Normal()
        x = numpyro.sample("x", law.expand(shape))
        theta = numpyro.deterministic("theta", jnp.exp(x if centred else h["mu"] + h["tau"] * x))
        numpyro.sample("y", dist.Normal(forward(theta), h["sigma"]), obs=table["conc"])

    def chain(key, start):
        kernel = NUTS(model, init_strategy=init_to_median, **options)
        mcmc = MCMC(kernel, num_warmup=warmup, num_samples=draws, progress_bar=False)
        mcmc.run(key, init_params=start, extra_fields=["num_steps"])
        found, last = mcmc.get_samples(), mcmc.last_state
        tuning = last.z, last.adapt_state.step_size, last.adapt_state.inverse_mass_matrix
        return {name: found[name] for name in NAMES}, mcmc.get_extra_fields()["num_steps"], tuning

    return chain


def on_both_cores(chain, starts=None):
    """Compile a chain, and return a function that runs one on each of two threads."""
    rows = jax.random.split(jax.random.key(0)), starts
    pairs = [jax.tree.map(lambda x, i=i: x[i], rows) for i in range(2)]
    program = jax.jit(chain).lower(*pairs[0]).compile()

    def run():
        found = run_all(lambda pair: jax.device_get(program(*pair)), pairs)
        return jax.tree.map(lambda *x: np.stack(x), *found)

    return run


def long_run(table, centred, draws=LONG_DRAWS, **options):
    """The summary of two chains on the closed form, with their gradients in place of seconds."""
    chain = nuts(table, closed_form(table), centred, 1000, draws, **options)
    found, steps, tuning = on_both_cores(chain)()
    return summary(in_logs(found), int(steps.sum())), found, tuning


def gap(run, reference):
    """The largest difference in any mean or sd, in units of the posterior sd."""
    gaps = [np.subtract(run[name], reference[name]) / reference["sd"] for name in ("mean", "sd")]
    return float(np.abs(gaps).max())


def loosest_tolerance(table, draws):
    theta, sigma = draws["theta"][0, :32], draws["sigma"][0, :32, None]

    def potentials(forward):
        return jnp.sum(((jax.vmap(forward)(theta) - table["conc"]) / sigma) ** 2, axis=1) / 2

    error = jax.jit(
        lambda x: jnp.std(potentials(by_diffrax(table, x)) - potentials(closed_form(table)))
    )
    return next(float(rtol) for rtol in 10 ** -np.arange(2, 10, 0.5) if error(rtol) < ERROR)


def peer():
    reference = long_run(theoph(), False, 2 * LONG_DRAWS, target_accept_prob=0.95)[0]
    table = simulated(100)
    runs = {centred: long_run(table, centred) for centred in (False, True)}
    centred = max(runs, key=lambda centred: speed(runs[centred][0]))
    long, draws, (starts, step, metric) = runs[centred]
    rtol = loosest_tolerance(table, draws)
    tuned = {"step_size": step.mean(), "inverse_mass_matrix": jax.tree.map(lambda x: x[0], metric)}
    fixed = {"adapt_step_size": False, "adapt_mass_matrix": False}
    chain = nuts(table, by_diffrax(table, rtol), centred, 0, PEER_DRAWS, **tuned, **fixed)
    start = time.perf_counter()
    elapsed, found = seconds(on_both_cores(chain, starts))
    run, first = summary(in_logs(found[0]), elapsed), time.perf_counter() - start
    settings = f"{'centred' if centred else 'non-centred'}, rtol {rtol:.0e}"
    return {
        "theoph": reference,
        "long": long,
        "run": run,
        "first": first,
        "how": settings,
    }


def own():
    first, warm = (ours(simulated(100), key) for key in range(2))
    return {"theoph": ours(theoph(), 0), "run": warm, "first": first["seconds"]}


def scaling(subjects):
    """Seconds to compile and to run a gradient on a frozen grid, as in the sampler's lanes."""
    h = {"mu": TYPICAL, "tau": np.array([0.5, 0.25, 0.15]), "sigma": 0.5}
    problem = hierarchy(simulated(int(subjects))).at(h)
    points = 0.5 * np.random.default_rng(0).standard_normal((8, problem.prior.dimension))
    grid = problem.forward.grid_for(problem.prior.to_u_rows(points), 1e-4)
    frozen = problem.with_forward(problem.forward.on_frozen_grid(grid, problem.prior.template))
    gradients = jax.jit(jax.vmap(jax.grad(jb.InverseProblem.log_target, 1), (None, 0)))
    points, start = points[: tile_for(int(subjects))], time.perf_counter()
    program = gradients.lower(frozen, points).compile()
    compiling = time.perf_counter() - start
    warm = race({"": lambda: program(frozen, points)}, calls=10)[""][1]
    return [
        int(frozen.forward.lattice.count),
        f"{1e3 * warm / len(points):.3f}",
        f"{compiling:.1f}",
    ]


def population():
    mine, theirs = (in_fresh_process(__name__, side) for side in ("own", "peer"))
    fit, reference = mine["theoph"], theirs["theoph"]
    print(f"theophylline; the largest gap in any mean or sd is {gap(fit, reference):.3f} sd\n")
    labels = [f"{name} of {x}" for name in ("mu", "tau") for x in ("ka", "CL", "V")]
    rows = [
        [label, *(f"{run['mean'][i]:.3f} +- {run['sd'][i]:.3f}" for run in (fit, reference))]
        for i, label in enumerate([*labels[:3], "sigma", *labels[3:]])
    ]
    print_table(["unknown", "jaxbip", "NumPyro, closed form"], rows)

    print(
        f"100 subjects; jaxbip is {speed(mine['run']) / speed(theirs['run']):.1f} times as fast\n"
    )
    rows = []
    for name, side in ("jaxbip", mine), (f"NumPyro and diffrax: {theirs['how']}", theirs):
        run = side["run"]
        times = f"{run['seconds']:.1f}", f"{speed(run):.1f}", f"{side['first']:.1f}"
        rows.append([name, f"{run['ess']:.0f}", *times, f"{gap(run, theirs['long']):.3f}"])
    print_table(["sampler", "least ESS", "s", "ESS/s", "s with compilation", "gap in sd"], rows)

    rows = [[n, *in_fresh_process(__name__, "scaling", n)] for n in (10, 100, 1000)]
    print_table(["subjects", "steps", "ms a gradient", "s to compile"], rows)
    assert gap(fit, reference) < 0.1 and gap(mine["run"], theirs["long"]) < 0.1
    assert gap(theirs["run"], theirs["long"]) < 5 / theirs["run"]["ess"] ** 0.5


if __name__ == "__main__":
    print(json.dumps({"own": own, "peer": peer, "scaling": scaling}[sys.argv[1]](*sys.argv[2:])))
