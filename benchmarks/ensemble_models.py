"""Simulators with 20 unknowns. Each is written for NumPy and JAX alike, given as `xp`."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import jaxbip as jb

UNKNOWNS = 20


class Model(NamedTuple):
    """`simulate(u, xp)`, for u = exp(`log_sd` w) or, if that is None, u = w with w ~ N(0, I)."""

    simulate: Callable
    sd: float
    log_sd: float | None = None

    def to_u(self, w):
        return w if self.log_sd is None else np.exp(self.log_sd * w)

    @property
    def data(self):
        generator = np.random.default_rng(0)
        truth = self.to_u(generator.standard_normal(UNKNOWNS))
        return generator.normal(self.simulate(truth, np), self.sd)

    def problem(self, black_box=True):
        data, zeros = self.data, np.zeros(UNKNOWNS)
        prior = dist.Normal(zeros) if self.log_sd is None else dist.LogNormal(zeros, self.log_sd)
        box = jb.BlackBox(lambda u: self.simulate(u, np), len(data))
        forward = box if black_box else lambda u: self.simulate(u, jnp)
        return jb.InverseProblem(prior, forward, data, jb.GaussianNoise(self.sd))


_X, _K = (np.arange(120) + 0.5) / 120, np.arange(1, UNKNOWNS + 1)
_MODES = 0.7 * np.cos(np.pi * np.outer(_X, _K)) / _K
_INNER, _OUTER = np.random.default_rng(1).standard_normal((2, 30, UNKNOWNS)) / UNKNOWNS**0.5


def groundwater(u, xp):
    """Heads p at 23 wells, where -(k p')' = 10, p = 0 at both ends, and log k is a series."""
    resistance = xp.exp(-_MODES @ u)
    flux = xp.sum(_X * resistance) / xp.sum(resistance) - _X
    return 10 * xp.cumsum(flux * resistance)[4:-1:5] / len(_X)


def saturation(u, xp):
    """Thirty sensors, each a linear mixture plus another one that saturates."""
    return _OUTER @ u + xp.tanh(_INNER @ u)


def _observed(slope, state, step, steps, times, xp):
    """The states after every so many steps of Heun's method."""
    states = []
    for _ in range(times):
        for _ in range(steps):
            first = slope(state)
            state = state + step / 2 * (first + slope(state + step * first))
        states.append(state)
    return xp.concatenate(states)


def reactions(u, xp):
    """A ring of ten species, each with a saturating conversion to the next and a decay."""

    def slope(z):
        flow = u[:10] * z / (1 + z)
        return xp.roll(flow, 1) - flow - 0.3 * u[10:] * z

    return _observed(slope, 1 + np.cos(np.arange(10.0)) ** 2, 0.25, 3, 4, xp)


def lorenz96(u, xp):
    """The Lorenz-96 system at three times, from an unknown initial state."""

    def slope(z):
        return (xp.roll(z, -1) - xp.roll(z, 2)) * xp.roll(z, 1) - z + 8

    return _observed(slope, 2 + u, 0.04, 3, 3, xp)[::2]


MODELS = {
    "groundwater": Model(groundwater, 0.02),
    "saturation": Model(saturation, 0.2),
    "reactions": Model(reactions, 0.03, 0.4),
    "Lorenz-96": Model(lorenz96, 0.5),
}
