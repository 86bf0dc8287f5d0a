"""A law over inverse problems, together with the exact one."""

from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.typing import ArrayLike

from .._core.functions import Function
from .._core.inputs import KeyLike, PyTree, as_count, as_key, is_tracing
from .._core.module import Module, assembled, remembered, replaced
from .._core.traits import Traits
from .._priors.product import PriorLike, ProductPrior
from .._runtime.batch import row_count
from .._runtime.progress import progress_bar
from .._runtime.resources import require_memory
from .estimator import Intractable, UserEstimator, require_exact
from .law import JointLikelihood, Law, Points, RandomForward, RandomPotential, Realisations, UserLaw
from .marginal import marginal_likelihood
from .problem import InverseProblem, check_problem


class RandomProblem(Module):
    """An exact problem and a random approximation Phi_N of its potential.

    `sketch` and `randomise_solver` make one. For your own, give `forward`, `potential` or `law`.
    One key is one realisation, which must serve every u. Where there is no exact problem, use
    `from_estimator` or `particle_filter`.

    Args:
        exact: the `InverseProblem` that is approximated.
        forward: `G_N(u, key)`, used with the data and noise of `exact`.
        potential: `Phi_N(u, key)`.
        law: an instance of your own subclass of `Law`, which can have antithetic pairs.
    """

    exact: InverseProblem
    law: Law

    def __init__(
        self,
        exact: InverseProblem,
        forward: Callable[[PyTree, jax.Array], ArrayLike] | None = None,
        *,
        potential: Callable[[PyTree, jax.Array], ArrayLike] | None = None,
        law: Law | None = None,
    ):
        check_problem(exact, "exact")
        self.exact = exact
        u, key = exact.prior.template, as_key(0)
        parts = {"forward": forward, "potential": potential, "law": law}
        if len(given := [name for name, part in parts.items() if part is not None]) != 1:
            raise ValueError(f"RandomProblem needs either forward or potential or law, got {given}")
        if law is not None:
            self.law = UserLaw(law, exact.likelihood, u)
        elif potential is not None:
            self.law = RandomPotential(Function(potential, "potential").frozen(u, key))
        elif forward is not None and exact.forward is not None:
            exact.likelihood.check_single("a random forward model")
            self.law = RandomForward(Function(forward, "forward").frozen(u, key))
        else:
            raise ValueError("forward needs an exact problem with data, got a bare potential")
        jax.eval_shape(lambda u: self.law.drawn(exact.likelihood, key).potential(u), u)

    @classmethod
    def from_estimator(
        cls, prior: PriorLike, log_likelihood: Callable[[PyTree, jax.Array], ArrayLike]
    ) -> "RandomProblem":
        """Make one whose likelihood is E exp(`log_likelihood(u, key)`), and has no exact form.

        The function may be rough in u, as a particle filter is. It returns -inf for an estimate
        of zero. The posterior is the marginal one, which `sample` draws from.
        """
        exact = intractable_problem(prior)
        u, key = exact.prior.template, as_key(0)
        law = UserEstimator(Function(log_likelihood, "log_likelihood").frozen(u, key))
        jax.eval_shape(lambda u: law.log_estimate(u, key), u)
        return RandomProblem.of(exact, law)

    @classmethod
    def of(cls, exact: InverseProblem, law: Law) -> "RandomProblem":
        """Make one from a law that is frozen already, as the library's own are."""
        return assembled(cls, {"exact": exact, "law": law})

    @property
    def traits(self) -> Traits:
        """What a realisation can do. `exact.traits` may differ, as a surrogate is cheap."""

        def of_a_draw() -> Traits:
            found = []
            jax.eval_shape(lambda: found.append(_draw(self, as_key(0)).traits))
            return found[0]

        return remembered(self, "traits", of_a_draw)

    def draw(self, key: KeyLike) -> InverseProblem:
        """Return one sample posterior, proportional to exp(-Phi_N) times the prior."""
        return _draw(self, as_key(key))

    def marginal(
        self, key: KeyLike | None = None, realisations: int | None = None
    ) -> InverseProblem:
        """Return the marginal posterior, proportional to E exp(-Phi_N) times the prior.

        The mean is over a fixed set of realisations, in antithetic pairs where the law has them.
        Where it has a closed form, that is used, and the arguments may be left out.
        """
        if (closed := self.law.marginal(self.exact.likelihood)) is not None:
            return self.exact.with_likelihood(closed)
        count = as_count(realisations, "realisations")
        numbered = self.realisations(cast(KeyLike, key), paired=self.law.symmetric)  # None raises
        require_memory(count, f"the terms of {count} realisations")
        return self.exact.with_likelihood(marginal_likelihood(numbered, count, self.traits))

    def potentials(
        self, key: KeyLike, points: PyTree, realisations: int, *, progress: bool | None = None
    ) -> jax.Array:
        """Return Phi_N as (realisations, points). Row m belongs to `draw(fold_in(key, m))`.

        `points` holds values of u along a first axis. The work runs in chunks on all cores;
        inside `jit`, `vmap` or `grad` it runs a realisation at a time instead.
        """
        count = as_count(realisations, "realisations")
        points = self.exact.prior.as_points(points)
        numbered = self.realisations(key, paired=False)
        if is_tracing(numbered, points):
            return jax.lax.map(lambda m: self._row(numbered.key, m, points), jnp.arange(count))
        require_memory(count * row_count(points), f"potentials for {count} realisations")
        with progress_bar(count * row_count(points), "potentials", progress) as bar:
            return jax.device_put(numbered.device_table(np.arange(count), Points(points), bar))

    def stand_in(self, key: KeyLike, realisations: int) -> InverseProblem:
        """Return a fixed, cheap posterior near the marginal one, to shape or screen proposals."""
        closed = self.law.marginal(self.exact.likelihood) is not None
        return self.marginal(key, realisations) if closed or realisations > 1 else self.draw(key)

    def joint(self) -> InverseProblem:
        """Return the posterior of u and of the approximation's Gaussian noise.

        Its unknown is a dict, with the noise under "" and the blocks of u under their names. The
        distribution of that u is the marginal posterior.
        """
        if not self.law.normals:
            raise ValueError("joint sampling needs a randomised solver with noise='gaussian'")
        prior, noise = self.exact.prior, dist.Normal(np.zeros(self.law.normals), 1)
        likelihood = JointLikelihood(
            self.law, self.exact.likelihood, isinstance(prior.blocks, dict)
        )
        if (near := self.exact.near) is not None:
            near = {"": np.zeros((row_count(near), self.law.normals))} | prior.named(near)
        both = ProductPrior({"": noise} | prior.named(prior.blocks))
        return replaced(self.exact, prior=both, likelihood=likelihood, near=near)

    def realisations(self, key: KeyLike, paired: bool) -> Realisations:
        """Number the realisations under `key`, in antithetic pairs if `paired`."""
        return Realisations(self.law, self.exact.likelihood, as_key(key), paired)

    def _row(self, key: jax.Array, number: jax.Array, points: PyTree) -> jax.Array:
        return jax.vmap(self.draw(jax.random.fold_in(key, number)).potential)(points)


def intractable_problem(prior: PriorLike) -> InverseProblem:
    """Return the `exact` of a random problem that has none. It holds the prior alone."""
    fields = {"prior": ProductPrior(prior), "likelihood": Intractable(), "near": None}
    return assembled(InverseProblem, fields)


def check_random(random: object) -> None:
    """Raise unless the argument is a `RandomProblem` with an exact problem."""
    require_exact(random)
    if not isinstance(random, RandomProblem):
        raise ValueError(f"random must be a RandomProblem, got {type(random).__name__}")


def exact_of(problem: Any) -> Any:
    """Return the exact problem of a random one, and any other problem as it is."""
    return problem.exact if isinstance(problem, RandomProblem) else problem


def conditional_of(problem: Any, w: jax.Array) -> tuple[Any, jax.Array]:
    """Return the problem that a hierarchy has at a white point, and the point's part in it."""
    return problem.conditional(w) if hasattr(problem, "conditional") else (problem, w)


@jax.jit
def _draw(random: RandomProblem, key: jax.Array) -> InverseProblem:
    return random.exact.with_likelihood(random.law.drawn(random.exact.likelihood, key))
