"""Run the named benchmarks, or all of them, and print Markdown tables."""

import argparse
import importlib
import os
import platform

import jax

# Whole runs come first: a child's peak memory starts from its parent's.
BENCHMARKS = {
    "whole": "whole_runs.whole_runs",
    "sketch-scaling": "sketch_large.sketch_scaling",
    "sketch-studies": "sketch_studies.sketch_studies",
    "sketch-sampling": "sketch_large.sketch_sampling",
    "lockstep": "lockstep.lockstep",
    "combined": "combined.combined",
    "stiff": "stiff.stiff",
    "boehm": "boehm_check.boehm_check",
    "boehm-study": "boehm_check.boehm_study",
    "batches": "potentials.batches",
    "single": "potentials.single_solves",
    "others": "entry_points.entry_points",
    "calls": "calls.calls",
    "sketch-batches": "sketch_batches.sketch_batches",
    "sketch-maps": "sketch_maps.sketch_maps",
    "darcy": "darcy.darcy_solves",
    "pcn": "field_sampling.pcn_steps",
    "designs": "simulators.designs",
    "delayed-acceptance": "simulators.delayed_acceptance",
    "ensembles": "ensembles.ensembles",
    "pseudo-marginal": "pseudo_marginal.pseudo_marginal",
    "particle-mcmc": "particle_mcmc.particle_mcmc",
    "population": "population.population",
    "darcy-posterior": "field_sampling.darcy_posterior",
    "aristoff-bangerth": "field_sampling.aristoff_bangerth",
    "amplitude": "hierarchy.amplitude",
    "sweeps": "hierarchy.sweeps",
    "nonlinear-hierarchy": "hierarchy.nonlinear",
    "bounds": "overheads.bounds",
    "checkpoints": "overheads.checkpoints",
    "scaling": "overheads.scaling",
    "repeats": "overheads.repeats",
    "accelerator": "accelerator.accelerator",
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
names = parser.parse_args().only
versions = f"Python {platform.python_version()}, jax {jax.__version__}"
print(f"{versions}, {os.cpu_count()} cores, device: {jax.devices()[0].device_kind}\n")
for name in names:
    module, function = BENCHMARKS[name].split(".")  # imported late, as only some need Numba
    getattr(importlib.import_module(f"benchmarks.{module}"), function)()
