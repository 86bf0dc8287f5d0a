"""The log-log plot of a convergence study."""

from typing import Any

import numpy as np

from ._style import axes_or_new


def convergence(study: Any, ax: Any = None) -> Any:
    """Both curves with 95% error bars, bounds, predicted slopes, and arrows for upper limits."""
    ax = axes_or_new(ax)
    ax.set(
        xscale="log",
        xlim=(study.sizes.min() / 1.2, study.sizes.max() * 1.2),
        yscale="log",
        xlabel="size N",
        ylabel="Hellinger distance from the exact posterior",
    )
    name = "sample (RMS)" if study.realisations else "distance"
    handles = _draw_curve(ax, study.sample, name, "#0b4f8a", "o", "--")
    if study.realisations:
        handles += _draw_curve(ax, study.marginal, "marginal", "#e08214", "s", ":")
    ax.set_xticks(study.sizes, [str(size) for size in study.sizes])
    ax.set_xticks([], minor=True)
    ax.grid(alpha=0.25)
    ax.legend(handles=handles, loc="lower left", fontsize="small")
    return ax


def _draw_curve(ax: Any, curve: Any, name: str, colour: str, marker: str, dashes: str) -> list[Any]:
    order = np.argsort(curve.sizes)
    shown, limits = order[curve.resolved[order]], order[~curve.resolved[order]]
    sizes, distance = curve.sizes, curve.distance
    label = name
    if curve.fitted.any():
        label += f": rate {curve.rate:.2f} $\\pm$ {curve.rate_interval[1] - curve.rate:.2f}"
    errors = np.abs(curve.interval[shown].T - distance[shown])
    style = {"color": colour, "marker": marker, "markersize": 5}
    handles, band = [], (sizes[shown], curve.lower[shown], curve.upper[shown])
    if len(shown):
        handles = [
            ax.errorbar(
                sizes[shown], distance[shown], errors, capsize=3, linewidth=1, label=label, **style
            ),
            ax.fill_between(*band, color=colour, alpha=0.2, label=f"{name}: bounds"),
        ]
    if len(limits):
        style |= {"marker": "v", "markersize": 7, "linestyle": "none", "markerfacecolor": "none"}
        handles += ax.plot(sizes[limits], distance[limits], label=f"{name}: upper limit", **style)
    if curve.predicted_rate is not None and len(shown) > 1:
        anchor = shown[curve.fitted[shown]][-1] if curve.fitted.any() else shown[-1]
        span = np.geomspace(sizes.min(), sizes.max(), 200)
        guide = distance[anchor] * (span / sizes[anchor]) ** -curve.predicted_rate
        label = f"predicted slope $N^{{-{curve.predicted_rate:g}}}$"
        handles += ax.plot(
            span[guide < 1], guide[guide < 1], dashes, color=colour, linewidth=1.5, label=label
        )
    return handles
