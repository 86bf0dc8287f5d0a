"""The figure that `plot()` draws for each kind of result."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from scipy import special

from .._approximate.emulator.emulator import Emulator, LeaveOneOut
from .._approximate.filter.paths import FilteredPaths
from .._approximate.solver.randomise import Paths
from .._core.inputs import PyTree
from .._distance.result import Distance
from .._hierarchy.diffusion import DiffusionLimit
from .._hierarchy.evidence import HyperPosterior
from .._modes.laplace import Laplace
from .._modes.map_estimate import MapEstimate
from .._problem.modes import Modes
from .._runtime.results import Result
from .._sample.each import SampleBatch
from .._sample.reweight import Reweighted
from .._sample.samples import Samples
from .._study.choice import SizeChoice
from .._study.curve import Curve
from .._study.results import Study
from .._study.theory.bounds import ErrorAnalysis
from .._study.theory.shifts import Shifts
from . import _studies
from ._chains import density, histogram, trace
from ._field import field
from ._style import BLUE, ORANGE, axes_or_new, panels, plain, styles

_MOST_PANELS = 6  # rows of a figure; more would not fit a screen
_MOST_SERIES = 5  # that have a legend entry; the styles repeat after so many
_MOST_LINES = 64  # of an ensemble; more would fill its band with ink
_MOST_MARKED = 30  # entries of a block get markers; a longer one is drawn as a line
_CURVE_POINTS = 200  # enough for a smooth line
_LEAST_SHOWN = 1e-4  # of the largest weight; a density under it cannot be told from the axis
_LINE_HEIGHT = 0.19  # inches, of a line of 9-point text
_CHARACTER_WIDTH = 0.076  # inches, of one of its characters


@functools.singledispatch
def result(result: Result, ax: Axes | None = None) -> Any:
    """Draw the usual figure of any result, as its method `plot` does.

    It returns the axes, or an array of them if the figure has several panels; those take the
    place of `ax`. A result that is only a table, such as a `HypothesisReport`, is drawn as text.
    """
    lines, own = str(result).splitlines(), axes_or_new(ax)
    if ax is None:
        size = _CHARACTER_WIDTH * (max(map(len, lines)) + 4), _LINE_HEIGHT * (len(lines) + 1)
        own.figure.figure.set_size_inches(size)
    own.text(0, 1, plain("\n".join(lines)), family="monospace", fontsize=9, va="top")
    own.set_axis_off()
    return own


result.register(Study, _studies.convergence)
result.register(Curve, _studies.curve)
result.register(Distance, _studies.distance)
result.register(SizeChoice, _studies.trials)
result.register(ErrorAnalysis, _studies.bounds)
result.register(Shifts, _studies.shifts)


@result.register(Samples)
def _samples(samples: Samples, ax: Axes | None = None) -> Any:
    """Draw the first field, and a trace and a density of the first few other entries."""
    points, mean = samples.points, samples.mean
    fields = [name for name in points if points[name].size // mean[name].size <= 2][:1]
    entries = _entries({n: samples.draws[n] for n in samples.names if n not in fields}, 2)
    axes = panels(ax, [2] * len(fields) + [1] * len(entries) or [1], 2)
    for name in fields:
        if points[name].size > mean[name].size:
            field(samples, name, ax=axes[0])
        else:
            axes[0, 1].remove()
            axes[0, 0].set_subplotspec(axes[0, 0].get_gridspec()[0, :])
            axes[0, 1] = field(samples, name, ax=axes[0, 0])
    for (left, right), (name, index) in zip(axes[len(fields) :], entries):
        trace(samples, name, index, ax=left)
        density(samples, name, index, ax=right)
    return axes


@result.register(SampleBatch)
def _batch(batch: SampleBatch, ax: Axes | None = None) -> Any:
    """Draw each sample posterior's mean and central 90% interval, against its realisation."""
    axes, columns = _entry_panels(ax, batch.draws, 2)
    for own, (label, draws) in zip(axes, columns):
        numbers = np.arange(len(draws))
        own.vlines(numbers, *np.quantile(draws, [0.05, 0.95], axis=1), color=BLUE, alpha=0.5)
        own.plot(numbers, draws.mean(axis=1), ".", color=BLUE)
        own.set(xlabel="realisation", ylabel=label)
    axes[0].set_title("means and 90% intervals")
    return _squeezed(axes)


