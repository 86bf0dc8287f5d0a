"""The particle filter against the Kalman filter and the forward algorithm."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from state_space import Autoregression, OrnsteinUhlenbeck, kalman

import jaxbip as jb
from jaxbip._approximate.filter.law import systematic

SERIES = Autoregression()


def assert_unbiased(random, u, log_likelihood, runs=4000):
    points = jax.tree.map(lambda x: np.array([x]), u)
    ratios = np.exp(-np.asarray(random.potentials(0, points, runs)) - log_likelihood)
    assert abs(ratios.mean() - 1) < 4 * ratios.std() / runs**0.5 < 0.15


_systematic = jax.jit(jax.vmap(systematic, (None, 0)))


@given(st.lists(st.floats(0, 1) | st.just(0.0), min_size=7, max_size=7))
def test_resampling_gives_each_particle_its_share_of_copies(weights):
    weights = np.array([*weights[:3], 1, *weights[3:]])
    chosen = np.asarray(_systematic(np.cumsum(weights), (np.arange(200) + 0.5) / 200))
    copies, due = (chosen[..., None] == np.arange(8)).sum(axis=1), 8 * weights / weights.sum()
    assert np.all(np.abs(copies - due) < 1 + 1e-9)
    assert np.allclose(copies.mean(axis=0), due, atol=2 / 200)


def test_the_estimate_is_unbiased_with_missing_data():
    assert_unbiased(SERIES.filter(), SERIES.u, SERIES.kalman(SERIES.u)[0])


def test_an_sde_gives_the_likelihood_of_its_steps():
    process, u = OrnsteinUhlenbeck(), {"rate": 0.7, "s": 0.4}
    assert_unbiased(process.filter(48), u, -process.exact(48).potential(u))


@pytest.mark.slow(unless=["sd"])
@pytest.mark.parametrize("kind", ["sd", "distribution", "observe"])
def test_noise_and_observations_that_change_with_unsorted_times(kind):
    order, sds = np.random.default_rng(0).permutation(30), np.linspace(0.5, 1.2, 30)
    scales = np.linspace(1, 3, 30)[order] if kind == "observe" else 1.0
    model = jb.MarkovModel(
        lambda key, t, x, u: 0.7 * x + u * (1 + t / 60) * jax.random.normal(key),
        dist.Normal(),
        1 + order,
        lambda path, u: scales * path,
    )
    noise = jb.GaussianNoise(scales * sds[order])
    if kind == "distribution":
        noise = lambda x, u: dist.Normal(x, sds[order])  # noqa: E731
    random = jb.particle_filter(dist.Gamma(2), model, scales * SERIES.data[order], noise)
    exact = kalman(0.7, (0.6 * (1 + np.arange(30) / 60)) ** 2, sds**2, SERIES.data, 0, 1)[0]
    jacobian = np.sum(np.log(scales) * np.isfinite(SERIES.data[order]))
    assert_unbiased(random, 0.6, exact - jacobian)


@pytest.mark.slow(unless=["matrix"])
@pytest.mark.parametrize("kind", ["matrix", "normals"])
def test_two_sensors_with_gaps_in_a_row(kind):
    cov = np.array([[0.5, 0.3], [0.3, 0.8]]) if kind == "matrix" else np.diag([0.5, 0.8])
    data = np.array([[0.3, 1.0], [np.nan, 0.2], [np.nan, np.nan], [-0.4, np.nan], [0.1, -1.0]])
    walk = jb.MarkovModel(
        lambda key, t, x, u: x + u * jax.random.normal(key),
        0,
        np.arange(1, 6),
        lambda x, u: jnp.array([1.0, 2.0]) @ jnp.diag(jnp.array([x, x])),
    )
    noise = jb.GaussianNoise(cov=cov)
    if kind == "normals":
        noise = lambda x, u: dist.Normal(x, np.sqrt(np.diag(cov)))  # noqa: E731
    whole = np.kron(0.25 * np.minimum.outer(*[np.arange(1, 6)] * 2), np.outer([1, 2], [1, 2]))
    whole, seen = whole + np.kron(np.eye(5), cov), np.isfinite(data.ravel())
    exact = stats.multivariate_normal(cov=whole[seen][:, seen]).logpdf(data.ravel()[seen])
    assert_unbiased(jb.particle_filter(dist.Gamma(2), walk, data, noise), 0.5, exact)


def _immigration(key, t, z, u):
    survive, arrive = jax.random.split(key)
    return jax.random.binomial(survive, z, 0.6).astype(int) + jax.random.poisson(arrive, u)


def _counted(z, u):
    return dist.Poisson(z)


@pytest.mark.slow
def test_whole_numbers_with_gaps_match_the_forward_algorithm_and_pickle():
    times, data, n = [1990, 1991, 1994, 1995], np.array([2, 0, 3, 1]), np.arange(30)
    model = jb.MarkovModel(_immigration, 3, times, t0=1990)
    random = jb.particle_filter(dist.Gamma(2), model, data, _counted)
    moves = stats.binom.pmf(n, n[:, None], 0.6) @ stats.poisson.pmf(n - n[:, None], 0.8)
    belief = 1.0 * (n == 3)
    for gap, count in zip(np.diff(times, prepend=1990), data):
        belief = belief @ np.linalg.matrix_power(moves, gap) * stats.poisson.pmf(count, n)
    assert_unbiased(random, 0.8, np.log(belief.sum()))
    copy = pickle.loads(pickle.dumps(random))
    assert copy.draw(1).potential(0.8) == random.draw(1).potential(0.8)


def test_filtered_states_match_the_kalman_filter_and_are_saved(tmp_path):
    found = SERIES.filter().filtered(SERIES.u, key=0, runs=256)
    _, means, variances = SERIES.kalman(SERIES.u)
    error = 4.5 * np.sqrt(variances / (256 * found.effective_particles / 2))
    assert np.all(np.abs(found.mean - means) < error)
    assert np.all(np.abs(found.sd - np.sqrt(variances)) < error)

    lags, seen = np.arange(1, 31), np.isfinite(SERIES.data)
    spread = 0.7 ** (2 * lags) + 0.36 * (1 - 0.7 ** (2 * lags)) / (1 - 0.49)
    cov = 0.7 ** np.abs(lags - lags[:, None]) * spread[np.minimum.outer(lags, lags) - 1]
    gain = cov[:, seen] @ np.linalg.inv(cov[seen][:, seen] + 0.25 * np.eye(seen.sum()))
    sd = np.sqrt(np.diag(cov - gain @ cov[seen]))
    assert np.all(np.abs(found.paths.mean(axis=0) - gain @ SERIES.data[seen]) < 4.5 * sd / 16)

    found.save(tmp_path / "paths.nc")
    loaded = jb.load(tmp_path / "paths.nc")
    assert np.array_equal(loaded.paths, found.paths)
    assert str(loaded) == str(found)
    assert len(loaded.plot()) == 2


def test_dead_particles_are_a_counted_zero():
    """A step of sd 1 must land within 0.1 of the datum, which four particles seldom do."""
    walk = jb.MarkovModel(lambda key, t, x, u: x + jax.random.normal(key), lambda u: u, [1, 2])

    def noise(x, u):
        return dist.Uniform(x - 0.1, x + 0.1)

    random = jb.particle_filter(dist.Normal(), walk, [0.0, np.nan], noise, particles=4)
    table = np.asarray(random.potentials(0, np.zeros(1), 4000))
    assert not np.isnan(table).any()
    assert 0.6 < np.isinf(table).mean() < 0.8
    assert_unbiased(random, 0.0, np.log(special.erf(0.1 / 2**0.5) / 0.2))
    assert 0 < random.filtered(0.0, key=0, particles=4).failures < 64


def test_a_later_change_of_a_global_does_not_reach_the_filter():
    scale = np.array(0.6)
    model = jb.MarkovModel(lambda key, t, x, u: x + scale * jax.random.normal(key), 0, [1, 2])
    random = jb.particle_filter(dist.Normal(), model, [0.3, 0.1], jb.GaussianNoise(0.5))
    scale += 5
    assert_unbiased(random, 0.0, kalman(1, 0.36, 0.25, np.array([0.3, 0.1]), 0, 0)[0])


def _walk(observe=None, start=0.0):
    return jb.MarkovModel(lambda key, t, x, u: x, start, [1, 2, 3], observe)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": jb.ODE(lambda t, z, u: z, 1.0, [1, 2, 3])}, "must be a jb.SDE or"),
        ({"steps": 8}, "steps is for an SDE"),
        ({"model": OrnsteinUhlenbeck(3).model}, "steps must be a whole number"),
        ({"particles": 0}, "particles must be"),
        ({"data": [1.0, 2.0]}, "data must have the shape"),
        ({"noise": jb.GaussianNoise(cov=np.eye(3) + 1)}, "independent between times"),
        ({"noise": lambda x, u: dist.MultivariateNormal(x, np.eye(3))}, "a batch entry for each"),
        ({"noise": lambda x, u: dist.Normal(jnp.cumsum(x), 1)}, "mixes the predictions"),
        ({"model": _walk(lambda path, u: jnp.cumsum(path))}, "mixes the states"),
        ({"model": _walk(lambda path, u: jnp.diff(path[:, 0]), [1.0, 2])}, "its own time"),
        ({"model": _walk(start={"x": 0.0})}, "needs observe"),
    ],
)
def test_bad_input_is_named(change, message):
    parts = {"model": _walk(), "data": [1.0, 2.0, 3.0], "noise": jb.GaussianNoise(1.0)}
    with pytest.raises(ValueError, match=message):
        jb.particle_filter(dist.Normal(), **parts | change)
