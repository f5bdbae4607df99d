"""Time a library's calls in a process of their own, and stop one that takes too long."""

import os
import resource
import signal
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any, NamedTuple

import numpy as np

# A fork server starts small. A spawned child would inherit this process's peak memory.
_FRESH = get_context("forkserver")
_SET_UP_SECONDS = 300
# A first call finds no compiled code on disk, unless its process is given a folder by `use_cache`.
os.environ["MTL_PPL_DISK_CACHE_MB"] = "0"


class Fitted(NamedTuple):
    read: Callable[[], Any]  # returns the estimate, and is not timed
    seconds: float | None = None  # if the library ran in another program, which timed itself


# Given a workload, imports a library and returns a function that fits its data.
Library = Callable[[Any], Callable[[Any], Fitted]]


class Timing(NamedTuple):
    seconds: list[float]  # of each call that ended, on seeds 0, 1, ...
    estimates: list[Any]
    peak_gb: float
    failure: str = ""

    @property
    def first(self) -> float:
        return self.seconds[0] if self.seconds else np.nan

    @property
    def repeat(self) -> float:
        return float(np.median(self.seconds[1:])) if self.seconds[1:] else np.nan


def peak_gigabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def use_cache(folder: str) -> None:
    """Have mtl_ppl keep compiled code in this folder. It must not have been imported yet."""
    assert "mtl_ppl" not in sys.modules
    del os.environ["MTL_PPL_DISK_CACHE_MB"]
    os.environ["MTL_PPL_CACHE_DIR"] = folder


def in_fresh_process(function: Callable, *arguments: object) -> Any:
    with ProcessPoolExecutor(1, mp_context=_FRESH) as pool:
        return pool.submit(function, *arguments).result()


def time_calls(
    library: Library, workload: Any, repeats: int, limit: float, cache: str | None = None
) -> Timing:
    """Make a first call and repeats, with none over `limit` seconds. A slow library has fewer."""
    results, theirs = _FRESH.Pipe(duplex=False)
    process = _FRESH.Process(target=_calls, args=(library, workload, repeats, limit, cache, theirs))
    process.start()
    theirs.close()
    calls, failure = [], ""
    try:
        while results.poll(_SET_UP_SECONDS) and results.recv():
            if not results.poll(limit):
                failure = f"over {limit:.0f} s"
                break
            results.recv()
            calls.append(results.recv())
    except EOFError:
        failure = "failed"
    process.join(0 if failure.startswith("over") else _SET_UP_SECONDS)
    if process.is_alive():
        os.killpg(process.pid, signal.SIGKILL)
    process.join()
    seconds, estimates, peaks = map(list, zip(*calls, strict=True)) if calls else ([], [], [np.nan])
    return Timing(seconds, estimates, peaks[-1], failure)


def _calls(
    library: Library, workload: Any, repeats: int, limit: float, cache: str | None, results: Any
) -> None:
    os.setpgrp()  # so that any program that it starts is stopped with it
    if cache is not None:
        use_cache(cache)
    try:
        fit, spent = library(workload), 0.0
        for seed in range(1 + repeats):
            if spent > limit / 3 and seed > 1:
                break
            data = getattr(fit, "prepare", lambda data: data)(workload.simulate(seed))
            results.send(True)
            start = time.perf_counter()
            fitted = fit(data)
            seconds = fitted.seconds or time.perf_counter() - start
            results.send(None)
            results.send((seconds, fitted.read(), np.nan if fitted.seconds else peak_gigabytes()))
            spent += seconds
            del data, fitted
        results.send(False)
    except Exception as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