@result.register(Reweighted)
def _reweighted(weighted: Reweighted, ax: Axes | None = None) -> Any:
    axes, columns = _entry_panels(ax, weighted.draws, 1)
    for own, (label, draws) in zip(axes, columns):
        own.plot(*histogram(draws, weighted.weights), color=BLUE, label="reweighted")
        own.plot(*histogram(draws), "--", color=ORANGE, label="approximate")
        own.set(xlabel=label, ylabel="density")
    axes[0].legend(fontsize="small")
    return _squeezed(axes)


@result.register(HyperPosterior)
def _hyperposterior(posterior: HyperPosterior, ax: Axes | None = None) -> Any:
    """Draw the marginal density of each hyperparameter, over the nodes that have mass."""
    axes = panels(ax, [1] * len(posterior.grid))[:, 0]
    for axis, (own, (name, grid)) in enumerate(zip(axes, posterior.grid.items())):
        weights = np.moveaxis(posterior.weights, axis, 0).reshape(len(grid), -1).sum(axis=1)
        widths = np.abs(np.gradient(grid))
        shown = (weights > _LEAST_SHOWN * weights.max()) & (widths > 0)
        own.plot(grid[shown], weights[shown] / widths[shown], color=BLUE)
        own.set(xlabel=plain(name), ylabel="posterior density")
    return _squeezed(axes)


@result.register(DiffusionLimit)
def _drift(limit: DiffusionLimit, ax: Axes | None = None) -> Axes:
    """Draw the drift around the value of delta to which it pulls."""
    wide = np.geomspace(1e-12, 1e12, 10 * _CURVE_POINTS)
    centre = wide[np.argmax(limit.drift(wide) < 0)]
    ax, delta = axes_or_new(ax), np.geomspace(centre / 4, 2 * centre, _CURVE_POINTS)
    ax.plot(delta, limit.drift(delta), color=BLUE)
    ax.axhline(0, color="0.6", linewidth=1)
    ax.set(xlabel="delta", ylabel="drift")
    return ax


@result.register(Laplace)
def _laplace(fit: Laplace, ax: Axes | None = None) -> Any:
    axes, blocks = _block_panels(ax, fit.mean, 0)
    for own, mean, sd in zip(axes, blocks, _named(fit.sd).values()):
        entries, reach = np.arange(len(mean)), 2 * np.ravel(sd)
        if len(mean) <= _MOST_MARKED:
            own.errorbar(entries, mean, reach, fmt="o", color=BLUE, capsize=3)
        else:
            own.fill_between(entries, mean - reach, mean + reach, color=BLUE, alpha=0.2)
            own.plot(mean, color=BLUE)
    axes[0].set_title(r"mean $\pm$ 2 sd")
    return _squeezed(axes)


@result.register(MapEstimate)
def _map_estimate(estimate: MapEstimate, ax: Axes | None = None) -> Any:
    axes, blocks = _block_panels(ax, estimate.u, np.ndim(estimate.log_density))
    for own, values in zip(axes, blocks):
        rows = values.reshape(-1, values.shape[-1])[:_MOST_LINES]
        marks = "o" if rows.shape[1] <= _MOST_MARKED else "-"
        own.plot(rows.T, marks, color=BLUE, alpha=1 if len(rows) == 1 else 0.3)
    axes[0].set_title("MAP estimates" if np.ndim(estimate.log_density) else "MAP estimate")
    return _squeezed(axes)


@result.register(Modes)
def _modes(modes: Modes, ax: Axes | None = None) -> Any:
    axes, blocks = _block_panels(ax, modes.u, 1)
    for own, rows in zip(axes, blocks):
        marked = rows.shape[1] <= _MOST_MARKED
        for row, mass, style in zip(rows[:_MOST_SERIES], modes.mass, styles(marked)):
            own.plot(row, label=f"mass {mass:.3g}", **style)
    axes[0].legend(fontsize="small")
    return _squeezed(axes)


@result.register(Paths)
def _paths(paths: Paths, ax: Axes | None = None) -> Any:
    axes, columns = _entry_panels(ax, _named(paths.states, "z"), 2)
    order = np.argsort(paths.times)
    for own, (label, states) in zip(axes, columns):
        lines = states[:_MOST_LINES, order].T
        own.plot(paths.times[order], lines, color=BLUE, alpha=0.4, linewidth=0.7)
        own.set(xlabel="t", ylabel=label)
    return _squeezed(axes)


