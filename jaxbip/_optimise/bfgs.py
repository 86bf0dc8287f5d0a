"""BFGS from many starts at once, steered from the host.

Only the objective is compiled. An optimiser's own loop would take several times as long to compile.
"""

import functools
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._batch.programs import with_options
from .._batch.turns import taking_turns
from .._batch.workers import CORES, on_cpu, run_all
from .._core.inputs import float_dtype
from .iteration import PATIENCE, Descent, energy_slack

_CPU_ROWS, _ACCELERATOR_ROWS, _WORTH_SHARING = 64, 256, 5e-4  # the last in seconds
_DECREASE, _FLATTENING, _MOST_TRIALS = 1e-4, 0.9, 20


class Gradients:
    """Values and gradients of `objective(shared, x)` for any number of rows, from one program.

    An accelerator takes up to `lanes` rows side by side. On a CPU they would wait for the slowest.
    """

    def __init__(self, objective: Callable[..., Any], shared: Any, lanes: int = _ACCELERATOR_ROWS):
        self.run = taking_turns(with_options(_gradients, objective=objective))
        self.shared, self.seconds = jax.device_put(shared), math.inf
        self.rows = _CPU_ROWS if on_cpu() else lanes

    def __call__(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        (count, size), began = points.shape, time.perf_counter()
        parts = 2 * CORES if self.seconds > _WORTH_SHARING and on_cpu() else 1
        share = min(self.rows, math.ceil(count / parts))

        def work(first: int) -> np.ndarray:
            own = points[first : first + share]
            padded = np.resize(own.astype(float_dtype()), (self.rows, size))
            return np.asarray(self.run(self.shared, padded, len(own)))[: len(own)]

        both = np.concatenate(run_all(work, range(0, count, share)), dtype=float)
        self.seconds = time.perf_counter() - began
        return both[:, 0], both[:, 1:]


@functools.partial(jax.jit, static_argnames="objective")
def _gradients(shared: Any, points: jax.Array, count: Any, objective: Any) -> jax.Array:
    def both(x: jax.Array) -> jax.Array:
        return jnp.append(*jax.value_and_grad(objective, 1)(shared, x))

    if not on_cpu():
        return jax.vmap(both)(points)
    empty = jnp.zeros((len(points), 1 + points.shape[1]))
    return jax.lax.fori_loop(0, count, lambda i, rows: rows.at[i].set(both(points[i])), empty)


def bfgs(gradients: Callable[[np.ndarray], Any], starts: np.ndarray, max_steps: int) -> Descent:
    """Descend from each row until its value stops changing. The unit of x is a fair first step.

    A round tries one point for each unfinished start. Line searches bracket a step that meets the
    weak Wolfe conditions, which also cope with kinks, and with walls of failures.
    """
    x = np.array(starts, float)
    (value, slope), count = gradients(x), len(x)
    inverse, fresh = np.zeros((*x.shape, x.shape[1])), np.ones(count, bool)
    steps, stalls, trials = np.zeros((3, count), int)
    direction, (length, low, high, longest) = 0 * x, np.zeros((4, count))
    due = active = np.isfinite(value) & np.isfinite(slope).all(axis=1)
    with np.errstate(all="ignore"):
        while (active := active & (steps < max_steps) & (stalls < PATIENCE)).any():
            if (i := np.flatnonzero(due & active)).size:
                if (j := i[fresh[i]]).size:
                    gains = 1 / np.maximum(np.linalg.norm(slope[j], axis=1), 1)
                    inverse[j] = gains[:, None, None] * np.eye(x.shape[1])
                direction[i] = -(inverse[i] @ slope[i, :, None])[..., 0]
                # A long step could cross a bounded prior, to where its bijection is flat.
                longest[i] = np.min((3 + np.abs(x[i]) / 2) / np.abs(direction[i]), axis=1)
                length[i], low[i], high[i], trials[i] = np.minimum(longest[i], 1), 0, np.inf, 0

            i = np.flatnonzero(active)
            step = length[i, None] * direction[i]
            (trial, trial_slope), promise = gradients(x[i] + step), np.vecdot(slope[i], step)
            rise, bend, slack = trial - value[i], trial_slope - slope[i], energy_slack(value[i])
            curvature = np.vecdot(bend, step)
            lower = (rise <= _DECREASE * promise + slack) & np.isfinite(curvature)
            trials[i] += 1
            spent = ~(promise < -slack) & (high[i] < np.inf) | (trials[i] >= _MOST_TRIALS)
            flatter = curvature >= (_FLATTENING - 1) * promise
            moves = lower & (flatter | spent | (length[i] >= longest[i]))

            low[i], high[i] = np.where(lower, (length[i], high[i]), (low[i], length[i]))
            parabola = np.fmin(np.fmax(promise / (2 * (promise - rise)), 0.1), 0.5) * length[i]
            within = np.where(low[i] > 0, (low[i] + high[i]) / 2, parabola)
            length[i] = np.where(high[i] < np.inf, within, np.minimum(4 * length[i], longest[i]))

            j = i[moves]
            x[j], value[j], slope[j] = x[j] + step[moves], trial[moves], trial_slope[moves]
            if (learns := moves & (curvature > 0)).any():
                j = i[learns]
                inverse[j], fresh[j] = _updated(inverse[j], step[learns], bend[learns], fresh[j]), 0
            fresh[i[spent & ~moves]] = True
            due = np.zeros(count, bool)
            due[i] = moves | spent
            steps += due
            stalls[i] = np.where(moves & (rise < -slack), 0, stalls[i] + due[i])
    return Descent(x, value, slope, stalls >= PATIENCE)


def _updated(inverse: np.ndarray, s: np.ndarray, y: np.ndarray, fresh: np.ndarray) -> np.ndarray:
    """The BFGS update of inverse Hessians H, after a factor s'y / y'Hy on fresh or timid ones.

    BFGS soon corrects an H that is too large, but not one that is too small.
    """
    image, curvature = (inverse @ y[..., None])[..., 0], np.vecdot(s, y)[:, None]
    ratio = np.vecdot(y, image)[:, None] / curvature
    gain = np.where(fresh[:, None] | (ratio < 1), 1 / ratio, 1)
    half = s[..., None] * (((1 + gain * ratio) / 2 * s - gain * image) / curvature)[:, None]
    return gain[..., None] * inverse + half + half.swapaxes(1, 2)
