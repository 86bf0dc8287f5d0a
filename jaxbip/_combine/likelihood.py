"""The product of the likelihoods of independent experiments."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .._core.inputs import PyTree
from .._core.module import replaced
from .._core.traits import Traits, combined
from .._priors.product import ProductPrior
from .._problem.forward import ForwardModel, Solution
from .._problem.likelihood import Likelihood
from .model import CombinedModel, combined_model
from .priors import joined_points
from .rows import row
from .stack import Stack, in_order


class CombinedLikelihood(Likelihood):
    """Phi is the sum of the parts' potentials. Outputs and residuals are joined stack by stack."""

    stacks: tuple[Stack, ...]

    def potential(self, u: PyTree) -> jax.Array:
        terms = (x.total(lambda part, u: part.potential(u), x.seen(u)) for x in self.stacks)
        return jnp.asarray(sum(terms))

    def residual(self, u: PyTree) -> jax.Array:
        residuals = [x.each(lambda part, u: part.residual(u), x.seen(u)) for x in self.stacks]
        return jnp.concatenate([jnp.ravel(each) for each in residuals])

    def outputs(self, u: PyTree) -> Solution:
        outputs, flags = zip(*(_outputs(stack, u) for stack in self.stacks))
        return jnp.concatenate([jnp.ravel(x) for x in outputs]), jnp.concatenate(flags).any()

    def score(self, outputs: jax.Array, u: PyTree) -> jax.Array:
        total, start = jnp.zeros(()), 0
        for stack in self.stacks:
            shape = _outputs.eval_shape(stack, u)[0].shape
            rows = outputs[start : (start := start + math.prod(shape))].reshape(shape)
            arguments = stack.as_rows(rows), stack.seen(u)
            total += stack.total(lambda part, own, u: part.score(own, u), *arguments)
        return total

    @property
    def constant(self) -> ArrayLike:
        return sum(stack.total(lambda part: part.constant) for stack in self.stacks)

    @property
    def forward(self) -> CombinedModel | None:
        """The parts' models, where retries with more steps and frozen grids can reach them."""
        return combined_model(self.stacks)

    def with_forward(self, forward: ForwardModel | Callable[[PyTree], ArrayLike]) -> Self:
        if not isinstance(forward, CombinedModel):
            self.check_single("another forward model")
        return replaced(self, stacks=forward.stacks)

    def check_single(self, purpose: str) -> NoReturn:
        raise ValueError(
            f"{purpose} needs one experiment, got a combined problem; apply it to the parts, and "
            "then combine those"
        )

    def over_parts(self, function: Callable[..., PyTree], u: PyTree) -> tuple[PyTree, ...]:
        results = [stack.each(function, stack.seen(u), stack.numbers) for stack in self.stacks]
        return in_order(self.stacks, results)

    def with_costly_parts(
        self, change: Callable[[Likelihood, ProductPrior], Likelihood], prior: ProductPrior
    ) -> Self:
        def changed(stack: Stack) -> Stack:
            if stack.count > 1:  # only cheap, differentiable parts are stacked
                return stack
            return stack.changed(change, ProductPrior(stack.seen_by(0, prior.blocks)))

        return replaced(self, stacks=tuple(map(changed, self.stacks)))

    def check_noise(self, u: PyTree) -> None:
        for stack in self.stacks:
            for i, part in enumerate(stack.parts):
                part.check_noise(stack.seen_by(i, u))

    @property
    def traits(self) -> Traits:
        parts = [stack.typical.traits for stack in self.stacks]
        return dataclasses.replace(combined(parts), linear=all(part.linear for part in parts))

    @property
    def size(self) -> int:
        return sum(stack.count * stack.typical.size for stack in self.stacks)

    @property
    def is_least_squares(self) -> bool:
        return all(stack.typical.is_least_squares for stack in self.stacks)

    @property
    def landmarks(self) -> tuple[PyTree, ...]:
        return landmarks_of(self.stacks, [stack.likelihood for stack in self.stacks])


def landmarks_of(stacks: Sequence[Stack], owners: Sequence[Any]) -> tuple[PyTree, ...]:
    """Join the landmarks of each stack's `stacked` likelihoods or laws, which may be None."""
    found = [
        [stack.renamed(i, u) for u in row(owner, i).landmarks]
        for stack, owner in zip(stacks, owners)
        if owner is not None and row(owner, 0).landmarks
        for i in range(stack.count)
    ]
    return tuple(joined_points(found))


@jax.jit
def _outputs(stack: Stack, u: PyTree) -> tuple[jax.Array, jax.Array]:
    def of_a_part(part: Likelihood, u: PyTree) -> Solution:
        outputs, unsolved = part.outputs(u)
        if outputs.size:
            return outputs, unsolved
        # Only its potential shows that a part without outputs is unknown.
        return outputs, jnp.isnan(part.potential(jax.lax.stop_gradient(u)))

    return stack.each(of_a_part, stack.seen(u))
