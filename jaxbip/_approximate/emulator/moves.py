"""Hamiltonian Monte Carlo on the host, for many short chains that share their tuning."""

import math
from collections.abc import Callable

import numpy as np

from ..._modes.optimisers import Gradients

_ACCEPTANCE = 0.85  # a little above the usual 0.8, so that chains enter a posterior's thin parts
_ADAPTATION_RATE = 1.5  # of the log step; it can be large, as each acceptance is a mean of many
_FIRST_STEP = 0.5  # in standard deviations
_LONGEST_STEP = 1.2  # the leapfrog steps of a Gaussian are unstable from two
_MOST_LEAPS = 48  # bounds the cost of a trajectory
_STAGE = 4  # transitions of warm-up, after which the chains' covariance becomes the metric
_STRAY = 10  # interquartile ranges above the median energy: such a chain is stuck on its way in


def hamiltonian_chains(
    energy: Gradients,
    log_factor: Callable[[np.ndarray], np.ndarray] | None,
    starts: np.ndarray,
    root: np.ndarray,
    draws: int,
    warmup: int,
    generator: np.random.Generator,
) -> np.ndarray:
    """Draw (lanes, draws, dimension) from exp(log_factor - energy), given a rough covariance root.

    The factor enters only the acceptance, so it may have sharp edges. `warmup` counts stages.
    """
    (lanes, size), step = starts.shape, _FIRST_STEP
    state: tuple[np.ndarray, ...] = starts, *energy(starts)

    def transition() -> tuple[tuple[np.ndarray, ...], float]:
        """Return the next state, and the mean chance of acceptance but for the factor."""
        (x, before, gradient), velocity = state, generator.standard_normal((lanes, size))
        leaps = min(_MOST_LEAPS, math.ceil(math.pi / 2 / step))  # a quarter turn forgets the start
        steps = step * generator.uniform(0.5, 1.3, (lanes, 1))  # so that no direction resonates
        rise = -before - np.sum(velocity**2, axis=1) / 2
        with np.errstate(over="ignore", invalid="ignore"):  # a trajectory that blows up is refused
            for _ in range(leaps):
                velocity -= steps / 2 * gradient @ root
                x = x + steps * velocity @ root.T
                after, gradient = energy(x)
                velocity -= steps / 2 * gradient @ root
            rise += after + np.sum(velocity**2, axis=1) / 2
            whole = rise if log_factor is None else rise + log_factor(state[0]) - log_factor(x)
            smooth, chances = np.nan_to_num(np.exp(-np.maximum([rise, whole], 0)))
        moves = generator.random(lanes) < chances
        new = [np.where(moves, a.T, b.T).T for a, b in zip((x, after, gradient), state)]
        return tuple(new), smooth.mean()

    for stage in range(warmup):
        visited = []
        for _ in range(_STAGE):
            state, acceptance = transition()
            step = min(
                step * math.exp(_ADAPTATION_RATE * (acceptance - _ACCEPTANCE)), _LONGEST_STEP
            )
            visited.append(state[0])
        low, median, high = np.quantile(state[1], [0.25, 0.5, 0.75])
        sound = np.flatnonzero(state[1] <= median + _STRAY * max(1, high - low))
        rows = np.r_[sound, generator.choice(sound, lanes - len(sound))]
        state = tuple(part[rows] for part in state)
        if stage < warmup - 1:  # the last stage tunes the step for the final metric
            points = np.vstack([x[sound] for x in visited[_STAGE // 2 :]])
            z = np.linalg.solve(root, (points - points.mean(axis=0)).T)
            root = root @ np.linalg.cholesky((z @ z.T + size * np.eye(size)) / (len(points) + size))
    kept = []
    for _ in range(draws):
        state = transition()[0]
        kept.append(state[0])
    return np.stack(kept, axis=1)
