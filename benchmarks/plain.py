"""What a user would write without jaxbip, for a standard normal prior and y = tanh(X u) + noise."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import MCMC, NUTS
from scipy import fft, optimize, special, stats

SD = 0.3


def misfit(u, inputs, data):
    return jnp.sum((jnp.tanh(inputs @ u) - data) ** 2) / (2 * SD**2)


def energy(u, inputs, data):
    return misfit(u, inputs, data) + u @ u / 2


_both, _hessian = jax.jit(jax.value_and_grad(energy)), jax.jit(jax.hessian(energy))
energies = jax.jit(lambda us, *task: jax.lax.map(lambda u: energy(u, *task), us, batch_size=64))


def mode(inputs, data):
    """From as many starts as jaxbip uses."""
    starts = np.random.default_rng(0).standard_normal((32, inputs.shape[1]))
    options = {"jac": True, "method": "L-BFGS-B", "options": {"ftol": 1e-13}}
    fits = [optimize.minimize(_both, x, (inputs, data), **options) for x in starts]
    return min(fits, key=lambda fit: fit.fun).x


def laplace(inputs, data):
    centre = mode(inputs, data)
    return centre, np.linalg.inv(_hessian(centre, inputs, data))


def _rule(fit, count):
    law = stats.multivariate_normal(fit[0], (1 + 1 / len(fit[0])) * fit[1])
    return stats.qmc.MultivariateNormalQMC(law.mean, law.cov, rng=0).random(count), law


def _squares(log_p, log_q):
    p, q = (special.softmax(x, axis=-1) for x in (log_p, log_q))
    return np.sum((p**0.5 - q**0.5) ** 2, axis=-1) / 2


def hellinger(inputs, data, other, count):
    (a, law_a), (b, law_b) = (_rule(laplace(inputs, y), count // 2) for y in (data, other))
    points = np.vstack([a, b])
    base = np.logaddexp(law_a.logpdf(points), law_b.logpdf(points))
    return _squares(*(-energies(points, inputs, y) - base for y in (data, other))) ** 0.5


def jitter(key, size, shape):
    return SD * jax.random.normal(key, shape) / size


@functools.partial(jax.jit, static_argnames="count")
def _table(points, inputs, data, size, count):
    def row(key):
        return jax.vmap(energy, (0, None, None))(
            points, inputs, data - jitter(key, size, data.shape)
        )

    return jax.lax.map(row, jax.random.split(jax.random.key(0), count))


def study(inputs, data, sizes, count):
    points, law = _rule(laplace(inputs, data), 1024)
    base = law.logpdf(points)
    exact = -energies(points, inputs, data) - base
    tables = (-np.asarray(_table(points, inputs, data, size, count)) - base for size in sizes)
    return np.array([_squares(exact, table).mean() ** 0.5 for table in tables])


@functools.partial(jax.jit, static_argnames=("warmup", "draws"))
def nuts(inputs, datas, start, warmup, draws):
    """A chain for each row of `datas`, from the mode."""

    def chain(key, data):
        kernel = NUTS(potential_fn=lambda u: energy(u, inputs, data), dense_mass=True)
        mcmc = MCMC(kernel, num_warmup=warmup, num_samples=draws, progress_bar=False)
        mcmc.run(key, init_params=start)
        return mcmc.get_samples()

    return jax.lax.map(
        lambda x: chain(*x), (jax.random.split(jax.random.key(0), len(datas)), datas)
    )


@jax.jit
def predictive(key, draws, inputs):
    return jnp.tanh(draws @ inputs.T) + SD * jax.random.normal(key, (len(draws), len(inputs)))


def gaussian_draws(matrix, data, count):
    cov = np.linalg.inv(matrix.T @ matrix / SD**2 + np.eye(matrix.shape[1]))
    normals = np.random.default_rng(0).standard_normal((count, len(cov)))
    return cov @ matrix.T @ data / SD**2 + normals @ np.linalg.cholesky(cov).T


def amplitude_mean(matrix, data):
    """Under a Gamma(2, 2) hyperprior, by one SVD and a grid."""
    left, lengths, _ = np.linalg.svd(matrix, full_matrices=False)
    deltas = np.geomspace(1e-4, 1e4, 1025)
    variances = SD**2 + lengths**2 / deltas[:, None]
    logs = (
        stats.norm.logpdf(data @ left, 0, variances**0.5).sum(axis=1)
        + 2 * np.log(deltas)
        - 2 * deltas
    )
    return special.softmax(logs) @ deltas


def field_draws(side, count):
    k = np.pi * np.arange(1, side + 1)
    normals = np.random.default_rng(0).standard_normal((count, side, side))
    return fft.dstn(normals / (k[:, None] ** 2 + k**2), 1, axes=(1, 2), workers=-1) / 2


def smoothed(fields, c):
    n = fields.shape[-1]
    eigenvalues = (2 * (n + 1) * np.sin(np.pi * np.arange(1, n + 1) / (2 * n + 2))) ** 2
    gains, options = (
        1 / (1 + c * np.add.outer(eigenvalues, eigenvalues)),
        {"axes": (1, 2), "workers": -1},
    )
    return fft.idstn(gains * fft.dstn(fields, 1, **options), 1, **options)
