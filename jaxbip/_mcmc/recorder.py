"""Keep what the user wants of the draws, a block at a time."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._batch.engine import map_rows
from .._batch.memory import require_memory
from .._core.functions import Function
from .._core.inputs import PyTree, float_dtype, tree_size
from .._model.prior import Prior
from .._optimise.descent import FEW_UNKNOWNS
from .._optimise.roots import Root
from .samples import Samples

_SPOT_CHECKS, _MONITORS = 256, 16


class Recorder:
    """Without `keep` it stores the white draws. With it, only those functions, and moments of u."""

    def __init__(self, prior: Prior, keep: Any, chains: int, draws: int, hidden: int):
        """The first `hidden` white coordinates of each draw are noise, and are dropped."""
        self.prior, self.shape, self.hidden = prior, (chains, draws), hidden
        self.keep = None if keep is None else _as_functions(keep, prior)
        stored = prior.dimension
        if self.keep is not None:
            stored = tree_size(jax.eval_shape(_kept, (prior, self.keep), np.zeros(stored))[0])
        require_memory(2 * chains * draws * (stored + _MONITORS), f"{chains} x {draws} draws")

    def start(self, root: Root | None) -> None:
        """`root` says which directions are worth monitoring where there are too many for all."""
        size, total = self.prior.dimension, self.shape[0] * self.shape[1]
        leading = getattr(self.prior.hyperparameters, "dimension", 0)
        root = None if self.hidden else root
        self.directions = None if size <= FEW_UNKNOWNS else _directions(root, size, leading)
        self.white = np.empty((*self.shape, size), float_dtype()) if self.keep is None else None
        self.due = np.linspace(0, total - 1, min(total, _SPOT_CHECKS)).astype(int)
        self.spots: list[np.ndarray] = []
        self.kept: list[PyTree] = []
        self.monitors: list[np.ndarray] = []
        self.moments: Any = None
        self.count = 0

    def add(self, points: np.ndarray) -> None:
        """White draws, as (chain, draw, dimension)."""
        points = points[..., self.hidden :]
        chains, draws, size = points.shape
        draw, chain = np.divmod(self.due, chains)
        inside = (self.count <= draw) & (draw < self.count + draws)
        self.spots.append(points[chain[inside], draw[inside] - self.count])
        if self.white is not None:
            self.white[:, self.count : self.count + draws] = points
        else:
            self.monitors.append(self._monitored(points))
            kept, u = map_rows(_kept, (self.prior, self.keep), points.reshape(-1, size))
            self.kept.append(jax.tree.map(lambda x: x.reshape(chains, draws, *x.shape[1:]), kept))
            self._accumulate(u, chains * self.count, chains * draws)
        self.count += draws

    def _monitored(self, points: np.ndarray) -> np.ndarray:
        return points if self.directions is None else points @ self.directions.T

    def _accumulate(self, u: dict[str, np.ndarray], old: int, new: int) -> None:
        """Merge means and sums of squares about them, which loses no precision to a large mean."""
        self.moments = self.moments or dict.fromkeys(u, (0.0, 0.0))
        for name, values in u.items():
            (mean, squares), centre = self.moments[name], values.mean(axis=0, dtype=float)
            gap, share = centre - mean, new / (old + new)
            squares = squares + np.sum((values - centre) ** 2, axis=0) + gap**2 * old * share
            self.moments[name] = mean + share * gap, squares

    @property
    def spot_checks(self) -> np.ndarray:
        """White draws from all over the run."""
        return np.vstack(self.spots)

    def samples(self, method: str, **summary: Any) -> Samples:
        kept = moments = None
        if self.white is None:
            kept = jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), *self.kept)
            freedom = self.shape[0] * self.shape[1] - 1
            moments = {name: (mean, sq / freedom) for name, (mean, sq) in self.moments.items()}
        monitors = np.hstack(self.monitors) if self.white is None else self._monitored(self.white)
        return Samples(
            method, self.prior, self.white, self.spot_checks, monitors, kept, moments, **summary
        )


def _directions(root: Root | None, size: int, leading: int) -> np.ndarray:
    """The best-informed directions, others down the spectrum, and some coordinates."""
    rows = np.zeros((0, size)) if root is None else root.informed()
    spread = np.linspace(0, len(rows) - 1, min(len(rows), _MONITORS)).astype(int)
    chosen = np.union1d(np.arange(min(len(rows), _MONITORS)), spread)
    places = np.union1d(np.arange(leading), np.geomspace(1, size, _MONITORS).astype(int) - 1)
    return np.vstack([rows[chosen], places[:, None] == np.arange(size)])


def _as_functions(keep: Any, prior: Prior) -> dict[str, Callable[..., Any]]:
    if not isinstance(keep, Mapping) or not all(isinstance(name, str) for name in keep):
        raise ValueError(f"keep must be a dict from names to functions of u, got {keep!r}")
    return {name: Function(f, f"keep[{name!r}]").frozen(prior.template) for name, f in keep.items()}


def _kept(shared: Any, w: jax.Array) -> tuple[PyTree, PyTree]:
    prior, keep = shared
    u = prior.to_u(w)
    kept = {name: u[name] for name in getattr(prior.hyperparameters, "blocks", ())}
    return kept | {name: jnp.asarray(f(u)) for name, f in keep.items()}, prior.named(u)
