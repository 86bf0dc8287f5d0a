"""CUQIpy's pCN, run by an interpreter that has CUQIpy. Its argument is a saved problem."""

import json
import sys
import time

import cuqi
import numpy as np

if __name__ == "__main__":
    saved = np.load(sys.argv[1])
    matrix, steps = saved["matrix"], int(saved["steps"])
    cuqi.config.PROGRESS_BAR_DYNAMIC_UPDATE = False
    # In white coordinates its prior is the identity, which is its fastest case.
    x = cuqi.distribution.Gaussian(np.zeros(matrix.shape[1]), 1.0, name="x")
    y = cuqi.distribution.Gaussian(cuqi.model.LinearModel(matrix)(x), saved["sd"] ** 2, name="y")
    posterior = cuqi.distribution.JointDistribution(x, y)(y=saved["data"])
    sampler = cuqi.sampler.PCN(posterior, float(saved["beta"]), initial_point=saved["start"])
    np.random.seed(0)
    start = time.perf_counter()
    sampler.sample(steps)
    seconds = time.perf_counter() - start
    moved = np.diff(sampler.get_samples().samples[0]) != 0
    print(json.dumps([seconds / steps, moved.mean()]))
