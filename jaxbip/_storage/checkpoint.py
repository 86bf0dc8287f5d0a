"""A folder that remembers finished work. Set-up is repeated, and long loops resume."""

import contextlib
import json
import time
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from filelock import FileLock, Timeout

from .._batch.devices import wait_for_other_hosts
from .._core.inputs import PyTree, epsilon
from .files import FORMAT_VERSION, UNFINISHED, as_path, atomically, check_version

Arrays = dict[str, np.ndarray]
Step = Callable[[int, PyTree], tuple[int, Arrays, PyTree]]

_SUFFIX = ".jaxbip.npz"
_PATIENCE, _SHARE_AT_RISK, _LONGEST_GAP, _MOST_BYTES = 50, 0.05, 120.0, 2**26


class Checkpoint:
    """Without a folder it keeps nothing. Every process reads, and only the first writes."""

    def __init__(self, folder: Path | None = None):
        self.folder = folder
        self.state: PyTree = None
        self._names = {path.name for path in folder.glob("*" + _SUFFIX)} if folder else set()
        self._pending: Any = None
        self._opened = self._written = time.monotonic()
        self._write_seconds = 0.0

    def _read(self, name: str) -> Arrays | None:
        if self.folder is None or name + _SUFFIX not in self._names:
            return None
        path = self.folder / (name + _SUFFIX)
        try:
            with path.open("rb") as file:
                arrays = dict(np.load(file, allow_pickle=False))
            found = arrays.pop("format")
        except (zipfile.BadZipFile, EOFError, KeyError, ValueError) as error:
            raise ValueError(
                f"the checkpoint file {path} is damaged ({error}). The others are intact: delete "
                "it, and its work is done again"
            ) from None
        check_version(found, path)
        return arrays

    def _write(self, name: str, arrays: dict[str, Any]) -> None:
        if self.folder is not None and jax.process_index() == 0:
            with atomically(self.folder / (name + _SUFFIX)) as file:
                np.savez(file, format=FORMAT_VERSION, **arrays)

    def claim(self, name: str, identity: Callable[[], dict[str, Any]]) -> None:
        """Refuse a run whose identity is not the stored one. Floats may differ by rounding."""
        if self.folder is None:
            return
        own = {part: np.asarray(value) for part, value in identity().items()}
        if (stored := self._read(name)) is None:
            return self._write(name, own)
        for part in stored | own:
            if not _agree(stored.get(part), own.get(part)):
                values = [side.get(part) for side in (stored, own)]
                brief = all(x is not None and not x.ndim and len(str(x)) < 40 for x in values)
                raise ValueError(
                    f"the checkpoint {self.folder} is from a run with a different {part}"
                    + f" ({values[0]}, not {values[1]})" * brief
                    + "; use another folder"
                )

    def remembered(self, name: str, compute: Callable[[], Any]) -> Any:
        """`compute()`, which JSON can hold, once."""
        if (stored := self._read(name)) is not None:
            return json.loads(stored["json"].item())
        value = compute()
        if self.folder is not None:
            self._write(name, {"json": json.dumps(value, default=lambda x: x.tolist())})
        return value

    def pinned(self, name: str, tree: PyTree) -> PyTree:
        """The arrays that the first run had here; another machine's could differ in signs."""
        if (stored := self._read(name)) is not None:
            return _like(tree, stored, "")
        self._write(name, _numbered(tree, ""))
        return tree

    def resumed(
        self, name: str, total: int, step: Step, state: PyTree = None, overshoot: bool = False
    ) -> Iterator[Arrays]:
        """The records of a loop, from files as far as they reach. `self.state` is its last state.

        `step(done, state)` returns how much it did, a record, and the next state. With
        `overshoot`, a file that goes beyond `total` is used too.
        """
        self.flush()
        done, self.state = 0, state
        part = None
        while done < total and (part := self._read(f"{name}.{done}")) is not None:
            if part["end"] > total and not overshoot:
                break
            records: dict[str, Arrays] = {}
            for label in (label for label in part if ":" in label):
                number, field = label.split(":", 1)
                records.setdefault(number, {})[field] = part[label]
            done, self.state = int(part["end"]), _like(state, part, "state")
            yield from records.values()
        keeps = self.folder is not None and part is None  # a longer run's files stay as they are
        while done < total:
            count, record, self.state = step(done, self.state)
            if keeps:
                self._add(f"{name}.{done}", done + count, record)
            done += count
            yield record
        self.flush()

    def _add(self, name: str, end: int, record: Arrays) -> None:
        name, records, size = self._pending[:3] if self._pending else (name, [], 0)
        size += sum(array.nbytes for array in record.values())
        self._pending = name, [*records, record], size, end, self.state  # at once, for Ctrl-C
        now = time.monotonic()
        at_risk = min(_SHARE_AT_RISK * (now - self._opened), _LONGEST_GAP)
        if size > _MOST_BYTES or now - self._written > max(
            _PATIENCE * self._write_seconds, at_risk
        ):
            self.flush()

    def flush(self) -> None:
        if self._pending is None:
            return
        (name, records, _, end, state), start = self._pending, time.monotonic()
        arrays = {f"{i}:{field}": x for i, each in enumerate(records) for field, x in each.items()}
        self._write(name, arrays | _numbered(state, "state") | {"end": end})
        self._pending, self._written = None, time.monotonic()
        self._write_seconds = self._written - start


def _numbered(tree: PyTree, prefix: str) -> Arrays:
    return {f"{prefix}{i}": leaf for i, leaf in enumerate(jax.tree.leaves(tree))}


def _like(tree: PyTree, arrays: Arrays, prefix: str) -> PyTree:
    return jax.tree.unflatten(
        jax.tree.structure(tree), [arrays[n] for n in _numbered(tree, prefix)]
    )


def _agree(a: Any, b: Any) -> bool:
    if a is None or b is None or a.shape != b.shape:
        return False
    if a.dtype.kind != "f" or b.dtype.kind != "f":
        return np.array_equal(a, b)
    return np.allclose(a, b, epsilon() ** 0.45, 100 * epsilon(), equal_nan=True)


@contextlib.contextmanager
def opened(folder: Any, identity: Callable[[], dict[str, Any]]) -> Iterator[Checkpoint]:
    """The operating system drops the lock when its process dies, however that happens."""
    if folder is None:
        yield Checkpoint()
        return
    folder = as_path(folder, "checkpoint")
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        if jax.process_index() == 0:
            try:
                stack.enter_context(FileLock(folder / "jaxbip.lock", timeout=0))
            except Timeout:
                raise RuntimeError(f"the checkpoint {folder} is in use by a live run") from None
            for draft in folder.glob("*" + UNFINISHED):
                draft.unlink()
        wait_for_other_hosts()
        checkpoint = Checkpoint(folder)
        wait_for_other_hosts()  # all must list the same files, so none writes before this
        if checkpoint._names and "run" + _SUFFIX not in checkpoint._names:
            raise ValueError(
                f"the checkpoint {folder} has lost run{_SUFFIX}, which says whose it is"
            )
        checkpoint.claim("run", identity)
        stack.callback(checkpoint.flush)
        yield checkpoint
