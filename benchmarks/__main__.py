"""Run the named benchmarks, or all of them, and print Markdown tables."""

import argparse
import os
import platform

import jax

from .darcy import darcy_solves
from .entry_points import entry_points
from .field_sampling import aristoff_bangerth, darcy_posterior, pcn_steps
from .lynx_hare import sampling
from .potentials import batches, single_solves
from .pseudo_marginal import pseudo_marginal
from .simulators import delayed_acceptance, designs
from .sketch_batches import sketch_batches
from .sketch_large import sketch_sampling, sketch_scaling
from .sketch_maps import sketch_maps
from .sketch_studies import sketch_studies
from .whole_runs import whole_runs

# Whole runs come first: a child's peak memory starts from its parent's.
BENCHMARKS = {
    "whole": whole_runs,
    "sketch-scaling": sketch_scaling,
    "sketch-studies": sketch_studies,
    "sketch-sampling": sketch_sampling,
    "sampling": sampling,
    "batches": batches,
    "single": single_solves,
    "others": entry_points,
    "sketch-batches": sketch_batches,
    "sketch-maps": sketch_maps,
    "darcy": darcy_solves,
    "pcn": pcn_steps,
    "designs": designs,
    "delayed-acceptance": delayed_acceptance,
    "pseudo-marginal": pseudo_marginal,
    "darcy-posterior": darcy_posterior,
    "aristoff-bangerth": aristoff_bangerth,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
names = parser.parse_args().only
versions = f"Python {platform.python_version()}, jax {jax.__version__}"
print(f"{versions}, {os.cpu_count()} cores, device: {jax.devices()[0].device_kind}\n")
for name in names:
    BENCHMARKS[name]()
