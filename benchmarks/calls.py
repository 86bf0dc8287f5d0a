"""The remaining public calls, on a small and a large problem that the library was not tuned on.

Each call builds its problem afresh, so nothing but compiled code is remembered.
"""

import json
import sys
import tempfile
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import jaxbip as jb

from . import plain
from .plain import SD
from .timing import in_fresh_process, print_table, race

SHAPES = {"small": (50, 3, 15), "large": (2000, 30, 255)}  # data, unknowns, and a field's side
SIZES, KEY = [16, 64], jax.random.key(0)


def bent(inputs, u):
    return jnp.tanh(inputs @ u)


def jittered(inputs, size, u, key):
    return bent(inputs, u) + plain.jitter(key, size, inputs.shape[:1])


def cases(count, unknowns, side):
    """Name, our call, the peer's name and call, and the absolute tolerance of their agreement."""
    generator, prior = np.random.default_rng(5), dist.Normal(np.zeros(unknowns))
    x = jnp.asarray(generator.standard_normal((count, unknowns)) / unknowns**0.5)
    y = jnp.asarray(generator.normal(np.tanh(x @ generator.normal(0, 0.7, unknowns)), SD))
    other = y + SD * generator.standard_normal(count) / unknowns**0.5 / 3

    def problem(data=y, forward=None):
        forward = forward or jax.tree_util.Partial(bent, x)
        return jb.InverseProblem(prior, forward, data, jb.GaussianNoise(SD))

    def family(exact):
        return lambda n: jb.RandomProblem(
            exact, jax.tree_util.Partial(jittered, x, np.asarray(n, float))
        )

    def on_family(call, *arguments, **options):
        return call(exact := problem(), family(exact), *arguments, key=0, **options)

    def chains(datas, *lengths):
        return plain.nuts(x, datas, plain.mode(x, y), *lengths).mean(axis=(0, 1))

    yield (
        "map_estimate",
        lambda: jb.map_estimate(problem()).u,
        "SciPy",
        lambda: plain.mode(x, y),
        1e-4,
    )
    yield (
        "laplace",
        lambda: jb.laplace(problem()).cov,
        "SciPy, JAX",
        lambda: plain.laplace(x, y)[1],
        1e-4,
    )
    yield (
        "sample",
        lambda: jb.sample(problem(), key=0).mean["u"],
        "NumPyro",
        lambda: chains(jnp.tile(y, (4, 1)), 400, 2000),
        0.02,
    )
    yield (
        "hellinger",
        lambda: jb.hellinger(problem(), problem(other)).distance,
        "SciPy, JAX",
        lambda: plain.hellinger(x, y, other, 2**14),
        0.004,
    )
    yield (
        "convergence_study",
        lambda: on_family(jb.convergence_study, SIZES).sample.distance,
        "SciPy, JAX",
        lambda: plain.study(x, y, SIZES, 512),
        0.012,
    )
    yield (
        "stability_study",
        lambda: jb.stability_study(problem(), SIZES, key=0).sample.distance,
        "SciPy, JAX",
        lambda: plain.study(x, y, SIZES, 512),
        0.012,
    )
    datas = y - plain.jitter(KEY, 16, (16, count))
    yield (
        "sample_each",
        lambda: (
            jb.sample_each(family(problem())(16), key=0, realisations=16).draws["u"].mean((0, 1))
        ),
        "NumPyro",
        lambda: chains(datas, 200, 1000),
        0.03,
    )
    fixed, moved = problem(), problem(other)
    samples = jb.sample(fixed, key=0)
    draws = samples.draws["u"].reshape(-1, unknowns)
    yield (
        "predictive",
        lambda: jb.predictive(fixed, samples, key=0)[:, 0].mean(),
        "JAX",
        lambda: np.asarray(plain.predictive(KEY, draws[::8], x))[:, 0].mean(),
        0.07,
    )

    def weighted():
        return jax.nn.softmax(plain.energies(draws, x, y) - plain.energies(draws, x, other)) @ draws

    yield "reweight", lambda: jb.reweight(samples, fixed, moved).mean["u"], "JAX", weighted, 1e-8
    yield from linear_cases(
        lambda: problem(forward=jb.Linear(x)), np.asarray(x), np.asarray(y), side
    )
    yield emulation(generator, min(unknowns, 6))
    yield (
        "sample, smc",
        lambda: jb.sample(problem(), key=0, method="smc", draws=250).log_evidence,
        "JAX",
        lambda: plain.tempered_evidence(x, y, 1000),
        1.0,
    )
    yield (
        "analyse",
        lambda: jb.analyse(family(problem())(16), key=0).log_z,
        "SciPy, JAX",
        lambda: plain.norms(x, y, [16], 256)[0],
        0.1,
    )
    yield (
        "choose_size",
        lambda: np.log(on_family(jb.choose_size, 0.05, realisations=128).size),
        "SciPy, JAX",
        lambda: np.log(plain.least_size(x, y, 0.05, 128)),
        0.3,
    )

    def log_z():
        finding = on_family(jb.check_hypotheses, SIZES)["Theorem 1: 0 < Z < inf"]
        return float(finding.evidence.split()[-1])

    yield "check_hypotheses", log_z, "SciPy, JAX", lambda: plain.norms(x, y, SIZES, 128)[0], 0.15
    with tempfile.TemporaryDirectory() as folder:
        yield (
            "save and load",
            lambda: samples.save(f"{folder}/a") or jb.load(f"{folder}/a").draws["u"],
            "xarray",
            lambda: plain.round_trip(samples.draws["u"], f"{folder}/b"),
            0,
        )


