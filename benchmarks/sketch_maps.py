"""256 sketched MAP estimates, beside a loop of SciPy over jitted gradients."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

import jaxbip as jb

from .fits import Fit
from .timing import print_table, race

COUNT, PEER_COUNT = 256, 32  # the loop's time is scaled up from its first estimates


OPTIONS = {"L-BFGS-B": {"ftol": 1e-13, "gtol": 1e-4}, "BFGS": {"gtol": 1e-3}}


def scipy_loop(random, method, start):
    """In white coordinates, on a gradient that is compiled once."""
    prior, options = random.exact.prior, OPTIONS[method]
    draw = jax.jit(lambda m: random.draw(jax.random.fold_in(jax.random.key(0), m)))
    structure = jax.tree.structure(draw(0))

    @jax.jit
    @jax.value_and_grad
    def energy(w, leaves):
        return -structure.unflatten(leaves).log_density(prior.to_u(w))

    def objective(w, leaves):
        value, gradient = energy(w, leaves)
        return float(value), np.asarray(gradient)

    def fit(m):
        leaves = jax.tree.leaves(draw(m))
        return optimize.minimize(objective, start, (leaves,), method, True, options=options).x

    return lambda: jax.vmap(prior.to_u)(jnp.array([fit(m) for m in range(PEER_COUNT)]))


def row(name, random):
    def ours():
        estimates = jb.map_estimates(random, key=0, realisations=COUNT)
        assert estimates.converged.all()
        return estimates.u

    mode = np.asarray(random.exact.prior.to_white(jb.map_estimate(random.exact).u))
    cold, warm, answer = race({"jaxbip": ours}, rounds=3)["jaxbip"]
    methods, ratios = list(OPTIONS)[len(mode) > 8 :], []  # L-BFGS-B needs minutes on many unknowns
    for start in (0 * mode, mode):
        results = race({method: scipy_loop(random, method, start) for method in methods}, rounds=1)
        _, time, theirs = min(results.values(), key=lambda result: result[1])
        agree = np.isclose(answer[:PEER_COUNT], theirs, atol=2e-3, rtol=1e-4).all(axis=1)
        assert agree.mean() > 0.9, name  # from afar, a descent may end in another basin
        ratios.append(f"{time * COUNT / PEER_COUNT / warm:.3g}")
    return [name, f"{cold:.1f}", f"{1e3 * warm:.3g}", *ratios]


def sketch_maps():
    print(f"{COUNT} MAP estimates; ratios are the faster SciPy method / jaxbip, warm\n")
    decay, logistic, peak = (Fit.named(name, 20_000) for name in ("decay*", "logistic", "peak"))
    blur, large = jb.problems.deconvolution_1d(), Fit.named("logistic", 10**6).problem(by_rows=True)
    randoms = {
        "decay*, J = 20000, plain, N = 128": jb.sketch(decay.problem(), 128, deflate=False),
        "logistic, J = 20000, plain, N = 128": jb.sketch(logistic.problem(), 128, deflate=False),
        "peak, J = 20000, plain, N = 16": jb.sketch(peak.problem(), 16, deflate=False),
        "peak, J = 20000, deflated, N = 16": jb.sketch(peak.problem(), 16),
        "logistic, J = 1e6 by rows, plain, N = 1000": jb.sketch(large, 1000, deflate=False),
        "1-D deconvolution, 64 unknowns, plain, N = 128": jb.sketch(blur, 128, deflate=False),
    }
    header = ["problem", "cold s", "warm ms", "from the prior's centre", "from the exact MAP"]
    print_table(header, [row(*item) for item in randoms.items()])
