"""The runs of a simulator, to which an emulator is fitted."""

import contextlib
import dataclasses
from collections.abc import Generator

import numpy as np
from numpy.typing import ArrayLike

from ..._core.inputs import PyTree, as_floats, squeezed
from ..._priors.product import ProductPrior
from ..._problem.likelihood import potential_at
from ..._problem.problem import InverseProblem
from ..._problem.runs import each_run
from ..._runtime.batch import map_rows
from .law import observations_of


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class EnsembleRuns:
    """The part of an ensemble's result that `emulate` takes as its design.

    Attributes:
        inputs: the values of u at which the model ran, in order along a first axis.
        outputs: the model's output in each run, which is not finite if the run failed.
        rounds: how many batches the runs took, each of which could run in parallel.
    """

    inputs: PyTree
    outputs: np.ndarray
    rounds: int

    @property
    def runs(self) -> int:
        """The number of runs, including those that failed."""
        return len(self.outputs)


@dataclasses.dataclass(frozen=True)
class Runs:
    """White inputs, with flat outputs of the forward model or, if there is none, the potential.

    Runs can be sliced and added like a list. The names of the fields are those in checkpoints.
    """

    inputs: np.ndarray
    outputs: np.ndarray

    @classmethod
    def none(cls, problem: InverseProblem) -> "Runs":
        """Return no runs at all, to which others can be added."""
        return cls(np.zeros((0, problem.prior.dimension)), np.zeros((0, 0)))

    @classmethod
    def at(cls, problem: InverseProblem, inputs: np.ndarray) -> "Runs":
        """Run the model at all these white inputs together."""
        u = problem.prior.to_u_rows(inputs)
        if problem.forward is None:
            return cls(inputs, map_rows(potential_at, problem.likelihood, u)[:, None])
        return cls(inputs, np.asarray(problem.forward.map(u), float).reshape(len(inputs), -1))

    @classmethod
    def as_they_finish(
        cls, problem: InverseProblem, inputs: np.ndarray, recall: bool = True
    ) -> Generator["Runs", None, None]:
        """Yield an expensive model's runs one by one, to be kept, and a cheap one's all at once.

        `recall=False` runs the model even where it remembers an answer.
        """
        if not problem.traits.expensive:
            yield cls.at(problem, inputs)
            return
        u = problem.prior.to_u_rows(inputs)
        with contextlib.closing(each_run(problem, u, recall)) as outputs:
            for w, output in zip(inputs, outputs):
                yield cls(w[None], output[None])

    @classmethod
    def given(cls, problem: InverseProblem, finished: tuple[PyTree, ArrayLike]) -> "Runs":
        """Check the user's own runs, and convert their inputs to white coordinates."""
        if not isinstance(finished, tuple | list) or len(finished) != 2:
            raise ValueError("finished must be a pair: values of u, and the model's outputs there")
        u, outputs = problem.prior.as_points(finished[0]), as_floats(finished[1], "finished")
        inputs = map_rows(ProductPrior.to_white, problem.prior, u).astype(float)
        own = (
            () if problem.forward is None else observations_of(problem.likelihood).prediction_shape
        )
        if squeezed(outputs.shape) != squeezed(shape := (len(inputs), *own)):
            raise ValueError(f"the finished outputs must have shape {shape}, got {outputs.shape}")
        if not np.isfinite(inputs).all():
            raise ValueError("the finished runs must lie strictly inside the support of the prior")
        return cls(inputs, outputs.reshape(len(inputs), -1))

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: slice | np.ndarray) -> "Runs":
        return Runs(self.inputs[rows], self.outputs[rows])

    def __add__(self, other: "Runs") -> "Runs":
        if not len(self) or not len(other):
            return self if len(self) else other
        return Runs(
            np.vstack([self.inputs, other.inputs]), np.vstack([self.outputs, other.outputs])
        )

    @property
    def failed(self) -> np.ndarray:
        """Whether each run has an output that is not finite."""
        return ~np.isfinite(self.outputs).all(axis=1)
