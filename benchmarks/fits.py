"""Curve fits for the sketch benchmarks. The library was tuned on the starred one only."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import jaxbip as jb

SD, PRIOR_SD = 0.1, 0.3


def decay(u, x, xp=jnp):
    return u[0] * xp.exp(-u[1] * x) + u[2]


def logistic(u, x, xp=jnp):
    return u[0] / (1 + xp.exp(-u[1] * (x - u[2])))


def peak(u, x, xp=jnp):
    return u[0] * xp.exp(-(((x - u[1]) / u[2]) ** 2)) + u[3]


def network(u, x, xp=jnp):
    """Its residuals at different u are nowhere near linearly dependent."""
    return xp.tanh(x @ u)


CURVES = {
    "decay*": (decay, [2.0, 1.3, 0.5]),
    "logistic": (logistic, [3.0, 2.0, 1.7]),
    "peak": (peak, [1.5, 2.2, 0.8, 0.4]),
    "network": (network, np.full(24, 0.4)),
}


class Fit(NamedTuple):
    curve: Any
    truth: np.ndarray
    x: np.ndarray
    y: np.ndarray

    @classmethod
    def named(cls, name, count):
        (curve, truth), generator = CURVES[name], np.random.default_rng(0)
        truth = np.asarray(truth)
        wide = curve is network
        x = generator.normal(0, 0.5, (count, len(truth))) if wide else np.linspace(0, 4, count)
        return cls(curve, truth, x, generator.normal(curve(truth, x, np), SD))

    def problem(self, by_rows=False):
        forward = jb.RowModel(self.curve, self.x) if by_rows else lambda u: self.curve(u, self.x)
        prior = dist.LogNormal(np.log(self.truth), PRIOR_SD)
        return jb.InverseProblem(prior, forward, self.y, jb.GaussianNoise(SD))

    def residuals(self, points, xp):
        """A column for each point."""
        x = self.x if self.curve is network else self.x[:, None]
        return (self.y[:, None] - self.curve(points.T, xp.asarray(x), xp)) / SD
