"""The `particles` package's PMMH, run by an interpreter that has it."""

import json
import sys
import time

import numpy as np
from particles import distributions as dists
from particles import mcmc, state_space_models


class SIRDay(dists.ProbDist):
    dim = 2

    def __init__(self, model, states):
        self.model, self.states = model, states

    def rvs(self, size=None):
        s, i = self.states.T
        for dw in np.random.standard_normal((4, 2, size)):
            infected = np.maximum(i, 0) / 4
            rates = (
                self.model.beta * np.maximum(s, 0) * infected / 1000,
                self.model.gamma * infected,
            )
            infection, recovery = (r + np.sqrt(r) * w for r, w in zip(rates, dw))
            s, i = s - infection, i + infection - recovery
        return np.column_stack([s, i])


class SIR(state_space_models.StateSpaceModel):
    def PX0(self):
        return SIRDay(self, np.array([[990.0, 10.0]]))

    def PX(self, t, xp):
        return SIRDay(self, xp)

    def PY(self, t, xp, x):
        return dists.Poisson(self.share * np.maximum(x[:, 1], 0) + 0.1)


MODELS = {
    "volatility": (
        state_space_models.StochVol,
        {"mu": dists.Normal(0, 2), "rho": dists.Beta(9, 1), "sigma": dists.Gamma(2, 2)},
    ),
    "epidemic": (
        SIR,
        {
            "beta": dists.LogNormal(-0.5, 0.5),
            "gamma": dists.LogNormal(-1.5, 0.5),
            "share": dists.Beta(4, 4),
        },
    ),
}

if __name__ == "__main__":
    saved = np.load(sys.argv[1])
    model, laws = MODELS[str(saved["name"])]
    prior = dists.StructDist(laws)
    start = np.array([tuple(saved["start"])], prior.dtype)
    options = {"ssm_cls": model, "prior": prior, "data": saved["data"], "theta0": start}
    options |= {"Nx": int(saved["particles"]), "adaptive": False, "rw_cov": saved["cov"]}
    np.random.seed(0)
    mcmc.PMMH(niter=2, **options).run()  # Numba compiles the resampling
    chain, began = mcmc.PMMH(niter=int(saved["steps"]), **options), time.perf_counter()
    chain.run()
    seconds = time.perf_counter() - began
    print(json.dumps([seconds, [chain.chain.theta[name].tolist() for name in laws]]))
