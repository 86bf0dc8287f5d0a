"""A fitted emulator as a random problem, with the checks of its accuracy."""

import json
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._core.inputs import Array, KeyLike, PyTree, as_count, child_key, host_generator, on_device
from ..._core.tables import Table
from ..._distance.density import density_at
from ..._distance.estimators import pooled_weights, squared_distance
from ..._problem.law import Points
from ..._problem.likelihood import Likelihood
from ..._problem.problem import InverseProblem
from ..._problem.random_problem import RandomProblem
from ..._runtime import files as netcdf
from ..._runtime.results import Result
from .design import TEMPERED_POWER, particles
from .kalman import refusal
from .law import Emulation
from .process import SMOOTHNESS
from .reduced import ReducedProcess
from .runs import Runs
from .saved import emulator_groups
from .surrogate import Surrogate

if TYPE_CHECKING:
    from xarray import DataTree

_NORMAL_95 = 1.96  # a standard normal variable lies within this with probability 0.95
_PROVENANCE_BYTES = 512  # it is padded to one length, so that emulators share programs
_SPREAD_POWERS = (1, TEMPERED_POWER) * 8  # independent sets of particles, 4096 in all
_SPREAD_CHAINS = 128, 8, 4  # lanes, draws and stages of warm-up; it needs only 20% accuracy


