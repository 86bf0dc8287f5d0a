"""`sample` on populations with its default settings, against quadrature.

The ODEs are simple enough that each subject's likelihood has a closed form.
"""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import jaxbip as jb
from benchmarks import population as benchmark
from jaxbip._sample.diagnostics import bulk_ess, by_lane

SUBJECTS, TIMES = 8, np.array([0.5, 1.0, 2.0])
HYPERPRIOR = {"mu": dist.Normal(0, 1), "tau": dist.HalfNormal(1)}
MOST_ERRORS = 4.5  # standard errors; chance exceeds it in one comparison of 150,000


def table_of(curves, sd):
    values = curves + sd * np.random.default_rng(1).standard_normal(curves.shape)
    subjects, times = np.indices(curves.shape)
    return {"subject": subjects.ravel(), "time": TIMES[times].ravel(), "value": values.ravel()}


def assert_moments(samples, draws, grid, log_p):
    """Compare the first two moments with those of a density on a grid."""
    weights = special.softmax(log_p)
    mean = np.sum(weights * grid)
    for power in 1, 2:
        x = by_lane((draws - mean) ** power, samples.lanes)
        error = x.mean() - np.sum(weights * (grid - mean) ** power)
        assert abs(error) < MOST_ERRORS * x.std() / np.sqrt(bulk_ess(x))


def log_rates_problem(table, sd, form):
    """Decay at log-normal rates, in three ways that a user may write it."""

    def model(field, **options):
        return jb.Population(field, 1.0, table, effects="x", **options)

    def problem(prior, model):
        return jb.InverseProblem(prior, model, model.data, jb.GaussianNoise(sd))

    if form == "centred":
        decay = model(lambda t, z, u: -u["x"] * z)
        return jb.Hierarchical(
            HYPERPRIOR,
            lambda h: problem({"x": dist.LogNormal(h["mu"], h["tau"]).expand([SUBJECTS])}, decay),
        )
    prior = HYPERPRIOR | {"x": dist.Normal().expand([SUBJECTS])}
    if form == "parameters":
        rate = lambda u: jnp.exp(u["mu"] + u["tau"] * u["x"])  # noqa: E731
        return problem(prior, model(lambda t, z, rate: -rate * z, parameters=rate))
    return problem(prior, model(lambda t, z, u: -z * jnp.exp(u["mu"]) * jnp.exp(u["tau"] * u["x"])))


def hyperposterior(table, sd, mu, tau):
    """log p(mu, log tau | y) on a grid, with each subject's log rate summed out."""
    total = stats.norm.logpdf(mu) + stats.norm.logpdf(tau) + np.log(tau)
    for values in table["value"].reshape(SUBJECTS, -1):

        def log_likelihood(x, values=values):
            curves = np.exp(-np.exp(x)[..., None] * TIMES)
            return stats.norm.logpdf(values, curves, sd).sum(axis=-1)

        # The nodes follow whichever of the two factors is the narrower.
        coarse = np.linspace(-4, 4, 80_001)
        weights = special.softmax(log_likelihood(coarse))
        centre = weights @ coarse
        width, nodes = np.sqrt(weights @ (coarse - centre) ** 2), np.linspace(-7, 7, 41)
        own, prior = centre + width * nodes, mu[..., None] + tau[..., None] * nodes
        by_data = log_likelihood(own) + stats.norm.logpdf(own, mu[..., None], tau[..., None])
        by_prior = log_likelihood(prior) + stats.norm.logpdf(nodes)
        sums = special.logsumexp(by_data, axis=-1) + np.log(width), special.logsumexp(by_prior, -1)
        total = total + np.where(tau > width, *sums)
    return total


