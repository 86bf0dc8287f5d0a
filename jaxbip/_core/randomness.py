"""Random numbers in bulk, which would otherwise cost more than the work they feed."""

import math

import jax
import jax.numpy as jnp


def random_words(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """32-bit words. The generator makes 64 bits at a time, so double precision keeps them all."""
    count, wide = math.prod(shape), jax.dtypes.canonicalize_dtype(jnp.uint64)
    bits = jax.random.bits(key, (math.ceil(4 * count / wide.itemsize),), wide)
    words = jax.lax.bitcast_convert_type(jax.lax.optimization_barrier(bits), jnp.uint32)
    return words.ravel()[:count].reshape(shape)


def quick_normals(key: jax.Array, count: int, uniforms: int) -> tuple[jax.Array, jax.Array]:
    """Standard normals with the 24 bits of single precision, and some uniforms with 32.

    Their law is off by about 1e-7, far below the Monte Carlo error of any chain.
    """
    words = random_words(key, (count + uniforms,))
    signed = ((words[:count] >> 8).astype(jnp.int32) * 2 + (1 - 2**24)).astype(jnp.float32)
    normals = jax.lax.optimization_barrier(jax.lax.erf_inv(signed * 2.0**-24))
    return math.sqrt(2) * normals.astype(float), (words[count:].astype(float) + 0.5) * 2.0**-32
