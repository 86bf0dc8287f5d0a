"""The parts of one form, as one likelihood whose arrays have a row for each."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._core.inputs import PyTree
from .._core.module import assembled, replaced
from .._forward.ode.system import System
from .._problem.likelihood import Likelihood
from .forms import array_form, grouped
from .rows import (
    Pickled,
    Rows,
    Sealed,
    mapped,
    nodes_of,
    row,
    shapes_of_a_row,
    stacked,
    transformed,
)


class Stack(Sealed):
    """The likelihoods of some parts, which one program evaluates.

    Attributes:
        likelihood: theirs, `stacked`.
        places: of the parts in the combined problem.
        written: the keys of the dict u that the program takes, or None if it takes an array.
        names: for each part, what the combined problem calls each of those unknowns.
    """

    likelihood: Any
    places: tuple[int, ...] = eqx.field(static=True)
    written: tuple[str, ...] | None = eqx.field(static=True)
    names: tuple[tuple[str, ...], ...] = eqx.field(static=True)

    @property
    def count(self) -> int:
        """The number of parts."""
        return len(self.places)

    @property
    def typical(self) -> Likelihood:
        """A part's likelihood, for questions that the shapes of its arrays answer."""
        return shapes_of_a_row(self.likelihood)

    @property
    def parts(self) -> list[Any]:
        """The likelihood of each part."""
        return [row(self.likelihood, i) for i in range(self.count)]

    @property
    def forward(self) -> Any:
        """The `stacked` forward models, or None."""
        return getattr(self.likelihood, "forward", None)

    @property
    def numbers(self) -> Any:
        """The `places`, as an argument for `each`."""
        return self.places[0] if self.count == 1 else Rows(np.array(self.places, np.uint32))

    @property
    def in_turn(self) -> bool:
        """Whether the parts run one after another, as the lanes of an ODE need one grid."""
        return bool(nodes_of(self.likelihood, System))

    def seen_by(self, part: int, u: PyTree) -> PyTree:
        """Return a part's share of a value that is shaped like u, as the program takes it."""
        return self._as_written([_named(u)[name] for name in self.names[part]])

    def seen(self, u: PyTree) -> PyTree:
        """Return the shares of all the parts, `stacked`."""

        def column(names: tuple[str, ...]) -> Any:
            values = [_named(u)[name] for name in names]
            return values[0] if len(set(names)) == 1 else Rows(jnp.stack(values))

        return self._as_written([column(names) for names in zip(*self.names)])

    def renamed(self, part: int, own: PyTree) -> dict[str, Any]:
        """Return a part's value of its unknowns, under the names of the combined problem."""
        names = dict(zip(self.written or ["u"], self.names[part]))
        return {names[name]: value for name, value in _named(own).items()}

    def _as_written(self, values: list[Any]) -> PyTree:
        return values[0] if self.written is None else dict(zip(self.written, values))

    def as_rows(self, tree: PyTree) -> PyTree:
        """Return arrays with a first axis of parts as an argument for `each`."""
        return jax.tree.map((lambda x: x[0]) if self.count == 1 else Rows, tree)

    def each(self, function: Callable[..., PyTree], *trees: PyTree) -> PyTree:
        """Return `function(likelihood, *trees)` for each part, along a first axis."""
        if self.count == 1:
            return jax.tree.map(lambda x: jnp.asarray(x)[None], function(self.likelihood, *trees))
        arguments = self.numbers, self.likelihood, *trees
        return mapped(lambda _, *own: function(*own), arguments, self.in_turn)

    def total(self, function: Callable[..., Any], *trees: PyTree) -> Any:
        """Return the sum of the numbers `function(likelihood, *trees)`."""
        if self.count == 1:
            return function(self.likelihood, *trees)
        return jnp.sum(self.each(function, *trees))

    def changed(self, function: Callable[..., Likelihood], *trees: PyTree) -> Self:
        """Replace each part's likelihood by `function(likelihood, *trees)`, which is traced."""
        if self.count == 1:
            return replaced(self, likelihood=function(self.likelihood, *trees))
        arguments = self.numbers, self.likelihood, *trees
        return replaced(self, likelihood=transformed(lambda _, *own: function(*own), arguments))

    def with_forward(self, forward: Any) -> Self:
        """Return the stack with other `stacked` models."""
        return replaced(self, likelihood=self.likelihood.with_forward(forward))

    def with_parts(self, parts: Sequence[Likelihood]) -> list["Stack"]:
        """Replace the parts' likelihoods. Those that no longer have one form are parted."""
        return [
            Stack(
                stacked([parts[i] for i in group]),
                tuple(self.places[i] for i in group),
                self.written,
                tuple(self.names[i] for i in group),
            )
            for group in grouped(parts, array_form)
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return assembled, (Stack, vars(self) | {"likelihood": Pickled(self.likelihood)})


def in_order(stacks: Sequence[Stack], results: Sequence[PyTree]) -> tuple[PyTree, ...]:
    """Split the results of `each` on these stacks into one for each part, in the parts' order."""
    found = {
        place: jax.tree.map(lambda rows, i=i: rows[i], result)
        for stack, result in zip(stacks, results)
        for i, place in enumerate(stack.places)
    }
    return tuple(found[place] for place in sorted(found))


def _named(u: PyTree) -> dict[str, Any]:
    return u if isinstance(u, dict) else {"u": u}