class Emulator(Result, RandomProblem):
    """The `RandomProblem` that `emulate` returns.

    `mean`, `marginal()` and `draw(key)` are posteriors that run no simulator. `save` writes the
    runs and the process, which `jb.load` opens; the simulator itself is not stored.

    Attributes:
        exact: the problem with the simulator.
        outputs: the model's output in each run, or Phi if there is no forward model.
        white_points: the runs' inputs in white coordinates; `points` gives them as values of u.
        used: whether the process is fitted to each run. It omits failures, repeats and blow-ups,
            and if it is reduced, the runs far from the posterior.
    """

    law: Emulation
    white_points: Array
    outputs: Array
    used: Array
    origin: Array  # the provenance as the bytes of JSON, since static text would compile again

    def __init__(
        self,
        exact: InverseProblem,
        law: Emulation,
        runs: Runs,
        used: np.ndarray,
        origin: dict[str, str],
    ):
        self.origin = np.frombuffer(json.dumps(origin).encode().ljust(_PROVENANCE_BYTES), np.uint8)
        self.law = jax.tree.map(on_device, law)
        self.exact, self.white_points, self.used = exact, runs.inputs, used
        shape = getattr(getattr(exact.likelihood, "observations", None), "prediction_shape", ())
        self.outputs = runs.outputs.reshape(len(runs), *shape)

    def parts(self) -> list[str | Table]:
        target = "potential" if self.law.of_potential else "forward model"
        smoothness = float(self.law.process.smoothness)
        kernel = next(name for name, value in SMOOTHNESS.items() if value == smoothness)
        lines: list[str | Table] = [
            f"Emulator of the {target}: a {kernel} process fitted to {int(np.sum(self.used))} of "
            f"{self.runs} runs ({self.failures} failed)"
        ]
        if isinstance(self.law.process, ReducedProcess):
            size, kept = self.law.process.directions.shape
            lines.append(f"It is linear in {size} unknowns, and nonlinear in {kept} directions")
        return lines

    @property
    def points(self) -> PyTree:
        """The values of u at which `outputs` were computed, in order."""
        return self.exact.prior.to_u_rows(np.asarray(self.white_points))

    @property
    def provenance(self) -> dict[str, str]:
        """The key, precision, device and library versions of the fit."""
        return json.loads(np.asarray(self.origin).tobytes())

    def to_xarray(self) -> "DataTree":
        """Return what `save` writes: a `DataTree` with groups "runs", "points" and "process"."""
        return netcdf.as_tree("emulator", self.provenance, emulator_groups(self))

    @property
    def runs(self) -> int:
        """The number of runs, including those that failed."""
        return len(self.outputs)

    @property
    def failures(self) -> int:
        """The number of runs with an output that is not finite."""
        outputs = np.asarray(self.outputs).reshape(self.runs, -1)
        return int(np.sum(~np.isfinite(outputs).all(axis=1)))

    @property
    def mean(self) -> InverseProblem:
        """The posterior with the emulator's mean in place of the model."""
        return self.exact.with_likelihood(self.law.likelihood(self.exact.likelihood, None))

    def stand_in(self, key: KeyLike, realisations: int) -> InverseProblem:
        if isinstance(self.law.process, ReducedProcess):
            return self.mean  # the marginal would factorise a matrix of many components each time
        return self.exact.with_likelihood(self.law.cautious(self.exact.likelihood))

    @property
    def screen_kernel(self) -> str | None:
        """The kernel that delayed acceptance runs on it by default, if not the usual one.

        A random walk hardly moves in a curved posterior with tens of unknowns.
        """
        return "nuts" if isinstance(self.law.process, ReducedProcess) else None

    def predict(self, u: PyTree) -> tuple[jax.Array, jax.Array]:
        """Return the mean and the standard deviation of the emulated outputs or potential at u."""
        return _predict(self.law, self.exact.likelihood, self.exact.prior.as_point(u))

    def leave_one_out(self) -> "LeaveOneOut":
        """Predict each run that is `used` from the others. It runs no simulator.

        The mean, the principal components and the length scales stay as they were fitted to all.
        """
        errors, sd = self.law.process.left_out()
        shape = -1, *self.law.model(self.exact.likelihood).shape
        scores = np.divide(errors, sd, out=np.zeros_like(errors), where=sd > 0)
        return LeaveOneOut(errors.reshape(shape), scores.reshape(shape))

    def spread(self, key: KeyLike = 0, realisations: int = 64) -> float:
        """Estimate the RMS Hellinger distance between two sample posteriors. It runs no simulator.

        If the process is calibrated, the exact posterior lies about this far from one of them.
        """
        generator, count = host_generator(key), as_count(realisations, "realisations", minimum=2)
        points, log_base = self._integration_points(generator)
        numbered = self.realisations(child_key(generator), paired=False)
        table = numbered.table(np.arange(count), Points(self.exact.prior.to_u_rows(points)))
        log_weights = log_base - table
        squares = squared_distance(log_weights, np.roll(log_weights, 1, axis=0))
        return float(np.sqrt(squares.mean()))

    def _integration_points(self, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return white points around the posterior, with log weights that make them the prior."""
        if isinstance(self.law.process, ReducedProcess) and refusal(self.exact) is None:
            runs = Runs(np.asarray(self.white_points), np.reshape(self.outputs, (self.runs, -1)))
            surrogate = Surrogate(self.exact, self.law.process, runs[np.asarray(self.used)])
            points = np.concatenate(surrogate.chains(*_SPREAD_CHAINS, generator))
            return points, surrogate.misfit(points)[0]
        base = self.stand_in(0, 1)
        # Half come from a tempered posterior, as sample posteriors differ most in minor modes.
        points = particles(base, generator, _SPREAD_POWERS)
        own = density_at(base, points).log_likelihood
        return points, pooled_weights((TEMPERED_POWER - 1) * own)[0] - own


class _LeaveOneOutArrays(NamedTuple):
    errors: np.ndarray
    scores: np.ndarray


class LeaveOneOut(Result, _LeaveOneOutArrays):
    """How well an emulator predicts each of its runs from the others.

    Attributes:
        errors: each run's outputs less their prediction, with a first axis of runs.
        scores: the errors over their predicted standard deviations. They are standard normal if
            the process is calibrated, and zero for an output that never varies.
    """

    @property
    def coverage(self) -> float:
        """The share of the errors that lie within their 95% intervals."""
        return float(np.mean(np.abs(self.scores) < _NORMAL_95))

    def parts(self) -> list[str | Table]:
        rows = [
            [name, f"{np.sqrt(np.mean(values**2)):.3g}", f"{np.abs(values).max():.3g}"]
            for name, values in (("errors", self.errors), ("scores", self.scores))
        ]
        return [
            f"LeaveOneOut: {len(self.errors)} runs, with {self.coverage:.0%} of the errors within "
            "their 95% intervals",
            Table(["", "RMS", "largest"], rows),
        ]


@jax.jit
def _predict(law: Emulation, exact: Likelihood, u: PyTree) -> tuple[jax.Array, jax.Array]:
    model = law.model(exact)
    variances = model.variance(u) * jnp.sum(law.process.loadings**2, axis=0)
    return model.solve(u)[0], jnp.sqrt(variances).reshape(model.shape)
