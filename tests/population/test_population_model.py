"""A population's solutions and gradients, against closed forms."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxbip as jb
from jaxbip._core.compat import nested_equations
from jaxbip._population.edges import Edges
from jaxbip._population.joint import Layout
from jaxbip._population.transport import Gaussians

SEEDS = st.integers(0, 2**32 - 1)


def absorption(t, z, u):
    ka, ke = u["rates"]
    return {"gut": -ka * z["gut"], "blood": ka * z["gut"] - ke * z["blood"]}


def blood(t, z, u):
    return z["blood"] + z["gut"] / 10


def trial(seed, subjects=3):
    """Shuffled rows of 0 to 3 doses and 2 to 5 times, which may coincide, for each subject."""
    generator, rows = np.random.default_rng(seed), []
    for i in range(subjects):
        times = generator.choice(np.arange(24) / 2, 5 - i % 4, replace=False)
        doses = generator.uniform(1, 2, len(times)) * (np.arange(len(times)) < (2, 0, 1)[i % 3])
        rows += [(i, t, 1.0, dose) for t, dose in zip(times, doses)]
        rows += [(i, times[0], np.nan, doses[0])]
    columns = generator.permutation(rows).T
    rates = np.exp([0.7, -1.5] + 0.3 * generator.standard_normal((subjects, 2)))
    return dict(zip(["subject", "time", "value", "dose"], columns)), rates


def closed_form(table, rates, xp=np):
    subject = table["subject"].astype(int)
    since = table["time"][:, None] - table["time"]
    doses = table["dose"] * (since >= 0) * (subject[:, None] == subject)
    ka, ke = rates[subject].T[..., None]
    gut, out = xp.exp(-ka * np.abs(since)), xp.exp(-ke * np.abs(since))
    return xp.sum(doses * (ka / (ka - ke) * (out - gut) + gut / 10), axis=1)


def oral(table, **options):
    start = {"gut": 0, "blood": 0}
    return jb.Population(
        absorption, start, table, effects="rates", observe=blood, into="gut", **options
    )


def problem_of(table):
    model = oral(table)
    prior = {"rates": dist.LogNormal(np.array([0.7, -1.5]), 0.3).expand([len(model.subjects), 2])}
    return jb.InverseProblem(prior, model, model.data, jb.GaussianNoise(0.2))


def on_grid(problem, rates, tolerance=1e-7):
    grid = problem.forward.grid_for({"rates": rates[None]}, tolerance)
    return problem.with_forward(problem.forward.on_frozen_grid(grid, problem.prior.template))


@pytest.mark.parametrize("seed", range(6))
def test_ragged_times_and_doses_follow_the_closed_form(seed):
    table, rates = trial(seed)
    problem, expected = problem_of(table), closed_form(table, rates)
    np.testing.assert_allclose(problem.forward({"rates": rates}), expected, atol=1e-9)
    frozen = on_grid(problem, rates).forward
    solve = jax.jit(type(frozen).solve)
    np.testing.assert_allclose(solve(frozen, {"rates": rates})[0], expected, atol=1e-6)


@pytest.mark.slow(unless=["grid"])
@pytest.mark.parametrize("solver", ["grid", "adaptive"])
def test_gradients_are_those_of_the_closed_form(solver):
    table, rates = trial(0)
    problem = problem_of(table)
    problem = on_grid(problem, rates) if solver == "grid" else problem

    def misfit(rates):
        return jnp.sum((closed_form(table, rates, jnp) - 1) ** 2 * ~np.isnan(table["value"])) / 0.08

    found = jax.jit(jax.grad(lambda rates: problem.potential({"rates": rates})))(rates)
    np.testing.assert_allclose(found, jax.jit(jax.grad(misfit))(rates), rtol=1e-5, atol=1e-5)


def test_the_program_does_not_grow_with_the_subjects():
    def length(subjects):
        problem = problem_of(trial(0, subjects)[0])
        frozen = problem.with_forward(problem.forward.on_frozen_grid(None, problem.prior.template))
        program = jax.make_jaxpr(jax.grad(frozen.log_target))(np.zeros(2 * subjects))
        return len(list(nested_equations(program.eqns)))

    assert length(40) == length(4)


def test_curves_at_other_times_keep_the_doses():
    table, rates = trial(1)
    times = np.array([13.0, 0.0, 5.25])
    curves = oral(table).at(times)({"rates": rates})
    extra = {"subject": np.repeat(np.arange(3), 3), "time": np.tile(times, 3), "dose": np.zeros(9)}
    longer = {name: np.append(table[name], column) for name, column in extra.items()}
    np.testing.assert_allclose(curves, closed_form(longer, rates)[-9:].reshape(3, 3), atol=1e-9)


def test_own_starts_several_values_and_a_rule_for_doses():
    """The doses are culls of a share of the first species."""
    table = {
        "site": ["x", "x", "x", "y", "y"],
        "year": [1990, 1992, 1993, 2001, 2003],
        "cull": [0, 0.5, 0, 0, 0],
        "hare": np.ones(5),
        "lynx": np.ones(5),
    }
    model = jb.Population(
        lambda t, z, u: [u["r"] * z[0], t - 2000],
        lambda u: [u["start"], 0],
        table,
        effects="start",
        jump=lambda t, z, u, share: [(1 - share) * z[0], z[1]],
        subject="site",
        time="year",
        value=["hare", "lynx"],
        dose="cull",
        t0=None,
    )
    hares = np.array([3, 1.5, 1.5, 7, 7]) * np.exp(0.1 * np.array([0, 2, 3, 0, 2]))
    expected = np.c_[hares, [0, (64 - 100) / 2, (49 - 100) / 2, 0, (9 - 1) / 2]]
    np.testing.assert_allclose(model({"r": 0.1, "start": [3, 7]}), expected, rtol=1e-8)


@pytest.mark.slow
def test_one_stiff_subject_gets_the_fallback():
    table, rates = trial(2)
    rates[0, 0] = 1e7
    np.testing.assert_allclose(oral(table)({"rates": rates}), closed_form(table, rates), atol=1e-8)


def test_a_problem_survives_pickling():
    table, rates = trial(0)
    copy = pickle.loads(pickle.dumps(problem_of(table)))
    np.testing.assert_allclose(copy.forward({"rates": rates}), closed_form(table, rates), atol=1e-9)


@jax.jit
def _mapped(origin, slope, precision, xi):
    laws = Gaussians.of(origin, slope, precision)
    return laws.point(xi), laws.standardised(laws.point(xi)), laws.log_det


@given(SEEDS)
def test_written_out_gaussians_agree_with_lapack(seed):
    generator = np.random.default_rng(seed)
    origin, slope, xi = generator.standard_normal((3, 4, 5))
    factor = generator.standard_normal((5, 4, 4))
    precision = factor @ factor.mT + np.eye(4)
    x, back, log_det = _mapped(origin, slope, precision.T, xi)
    shift = np.linalg.solve(np.linalg.cholesky(precision).mT, xi.T[..., None])
    shift -= np.linalg.solve(precision, slope.T[..., None])
    np.testing.assert_allclose(x, origin + shift[..., 0].T, atol=1e-12)
    np.testing.assert_allclose(back, xi, atol=1e-12)
    np.testing.assert_allclose(log_det, -np.linalg.slogdet(precision)[1] / 2)


@given(SEEDS, st.integers(1, 11))
def test_edges_hold_each_subjects_extremes_however_the_draws_are_split(seed, cut):
    generator, layout = np.random.default_rng(seed), Layout(3, ((2, False), (6, True)))
    labels, v = generator.integers(2, size=(12, 4)), generator.standard_normal((12, 8))
    features = v[:, 2:].reshape(12, 2, 3)
    parts = (Edges.of(layout, labels[x], v[x], features[x]) for x in (slice(cut), slice(cut, None)))
    xi = next(parts).joined(layout, next(parts)).points[:, 2:].reshape(2, 2, 2, 3)
    np.testing.assert_array_equal(xi[:, [0, 1], [0, 1]], [features.max(0), features.min(0)])
