"""Remember set-up results for as long as their immutable owner lives."""

import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

Result = TypeVar("Result")

_memos: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


def remembered(owner: Any, name: Hashable, compute: Callable[[], Result]) -> Result:
    """`compute()`, once per owner and name. The result must not refer to the owner."""
    memo = _memos.setdefault(owner, {})
    if name not in memo:
        memo[name] = compute()
    return memo[name]
