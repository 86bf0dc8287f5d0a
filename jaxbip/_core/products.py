"""Matrix products that keep all their digits.

Accelerators round float32 products to about three digits unless asked not to. A CPU never does,
and asking takes it off its fast kernels: a gradient with a 2000 x 30 matrix is 7 times slower.
"""

from typing import Any

import jax
import jax.numpy as jnp


def precision() -> str | None:
    return None if jax.default_backend() == "cpu" else "highest"


def full_precision() -> Any:
    """A context for code with many products, such as users' functions."""
    return jax.default_matmul_precision(precision())


def product(a: Any, b: Any) -> jax.Array:
    return jnp.matmul(a, b, precision=precision())
