"""Ensemble Kalman sampling and inversion, against closed forms, quadrature and long NUTS runs."""

import threading

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import optimize, stats
from support import assert_expectation, conjugate_posterior, grid_moments, random_covariance

import jaxbip as jb

TIMES = np.linspace(0.5, 3, 6)
DECAY = np.array([1.22, 0.74, 0.45, 0.27, 0.16, 0.10])
UNIT_NOISE, NORMAL = jb.GaussianNoise(1.0), dist.Normal(np.zeros(2))
MIXING = np.random.default_rng(0).standard_normal((2, 30, 20)) / 20**0.5


def decay(u):
    return u[0] * np.exp(-u[1] * TIMES)


def decay_problem(simulator=decay, **options):
    box = jb.BlackBox(simulator, 6, **options)
    return jb.InverseProblem(dist.LogNormal(np.zeros(2)), box, DECAY, jb.GaussianNoise(0.05))


def assert_moments(result, name, mean, sd):
    """The mean and the variance, each within its Monte Carlo error."""
    draws = result.draws[name]
    assert_expectation(draws, mean)
    assert_expectation((draws - mean) ** 2, sd**2)


@pytest.mark.slow(unless=["0", "1"])
@pytest.mark.parametrize("seed", range(6))
def test_a_linear_gaussian_problem_is_exact_with_correlated_noise_and_missing_data(seed):
    generator = np.random.default_rng(seed)
    size, count = generator.integers(1, 25), generator.integers(3, 40)
    units = 10.0 ** generator.uniform(-4, 4, size)
    matrix, data = generator.standard_normal((count, size)), generator.standard_normal(count)
    noise = random_covariance(generator, count) * 10 ** generator.uniform(-4, 0)
    centre, cov = generator.standard_normal(size), random_covariance(generator, size)
    mean, posterior = conjugate_posterior(matrix[1:], data[1:], noise[1:, 1:], centre, cov)
    data[0], sd = np.nan, np.sqrt(np.diag(posterior))
    box = jb.BlackBox(lambda u: matrix @ (u / units), count)
    prior = dist.MultivariateNormal(
        centre * units, scale_tril=np.linalg.cholesky(cov) * units[:, None]
    )
    problem = jb.InverseProblem(prior, box, data, jb.GaussianNoise(cov=noise))
    result = jb.ensemble_kalman(problem, key=seed, runs=200, draws=100)
    assert result.draws["u"].shape == (4, 100, size) and box.runs == result.runs == 200
    np.testing.assert_allclose((result.mean["u"] / units - mean) / sd, 0, atol=1e-6)
    own = np.cov(np.vstack(result.draws["u"]).T / units[:, None])
    np.testing.assert_allclose((own - posterior) / np.outer(sd, sd), 0, atol=1e-6)
    assert result.error < 1e-6
    estimate = jb.ensemble_kalman(problem, key=seed, runs=600, method="inversion")
    assert estimate.converged and estimate.runs < 600
    np.testing.assert_allclose((estimate.u / units - mean) / sd, 0, atol=1e-4)


def test_a_prior_with_a_correction_and_a_jax_model_match_quadrature():
    data, grid = np.array([1.4, 0.3]), np.linspace(1e-6, 1 - 1e-6, 4001)
    prior = {"rate": dist.Gamma(2, 1e3), "share": dist.Beta(0.8, 3)}

    def forward(u):
        return jnp.stack([jnp.sqrt(1e3 * u["rate"]), u["share"]])

    problem = jb.InverseProblem(prior, forward, data, jb.GaussianNoise(0.3))
    result = jb.ensemble_kalman(problem, key=0, runs=200)
    rates, logits = 0.02 * grid, np.linspace(-30, 10, 4001)
    log_rate = stats.gamma(2, scale=1e-3).logpdf(rates) - (np.sqrt(1e3 * rates) - 1.4) ** 2 / 0.18
    assert_moments(result, "rate", *grid_moments(rates, log_rate))
    shares = 1 / (1 + np.exp(-logits))
    log_share = 0.8 * np.log(shares) + 3 * np.log1p(-shares) - (shares - 0.3) ** 2 / 0.18
    assert_moments(result, "share", *grid_moments(shares, log_share))
    assert result.converged and "approximate for a nonlinear model" in str(result)


def test_inversion_finds_the_mode_of_the_density_of_u():
    def energy(u):
        return np.sum((decay(u) - DECAY) ** 2) / 0.005 - stats.lognorm(1).logpdf(u).sum()

    mode = optimize.minimize(energy, [2, 1], method="Nelder-Mead", tol=1e-10)
    estimate = jb.ensemble_kalman(decay_problem(), key=0, runs=300, method="inversion")
    assert estimate.converged
    assert energy(estimate.u) - mode.fun < 0.01**2 / 2  # a hundredth of an sd away
    assert "NOT CONVERGED" in str(
        jb.ensemble_kalman(decay_problem(), key=0, runs=20, method="inversion")
    )


