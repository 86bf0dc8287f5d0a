"""Parts that are ODEs keep their retries, their stiff solver and their frozen grids."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats
from support import assert_mean

import jaxbip as jb
from jaxbip._modes.grids import on_grid
from jaxbip._problem.forward import GridModel

RATE, NOISE = dist.LogNormal(0.0, 0.5), jb.GaussianNoise(0.1)
TIMES = np.linspace(0.75, 3.0, 4)
K = np.linspace(1e-3, 6, 20_000)


def decay(t, z, u):
    return -u["k"] * z


def experiment(dose, times=TIMES, **options):
    data = dose * np.exp(-0.8 * times) + 0.05
    return jb.InverseProblem({"k": RATE}, jb.ODE(decay, dose, times, **options), data, NOISE)


def misfit(k, dose, times=TIMES):
    gaps = dose * (np.exp(-np.multiply.outer(k, times)) - np.exp(-0.8 * times)) - 0.05
    return np.sum(gaps**2, axis=-1) / 0.02


def mean_rate(potential):
    weights = stats.lognorm(0.5).pdf(K) * np.exp(potential.min() - potential)
    return weights @ K / weights.sum()


DESIGNS = [(1.0, TIMES), (2.0, TIMES / 3), (3.0, 2 * TIMES), (0.5, TIMES[:3])]


def test_stacked_solvers_have_the_potential_and_the_gradient_of_the_closed_form():
    problem = jb.combine(*(experiment(*design) for design in DESIGNS[:3]))
    assert len(problem.likelihood.stacks) == 1
    low, value, high = sum(misfit(1.3 + np.array([-1e-5, 0, 1e-5]), *x) for x in DESIGNS[:3])
    got = jax.jit(jax.value_and_grad(problem.likelihood.potential))({"k": jnp.array(1.3)})
    np.testing.assert_allclose([got[0], got[1]["k"]], [value, (high - low) / 2e-5], rtol=1e-7)


def test_each_part_keeps_its_own_tolerance_and_budget():
    parts = experiment(1.0, rtol=1e-4), experiment(2.0, max_steps=5), experiment(3.0)
    problem = jb.combine(*parts).loosened_to(1e-3)
    models = [stack.forward for stack in problem.forward.with_more_steps().stacks]
    np.testing.assert_allclose([model.tolerance for model in models], [1e-3, 1e-9, 1e-9])
    assert {model.budget for model in models} == {parts[2].forward.budget}


@pytest.mark.slow
def test_lanes_run_on_a_grid_for_each_part_and_resume(tmp_path):
    reading = jb.InverseProblem({"k": RATE}, lambda u: u["k"], 0.7, NOISE)
    problem = jb.combine(*(experiment(*design) for design in DESIGNS), reading)
    samples = jb.sample(problem, key=0, checkpoint=tmp_path)
    assert samples.method == "lockstep"
    assert any("grid-1-chains" in str(path) for path in tmp_path.rglob("*"))
    potential = sum(misfit(K, *design) for design in DESIGNS) + (K - 0.7) ** 2 / 0.02
    assert_mean(samples.draws["k"], mean_rate(potential), samples.ess["k"])
    longer = jb.sample(pickle.loads(pickle.dumps(jb.combine(*map(experiment, [1.0, 2.0])))), key=0)
    assert_mean(longer.draws["k"], mean_rate(misfit(K, 1) + misfit(K, 2)), longer.ess["k"])
    again = jb.sample(problem, key=0, checkpoint=tmp_path)
    np.testing.assert_array_equal(again.draws["k"], samples.draws["k"])


@pytest.mark.slow
def test_grids_of_unlike_lengths_give_each_part_its_own_steps():
    def oscillator(frequency):
        ode = jb.ODE(lambda t, z, u: (u["k"] * frequency * z[1], -frequency * z[0]), (1, 0), TIMES)
        return jb.InverseProblem({"k": RATE}, ode, np.zeros((4, 2)), NOISE)

    frequencies, k = np.array([1.0, 60.0, 2.0]), 1.21
    problem = jb.combine(*map(oscillator, frequencies))
    frozen = on_grid(problem, problem.forward.grid_for({"k": np.full(32, k)}, 1e-8))
    assert isinstance(frozen.forward, GridModel)
    assert [stack.places for stack in frozen.likelihood.stacks] == [(0, 2), (1,)]
    phases = 1.1 * np.outer(frequencies, TIMES)
    expected = np.stack([np.cos(phases), -np.sin(phases) / 1.1], axis=-1).ravel()
    np.testing.assert_allclose(frozen.forward({"k": k}), expected, atol=1e-5)


@pytest.mark.slow
def test_a_part_that_runs_out_of_steps_is_retried():
    problem = jb.combine(experiment(1.0, max_steps=2), experiment(2.0, max_steps=2))
    assert np.isnan(problem.potential({"k": 1.0}))
    samples = jb.sample(problem, key=0)
    assert_mean(samples.draws["k"], mean_rate(misfit(K, 1) + misfit(K, 2)), samples.ess["k"])


def stiff(gain):
    """Its state follows gain * k * cos(t) to within a millionth."""
    ode = jb.ODE(lambda t, z, u: -1e7 * (z - gain * u["k"] * jnp.cos(t)), 0.0, TIMES)
    return jb.InverseProblem({"k": RATE}, ode, 0.9 * gain * np.cos(TIMES), NOISE)


def stiff_misfit(k, gain):
    return (gain * (k - 0.9)) ** 2 * np.sum(np.cos(TIMES) ** 2) / 0.02


@pytest.mark.slow
def test_stiff_parts_fall_back_on_a_stiff_solver():
    problem = jb.combine(stiff(1.0), experiment(1.0), stiff(2.0))
    potential = stiff_misfit(K, 1) + stiff_misfit(K, 2) + misfit(K, 1)
    np.testing.assert_allclose(problem.potential({"k": K[4000]}), potential[4000], rtol=1e-5)
    samples = jb.sample(problem, key=0)
    assert_mean(samples.draws["k"], mean_rate(potential), samples.ess["k"])


@pytest.mark.slow
def test_a_stiff_part_is_solved_beside_a_random_one():
    random = jb.combine(stiff(1.0), jb.randomise_solver(experiment(1.0), 200, scale=1e-3))
    samples = jb.sample(random, key=0)
    expected = mean_rate(stiff_misfit(K, 1) + misfit(K, 1))
    assert_mean(samples.draws["k"], expected, samples.ess["k"])


@pytest.mark.slow
def test_a_small_budget_is_raised_beside_a_random_part():
    random = jb.combine(experiment(1.0, max_steps=2), vanishing())
    np.testing.assert_allclose(random.potentials(0, {"k": [1.3]}, 1), misfit(1.3, 1), rtol=1e-7)


def vanishing():
    exact = jb.InverseProblem({"k": RATE}, potential=lambda u: 0.0)
    return jb.RandomProblem(exact, potential=lambda u, key: 0.0)


@pytest.mark.slow
@pytest.mark.parametrize("other", [vanishing, lambda: experiment(1.0)])
def test_a_pulse_that_a_part_steps_over_is_noticed(other):
    def bump(t, z, u):
        return u["k"] * jnp.exp(-(((t - 40.254) / 0.003) ** 4)) / 0.003

    pulse = jb.InverseProblem({"k": RATE}, jb.ODE(bump, 0.0, [100.0]), [1.8], NOISE)
    assert pulse.forward({"k": 1.0}) == 0
    with pytest.raises(RuntimeError, match="steps over"):
        jb.sample(jb.combine(pulse, other()), key=0)


def euler_marginal(doses, steps, scale):
    """Minus the log marginal likelihood of Euler's method with additive noise, at the rates K."""
    tau, total = TIMES[-1] / steps, 0
    reached, gain = np.round(TIMES / tau)[:, None], 1 - tau * K[:, None, None]
    ages = reached - 1 - np.arange(steps)
    weights = np.where(ages >= 0, gain ** np.maximum(ages, 0), 0) * scale * tau**1.5
    cov = weights @ weights.swapaxes(1, 2) + 0.01 * np.eye(4)
    for dose in doses:
        gaps = dose * gain**reached - (dose * np.exp(-0.8 * TIMES) + 0.05)[:, None]
        squares = np.sum(gaps * np.linalg.solve(cov, gaps), axis=(1, 2))
        total += (squares + np.linalg.slogdet(cov)[1]) / 2
    return total


