"""Random fields u = mean + sum_j scale_j xi_j phi_j, with independent xi_j = T(w_j)."""

import abc
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._batch.engine import map_rows
from .._batch.memory import require_memory
from .._core.harmonics import HARMONICS, along_every_axis, as_grid, grid_points, ordered_modes
from .._core.inputs import (
    Shape,
    as_count,
    as_finite,
    as_key,
    as_positive,
    check_choice,
    epsilon,
    is_traced,
    is_tracing,
    on_device,
    squeezed,
)
from .._core.products import product
from .._core.randomness import folded_in, quick_normals
from .blocks import Block
from .coefficients import COEFFICIENTS


class Field(Block):
    """The phi_j are orthogonal on the field's points, each with the sum of squares `norm`."""

    mean: jax.Array
    scales: jax.Array
    norm: float = eqx.field(static=True)
    coefficients: str = eqx.field(static=True)

    @abc.abstractmethod
    def synthesise(self, coefficients: jax.Array) -> jax.Array:
        """sum_j coefficients_j phi_j."""

    @abc.abstractmethod
    def sum_of_squares(self, weights: jax.Array) -> jax.Array:
        """sum_j weights_j phi_j^2."""

    def analyse(self, u: jax.Array) -> jax.Array:
        """The coefficients of u - mean."""
        return jax.linear_transpose(self.synthesise, self.scales)(u - self.mean)[0] / self.norm

    @property
    def dimension(self) -> int:
        """The number of coefficients."""
        return self.white_shape[0]

    @property
    def is_gaussian(self) -> bool:
        return self.coefficients == "gaussian"

    @property
    def is_white(self) -> bool:
        return True

    def to_u(self, w: jax.Array) -> jax.Array:
        return self.mean + self.synthesise(self.scales * COEFFICIENTS[self.coefficients].of(w))

    def to_white(self, u: jax.Array) -> jax.Array:
        coefficients = self.analyse(u)
        w = COEFFICIENTS[self.coefficients].to_white(coefficients / self.scales)
        if self.dimension == math.prod(self.shape):
            return w
        outside = jnp.abs(self.mean + self.synthesise(coefficients) - u).max()
        return jnp.where(outside <= math.sqrt(epsilon()) * jnp.abs(u).max(), w, jnp.nan)

    def log_jacobian(self, w: jax.Array) -> jax.Array:
        slopes = COEFFICIENTS[self.coefficients].log_slope(w)
        return jnp.sum(slopes + jnp.log(self.scales * math.sqrt(self.norm)))

    def log_prob(self, u: jax.Array) -> jax.Array:
        """The density on the span of the phi_j."""
        w = self.to_white(u)
        value = self.white_log_density(w) - self.log_jacobian(w)
        return jnp.where(jnp.isnan(value), -jnp.inf, value)

    def variance(self, w: jax.Array, spread: jax.Array) -> jax.Array:
        slopes = jnp.exp(COEFFICIENTS[self.coefficients].log_slope(w))
        return self.sum_of_squares((self.scales * slopes * spread) ** 2)

    def sample(self, key: Any, shape: Shape = ()) -> jax.Array:
        """Draws whose leading coefficients do not depend on the number of coefficients."""
        shared, numbers = (self, as_key(key)), np.arange(math.prod(shape))
        require_memory(len(numbers) * math.prod(self.shape), f"{len(numbers)} draws of a field")
        if is_tracing(shared) or not len(numbers):
            draws = jax.vmap(_draw, (None, 0))(shared, numbers)
        else:
            draws = on_device(map_rows(_draw, shared, numbers))
        return draws.reshape(*shape, *self.shape)

    def _set_mean(self, mean: Any, points: Any) -> None:
        if callable(mean):
            each = jnp.reshape(points, (-1, *points.shape[len(self.shape) :]))
            mean = jax.vmap(mean)(each).reshape(self.shape)
        mean = as_finite(mean, "mean")
        if mean.size != 1 and squeezed(mean.shape) != squeezed(self.shape):
            raise ValueError(
                f"mean must be one number or have shape {self.shape}, got {mean.shape}"
            )
        self.mean = on_device(mean.reshape(self.shape if mean.size > 1 else ()))


def _draw(shared: Any, number: Any) -> jax.Array:
    field, key = shared
    return field.to_u(quick_normals(folded_in(key, number), field.dimension, 0)[0])


