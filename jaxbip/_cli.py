"""The `jaxbip` command."""

import argparse
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from . import problems
from ._approximate.randomise_solver import randomise_solver
from ._forward.methods import METHODS, as_method
from ._study.convergence import convergence_study

_STUDIES = {
    "fitzhugh-nagumo": (problems.fitzhugh_nagumo, (100, 200, 400, 800, 1600)),
    "lorenz63": (problems.lorenz63, (40, 80, 160, 320, 640)),
    "lotka-volterra": (problems.lotka_volterra, (20, 40, 80, 160, 320)),
    "sir": (problems.sir, (10, 20, 40, 80, 160)),
}


_MORE_STEPS = {1: 16, 2: 4}  # by the order of the method; the sizes above suit order four


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="jaxbip", description="Bayesian inverse problems with random forward models."
    )
    parser.add_argument("--version", action="version", version=version("jaxbip"))
    study = parser.add_subparsers(dest="command", required=True).add_parser(
        "study",
        help="measure how a randomised ODE solver's posteriors converge",
        description="Print and plot Hellinger distances from the exact posterior, and their rates.",
    )
    study.add_argument("problem", choices=_STUDIES)
    study.add_argument("--method", choices=METHODS, default="rk4", help="default: rk4")
    study.add_argument("--order", type=float, help="order p of the noise (default: the method's)")
    study.add_argument("--scale", type=float, help="scale of the noise (default: calibrated)")
    study.add_argument("--sizes", type=int, nargs="+", metavar="N", help="numbers of steps")
    study.add_argument("--realisations", type=int, default=512, help="per size (default: 512)")
    study.add_argument("--seed", type=int, default=0, help="of the solver's noise (default: 0)")
    study.add_argument("--plot", type=Path, metavar="FILE", help="default: PROBLEM-study.png")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(argv)
    path = options.plot or Path(f"{options.problem}-study.png")
    if not path.parent.is_dir() or path.suffix.lower() not in (".png", ".pdf", ".svg"):
        parser.error(
            f"--plot must be a .png, .pdf or .svg file in a folder that exists, got {path}"
        )
    try:
        _study(options, path)
    except (ValueError, RuntimeError, OSError) as error:
        parser.exit(1, f"jaxbip: error: {error}\n")


def _study(options: argparse.Namespace, path: Path) -> None:
    build, sizes = _STUDIES[options.problem]
    problem = build()
    study = convergence_study(
        problem,
        lambda steps: randomise_solver(
            problem, steps, options.method, order=options.order, scale=options.scale
        ),
        options.sizes
        or [size * _MORE_STEPS.get(as_method(options.method).order, 1) for size in sizes],
        key=options.seed,
        realisations=options.realisations,
    )
    print(study, flush=True)

    from matplotlib.figure import Figure  # loaded late, so that --help is quick

    figure = Figure(figsize=(6.4, 4.6), layout="constrained")
    title = f"{options.problem}, randomised {options.method}"
    study.plot(figure.subplots()).set(title=title, xlabel="steps N")
    figure.savefig(path, dpi=150)
    print(f"plot written to {path}")
