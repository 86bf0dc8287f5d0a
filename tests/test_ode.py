import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy.integrate import solve_ivp
from support import blow_up, decay, decay_problem

import jaxbip as jb


def oscillator(t, z, u):
    return jnp.stack([z[1], -(u**2) * z[0]])


@pytest.mark.parametrize(
    "solver",
    ["tsit5", "dopri8", diffrax.Dopri5(), diffrax.Kvaerno5()],
    ids=["tsit5", "dopri8", "dopri5", "kvaerno5"],
)
def test_values_and_gradients_match_the_closed_form(solver):
    times = np.array([0.0, 0.7, 3.0, 10.0])
    ode = jb.ODE(oscillator, [1, 0], times, solver=solver, observe=lambda path, u: path[:, 0])
    values, derivatives = jax.jvp(ode, (2.0,), (1.0,))
    np.testing.assert_allclose(values, np.cos(2 * times), atol=1e-8)
    np.testing.assert_allclose(derivatives, -times * np.sin(2 * times), atol=1e-7)


def test_reverse_mode_and_second_derivatives():
    def last(u):
        return jb.ODE(decay, 1.0, [2.0])(u)[0]

    assert jax.grad(last)(0.5) == pytest.approx(-2 * np.exp(-1), rel=1e-8)
    assert jax.hessian(last)(0.5) == pytest.approx(4 * np.exp(-1), rel=1e-7)


def test_many_unknowns_use_the_adjoint():
    rates = np.linspace(0.1, 1, 100)
    problem = jb.InverseProblem(
        dist.Normal(rates, 1),
        jb.ODE(decay, np.ones(100), [1.0]),
        np.zeros(100),
        jb.GaussianNoise(1),
    )
    np.testing.assert_allclose(jax.grad(problem.potential)(rates), -np.exp(-2 * rates), rtol=1e-7)


def test_constructor_passes_through_transformations():
    def value(start, time, rate):
        return jb.ODE(lambda t, z, u: -rate * u * z, start, jnp.stack([time, time / 2]))(1.0)[0]

    gradient = jax.jit(jax.grad(value, (0, 1, 2)))(2.0, 3.0, 0.5)
    np.testing.assert_allclose(gradient, np.exp(-1.5) * np.array([1, -1, -6]), rtol=1e-7)


def test_pytree_state_with_a_forced_field():
    def field(t, z, u):
        return {"x": jnp.cos(t), "grid": -u["rate"] * z["grid"]}

    def start(u):
        return {"x": 0, "grid": u["size"] * jnp.ones((2, 2))}

    path = jb.ODE(field, start, [1, 2])({"rate": 0.5, "size": 3})
    np.testing.assert_allclose(path["x"], np.sin([1, 2]), rtol=1e-9)
    np.testing.assert_allclose(path["grid"][:, 1, 0], 3 * np.exp([-0.5, -1]), rtol=1e-9)


@pytest.mark.parametrize("start", [(1, 0), lambda u: (u, 0)])
def test_a_tuple_is_a_pytree_only_if_the_field_returns_one(start):
    as_pytree = jb.ODE(
        lambda t, z, u: (z[1], -z[0]), start, [1, 2], observe=lambda path, u: path[0]
    )
    as_array = jb.ODE(oscillator, start, [1, 2], observe=lambda path, u: path[:, 0])
    np.testing.assert_allclose([as_pytree(1.0), as_array(1.0)], [np.cos([1, 2])] * 2, rtol=1e-8)


def test_times_as_people_hold_them():
    years = pd.Series([1903, 1900, 1901.37, 1903])
    ode = jb.ODE(lambda t, z, u: [u * (t - 1900)], (1,), years, t0=1900)
    expected = 1 + (years.to_numpy()[:, None] - 1900) ** 2
    np.testing.assert_allclose(ode(2), expected, rtol=1e-11)


def test_states_in_small_units_keep_their_accuracy():
    assert jb.ODE(decay, 1e-15, [5.0])(1.0)[0] / 1e-15 == pytest.approx(np.exp(-5), rel=1e-8)


def test_doses_act_at_breaks_and_before_observations():
    times, doses = np.array([0, 0.1 * 3, 1, 2.5]), np.array([0.0, 0.3, 2.0])
    ode = jb.ODE(decay, 0.0, times, breaks=[2, 0.3, 0, 2, 9], jump=lambda t, z, u: z + 1 + t)
    since = np.round(times[:, None] - doses, 12)
    np.testing.assert_allclose(
        ode(0.7), np.sum((since >= 0) * (1 + doses) * np.exp(-0.7 * since), 1), rtol=1e-9
    )


def infusion_problem(length, **options):
    def field(t, z, u):
        return u * ((t >= 40.2) & (t <= 40.2 + length)) / length - 0.05 * z

    ode = jb.ODE(field, 0.0, [30.0, 60.0, 100.0], **options)
    level = -np.expm1(-0.05 * length) / (0.05 * length)
    expected = level * np.exp(-0.05 * (np.array([60, 100]) - 40.2 - length))
    problem = jb.InverseProblem(dist.Normal(), ode, [0, *expected], jb.GaussianNoise(0.01))
    return problem, [0, *expected]


@pytest.mark.parametrize(
    ("length", "breaks"), [(0.5, ()), (0.5, (40.2, 40.7)), (1e-3, (40.2, 40.201))]
)
def test_an_infusion_is_not_missed(length, breaks):
    problem, expected = infusion_problem(length, breaks=breaks)
    np.testing.assert_allclose(problem.forward(1.0), expected, rtol=1e-8)