class SeriesField(Field):
    """A field on a grid of the unit interval, square or cube, in the Laplacian's eigenfunctions.

    With nu the regularity and d the dimension, the covariance is

        (-Laplacian)^-(nu + d/2) / precision             without a length scale,
        c (2 nu / l^2 - Laplacian)^-(nu + d/2) / precision   with the length scale l.

    The second is Matern's, and c makes its variance 1 / precision far from the boundary. The first
    has no constant term. The eigenvalues are the continuum's, so the law of a coefficient is the
    same on every grid.

    Args:
        shape: the number of points along each axis.
        coefficients: "uniform", "laplace" (a Besov prior) or "gaussian", all of variance one; or
            standard "cauchy", which has no covariance but the same scales.
        mean: a number, an array, or a function of one point.
        boundary: "dirichlet", at the points j / (n + 1); "neumann", at the cell centres
            (j + 1/2) / n; or "periodic", at j / n.
        modes: how many eigenfunctions to keep, lowest first; by default all.
    """

    ranks: jax.Array  # of each place in the grid of coefficients; `dimension` where unused
    settings: tuple[Any, Any, Any]  # regularity, length scale and precision
    boundary: str = eqx.field(static=True)
    first: int = eqx.field(static=True)  # one if the constant is left out

    def __init__(
        self,
        shape: Any,
        coefficients: str,
        *,
        regularity: Any,
        length_scale: Any = None,
        precision: Any = 1.0,
        mean: Any = 0.0,
        boundary: str = "dirichlet",
        modes: int | None = None,
    ):
        check_choice(coefficients, "coefficients", COEFFICIENTS)
        self.shape, self.boundary = as_grid(shape, boundary), boundary
        require_memory(16 * math.prod(self.shape), f"a field of shape {self.shape}")
        self.coefficients, self.first = (
            coefficients,
            int(length_scale is None and boundary != "dirichlet"),
        )
        available = math.prod(self.shape) - self.first
        count = available if modes is None else as_count(modes, "modes")
        if not 1 <= count <= available:
            raise ValueError(f"modes must be between 1 and the grid's {available}, got {count}")
        self.white_shape = (count,)
        ranks = np.full(math.prod(self.shape), count, np.int32)
        ranks[ordered_modes(self.shape, boundary)[0][self.first :][:count]] = np.arange(count)
        self.ranks = on_device(ranks.reshape(self.shape))
        self.norm = 1 / math.prod(HARMONICS[boundary].spacing(n) for n in self.shape)
        nu, precision = as_positive(regularity, "regularity"), as_positive(precision, "precision")
        length = None if length_scale is None else as_positive(length_scale, "length_scale")
        self.settings = jax.tree.map(on_device, (nu, length, precision))
        self.scales = _scales(self.wavenumbers, nu, length, precision)
        self._set_mean(mean, self.points if callable(mean) else None)

    @property
    def points(self) -> np.ndarray:
        """Coordinates, as (*shape, dimensions); in one dimension, without the last axis."""
        return grid_points(self.shape, self.boundary)

    @property
    def wavenumbers(self) -> np.ndarray:
        """Of each coefficient, as (dimension, axes). Its eigenvalue is pi^2 |wavenumber|^2."""
        return ordered_modes(self.shape, self.boundary)[1][self.first :][: self.dimension]

    def scales_at(self, regularity: jax.Array) -> jax.Array:
        return _scales(self.wavenumbers, regularity, *self.settings[1:])

    def carried(self, other: Any, w: jax.Array) -> jax.Array:
        """Through the coefficients, of which those beneath the rounding of u would be lost."""
        law, gap = COEFFICIENTS[self.coefficients], jnp.broadcast_to(self.mean, self.shape)
        shift = other.analyse(gap)
        if self.dimension < math.prod(self.shape):
            shift += 0 * other.to_white(gap)  # NaN if the means differ outside the span
        return law.to_white((self.scales * law.of(w) + shift) / other.scales)

    def _on_grid(self, coefficients: jax.Array) -> jax.Array:
        if self.boundary == "dirichlet" and self.shape == self.white_shape:
            return coefficients
        return jnp.append(coefficients, 0).at[self.ranks].get(mode="promise_in_bounds")

    def synthesise(self, coefficients: jax.Array) -> jax.Array:
        return along_every_axis(HARMONICS[self.boundary].sum, self._on_grid(coefficients))

    def sum_of_squares(self, weights: jax.Array) -> jax.Array:
        return along_every_axis(HARMONICS[self.boundary].sum_of_squares, self._on_grid(weights))


