"""The call that sketches a misfit, and the random problem that it returns."""

import equinox as eqx
import numpy as np

from ..._core.inputs import as_count, as_number, as_positive, check_choice, is_tracing
from ..._core.module import remembered, replaced
from ..._core.tables import Printed, Table
from ..._modes.search import search_modes
from ..._problem.problem import InverseProblem, check_problem
from ..._problem.random_problem import RandomProblem
from ..._problem.reduced import gaussian_observations
from ..._runtime.resources import require_memory
from .choice import compressed_if_linear, default_kind, deflated, plain_law
from .forecast import forecast_of
from .law import SketchLaw
from .matrices import Gaussian, Kind, Rademacher, Sparse, SparseSign, Subsample, Transform

KINDS = (
    "sparse",
    "gaussian",
    "rademacher",
    "achlioptas",
    "countsketch",
    "sparse-sign",
    "transform",
    "rows",
)
_DEFAULT_SPARSITY = 0.95  # a twentieth of a dense sketch's multiplications
_DEFAULT_ENTRIES = 8  # with several, one chance collision of two large residuals matters little
_DEFAULT_TOLERANCE = 0.2  # the distance between Gaussians whose means differ by about 0.6 sd


def sketch(
    problem: InverseProblem,
    size: int,
    kind: str | None = None,
    *,
    sparsity: float | None = None,
    entries: int | None = None,
    deflate: bool = True,
    max_rank: int | None = None,
    tolerance: float | None = None,
) -> "SketchedProblem":
    """Replace the misfit |r|^2 / 2, where r = Gamma^(-1/2) (y - G(u)), by |Sigma' r|^2 / 2.

    The random matrix Sigma has E Sigma Sigma' = I, so the sketched misfit Phi_N is unbiased. With
    `deflate=False` this is the randomised misfit whose posteriors Lie, Sullivan and Teckentrup
    analyse (arXiv:1712.05717). It saves work only if the model is linear, a `RowModel` or a
    `SourceModel`.

    Args:
        problem: an `InverseProblem` with a forward model, data and `GaussianNoise`.
        size: the number N of columns of Sigma.
        kind: "sparse", "gaussian", "rademacher", "achlioptas", "countsketch", "sparse-sign",
            "transform" or "rows". The default is "sparse", but "rows" for a `RowModel` and
            "rademacher" for a `SourceModel`.
        sparsity: for "sparse", the chance that an entry is zero; by default 0.95.
        entries: for "sparse-sign", the nonzero entries for each datum; by default 8.
        deflate: sketch only what the linearisation at the mode leaves out. Without it, the size
            must exceed the number of data before the posterior is close.
        max_rank: with `deflate`, the most Jacobian directions to treat exactly; by default their
            spectrum decides.
        tolerance: a larger predicted Hellinger distance raises `ValueError`. By default it is 0.2,
            and without `deflate` any distance is accepted.
    """
    check_problem(problem)
    problem.likelihood.check_single("sketch")
    size = as_count(size, "size")
    max_rank = None if max_rank is None else as_count(max_rank, "max_rank", minimum=0)
    if not isinstance(deflate, bool | np.bool_):
        raise ValueError(f"deflate must be True or False, got {deflate!r}")
    if not deflate and max_rank is not None:
        raise ValueError("max_rank needs deflate=True, got deflate=False")
    if tolerance is None:
        tolerance = _DEFAULT_TOLERANCE if deflate else 1
    tolerance = float(as_positive(tolerance, "tolerance"))
    if gaussian_observations(problem.likelihood) is None:
        raise ValueError(
            "sketch needs a problem with a forward model, data and GaussianNoise, got "
            + ("a bare potential" if problem.forward is None else "another kind of likelihood")
        )
    if kind is None:
        kind = _implied_kind(problem, sparsity, entries)

    law = plain_law(problem, _as_kind(kind, size, sparsity, entries))
    require_memory(size + law.noise_size, f"a sketch of size {size}")
    if deflate:
        if is_tracing(problem):
            raise ValueError("sketch searches for the mode: call it outside jit, vmap and grad")
        if not problem.traits.gradient:
            raise ValueError(
                "deflation needs the model's derivative: give it an adjoint or a jacobian, or "
                "pass deflate=False"
            )
        law, problem = deflated(problem, law, max_rank), _with_enough_steps(problem)
    random = SketchedProblem(problem, compressed_if_linear(problem, law), kind)
    _check_distance(random, tolerance)
    return random


