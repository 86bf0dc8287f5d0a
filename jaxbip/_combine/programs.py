"""Users' frozen functions that are one program, but for their constants and the names in u.

A Python number that a function reads is written into its program as a literal. Where such numbers
differ, they become arguments, so that one program serves all the functions.
"""

import dataclasses
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from .._core import compat
from .._core.fingerprint import digest_without_literals, fingerprint
from .._core.functions import Function, signature_of
from .._core.inputs import Array, PyTree, is_traced, on_device
from .._core.module import remembered, replaced


def program_form(function: Function) -> Hashable:
    """Return a value that is equal for frozen functions that `as_one_program` can take together."""

    def form() -> Hashable:
        recording: Any = function.recording
        # The digest also covers users' derivative rules, whose copies of a number are out of reach.
        has_rules = fingerprint(recording.jaxpr).exact() != recording.digest
        digest = recording.digest if has_rules else digest_without_literals(recording.jaxpr)
        return function.name, digest, recording.outputs, recording.signature[1], recording.traits

    return remembered(function, "form", form)


def as_one_program(functions: Sequence[Function]) -> list[Function]:
    """Return the functions as pytrees of one structure. All take the arguments of the first."""
    first: Any = functions[0]
    literals = [_literals(function) for function in functions]
    places = tuple(
        place
        for place, value in literals[0].items()
        if any(own[place].tobytes() != value.tobytes() for own in literals)
    )
    arrays = [
        [
            *(on_device(own[place]) for place in places),
            *jax.tree.leaves((each.captured, each.arrays)),
        ]
        for each, own in zip(functions, literals)
    ]
    program = _Program(first.recording, places, None if is_traced(first) else first)
    replay = Function(jax.tree_util.Partial(program, arrays[0]), first.name)
    replay = replay.frozen(*first.recording.examples)
    return [replaced(replay, arrays=own) for own in arrays]


def _literals(function: Any) -> dict[int, np.ndarray]:
    """Each literal, by its place among the operands of all the equations and then the outputs."""
    jaxpr = function.recording.jaxpr
    atoms = [*(atom for equation in jaxpr.eqns for atom in equation.invars), *jaxpr.outvars]
    values = enumerate(map(compat.literal_value, atoms))
    return {place: value for place, value in values if value is not None}


@dataclasses.dataclass(frozen=True)
class _Program:
    """Runs a recording. Its arrays are the literals at `places`, and then those that it reads."""

    recording: Any
    places: tuple[int, ...]
    source: Function | None = dataclasses.field(compare=False, repr=False)  # only for pickling

    def __call__(self, arrays: list[Array], *args: PyTree) -> PyTree:
        if signature_of(args)[1] != self.recording.signature[1]:
            raise TypeError("a shared program takes only arguments like those it was traced for")
        given, counter = dict(zip(self.places, arrays)), itertools.count()

        def substituted(values: Sequence[Any]) -> list[Any]:
            return [given.get(next(counter), value) for value in values]

        def apply(equation: compat.JaxprEqn, operands: list[Any]) -> list[Any]:
            return compat.bind(equation.primitive, equation.params, substituted(operands))

        inputs = [*arrays[len(given) :], *jax.tree.leaves(args)]
        outputs = compat.interpret(self.recording.jaxpr, inputs, apply)
        return self.recording.outputs.unflatten(substituted(outputs))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.source, self.places)


def _unpickled(source: Function, places: tuple[int, ...]) -> _Program:
    return _Program(source.recording, places, source)
