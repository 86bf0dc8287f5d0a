"""Bayesian inverse problems with random forward models and likelihoods."""

import importlib
import os
from typing import Any

import jax

# In float32, rounding hides the convergence of a high-order solver.
if "JAX_ENABLE_X64" not in os.environ:
    jax.config.update("jax_enable_x64", True)

from . import kernels, problems
from ._approximate.emulator.emulate import emulate
from ._approximate.emulator.emulator import Emulator, LeaveOneOut
from ._approximate.filter.paths import FilteredPaths
from ._approximate.filter.problem import ParticleFilter, particle_filter
from ._approximate.mesh import randomise_mesh
from ._approximate.sketch.sketch import SketchedProblem, sketch
from ._approximate.solver.randomise import Paths, RandomisedSolver, randomise_solver
from ._combine.combine import combine
from ._core.settings import export as _export
from ._distance.hellinger import hellinger
from ._distance.result import Distance
from ._ensemble.kalman import EnsembleKalman, ensemble_kalman
from ._forward.black_box.model import BlackBox
from ._forward.black_box.workers import Unreachable
from ._forward.linear import Linear
from ._forward.ode.dynamics import Chattering
from ._forward.ode.model import ODE
from ._forward.ode.system import Event
from ._forward.pde.darcy import Darcy
from ._forward.pde.smoothing import Heat, Helmholtz
from ._forward.rows import RowModel, SourceModel
from ._forward.stochastic.markov import MarkovModel
from ._forward.stochastic.sde import SDE
from ._hierarchy.diffusion import DiffusionLimit, LemmaTerms
from ._hierarchy.evidence import HyperPosterior
from ._hierarchy.hierarchical import Hierarchical
from ._load import load
from ._modes.laplace import Laplace, laplace
from ._modes.map_estimate import MapEstimate, map_estimate, map_estimates
from ._modes.search import TooManyModes, find_modes
from ._population.population import Population
from ._priors.fields import KarhunenLoeveField
from ._priors.prior import Prior
from ._priors.product import ProductPrior
from ._priors.series_fields import GaussianField, SeriesField
from ._problem.forward import ForwardModel, OutOfSteps, Traits
from ._problem.gaussian_noise import GaussianNoise
from ._problem.law import Law
from ._problem.likelihood import Likelihood
from ._problem.modes import Modes
from ._problem.problem import InverseProblem
from ._problem.random_problem import RandomProblem
from ._runtime.results import Result
from ._sample.each import SampleBatch, sample_each
from ._sample.predictive import predictive
from ._sample.reweight import Reweighted, reweight
from ._sample.sample import sample
from ._sample.samples import Samples
from ._study.choice import SizeChoice, Trial, choose_size
from ._study.convergence import convergence_study
from ._study.curve import Curve
from ._study.map_errors import MapErrors
from ._study.results import Study
from ._study.stability import stability_study
from ._study.theory.analyse import analyse
from ._study.theory.bounds import ErrorAnalysis
from ._study.theory.findings import Finding, HypothesisReport
from ._study.theory.hypotheses import check_hypotheses
from ._study.theory.norms import Bound, Magnitude
from ._study.theory.shifts import Shift, Shifts

__all__ = [
    "ODE",
    "SDE",
    "BlackBox",
    "Bound",
    "Chattering",
    "Curve",
    "Darcy",
    "DiffusionLimit",
    "Distance",
    "Emulator",
    "EnsembleKalman",
    "ErrorAnalysis",
    "Event",
    "FilteredPaths",
    "Finding",
    "ForwardModel",
    "GaussianField",
    "GaussianNoise",
    "Heat",
    "Helmholtz",
    "Hierarchical",
    "HyperPosterior",
    "HypothesisReport",
    "InverseProblem",
    "KarhunenLoeveField",
    "Laplace",
    "Law",
    "LeaveOneOut",
    "LemmaTerms",
    "Likelihood",
    "Linear",
    "Magnitude",
    "MapErrors",
    "MapEstimate",
    "MarkovModel",
    "Modes",
    "OutOfSteps",
    "ParticleFilter",
    "Paths",
    "Population",
    "Prior",
    "ProductPrior",
    "RandomProblem",
    "RandomisedSolver",
    "Result",
    "Reweighted",
    "RowModel",
    "SampleBatch",
    "Samples",
    "SeriesField",
    "Shift",
    "Shifts",
    "SizeChoice",
    "SketchedProblem",
    "SourceModel",
    "Study",
    "TooManyModes",
    "Traits",
    "Trial",
    "Unreachable",
    "analyse",
    "check_hypotheses",
    "choose_size",
    "combine",
    "convergence_study",
    "emulate",
    "ensemble_kalman",
    "find_modes",
    "hellinger",
    "kernels",
    "laplace",
    "load",
    "map_estimate",
    "map_estimates",
    "particle_filter",
    "predictive",
    "problems",
    "randomise_mesh",
    "randomise_solver",
    "reweight",
    "sample",
    "sample_each",
    "sketch",
    "stability_study",
]
_export(globals())


def __getattr__(name: str) -> Any:
    if name == "plot":  # Matplotlib loads only on use
        return importlib.import_module(".plot", __name__)
    raise AttributeError(f"module 'jaxbip' has no attribute {name!r}")
