"""tinyDA's chains, run by an interpreter that has tinyDA. Its argument is a saved task."""

import json
import sys

import numpy as np
import tinyDA
from scipy import stats
from scipy_models import MODELS, PRIOR_SD


def surrogate(saved):
    """The mean of the emulator that jaxbip screens with, in NumPy."""
    inputs, lengths, weights, centre = (
        saved[n] for n in ("inputs", "lengths", "weights", "centre")
    )
    smooth = np.isinf(saved["smoothness"])

    def mean(w):
        squared = np.sum(((inputs - w) / lengths) ** 2, axis=1)
        r = np.sqrt(5 * squared)
        return (
            centre + (np.exp(-squared / 2) if smooth else (1 + r + r**2 / 3) * np.exp(-r)) @ weights
        )

    return mean


if __name__ == "__main__":
    saved = dict(np.load(sys.argv[1]))
    model, runs = MODELS[str(saved["name"])], []
    size, data = len(model.median), model.data

    def exact(w):
        runs.append(1)
        return model.simulate(np.array(model.median) * np.exp(PRIOR_SD * w))

    def posterior(forward):
        noise = tinyDA.GaussianLogLike(data, model.sd**2 * np.eye(len(data)))
        return tinyDA.Posterior(stats.multivariate_normal(np.zeros(size)), noise, forward)

    results = {}
    for name, levels, steps in (("AM", [exact], 10_000), ("DA", [surrogate(saved), exact], 1500)):
        np.random.seed(0)
        runs.clear()
        # Both start at the mode, with the Laplace covariance.
        proposal = tinyDA.AdaptiveMetropolis(2.38**2 / size * saved["cov"], t0=500, epsilon=1e-12)
        chains = tinyDA.sample(
            list(map(posterior, levels)),
            proposal,
            steps,
            initial_parameters=saved["start"],
            subchain_length=30,
            store_coarse_chain=True,
        )
        links = chains["chain_0" if name == "AM" else "chain_fine_0"]
        results[name] = len(runs), [link.parameters.tolist() for link in links]
    print("\n" + json.dumps(results))
