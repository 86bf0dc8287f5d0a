"""SDEs against closed forms: moments, orders of convergence, and nested Brownian paths."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg

import jaxbip as jb
from jaxbip._forward.stochastic.brownian import increments, steps_between
from jaxbip._forward.stochastic.sde import _platen


def brownian(times):
    return jb.SDE(lambda t, z, u: 0.0, lambda t, z, u: 1.0, 0.0, times)


@given(st.lists(st.floats(0.01, 50), min_size=1, max_size=8), st.integers(1, 200))
def test_steps_meet_every_time_and_are_no_longer_than_asked(gaps, steps):
    nodes = np.cumsum([3.0, *gaps])
    schedule = jax.device_get(steps_between(nodes, steps))
    ends = schedule.start + schedule.length
    assert np.allclose(ends[schedule.bounds[1:] - 1], nodes[1:])
    assert np.allclose(ends[:-1], schedule.start[1:])
    assert schedule.length.max() / 2**schedule.halvings <= sum(gaps) / steps * (1 + 1e-5)
    assert len(ends) * 2**schedule.halvings <= max(2 * steps, steps + len(gaps))


@pytest.mark.parametrize("each", [1, 3, 6, 8])
def test_even_times_get_exactly_the_steps_asked_for(each):
    schedule = steps_between(0.1 * np.arange(21), 20 * each)
    assert np.allclose(np.asarray(schedule.length) / 2**schedule.halvings, 0.1 / each)


def test_increments_are_independent_and_add_up_to_the_coarser_ones():
    coarse, fine = (np.asarray(increments(jax.random.key(0), n, (20000,))) for n in (1, 3))
    assert np.allclose(fine.reshape(2, 4, -1).sum(axis=1), coarse, atol=1e-12)
    assert np.abs(8 * np.cov(fine) - np.eye(8)).max() < 4.5 * np.sqrt(2 / 20000)


def test_brownian_motion_at_uneven_unsorted_times_keeps_its_path_when_steps_double():
    times = np.array([2.0, 0.0, 0.37, 2.0, 1.1])
    coarse, fine = (brownian(times).simulate(0.0, key=0, steps=n, paths=8000) for n in (10, 40))
    assert np.allclose(coarse, fine, atol=1e-12)
    assert np.abs(np.cov(fine.T) - np.minimum.outer(times, times)).max() < 4.5 * 2 / 4000**0.5


@pytest.mark.slow(unless=["platen-1"])
@pytest.mark.parametrize(("method", "order"), [("euler", 0.5), ("platen", 1)])
def test_strong_order_on_geometric_brownian_motion(method, order):
    growth = jb.SDE(lambda t, z, u: z / 2, lambda t, z, u: z * u, 1.0, [1.0], method=method)
    w = brownian([1.0]).simulate(0.0, key=1, steps=1, paths=2000)
    exact = np.exp(0.5 - 0.8**2 / 2 + 0.8 * w)
    errors = [
        np.abs(growth.simulate(0.8, key=1, steps=n, paths=2000) - exact).mean() for n in (16, 64)
    ]
    assert abs(np.log(errors[0] / errors[1]) / np.log(4) - order) < 0.1


def test_a_step_of_platen_has_the_second_moments_to_third_order():
    """The two noises do not commute. Quadrature gives the step's moments without Monte Carlo."""
    a, *bs = np.random.default_rng(0).normal(0, 0.6, (3, 2, 2))
    y, (nodes, weights) = np.array([1.0, -0.5]), np.polynomial.hermite_e.hermegauss(5)
    grid = np.array([*itertools.product(nodes, nodes, [-1, 1])])
    shares = np.array([p * q for p, q, _ in itertools.product(weights, weights, range(2))])
    generator = np.kron(a, np.eye(2)) + np.kron(np.eye(2), a) + sum(np.kron(b, b) for b in bs)

    @jax.jit
    def moments(h):
        def step(row):
            drift, diffusion = lambda t, y: a @ y, lambda t, y: jnp.stack([b @ y for b in bs], 1)
            return _platen(drift, diffusion, 0.0, y, h, h**0.5 * row[:2], row[2])

        ends = jax.vmap(step)(grid)
        return (ends.T * shares / shares.sum()) @ ends

    errors = [
        np.abs(moments(h).ravel() - linalg.expm(h * generator) @ np.kron(y, y)).max()
        for h in (0.02, 0.01)
    ]
    assert abs(np.log2(errors[0] / errors[1]) - 3) < 0.1


