"""Hamiltonian Monte Carlo on all the unknowns of a population, in transported coordinates.

Every move passes a Metropolis test on the problem's own density. So the prior and the noise may
couple the subjects in any way, and only the speed relies on their independence.
"""

import functools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from scipy import special
from tqdm import tqdm

from .._core.functions import value_at
from .._core.inputs import PyTree, host_generator
from .._core.module import replaced
from .._hierarchy.counts import CountBlock
from .._problem.forward import FrozenGrid
from .._problem.gaussian_noise import GaussianNoise
from .._runtime.batch import map_rows
from .._runtime.checkpoint import Arrays
from .._runtime.progress import progress_bar
from .._runtime.resources import power_of_two_above
from .._sample.checks import MOST_UNSOLVED, NOTABLE_SHARE
from .._sample.diagnostics import SEGMENT, in_turns
from .._sample.lane_tuning import Adaptation
from .._sample.lanes import Lanes, Position, Segment, Tuning, lanes_per_chain
from .._sample.sampler import CHAIN_OPTIONS, Job, Problem, Sampler
from .._sample.samples import Samples
from .edges import Edges
from .fit import Fit, fit_of
from .joint import Layout, abstract
from .lanes import Metric, Target, run_segment
from .solvers import Choice

_MOST_SHARED = 64  # unknowns; set-up takes differences in every pair of them
_MOST_OWN = 32  # effects of a subject, whose factorisation is written out
_FEWEST_LANES = 16  # a segment of fewer would say too little to adapt on
_MOST_TILE = 8  # lanes in a call on a CPU, which fill a vector
_TILE_SUBJECTS = 512  # in the lanes of a call; the states of many more leave the cache
_USUAL_ACCEPTANCE = 0.9  # as for other lanes; the subject with the sharpest curvature sets the step
_PILOT_DRAWS = 512  # from Laplace's approximation, for the first solver
_WIDENING = 1.3  # of the edges for which a solver is chosen, as a longer run reaches farther
_CHECKED_DRAWS = 24  # at which a solver's error is measured; each is a solve of every subject
_SLACK_ON_DRAWS = 3  # times the allowed error, so that noise in its estimate repeats no run
_MOST_SOLVERS = 7  # that are tried in turn: some grids, and then the adaptive solver
_MOST_CUTS = 3  # of the step for divergences; those that remain come from a wall, not a curvature
_SPARE_ENERGY = 10  # a start may lie this far above its centre, plus twice a Gaussian's mean excess
_MOST_HALVINGS = 30  # they bring a start within 1e-9 standard deviations of its centre
_KEY_STREAM = 1  # of the lanes' keys, apart from that of the starts


class PopulationSampler(Sampler):
    """The method that `sample` prefers for a plain or hierarchical problem with a `Population`."""

    options = (*CHAIN_OPTIONS, "checkpoint", "progress")

    @property
    def name(self) -> str:
        return "population"

    def target(self, problem: Problem) -> Problem:
        return problem

    def suits(self, problem: Any) -> bool:
        plain, layout = abstract(problem), Layout.of(problem)
        return (
            0 < layout.shared <= _MOST_SHARED
            and 0 < layout.own <= _MOST_OWN
            and plain.likelihood.traits.gradient
            and eqx.filter_eval_shape(_has_terms_by_row, plain, np.zeros(plain.prior.dimension))
            and not any(isinstance(block, CountBlock) for block in problem.prior.blocks.values())
        )

    def run(self, job: Job) -> Samples:
        fit = fit_of(job.problem)
        target = Target.of(fit.solvers.joint, fit.modes)
        # Stored positions mean nothing without their transports, which may differ by machine.
        own = job.checkpoint.pinned("transports", (target.transports, target.sites))
        target, metric = Target(target.joint, *own), Metric.of(fit.modes)
        modes = np.arange(_PILOT_DRAWS) % metric.count
        labels, v = _laplace_draws(fit, metric, modes, np.random.default_rng(0))
        typical, features = map_rows(Target.white, target, (labels, v))
        edges = Edges.of(fit.layout, labels, v, features)
        for number in range(_MOST_SOLVERS):
            choose = functools.partial(_solver_for, fit, target, typical, edges, number)
            choice = job.checkpoint.remembered(f"solver-{number}", choose)
            joint = fit.solvers.on(choice if isinstance(choice, float) else FrozenGrid(*choice))
            with progress_bar(job.chains * job.draws, "sampling", job.progress) as bar:
                run = _Run(job, fit, Target(joint, *own), f"population-{number}", bar)
                if (samples := run.samples(metric)) is not None:
                    return samples
            typical, edges = run.typical, edges.joined(fit.layout, run.edges)
        raise RuntimeError("no solver proved accurate on the draws; tighten the Population's rtol")


