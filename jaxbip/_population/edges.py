"""The farthest draws of each subject, gathered into a few points at which to check a solver."""

from typing import NamedTuple, Self

import numpy as np

from .joint import Layout


class Edges(NamedTuple):
    """A point for each feature's greatest value, and one for its least.

    In it, each subject has the xi and the label of its own most extreme draw. Its g and its mode
    are those of the draw that is the most extreme of all.

    Attributes:
        heights: the signed feature at the draw behind each label.
    """

    labels: np.ndarray
    points: np.ndarray
    heights: np.ndarray

    @classmethod
    def of(cls, layout: Layout, labels: np.ndarray, v: np.ndarray, features: np.ndarray) -> Self:
        """Gather them from draws, whose features have the shape (draw, feature, subject)."""
        heights = np.nan_to_num(np.hstack([features, -features]), nan=-np.inf)
        heights = np.concatenate([heights.max(axis=-1, keepdims=True), heights], axis=-1)
        return cls._highest(layout, labels[:, None], v[:, None], heights)

    def joined(self, layout: Layout, other: "Edges") -> Self:
        """Return the edges of both sets of draws."""
        return self._highest(layout, *map(np.stack, zip(self, other)))

    @classmethod
    def _highest(
        cls, layout: Layout, labels: np.ndarray, v: np.ndarray, heights: np.ndarray
    ) -> Self:
        best = heights.argmax(axis=0)[None]
        owners = np.r_[[0] * layout.shared, np.tile(1 + np.arange(layout.subjects), layout.own)]
        choices = (labels, best), (v, best[..., owners]), (heights, best)
        return cls(*(np.take_along_axis(x, draws, axis=0)[0] for x, draws in choices))
