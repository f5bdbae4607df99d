"""Keep every core busy with pieces of work that release the interpreter's lock."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from itertools import count, pairwise
from typing import Any, TypeVar

Piece = TypeVar("Piece")
Result = TypeVar("Result")

# More would mostly wait for the interpreter's lock.
_MOST_THREADS = 8


def num_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_THREADS)


def shares_of(length: int) -> list[range]:
    """Cut a range into parts that do not depend on the machine, so neither does a sum of them."""
    edges = {length * part // _MOST_THREADS for part in range(_MOST_THREADS + 1)}
    return [range(*ends) for ends in pairwise(sorted(edges))]


def in_threads(function: Callable[[Piece], Result], pieces: Sequence[Piece]) -> list[Result]:
    """Return the function of each piece. The caller works too, since waking a thread is slow."""
    helpers = min(len(pieces), num_threads()) - 1
    if helpers < 1:
        return list(map(function, pieces))
    results: list[Any] = [None] * len(pieces)
    places = count()

    def work() -> None:
        while (place := next(places)) < len(pieces):
            results[place] = function(pieces[place])

    others = [in_background(work) for _ in range(helpers)]
    try:
        work()
    finally:
        places = count(len(pieces))  # after an interrupt, the helpers take no more
        for other in others:
            if not other.cancel():
                other.result()
    return results


def in_background(function: Callable[[], Result]) -> Future[Result]:
    return _pool(os.getpid()).submit(function)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Starting a thread takes as long as a block. A forked process has none of its parent's."""
    return ThreadPoolExecutor(_MOST_THREADS - 1, "mtl_ppl")