def tile_for(subjects: int) -> int:
    """Return how many lanes a CPU runs in one call."""
    return min(_MOST_TILE, power_of_two_above(math.ceil(_TILE_SUBJECTS / subjects)))


def _has_terms_by_row(plain: Any, w: jax.Array) -> bool:
    """Say whether the noise's misfit is a sum over the rows of the table."""
    observations, u = plain.likelihood.observations, plain.prior.to_u(w)
    if isinstance(noise := observations.noise, GaussianNoise):
        scale = jnp.asarray(value_at(noise.value, u))
        return not (observations.is_complex or noise.is_dense(scale, observations.values.size))
    rows = plain.forward.rows[0].shape
    return observations.log_densities(plain.forward.data, u).shape[: len(rows)] == rows


def _solver_for(fit: Fit, target: Target, typical: np.ndarray, edges: Edges, failed: int) -> Choice:
    return fit.solvers.cheapest(_some(typical), _white_edges(target, edges, _WIDENING), failed)


def _laplace_draws(
    fit: Fit, metric: Metric, modes: np.ndarray, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Labels and v in each of these modes, with each ambiguous subject in either of its own."""
    labels = np.zeros((len(modes), 1 + fit.layout.subjects), np.int32)
    labels[:, 0] = modes
    for row in labels:
        places = 1 + np.array(fit.modes[row[0]].ambiguous, int)
        row[places] = generator.integers(2, size=len(places))
    normals = generator.standard_normal((len(modes), metric.dimension))
    return labels, np.array([metric.from_local(*each) for each in zip(labels[:, 0], normals)])


def _white_edges(target: Target, edges: Edges, widening: float = 1.0) -> np.ndarray:
    centres = np.zeros_like(edges.points)
    centres[:, : target.joint.layout.shared] = target.transports.shared[edges.labels[:, 0], 0]
    points = centres + widening * (edges.points - centres)
    return map_rows(Target.white, target, (edges.labels, points))[0]


def _some(points: np.ndarray) -> np.ndarray:
    return points[np.linspace(0, len(points) - 1, min(len(points), _CHECKED_DRAWS)).astype(int)]


class _Run:
    """The lanes on one solver. Lane i belongs to the chain i // `group`.

    Attributes:
        typical, edges: white draws, and the edges of all draws, from the last stage that ran.
    """

    typical: np.ndarray
    edges: Edges

    def __init__(self, job: Job, fit: Fit, target: Target, name: str, bar: tqdm):
        self.job, self.fit, self.target, self.name, self.bar = job, fit, target, name, bar
        self.mapping = replaced(target, joint=fit.solvers.joint)  # one program serves all solvers
        room = lanes_per_chain(job.chains, job.draws, job.dimension)
        group = max(math.ceil(_FEWEST_LANES / job.chains), room)
        self.group = int(job.checkpoint.pinned(name, group))
        shape = job.chains * self.group, 2
        keys = host_generator(job.key, _KEY_STREAM).integers(2**32, size=shape, dtype=np.uint32)
        self.lanes = Lanes(target, keys, tile_for(fit.layout.subjects), run_segment)

    def samples(self, metric: Any) -> Samples | None:
        """Warm up and draw. Return None as soon as the solver proves too coarse."""
        job, recorder, checkpoint = self.job, self.job.recorder, self.job.checkpoint
        tuning = Tuning(metric, *Adaptation.first_steps(metric.dimension))
        start = self._starts(metric), tuning, 0
        (record,) = checkpoint.resumed(f"{self.name}-warmup", 1, self._warm_up, start)
        positions, self.tuning, self.rounds = checkpoint.state
        self.typical, self.edges = record["typical"], _edges_in(record)
        if record["is_walled"] or not self._is_accurate():
            return None
        state, transitions = (positions, recorder.start(None, checkpoint)), job.draws * job.thin
        acceptance, counts = np.zeros(job.chains), np.zeros(3)
        blocks = checkpoint.resumed(self.name, job.draws, self._block, state, loaded=self._check)
        for record in blocks:
            self.edges = self.edges.joined(self.fit.layout, _edges_in(record))
            acceptance, counts = acceptance + record["acceptance"], counts + record["counts"]
            recorder.absorb({name: x for name, x in record.items() if name not in Edges._fields})
            if counts[2] > MOST_UNSOLVED * job.chains * transitions:
                return None
        self.typical = recorder.spot_checks
        if not self._is_accurate():
            return None
        return job.recorded(
            checkpoint.state[1],
            acceptance=acceptance / transitions,
            step_size=float(self.tuning.step_size),
            divergences=round(counts[0]),
            failures=round(counts[1]),
            evaluations=job.chains * transitions * int(self.tuning.steps),
            lanes=self.group,
            modes=len(self.fit.modes),
            starts=self.fit.starts,
        )

    def _check(self, _: PyTree) -> None:
        self.job.recorder.check(self.job.checkpoint)

    def _starts(self, metric: Metric) -> Position:
        """A chain's lanes start in one mode, so that R-hat shows it if jumps between them fail."""
        job, shares = self.job, special.softmax(metric.frames.log_weights)
        modes = np.arange(job.chains) % np.sum(shares >= NOTABLE_SHARE)
        labels, v = _laplace_draws(self.fit, metric, modes, host_generator(job.key))
        centres = np.pad(metric.frames.centres[labels[:, 0]], [(0, 0), (0, len(metric.scales))])
        for _ in range(_MOST_HALVINGS):
            both = np.vstack([labels, labels]), np.vstack([v, centres])
            own, lowest = np.split(self.target.joint.energies(self._white(*both)[0]), 2)
            if (plausible := own < lowest + _SPARE_ENERGY + v.shape[1]).all():
                break
            v = np.where(plausible[:, None], v, (v + centres) / 2)
        return Position(*(np.repeat(x, self.group, axis=0) for x in (labels, v, 0 * own)))

    def _warm_up(self, _: int, state: PyTree) -> tuple[int, Arrays, PyTree]:
        job, (ends, tuning, rounds) = self.job, state
        adaptation = Adaptation(tuning, job.target_acceptance or _USUAL_ACCEPTANCE, few_lanes=True)
        positions, labels, v = self.lanes.on_device(ends), ends.label, ends.point
        cuts, is_walled = 0, False
        for rounds in range(1, 1 + math.ceil(job.warmup / SEGMENT)):
            positions, parts = self.lanes.advance(positions, adaptation.tuning, rounds)
            segment: Segment = self.lanes.on_host(parts)
            labels, v = _rows(segment.labels), _rows(segment.points)
            if is_walled := bool(self._divergences(segment)[2]):
                break
            cuts += bool(segment.divergences.any()) and rounds > 1
            seen = segment.divergences * (cuts <= _MOST_CUTS)
            watched = segment._replace(labels=segment.labels[..., 0], divergences=seen)
            if adaptation.update(watched).settled:
                break
        w, features = self._white(labels, v)
        record = {"typical": _some(w), "is_walled": np.array(is_walled)}
        record |= Edges.of(self.fit.layout, labels, v, features)._asdict()
        return 1, record, (self.lanes.on_host(positions), adaptation.tuning, rounds)

    def _block(self, first: int, state: PyTree) -> tuple[int, Arrays, PyTree]:
        """Run the segment that holds draw number `first` of each chain."""
        job, length = self.job, self.group * SEGMENT
        number, skipped = divmod(first, length)
        count = min(length - skipped, job.draws - first)
        ends, parts = self.lanes.advance(
            self.lanes.on_device(state[0]), self.tuning, self.rounds + 1 + number, job.thin
        )
        segment = self.lanes.on_host(parts)
        labels, v, acceptance, divergences = (
            in_turns(x, self.group)[:, skipped : skipped + count] for x in segment[:4]
        )
        w, features = self._white(_rows(labels), _rows(v))
        record, moments = job.recorder.digest(w.reshape(v.shape), first, state[1])
        record |= Edges.of(self.fit.layout, _rows(labels), _rows(v), features)._asdict()
        counts = self._divergences(segment) * divergences.sum() / max(1, segment.divergences.sum())
        record |= {"acceptance": acceptance.sum(axis=1), "counts": counts}
        self.bar.update(job.chains * (first + count) - self.bar.n)
        # A longer run repeats a segment that this one cut short, from the same positions.
        positions = self.lanes.on_host(ends) if skipped + count == length else state[0]
        return count, record, (positions, moments)

    def _white(self, labels: np.ndarray, v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return map_rows(Target.white, self.mapping, (labels, v))

    def _is_accurate(self) -> bool:
        edges = _white_edges(self.mapping, self.edges)
        return self.fit.solvers.test(_some(self.typical), edges, _SLACK_ON_DRAWS)(self.target.joint)

    def _divergences(self, segment: Segment) -> np.ndarray:
        """Count all, those at which the model failed, and those that the solver caused.

        Each lane's last divergence stands for all of its own.
        """
        counts = segment.divergences.sum(axis=1)
        if not counts.any():
            return np.zeros(3)
        joint, points = self.target.joint, self._white(*segment.diverged_at)[0][counts > 0]
        typical = self._white(segment.labels[:, -1], segment.points[:, -1])[0]
        failed = ~np.isfinite(joint.energies(points))
        faults = self.fit.solvers.faults(joint, points, _some(typical))
        return np.array([np.ones(len(points)), failed, faults]) @ counts[counts > 0]


def _edges_in(record: Arrays) -> Edges:
    return Edges(*(record[name] for name in Edges._fields))


def _rows(draws: np.ndarray) -> np.ndarray:
    return draws.reshape(-1, draws.shape[-1])
