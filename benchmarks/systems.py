"""Small ODE systems. Each right-hand side is scalar code that JAX and Numba both compile."""

from collections.abc import Callable
from typing import NamedTuple


class Small(NamedTuple):
    rhs: Callable  # (x, y, z, w, a, b, c) -> four slopes, zero beyond the system's size
    start: tuple[float, ...]
    truth: tuple[float, float, float]
    end: float


def fitzhugh_nagumo(v, r, _z, _w, a, b, c):
    return c * (v - v * v * v / 3 + r), -(v - a + b * r) / c, 0.0, 0.0


def brusselator(x, y, _z, _w, a, b, c):
    return a + c * x * x * y - (b + 1) * x, b * x - c * x * x * y, 0.0, 0.0


def rossler(x, y, z, _w, a, b, c):
    return -y - z, x + a * y, b + z * (x - c), 0.0


def michaelis_menten(gut, plasma, tissue, _w, absorb, vmax, km):
    exchange = 0.3 * plasma - 0.2 * tissue
    return -absorb * gut, absorb * gut - vmax * plasma / (km + plasma) - exchange, exchange, 0.0


def seir(s, e, i, _r, beta, latent, infectious):
    return -beta * s * i, beta * s * i - e / latent, e / latent - i / infectious, i / infectious


def selkov(x, y, _z, _w, a, b, c):
    return -x + a * y + c * x * x * y, b - a * y - c * x * x * y, 0.0, 0.0


def hindmarsh_rose(x, y, z, _w, b, current, rate):
    return (
        y - x * x * x + b * x * x - z + current,
        1 - 5 * x * x - y,
        rate * (4 * (x + 1.6) - z),
        0.0,
    )


def coupled_duffing(x, p, y, q, cubic, damping, coupling):
    pull = coupling * (y - x)
    return (
        p,
        pull - x - cubic * x * x * x - damping * p,
        q,
        -pull - y - cubic * y * y * y - damping * q,
    )


# The library was tuned on those with a star, and on Lorenz-96.
SYSTEMS = {
    "Selkov": Small(selkov, (1.0, 1.0), (0.08, 0.6, 1.0), 30.0),
    "Rossler": Small(rossler, (1.0, 1.0, 0.1), (0.2, 0.2, 5.7), 10.0),
    "Hindmarsh-Rose": Small(hindmarsh_rose, (-1.0, -4.0, 2.0), (3.0, 3.0, 0.01), 15.0),
    "coupled Duffing": Small(coupled_duffing, (1.0, 0.0, 0.0, 0.0), (0.5, 0.1, 0.3), 20.0),
    "FitzHugh-Nagumo*": Small(fitzhugh_nagumo, (-1.0, 1.0), (0.2, 0.2, 3.0), 20.0),
    "Brusselator*": Small(brusselator, (1.0, 1.0), (1.0, 3.0, 1.0), 20.0),
    "Michaelis-Menten*": Small(michaelis_menten, (10.0, 0.0, 0.0), (1.0, 1.5, 2.0), 12.0),
    "SEIR*": Small(seir, (0.98, 0.01, 0.01, 0.0), (0.9, 3.0, 5.0), 60.0),
}
