"""One chain for each realisation of a random problem."""

import dataclasses
import functools
import os
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from .._core.inputs import KeyLike, PyTree, as_count, as_key
from .._core.module import replaced
from .._core.randomness import folded_in
from .._core.tables import Table
from .._modes.descent import MAX_STEPS, each
from .._modes.gauss_newton import LocalModel, gauss_newton
from .._modes.search import search_modes
from .._priors.format_1 import as_checkpointed
from .._problem.forward import ForwardModel
from .._problem.identity import run_identity
from .._problem.law import Realisations
from .._problem.problem import InverseProblem
from .._problem.random_problem import RandomProblem, check_random
from .._runtime.batch import map_chunks
from .._runtime.checkpoint import Arrays, opened
from .._runtime.devices import device_count, on_cpu
from .._runtime.programs import with_options
from .._runtime.resources import require_memory
from .approximate_chains import proposal_problem
from .chain import Chain, advance
from .diagnostics import FEWEST_DRAWS, bulk_ess, r_hat
from .frames import Frames
from .kernels.kernel import Kernel
from .kernels.leapfrog import Leapfrog
from .kernels.names import as_kernel, preferred_kernel
from .kernels.nuts import NUTS
from .lane_tuning import SHORTEST_WARMUP, Adaptation
from .lanes import gains_from_lanes
from .sampler import described
from .starts import frames_for
from .summaries import Moments, Named, entry_table

_RECORD = "white", "acceptance", "divergences"
_CPU_CHAINS = 2  # in a chunk; on a CPU they run one after another
_CPU_LANES = 8  # side by side; they fill the vector units, and a small batch still uses two cores
_ACCELERATOR_CHAINS = 1024  # in a chunk; there they run side by side
_CPU_CHUNKS = 8  # in a record of the checkpoint, so that several cores have work

_LEAST_STEP_SHARE = 0.8  # of a Gaussian's; a posterior that needs shorter steps is far from one
_WIDEST_VARIANCE = 3.0  # in a frame; a wider posterior needs longer trajectories than a Gaussian
_CHAIN_STREAM = 2**32 - 1  # realisations use the small numbers of the same key


@dataclasses.dataclass(frozen=True, repr=False)
class SampleBatch(Moments):
    """Draws of many sample posteriors, as (realisation, draw, ...), and their diagnostics.

    `mean`, `sd`, `variance`, `ess` and `r_hat` have a first axis of realisations.

    Attributes:
        acceptance, divergences: of each chain after warm-up.
        modes, starts: those of the search from which every realisation descends.
    """

    draws: Named
    acceptance: np.ndarray
    divergences: np.ndarray
    modes: int
    starts: int

    @functools.cached_property
    def mean(self) -> Named:
        """The mean of each sample posterior."""
        return {name: x.mean(axis=1, dtype=float) for name, x in self.draws.items()}

    @functools.cached_property
    def variance(self) -> Named:
        """The variance of each sample posterior."""
        return {name: x.var(axis=1, dtype=float, ddof=1) for name, x in self.draws.items()}

    @functools.cached_property
    def ess(self) -> Named:
        """The bulk effective sample size of each chain."""
        return self._of_each(bulk_ess)

    @functools.cached_property
    def r_hat(self) -> Named:
        """The R-hat between the halves of each chain."""
        return self._of_each(r_hat)

    def _of_each(self, diagnostic: Callable[[np.ndarray], np.ndarray]) -> Named:
        return {name: diagnostic(x.swapaxes(0, 1)[None]) for name, x in self.draws.items()}

    def parts(self) -> list[str | Table]:
        first = next(iter(self.draws.values()))
        live = ~np.isnan(first.reshape(len(first), -1)[:, 0])

        def row(name: str, at: tuple[int, ...]) -> list[str]:
            means, sds = (np.moveaxis(x[name][live], 0, -1)[at] for x in (self.mean, self.sd))
            return [f"{x:.4g}" for x in (means.mean(), means.std(), sds.mean())]

        shapes = {name: x.shape[2:] for name, x in self.draws.items() if live.any()}
        return [
            *entry_table(["mean of means", "sd of means", "mean sd"], shapes, row),
            f"{len(first)} realisations of {first.shape[1]} draws, "
            f"{self.divergences.sum()} divergences, {np.sum(~live)} failed realisations",
        ]


