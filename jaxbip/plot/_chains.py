"""One scalar of one or several runs. `samples` is a result, or a dict of them by label."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpyro import diagnostics

from .._core.inputs import check_choice
from ._style import axes_or_new, plain, styles


def _series(samples: Any, name: str, index: Any) -> Iterator[tuple[np.ndarray, dict[str, Any]]]:
    runs = samples if isinstance(samples, Mapping) else {samples.method: samples}
    for (label, run), style in zip(runs.items(), styles()):
        check_choice(name, "name", list(run.draws))
        values = np.asarray(run.draws[name], float)
        yield values.reshape(*values.shape[:2], -1)[..., index], style | {"label": plain(label)}


def _entry(samples: Any, name: str, index: int) -> str:
    run = next(iter(samples.values())) if isinstance(samples, Mapping) else samples
    return name if run.draws[name].ndim == 2 else f"{name}[{index}]"


def _labelled(ax: Any, xlabel: str, ylabel: str) -> Any:
    ax.set(xlabel=plain(xlabel), ylabel=plain(ylabel))
    ax.legend(fontsize="small")
    return ax


def trace(samples: Any, name: str, index: int = 0, *, ax: Any = None) -> Any:
    """The first chain of each run. `index` picks an entry of the flattened array."""
    ax = axes_or_new(ax)
    for values, style in _series(samples, name, index):
        ax.plot(values[0], **style | {"linewidth": 0.5, "linestyle": "-"})
    return _labelled(ax, "draw", _entry(samples, name, index))


def autocorrelation(
    samples: Any, name: str, index: int = 0, *, lags: int = 200, ax: Any = None
) -> Any:
    """Averaged over the chains."""
    ax = axes_or_new(ax)
    for values, style in _series(samples, name, index):
        ax.plot(diagnostics.autocorrelation(values, axis=1).mean(axis=0)[: lags + 1], **style)
    return _labelled(ax, "lag", f"autocorrelation of {_entry(samples, name, index)}")


def density(samples: Any, name: str, index: int = 0, *, ax: Any = None) -> Any:
    """Histograms of the pooled chains, drawn as lines."""
    ax = axes_or_new(ax)
    for values, style in _series(samples, name, index):
        edges = np.histogram_bin_edges(values, 40, tuple(np.quantile(values, [0.001, 0.999])))
        ax.plot((edges[1:] + edges[:-1]) / 2, np.histogram(values, edges, density=True)[0], **style)
    return _labelled(ax, _entry(samples, name, index), "density")
