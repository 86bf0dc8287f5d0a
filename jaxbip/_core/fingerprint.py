"""What tells one traced program from another.

A printed jaxpr will not do: it leaves out the constants of nested programs, and whole arrays.
"""

import hashlib
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from . import compat
from .compat import JaxprEqn, Program
from .inputs import Array


class Fingerprint(NamedTuple):
    """A program's floating-point constants, its functions on the host, and a digest of the rest."""

    structure: bytes
    numbers: list[np.ndarray]
    callbacks: list[Callable[..., Any]]

    def exact(self) -> bytes:
        """A digest of the structure and the numbers."""
        hashed = hashlib.sha256(self.structure)
        for array in self.numbers:
            hashed.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return hashed.digest()


def fingerprint(*programs: Program | str) -> Fingerprint:
    """The programs' fingerprint. It holds no name or address, so another process finds the same.

    Custom derivative rules leave no mark, unless they are passed as programs of their own.
    """
    return _Reader({}).read(programs)


def digest_without_literals(program: Program) -> bytes:
    """An exact digest, but for the values of the literals that stand outside nested programs."""
    return _Reader({}, reads_literals=False).read(program).exact()


class _Reader:
    """Lists what defines one program. `seen` holds the nested programs that were read, by `id`."""

    def __init__(self, seen: dict[int, Fingerprint], reads_literals: bool = True):
        self.seen, self.reads_literals = seen, reads_literals
        self.words: list[object] = []
        self.numbers: list[np.ndarray] = []
        self.callbacks: list[Callable[..., Any]] = []

    def read(self, value: Program | tuple[Program | str, ...]) -> Fingerprint:
        if isinstance(value, tuple):
            self._value(value)
        else:
            self._program(value)
        structure = hashlib.sha256(repr(self.words).encode()).digest()
        return Fingerprint(structure, self.numbers, self.callbacks)

    def _program(self, program: Program) -> None:
        jaxpr, values = compat.opened(program)
        constants = dict(zip(jaxpr.constvars, values))
        inputs = [x for x in (*jaxpr.constvars, *jaxpr.invars) if x not in constants]
        places = {variable: place for place, variable in enumerate(inputs)}
        self.words += [(kind.shape, str(kind.dtype)) for kind in map(compat.kind_of, inputs)]

        def use(atom: Any) -> None:
            if isinstance(atom, compat.Literal) and not self.reads_literals:
                self.words.append((compat.kind_of(atom).shape, str(compat.kind_of(atom).dtype)))
            elif isinstance(atom, compat.Literal):
                self._array(atom.val)
            elif atom in constants:
                self._array(constants[atom])
            else:
                self.words.append(places[atom])

        for equation in jaxpr.eqns:
            self.words.append(equation.primitive.name)
            for atom in equation.invars:
                use(atom)
            self._parameters(equation)
            for variable in equation.outvars:
                places[variable] = len(places)
        self.words.append("outputs")
        for atom in jaxpr.outvars:
            use(atom)

    def _parameters(self, equation: JaxprEqn) -> None:
        if (callback := compat.callback_of(equation)) is not None:
            self.callbacks.append(callback)
        for name, value in compat.defining_parameters(equation):
            self.words.append(name)
            self._value(value)

    def _value(self, value: object) -> None:
        if value is None or isinstance(value, int | str):
            self.words.append(value)
        elif isinstance(value, Program):
            if id(value) not in self.seen:
                self.seen[id(value)] = _Reader(self.seen).read(value)
            structure, numbers, callbacks = self.seen[id(value)]
            self.words.append(structure)
            self.numbers += numbers
            self.callbacks += callbacks
        elif isinstance(value, tuple | list):
            self.words.append([len(value)])
            for item in value:
                self._value(item)
        elif isinstance(value, np.ndarray | jax.Array):
            self._array(value)
        elif isinstance(value, set | frozenset):
            self.words.append(sorted(map(repr, value)))
        else:
            self.words.append(re.sub(r"0x[0-9a-f]+", "", repr(value)))

    def _array(self, value: Array) -> None:
        if jax.dtypes.issubdtype(jax.typeof(value).dtype, jax.dtypes.prng_key):
            with jax.ensure_compile_time_eval():
                value = jax.random.key_data(value)
        array = np.asarray(value)
        self.words.append((array.shape, array.dtype.str))
        if array.dtype.kind in "fc":
            self.numbers.append(array)
        else:
            self.words.append(hashlib.sha256(array.tobytes()).digest())
