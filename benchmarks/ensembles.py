"""Twenty unknowns and no derivatives: accuracy for each run of a simulator, against long NUTS.

The peer is ES-MDA from `iterative_ensemble_smoother`, which is left out if it cannot be imported.
"""

import importlib.util

import numpy as np

import jaxbip as jb

from .ensemble_models import MODELS, UNKNOWNS
from .timing import print_table, seconds

BUDGET, SMALL_BUDGET = 2000, 500
KEYS = 3
ASSIMILATIONS = 2, 4, 8  # the peer gets whichever of these turns out best
REFERENCE_DRAWS = 5000  # in each of four chains
EXACT_DRAWS = {"draws": 250, "warmup": 50}  # in each of four chains of delayed acceptance


def errors(draws, reference):
    """The largest error of a mean in posterior sds, and the largest relative error of an sd."""
    draws, sd = np.reshape(draws, (-1, UNKNOWNS)), reference.sd["u"]
    shifts = (draws.mean(axis=0) - reference.mean["u"]) / sd
    return np.abs(shifts).max(), np.abs(draws.std(axis=0) / sd - 1).max()


def es_mda(model, assimilations, seed):
    from iterative_ensemble_smoother import ESMDA

    generator, data = np.random.default_rng(seed), model.data
    smoother = ESMDA(np.full(len(data), model.sd**2), data, assimilations, generator)
    white = generator.standard_normal((UNKNOWNS, BUDGET // assimilations))
    for _ in range(assimilations):
        outputs = np.transpose([model.simulate(u, np) for u in model.to_u(white.T)])
        smoother.prepare_assimilation(Y=outputs, truncation=1.0)
        white = smoother.assimilate_batch(X=white)
    return model.to_u(white.T)


def routes(model):
    """Each route's name, its runs, and the time and the draws of each of its tries."""
    for budget in (SMALL_BUDGET, BUDGET):
        problems = [model.problem() for _ in range(KEYS)]
        tries = [
            seconds(lambda p=p, key=key, n=budget: jb.ensemble_kalman(p, key=key, runs=n))
            for key, p in enumerate(problems)
        ]
        runs = max(problem.forward.runs for problem in problems)
        assert runs <= budget
        yield "ensemble_kalman", runs, [(time, result.draws["u"]) for time, result in tries]

    problem, (time, ensemble) = problems[0], tries[0]
    more, exact = seconds(
        lambda: jb.sample(
            jb.emulate(problem, ensemble), key=0, method="delayed-acceptance", **EXACT_DRAWS
        )
    )
    name = f"then delayed acceptance (ESS {exact.ess['u'].min():.0f})"
    yield name, problem.forward.runs, [(time + more, exact.draws["u"])]

    if importlib.util.find_spec("iterative_ensemble_smoother"):
        for n in ASSIMILATIONS:
            tries = [seconds(lambda n=n, key=key: es_mda(model, n, key)) for key in range(KEYS)]
            yield f"ES-MDA, {n} rounds", BUDGET, tries


def ensembles():
    print(f"the worst of {UNKNOWNS} unknowns; the median (and the worst) of {KEYS} keys")
    print("overhead is the least time, less that of the simulator's runs\n")
    rows, summaries = [], []
    for name, model in MODELS.items():
        smooth = model.problem(black_box=False)
        reference = jb.sample(smooth, key=0, method="nuts", draws=REFERENCE_DRAWS)
        u = reference.draws["u"][0, :500]
        run = seconds(lambda u=u, model=model: [model.simulate(x, np) for x in u])[0] / len(u)
        ours, theirs = [], []
        for route, runs, tries in routes(model):
            found = np.array([errors(draws, reference) for _, draws in tries])
            (mean, sd), (worst_mean, worst_sd) = np.median(found, axis=0), found.max(axis=0)
            overhead = max(0, min(time for time, _ in tries) - runs * run)
            cells = f"{mean:.2f} ({worst_mean:.2f})", f"{sd:.0%} ({worst_sd:.0%})"
            row = [name, route, runs, *cells, f"{overhead:.1f}"]
            (theirs if route.startswith("ES-MDA") else ours).append((max(mean, sd), row))
        rows += [row for _, row in ours + sorted(theirs)[:1]]

        inversion = jb.ensemble_kalman(model.problem(), key=0, runs=BUDGET, method="inversion")
        gap = np.abs((inversion.u - jb.map_estimate(smooth).u) / reference.sd["u"]).max()
        spread = jb.emulate(model.problem(), SMALL_BUDGET).spread()
        ess = reference.ess["u"].min()
        summaries.append([name, f"{ess:.0f}", inversion.runs, f"{gap:.1g}", f"{spread:.2g}"])
    print_table(["simulator", "route", "runs", "mean, in sds", "sd", "overhead s"], rows)
    header = ["simulator", "reference's ESS", "inversion's runs", "from the MAP, in sds"]
    print_table([*header, f"spread of emulate, {SMALL_BUDGET} runs"], summaries)
