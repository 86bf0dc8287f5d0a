"""Error against cost, for several approximations side by side."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.ticker import LogLocator

from .._core.inputs import check_choice
from ._style import axes_or_new, plain, styles


def cost(studies: Any, curve: str = "sample", *, ax: Any = None) -> Any:
    """`studies` is a study, or a dict of them by label. Each point is marked with its size."""
    check_choice(curve, "curve", ["sample", "marginal", "average"])
    ax, studies = axes_or_new(ax), studies if isinstance(studies, Mapping) else {curve: studies}
    for (label, study), style in zip(studies.items(), styles(markers=True)):
        own, order = getattr(study, curve), np.argsort(study.sizes)
        shown = order[own.resolved[order] & np.isfinite(study.cost[order])]
        x, y = study.cost[shown], own.distance[shown]
        ax.errorbar(x, y, np.abs(own.interval[shown].T - y), label=plain(label), **style)
        for size, *place in zip(study.sizes[shown], x, y):
            ax.annotate(size, place, (5, 4), textcoords="offset points", fontsize="x-small")
    ax.set(xscale="log", yscale="log", ylabel=f"{curve} Hellinger distance")
    ax.xaxis.set_minor_locator(LogLocator(subs=(2, 5)))  # more labels would overlap
    ax.set_xlabel("cost (by default, seconds for one evaluation)")
    ax.grid(alpha=0.25)
    ax.legend(fontsize="small")
    return ax
