"""Spread chunks of work over the cores, and show progress."""

import os
from collections.abc import Callable, Sequence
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
    x64, device = jax.enable_x64.value, jax.default_device.value

    def in_callers_context(item: Item) -> Result:
        with jax.enable_x64(x64), jax.default_device(device):  # both are local to a thread
            return work(item)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(in_callers_context, items))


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