@pytest.mark.slow(unless=["platen"])
@pytest.mark.parametrize("method", ["euler", "platen"])
def test_shared_noise_that_changes_in_time_on_a_dict_state(method):
    """x(1) = int t dW and v(1) = W(1) + W'(1) + 1, after a random start in v."""
    sde = jb.SDE(
        lambda t, z, u: {"x": 0, "v": 2 * t},
        lambda t, z, u: {"x": [t, 0], "v": [1, 1]},
        {"x": 0, "v": dist.Normal(0, 2)},
        [1.0],
        method=method,
    )
    ends = sde.simulate(0.0, key=0, steps=4 if method == "platen" else 256, paths=40000)
    both, wanted = np.hstack([ends["x"], ends["v"]]), np.array([[1 / 3, 1 / 2], [1 / 2, 6]])
    scales = np.sqrt(np.diag(wanted))
    assert np.all(np.abs(both.mean(axis=0) - [0, 1]) < 4 * scales / 200)
    # Four midpoint steps leave out 1 / 192 of the variance of x.
    assert np.all(np.abs(np.cov(both.T) - wanted) < 4 * np.outer(scales, scales) / 140 + 1 / 192)


@pytest.mark.slow
def test_a_large_state_stays_one_array():
    sde = jb.SDE(lambda t, z, u: -z, lambda t, z, u: u, np.ones((3, 4)), [1.0])
    ends = sde.simulate(0.5, key=0, steps=2, paths=4000)
    assert ends.shape == (4000, 1, 3, 4)
    wanted = 0.25 * 0.5 * (1 + 0.25)
    assert np.abs(np.cov(ends.reshape(-1, 12).T) / wanted - np.eye(12)).max() < 4.5 / 2000**0.5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"drift": lambda t, z, u: z[:1]}, "drift must return the state's shape"),
        ({"diffusion": lambda t, z, u: jnp.ones(3)}, "diffusion must return one number"),
        ({"times": [-1.0]}, "from t0"),
        ({"method": "milstein"}, "method must be one of"),
        ({"initial_state": "cold"}, "initial_state must give real numbers"),
    ],
)
def test_bad_input_is_named(change, message):
    parts = {"drift": lambda t, z, u: -z, "diffusion": lambda t, z, u: 1.0}
    parts |= {"initial_state": [1.0, 2.0], "times": [1.0]}
    with pytest.raises(ValueError, match=message):
        jb.SDE(**parts | change).simulate(0.0, key=0, steps=2)


def test_a_reset_count_holds_the_increment_since_the_last_time():
    times = [0.5, 2.0, 2.0, 3.0]
    sde = jb.SDE(
        lambda t, z, u: (1, 1),
        lambda t, z, u: np.ones((2, 1)),
        (0, 0),
        times,
        reset=lambda z: (z[0], 0),
    )
    total, new = sde.simulate(0.0, key=0, steps=6).T
    assert np.allclose(new, np.diff(total[np.array([0, 1, 3])], prepend=0)[np.array([0, 1, 1, 2])])


def test_a_markov_state_of_mixed_types_widens_as_it_must():
    def step(key, t, z, u):
        return {"on": ~z["on"], "a": z["b"], "b": z["b"] + 0.5, "t": t}

    start = {"on": False, "a": 0, "b": 0, "t": 0}
    path = jb.MarkovModel(step, start, [3, 1]).simulate(0.0, key=0)
    wanted = {"on": [True, True], "a": [1.0, 0.0], "b": [1.5, 0.5], "t": [2, 0]}
    assert repr({name: x.tolist() for name, x in path.items()}) == repr(
        dict(sorted(wanted.items()))
    )