def test_set_up_refuses_a_reference_that_steps_over_a_pulse():
    problem, _ = infusion_problem(0.5, breaks=[10.0])  # the wrong break
    assert problem.forward(1.0)[-1] == 0
    with pytest.raises(RuntimeError, match="steps over something short"):
        jb.map_estimate(problem)


def robertson(t, z, u):
    slow, fast = u * z[0] - 1e4 * z[1] * z[2], 3e7 * z[1] ** 2
    return [-slow, slow - fast, fast]


def test_stiff_solver_meets_its_tolerance_on_a_fast_relaxation():
    times = np.array([1.0, 5.0, 10.0])
    ode = jb.ODE(
        lambda t, z, u: u * (jnp.sin(t) - z) + jnp.cos(t),
        0.0,
        times,
        breaks=[20],
        solver="kvaerno5",
    )
    np.testing.assert_allclose(ode(1e5), np.sin(times), rtol=1e-9)


def test_stiff_solver_matches_radau():
    times = [1.0, 100.0, 1e4]
    expected = solve_ivp(
        robertson, (0, 1e4), [1, 0, 0], "Radau", times, args=(0.04,), rtol=1e-11, atol=1e-15
    )
    ode = jb.ODE(robertson, [1, 0, 0], times, solver="kvaerno5")
    values, derivative = jax.jvp(ode, (0.04,), (1.0,))
    np.testing.assert_allclose(values, expected.y.T, rtol=1e-6)
    np.testing.assert_allclose(derivative, (ode(0.04004) - ode(0.03996)) / 8e-5, rtol=1e-3)


@pytest.mark.parametrize("solver", ["tsit5", "kvaerno5"])
def test_a_blow_up_is_infinite_and_poisons_nothing(solver):
    ode = jb.ODE(blow_up, 1.0, [0.5, 1.0], solver=solver)
    problem = jb.InverseProblem(dist.Normal(), ode, [0, 0], jb.GaussianNoise(1))
    values, gradients = jax.vmap(jax.value_and_grad(problem.potential))(jnp.array([0.5, 1.5, 50.0]))
    np.testing.assert_allclose(values, [(16 / 9 + 4) / 2, np.inf, np.inf], rtol=1e-7)
    np.testing.assert_allclose(gradients, [32 / 27 + 8, 0, 0], rtol=1e-6)


def test_observe_cannot_hide_a_blow_up():
    ode = jb.ODE(blow_up, 1.0, [1.0], observe=lambda path, u: jnp.where(path > 0, path, 0))
    assert jb.InverseProblem(dist.Normal(), ode, [0], jb.GaussianNoise(1)).potential(2.0) == np.inf


def test_running_out_of_steps_is_not_zero_likelihood():
    starved = decay_problem(max_steps=2)
    assert np.isnan(starved.potential(1.0))
    with pytest.raises(RuntimeError, match="ran out of steps"):
        starved.forward(1.0)
    assert jb.map_estimate(starved).u == pytest.approx(
        float(jb.map_estimate(decay_problem()).u), abs=1e-7
    )


def test_a_hopelessly_stiff_problem_raises():
    ode = jb.ODE(lambda t, z, u: -1e9 * (z - u), 0.0, [1.0])
    with pytest.raises(RuntimeError, match="kvaerno5"):
        jb.laplace(jb.InverseProblem(dist.Normal(), ode, [1.0], jb.GaussianNoise(1)))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jb.ODE(decay, 1.0, [1, -1]), "times must not precede t0"),
        (lambda: jb.ODE(decay, 1.0, [1, np.nan]), "times must be finite"),
        (lambda: jb.ODE(decay, 1.0, []), "at least one time"),
        (lambda: jb.ODE(decay, 1.0, np.ones((2, 2))), "times must be a vector"),
        (lambda: jb.ODE(decay, 1.0, pd.date_range("2020", periods=2)), "times must be"),
        (lambda: jb.ODE(decay, 1.0, [1], breaks=[-1]), "breaks must not precede"),
        (lambda: jb.ODE(decay, 1.0, [1], jump=decay), "jump needs breaks"),
        (lambda: jb.ODE(decay, np.nan, [1]), "initial_state must be finite"),
        (lambda: jb.ODE(decay, 1.0, [1], solver="rk45"), "solver"),
        (lambda: jb.ODE(decay, 1.0, [1], rtol=0), "rtol must be positive"),
        (lambda: jb.ODE(oscillator, [1, 0, 0], [1])(1.0), "vector_field must return the state's"),
        (
            lambda: jb.InverseProblem(
                dist.Normal(), jb.ODE(lambda t, z, u: z, {"a": 1}, [1]), [1], jb.GaussianNoise(1)
            ),
            "observe",
        ),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def stiff_in_the_tail(t, z, u):
    return jnp.where(u > 2.3, -1e9, -1.0) * (z - 2)


@pytest.mark.parametrize(
    "task",
    [
        lambda problem: jb.hellinger(problem, problem),
        lambda problem: jb.sample(problem, key=0, draws=250, warmup=50),
    ],
    ids=["hellinger", "sample"],
)
def test_running_out_of_steps_in_one_percent_of_the_posterior_raises(task):
    ode = jb.ODE(stiff_in_the_tail, 1.0, [1.0], max_steps=2**18)
    with pytest.raises(RuntimeError, match="ran out of steps"):
        task(jb.InverseProblem(dist.Normal(), ode, [1.0], jb.GaussianNoise(1e3)))
