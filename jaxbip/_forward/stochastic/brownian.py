"""Brownian increments that stay on one path when the steps are halved."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from ..._core.inputs import Shape
from ..._core.randomness import quick_normals
from .model import Schedule

_WHOLE = 1e-6  # of a step; an interval that is longer by less has only been rounded


def steps_between(nodes: np.ndarray, steps: int) -> Schedule:
    """Cut each interval into equal steps, none longer than the whole span over `steps`.

    The steps are those of the coarsest grid that halves into them, so that doubling `steps`
    keeps the moves, and with them the random numbers.
    """
    shares = np.diff(nodes) / (nodes[-1] - nodes[0] or 1)

    def fits(count: int) -> bool:
        return bool(np.all(np.abs(count * shares - np.round(count * shares)) < _WHOLE))

    # A grid that meets every time is kept exactly. Another is rounded up, as little as need be.
    exact, halvings = fits(steps), 0
    while steps % 2 == 0 and (fits(steps // 2) if exact else steps // 2 >= len(shares)):
        steps, halvings = steps // 2, halvings + 1
    counts = np.maximum(np.ceil(steps * shares - _WHOLE), shares > 0).astype(int)
    return Schedule(nodes, counts, halvings)


def increments(key: jax.Array, halvings: int, shape: Shape) -> jax.Array:
    """Return the increments of standard Brownian motions over the 2^`halvings` parts of [0, 1].

    This is Levy's construction: the first normal gives the whole increment, and each further one
    splits an increment at its middle. More halvings draw the same normals first.
    """
    count = 2**halvings
    normals = quick_normals(key, count * math.prod(shape), 0)[0].reshape(count, *shape)
    parts = normals[:1]
    for level in range(halvings):
        bridge = normals[2**level : 2 ** (level + 1)] * 2 ** (-level / 2 - 1)
        parts = jnp.stack([parts / 2 + bridge, parts / 2 - bridge], axis=1).reshape(-1, *shape)
    return parts
