"""Keep every core busy with pieces of work that release the interpreter's lock."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from itertools import count, pairwise
from typing import TypeVar

Piece = TypeVar("Piece")
Result = TypeVar("Result")

# More threads would mostly wait for the interpreter's lock.
_MOST_THREADS = 8


def num_threads() -> int:
    """Return how many threads work at once: one for each core that this process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_THREADS)


def split_range(length: int) -> list[range]:
    """Cut `range(length)` into pieces for the threads.

    The pieces do not depend on the number of cores, so neither does the rounding of their sum.
    """
    edges = {length * piece // _MOST_THREADS for piece in range(_MOST_THREADS + 1)}
    return [range(*ends) for ends in pairwise(sorted(edges))]


def in_threads(
    function: Callable[[Piece], Result], pieces: Sequence[Piece], waits: bool = False
) -> list[Result]:
    """Return the function of each piece. The caller works too, since waking a thread is slow.

    If the function `waits` for other threads, such as XLA's, one more fills the gaps.
    """
    num_workers = min(len(pieces), num_threads() + waits, _MOST_THREADS) - 1
    if num_workers < 1:
        return list(map(function, pieces))
    results: dict[int, Result] = {}
    indices = count()

    def work() -> None:
        while (index := next(indices)) < len(pieces):
            results[index] = function(pieces[index])

    workers = [in_background(work) for _ in range(num_workers)]
    try:
        work()
    finally:
        indices = count(len(pieces))  # after an interrupt, the workers take no more pieces
        for worker in workers:
            if not worker.cancel():
                worker.result()
    return [results[index] for index in range(len(pieces))]


def in_background(function: Callable[[], Result]) -> Future[Result]:
    """Start the function on another thread."""
    return _pool(os.getpid()).submit(function)


@cache
def _pool(process_id: int) -> ThreadPoolExecutor:
    """Keep the threads, since starting one takes as long as running a block.

    There is a pool for each process, because a forked process has none of its parent's threads.
    """
    return ThreadPoolExecutor(_MOST_THREADS - 1, "mtl_ppl")