class GaussianField(SeriesField):
    """A `SeriesField` with Gaussian coefficients; see there for the covariance and the options.

    With regularity 1/2 in one dimension it is the Brownian bridge.
    """

    def __init__(
        self,
        shape: Any,
        *,
        regularity: Any,
        length_scale: Any = None,
        precision: Any = 1.0,
        mean: Any = 0.0,
        boundary: str = "dirichlet",
        modes: int | None = None,
    ):
        super().__init__(
            shape,
            "gaussian",
            regularity=regularity,
            length_scale=length_scale,
            precision=precision,
            mean=mean,
            boundary=boundary,
            modes=modes,
        )


def _scales(wavenumbers: np.ndarray, nu: Any, length: Any, precision: Any) -> Any:
    eigenvalues, axes = np.pi**2 * np.sum(wavenumbers**2, axis=1), wavenumbers.shape[1]
    traced, power = is_traced(nu, precision, length), nu + axes / 2
    xp: Any = jnp if traced else np
    if length is None:
        log_variances = -power * np.log(eigenvalues)
    else:
        log_gamma: Any = jax.scipy.special.gammaln if traced else math.lgamma
        shift = 2 * nu / length**2
        constant = axes / 2 * xp.log(4 * np.pi / shift) + log_gamma(power) - log_gamma(nu)
        log_variances = constant - power * xp.log1p(eigenvalues / shift)
    tiny = np.finfo(jnp.result_type(float)).tiny
    return on_device(xp.maximum(xp.exp(log_variances / 2) / xp.sqrt(precision), tiny**0.5))


class KarhunenLoeveField(Field):
    """The Gaussian field with covariance `kernel(x, y)` on scattered points.

    Args:
        points: one point in each row.
        kernel: a JAX function of two points.
        mean: a number, an array, or a function of one point.
        modes: how many eigenvectors of the covariance matrix to keep; by default, all that stand
            clear of rounding.
    """

    points: jax.Array
    vectors: jax.Array

    def __init__(
        self, points: Any, kernel: Callable[..., Any], *, mean: Any = 0.0, modes: int | None = None
    ):
        self.points = on_device(as_finite(points, "points"))
        if self.points.ndim not in (1, 2) or not len(self.points) or not callable(kernel):
            raise ValueError(
                "KarhunenLoeveField needs rows of points and a function of two of them, got "
                f"shape {self.points.shape} and {type(kernel).__name__}"
            )
        count = len(self.points)
        require_memory(4 * count**2, f"the covariance of {count} points")
        with jax.ensure_compile_time_eval():
            pairs = jax.vmap(jax.vmap(kernel, (None, 0)), (0, None))(self.points, self.points)
        if pairs.size != count**2:
            raise ValueError(f"kernel must return one number, got shape {pairs.shape[2:]}")
        cov = as_finite(pairs.reshape(count, count), "kernel")
        variances, vectors = (jnp if is_traced(cov) else np).linalg.eigh(cov)
        rank = count if is_traced(cov) else _numerical_rank(cov, variances)
        kept = rank if modes is None else min(rank, as_count(modes, "modes"))
        self.shape, self.white_shape, self.norm, self.coefficients = (
            (count,),
            (kept,),
            1.0,
            "gaussian",
        )
        self.scales = on_device(abs(variances[::-1][:kept]) ** 0.5)
        self.vectors = on_device(vectors.T[::-1][:kept])
        self._set_mean(mean, self.points)

    def synthesise(self, coefficients: jax.Array) -> jax.Array:
        return product(coefficients, self.vectors)

    def sum_of_squares(self, weights: jax.Array) -> jax.Array:
        return product(weights, self.vectors**2)


def _numerical_rank(cov: np.ndarray, variances: np.ndarray) -> int:
    rounding = 8 * len(cov) ** 0.5 * epsilon() * abs(variances).max()
    if np.abs(cov - cov.T).max() > rounding or variances[0] < -rounding or variances[-1] <= 0:
        raise ValueError(
            "kernel must be symmetric and positive definite, got a matrix with the least "
            f"eigenvalue {variances[0]:.3g} and the asymmetry {np.abs(cov - cov.T).max():.3g}"
        )
    return int(np.sum(variances > rounding))
