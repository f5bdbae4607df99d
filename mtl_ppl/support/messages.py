"""Warnings, progress bars, checks of arguments, and the formatting of error messages."""

import inspect
import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral, Real

from tqdm.auto import tqdm

_PROGRESS_DELAY_SECONDS = 2.0
_GATHERED: ContextVar[list[str] | None] = ContextVar("gathered", default=None)


@contextmanager
def gathering() -> Iterator[list[str]]:
    """Collect the library's warnings in a list instead of issuing them.

    A caller that runs many fits uses this to report each warning once.
    """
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


def listing(values: Iterable[object], most: int = 8) -> str:
    """Format the first `most` values for a message, with text in quotes, and count the rest."""
    values = list(values)
    shown = ", ".join(repr(str(v)) if isinstance(v, str) else str(v) for v in values[:most])
    return shown if len(values) <= most else f"{shown} and {len(values) - most:,} more"


def counted(number: int, noun: str) -> str:
    """Format a number with its noun in the singular or plural, as in '1 row' or '2 rows'."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def progress_bar(name: str, total: int | None, progress: bool | None, unit: str = "step") -> tqdm:
    """Return a progress bar.

    It shows at once if `progress` is True, never if it is False, and after two seconds if None.
    """
    return tqdm(
        desc=name,
        total=total,
        disable=progress is False,
        delay=0 if progress else _PROGRESS_DELAY_SECONDS,
        unit=unit,
    )


def require_whole(name: str, value: object, least: int) -> None:
    """Raise unless the argument is an integer of at least `least`."""
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def require_positive(name: str, value: object) -> None:
    """Raise unless the argument is a finite number above zero."""
    if not isinstance(value, Real) or isinstance(value, bool) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive number, not {value!r}.")


def require_choice(name: str, value: object, choices: Sequence[object]) -> None:
    """Raise unless the argument is one of the choices."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {listing(choices)}, not {value!r}.")


def require_level(level: object) -> None:
    """Raise unless the argument is the probability of an interval."""
    if not isinstance(level, Real) or not 0 < float(level) < 1:
        raise ValueError(f"level must be a number between 0 and 1, such as 0.9, not {level!r}.")


def require_flag(name: str, value: object) -> None:
    """Raise unless the argument is True or False."""
    if value not in (True, False):
        raise ValueError(f"{name} must be True or False, not {value!r}.")
