"""How the library speaks to its user: warnings, refusals, lists of names and progress bars."""

import inspect
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral, Real
from typing import Any

from tqdm.auto import tqdm

_PATIENCE_SECONDS = 2.0
_GATHERED: ContextVar[list[str] | None] = ContextVar("gathered", default=None)


@contextmanager
def gathering() -> Iterator[list[str]]:
    """Collect the library's warnings in a list, for a caller that runs many fits to sum up."""
    messages: list[str] = []
    token = _GATHERED.set(messages)
    try:
        yield messages
    finally:
        _GATHERED.reset(token)


def warn(message: str) -> None:
    """Issue a `UserWarning` that points at the user's own line."""
    if (gathered := _GATHERED.get()) is not None:
        gathered.append(message)
        return
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "mtl_ppl":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)


def listing(values: Iterable[Any], most: int = 8) -> str:
    """Return the first few values as a user would type them."""
    values = list(values)
    shown = ", ".join(repr(str(v)) if isinstance(v, str) else str(v) for v in values[:most])
    return shown if len(values) <= most else f"{shown} and {len(values) - most:,} more"


def counted(number: int, noun: str) -> str:
    """Return '1 row' or '2 rows'."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def progress_bar(name: str, total: int | None, progress: bool | None, unit: str = "step") -> tqdm:
    """Return a bar that shows at once (True), never (False) or when the run is long (None)."""
    return tqdm(
        desc=name,
        total=total,
        disable=progress is False,
        delay=0 if progress else _PATIENCE_SECONDS,
        unit=unit,
    )


def require_whole(name: str, value: Any, least: int) -> None:
    """Refuse a setting that is not a whole number of at least `least`."""
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def require_positive(name: str, value: Any) -> None:
    if not isinstance(value, Real) or isinstance(value, bool) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive number, not {value!r}.")


def require_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {listing(choices)}, not {value!r}.")


def require_flag(name: str, value: Any) -> None:
    if value not in (True, False):
        raise ValueError(f"{name} must be True or False, not {value!r}.")