def randomised(steps):
    parts = (jb.randomise_solver(experiment(x), steps, "euler", scale=0.5) for x in (1.0, 2.0))
    return jb.combine(*parts, experiment(0.5, TIMES[:3]))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["pseudo-marginal", "joint"])
def test_randomised_solvers_have_the_marginal_posterior_of_independent_noises(method):
    samples = jb.sample(randomised(12), key=0, method=method)
    potential = euler_marginal((1, 2), 12, 0.5) + misfit(K, 0.5, TIMES[:3])
    assert_mean(samples.draws["k"], mean_rate(potential), samples.ess["k"])


@pytest.mark.slow
def test_a_study_of_randomised_solvers_finds_the_marginal_distances():
    study = jb.convergence_study(randomised(12).exact, randomised, [24, 48, 96], key=0)
    rest = misfit(K, 0.5, TIMES[:3]) - stats.lognorm(0.5).logpdf(K)

    def root(potential):
        density = np.exp((potential + rest).min() - potential - rest)
        return np.sqrt(density / density.sum())

    exact = root(misfit(K, 1) + misfit(K, 2))
    expected = [np.sqrt(1 - exact @ root(euler_marginal((1, 2), n, 0.5))) for n in (24, 48, 96)]
    assert np.all(np.abs(study.marginal.distance - expected) < 4 * study.marginal.stderr)
    assert randomised(24).law.predicted_rates == (1, 1)


@pytest.mark.slow
def test_each_realisation_of_stacked_solvers_is_sampled_in_lanes():
    parts = (jb.randomise_solver(experiment(x), 12, "euler", scale=0.5) for x in (1.0, 2.0))
    random = jb.combine(*parts)
    batch = jb.sample_each(random, key=0, realisations=3)
    for m in range(3):
        draw = random.draw(jax.random.fold_in(jax.random.key(0), m))
        expected = mean_rate(np.asarray(jax.vmap(draw.potential)({"k": K})))
        assert_mean(batch.draws["k"][m, None], expected, batch.ess["k"][m])
