"""Many like blocks of a dict prior share one program."""

import jax
import numpy as np
import numpyro.distributions as dist
from scipy import stats

from jaxbip._priors.product import ProductPrior


def gammas(count):
    return {f"b{i:02}": dist.Gamma(2.0 + i, 3.0) for i in range(count)}


def test_each_block_of_a_run_keeps_its_own_parameters_and_coordinates():
    laws = {"a": dist.Normal(np.zeros(2), 2), **gammas(10), "c": dist.Normal(1, 1)}
    prior, w = ProductPrior(laws), np.random.default_rng(0).standard_normal(13)
    u = prior.to_u(w)
    np.testing.assert_allclose(prior.to_white(u), w)
    expected = stats.norm(0, 2).logpdf(u["a"]).sum() + stats.norm(1).logpdf(u["c"])
    expected += sum(stats.gamma(2 + i, scale=1 / 3).logpdf(u[f"b{i:02}"]) for i in range(10))
    np.testing.assert_allclose(prior.log_prob_at(w), expected)


def test_the_density_of_a_run_is_traced_once():
    def exponentials(count):
        density = ProductPrior(gammas(count)).white_log_density
        return str(jax.make_jaxpr(density)(np.zeros(count))).count(" = exp")

    assert 0 < exponentials(10) == exponentials(20)
