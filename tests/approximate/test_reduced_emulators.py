"""Emulators for tens of unknowns, against scikit-learn and the simulators that they replace."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from sklearn.gaussian_process import kernels
from support import assert_mean

import jaxbip as jb
from jaxbip._approximate.emulator.runs import Runs
from jaxbip._approximate.emulator.surrogate import Surrogate

SIZE = 12
AXES = np.linalg.qr(np.random.default_rng(0).standard_normal((SIZE, SIZE)))[0]
TESTS = np.random.default_rng(1).standard_normal((200, SIZE))
NUS = {"matern32": 1.5, "matern52": 2.5, "squared-exponential": np.inf}


def ridges(u):
    """Linear in everything, nonlinear in two oblique directions, and faintly so in a third."""
    a, b, c = u @ AXES[:, :3]
    return jnp.stack([jnp.sin(a) + b + 1e-3 * jnp.sin(9 * c), a * b / 3, jnp.sum(u)])


PROBLEM = jb.InverseProblem(dist.Normal(np.zeros(SIZE)), ridges, [1, 0.2, 2], jb.GaussianNoise(0.5))


@functools.cache
def emulated(runs, kernel="auto"):
    return jb.emulate(PROBLEM, runs, design="sobol", kernel=kernel)


@pytest.mark.slow(unless=["matern52"])
@pytest.mark.parametrize("kernel", NUS)
def test_means_variances_and_left_out_errors_are_those_of_universal_kriging(kernel):
    emulator = emulated(60, kernel)
    process, x, y = emulator.law.process, emulator.points, emulator.outputs
    assert emulator.used.all()

    def kriging(x, y, at):
        def correlation(a, b):
            return kernels.Matern(nu=NUS[kernel])(a @ process.directions, b @ process.directions)

        trend, nugget = np.c_[np.ones(len(x)), x], float(process.nugget)
        own = correlation(x, x) + nugget * np.eye(len(x))
        matrix = np.block([[own, trend], [trend.T, np.zeros((SIZE + 1, SIZE + 1))]])
        right = np.c_[correlation(at, x), np.ones(len(at)), at].T
        weights = np.linalg.solve(matrix, right)
        return weights[: len(x)].T @ y, 1 + nugget - np.sum(weights * right, axis=0)

    mean, variance = kriging(x, y, TESTS[:5])
    ours = jax.vmap(emulator.predict)(TESTS[:5])
    np.testing.assert_allclose(ours[0], mean, atol=1e-5)
    amplitudes = np.sum(np.asarray(process.loadings) ** 2, axis=0)
    np.testing.assert_allclose(ours[1] ** 2, np.outer(variance, amplitudes), 1e-3, 1e-12)
    left_out = y[0] - kriging(x[1:], y[1:], x[:1])[0][0]
    np.testing.assert_allclose(emulator.leave_one_out().errors[0], left_out, atol=1e-5)

    # The host's misfit, which has its own formulas, is that of the mean with more noise.
    surrogate = Surrogate(PROBLEM, process, Runs(x, y))
    errors = emulator.leave_one_out().errors
    precision = np.linalg.inv(0.25 * np.eye(3) + errors.T @ errors / len(errors))

    def misfit(u):
        residual = PROBLEM.data - emulator.predict(u)[0]
        return residual @ precision @ residual / 2

    for host, traced in zip(
        surrogate.misfit(TESTS[:5]), jax.vmap(jax.value_and_grad(misfit))(TESTS[:5])
    ):
        np.testing.assert_allclose(host, traced, atol=1e-5)


def test_the_directions_that_matter_are_found_and_the_rest_count_in_the_variance():
    emulator = emulated(400)
    directions = np.asarray(emulator.law.process.directions)
    assert directions.shape[1] < SIZE / 2 and f"in {directions.shape[1]} directions" in str(
        emulator
    )
    leading = np.linalg.svd(directions)[0][:, :2]
    assert np.linalg.svd(leading.T @ AXES[:, :2])[1].min() > 0.999
    mean, sd = (x[:, 0] for x in jax.vmap(emulator.predict)(TESTS))
    errors = mean - jax.vmap(ridges)(TESTS)[:, 0]
    faint = 1e-3 / 2**0.5  # the sd of the third direction's wave, which no fit can follow
    assert faint / 2 < np.median(sd) < 3 * faint and np.median(np.abs(errors)) < 2 * faint
    assert np.mean(np.abs(errors) < 1.96 * sd) > 0.95 - 4 * (0.95 * 0.05 / len(TESTS)) ** 0.5


def test_a_file_holds_the_reduced_process(tmp_path):
    emulated(400).save(tmp_path / "a.nc")
    loaded = jb.load(tmp_path / "a.nc")
    assert str(loaded) == str(emulated(400))
    np.testing.assert_array_equal(loaded.predict(TESTS[0]), emulated(400).predict(TESTS[0]))


@pytest.mark.slow
@pytest.mark.parametrize("runs", [60, 400])
def test_draws_have_the_mean_and_the_variance_of_the_process(runs):
    emulator = emulated(runs)
    mean, sd = (np.asarray(x)[:, 0] for x in jax.vmap(emulator.predict)(TESTS[:4]))

    def path(key):
        return jax.vmap(emulator.draw(key).forward)(TESTS[:4])[:, 0]

    scores = (np.asarray(jax.lax.map(path, jax.random.split(jax.random.key(0), 3000))) - mean) / sd
    assert_mean(scores[None], 0, 3000)
    assert_mean(scores[None] ** 2, 1, 3000)


@pytest.mark.slow
def test_the_default_design_suits_ten_unknowns_and_its_spread_is_honest():
    mixing = np.random.default_rng(2).standard_normal((15, 10)) / 10**0.5
    data = np.exp(np.tanh(mixing @ np.linspace(-1, 1, 10)))

    def problem_with(forward):
        return jb.InverseProblem(dist.Normal(np.zeros(10)), forward, data, jb.GaussianNoise(0.1))

    box = jb.BlackBox(lambda u: np.exp(np.tanh(mixing @ u)), 15)
    first, emulator = (jb.emulate(problem := problem_with(box), 200), jb.emulate(problem, 500))
    assert box.runs == 500
    np.testing.assert_array_equal(emulator.points[:200], first.points)
    exact = problem_with(lambda u: jnp.exp(jnp.tanh(mixing @ u)))
    spread = emulator.spread()
    assert spread < 0.1 and spread < first.spread()
    assert spread / 2 < jb.hellinger(exact, emulator.draw(0)).distance < 2 * spread
