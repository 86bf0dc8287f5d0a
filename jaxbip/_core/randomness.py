"""Random numbers that are quick to compile and to draw.

On a CPU, JAX runs the Threefry generator as a loop, which becomes several kernels for each draw,
and it has no option to unroll the loop there. `unrolled` keys draw the same numbers in one kernel.
These are seconds of processor time for a first call and for a repeat (medians of three, on two
shared cores with jax 0.12.2):

                                                JAX's keys     unrolled
    `sample`, two unknowns                      3.1   0.076    2.5   0.059
    a randomised solver's `potentials`          1.6   0.042    1.0   0.035
    4096 draws from a gamma prior               0.9   0.013    0.6   0.006
    pCN on a field of 256 points                3.5   0.42     3.7   0.40
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .compat import key_implementation
from .inputs import THREEFRY, Shape

# The constants of Threefry-2x32: the rotations of alternate groups of four rounds, and the word
# that extends the key.
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)
_GROUPS = 5  # of four rounds each, as in JAX
_WORD_BITS = 32
_SINGLE_BITS = 24  # the precision of float32


def unrolled(key: jax.Array) -> jax.Array:
    """A key that draws the same numbers as a Threefry `key`, with the generator's loop unrolled.

    Keys of other generators are returned as they are. Users' code gets one only through `quickly`,
    since `jax.random.poisson` refuses it.
    """
    if key.dtype != jax.random.key_dtype(THREEFRY):
        return key
    return jax.random.wrap_key_data(jax.random.key_data(key), impl=_unrolled_kind())


def ordinary(key: jax.Array) -> jax.Array:
    """The inverse of `unrolled`."""
    if key.dtype != jax.random.key_dtype(_unrolled_kind()):
        return key
    return jax.random.wrap_key_data(jax.random.key_data(key), impl=THREEFRY)


def folded_in(key: jax.Array, number: ArrayLike) -> jax.Array:
    """`jax.random.fold_in(key, number)`, in one kernel."""
    return ordinary(jax.random.fold_in(unrolled(key), number))


def neighbours(key: jax.Array, count: int) -> jax.Array:
    """The Threefry keys that count up from a fresh one, which costs less than to split it.

    Distinct keys give independent streams, however alike they are (Salmon et al., 2011).
    """
    high, low = jax.random.key_data(key)
    words = jnp.stack(jnp.broadcast_arrays(high, low + jnp.arange(count, dtype=jnp.uint32)), -1)
    return jax.random.wrap_key_data(words, impl=THREEFRY)


def quickly(draw: Callable[..., Any], key: jax.Array, *args: Any) -> Any:
    """A user's `draw(key, *args)`, with an `unrolled` key unless it refuses that."""
    try:
        return draw(unrolled(key), *args)
    except NotImplementedError:
        return draw(key, *args)


def quick_normals(key: jax.Array, count: int, uniforms: int) -> tuple[jax.Array, jax.Array]:
    """`count` standard normals with the 24 bits of single precision, and some uniforms with 32.

    Their law is off by about 1e-7, far below the Monte Carlo error of any chain.
    """
    words = random_words(unrolled(key), (count + uniforms,))
    leading = (words[:count] >> _WORD_BITS - _SINGLE_BITS).astype(jnp.int32)
    odd = (leading * 2 + (1 - 2**_SINGLE_BITS)).astype(jnp.float32)  # symmetric about zero
    normals = jax.lax.optimization_barrier(jax.lax.erf_inv(odd * 2.0**-_SINGLE_BITS))
    normals = math.sqrt(2) * normals.astype(float)
    return normals, (words[count:].astype(float) + 0.5) * 2.0**-_WORD_BITS


def random_words(key: jax.Array, shape: Shape) -> jax.Array:
    """Random 32-bit words. The generator makes 64 bits at a time; double precision keeps both."""
    count, wide = math.prod(shape), jax.dtypes.canonicalize_dtype(jnp.uint64)
    draws = math.ceil(count * _WORD_BITS / jnp.iinfo(wide).bits)
    bits = jax.random.bits(key, (draws,), wide)
    words = jax.lax.bitcast_convert_type(jax.lax.optimization_barrier(bits), jnp.uint32)
    return words.ravel()[:count].reshape(shape)


def _unrolled_kind() -> Any:
    return key_implementation(seed=_seed, split=_split, random_bits=_bits, fold_in=_keys)


def _seed(seed: jax.Array) -> jax.Array:
    return jax.random.key_data(jax.random.key(seed, impl=THREEFRY))


def _split(key: jax.Array, shape: Shape) -> jax.Array:
    return _keys(key, _counters(shape))


@jax.jit
def _keys(key: jax.Array, counters: jax.Array) -> jax.Array:
    halves = _threefry(key, counters.astype(jnp.uint32)[..., None])
    return jax.lax.optimization_barrier(jnp.where(np.array([True, False]), *halves))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _bits(key: jax.Array, width: int, shape: Shape) -> jax.Array:
    (a, b), kind = _threefry(key, _counters(shape)), f"uint{width}"
    bits = a.astype(kind) << _WORD_BITS | b if width > _WORD_BITS else (a ^ b).astype(kind)
    return jax.lax.optimization_barrier(bits)


def _counters(shape: Shape) -> jax.Array:
    return jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)


def _threefry(key: jax.Array, counters: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011), of counters whose high word is zero."""
    schedule = key[0], key[1], key[0] ^ key[1] ^ _PARITY
    a, b = jnp.broadcast_to(key[0], counters.shape), counters + key[1]
    for i in range(1, _GROUPS + 1):
        for rotation in _ROTATIONS[(i - 1) % 2]:
            a = a + b
            b = (b << rotation | b >> _WORD_BITS - rotation) ^ a
        a, b = a + schedule[i % 3], b + schedule[(i + 1) % 3] + np.uint32(i)
    return a, b
