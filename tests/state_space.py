"""Linear-Gaussian state-space models, whose likelihood the Kalman filter gives exactly."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import jaxbip as jb


def kalman(a, q, r, data, mean, variance):
    """log p(y) and the filtering moments of x' = a x + N(0, q), y = x + N(0, r). NaN is missing."""

    def step(state, row):
        (m, p), (a, q, r, y) = state, row
        m, p, seen = a * m, a**2 * p + q, ~jnp.isnan(y)
        gap, gain = jnp.where(seen, y, m) - m, seen * p / (p + r)
        term = seen * (gap**2 / (p + r) + jnp.log(2 * np.pi * (p + r))) / -2
        state = m + gain * gap, (1 - gain) * p
        return state, (term, *state)

    start = jnp.asarray(mean, float), jnp.asarray(variance, float)
    terms, means, variances = jax.lax.scan(step, start, jnp.broadcast_arrays(a, q, r, data))[1]
    return terms.sum(), means, variances


class Autoregression:
    """x(t + 1) = a x(t) + s N(0, 1) from x(0) ~ N(0, 1), seen with noise of sd 0.5."""

    def __init__(self, length=30):
        self.prior = {"a": dist.Uniform(-1, 1), "s": dist.LogNormal(-0.5, 0.5)}
        self.u, generator = {"a": 0.7, "s": 0.6}, np.random.default_rng(3)
        x = generator.standard_normal(length + 1)
        for t in range(length):
            x[t + 1] = 0.7 * x[t] + 0.6 * x[t + 1]
        self.data = x[1:] + 0.5 * generator.standard_normal(length)
        self.data[[4, 5, 11]] = np.nan
        self.model = jb.MarkovModel(
            lambda key, t, x, u: u["a"] * x + u["s"] * jax.random.normal(key),
            dist.Normal(),
            1 + np.arange(length),
        )

    def kalman(self, u):
        return kalman(u["a"], u["s"] ** 2, 0.25, self.data, 0, 1)

    def exact(self):
        return jb.InverseProblem(self.prior, potential=lambda u: -self.kalman(u)[0])

    def filter(self, particles=64):
        noise = jb.GaussianNoise(0.5)
        return jb.particle_filter(self.prior, self.model, self.data, noise, particles=particles)


class OrnsteinUhlenbeck:
    """dx = -rate x dt + s dW from x(0) = 4, seen at whole times with noise of sd 0.3."""

    def __init__(self, length=8, method="euler"):
        self.prior = {"rate": dist.LogNormal(-0.5, 0.3), "s": dist.LogNormal(-1, 0.3)}
        self.times, generator = 1.0 + np.arange(length), np.random.default_rng(5)
        self.data = 4 * np.exp(-0.7 * self.times) + 0.4 * generator.standard_normal(length)
        self.model = jb.SDE(
            lambda t, x, u: -u["rate"] * x, lambda t, x, u: u["s"], 4.0, self.times, method=method
        )

    def exact(self, steps=None):
        """The posterior of the process itself, or of so many steps of its method."""

        def potential(u):
            a = jnp.exp(-u["rate"])
            q = (1 - a**2) / (2 * u["rate"])
            if steps is not None:
                h = len(self.times) / steps
                gain = 1 - u["rate"] * h / 2 * (self.model.method == "platen")
                a = (decay := 1 - u["rate"] * h * gain) ** round(1 / h)
                q = h * gain**2 * (1 - a**2) / (1 - decay**2)
            return -kalman(a, q * u["s"] ** 2, 0.09, self.data, 4, 0)[0]

        return jb.InverseProblem(self.prior, potential=potential)

    def filter(self, steps, particles=64):
        noise, sizes = jb.GaussianNoise(0.3), {"particles": particles, "steps": steps}
        return jb.particle_filter(self.prior, self.model, self.data, noise, **sizes)