def sample_each(
    random: RandomProblem,
    *,
    key: KeyLike,
    realisations: int,
    method: str | Kernel = "auto",
    warmup: int = 200,
    draws: int = 1000,
    checkpoint: str | os.PathLike[str] | None = None,
) -> SampleBatch:
    """Run a chain on `random.draw(fold_in(key, m))` for each m, from one compiled program.

    Each realisation descends from the modes of the marginal posterior to its own, and builds its
    frames there. A realisation that fails at all of them gives NaN. By default the chains run side
    by side as in "lockstep", and NUTS takes those whose warm-up shows that they need it. A
    `checkpoint` folder keeps finished chains, so the same call resumes, and more realisations
    extend it.
    """
    check_random(random := as_checkpointed(random, checkpoint))
    count, key, prior = as_count(realisations, "realisations"), as_key(key), random.exact.prior
    warmup, draws = as_count(warmup, "warmup", minimum=0), as_count(draws, "draws", FEWEST_DRAWS)
    require_memory(2 * count * draws * prior.dimension, f"{count} x {draws} draws")
    typical = proposal_problem(random)
    kernel = as_kernel(preferred_kernel(typical) if method == "auto" else method)
    if not kernel.preconditioned:
        raise ValueError("method must be 'nuts' or a preconditioned kernel, such as 'laplace-pcn'")
    found, numbered = search_modes(typical), random.realisations(key, paired=False)
    frames = frames_for(found, kernel)
    shared = jax.device_put((typical, numbered, frames, kernel, found.objective.scale))
    in_turn = with_options(_chains, lengths=(warmup, draws))
    side_by_side = with_options(_lanes, lengths=(warmup, draws))
    size = min(count, _CPU_CHAINS if on_cpu() else _ACCELERATOR_CHAINS)
    tries_lanes = method == "auto" and isinstance(kernel, NUTS) and warmup >= SHORTEST_WARMUP
    tries_lanes = tries_lanes and gains_from_lanes(jax.eval_shape(_for_lanes, typical, numbered, 0))
    tile = _CPU_LANES if on_cpu() and tries_lanes else size
    group = tile * device_count() * (_CPU_CHUNKS if on_cpu() else 1)

    def step(first: int, _: None) -> tuple[int, Arrays, None]:
        numbers = np.arange(first, min(count, first + group))
        if not tries_lanes:
            parts = map_chunks(in_turn, shared, numbers, size, spread=True)
            return len(numbers), dict(zip(_RECORD, parts)), None
        *parts, suited = map_chunks(side_by_side, shared, numbers, tile, spread=True)
        if not suited.all():
            again = map_chunks(in_turn, shared, numbers[~suited], size, spread=True)
            for part, rows in zip(parts, again):
                part[~suited] = rows
        return len(numbers), dict(zip(_RECORD, parts)), None

    settings = {"method": described(kernel), "warmup": warmup, "draws": draws}
    with opened(checkpoint, lambda: run_identity("chains", key, random, **settings)) as kept:
        records = list(kept.resumed("chains", count, step))
    white, acceptance, divergences = (np.concatenate([r[n] for r in records]) for n in _RECORD)
    u = prior.named(prior.to_u_rows(white.reshape(-1, prior.dimension)))
    u = {name: rows.reshape(count, draws, *rows.shape[1:]) for name, rows in u.items()}
    return SampleBatch(u, acceptance, divergences, len(found.modes), found.starts)


@functools.partial(jax.jit, static_argnames="lengths")
def _chains(shared: PyTree, numbers: jax.Array, lengths: tuple[int, int]) -> PyTree:
    typical, numbered, shared_frames, kernel, scale = shared

    def run(number: jax.Array) -> PyTree:
        problem = typical.with_likelihood(numbered.likelihood(number))
        frames = _own_frames(problem, shared_frames, scale)
        return _run(problem, frames, kernel, _chain_key(numbered, number), lengths)[:3]

    return each(run, numbers)


