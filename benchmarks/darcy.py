"""Batches of Darcy solves, beside SciPy's sparse and banded solvers on the same matrix."""

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import spsolve

import jaxbip as jb

from .timing import print_table, race

COUNT, PEER_COUNT = 64, 4  # the peers' times are scaled up from their first solves


def diagonals(a):
    """The bilinear stiffness matrix's main and lower diagonals, by offset."""
    width = a.shape[1] - 1
    inner = np.arange(width) < width - 1  # no coupling from the end of a line to the next line
    return {
        0: 2 / 3 * (a[:-1, :-1] + a[1:, :-1] + a[:-1, 1:] + a[1:, 1:]),
        1: -(a[:-1, 1:] + a[1:, 1:]) / 6 * inner,
        width - 1: -a[1:, :-1] / 3 * inner[::-1],
        width: -(a[1:, :-1] + a[1:, 1:]) / 6,
        width + 1: -a[1:, 1:] / 3 * inner,
    }


def by_spsolve(a, loads):
    parts = diagonals(a)
    lower = sparse.diags_array(
        [d.ravel()[: len(loads) - k] / (1 + (k == 0)) for k, d in parts.items()],
        offsets=[-k for k in parts],
    )
    return spsolve((lower + lower.T).tocsc(), loads, permc_spec="MMD_AT_PLUS_A")


def by_bands(a, loads):
    bands = np.zeros((a.shape[1] + 1, len(loads)), order="F")
    for offset, diagonal in diagonals(a).items():
        bands[offset] = diagonal.ravel()
    return linalg.solveh_banded(bands, loads, lower=True, overwrite_ab=True, check_finite=False)


def log_coefficients(name, cells):
    shape = (cells, cells)
    if name == "rough, contrast 1e6":
        return np.log(1e6) * np.random.default_rng(0).random((COUNT, *shape))
    field = jb.GaussianField(shape, regularity=2.5, length_scale=0.4, boundary="neumann")
    draws = np.asarray(field.sample(0, (COUNT,)))
    spans = np.ptp(draws, axis=(1, 2), keepdims=True)
    return draws * np.log({"smooth, contrast 10": 10, "smooth, contrast 1e6": 1e6}[name]) / spans


def row(name, cells):
    logs, nodes = log_coefficients(name, cells), np.array([[1, 1], [2, 3], [3, 2]]) * cells // 4
    model, loads = jb.Darcy((cells, cells), nodes / cells), np.full((cells - 1) ** 2, cells**-2.0)
    places = (nodes[:, 0] - 1) * (cells - 1) + nodes[:, 1] - 1

    def peer(solve):
        return lambda: np.array([solve(np.exp(u), loads)[places] for u in logs[:PEER_COUNT]])

    results = race(
        {"jaxbip": lambda: model.map(logs), "sparse": peer(by_spsolve), "banded": peer(by_bands)}, 3
    )
    cold, warm, answer = results.pop("jaxbip")
    for _, _, theirs in results.values():
        np.testing.assert_allclose(answer[:PEER_COUNT], theirs, rtol=1e-8)
    ratios = [f"{time * COUNT / PEER_COUNT / warm:.3g}" for _, time, _ in results.values()]
    return [name, cells, f"{cold:.1f}", f"{1e3 * warm / COUNT:.2g}", *ratios]


def darcy_solves():
    print(f"{COUNT} Darcy solves; ratios are peer / jaxbip, warm\n")
    names = "smooth, contrast 10", "smooth, contrast 1e6", "rough, contrast 1e6"
    rows = [row(name, cells) for name in names for cells in (64, 128)]
    print_table(["coefficient", "cells", "cold s", "ms per solve", "spsolve", "banded"], rows)
