"""Random parts, against Gaussian closed forms."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats
from support import assert_mean, identity

import jaxbip as jb
from jaxbip._core.module import replaced

NOISE, DATA = jb.GaussianNoise(1.0), np.array([1.0, 0.0, 2.0, 0.5])


class Offset(jb.Law):
    sd: jax.Array
    predicted_rates = 1, 2

    def draw_noise(self, key):
        return self.sd * jax.random.normal(key)

    def mirror(self, noise):
        return -noise

    def likelihood(self, exact, noise):
        return exact.with_forward(jax.tree_util.Partial(jnp.add, noise))


def reading(y):
    return jb.InverseProblem(dist.Normal(), identity, y, NOISE)


def shifted(sd, u, key):
    return u + sd * jax.random.normal(key)


def by_function(y, sd):
    return jb.RandomProblem(reading(y), jax.tree_util.Partial(shifted, sd))


def by_law(y, sd):
    return jb.RandomProblem(reading(y), law=Offset(jnp.asarray(sd)))


def offsets(size, part=by_law):
    """Three readings with offsets of sd (1, 2, 3) / size, and an exact fourth."""
    return jb.combine(*(part(y, (1 + i) / size) for i, y in enumerate(DATA[:3])), reading(DATA[3]))


def marginal_posterior(size):
    precisions = 1 / (1 + (np.array([1, 2, 3, 0]) / size) ** 2)
    return stats.norm(precisions @ DATA / (1 + precisions.sum()), (1 + precisions.sum()) ** -0.5)


def marginal_distance(size):
    p, q = marginal_posterior(size), marginal_posterior(np.inf)
    total = p.var() + q.var()
    overlap = np.sqrt(2 * p.std() * q.std() / total) * np.exp(
        -((p.mean() - q.mean()) ** 2) / total / 4
    )
    return np.sqrt(1 - overlap)


@pytest.mark.parametrize("part", [by_function, by_law])
def test_each_part_draws_from_its_own_key(part):
    random, key = offsets(2, part), jax.random.key(3)
    normals = [jax.random.normal(jax.random.fold_in(key, i)) for i in range(3)]
    gaps = DATA - 0.4 - np.append(np.array([1, 2, 3]) / 2 * normals, 0)
    np.testing.assert_allclose(random.draw(key).log_likelihood(0.4), stats.norm.logpdf(gaps).sum())
    assert len(random.law.laws) == 2 and random.law.symmetric == (part is by_law)


def test_tables_are_those_of_the_draws_also_after_pickling_and_nesting():
    random, key, points = offsets(2, by_function), jax.random.key(0), np.array([0.0, 1.0])
    draws = [random.draw(jax.random.fold_in(key, m)) for m in range(3)]
    expected = [[draw.potential(u) for u in points] for draw in draws]
    parts = [by_function(y, (1 + i) / 2) for i, y in enumerate(DATA[:3])]
    nested = jb.combine(jb.combine(*parts[:2]), jb.combine(parts[2], reading(DATA[3])))
    for each in random, pickle.loads(pickle.dumps(random)), nested:
        np.testing.assert_allclose(each.potentials(key, points, 3), expected)


@pytest.mark.slow
def test_the_marginal_likelihood_is_the_product_of_the_parts():
    random, sds = offsets(2), np.sqrt(1 + np.array([1, 2, 3, 0]) ** 2 / 4)
    terms = np.exp(-random.potentials(1, np.array([0.4]), 4096))
    error = terms.std() / terms.mean() / np.sqrt(4096 / 2)  # a pair counts as one at the least
    got = random.marginal(0, 4096).log_likelihood(0.4)
    assert abs(got - stats.norm(0.4, sds).logpdf(DATA).sum()) < 4 * error


def test_a_law_over_a_whole_combination_can_be_combined_again():
    both = jb.combine(reading(1.0), reading(2.0))
    whole = jb.RandomProblem(both, potential=lambda u, key: u + jax.random.uniform(key))
    random, key = jb.combine(whole, whole), jax.random.key(0)
    uniforms = sum(jax.random.uniform(jax.random.fold_in(key, i)) for i in range(2))
    np.testing.assert_allclose(random.draw(key).potential(0.5), 1 + uniforms)
    np.testing.assert_allclose(random.exact.potential(0.5), 0.5**2 + 1.5**2)


class Unknown(jb.Likelihood):
    def potential(self, u):
        raise ValueError("there is no exact likelihood")


def test_the_exact_likelihood_of_a_random_part_is_not_needed():
    def part(y):
        own = jb.RandomProblem(reading(y), potential=lambda u, key: (u - y) ** 2)
        return replaced(own, exact=own.exact.with_likelihood(Unknown()))

    random = jb.combine(part(1.0), part(2.0), reading(0.0))
    np.testing.assert_allclose(random.potentials(0, np.array([3.0]), 1), 4 + 1 + 4.5)


def regression(number, **options):
    """A line with a shared slope and its own intercept, and a sketch of it."""
    x, name = np.linspace(-1, 1, 60), f"own_{number}"
    data = x + number + np.random.default_rng(number).standard_normal(60)
    prior = {"slope": dist.Normal(), name: dist.Normal()}
    if options.get("kind") == "rows":
        model = jb.RowModel(lambda u, x: u[name] + u["slope"] * jnp.sin(x), x)
    else:
        model = jb.Linear(np.c_[np.ones(60), x])
    return jb.sketch(jb.InverseProblem(prior, model, data, NOISE), 30, tolerance=1, **options)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gaussian", "sparse", "rows"])
def test_sketches_keep_their_draws_and_closed_forms(kind):
    parts, key = [regression(i, kind=kind) for i in range(2)], jax.random.key(0)
    random, u = jb.combine(*parts), {"slope": 0.2, "own_0": -1.0, "own_1": 2.0}
    own = [{name: u[name] for name in part.exact.prior.blocks} for part in parts]
    draws = [part.draw(jax.random.fold_in(key, i)) for i, part in enumerate(parts)]
    expected = sum(draw.log_likelihood(x) for draw, x in zip(draws, own))
    np.testing.assert_allclose(random.draw(key).log_likelihood(u), expected)
    if kind == "gaussian":
        expected = sum(part.marginal().log_likelihood(x) for part, x in zip(parts, own))
        np.testing.assert_allclose(random.marginal().log_likelihood(u), expected)


@pytest.mark.slow
def test_an_emulated_simulator_joins_an_exact_part():
    box = jb.InverseProblem(dist.Normal(), jb.BlackBox(lambda u: 2 * u, ()), 1.0, NOISE)
    random = jb.combine(jb.emulate(box, key=0, runs=12), reading(2.0))
    for method in "auto", "delayed-acceptance":
        samples = jb.sample(random, key=0, method=method)
        assert_mean(samples.draws["u"], 4 / 6, samples.ess["u"])


@pytest.mark.slow
def test_samplers_reach_the_marginal_and_the_exact_posterior():
    random = offsets(2)
    samples = jb.sample(random, key=0)
    assert_mean(samples.draws["u"], marginal_posterior(2).mean(), samples.ess["u"])
    exact = jb.sample(random, key=0, method="delayed-acceptance")
    assert_mean(exact.draws["u"], DATA.sum() / 5, exact.ess["u"])


@pytest.mark.slow
def test_a_draw_is_measured_and_reweighted_against_the_exact_problem():
    random, key = offsets(8), jax.random.key(0)
    shift = sum((1 + i) / 8 * jax.random.normal(jax.random.fold_in(key, i)) for i in range(3)) / 5
    draw, expected = random.draw(key), np.sqrt(1 - np.exp(-(shift**2) * 5 / 8))
    found = jb.hellinger(random.exact, draw, key=0)
    assert abs(found.distance - expected) < 4 * found.stderr + 1e-9
    samples = jb.sample(draw, key=0)
    weighted, spread = jb.reweight(samples, draw, random.exact), np.exp(5 * shift**2)
    error = np.sqrt((0.2 + shift**2) * spread / samples.ess["u"])
    assert abs(weighted.mean["u"] - DATA.sum() / 5) < 4 * error


@pytest.mark.slow
def test_studies_and_the_theory_take_a_combined_family():
    exact, sizes = offsets(1).exact, np.array([8, 16, 32])
    study = jb.convergence_study(exact, offsets, sizes, key=0)
    expected = [marginal_distance(size) for size in sizes]
    assert np.all(np.abs(study.marginal.distance - expected) < 4 * study.marginal.stderr)
    size = jb.choose_size(exact, offsets, 1e-3, key=0, curve="marginal").size
    assert marginal_distance(size) < 1e-3 < marginal_distance(size / 2)
    analysis = jb.analyse(offsets(8), key=0)
    assert abs(analysis.marginal.distance - expected[0]) < 4 * analysis.marginal.stderr
    report = jb.check_hypotheses(exact, offsets, sizes, key=0)
    assert report["Assumption 4: Phi_N converges"].verdict == "supported"
