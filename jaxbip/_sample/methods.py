"""From the `method` of a call to its `Sampler`. Strings are short names for objects."""

from collections.abc import Callable, Collection
from typing import Any, Protocol, runtime_checkable

import jax
import numpy as np

from .._core.inputs import check_choice
from .._modes.search import check_concrete
from .._problem.estimator import is_estimated
from .._problem.problem import InverseProblem
from .._problem.random_problem import RandomProblem
from .approximate_chains import DelayedChains, JointChains, PseudoMarginalChains
from .estimated.chains import EstimatedChains
from .exact import ExactDraws
from .kernels.delayed import DelayedAcceptance
from .kernels.kernel import Kernel
from .kernels.names import KERNEL_NAMES, PREFERRED_KERNELS, as_kernel
from .kernels.pseudo_marginal import MonteCarloWithinMetropolis, PseudoMarginal
from .lockstep import Lockstep
from .mcmc import PlainChains
from .sampler import Compound, Problem, Sampler, closed_form
from .smc import SMC

Method = str | Kernel | Sampler

_NAMED: dict[str, Sampler] = {
    "exact": ExactDraws(),
    "smc": SMC(),
    "lockstep": Lockstep(),
    "joint": JointChains(),
    **{name: PlainChains(as_kernel(name), name) for name in KERNEL_NAMES},
    **{
        name: chains(kernel(), name)
        for name, chains, kernel in [
            ("pseudo-marginal", PseudoMarginalChains, PseudoMarginal),
            ("monte-carlo-within-metropolis", PseudoMarginalChains, MonteCarloWithinMetropolis),
            ("delayed-acceptance", DelayedChains, DelayedAcceptance),
        ]
    },
}
_PREFERRED = (
    _NAMED["exact"],
    Lockstep(or_nuts=True),
    *(_NAMED[name] for name in (*PREFERRED_KERNELS, "pseudo-marginal")),
)
_CHAINS_OF: dict[type, Callable[[Kernel], Sampler]] = {
    PseudoMarginal: PseudoMarginalChains,
    DelayedAcceptance: DelayedChains,
    Kernel: PlainChains,
}


@runtime_checkable
class OffersSampler(Protocol):
    """A forward model whose structure calls for a sampler of its own."""

    def sampler(self) -> Sampler: ...


def as_sampler(method: Method, problem: Problem, options: Collection[str]) -> Sampler:
    """The sampler that `method` stands for. `options` names those that the call was given."""
    if method == "auto" and (offered := _offered(problem)) is not None:
        return offered
    if isinstance(problem, Compound):
        return problem.sampler(method)
    if isinstance(method, Sampler):
        return method
    if is_estimated(problem):
        return EstimatedChains.named(method)
    if isinstance(method, Kernel):
        return next(new(method) for kind, new in _CHAINS_OF.items() if isinstance(method, kind))
    check_choice(method, "method", ["auto", *_NAMED])
    if method == "delayed-acceptance" and (kernel := getattr(problem, "screen_kernel", None)):
        return DelayedChains(DelayedAcceptance(kernel=kernel), method)
    return _preferred(problem, options) if method == "auto" else _NAMED[method]


def _offered(problem: Any) -> Sampler | None:
    """The sampler that the forward model returns from `sampler()`, if it suits the problem."""
    plain = problem
    if isinstance(problem, Compound):
        plain = jax.eval_shape(problem.conditional, np.zeros(problem.prior.dimension))[0]
    forward = plain.forward if isinstance(plain, InverseProblem) else None
    if not isinstance(forward, OffersSampler):
        return None
    check_concrete(problem)
    return sampler if (sampler := forward.sampler()).suits(problem) else None


def _preferred(problem: InverseProblem | RandomProblem, options: Collection[str]) -> Sampler:
    """The first sampler that suits the problem and honours the options."""
    target = closed_form(problem)
    return next(s for s in _PREFERRED if set(options) <= set(s.options) and s.suits(target))
