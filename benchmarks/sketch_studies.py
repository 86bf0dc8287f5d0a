"""A whole Gaussian-sketch study in a fresh process, beside one written directly."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, special, stats

import jaxbip as jb

from .fits import PRIOR_SD, SD, Fit
from .timing import in_fresh_process, print_table, seconds

SIZES, REALISATIONS, POINTS, DATA = (32, 64, 128, 256), 128, 1024, 20_000


def ours(fit):
    problem = fit.problem()
    study = jb.convergence_study(
        problem,
        lambda n: jb.sketch(problem, n, "gaussian"),
        SIZES,
        key=0,
        realisations=REALISATIONS,
    )
    return study.sample.distance.tolist()


def direct(fit, backend):
    """Deflate at the MAP, evaluate the residuals once at Laplace points, then draw and multiply."""

    def stacked(w):
        u = fit.truth * jnp.exp(PRIOR_SD * w)
        return jnp.concatenate([(fit.y - fit.curve(u, fit.x)) / SD, w])

    size = len(fit.truth)
    mode = optimize.least_squares(jax.jit(stacked), np.zeros(size), jax.jit(jax.jacfwd(stacked)))
    basis = np.linalg.qr(np.column_stack([mode.fun, mode.jac])[:DATA])[0]
    normals = special.ndtri(stats.qmc.Sobol(size, rng=0).random(POINTS))
    white = mode.x + normals @ np.linalg.cholesky(np.linalg.inv(mode.jac.T @ mode.jac)).T
    residuals = fit.residuals(fit.truth * np.exp(PRIOR_SD * white), np)
    log_exact = (np.sum(normals**2 - white**2, axis=1) - np.sum(residuals**2, axis=0)) / 2
    rest = residuals - basis @ (basis.T @ residuals)
    generator, keys = np.random.default_rng(0), jax.random.split(jax.random.key(0), REALISATIONS)

    def with_numpy(n):
        return np.array(
            [np.mean((generator.standard_normal((n, DATA)) @ rest) ** 2, 0) for _ in keys]
        )

    def with_jax(n):
        def one(key, rest=jnp.asarray(rest)):  # noqa: B008
            return jnp.mean((jax.random.normal(key, (n, DATA)) @ rest) ** 2, axis=0)

        return np.asarray(jax.lax.map(one, keys))

    distances = []
    for n in SIZES:
        errors = ({"NumPy": with_numpy, "JAX": with_jax}[backend](n) - np.sum(rest**2, axis=0)) / 2
        gaps = (
            special.softmax(log_exact - errors, axis=1) ** 0.5 - special.softmax(log_exact) ** 0.5
        )
        distances.append(float(np.sqrt(np.mean(np.sum(gaps**2, axis=1)) / 2)))
    return distances


def sketch_studies():
    print(f"Gaussian studies, J = {DATA}, N = {SIZES}, {REALISATIONS} realisations, cold\n")
    rows = []
    for name in ("logistic", "network"):
        time, distances = in_fresh_process(__name__, name, "jaxbip")
        peers = [in_fresh_process(__name__, name, backend) for backend in ("NumPy", "JAX")]
        for _, theirs in peers:
            np.testing.assert_allclose(theirs, distances, rtol=0.5, err_msg=name)
        rows.append([name, f"{time:.1f}", *(f"{peer / time:.2g}" for peer, _ in peers)])
    print_table(["model", "seconds", "NumPy", "plain JAX"], rows)


if __name__ == "__main__":
    chosen, side = Fit.named(sys.argv[1], DATA), sys.argv[2]
    print(json.dumps(seconds(lambda: ours(chosen) if side == "jaxbip" else direct(chosen, side))))