class SketchedProblem(Printed, RandomProblem):
    """The `RandomProblem` that `sketch` returns. One key fixes one matrix Sigma for all u.

    Attributes:
        exact: the problem with all its data.
        kind: the name of the distribution of Sigma.
    """

    law: SketchLaw
    kind: str = eqx.field(static=True)

    def __init__(self, exact: InverseProblem, law: SketchLaw, kind: str):
        self.exact, self.law, self.kind = exact, law, kind

    @property
    def size(self) -> int:
        """The number N of columns of Sigma."""
        return self.law.kind.size

    @property
    def rank(self) -> int:
        """How many directions are treated exactly; zero without deflation."""
        return self.law.rank or 0

    @property
    def evaluates(self) -> str:
        """What a draw computes: a "compressed" matrix, some "rows" or "sources", or "all"."""
        return self.law.evaluates

    @property
    def predicted_distance(self) -> float:
        """The Hellinger distance sqrt(E d^2) of sample posteriors, to leading order in 1 / N."""
        return forecast_of(self.exact, self.law).distance(self.size)

    def predicted_size(self, distance: float) -> int:
        """Return a size at which `predicted_distance` would be under `distance`."""
        return forecast_of(self.exact, self.law).size_for(float(as_positive(distance, "distance")))

    def parts(self) -> list[str | Table]:
        # The predicted distance is left out, as it could start a search for modes.
        rows = [
            ["kind", self.kind],
            ["size", f"{self.size}, for a residual with {self.law.rows} rows"],
            ["deflation", "none" if self.law.rank is None else f"of rank {self.rank}"],
            ["evaluates", self.evaluates],
        ]
        return [Table(["SketchedProblem", ""], rows, "<")]


def _implied_kind(problem: InverseProblem, sparsity: float | None, entries: int | None) -> str:
    """An option that belongs to one kind asks for that kind. Otherwise the model decides."""
    if sparsity is not None:
        return "sparse"
    return default_kind(problem) if entries is None else "sparse-sign"


def _as_kind(name: str, size: int, sparsity: float | None, entries: int | None) -> Kind:
    check_choice(name, "kind", KINDS)
    given = {"sparse": ("sparsity", sparsity), "sparse-sign": ("entries", entries)}
    sparsity = _DEFAULT_SPARSITY if sparsity is None else float(as_number(sparsity, "sparsity"))
    if not 0 <= sparsity < 1:
        raise ValueError(f"sparsity must be at least 0 and less than 1, got {sparsity}")
    entries = min(_DEFAULT_ENTRIES, size) if entries is None else as_count(entries, "entries")
    if entries > size:
        raise ValueError(f"entries must be at most the size {size}, got {entries}")
    for owner, (option, value) in given.items():
        if value is not None and name != owner:
            raise ValueError(f"{option} needs kind={owner!r}, got kind={name!r}")

    sparsities = {"sparse": sparsity, "rademacher": 0, "achlioptas": 2 / 3}
    if name in sparsities:
        density = 1 - sparsities[name]
        return Rademacher(size) if density == 1 else Sparse(size, density)
    if name in ("countsketch", "sparse-sign"):
        return SparseSign(size, entries if name == "sparse-sign" else 1)
    return {"gaussian": Gaussian, "transform": Transform, "rows": Subsample}[name](size)


def _with_enough_steps(problem: InverseProblem) -> InverseProblem:
    """Return the problem with the budget of solver steps that its search for modes needed."""
    found = search_modes(problem)
    if found.problem.forward is problem.forward:
        return problem
    solved = replaced(found.problem)  # a copy, since a memo must not hold its owner
    remembered(solved, "modes", lambda: found)
    return solved


def _check_distance(random: SketchedProblem, tolerance: float) -> None:
    if tolerance < 1 and random.predicted_distance > tolerance:
        needed, rows = random.predicted_size(tolerance / 2), random.law.rows
        excess = f", more than the {rows} that the exact problem has" if needed > rows else ""
        raise ValueError(
            f"size {random.size} is too small: the sketched posterior would lie at a Hellinger "
            f"distance of about {random.predicted_distance:.2g}, above the tolerance "
            f"{tolerance:g}. About {tolerance / 2:g} needs size {needed}{excess}"
        )