def test_crashes_by_chance_are_counted_and_change_nothing():
    chance = np.random.default_rng(0)

    def unreliable(u):
        if chance.random() < 0.25:
            raise OSError("node lost")
        return decay(u)

    problem = decay_problem(unreliable)
    result = jb.ensemble_kalman(problem, key=0, runs=240)
    assert result.failures == problem.forward.failures > 30 and problem.forward.runs == 240
    a, b = np.meshgrid(np.linspace(1, 3.5, 300), np.linspace(0.5, 1.6, 300))
    misfit = np.sum((decay([a[..., None], b[..., None]]) - DECAY) ** 2, axis=-1) / 0.005
    log_density = stats.lognorm(1).logpdf([a, b]).sum(axis=0) - misfit
    assert_moments(result, "u", *np.transpose([grid_moments(x, log_density) for x in (a, b)]))


def test_failures_beyond_an_edge_cut_the_posterior():
    box = jb.BlackBox(lambda u: u if u[0] < 0.5 else np.nan, 3)
    problem = jb.InverseProblem(dist.Normal(np.zeros(3)), box, np.ones(3), jb.GaussianNoise(1.0))
    result = jb.ensemble_kalman(problem, key=0, runs=500, draws=500)
    cut = stats.truncnorm(-np.inf, 0, 0.5, 0.5**0.5)
    assert_moments(result, "u", np.r_[cut.mean(), 0.5, 0.5], np.r_[cut.std(), 0.5**0.5, 0.5**0.5])


def test_a_simulator_that_always_fails_stops_after_one_round():
    problem = decay_problem(lambda u: {}["mesh"])
    with pytest.raises(RuntimeError, match=r"only 0 of 10 runs succeeded.*mesh"):
        jb.ensemble_kalman(problem, key=0, runs=1000)


def test_a_round_is_one_parallel_batch():
    barrier, calls = threading.Barrier(12, timeout=30), []

    def together(u):
        calls.append(u)
        if len(calls) <= 24:
            barrier.wait()  # it breaks unless a whole round is under way
        return decay(u)

    problem = decay_problem(together, workers=12)
    result = jb.ensemble_kalman(problem, key=0, runs=40, members=12, draws=16)
    assert result.failures == 0 and len(calls) == 40
    np.testing.assert_allclose(result.outputs, [decay(u) for u in result.inputs])


def test_an_error_that_the_emulator_cannot_follow_is_reported():
    problem = decay_problem(lambda u: decay(u) + 0.2 * np.sin(1e4 * u[0] * TIMES))
    result = jb.ensemble_kalman(problem, key=0, runs=100, draws=200)
    assert result.error > 1 and not result.converged and "NOT CONVERGED" in str(result)


@pytest.mark.slow
def test_separate_modes_whose_weights_are_unknown_are_reported():
    def forward(u):
        return jnp.append(u[0] ** 2, u[1:])

    prior = dist.Normal(np.r_[0.1, np.zeros(9)])
    problem = jb.InverseProblem(prior, forward, np.ones(10), jb.GaussianNoise(0.2))
    result = jb.ensemble_kalman(problem, key=0, runs=600)
    assert result.error < 0.1 and not result.converged
    grid = np.linspace(-3, 3, 2001)
    mean = grid_moments(grid, -((grid - 0.1) ** 2) / 2 - (grid**2 - 1) ** 2 / 0.08)[0]
    assert_expectation(jb.sample(jb.emulate(problem, result), key=0).draws["u"][..., 0], mean)


@pytest.mark.slow(unless=["sampling-15"])
@pytest.mark.parametrize(
    ("method", "stop"), [("sampling", 15), ("sampling", 147), ("inversion", 45)]
)
def test_an_interrupted_call_resumes_to_the_same_answer(method, stop, tmp_path):
    calls = []

    def interrupted(u):
        calls.append(u)
        if len(calls) > stop:
            raise KeyboardInterrupt
        return decay(u)

    options = {"key": 1, "runs": 150, "method": method, "draws": 32}
    whole = jb.ensemble_kalman(decay_problem(), **options)
    with pytest.raises(KeyboardInterrupt):
        jb.ensemble_kalman(decay_problem(interrupted), checkpoint=tmp_path, **options)
    resumed = jb.ensemble_kalman(problem := decay_problem(), checkpoint=tmp_path, **options)
    assert problem.forward.runs == whole.runs - stop + 2  # two stored runs are verified
    np.testing.assert_array_equal(resumed.inputs, whole.inputs)
    assert str(resumed) == str(whole)
    with pytest.raises(ValueError, match="simulator"):
        jb.ensemble_kalman(decay_problem(lambda u: 2 * decay(u)), checkpoint=tmp_path, **options)


