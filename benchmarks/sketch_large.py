"""Sketches of a million to ten million data, each job in a fresh process."""

import json
import sys

import jax
import numpy as np

import jaxbip as jb

from .fits import Fit
from .timing import in_fresh_process, peak_gigabytes, print_table, seconds

SIZE = 1000
SCALING = {
    "sparse, plain": (False, {"deflate": False}),
    "sparse, deflated": (False, {}),
    "countsketch, plain": (False, {"kind": "countsketch", "deflate": False}),
    "rows, with control": (True, {}),
}


def scaling_job(name, count):
    by_rows, options = SCALING[name]
    fit = Fit.named("logistic", int(count))
    jax.block_until_ready(jax.numpy.zeros(1) + 1)
    before, problem = peak_gigabytes(), fit.problem(by_rows)
    set_up, draw = seconds(lambda: jb.sketch(problem, SIZE, **options).draw(0))
    both = jax.value_and_grad(draw.potential)
    value = seconds(lambda: both(fit.truth))[1][0]
    assert abs(value / problem.potential(fit.truth) - 1) < 5 * (2 / SIZE) ** 0.5
    return set_up, seconds(lambda: both(fit.truth))[0], peak_gigabytes() - before


def sketch_scaling():
    print(f"N = {SIZE}: set-up and one draw, then a warm potential with its gradient\n")
    rows = []
    for name in SCALING:
        for count in (2_500_000, 10**7):
            set_up, call, peak = in_fresh_process(__name__, "scaling_job", name, count)
            rows.append([name, f"{count:.2g}", f"{set_up:.1f}", f"{call:.2g}", f"{peak:.2f}"])
    print_table(["sketch", "J", "set-up s", "gradient s", "peak GB beyond the data"], rows)


def sampling_job(name, side):
    fit = Fit.named(name, 10**6)
    build, problem = seconds(lambda: fit.problem(by_rows=True))
    set_up, target = seconds(
        lambda: jb.sketch(problem, SIZE).draw(0) if side == "sketch" else problem
    )
    time, samples = seconds(lambda: jb.sample(target, key=0))
    assert samples.converged
    draws, ess = samples.draws["u"], samples.ess["u"]
    distance = jb.hellinger(problem, target).distance if side == "sketch" else 0
    mean, error = draws.mean(axis=(0, 1)), draws.std(axis=(0, 1)) / np.sqrt(ess)
    return build + set_up + time, ess.min(), distance, mean.tolist(), error.tolist()


def sketch_sampling():
    print(f"NUTS at its defaults on a million data, N = {SIZE}, cold, set-up included\n")
    rows = []
    for name in ("logistic",):
        ours, full = (
            in_fresh_process(__name__, "sampling_job", name, s) for s in ("sketch", "full")
        )
        assert np.all(np.abs(np.subtract(ours[3], full[3])) < 4.5 * np.hypot(ours[4], full[4]))
        cells = [f"{side[0]:.1f} s, ESS {side[1]:.0f}" for side in (ours, full)]
        rows.append([name, *cells, f"{full[0] / ours[0]:.3g}", f"{ours[2]:.1e}"])
    print_table(["model", "sketched", "full", "ratio", "Hellinger distance"], rows)


if __name__ == "__main__":
    job = {"scaling_job": scaling_job, "sampling_job": sampling_job}[sys.argv[1]]
    print(json.dumps(job(*sys.argv[2:])))