@pytest.mark.slow
@pytest.mark.parametrize("form", ["centred", "parameters", "inline"])
@pytest.mark.parametrize(
    ("spread", "sd"), [(0.0, 0.02), (0.4, 2e-4)], ids=["no spread", "no noise"]
)
def test_neither_funnel_stalls_the_default_sampler(spread, sd, form):
    rates = np.exp(spread * np.random.default_rng(0).standard_normal((SUBJECTS, 1)))
    table = table_of(np.exp(-rates * TIMES), sd)
    samples = jb.sample(log_rates_problem(table, sd, form), key=0)
    assert samples.method == "population" and samples.converged
    assert min(np.min(ess) for ess in samples.ess.values()) > 800  # a tenth of the draws
    reach, lowest = (2.5, -3) if spread else (0.25, -13)
    mu, tau = np.meshgrid(np.linspace(-reach, reach, 161), np.exp(np.linspace(lowest, 1.5, 120)))
    log_p = hyperposterior(table, sd, mu, tau)
    assert_moments(samples, samples.draws["mu"], mu, log_p)
    assert_moments(samples, samples.draws["tau"], tau, log_p)


@pytest.mark.slow
def test_subjects_jump_between_their_two_modes():
    """The data give each x up to its sign, and the signs inform mu."""
    table = table_of(np.array([[0.6], [1.0], [1.5], [2.5]]) ** 2 * TIMES, 0.05)
    model = jb.Population(lambda t, z, u: u["x"] ** 2, 0.0, table, effects="x")

    def build(h):
        prior = {"x": dist.Normal(h["mu"], 1.5).expand([4])}
        return jb.InverseProblem(prior, model, model.data, jb.GaussianNoise(0.05))

    samples = jb.sample(jb.Hierarchical({"mu": dist.Normal(0.5, 0.4)}, build), key=0)
    assert samples.converged
    mu, x = np.linspace(-2, 3, 201)[:, None], np.linspace(-3, 3, 6001)
    values = table["value"].reshape(4, 1, 1, -1)
    each = stats.norm.logpdf(values, x[:, None] ** 2 * TIMES, 0.05).sum(axis=-1)
    each = each + stats.norm.logpdf(x, mu, 1.5)
    sums = special.logsumexp(each, axis=-1, keepdims=True)
    log_p = stats.norm.logpdf(mu, 0.5, 0.4) + sums.sum(axis=0)
    assert_moments(samples, samples.draws["mu"], mu, log_p)
    for i in range(4):
        assert_moments(samples, samples.draws["x"][..., i], x, log_p - sums[i] + each[i])


@pytest.mark.slow
def test_two_modes_of_a_shared_unknown_get_their_masses():
    effects = 0.1 * np.random.default_rng(0).standard_normal((SUBJECTS, 1))
    table = table_of((1 + effects) * TIMES, 0.1)
    model = jb.Population(lambda t, z, u: u["a"] ** 2 + u["x"], 0.0, table, effects="x")
    prior = {"a": dist.Normal(0.5, 1), "x": dist.Normal(0, 0.1).expand([SUBJECTS])}
    samples = jb.sample(jb.InverseProblem(prior, model, model.data, jb.GaussianNoise(0.1)), key=0)
    assert samples.modes == 2 and samples.converged
    a = np.linspace(-2, 2, 4001)
    law = stats.multivariate_normal(cov=0.01 * (np.outer(TIMES, TIMES) + np.eye(3)))
    residuals = table["value"].reshape(SUBJECTS, 1, -1) - a[:, None] ** 2 * TIMES
    log_p = stats.norm.logpdf(a, 0.5) + law.logpdf(residuals).sum(axis=0)
    assert_moments(samples, samples.draws["a"], a, log_p)


@pytest.mark.slow
def test_gamma_effects_and_counts_match_their_conjugate_form():
    counts = np.random.default_rng(0).poisson(np.linspace(20, 60, SUBJECTS)[:, None] * TIMES)
    model = jb.Population(lambda t, z, u: u["x"], 0.0, table_of(counts, 0), effects="x")

    def build(h):
        prior = {"x": dist.Gamma(h["shape"], h["shape"] / 40).expand([SUBJECTS])}
        return jb.InverseProblem(prior, model, model.data, lambda z, u: dist.Poisson(z))

    samples = jb.sample(jb.Hierarchical({"shape": dist.LogNormal(2, 1)}, build), key=0)
    log_shape = np.linspace(-3, 8, 1001)
    shape = np.exp(log_shape)[:, None]
    totals = stats.nbinom.logpmf(counts.sum(axis=1), shape, shape / (shape + 40 * TIMES.sum()))
    log_p = stats.norm.logpdf(log_shape, 2) + totals.sum(axis=1)
    assert samples.converged
    assert_moments(samples, np.log(samples.draws["shape"]), log_shape, log_p)


