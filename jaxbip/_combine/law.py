"""The law of a combined problem, in which each random part has its own, independent noise."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._core.inputs import Array, PyTree
from .._core.module import assembled, replaced
from .._core.randomness import folded_in
from .._problem.forward import AdaptiveModel
from .._problem.law import Law, Points, Realisations
from .._problem.likelihood import Likelihood, potential_at
from .._runtime.batch import map_rows
from .._runtime.progress import Progress
from .._runtime.resources import power_of_two_above
from .likelihood import CombinedLikelihood, landmarks_of
from .rows import Pickled, row, shapes_of_a_row, stacked
from .stack import Stack


class ProductLaw(Law):
    """Independent laws. Part i draws its noise from `fold_in(key, i)`.

    Attributes:
        laws: the `stacked` laws of each stack of the exact likelihood; None if it is not random.
        layouts: those stacks without their likelihoods, for their places and names.
    """

    laws: tuple[Any, ...]
    layouts: tuple[Stack, ...]

    def realise(self, exact: Likelihood, key: jax.Array, sign: jax.Array | int) -> PyTree:
        def of_a_part(own: Likelihood, law: Law, number: ArrayLike) -> PyTree:
            return law.realise(own, folded_in(key, number), sign)

        return tuple(
            None if law is None else stack.each(of_a_part, law, stack.numbers)
            for stack, law in zip(_stacks(exact), self.laws)
        )

    def likelihood(self, exact: Likelihood, noise: PyTree) -> Likelihood:
        return self._given(self._patient(exact), lambda own, law, x: law.likelihood(own, x), noise)

    def drawn(self, exact: Likelihood, key: jax.Array) -> Likelihood:
        """A draw is an ordinary problem, whose solvers get their fallback only if they need it."""
        noise = self.realise(exact, key, 1)
        return self._given(_stacks(exact), lambda own, law, x: law.likelihood(own, x), noise)

    def batch_potential(self, exact: Likelihood, noise: PyTree, u: PyTree) -> jax.Array:
        def of_a_part(own: Likelihood, law: Law | None, noise: PyTree, u: PyTree) -> jax.Array:
            return own.potential(u) if law is None else law.batch_potential(own, noise, u)

        terms = zip(self._patient(exact), self.laws, noise)
        return jnp.asarray(
            sum(x.total(of_a_part, law, x.as_rows(own), x.seen(u)) for x, law, own in terms)
        )

    def table(
        self, realisations: Realisations, numbers: np.ndarray, points: Points, bar: Progress | None
    ) -> Array:
        """The parts that are not random are evaluated once at each point."""
        stacks = self._patient(realisations.exact)
        if not (fixed := tuple(x for x, law in zip(stacks, self.laws) if law is None)):
            return super().table(realisations, numbers, points, bar)
        kept = [each for each in zip(stacks, self.laws) if each[1] is not None]
        law, exact = product_law(*zip(*kept)), CombinedLikelihood(tuple(x for x, _ in kept))
        table = replaced(realisations, law=law, exact=exact).device_table(numbers, points, bar)
        return table + map_rows(potential_at, CombinedLikelihood(fixed), points.u)

    def marginal(self, exact: Likelihood) -> Likelihood | None:
        """The mean of a product of independent likelihoods is the product of their means."""
        pairs = [each for each in zip(_stacks(exact), self.laws) if each[1] is not None]
        if any(row(law, 0).marginal(row(x.likelihood, 0)) is None for x, law in pairs):
            return None
        nothing = [None] * len(self.laws)
        return self._given(_stacks(exact), lambda own, law, _: law.marginal(own), nothing)

    def from_normals(self, exact: Likelihood, normals: jax.Array) -> Likelihood:
        rows, start = [], 0
        for law, layout in zip(self.laws, self.layouts):
            size = 0 if law is None else layout.count * shapes_of_a_row(law).normals
            rows.append(normals[start : (start := start + size)].reshape(layout.count, -1))
        return self._given(self._patient(exact), lambda own, law, x: law.from_normals(own, x), rows)

    def constant(self, exact: Likelihood) -> ArrayLike:
        def of_a_part(own: Likelihood, law: Law | None) -> ArrayLike:
            return own.constant if law is None else law.constant(own)

        return sum(stack.total(of_a_part, law) for stack, law in zip(_stacks(exact), self.laws))

    def lanes(self, exact: Likelihood, u: PyTree) -> int:
        def of_a_stack(stack: Stack, law: Law) -> int:
            lanes = row(law, 0).lanes(row(stack.likelihood, 0), stack.seen_by(0, u))
            return lanes if stack.in_turn else max(1, lanes // power_of_two_above(stack.count))

        return min(of_a_stack(*x) for x in zip(_stacks(exact), self.laws) if x[1] is not None)

    def for_study(self, others: Sequence[Law]) -> Self:
        return self._arranged(lambda law, peers: law.for_study(peers), others)

    def padded(self, others: Sequence[Law]) -> Self:
        return self._arranged(lambda law, peers: law.padded(peers), others)

    @property
    def predicted_rates(self) -> tuple[float, float] | None:
        """Errors of independent parts add up, so the slowest rates prevail."""
        rates = [law.predicted_rates for law in self._each]
        known = [pair for pair in rates if pair is not None]
        if len(known) < len(rates):
            return None
        return min(pair[0] for pair in known), min(pair[1] for pair in known)

    @property
    def light_tailed(self) -> bool:
        return all(law.light_tailed for law in self._each)

    @property
    def symmetric(self) -> bool:
        return all(law.symmetric for law, _ in self._typical)

    @property
    def normals(self) -> int:
        counts = [count * law.normals for law, count in self._typical]
        return sum(counts) if all(counts) else 0

    @property
    def particles(self) -> int | None:
        counts = [law.particles or 0 for law, _ in self._typical]
        return max(counts) if all(counts) else None

    @property
    def noise_size(self) -> int:
        return sum(count * law.noise_size for law, count in self._typical)

    @property
    def work(self) -> float:
        return sum(count * law.work for law, count in self._typical)

    @property
    def landmarks(self) -> tuple[PyTree, ...]:
        return landmarks_of(self.layouts, self.laws)

    @property
    def _random(self) -> list[tuple[Any, tuple[int, ...]]]:
        return [(law, x.places) for law, x in zip(self.laws, self.layouts) if law is not None]

    @property
    def _typical(self) -> list[tuple[Law, int]]:
        """For each random stack, the shapes of a part's law and the number of parts."""
        return [(shapes_of_a_row(law), len(places)) for law, places in self._random]

    @property
    def _each(self) -> list[Law]:
        return [row(law, i) for law, places in self._random for i in range(len(places))]

    def _given(
        self, stacks: Sequence[Stack], make: Callable[..., Likelihood], rows: Sequence[PyTree]
    ) -> Likelihood:
        """Give each random part the likelihood `make(exact, law, its row)`."""
        return CombinedLikelihood(
            tuple(
                stack if law is None else stack.changed(make, law, stack.as_rows(own))
                for stack, law, own in zip(stacks, self.laws, rows)
            )
        )

    def _patient(self, exact: Likelihood) -> list[Stack]:
        """No retry reaches inside a mean over realisations, so exact parts are ready without."""

        def ready(model: Any) -> AdaptiveModel:
            return (model.with_more_steps() if model.has_small_budget else model).with_fallback()

        return [
            stack.with_forward(ready(stack.forward))
            if law is None and isinstance(stack.forward, AdaptiveModel)
            else stack
            for stack, law in zip(_stacks(exact), self.laws)
        ]

    def _arranged(self, arrange: Callable[[Law, list[Law]], Law], others: Sequence[Law]) -> Self:
        """Arrange each part's law for those that the same parts have in `others`."""
        products = [other for other in (self, *others) if isinstance(other, ProductLaw)]
        theirs = [(row(law, 0), set(places)) for x in products for law, places in x._random]

        def arranged(law: Law | None, layout: Stack) -> Law | None:
            if law is None:
                return None
            peers = [peer for peer, own in theirs if not own.isdisjoint(layout.places)]
            return stacked([arrange(row(law, i), peers) for i in range(layout.count)])

        return replaced(self, laws=tuple(map(arranged, self.laws, self.layouts)))

    def __reduce__(self) -> tuple[Any, ...]:
        return assembled, (ProductLaw, vars(self) | {"laws": Pickled(self.laws)})


def product_law(stacks: Sequence[Stack], laws: Sequence[Law | None]) -> ProductLaw:
    """Return the product of the `stacked` laws of these stacks."""
    return ProductLaw(tuple(laws), tuple(replaced(stack, likelihood=None) for stack in stacks))


def _stacks(exact: Any) -> tuple[Stack, ...]:
    return exact.stacks
