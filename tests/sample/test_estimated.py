"""Sampling from an unbiased estimator, against posteriors that are known."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats
from state_space import Autoregression
from support import run_python

import jaxbip as jb
from jaxbip._linalg.roots import DenseRoot
from jaxbip._sample.estimated.pilot import pilot_of
from jaxbip._sample.mixture import Mixture


def rough(key, u, sd):
    """The logarithm of log-normal noise of mean one, which changes with every digit of u."""
    word = jax.lax.bitcast_convert_type(jnp.sum(u).astype("float32"), jnp.uint32)
    return sd * jax.random.normal(jax.random.fold_in(key, word)) - sd**2 / 2


def noisy(prior, log_likelihood, sd=1.0):
    return jb.RandomProblem.from_estimator(
        prior, lambda u, key: log_likelihood(u) + rough(key, u, sd)
    )


def assert_moments(samples, mean, sd, name="u"):
    error = 4.5 * sd / np.sqrt(samples.ess[name])
    assert samples.converged
    assert np.all(np.abs(samples.mean[name] - mean) < error)
    assert np.all(np.abs(np.sqrt(samples.variance[name]) - sd) < error)


NARROW = noisy(dist.Normal(0, 1e3), lambda u: -(((u - 700) / 0.01) ** 2) / 2, sd=1.7)


def test_a_narrow_posterior_is_found_and_its_noise_is_tuned():
    samples = jb.sample(NARROW, key=0)
    assert_moments(samples, 700, 0.01)
    assert 2 <= samples.realisations <= 16
    assert pilot_of(NARROW).move.refreshed == 1


@pytest.mark.parametrize("angle", [0.4, np.pi / 2])
def test_a_rotation_is_reversible_for_its_mixture(angle):
    roots = DenseRoot(np.array([[1.0, 0], [0.8, 0.3]])), DenseRoot(np.eye(2) / 2)
    mixture = Mixture(np.array([0.7, 0.3]), np.array([[0.0, 0], [1.5, -1]]), roots)
    generator = np.random.default_rng(0)
    before = mixture.draw(generator, 1, 2**16)
    after = mixture.rotated(before, np.full(len(before), angle), generator)
    cells = [
        np.digitize(x[:, 0], [-2, 0, 1]) * 3 + np.digitize(x[:, 1], [-1, 1])
        for x in (before, after)
    ]
    flows = np.histogram2d(*cells, bins=np.arange(13))[0]
    assert np.trace(flows) < 0.8 * len(before)
    assert np.all(np.abs(flows - flows.T) <= 4.5 * np.sqrt(flows + flows.T))


def test_the_filters_posterior_is_the_kalman_filters():
    series = Autoregression()
    samples = jb.sample(series.filter(particles=8), key=0)
    a, s = np.meshgrid(np.linspace(-0.999, 0.999, 100), np.linspace(0.02, 1.6, 100))
    u = {"a": a.ravel(), "s": s.ravel()}
    logs = jax.vmap(lambda u: series.kalman(u)[0] + series.prior["s"].log_prob(u["s"]))(u)
    weights = np.asarray(jax.nn.softmax(logs))
    for name, x in u.items():
        mean = weights @ x
        assert_moments(samples, mean, np.sqrt(weights @ (x - mean) ** 2), name)
        assert samples.ess[name] > (4.5 / 0.1) ** 2 / 2
    assert samples.particles > 8
    assert f"{samples.particles} particles" in str(samples)


@pytest.mark.slow
def test_two_separate_modes_get_their_masses():
    problem = noisy(dist.Normal(0.3), lambda u: -(((u**2 - 2) / 0.05) ** 2) / 2)
    draws = jb.sample(problem, key=0).draws["u"]
    share = 1 / (1 + np.exp(-2 * 0.3 * 2**0.5))
    assert abs(np.mean(draws > 0) - share) < 4 * 0.5 / 1000**0.5


@pytest.mark.slow
def test_twenty_correlated_unknowns():
    matrix = np.random.default_rng(0).standard_normal((15, 20))
    problem = noisy(dist.Normal(np.zeros(20)), lambda u: -jnp.sum((matrix @ u - 1) ** 2) * 2)
    cov = np.linalg.inv(np.eye(20) + 4 * matrix.T @ matrix)
    samples = jb.sample(problem, key=0, ess=1000)
    assert_moments(samples, 4 * cov @ matrix.sum(axis=0), np.sqrt(np.diag(cov)))


@pytest.mark.slow
def test_estimates_that_are_zero_or_one():
    """Rejection ABC: a simulated count must equal the observed one."""

    def hit(u, key):
        return jnp.log(jnp.sum(jax.random.uniform(key, (12,)) < u) == 4)

    samples = jb.sample(jb.RandomProblem.from_estimator(dist.Uniform(), hit), key=0)
    assert_moments(samples, stats.beta(5, 9).mean(), stats.beta(5, 9).std())
    assert samples.failures > 0


def test_smooth_estimates_keep_most_of_their_noise():
    """Importance sampling of 30 random effects, each from one draw of its prior."""
    data = np.random.default_rng(0).normal(1, 1, 30)

    def estimate(u, key):
        return dist.Normal(u + 0.3 * jax.random.normal(key, (30,))).log_prob(data).sum()

    problem = jb.RandomProblem.from_estimator(dist.Normal(), estimate)
    variance = 1 / (1 + 30 / 1.09)
    assert_moments(jb.sample(problem, key=0), variance * data.sum() / 1.09, variance**0.5)
    assert pilot_of(problem).move.refreshed < 1


def test_a_checkpoint_extends_to_the_longer_run(tmp_path):
    options = {"key": 3, "keep": {"twice": lambda u: 2 * u}}
    jb.sample(NARROW, draws=200, checkpoint=tmp_path, **options)
    longer = jb.sample(NARROW, draws=300, checkpoint=tmp_path, **options)
    whole = jb.sample(NARROW, draws=300, **options)
    assert np.array_equal(longer.draws["twice"], whole.draws["twice"])
    assert np.allclose(longer.acceptance, whole.acceptance)
    with pytest.raises(ValueError, match="approximation"):
        jb.sample(noisy(dist.Normal(0, 1e3), lambda u: -u * u), checkpoint=tmp_path, **options)


def test_nan_is_an_error_only_where_the_posterior_may_be():
    def undefined_beyond(edge):
        return noisy(dist.Normal(0, 5), lambda u: jnp.where(u > edge, jnp.nan, -50 * u**2))

    assert_moments(jb.sample(undefined_beyond(3.0), key=0), 0, 0.1)
    for edge in (0.05, -np.inf):
        with pytest.raises(ValueError, match="returned NaN"):
            jb.sample(undefined_beyond(edge), key=0)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="must return one real number"):
        jb.RandomProblem.from_estimator(dist.Normal(), lambda u, key: jnp.ones(3))
    with pytest.raises(ValueError, match="no gradient and no modes"):
        jb.sample(NARROW, key=0, method="nuts")
    with pytest.raises(RuntimeError, match="have an estimate above zero"):
        jb.sample(noisy(dist.Normal(), lambda u: -jnp.inf), key=0)
    for call in (jb.map_estimate, jb.laplace, jb.find_modes):
        for problem in (NARROW.exact, NARROW.draw(0)):
            with pytest.raises(ValueError, match="only estimate"):
                call(problem)


@pytest.mark.parametrize(
    "call",
    [
        lambda: jb.analyse(NARROW, key=0),
        lambda: jb.map_estimates(NARROW, key=0, realisations=4),
        lambda: jb.sample_each(NARROW, key=0, realisations=4),
        lambda: jb.predictive(NARROW, None, key=0),
        lambda: jb.kernels.NumPyroKernel(NARROW),
        lambda: jb.Hierarchical.of(NARROW, amplitude=dist.Gamma(2)),
    ],
)
def test_calls_that_need_an_exact_likelihood_say_so(call):
    with pytest.raises(ValueError, match="only estimate"):
        call()


@pytest.mark.slow
def test_filters_combine_with_each_other_and_with_an_exact_part():
    first, second = Autoregression(30), Autoregression(20)
    gauge = jb.InverseProblem({"s": first.prior["s"]}, lambda u: u["s"], 0.7, jb.GaussianNoise(0.2))
    random = jb.combine(first.filter(8), first.filter(8), second.filter(8), gauge)
    exact = jb.combine(first.exact(), first.exact(), second.exact(), gauge)
    samples, wanted = jb.sample(random, key=0), jb.sample(exact, key=0, draws=50000)
    for name in first.prior:
        assert_moments(samples, wanted.mean[name], wanted.variance[name] ** 0.5, name)
    assert samples.particles > 8
    assert jb.hellinger(exact, random).interval[1] < 0.05


@pytest.mark.slow
def test_the_effective_sample_size_predicts_the_scatter_between_runs():
    problem = noisy(dist.Gamma(2.0), lambda u: -u)
    runs = [jb.sample(problem, key=key, draws=512) for key in range(100)]
    scores = [(run.mean["u"] - 1) / np.sqrt(0.5 / run.ess["u"]) for run in runs]
    assert abs(np.mean(scores)) < 0.4
    assert abs(np.std(scores) - 1) < 4 / 200**0.5


@pytest.mark.slow
def test_a_filter_is_sampled_in_float32():
    code = """
import json, jaxbip as jb
from state_space import OrnsteinUhlenbeck
process = OrnsteinUhlenbeck()
own, exact = (jb.sample(x, key=0) for x in (process.filter(32), process.exact(32)))
gap = (own.mean["rate"] - exact.mean["rate"]) / exact.sd["rate"]
limit = jb.hellinger(process.filter(32), process.exact(32)).distance
print(json.dumps([own.converged, float(gap), limit]))
"""
    converged, gap, limit = run_python(code, JAX_ENABLE_X64="0")
    assert converged and abs(gap) < 0.1 and limit < 0.05


@pytest.mark.slow
def test_a_mean_over_fixed_estimates_is_sampled_only_if_enough_carry_it():
    def marginal(sd):
        return noisy(dist.Normal(), lambda u: -(u**2) / 2, sd).marginal(0, 64)

    assert_moments(jb.sample(marginal(0.5), key=0), 0, 0.5**0.5)
    with pytest.raises(RuntimeError, match="too few to trust"):
        jb.sample(marginal(3.0), key=0)