def slopes_problem(field=lambda t, z, u: u["mu"] + u["x"], covariance=None, **options):
    """A linear-Gaussian population, with the mean and covariance of mu and then x."""
    table = table_of(np.array([[0.5], [1.0], [2.0]]) * TIMES, 0.3)
    model = jb.Population(field, 0.0, table, effects="x", **options)
    covariance = np.eye(3) if covariance is None else covariance
    prior = {"mu": dist.Normal(), "x": dist.MultivariateNormal(np.zeros(3), covariance)}
    design = table["time"][:, None] * np.c_[np.ones(9), np.eye(3)[table["subject"]]]
    precision = np.pad(np.linalg.inv(covariance), (1, 0)) + np.diag([1, 0, 0, 0])
    posterior = np.linalg.inv(precision + design.T @ design / 0.09)
    problem = jb.InverseProblem(prior, model, model.data, jb.GaussianNoise(0.3))
    return problem, posterior @ design.T @ table["value"] / 0.09, posterior


def assert_gaussian(samples, mean, covariance):
    draws, nodes = np.dstack([samples.draws["mu"], samples.draws["x"]]), np.linspace(-8, 8, 161)
    for i, sd in enumerate(np.sqrt(np.diag(covariance))):
        assert_moments(samples, draws[..., i], mean[i] + sd * nodes, -(nodes**2) / 2)


@pytest.mark.slow
def test_a_prior_that_couples_the_subjects_is_still_exact():
    problem, *posterior = slopes_problem(covariance=0.8 + 0.2 * np.eye(3))
    assert_gaussian(jb.sample(problem, key=0), *posterior)


@pytest.mark.slow
def test_a_model_that_can_have_no_grid_is_sampled_adaptively():
    never = jb.Event(lambda t, z, u: z - 1e3, lambda t, z, u: z)
    problem, *posterior = slopes_problem(events=never)
    assert_gaussian(jb.sample(problem, key=0, draws=500), *posterior)


@pytest.mark.slow
def test_other_calls_take_a_population():
    problem, mean, covariance = slopes_problem()
    mode, fit = jb.map_estimate(problem).u, jb.laplace(problem)
    np.testing.assert_allclose(np.r_[mode["mu"], mode["x"]], mean, atol=1e-5)
    np.testing.assert_allclose(fit.sd["x"], np.sqrt(np.diag(covariance))[1:], rtol=1e-4)
    assert_gaussian(jb.sample(problem, key=0, method="lockstep"), mean, covariance)
    samples = jb.sample(problem, key=0)
    slopes = jb.predictive(problem, samples, key=0, noise=False)[:, 1::3]
    errors = (slopes.mean(axis=0) - mean[0] - mean[1:]) / slopes.std(axis=0)
    assert np.all(np.abs(errors) < MOST_ERRORS / np.sqrt(len(slopes)))


@pytest.mark.slow
def test_a_checkpoint_extends_to_the_draws_of_one_run(tmp_path):
    keep = {"first": lambda u: u["x"][0]}
    jb.sample(slopes_problem()[0], key=0, draws=100, keep=keep, checkpoint=tmp_path)
    problem = slopes_problem()[0]
    longer = jb.sample(problem, key=0, draws=300, keep=keep, checkpoint=tmp_path)
    whole = jb.sample(problem, key=0, draws=300)
    np.testing.assert_allclose(longer.draws["first"], whole.draws["x"][..., 0], rtol=1e-9)
    assert jb.sample(problem, key=0, draws=100, ess=1000).ess["mu"] >= 1000


def test_a_short_run_has_the_right_moments():
    problem, *posterior = slopes_problem()
    samples = jb.sample(problem, key=0, draws=256)
    assert samples.method == "population"
    assert_gaussian(samples, *posterior)


@pytest.mark.slow
def test_theophylline_agrees_with_numpyro_on_the_closed_form():
    table = benchmark.theoph()
    reference = benchmark.long_run(table, centred=False, target_accept_prob=0.95)[0]
    assert benchmark.gap(benchmark.ours(table, 0), reference) < 0.1
