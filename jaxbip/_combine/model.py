"""The forward models of all the parts as one, through which retries and grids reach each solver."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from .._core.inputs import PyTree
from .._problem.forward import AdaptiveModel, ForwardModel, GridModel, Solution
from .stack import Stack, in_order


def combined_model(stacks: Sequence[Stack]) -> "CombinedModel | None":
    """Return the parts' models as one, of the most demanding kind among them, or None."""
    models = [stack.forward for stack in stacks]
    if any(isinstance(model, AdaptiveModel) for model in models):
        return CombinedSolvers(tuple(stacks))
    if any(isinstance(model, GridModel) for model in models):
        return CombinedGrids(tuple(stacks))
    return CombinedModel(tuple(stacks)) if any(model is not None for model in models) else None


class CombinedModel(ForwardModel):
    """G(u) is the flattened predictions of the parts that have a model, one after another.

    It holds whole stacks, since a change of solver may divide them anew.
    """

    stacks: tuple[Stack, ...]

    def solve(self, u: PyTree) -> Solution:
        stacks = [stack for stack in self.stacks if stack.forward is not None]
        solved = [
            stack.each(lambda own, u: own.forward.solve(u), stack.seen(u)) for stack in stacks
        ]
        predictions = in_order(stacks, [prediction for prediction, _ in solved])
        unsolved = jnp.concatenate([flags for _, flags in solved]).any()
        return jnp.concatenate([jnp.ravel(x) for x in predictions]), unsolved

    def for_lanes(self, u: PyTree) -> ForwardModel:
        def for_lanes(stack: Stack) -> Stack:
            if stack.forward is None:
                return stack
            own = stack.seen_by(0, u)
            return stack.changed(lambda part: part.with_forward(part.forward.for_lanes(own)))

        return combined_model(list(map(for_lanes, self.stacks))) or self


class CombinedGrids(CombinedModel, GridModel):
    """Some parts are on frozen grids, and none has an adaptive solver."""


class CombinedSolvers(CombinedModel, AdaptiveModel):
    """Some parts have adaptive solvers. Its grid is a list with a grid for each of those parts."""

    @property
    def _adaptive(self) -> list[Stack]:
        return [stack for stack in self.stacks if isinstance(stack.forward, AdaptiveModel)]

    def _solvers(self, u: PyTree) -> list[tuple[AdaptiveModel, PyTree]]:
        """Each adaptive part's model, with its share of u."""
        return [
            (part.forward, stack.seen_by(i, u))
            for stack in self._adaptive
            for i, part in enumerate(stack.parts)
        ]

    def _changed(self, change: Callable[[AdaptiveModel], AdaptiveModel | None]) -> Self:
        """Change the solvers' settings, which the parts of a stack share."""

        def changed(stack: Stack) -> Stack:
            model = stack.forward
            new = change(model) if isinstance(model, AdaptiveModel) else None
            return stack if new is None or new is model else stack.with_forward(new)

        stacks = tuple(map(changed, self.stacks))
        return self if stacks == self.stacks else type(self)(stacks)

    @property
    def tolerance(self) -> float:
        """The loosest, so that a factor that is chosen from it takes no solver too far."""
        return max(stack.forward.tolerance for stack in self._adaptive)

    @property
    def budget(self) -> int:
        return sum(stack.forward.budget for stack in self._adaptive)

    @property
    def has_small_budget(self) -> bool:
        return any(stack.forward.has_small_budget for stack in self._adaptive)

    @property
    def is_stiff(self) -> bool:
        return any(stack.forward.is_stiff for stack in self._adaptive)

    def with_tolerance(self, factor: float) -> Self:
        return self._changed(lambda model: model.with_tolerance(factor))

    def with_more_steps(self) -> Self | None:
        """Small budgets grow first, since they are the likeliest to have run out."""
        small = self.has_small_budget
        larger = self._changed(
            lambda model: model.with_more_steps() if model.has_small_budget == small else None
        )
        return None if larger is self else larger

    def with_fewest_steps(self, steps: int) -> Self:
        return self._changed(lambda model: model.with_fewest_steps(steps))

    def with_fallback(self) -> Self:
        return self._changed(lambda model: model.with_fallback())

    def impatient(self) -> Self:
        return self._changed(lambda model: model.impatient())

    def map(self, points: PyTree) -> jax.Array:
        return AdaptiveModel.map(self.with_fallback(), points)

    def __call__(self, u: PyTree) -> jax.Array:
        return AdaptiveModel.__call__(self.with_fallback(), u)

    def check_solvable(self, points: PyTree) -> None:
        for model, own in self._solvers(points):
            model.check_solvable(own)

    def grid_for(self, points: PyTree, tolerance: float) -> Any:
        grids = [model.grid_for(own, tolerance) for model, own in self._solvers(points)]
        return None if None in grids else grids

    def merged_grid(self, grid: Any, other: Any) -> Any:
        models = [stack.forward for stack in self._adaptive for _ in stack.places]
        return [model.merged_grid(*pair) for model, *pair in zip(models, grid, other)]

    def on_frozen_grid(self, grid: Any, u: PyTree) -> GridModel | None:
        traits, grids, stacks = self.traits, iter(grid or ()), []
        if traits.expensive or not traits.gradient:  # grids serve only gradients in batches
            return None
        for stack in self.stacks:
            if not isinstance(stack.forward, AdaptiveModel):
                stacks.append(stack)
                continue
            parts, own = [], stack.seen_by(0, u)
            for part in stack.parts:
                model = part.forward.on_frozen_grid(next(grids, None), own)
                if model is None:
                    return None
                parts.append(part.with_forward(model))
            stacks += stack.with_parts(parts)
        return CombinedGrids(tuple(stacks))
