"""Race JointSparse(2) against scikit-learn's MultiTaskLasso on W6, from arrays to a fit.

W6 is one standard normal design of 500 × 5,000 shared by 50 tasks, which all use its first 20
features. Each library gets a fresh process per strength. Its first call, on seed 0, excludes
imports; the repeat calls are on new data of the same shape. scikit-learn runs at its default
tolerance, and at the loosest one that comes within 1e-9 of our objective on seed 0. Run it on an
otherwise idle machine.
"""

import argparse
import resource
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import pandas as pd
from speed import Timing, in_fresh_process

ROWS, TASKS, RELEVANT = 500, 50, 20
SAME_OBJECTIVE = 1e-9
TOLERANCES = [10.0**-power for power in range(4, 11)]

# Fits X and Y at a strength, and returns the tasks' intercepts and slopes.
Fitter = Callable[[np.ndarray, np.ndarray, float], np.ndarray]


class Workload(NamedTuple):
    features: int
    share: float  # of the largest useful strength

    def simulate(self, seed: int) -> tuple[np.ndarray, np.ndarray, float]:
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(ROWS, self.features))
        Y = rng.normal(X[:, :RELEVANT] @ rng.normal(size=(RELEVANT, TASKS)))
        return X, Y, self.share * np.linalg.norm(X.T @ (Y - Y.mean(axis=0)), axis=1).max()


def with_mtl_ppl() -> Fitter:
    import mtl_ppl as mtl

    def fit(X: np.ndarray, Y: np.ndarray, strength: float) -> np.ndarray:
        model = mtl.Model(mtl.JointSparse(2, strength), mtl.Gaussian(), standardize=False)
        tasks = mtl.Tasks.from_multioutput(X, Y)
        return model.fit(tasks, mtl.MAP(), progress=False).coef.to_numpy()

    return fit


def with_scikit_learn(tolerance: float) -> Fitter:
    from sklearn.linear_model import MultiTaskLasso

    def fit(X: np.ndarray, Y: np.ndarray, strength: float) -> np.ndarray:
        lasso = MultiTaskLasso(strength / len(X), tol=tolerance).fit(X, Y)
        return np.c_[lasso.intercept_, lasso.coef_]

    return fit


def measure(library: Callable[[], Fitter], workload: Workload, repeats: int) -> Timing:
    """Time the calls. Each estimate is the objective reached, and the features in use."""
    fit, seconds, reached = library(), [], []
    for seed in range(1 + repeats):
        X, Y, strength = workload.simulate(seed)
        start = time.perf_counter()
        coef = fit(X, Y, strength)
        seconds.append(time.perf_counter() - start)
        residuals, norms = Y - coef[:, 0] - X @ coef[:, 1:].T, np.linalg.norm(coef[:, 1:], axis=0)
        reached.append(((residuals**2).sum() / 2 + strength * norms.sum(), np.count_nonzero(norms)))
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return Timing(seconds[0], float(np.median(seconds[1:] or seconds)), peak / 1e9, reached)


def matching_tolerance(workload: Workload, objective: float) -> float:
    for tolerance in TOLERANCES:
        reached = measure(partial(with_scikit_learn, tolerance), workload, 0).estimates[0][0]
        if reached <= objective * (1 + SAME_OBJECTIVE):
            break
    return tolerance


def race(workload: Workload, repeats: int, has_peer: bool) -> dict[str, str]:
    ours = in_fresh_process(measure, with_mtl_ppl, workload, repeats)
    larger = workload._replace(features=10 * workload.features)
    tenfold = in_fresh_process(measure, with_mtl_ppl, larger, 0)
    objective, in_use = ours.estimates[0]
    results = {
        "repeat call": f"{ours.repeat:.3f} s",
        "first call": f"{ours.first:.3f} s",
        "peak memory": f"{ours.peak_gb:.2f} GB",
        "10 × the features": f"{tenfold.first:.2f} s, {tenfold.peak_gb:.1f} GB",
        "objective, seed 0": f"{objective:.5f}",
        "features in use, seed 0": f"{in_use:,}",
    }
    if not has_peer:
        return results
    matching = in_fresh_process(matching_tolerance, workload, objective)
    for name, tolerance in {"default": TOLERANCES[0], "same objective": matching}.items():
        peer = in_fresh_process(measure, partial(with_scikit_learn, tolerance), workload, repeats)
        excess = np.array(peer.estimates)[:, 0] / np.array(ours.estimates)[:, 0] - 1
        results |= {
            f"{name}: tol": f"{tolerance:g}",
            f"{name}: repeat call": f"{peer.repeat:.3f} s",
            f"{name}: first call": f"{peer.first:.3f} s",
            f"{name}: peak memory": f"{peer.peak_gb:.2f} GB",
            f"{name}: objective over ours, less 1": f"{excess.min():+.1e} to {excess.max():+.1e}",
            f"{name}: speed-up, repeat": f"{peer.repeat / ours.repeat:.1f}×",
        }
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shares", nargs="+", type=float, default=[0.1, 0.02])
    parser.add_argument("--features", type=int, default=5000)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    has_peer = find_spec("sklearn") is not None
    peer = version("scikit-learn") if has_peer else "is not installed: skipped"
    print(f"numpy {version('numpy')}; scikit-learn {peer}")
    table = {}
    for share in arguments.shares:
        print(f"Running at {share} of the largest useful strength", file=sys.stderr)
        table[share] = race(Workload(arguments.features, share), arguments.repeats, has_peer)
    print(pd.DataFrame(table).to_string())


if __name__ == "__main__":
    main()
