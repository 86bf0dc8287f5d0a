"""Plain-text tables for results."""

from collections.abc import Sequence


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows)]
    lines = ("  ".join(map(str.rjust, row, widths)).rstrip() for row in (header, *rows))
    return "\n".join(lines)
