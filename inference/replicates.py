"""Data sets whose truth is drawn from a model's own prior, and a way to fit many of them."""

import argparse
import os
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pandas as pd
import xarray as xr

import mtl_ppl as mtl


def replicate(
    model: mtl.Model, tasks: int, rows: int, seed: int, items: int = 0
) -> tuple[mtl.Tasks, xr.Dataset]:
    """Return tasks with an intercept and one standard normal feature, and the truth behind them.

    They are crossed with any `items`, which each have an intercept.
    """
    rng, task = np.random.default_rng(seed), np.repeat(np.arange(tasks), rows)
    x = rng.normal(size=(len(task), 1))

    def with_response(y: np.ndarray | None) -> mtl.Tasks:
        if not items:
            return mtl.Tasks(x, y, task=task)
        frame = pd.DataFrame({"x": x[:, 0], "task": task, "item": np.arange(len(task)) % items})
        frame["y"] = x[:, 0] if y is None else y  # a simulation does not read it
        return mtl.Tasks.from_formula("y ~ x + (x | task) + (1 | item)", frame)

    # A constant response cannot be fitted. Choosing by the data alone keeps the posterior.
    while True:
        truth = model.simulate(with_response(None), seed=int(rng.integers(2**31))).isel(draw=0)
        if np.ptp(truth["y"].values.astype(float)):
            return with_response(truth["y"].values), truth


def quiet_fit(model: mtl.Model, tasks: mtl.Tasks, engine: object, seed: int) -> mtl.Fit:
    """Fit with no warnings. Every fit counts in the results, converged or not."""
    with warnings.catch_warnings(action="ignore"):
        return model.fit(tasks, engine, seed, progress=False)


def command_line(description: str, runs: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--runs", type=int, default=runs, help="data sets per setting")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes")
    return parser


def each_seed(function: Callable, settings: Sequence, runs: int, jobs: int) -> list[list]:
    """Return `function(setting, seed)` for each setting and seed."""
    grid = [(setting, seed) for setting in settings for seed in range(runs)]
    with ProcessPoolExecutor(jobs, mp_context=get_context("spawn")) as pool:
        # Long runs of one setting let a process compile few of them.
        chunk = max(1, min(runs, len(grid) // (2 * jobs)))
        results = list(pool.map(function, *zip(*grid, strict=True), chunksize=chunk))
    return [results[start : start + runs] for start in range(0, len(grid), runs)]