@result.register(FilteredPaths)
def _filtered(found: FilteredPaths, ax: Axes | None = None) -> Any:
    """Draw the first entries of the state, and then the data over the paths' predictions."""
    order = np.argsort(found.times)
    times = found.times[order]

    def columns(tree: PyTree, axis: int = 0) -> list[np.ndarray]:
        rows = [np.moveaxis(x, axis, 0)[order] for x in jax.tree.leaves(tree)]
        return [y for x in rows for y in x.reshape(*x.shape[: 1 + axis], -1).T]

    labels = [
        plain(f"z{jax.tree_util.keystr(path)}{list(index) if index else ''}")
        for path, x in jax.tree.leaves_with_path(found.mean)
        for index in np.ndindex(x.shape[1:])
    ]
    states = list(zip(labels, columns(found.mean), columns(found.sd), columns(found.paths, 1)))
    states, data = states[: _MOST_PANELS - 1], columns(found.data)[:_MOST_SERIES]
    axes = panels(ax, [1] * (len(states) + 1))[:, 0]
    for own, (label, mean, sd, paths) in zip(axes, states):
        own.fill_between(times, mean - 2 * sd, mean + 2 * sd, color=BLUE, alpha=0.2, linewidth=0)
        own.plot(times, mean, color=BLUE, label=r"filtered mean $\pm$ 2 sd")
        own.plot(times, paths[0], color=ORANGE, linewidth=1, label="one path, given all data")
        own.set(ylabel=label)
    for paths, values, style in zip(columns(found.predictions, 1), data, styles(True)):
        axes[-1].plot(times, paths[:_MOST_LINES].T, color=style["color"], alpha=0.1, linewidth=1)
        axes[-1].plot(times, values, ".", color="0.15", markersize=4)
    axes[0].legend(fontsize="small")
    axes[-1].set(xlabel="time", ylabel="data and predictions")
    return axes


@result.register(LeaveOneOut)
def _leave_one_out(check: LeaveOneOut, ax: Axes | None = None) -> Axes:
    """Draw a quantile plot, which follows the diagonal if the predicted errors are right."""
    ax, scores = axes_or_new(ax), np.sort(np.real(check.scores), axis=None)
    quantiles = special.ndtri((np.arange(len(scores)) + 0.5) / len(scores))
    ax.plot(quantiles, scores, ".", color=BLUE)
    ax.axline((0, 0), slope=1, color="0.6", linewidth=1)
    ax.set(xlabel="standard normal quantile", ylabel="leave-one-out error / predicted sd")
    return ax


@result.register(Emulator)
def _emulator(emulator: Emulator, ax: Axes | None = None) -> Any:
    return design(_named(emulator.points), ax)


def design(points: Mapping[str, np.ndarray], ax: Axes | None = None) -> Any:
    """Draw the first few entries of u at which an emulator ran its model, in order."""
    axes, columns = _entry_panels(ax, points, 1)
    for own, (label, values) in zip(axes, columns):
        own.plot(values, "k.")
        own.set(xlabel="run", ylabel=label)
    return _squeezed(axes)


def _named(tree: PyTree, name: str = "u") -> dict[str, np.ndarray]:
    """Return the leaves of a pytree under their keys; one bare array gets `name`."""
    return {
        jax.tree_util.keystr(path, simple=True, separator=".") or name: np.asarray(leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _entries(arrays: Mapping[str, np.ndarray], leading: int) -> list[tuple[str, int]]:
    """Return the names and flat indices of the first few scalars behind the `leading` axes."""
    sizes = {name: min(math.prod(x.shape[leading:]), _MOST_PANELS) for name, x in arrays.items()}
    return [(name, i) for name, size in sizes.items() for i in range(size)][:_MOST_PANELS]


def _entry_panels(
    ax: Axes | None, arrays: Mapping[str, np.ndarray], leading: int
) -> tuple[np.ndarray, list[tuple[str, np.ndarray]]]:
    """Return a panel for each of the first few scalars, and each one's label and values."""
    columns = []
    for name, index in _entries(arrays, leading):
        x = np.real(arrays[name]).astype(float)
        label = name if x.ndim == leading else f"{name}[{index}]"
        columns.append((plain(label), x.reshape(*x.shape[:leading], -1)[..., index]))
    return panels(ax, [1] * len(columns))[:, 0], columns


def _block_panels(ax: Axes | None, u: PyTree, leading: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return a labelled panel for each of the first few blocks of u, and the flattened blocks."""
    blocks = dict(list(_named(u).items())[:_MOST_PANELS])
    axes = panels(ax, [1] * len(blocks))[:, 0]
    for own, name in zip(axes, blocks):
        own.set(xlabel="entry", ylabel=plain(name))
        own.locator_params("x", integer=True, min_n_ticks=1)
    return axes, [x.reshape(*x.shape[:leading], -1) for x in blocks.values()]


def _squeezed(axes: np.ndarray) -> Any:
    return axes[0] if len(axes) == 1 else axes
