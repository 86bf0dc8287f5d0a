"""What the user asked of a sampler, and a run of chains that delivers it."""

import dataclasses
from typing import Any

import jax
import numpy as np

from .._batch.workers import progress_bar
from .driver import Chains, Tally
from .recorder import Recorder
from .samples import Samples


@dataclasses.dataclass(frozen=True)
class Job:
    name: str
    key: Any
    chains: int
    warmup: int
    draws: int
    thin: int
    recorder: Recorder
    progress: bool | None

    @property
    def transitions(self) -> int:
        """Of each chain after warm-up."""
        return self.draws * self.thin

    def run(self, chains: Chains, retune: Any) -> Tally:
        """Warm up, then record. The tally has a row for each block of each chain."""
        tallies, total = [], self.chains * (self.warmup + self.transitions)
        with progress_bar(total, "sampling", self.progress) as bar:
            chains.warm_up(self.warmup, bar, retune)
            for _, points, tally in chains.run(self.draws, self.thin, bar):
                self.recorder.add(points)
                tallies.append(tally._replace(failed_at=tally.failed_at[tally.failures > 0]))
        return jax.tree.map(lambda *parts: np.concatenate(parts), *tallies)

    def samples(self, chains: Chains, tally: Tally, **extras: Any) -> Samples:
        return self.recorder.samples(
            self.name,
            acceptance=tally.acceptance.reshape(-1, self.chains).sum(axis=0) / self.transitions,
            step_size=chains.step_size,
            divergences=int(tally.divergences.sum()),
            failures=int(tally.failures.sum()),
            evaluations=int(tally.evaluations.sum()),
            **extras,
        )
