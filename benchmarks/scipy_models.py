"""Simulators in SciPy, with log-normal priors. The library was tuned on the starred one only."""

from typing import Any, NamedTuple

import numpy as np
from scipy.integrate import odeint

PRIOR_SD = 0.3


def _solve(field, start, end):
    return odeint(field, start, np.linspace(0, end, 13), rtol=1e-8, atol=1e-8)[1:]


def pendulum(u):
    return _solve(lambda z, t: [z[1], -u[0] * np.sin(z[0]) - u[1] * z[1]], [1, 0], 6)[:, 0]


def predation(u):
    def field(z, t):
        return [z[0] * (u[0] - u[1] * z[1]), z[1] * (u[3] * z[0] - u[2])]

    return np.log(_solve(field, [2, 0.5], 8)).ravel()


def enzymes(u):
    def field(z, t):
        first, second = u[0] * z[0] / (u[1] + z[0]), u[2] * z[1] / (u[3] + z[1])
        return [u[4] * z[2] - first, first - second, second - (u[4] + u[5]) * z[2]]

    return _solve(field, [2, 0, 0], 8).ravel()


class Model(NamedTuple):
    simulate: Any
    median: list
    sd: float

    @property
    def data(self):
        generator = np.random.default_rng(0)
        return generator.normal(
            self.simulate(generator.lognormal(np.log(self.median), 0.2)), self.sd
        )


MODELS = {
    "pendulum*": Model(pendulum, [2.0, 0.3], 0.01),
    "predation": Model(predation, [1.0, 1.0, 1.0, 1.0], 0.05),
    "enzymes": Model(enzymes, [1.0, 0.5, 0.8, 0.5, 0.3, 0.2], 0.02),
}
