"""A long-format table, checked and sorted by subject. It needs no library of data frames."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_MISSING = {"", ".", "na", "n/a", "nan", "<na>", "nat", "none", "--"}  # as text, in lower case
# Columns of NONMEM's format that change the doses. To ignore one would give a wrong answer.
_UNSUPPORTED = {
    "ADDL": "write a row for each dose",
    "SS": "write the doses that lead to the steady state",
    "RATE": "keep the infusion's rate in the state, and change it by doses",
}


@dataclasses.dataclass(frozen=True)
class Records:
    """The columns of a table as numbers, with NaN for missing values and zero for missing doses.

    Attributes:
        labels: the distinct subjects, sorted.
        subject: for each row, the place of its subject among the `labels`.
        covariates: arrays with an entry for each subject.
    """

    labels: np.ndarray
    subject: np.ndarray
    time: np.ndarray
    value: np.ndarray
    dose: np.ndarray
    covariates: dict[str, np.ndarray]


def read_records(
    table: Any,
    subject: str,
    time: str,
    value: str | Sequence[str],
    dose: str | None,
    covariates: Sequence[str],
) -> Records:
    """Read the columns with these names. Several of values stand along a second axis."""
    columns = _Columns(table)
    labels, places = _subjects(columns.cells(subject, "subject"), subject)
    times = columns.numbers(time, "time")
    _refuse(np.isnan(times), time, "has no time")
    if not (names := as_names(value, "value")):
        raise ValueError("value must name at least one column, got none")
    values = np.stack([columns.numbers(name, "value") for name in names], axis=1)
    values[_unobserved(columns)] = np.nan
    doses = np.zeros(len(times)) if dose is None else np.nan_to_num(columns.numbers(dose, "dose"))
    if dose is not None and _repeats_on_every_row(doses, values, places):
        raise ValueError(
            f"column {dose!r} repeats each subject's dose beside every measurement. If that is one "
            "dose, list the column in covariates and start from it; if each row does give one, put "
            "the doses on rows of their own"
        )
    constant = {
        name: _by_subject(columns.numbers(name, "covariates"), name, labels, places)
        for name in covariates
    }
    values = values[:, 0] if isinstance(value, str) else values
    return Records(labels, places, times, values, doses, constant)


def _repeats_on_every_row(doses: np.ndarray, values: np.ndarray, places: np.ndarray) -> bool:
    """Tables such as R's Theoph hold one dose in this way, which must not count again and again."""
    firsts = np.unique(places, return_index=True)[1]
    is_measured = np.isfinite(values).any(axis=1)
    dosed = np.bincount(places, is_measured & (doses != 0))
    return bool(dosed.max() > 1 and np.array_equal(doses, doses[firsts][places]))


def as_names(names: str | Sequence[str], argument: str) -> tuple[str, ...]:
    """Accept one name or several."""
    listed = list(names) if np.iterable(names) and not isinstance(names, str) else [names]
    if not all(isinstance(name, str) for name in listed):
        raise ValueError(f"{argument} must be a name or a list of names, got {names!r}")
    return tuple(dict.fromkeys(map(str, listed)))


def column_names(table: Any) -> list[Any]:
    """Return the names of a table's columns, or raise if it is no table."""
    names = getattr(getattr(table, "dtype", None), "names", None)
    names = table if isinstance(table, Mapping) else getattr(table, "columns", names)
    if names is None:
        raise ValueError(
            "table must be a data frame, a dict of columns or a record array, got "
            f"{type(table).__name__}; read a file with pandas.read_csv"
        )
    return list(names)


class _Columns:
    """The columns of a table, which must all be as long as the first that is read."""

    def __init__(self, table: Any):
        self.table, self.names, self.rows = table, column_names(table), 0

    def cells(self, name: str, argument: str) -> np.ndarray:
        if name not in self.names:
            raise ValueError(
                f"the table has no column {name!r}; set {argument}= to one of {self.names}"
            )
        column = self.table[name]
        # NumPy would turn the numbers in a list into text if any entry were text.
        cells = np.array(column, object) if isinstance(column, list | tuple) else np.asarray(column)
        if np.ma.is_masked(column):
            cells = np.where(column.mask, np.array(None), cells.astype(object))
        self.rows = self.rows or cells.size
        if cells.shape != (self.rows,) or not self.rows:
            wanted = f"each of the {self.rows} rows" if self.rows else "at least one row"
            raise ValueError(f"column {name!r} needs an entry for {wanted}, got {cells.shape}")
        return cells

    def numbers(self, name: str, argument: str) -> np.ndarray:
        cells = self.cells(name, argument)
        if cells.dtype.kind in "mMc":
            raise ValueError(
                f"column {name!r} must hold real numbers, got {cells.dtype}; give times in the "
                "unit of the vector field"
            )
        if cells.dtype.kind in "biuf":
            numbers = cells.astype(float)
        else:
            numbers = np.array([_number(cell, name, row) for row, cell in enumerate(cells)])
        _refuse(np.isinf(numbers), name, "is infinite")
        return numbers


def _text(cell: object) -> str:
    return (cell.decode() if isinstance(cell, bytes) else str(cell)).strip()


def _number(cell: Any, name: str, row: int) -> float:
    if (text := _text(cell)).lower() in _MISSING:
        return np.nan
    try:
        return float(cell)
    except (TypeError, ValueError):
        raise ValueError(
            f"column {name!r} must hold numbers, got {text!r} in row {row} (counting from 0); "
            "leave a missing entry empty"
        ) from None


def _refuse(wrong: np.ndarray, name: str, fault: str) -> None:
    if wrong.any():
        raise ValueError(f"column {name!r} {fault} in row {wrong.argmax()} (counting from 0)")


def _subjects(cells: np.ndarray, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Labels stay numbers if they all are. "NA" and "None" may be the names of subjects."""
    text = np.array(list(map(_text, cells)))
    is_text = np.array([isinstance(cell, str | bytes) for cell in cells])
    missing = np.where(is_text, text == "", np.isin(np.char.lower(text), list(_MISSING)))
    _refuse(missing, name, "has no subject")
    return np.unique(text if is_text.any() else np.array(cells.tolist()), return_inverse=True)


def _unobserved(columns: _Columns) -> np.ndarray:
    """The rows whose values NONMEM's columns mark as placeholders."""
    unobserved = np.zeros(columns.rows, bool)
    for name in columns.names:
        if (kind := str(name).upper()) in ("MDV", "EVID"):
            flags = np.nan_to_num(columns.numbers(name, "table"))
            _refuse((flags > 2) & (kind == "EVID"), name, "has a reset, which is not supported,")
            unobserved |= flags != 0
        elif name in _UNSUPPORTED and np.nan_to_num(columns.numbers(name, "table")).any():
            raise ValueError(
                f"NONMEM's column {name!r} is not supported: {_UNSUPPORTED[name]}. If the column "
                "means something else, rename it"
            )
    return unobserved


def _by_subject(
    numbers: np.ndarray, name: str, labels: np.ndarray, places: np.ndarray
) -> np.ndarray:
    """A covariate's one value for each subject, which any of its rows may give."""
    values, given = np.full(len(labels), np.nan), ~np.isnan(numbers)
    values[places[given][::-1]] = numbers[given][::-1]
    if np.isnan(values).any():
        label = labels[np.isnan(values).argmax()]
        raise ValueError(f"covariate {name!r} has no value for subject {label}")
    differs = given & (numbers != values[places])
    _refuse(differs, name, "must be constant for each subject, as a covariate, but changes")
    return values
