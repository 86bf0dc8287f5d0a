"""Random numbers in bulk, which would otherwise cost more than the work they feed."""

import math

import jax
import jax.numpy as jnp


def philox(key: jax.Array) -> jax.Array:
    """On a CPU this generator takes half the time of the default one."""
    return jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl="philox4x32")


def random_words(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    flat = jax.random.bits(philox(key), (math.prod(shape),), jnp.uint32)
    return jax.lax.optimization_barrier(flat).reshape(shape)


def quick_normals(key: jax.Array, count: int, uniforms: int) -> tuple[jax.Array, jax.Array]:
    """Standard normals with the 24 bits of single precision, and some uniforms with 32.

    Their law is off by about 1e-7, far below the Monte Carlo error of any chain.
    """
    words = random_words(key, (count + uniforms,))
    signed = ((words[:count] >> 8).astype(jnp.int32) * 2 + (1 - 2**24)).astype(jnp.float32)
    normals = jax.lax.optimization_barrier(jax.lax.erf_inv(signed * 2.0**-24))
    return math.sqrt(2) * normals.astype(float), (words[count:].astype(float) + 0.5) * 2.0**-32
