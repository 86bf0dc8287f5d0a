"""Remember set-up results for as long as their immutable owner lives."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

Result = TypeVar("Result")

# Keyed by identity, because pytrees of arrays have no hash.
_memos: dict[int, dict[Hashable, Any]] = {}


def remembered(owner: Any, name: Hashable, compute: Callable[[], Result]) -> Result:
    """`compute()`, once per owner and name. The result must not refer to the owner."""
    if id(owner) not in _memos:
        _memos[id(owner)] = {}
        weakref.finalize(owner, _memos.pop, id(owner))
    memo = _memos[id(owner)]
    if name not in memo:
        memo[name] = compute()
    return memo[name]
