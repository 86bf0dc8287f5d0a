"""Distances and studies where the likelihood is only estimated."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from state_space import OrnsteinUhlenbeck

import jaxbip as jb

EXACT = jb.InverseProblem(dist.Normal(), lambda u: u, 0.0, jb.GaussianNoise(1.0))


def _estimate(shift, sd, u, key):
    word = jax.lax.bitcast_convert_type(u.astype("float32"), jnp.uint32)
    return -((u - shift) ** 2 + sd**2) / 2 + sd * jax.random.normal(jax.random.fold_in(key, word))


def shifted(shift, sd):
    """The posterior is N(shift / 2, 1 / 2), and the noise is white in u."""
    estimate = jax.tree_util.Partial(_estimate, np.array(shift, float), np.array(sd, float))
    return jb.RandomProblem.from_estimator(dist.Normal(), estimate)


def tilted(slope):
    potential = jax.tree_util.Partial(jnp.multiply, np.array(-slope))
    return jb.InverseProblem(dist.Normal(), potential=potential)


def distance(shift, sd=0.0):
    return np.sqrt(1 - np.exp(-(shift**2) / 16 - sd**2 / 8))


def test_noise_is_not_taken_for_a_distance():
    found = jb.hellinger(shifted(0, 1), EXACT)
    assert not found.resolved
    assert found.distance < 0.04


@pytest.mark.parametrize(
    ("a", "b", "wanted"),
    [
        (EXACT, shifted(0.3, 1), distance(0.3)),
        (shifted(0.5, 0.5), shifted(0, 1).marginal(0, 4), distance(0.5)),
        (shifted(0, 1), shifted(8, 1), distance(8)),
        (*(jb.combine(shifted(0, 1), tilted(x)) for x in (0.0, 0.5)), distance(0.5)),
        (shifted(0, 1).draw(0), shifted(0, 1), distance(0, 1)),
    ],
)
def test_distances_match_their_closed_forms(a, b, wanted):
    found = jb.hellinger(a, b)
    assert abs(found.distance - wanted) < 4 * found.stderr < 0.2 * wanted


@pytest.mark.slow
def test_intervals_cover_at_their_rate():
    random = shifted(0.3, 1)
    found = [jb.hellinger(EXACT, random, key=key) for key in range(100)]
    assert sum(low <= distance(0.3) <= high for low, high in (x.interval for x in found)) >= 88


def test_a_finer_size_stands_in_and_its_error_is_put_back(tmp_path):
    sizes, options = np.array([2, 4, 8]), {"key": 0, "checkpoint": tmp_path / "run"}
    study = jb.convergence_study(None, lambda n: shifted(2 / n, 0.5), sizes, **options)
    assert np.all(np.abs(study.marginal.distance - distance(2 / sizes)) < 4 * study.marginal.stderr)
    assert study.marginal.rate_interval[0] < 1 < study.marginal.rate_interval[1] < 1.3
    low, high = study.sample.interval.T
    assert np.all((low < distance(2 / sizes, 0.5)) & (distance(2 / sizes, 0.5) < high))
    study.save(tmp_path / "study.nc")
    again = jb.convergence_study(None, lambda n: shifted(2 / n, 0.5), sizes, **options)
    assert str(jb.load(tmp_path / "study.nc")) == str(study) == str(again)
    assert "N = 32 stands in" in str(study)


def test_the_sample_distance_falls_at_the_monte_carlo_rate():
    sizes = np.array([4, 16, 64])
    study = jb.convergence_study(shifted(0, 0.1), lambda n: shifted(0, n**-0.5), sizes, key=0)
    assert np.all(
        np.abs(study.sample.distance - distance(0, sizes**-0.5)) < 4 * study.sample.stderr
    )
    assert abs(study.sample.rate - 0.5) < 0.05


def test_the_chosen_size_meets_the_tolerance():
    choice = jb.choose_size(EXACT, lambda n: shifted(4 / n, 1), 0.05, key=0, curve="marginal")
    assert 0.025 < distance(4 / choice.size) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "order", "sizes"), [("euler", 1, [16, 32, 64, 128]), ("platen", 2, [24, 32, 48])]
)
def test_the_study_finds_the_weak_order(method, order, sizes):
    process = OrnsteinUhlenbeck(method=method)
    exact = process.exact()
    curve = jb.convergence_study(exact, lambda n: process.filter(n, 256 * order**2), sizes, key=0)
    curve, wanted = curve.marginal, [jb.hellinger(exact, process.exact(n)).distance for n in sizes]
    assert np.all(np.abs(curve.distance - wanted) < 4 * curve.stderr)
    assert abs(curve.rate / order - 1) < 0.15


@pytest.mark.slow
def test_particles_move_the_sample_posterior_but_not_the_marginal_one():
    process = OrnsteinUhlenbeck()
    study = jb.convergence_study(None, lambda n: process.filter(16, n), [32, 128, 512], key=0)
    assert study.sample.rate_interval[0] < 0.5 < study.sample.rate_interval[1]
    assert not study.marginal.resolved.any()


def test_bad_input_is_named():
    other = jb.InverseProblem(dist.Normal(0, 2), potential=lambda u: u**2)
    with pytest.raises(ValueError, match="the same prior"):
        jb.hellinger(other, shifted(0, 1))
    with pytest.raises(ValueError, match="map_errors needs modes"):
        jb.convergence_study(EXACT, lambda n: shifted(0, 1), [1], key=0, map_errors=True)
    with pytest.raises(ValueError, match=r"use its \.exact"):
        jb.convergence_study(None, lambda n: jb.RandomProblem(EXACT, lambda u, key: u), [1], key=0)
