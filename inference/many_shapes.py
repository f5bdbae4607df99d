"""Fit data of many different shapes in one process, and print the memory that it holds. Linux only.

Every new shape is compiled, and the cache of compiled code is bounded, so both the resident memory
and the number of memory maps should level off.

    python inference/many_shapes.py --fits 200
"""

import argparse
import gc
import os
import warnings
from pathlib import Path

import numpy as np
from scipy import special

import mtl_ppl as mtl

ROWS_PER_TASK = 8


def fit_and_adapt(index: int) -> None:
    """Fit the index-th shape, Gaussian or logistic in turn, and adapt the fit to a new task."""
    rng = np.random.default_rng(index)
    # Similar numbers of tasks share their code, so it is mostly the terms that differ.
    num_columns, num_common = 1 + index // 2 % 5, 1 + index // 10 % 10
    num_tasks = 12 * (1 + index // 100)
    task = np.repeat(np.arange(num_tasks), ROWS_PER_TASK)
    X, Z = (rng.normal(size=(len(task), width)) for width in (num_columns, num_common))
    eta = (X * rng.normal(0.5, 0.5, (num_tasks, num_columns))[task]).sum(axis=1)
    is_logistic = index % 2
    y = rng.binomial(1, special.expit(eta)) if is_logistic else rng.normal(eta)
    model = mtl.Model(mtl.Noisy(), mtl.Bernoulli() if is_logistic else mtl.Gaussian())
    fit = model.fit(mtl.Tasks(X, y, task, common=Z), progress=False)
    first = task == 0
    fit.adapt(X[first], y[first], task=task[first] - 1, common=Z[first])


def resident_megabytes() -> float:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6


def num_memory_maps() -> int:
    return Path("/proc/self/maps").read_bytes().count(b"\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--fits", type=int, default=200)
    parser.add_argument("--every", type=int, default=10, help="fits between two lines of output")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    print(f"{'fits':>5} {'resident MB':>12} {'memory maps':>12}")
    for done in range(1, arguments.fits + 1):
        fit_and_adapt(done - 1)
        if done % arguments.every == 0:
            gc.collect()
            print(f"{done:5} {resident_megabytes():12.0f} {num_memory_maps():12}", flush=True)


if __name__ == "__main__":
    main()