def linear_cases(linear, x, y, side):
    yield (
        "sample, exact",
        lambda: jb.sample(linear(), key=0).mean["u"],
        "NumPy",
        lambda: plain.gaussian_draws(x, y, 8000).mean(0),
        0.01,
    )
    yield (
        "quadrature",
        lambda: jb.Hierarchical.of(linear(), amplitude=dist.Gamma(2, 2)).quadrature().mean["delta"],
        "NumPy",
        lambda: plain.amplitude_mean(x, y),
        1e-6,
    )
    yield (
        "GaussianField.sample",
        lambda: jb.GaussianField((side, side), regularity=1).sample(0, (256,)).std(),
        "SciPy",
        lambda: plain.field_draws(side, 256).std(),
        0.015,
    )
    fields = plain.field_draws(side, 256)
    yield (
        "Helmholtz.map",
        lambda: jb.Helmholtz((side, side), 0.01).map(fields),
        "SciPy",
        lambda: plain.smoothed(fields, 0.01),
        1e-10,
    )


def emulation(generator, unknowns):
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    def function(u):
        return np.sin(u.sum(axis=-1) / unknowns) + np.cos(u[..., 0])

    points, at = generator.standard_normal((14 * unknowns**2, unknowns)), np.full(unknowns, 0.2)

    def ours():
        own = jb.InverseProblem(dist.Normal(0 * at), potential=jnp.sum)
        runs = points, function(points)
        return jb.emulate(own, len(points), kernel="matern52", finished=runs).predict(at)[0]

    def theirs():
        kernel = kernels.ConstantKernel() * kernels.Matern(np.ones(unknowns), nu=2.5)
        with warnings.catch_warnings(action="ignore"):
            return GaussianProcessRegressor(kernel).fit(points, function(points)).predict([at])[0]

    return "emulate, from runs", ours, "scikit-learn", theirs, 0.01


def measure(size):
    for name, ours, peer_name, peer, tolerance in cases(*SHAPES[size]):
        own, other = race({"ours": ours, "peer": peer}, rounds=5 if size == "small" else 2).values()
        np.testing.assert_allclose(own[2], other[2], atol=tolerance, err_msg=name)
        cells = f"{own[0]:.1f}, {own[1]:.2g}", f"{other[0] / own[0]:.2g}, {other[1] / own[1]:.2g}"
        print(size, name, *cells, file=sys.stderr, flush=True)
        yield name, peer_name, *cells


def calls():
    print("each cell is cold, warm; ratios are peer / jaxbip\n")
    small, large = (in_fresh_process(__name__, size) for size in SHAPES)
    rows = [[*a, *b[2:]] for a, b in zip(small, large)]
    print_table(["call", "peer", "small, s", "ratio", "large, s", "ratio"], rows)


if __name__ == "__main__":
    print(json.dumps(list(measure(sys.argv[1]))))
