"""Batches of randomised solves on the default device, beside the CPU and vmapped diffrax.

It needs only the core dependencies.
"""

import json
import sys

import jax
import numpy as np

from . import peers
from .potentials import small_setting
from .systems import SYSTEMS
from .timing import in_fresh_process, print_table, race

SIDES = (16, 64, 256, 1024)


def times(with_peer):
    key, found = jax.random.key(0), []
    for side in SIDES:
        random, task, points = small_setting(SYSTEMS["Selkov"], side)
        contenders = {"jaxbip": lambda r=random, p=points: r.potentials(key, p, len(p))}
        if with_peer:
            table = peers.vmapped(peers.diffrax_potential, task, side)
            contenders["diffrax"] = lambda table=table, p=points: table(key, p)
        results = race(contenders, rounds=2)
        for _, _, answer in results.values():
            np.testing.assert_allclose(answer, results["jaxbip"][2], rtol=1e-7)
        found.append([warm for _, warm, _ in results.values()])
    return np.array(found)


def accelerator():
    print("Selkov, 400 RK4 steps, warm; ratios are the other's time over this device's\n")
    (own, peer), cpu = times(True).T, np.ravel(in_fresh_process(__name__))
    rows = [
        [side**2, f"{1e3 * a:.3g}", f"{c / a:.3g}", f"{b / a:.3g}"]
        for side, a, b, c in zip(SIDES, own, peer, cpu)
    ]
    print_table(["trajectories", "ms", "jaxbip on the CPU", "diffrax on this device"], rows)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    json.dump(times(False).tolist(), sys.stdout)
