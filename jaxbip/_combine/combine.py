"""`combine`: one problem from several experiments that share unknowns."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._core.inputs import PyTree, is_traced
from .._core.module import assembled
from .._priors.product import ProductPrior
from .._problem.marginal import MarginalLikelihood
from .._problem.problem import InverseProblem, check_problem, completed, rows_of
from .._problem.random_problem import RandomProblem, exact_of
from .forms import Part, grouped, part_form, unified
from .law import ProductLaw, product_law
from .likelihood import CombinedLikelihood
from .priors import joined_points, merged_prior
from .rows import row, stacked
from .stack import Stack


def combine(*problems: InverseProblem | RandomProblem) -> Any:
    """Return the problem of fitting several independent experiments at once.

    Unknowns of the same name are shared, and must have the same prior, which counts once. A prior
    that is not a dict is that of the unknown "u". Each part sees only its own unknowns, in the form
    that it was written for. The likelihood is the product of the parts' likelihoods.

    Parts that differ only in their numbers, or in the names of their own unknowns, are compiled
    once, however many they are.

    Args:
        problems: each an `InverseProblem` or a `RandomProblem`, and possibly combined already.

    Returns:
        An `InverseProblem`; or if any part is random, a `RandomProblem` in which each part has its
        own, independent noise. Its u is a dict, unless no part has a dict prior.
    """
    _check(problems)
    exacts = [exact_of(problem) for problem in problems]
    prior = merged_prior([exact.prior for exact in exacts])
    parts = [part for problem in problems for part in _parts(problem)]
    stacks, laws, u = [], [], prior.named(prior.template)
    for places in grouped(parts, lambda part: part_form(part, u)):
        own = [parts[place] for place in places]
        likelihood, law = stacked(unified(own))
        stacks.append(Stack(likelihood, tuple(places), own[0].written, tuple(x.names for x in own)))
        laws.append(law)
    fields = {"likelihood": CombinedLikelihood(tuple(stacks)), "near": _near(exacts, prior)}
    exact = assembled(InverseProblem, {"prior": prior} | fields)
    if all(law is None for law in laws):
        return exact
    return RandomProblem.of(exact, product_law(stacks, laws))


def _check(problems: tuple[Any, ...]) -> None:
    if not problems:
        raise ValueError("combine needs at least one problem, got none")
    for number, problem in enumerate(problems):
        name = f"problems[{number}]"
        if isinstance(problem, list | tuple):
            raise ValueError(f"{name} must be a problem, got a sequence; write combine(*problems)")
        if not isinstance(exact := exact_of(problem), InverseProblem):
            check_problem(exact, name)
        # Nothing could then check that its realisations are enough where the posterior lies.
        if isinstance(exact.likelihood, MarginalLikelihood):
            raise ValueError(
                f"{name} is a mean over realisations; combine the RandomProblem itself, and take "
                "the marginal of the result"
            )


def _parts(problem: InverseProblem | RandomProblem) -> list[Part]:
    """The experiments in a problem, which has several if it is combined."""
    exact, law = exact_of(problem), getattr(problem, "law", None)
    likelihood, blocks = exact.likelihood, exact.prior.blocks
    if not isinstance(likelihood, CombinedLikelihood) or not isinstance(law, ProductLaw | None):
        names = tuple(exact.prior.named(blocks))
        return [Part(likelihood, law, names if isinstance(blocks, dict) else None, names)]
    laws = [None] * len(likelihood.stacks) if law is None else law.laws
    found = {
        place: Part(row(stack.likelihood, i), row(own, i), stack.written, stack.names[i])
        for stack, own in zip(likelihood.stacks, laws)
        for i, place in enumerate(stack.places)
    }
    return [found[place] for place in sorted(found)]


def _near(exacts: list[InverseProblem], prior: ProductPrior) -> PyTree:
    """The modes that the parts were given, as values of the combined u along a first axis."""
    given = [[exact.prior.named(u) for u in rows_of(exact.near)] for exact in exacts]
    if not (points := [completed(prior, u) for u in joined_points(given)]):
        return None
    stack: Any = jnp.stack if is_traced(points) else np.stack
    return jax.tree.map(lambda *values: stack(values), *points)