@functools.partial(jax.jit, static_argnames="lengths")
def _lanes(shared: PyTree, numbers: jax.Array, lengths: tuple[int, int]) -> PyTree:
    """Like `_chains`, with trajectories of one number of steps. Also say where that suited."""
    typical, numbered, shared_frames, _, scale = shared
    step_size, steps = Adaptation.first_steps(len(scale))
    kernel = Leapfrog(steps, adapts_below=step_size)

    def frames_of(number: jax.Array) -> Frames:
        return _own_frames(
            typical.with_likelihood(numbered.likelihood(number)), shared_frames, scale
        )

    def run(number: jax.Array, frames: Frames) -> PyTree:
        problem = _for_lanes(typical, numbered, number)
        return _run(problem, frames, kernel, _chain_key(numbered, number), lengths)

    *parts, log_step, is_plain = jax.vmap(run)(numbers, each(frames_of, numbers))
    return *parts, (jnp.exp(log_step) > _LEAST_STEP_SHARE * step_size) & is_plain


def _for_lanes(typical: InverseProblem, numbered: Realisations, number: PyTree) -> InverseProblem:
    problem = typical.with_likelihood(numbered.likelihood(number))
    if not isinstance(problem.forward, ForwardModel):
        return problem
    model = problem.forward.for_lanes(problem.prior.template)
    return problem if model is problem.forward else problem.with_forward(model)


def _chain_key(numbered: Realisations, number: jax.Array) -> jax.Array:
    return folded_in(folded_in(numbered.key, _CHAIN_STREAM), number)


def _run(
    problem: InverseProblem,
    frames: Frames,
    kernel: Kernel,
    key: jax.Array,
    lengths: tuple[int, int],
) -> PyTree:
    """Return a chain's record, its log step, and whether its warm-up looked Gaussian."""
    warmup, draws = lengths
    chain = Chain.starting(kernel, jnp.argmax(frames.log_weights), jnp.zeros(frames.dimension))

    def step(chain: Chain, i: jax.Array) -> PyTree:
        chain, info = advance(problem, frames, kernel, folded_in(key, i), chain, i <= warmup)
        w = frames.from_local(chain.label, chain.state.x)
        w = jnp.where(jnp.isfinite(frames.log_weights).any(), w, jnp.nan)
        return chain, (w, info.acceptance, info.diverging, chain.state.x)

    chain, records = jax.lax.scan(step, chain, jnp.arange(1 + warmup + draws))
    white, acceptance, diverging = (part[1 + warmup :] for part in records[:3])
    diverged, x = (part[1 + warmup // 2 : 1 + warmup] for part in records[2:])
    is_plain = ~diverged.any() & jnp.all(jnp.sum(x**2, axis=0) < _WIDEST_VARIANCE * len(x))
    return white, acceptance.mean(), diverging.sum(), chain.log_step, is_plain


def _own_frames(problem: InverseProblem, frames: Frames, scale: jax.Array) -> Frames:
    """Descend from each frame to a mode of `problem`, and if it is dense, refit its root there."""

    def moved(frame: PyTree) -> PyTree:
        centre, root = frame
        end = gauss_newton(problem, scale, 0.0, centre, MAX_STEPS)
        if frames.is_dense:
            lower = jnp.linalg.cholesky(LocalModel(problem, end.point, 0.0).dense()[1])
            log_det = -jnp.sum(jnp.log(jnp.diagonal(lower)))
            own = replaced(root, matrix=jnp.linalg.inv(lower.T), inverse=lower.T, log_det=log_det)
            root = jax.tree.map(lambda a, b: jnp.where(jnp.isfinite(log_det), a, b), own, root)
        log_mass = jnp.nan_to_num(root.log_det - end.energy, nan=-jnp.inf, neginf=-jnp.inf)
        return end.point, root, log_mass

    return Frames(*jax.lax.map(moved, (frames.centres, frames.roots)))
