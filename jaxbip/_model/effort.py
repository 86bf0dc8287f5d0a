"""Retry work whose solver ran out of steps."""

from collections.abc import Callable
from typing import TypeVar

from .forward import AdaptiveModel, OutOfSteps
from .problem import InverseProblem

Result = TypeVar("Result")


def with_enough_steps(task: Callable[..., Result], *problems: InverseProblem) -> Result:
    """`task(*problems)`, repeated with larger budgets for as long as it raises `OutOfSteps`."""
    while True:
        try:
            return task(*problems)
        except OutOfSteps:
            larger = tuple(map(_with_more_steps, problems))
            if all(new is old for new, old in zip(larger, problems)):
                raise
            problems = larger


def _with_more_steps(problem: InverseProblem) -> InverseProblem:
    forward = problem.forward
    larger = forward.with_more_steps() if isinstance(forward, AdaptiveModel) else None
    return problem if larger is None else problem.with_forward(larger)
