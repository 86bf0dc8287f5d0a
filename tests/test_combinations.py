"""Kinds of prior, noise and approximation, crossed with the entry points.

Each pair works, and agrees with quadrature, or is refused with the reason.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from support import assert_expectation, grid_distance, grid_moments

import jaxbip as jb

TIMES, DATA, GRID = np.array([0.5, 1.0, 2.0]), np.array([6.0, 4.0, 1.0]), np.linspace(-18, 18, 7201)
PRIORS = {
    "normal": dist.Normal(1.0, 0.3),
    "bounded": dist.Uniform(0.2, 3.0),
    "heavy": dist.HalfCauchy(1.0),
    "dict": {"rate": dist.Gamma(4.0, 4.0)},
    "field": jb.GaussianField(3, regularity=1, mean=1.0, modes=1),
    "series": jb.SeriesField(3, "uniform", regularity=1, mean=1.0, modes=1),
    "improper": dist.ImproperUniform(dist.constraints.interval(0.2, 3.0), (), ()),
}
NOISES = {
    "sd": jb.GaussianNoise(0.7),
    "cov": jb.GaussianNoise(cov=0.3 * np.eye(3) + 0.2),
    "varying": jb.GaussianNoise(sd=lambda u: 0.5 + 0.2 * jnp.tanh(rate_of(u))),
    "counts": lambda prediction, u: dist.Poisson(prediction + 0.1),
}
APPROXIMATIONS = {
    "solver": lambda problem: jb.randomise_solver(problem, 32, "heun", scale=20.0),
    "sketch": lambda problem: jb.sketch(problem, 64, "gaussian", tolerance=1),
    "emulator": lambda problem: jb.emulate(problem, 24, design="sobol"),
    "own": lambda problem: jb.RandomProblem(
        problem, lambda u, key: decayed(u) * jnp.exp(0.03 * jax.random.normal(key))
    ),
}
# Every prior, noise and approximation comes at least once; `--all-combinations` runs every pair.
CHOSEN = [
    ("normal", "counts", "solver"),
    ("bounded", "cov", "emulator"),
    ("heavy", "sd", "own"),
    ("dict", "varying", "sketch"),
    ("field", "sd", "sketch"),
    ("series", "counts", "emulator"),
    ("improper", "varying", "own"),
]


def pytest_generate_tests(metafunc):
    noises, kinds, cases = list(NOISES), list(APPROXIMATIONS), CHOSEN
    if metafunc.config.getoption("all_combinations"):
        cases = [(p, noises[(i + j) % 4], kinds[j]) for i, p in enumerate(PRIORS) for j in range(4)]
    metafunc.parametrize(("prior", "noise", "kind"), cases)


def rate_of(u):
    return jnp.mean(jax.tree.leaves(u)[0])


def decayed(u):
    return 10 * jnp.exp(-rate_of(u) * TIMES)


def on_grid(problem):
    return np.nan_to_num(
        jax.lax.map(problem.white_log_density, GRID[:, None]), nan=-np.inf, neginf=-np.inf
    )


def refusable(call, refused, reason):
    if not refused:
        return call()
    with pytest.raises(ValueError, match=reason):
        call()


def test_entry_points(prior, noise, kind):
    ode = jb.ODE(lambda t, z, u: -rate_of(u) * z, 10.0, TIMES)
    problem = jb.InverseProblem(
        PRIORS[prior], ode if kind == "solver" else decayed, DATA, NOISES[noise]
    )
    sample, exact = functools.partial(jb.sample, key=0, draws=500), on_grid(problem)
    mean, sd = grid_moments(GRID, exact)
    assert jb.map_estimate(problem).converged and abs(jb.laplace(problem).white_mean[0] - mean) < sd
    samples = sample(problem)
    assert_expectation(samples.white_draws, mean)
    assert np.isfinite(jb.predictive(problem, samples, key=0, draws=8)).all()
    refusable(lambda: sample(problem, method="exact"), True, "needs a Linear model")
    tempering = jb.kernels.SMC("laplace-pcn")
    refusable(lambda: sample(problem, method=tempering), prior == "improper", "proper")
    fixed = noise in ("sd", "cov")
    refusable(lambda: jb.stability_study(problem, [8], key=0, cost=float), not fixed, "direction")
    approximate = functools.partial(APPROXIMATIONS[kind], problem)
    if (
        random := refusable(approximate, (kind, noise) == ("sketch", "counts"), "Gaussian")
    ) is None:
        return
    draw = random.draw(0)
    distance, expected = jb.hellinger(problem, draw), grid_distance(exact, on_grid(draw))
    assert abs(distance.distance - expected) < 4.5 * distance.stderr + 1e-5
    assert jb.map_estimates(random, key=0, realisations=2).converged.all()
    assert_expectation(sample(random, method="delayed-acceptance").white_draws, mean)
    assert abs(sample(random).white_draws.mean() - mean) < sd
    analyse = functools.partial(jb.analyse, random, key=0, realisations=16)
    if (analysis := refusable(analyse, prior == "improper", "proper")) is not None:
        assert analysis.sample.distance < 0.3 and analysis.uniform().value > analysis.sample.lower
    gaussian, vague = prior in ("normal", "field"), dist.Gamma(20.0, 20.0)
    for options, possible in (
        ({"amplitude": vague}, gaussian),
        ({"noise_precision": vague}, fixed),
    ):
        build = functools.partial(jb.Hierarchical.of, random, **options)
        if (hierarchy := refusable(build, not possible, "Gaussian")) is not None:
            hyperparameter = sample(hierarchy, draws=100, warmup=100).white_draws[..., 0]
            assert abs(hyperparameter.mean()) < 0.3 and hyperparameter.std() > 0.1
