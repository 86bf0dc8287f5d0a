"""What the figures share. Series differ in dashes and markers too, so they read in grey."""

import itertools
from collections.abc import Iterator
from typing import Any

import matplotlib.pyplot as plt

_COLOURS = ("#0b4f8a", "#e08214", "#1b1b1b", "#7fbf7b", "#9970ab")


def styles(markers: bool = False) -> Iterator[dict[str, Any]]:
    for colour, dashes, marker in itertools.cycle(
        zip(_COLOURS, ("-", "--", ":", "-.", "-"), "osD^v")
    ):
        yield {"color": colour, "linestyle": dashes, "marker": marker if markers else None}


def axes_or_new(ax: Any) -> Any:
    return plt.subplots(figsize=(6.4, 4.4), layout="constrained")[1] if ax is None else ax


def plain(text: Any) -> str:
    """Users' names are not mathematics, and a leading underscore must not hide a legend entry."""
    text = str(text).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text
