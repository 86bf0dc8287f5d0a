"""`sample`: check the arguments, choose a sampler, and run it."""

import os

from .._core.inputs import KeyLike, as_count, as_key
from .._priors.format_1 import as_checkpointed
from .._problem.random_problem import exact_of
from .._runtime.checkpoint import opened
from .._runtime.store import Memory
from .diagnostics import FEWEST_DRAWS
from .effective import until_effective
from .methods import Method, as_sampler
from .recorder import Keep, Recorder
from .sampler import Job, Problem
from .samples import Samples


def sample(
    problem: Problem,
    *,
    key: KeyLike,
    method: Method = "auto",
    chains: int = 4,
    warmup: int | None = None,
    draws: int = 2000,
    ess: int | None = None,
    thin: int | None = None,
    keep: Keep | None = None,
    target_acceptance: float | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> Samples:
    """Draw from the posterior. `warmup` and `draws` count per chain.

    Chains start near the modes. An ODE is solved on the coarsest grid, or at the loosest tolerance,
    that changes Phi by a standard deviation under 1e-3, which is checked again on the draws. An
    option that the method cannot honour is refused.

    Args:
        method: "auto" is "exact" for a linear-Gaussian problem, "laplace-pcn" for a model without
            a gradient, "laplace-hmc" for over 256 unknowns, and otherwise "lockstep", or "nuts"
            where the model or the posterior does not suit that. Also "pcn",
            "elliptical-slice", "mala" and "hmc", each with or without the prefix "laplace-";
            "smc"; or a `Kernel` or a `Sampler` of `jaxbip.kernels`, which may be your own.
            A `RandomProblem` is sampled for its marginal posterior: directly if that has a closed
            form, and otherwise by "pseudo-marginal". It also takes "joint",
            "monte-carlo-within-metropolis", and "delayed-acceptance" for the exact posterior.
            One without an exact problem takes only "pseudo-marginal". A `Population` has a method
            of its own. For a `Hierarchical` problem, see `jaxbip.kernels.Gibbs`.
        warmup, thin: by default 400, and 1 transition for each draw. The methods that estimate the
            likelihood take 1000 and 2. Exact draws and SMC refuse both, and "auto" runs chains if
            either, or `target_acceptance`, is given. "lockstep" ends its warm-up once it settles.
        ess: go on until every quantity has this many effective draws, for its mean and for its
            spread. `draws` is then the least number.
        keep: a dict of functions of u to store in place of u. Hyperparameters, and the mean and
            variance of u, are kept in any case.
        checkpoint: a folder. The same call resumes from it, and more `draws` extend it.
    """
    key, chains = as_key(key), as_count(chains, "chains")
    draws = as_count(draws, "draws", FEWEST_DRAWS)
    options = {"warmup": warmup, "thin": thin, "target_acceptance": target_acceptance}
    optional = options | {"checkpoint": checkpoint, "progress": progress or None}
    given = [name for name, value in optional.items() if value is not None]
    problem = as_checkpointed(problem, checkpoint)

    sampler = as_sampler(method, problem, given)
    target = sampler.target(problem)
    sampler.check(target, given)

    prior, size = exact_of(problem).prior, exact_of(target).prior.dimension
    warmup = as_count(sampler.usual_warmup if warmup is None else warmup, "warmup", minimum=0)
    thin, memory = as_count(sampler.usual_thin if thin is None else thin, "thin"), None

    def run(draws: int) -> Samples:
        job = Job(
            problem=target,
            key=key,
            chains=chains,
            draws=draws,
            warmup=warmup,
            thin=thin,
            target_acceptance=target_acceptance,
            progress=progress,
            name=sampler.name,
            recorder=Recorder(prior, keep, chains, draws, size),
        )
        with opened(checkpoint, lambda: sampler.identity(job), memory) as job.checkpoint:
            samples = sampler.run(job)
        if not isinstance(samples, Samples):
            raise ValueError(
                f"{sampler.name}.run must return job.samples(points), got {type(samples).__name__}"
            )
        return samples

    if ess is None:
        return run(draws)
    if not sampler.extends and checkpoint is not None:
        raise ValueError(f"ess needs to extend the checkpoint, which method {sampler.name} cannot")
    memory = Memory() if sampler.extends else None
    return until_effective(run, as_count(ess, "ess"), chains, draws)
