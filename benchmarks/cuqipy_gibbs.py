"""CUQIpy's Gibbs sampler, for an interpreter that has CUQIpy. Its argument is a saved task."""

import json
import sys
import time

import cuqi
import numpy as np

if __name__ == "__main__":
    saved = np.load(sys.argv[1])
    matrix, sweeps = saved["matrix"], int(saved["sweeps"])
    cuqi.config.PROGRESS_BAR_DYNAMIC_UPDATE = False
    size = matrix.shape[1]
    # In white coordinates its prior is a multiple of the identity, which is its fastest case.
    d = cuqi.distribution.Gamma(1, 1e-4, name="d")
    x = cuqi.distribution.Gaussian(np.zeros(size), prec=lambda d: d, name="x")
    model = cuqi.model.LinearModel(matrix)
    y = cuqi.distribution.Gaussian(model(x), saved["variance"].item(), name="y")
    posterior = cuqi.distribution.JointDistribution(d, x, y)(y=saved["data"])
    steps = {
        "x": cuqi.sampler.LinearRTO(maxit=30),
        "d": cuqi.sampler.Conjugate(initial_point=np.ones(1)),
    }
    np.random.seed(0)
    start = time.perf_counter()
    sampler = cuqi.sampler.HybridGibbs(posterior, steps).sample(sweeps)
    seconds = time.perf_counter() - start
    print(json.dumps([seconds, sampler.get_samples()["d"].samples.ravel().tolist()]))
