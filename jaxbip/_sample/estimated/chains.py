"""The sampler for a likelihood that is only estimated: lanes of pseudo-marginal chains."""

import dataclasses
import math
from typing import Any

import numpy as np

from ..._core.inputs import PyTree, host_generator
from ..._modes.search import check_concrete
from ..diagnostics import SEGMENT, in_turns
from ..kernels.pseudo_marginal import PseudoMarginal
from ..lanes import lanes_per_chain
from ..sampler import Job, Problem, Sampler
from ..samples import Samples
from .moves import Move, Walkers
from .pilot import pilot_of

_FEWEST_LANES = 32  # they share the host's work on a step; more would spend more on warm-up
_NUMBERS_PER_LANE = 256  # a usual count of particles, which sizes an accelerator's batch
_POOL = 256  # draws; with far fewer, the one point that is carried over would matter
_WARMUP_JUMPS = 8  # autocorrelation times, after which lanes with one start are independent


@dataclasses.dataclass(frozen=True)
class EstimatedChains(Sampler):
    """Chains that start from the pilot, and move by its proposal.

    If that fits well, they resample pools of draws from it. Otherwise each chain is a group of
    lanes, which take Metropolis steps.

    Attributes:
        realisations: in an estimate; by default the effort is tuned.
        refreshes_all: whether to draw all of them again for each proposal, in any case.
    """

    realisations: int | None = None
    refreshes_all: bool = False

    options = ("warmup", "thin", "checkpoint", "progress")
    usual_warmup, usual_thin = 1000, 2

    @classmethod
    def named(cls, method: Any) -> Sampler:
        """Return the sampler that a call's `method` stands for, on an estimated problem."""
        if isinstance(method, str) and method in ("auto", "pseudo-marginal"):
            return cls()
        if type(method) is PseudoMarginal and method.step_size is None:
            return cls(method.realisations, method.refresh == "all")
        raise ValueError(
            "a likelihood that is only estimated has no gradient and no modes, so method must be "
            f"'pseudo-marginal', or jb.kernels.PseudoMarginal without a step_size; got {method!r}"
        )

    @property
    def name(self) -> str:
        return "pseudo-marginal"

    def target(self, problem: Problem) -> Problem:
        check_concrete(problem)  # type: ignore[arg-type]
        return problem

    def run(self, job: Job) -> Samples:
        pilot = pilot_of(job.problem, self.realisations)
        move = dataclasses.replace(pilot.move, refreshed=1.0) if self.refreshes_all else pilot.move
        usual = lanes_per_chain(job.chains, job.draws, _NUMBERS_PER_LANE)
        group = max(usual, min(math.ceil(_FEWEST_LANES / job.chains), job.draws // SEGMENT))
        group = int(job.checkpoint.pinned("lanes", 1 if move.is_independent else group))
        block, length = (_pool, _POOL) if move.is_independent else (_segment, group * SEGMENT)
        effort = np.array([move.estimates.realisations, move.estimates.particles or 0, length])
        if not np.array_equal(job.checkpoint.pinned("effort", effort), effort):
            job.checkpoint.refuse("estimator", " (it needs another effort now)")
        warmup = min(job.warmup, math.ceil(_WARMUP_JUMPS / max(pilot.jump, 1 / (1 + job.warmup))))
        starts = host_generator(job.key).integers(len(pilot.walkers.points), size=job.chains)

        def step(first: int, state: PyTree) -> tuple[np.ndarray, PyTree]:
            number, skipped = divmod(first, length)
            generator, lanes = host_generator(job.key, 1 + number), state[0]
            for _ in range(0 if number else warmup):
                lanes = move(lanes, generator)[0]
            ends, points, counts = block(move, lanes, generator, job.thin)
            wanted = slice(skipped, job.draws - first + skipped)
            points, counts = (in_turns(x, group)[:, wanted] for x in (points, counts))
            # A longer run repeats a block that this one cut short, from the same lanes.
            is_whole = wanted.stop >= length
            return points, (ends if is_whole else state[0], state[1] + counts.sum(axis=1))

        start = pilot.walkers.take(np.repeat(starts, group)), np.zeros((job.chains, 2))
        samples = job.samples_in_blocks(step, start, name="lanes-draws")
        (accepted, failed), transitions = job.checkpoint.state[0][1].T, job.draws * job.thin
        return dataclasses.replace(
            samples,
            acceptance=accepted / transitions,
            step_size=np.full(job.chains, move.angle),
            failures=int(failed.sum()),
            evaluations=job.chains * transitions * move.estimates.realisations,
            realisations=move.estimates.realisations,
            particles=move.estimates.particles,
            log_likelihood_variance=pilot.variance,
            lanes=group,
        )


def _segment(
    move: Move, lanes: Walkers, generator: np.random.Generator, thin: int
) -> tuple[Walkers, np.ndarray, np.ndarray]:
    """Return the lanes' ends, their draws, and the acceptance and the failures behind each."""
    points, counts = [], np.zeros((len(lanes.points), SEGMENT, 2))
    for draw in range(SEGMENT):
        for _ in range(thin):
            lanes, outcome = move(lanes, generator)
            counts[:, draw] += np.column_stack([outcome.chance, outcome.failed])
        points.append(lanes.points)
    return lanes, np.stack(points, axis=1), counts


def _pool(
    move: Move, lanes: Walkers, generator: np.random.Generator, thin: int
) -> tuple[Walkers, np.ndarray, np.ndarray]:
    """Return what `_segment` does. A draw counts as accepted if it differs from the last."""
    ends, points, failures = move.resampled(lanes, thin * _POOL, _POOL, generator)
    counts = np.zeros((len(points), _POOL, 2))
    counts[..., 0] = thin * np.diff(points, axis=1, prepend=lanes.points[:, None]).any(axis=-1)
    counts[:, 0, 1] = failures
    return ends, points, counts
