"""A combined problem against closed forms, and against the same problem stacked by hand."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from support import assert_mean, conjugate_posterior

import jaxbip as jb

NORMAL, POSITIVE = dist.Normal(), dist.LogNormal(0.0, 0.5)
NOISE = jb.GaussianNoise(0.3)
TIMES = np.linspace(0.5, 3.0, 4)


def forms(problem):
    return len(getattr(problem, "exact", problem).likelihood.stacks)


def assert_same(got, expected, rtol=1e-9):
    for a, b in zip(*map(jax.tree.leaves, (got, expected)), strict=True):
        np.testing.assert_allclose(a, b, rtol=rtol, atol=1e-12)


def assert_is_the_sum(problem, parts, seed=0):
    """Its log-likelihood and gradient are those of the parts, each on its own names."""
    generator = np.random.default_rng(seed)
    u = {n: generator.uniform(0.5, 1.5, x.shape) for n, x in problem.prior.template.items()}

    def by_hand(u):
        return sum(p.log_likelihood({name: u[name] for name in p.prior.blocks}) for p in parts)

    assert_same(*(jax.jit(jax.value_and_grad(f))(u) for f in (problem.log_likelihood, by_hand)))


def dosed(number, dose, times=TIMES, unknown_noise=False):
    """A decay with a shared rate, a level of its own, and a Python number in its program."""
    level = f"level_{number}"

    def model(u):
        return dose * u[level] * jnp.exp(-u["k"] * times)

    def noise(prediction, u):
        return dist.StudentT(3 + dose, prediction, 0.2 * u[level])

    prior, data = {"k": POSITIVE, level: POSITIVE}, dose * np.exp(-0.8 * times)
    return jb.InverseProblem(prior, model, data, noise if unknown_noise else NOISE)


class Lifetimes(jb.Likelihood):
    hours: np.ndarray

    def potential(self, u):
        return u["k"] * jnp.sum(self.hours) - len(self.hours) * jnp.log(u["k"])

    @property
    def constant(self):
        return 1.25


def test_every_kind_of_noise_keeps_its_normaliser():
    y, counts, hours = np.array([0.9, np.nan, 0.3, 0.1]), np.array([3, 1, 0, 2]), np.ones(3)
    cov = 0.1 * np.eye(4) + 0.05
    rate = {"k": POSITIVE}

    def curve(u):
        return jnp.exp(-u["k"] * TIMES)

    problem = jb.combine(
        jb.InverseProblem(rate, curve, y, jb.GaussianNoise(cov=cov)),
        jb.InverseProblem(rate | {"sd": POSITIVE}, curve, y, jb.GaussianNoise(lambda u: u["sd"])),
        jb.InverseProblem(rate, curve, counts, lambda mean, u: dist.Poisson(5 * mean)),
        jb.InverseProblem(NORMAL, potential=lambda u: u**4),
        jb.InverseProblem(rate, likelihood=Lifetimes(hours)),
    )
    u, mean, seen = {"k": 0.7, "sd": 0.4, "u": 1.1}, np.exp(-0.7 * TIMES), [0, 2, 3]
    expected = (
        stats.multivariate_normal(mean[seen], cov[np.ix_(seen, seen)]).logpdf(y[seen])
        + stats.norm(mean[seen], 0.4).logpdf(y[seen]).sum()
        + stats.poisson(5 * mean).logpmf(counts).sum()
        - 1.1**4
        + stats.expon(scale=1 / 0.7).logpdf(hours).sum()
        - 1.25
    )
    assert_same(problem.log_likelihood(u), expected)
    prior = stats.lognorm(0.5).logpdf([0.7, 0.4]).sum() + stats.norm.logpdf(1.1)
    assert_same(problem.log_density(u) + problem.potential(u), prior)
    assert_same(problem.forward(u), np.tile(mean, 3))


def linear_parts(generator, names_of_parts, sizes):
    """Linear-Gaussian parts, and the posterior and the log evidence of their stacked matrix."""
    order = sorted({name for names in names_of_parts for name in names})
    starts = dict(zip(order, np.cumsum([0, *(sizes[name] for name in order)])))
    size, parts, rows, data, variances = sum(sizes[name] for name in order), [], [], [], []
    for names in names_of_parts:
        columns = np.concatenate([starts[n] + np.arange(sizes[n]) for n in sorted(names)])
        matrix, y = generator.standard_normal((3, len(columns))), generator.standard_normal(3)
        prior, sd = {n: dist.Normal(np.ones(sizes[n]), 2) for n in names}, generator.uniform(0.2, 1)
        parts.append(jb.InverseProblem(prior, jb.Linear(matrix), y, jb.GaussianNoise(sd)))
        rows.append(matrix @ np.eye(size)[columns])
        data, variances = [*data, *y], [*variances, *[sd**2] * 3]
    matrix, data, noise = np.vstack(rows), np.array(data), np.diag(variances)
    evidence = stats.multivariate_normal(matrix.sum(axis=1), noise + 4 * matrix @ matrix.T)
    posterior = conjugate_posterior(matrix, data, noise, np.ones(size), 4 * np.eye(size))
    return parts, *posterior, evidence.logpdf(data)


def flat(u):
    return np.concatenate([np.ravel(u[name]) for name in sorted(u)])


@pytest.mark.slow
@settings(max_examples=15)
@given(st.lists(st.sets(st.sampled_from("abcd"), min_size=1), min_size=2, max_size=6), st.data())
def test_any_sharing_and_nesting_of_linear_parts_has_the_conjugate_posterior(names, data):
    sizes = {name: data.draw(st.integers(1, 2)) for name in "abcd"}
    parts, mean, cov, evidence = linear_parts(np.random.default_rng(0), names, sizes)
    cut = data.draw(st.integers(1, len(parts) - 1))
    fit = jb.laplace(jb.combine(jb.combine(*parts[:cut]), *parts[cut:]))
    assert_same((flat(fit.mean), flat(fit.sd)), (mean, np.sqrt(np.diag(cov))), 1e-7)
    assert_same(fit.log_evidence, evidence)


def test_linear_gaussian_parts_keep_exact_draws_and_independent_predictions():
    sizes = {"a": 2, "b": 1, "c": 1, "d": 1}
    parts, mean, cov, _ = linear_parts(np.random.default_rng(1), ["ab", "d", "ac"], sizes)
    problem = jb.combine(*parts)
    samples = jb.sample(problem, key=0)
    assert samples.method == "exact" and forms(problem) == 2
    draws = np.concatenate([x.reshape(-1, sizes[n]) for n, x in samples.draws.items()], axis=1)
    assert np.all(np.abs(draws.mean(axis=0) - mean) < 4 * np.sqrt(np.diag(cov) / len(draws)))
    clean, noisy = (jb.predictive(problem, samples, key=0, noise=x) for x in (False, True))
    matrix = np.asarray(parts[1].forward.operator)
    error = np.abs(matrix[:, 0]) * np.sqrt(cov[4, 4] / 1000)
    assert np.all(np.abs(clean[1].mean(axis=0) - matrix[:, 0] * mean[4]) < 4 * error)
    white = np.hstack([(a - b) / p.noise.value for a, b, p in zip(noisy, clean, parts)])
    assert np.abs(np.cov(white.T) - np.eye(9)).max() < 4 * np.sqrt(2 / 1000)


def test_array_priors_share_one_unknown():
    parts = [jb.InverseProblem(dist.Normal(0, 1), jnp.positive, y, NOISE) for y in (1.0, 2.0)]
    assert_same(jb.map_estimate(jb.combine(*parts)).u, 3 / (2 + 0.3**2), 1e-6)


@pytest.mark.slow(unless=["False"])
@pytest.mark.parametrize("unknown_noise", [False, True])
def test_parts_with_other_numbers_and_names_share_one_program(unknown_noise):
    parts = [dosed(i, 1.0 + i, TIMES + i / 7, unknown_noise) for i in range(3)]
    problem = jb.combine(*parts)
    assert forms(problem) == 1
    assert_is_the_sum(problem, parts)


def test_the_program_does_not_grow_with_the_number_of_parts():
    def part(i):
        return jb.InverseProblem(NORMAL, lambda u: jnp.sin(u * TIMES + i / 2), TIMES / 4, NOISE)

    def length(count):
        likelihood = jb.combine(*map(part, range(count))).likelihood
        return len(jax.make_jaxpr(jax.grad(likelihood.potential))(0.5).eqns)

    assert length(2) == length(20)


def test_parts_that_only_look_alike_keep_their_own_programs():
    def with_rule(slope):
        function = jax.custom_jvp(lambda x: slope * x)
        function.defjvp(lambda x, dx: (function(*x), slope * dx[0]))
        return lambda u: function(u["a"]) * u["b"]

    def nested(power):
        return lambda u: jax.jit(lambda x: x**power)(u["a"]) * u["b"]

    prior = {"a": POSITIVE, "b": POSITIVE}
    models = [with_rule(2.0), with_rule(3.0), nested(1.5), nested(2.5)]
    models += [lambda u: u["a"] / u["b"], lambda u: u["b"] / u["a"]]
    parts = [jb.InverseProblem(prior, model, 1.0, NOISE) for model in models]
    swapped = {"b": POSITIVE, "c": POSITIVE}
    parts.append(jb.InverseProblem(swapped, lambda u: u["c"] / u["b"], 2.0, NOISE))
    assert_is_the_sum(jb.combine(*parts), parts)


def test_a_part_keeps_its_behaviour_when_a_global_changes():
    parts, table = [], np.ones(2)
    for dose in (1.0, 2.0):  # both functions read the same, changing variables
        table[:] = dose**2
        parts.append(jb.InverseProblem(NORMAL, lambda u: dose * u + table, [0, 0], NOISE))  # noqa: B023
    assert_same(jb.combine(*parts).potential(1.0), (2**2 + 6**2) / 0.3**2)


def test_combining_again_keeps_the_order_of_the_parts():
    parts = [dosed(0, 1.0), dosed(1, 2.0, TIMES[:2]), dosed(2, 3.0), dosed(3, 4.0)]
    problem = jb.combine(jb.combine(*parts[:3]), parts[3])
    assert_is_the_sum(problem, parts)
    u = dict.fromkeys(problem.prior.blocks, 1.0) | {"k": 0.8}
    assert_same(problem.forward(u), np.concatenate([part.data for part in parts]))


def test_it_is_built_and_differentiated_under_jit():
    def potential(doses):
        parts = [
            jb.InverseProblem(NORMAL, lambda u, dose=dose: dose * u, 1.0, NOISE) for dose in doses
        ]
        return jb.combine(*parts).potential(0.5)

    doses = jnp.array([1.0, 3.0])
    assert_same(jax.jit(jax.grad(potential))(doses), 0.5 * (0.5 * doses - 1) / 0.3**2)


def scaled_decay(dose, u):
    return dose * jnp.exp(-u * TIMES)


def test_it_pickles():
    models = [jax.tree_util.Partial(scaled_decay, dose) for dose in (1.0, 2.0, 5.0)]
    problem = jb.combine(*(jb.InverseProblem(POSITIVE, model, TIMES, NOISE) for model in models))
    expected = sum(np.sum((dose * np.exp(-TIMES) - TIMES) ** 2) for dose in (1, 2, 5)) / 0.18
    assert forms(problem) == 1
    assert_same(pickle.loads(pickle.dumps(problem)).potential(1.0), expected)


def test_modes_that_a_part_was_given_start_the_search():
    narrow = jb.InverseProblem(
        {"a": NORMAL}, potential=lambda u: -40 * jnp.exp(-(((u["a"] - 6) / 0.01) ** 2))
    )
    narrow = narrow.with_modes(jb.Modes({"a": np.array([6.0])}, np.ones(1)))
    other = jb.InverseProblem({"b": NORMAL}, lambda u: u["b"], 1.0, jb.GaussianNoise(1.0))
    found = jb.map_estimate(jb.combine(other, narrow)).u
    assert_same(found, {"a": 6.0, "b": 0.5}, 1e-4)


def grid_posterior(log_likelihood):
    """The mean and the log evidence of one unknown with the prior `POSITIVE`."""
    k = np.linspace(1e-3, 6, 20_000)
    weights = np.exp(stats.lognorm(0.5).logpdf(k) + log_likelihood(k[:, None]))
    return weights @ k / weights.sum(), np.log(np.trapezoid(weights, k))


def curves_and_counts():
    curves, counts = [dose * np.exp(-0.8 * TIMES) + 0.1 for dose in (1, 2)], np.array([4, 1, 1, 0])
    parts = [
        jb.InverseProblem(POSITIVE, jax.tree_util.Partial(scaled_decay, dose), y, NOISE)
        for dose, y in zip((1.0, 2.0), curves)
    ]
    model = jax.tree_util.Partial(scaled_decay, 5.0)
    parts.append(jb.InverseProblem(POSITIVE, model, counts, lambda x, u: dist.Poisson(x)))

    def log_likelihood(k):
        shape = np.exp(-k * TIMES)
        terms = [stats.norm(dose * shape, 0.3).logpdf(y) for dose, y in zip((1, 2), curves)]
        return np.sum([*terms, stats.poisson(5 * shape).logpmf(counts)], axis=(0, 2))

    return parts, *grid_posterior(log_likelihood)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "nuts", "laplace-pcn", "laplace-hmc", "pcn", "smc"])
def test_every_method_samples_the_posterior(method):
    parts, mean, _ = curves_and_counts()
    samples = jb.sample(jb.combine(*parts), key=0, method=method)
    assert_mean(samples.draws["u"], mean, samples.ess["u"])


@pytest.mark.slow
def test_checkpoints_resume_and_refuse_other_data(tmp_path):
    parts = curves_and_counts()[0]
    first, again = (jb.sample(jb.combine(*parts), key=0, checkpoint=tmp_path / "a") for _ in "12")
    assert_same(first.draws, again.draws)
    first.save(tmp_path / "draws.nc")
    new = jb.predictive(jb.combine(*parts), jb.load(tmp_path / "draws.nc"), key=0, draws=10)
    assert [x.shape for x in new] == [(10, 4)] * 3
    parts[1] = jb.InverseProblem(POSITIVE, parts[1].forward, parts[1].data + 0.01, NOISE)
    with pytest.raises(ValueError, match="model or noise"):
        jb.sample(jb.combine(*parts), key=0, checkpoint=tmp_path / "a")


@pytest.mark.slow
@pytest.mark.parametrize("bare", [False, True])
def test_a_black_box_is_differenced_in_its_own_unknowns_alone(bare):
    seen = []

    def simulator(u):
        seen.append(sorted(u))
        return np.exp(-u["k"] * TIMES)

    box, rate, data = jb.BlackBox(simulator, 4), {"k": POSITIVE}, np.exp(-TIMES / 2)
    plain = jb.InverseProblem(rate, lambda u: jnp.exp(-u["k"] * TIMES), data, NOISE)
    own = jb.InverseProblem(rate, box, data, NOISE)
    if bare:
        own = jb.InverseProblem(rate, potential=lambda u: jnp.sum((box(u) - data) ** 2) / 0.18)
    problem, reference = (jb.combine(x, dosed(0, 1.0), dosed(1, 2.0)) for x in (own, plain))
    fit, expected = jb.laplace(problem), jb.laplace(reference)
    assert_same(fit.mean, expected.mean, 1e-3)
    samples, long = jb.sample(problem, key=0), jb.sample(reference, key=0, ess=40_000)
    assert_mean(samples.draws["k"], long.mean["k"], samples.ess["k"])
    assert {*map(tuple, seen)} == {("k",)}


@pytest.mark.slow
def test_a_crash_in_one_part_is_not_zero_likelihood():
    def simulator(u):
        if u["k"] > 0.8:
            raise RuntimeError("no licence")
        return np.zeros(1)

    crashing = jb.InverseProblem({"k": POSITIVE}, jb.BlackBox(simulator, 1), [0.0], NOISE)
    problem = jb.combine(crashing, dosed(0, 1.0))
    assert np.isnan(problem.potential({"k": 1.0, "level_0": 1.0}))
    with pytest.raises(jb.OutOfSteps):
        jb.sample(problem, key=0)


def population(h, data=(0.5, 1.5, 2.5), spread=lambda h: 1.0):
    def part(i, y):
        prior = {f"x{i}": dist.Normal(h["mu"], 1), "b": dist.Normal(h["mu"] / 2, spread(h) ** i)}
        return jb.InverseProblem(prior, lambda u: u[f"x{i}"] + u["b"], y, NOISE)

    return jb.combine(*(part(i, y) for i, y in enumerate(data)))


@pytest.mark.slow
def test_a_hierarchical_builder_may_combine():
    samples = jb.sample(jb.Hierarchical({"mu": NORMAL}, population), key=0)
    cov = 1.09 * np.eye(3) + 1
    mean, _ = conjugate_posterior(np.full((3, 1), 1.5), np.arange(3) + 0.5, cov, [0.0], np.eye(1))
    assert_mean(samples.draws["mu"], mean[0], samples.ess["mu"])


def test_priors_that_agree_only_at_one_hyperparameter_are_not_taken_for_one():
    def log_density(mu):
        problem = population({"mu": mu}, spread=lambda h: 1 + h["mu"] ** 2)
        return problem.log_density(dict.fromkeys(problem.prior.blocks, 0.0))

    assert np.isfinite(jax.jit(log_density)(0.0)) and jax.jit(log_density)(1.0) == -np.inf


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (dist.LogNormal(0.0, 0.6), "'k' must have one prior.*other parameters"),
        (dist.Gamma(2, 2), r"'k'.*problems\[0\] gives it a LogNormal.*problems\[2\] a Gamma"),
        (dist.LogNormal(np.zeros(2), 0.5), r"'k'.*of shape \(2,\)"),
    ],
)
def test_a_shared_name_with_two_priors_is_refused(other, message):
    clash = jb.InverseProblem({"k": other}, potential=lambda u: jnp.sum(u["k"]))
    with pytest.raises(ValueError, match=message):
        jb.combine(dosed(0, 1.0), dosed(1, 1.0), clash)


def test_bad_input_is_refused():
    part = dosed(0, 1.0)
    both = jb.combine(part, dosed(1, 2.0))
    arrays = [jb.InverseProblem(prior, potential=jnp.square) for prior in (NORMAL, POSITIVE)]
    for call, message in [
        (jb.combine, "at least one"),
        (lambda: jb.combine([part, part]), r"combine\(\*problems\)"),
        (lambda: jb.combine(part, NORMAL), r"problems\[1\] must be an InverseProblem, got Normal"),
        (lambda: jb.combine(*arrays), "'u' must have one prior"),
        (lambda: jb.randomise_solver(both, 10), "then combine"),
        (lambda: jb.sketch(both, 2), "then combine"),
        (lambda: jb.emulate(both, key=0, runs=10), "then combine"),
        (lambda: jb.RandomProblem(both, lambda u, key: u["k"]), "then combine"),
        (lambda: both.with_forward(jnp.sin), "then combine"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
