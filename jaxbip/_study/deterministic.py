"""Studies of approximations that are not random, such as coarser meshes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._batch.workers import progress_bar
from .._distance.hellinger import hellinger
from .._model.problem import InverseProblem
from .results import Curve, Study

_RELATIVE_ERROR = 0.02


def deterministic_study(
    problem: InverseProblem,
    family: Sequence[InverseProblem],
    sizes: np.ndarray,
    key: Any,
    progress: bool | None,
) -> Study:
    distances = []
    with progress_bar(len(sizes), "study", progress) as bar:
        for member in family:
            distances.append(hellinger(problem, member, key=key, rtol=_RELATIVE_ERROR))
            bar.update()
    curve, failures = (
        Curve.through(sizes, distances, None),
        np.array([d.failures for d in distances]),
    )
    return Study(
        sizes, curve, curve, 0, failures, None, tuple(d.method for d in distances), None, None
    )