def test_more_runs_extend_a_checkpoint_and_a_file_keeps_everything(tmp_path):
    options = {"key": 0, "draws": 32, "checkpoint": tmp_path / "runs"}
    jb.ensemble_kalman(decay_problem(), runs=100, **options)
    longer = jb.ensemble_kalman(problem := decay_problem(), runs=150, **options)
    assert problem.forward.runs == 2 + 150 - 90  # the first call's ten checks are not reused
    whole = jb.ensemble_kalman(decay_problem(), key=0, runs=150, draws=32)
    longer.save(tmp_path / "a.nc")
    loaded = jb.load(tmp_path / "a.nc")
    assert type(loaded) is jb.EnsembleKalman and str(loaded) == str(whole)
    for name in ("inputs", "outputs", "white_draws", "rounds", "error"):
        np.testing.assert_array_equal(getattr(loaded, name), getattr(whole, name))
    before = problem.forward.runs
    emulator = jb.emulate(problem, loaded)
    np.testing.assert_allclose(emulator.predict([2, 1])[0], decay([2, 1]), atol=1e-3)
    assert problem.forward.runs == before and emulator.runs == 150
    assert jb.emulate(problem, 160, finished=loaded).runs == 160
    assert problem.forward.runs == before + 10


def _problem(noise=UNIT_NOISE, prior=NORMAL, data=(1, 2)):
    return jb.InverseProblem(prior, lambda u: u * np.asarray(data), data, noise)


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (_problem, {"runs": 19}, "runs must be at least 20"),
        (_problem, {"members": 5}, "members must be a whole number of at least 6"),
        (_problem, {"method": "smoother"}, "method must be one of"),
        (_problem, {"draws": 1}, "draws must be"),
        (lambda: _problem(prior=dist.Normal(np.zeros(300)), data=np.ones(300)), {}, "at most 256"),
        (lambda: "problem", {}, "must be an InverseProblem"),
        (lambda: jb.InverseProblem(dist.Normal(), potential=jnp.square), {}, "a forward model"),
        (lambda: _problem(lambda x, u: dist.Laplace(x)), {}, "with a GaussianNoise"),
        (lambda: _problem(jb.GaussianNoise(lambda u: jnp.exp(u[0]))), {}, "known size"),
        (lambda: _problem(data=[1j, 2]), {}, "real outputs"),
        (lambda: _problem(prior=dist.Normal(np.zeros(2)).mask(False)), {}, "proper prior"),
    ],
)
def test_bad_input_is_named(build, options, message):
    with pytest.raises(ValueError, match=message):
        jb.ensemble_kalman(build(), **{"key": 0, "runs": 100} | options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "prior", "sd"),
    [
        (lambda u, xp: MIXING[0] @ u + xp.sin(MIXING[1] @ u), dist.Normal(np.zeros(20)), 0.3),
        (lambda u, xp: 1 / (1 + MIXING[0] ** 2 @ u), dist.Gamma(np.full(20, 4.0), 4), 0.01),
    ],
    ids=["waves", "attenuation"],
)
def test_twenty_unknowns_from_2000_runs_and_then_exactly(model, prior, sd):
    truth = np.random.default_rng(1).normal(prior.mean, prior.variance**0.5 / 2)
    data, noise = np.random.default_rng(2).normal(model(truth, np), sd), jb.GaussianNoise(sd)
    smooth = jb.InverseProblem(prior, lambda u: model(u, jnp), data, noise)
    nuts = jb.sample(smooth, key=0, method="nuts", draws=10_000)
    box = jb.BlackBox(lambda u: model(u, np), 30)
    problem = jb.InverseProblem(prior, box, data, noise)
    result = jb.ensemble_kalman(problem, key=0, runs=2000)
    assert box.runs == 2000 and result.converged
    assert np.all(np.abs(result.mean["u"] - nuts.mean["u"]) < 0.2 * nuts.sd["u"])
    np.testing.assert_allclose(result.sd["u"], nuts.sd["u"], rtol=0.2)
    emulator = jb.emulate(problem, result)
    exact = jb.sample(emulator, key=0, method="delayed-acceptance", warmup=50, draws=250)
    assert_moments(exact, "u", nuts.mean["u"], nuts.sd["u"])


@pytest.mark.slow
def test_two_simulators_that_share_an_unknown(tmp_path):
    def part(name, slope):
        box = jb.BlackBox(lambda u: np.array([u["a"] + u[name], slope * u["a"]]), 2)
        prior = {"a": dist.Normal(), name: dist.Normal()}
        return jb.InverseProblem(prior, box, [1.0, 0.5], jb.GaussianNoise(0.5))

    problem = jb.combine(part("b", 1), part("c", 2))
    matrix = np.array([[1, 1, 0], [1, 0, 0], [1, 0, 1], [2, 0, 0]]) / 0.5
    cov = np.linalg.inv(np.eye(3) + matrix.T @ matrix)
    mean, sd = cov @ matrix.T @ [2, 1, 2, 1], np.sqrt(np.diag(cov))
    ensemble = jb.ensemble_kalman(problem, key=0, runs=100)
    assert np.allclose([ensemble.mean[name] for name in "abc"], mean, atol=1e-6)
    jb.emulate(problem, ensemble).save(tmp_path / "emulator.nc")
    emulator = jb.load(tmp_path / "emulator.nc", problem=problem)
    samples = jb.sample(emulator, key=0, method="delayed-acceptance", warmup=50, draws=200)
    for name, m, s in zip("abc", mean, sd):
        assert abs(samples.mean[name] - m) < 4 * s / np.sqrt(samples.ess[name])
