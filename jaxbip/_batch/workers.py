"""Spread chunks of work over the cores, and show progress."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
from tqdm.auto import tqdm

Item = TypeVar("Item")
Result = TypeVar("Result")


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def run_all(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`[work(item) for item in items]` on a thread per core.

    XLA runs a cache-sized program on one core and releases the GIL meanwhile, so host threads
    fill the machine with no device set-up.
    """
    if len(items) == 1:
        return [work(items[0])]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(_in_callers_context(work), items))


@contextlib.contextmanager
def meanwhile(warm_up: Callable[[], Any]) -> Iterator[None]:
    """Run `warm_up` on another core, to fill a cache that later work will use.

    XLA compiles mostly on one core. Errors are dropped: the later work meets them again.
    """
    with ThreadPoolExecutor(1) as pool:
        pool.submit(_in_callers_context(warm_up))
        yield


def _in_callers_context(work: Callable[..., Result]) -> Callable[..., Result]:
    x64, device = jax.enable_x64.value, jax.default_device.value

    def wrapped(*args: Any) -> Result:
        with jax.enable_x64(x64), jax.default_device(device):  # both are local to a thread
            return work(*args)

    return wrapped


def progress_bar(total: int, description: str, show: bool | None) -> Any:
    """With `show=None` the bar appears after a second, on terminals and in notebooks only."""
    automatic = show is None
    return tqdm(
        total=total,
        desc=description,
        disable=None if automatic else not show,
        delay=1.0 if automatic else 0.0,
        leave=False,
        bar_format="{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}",
    )
