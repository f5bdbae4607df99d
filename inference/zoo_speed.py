"""Time Clusters against R's flexmix on W7, and Evolving at two lengths of its chain.

Clusters(4) runs all its restarts, and lets tasks vary within a cluster. flexmix gets one start of
a simpler model, whose tasks are identical within a cluster, so its log-likelihood should be lower.
Each side gets a fresh process, and repeat calls are on new data of the same shape. Run it on an
otherwise idle machine.
"""

import argparse
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import optimize
from speed import Fitter, Timing, in_fresh_process, measure
from workloads import W7, Clustered, Drifting, Workload


class Outcome(NamedTuple):
    log_likelihood: float
    iterations: int
    converged: bool
    per_task: np.ndarray  # clusters, or the coefficients of a chain


def with_mtl_ppl(workload: Workload) -> Fitter:
    import mtl_ppl as mtl

    is_clustered = isinstance(workload, Clustered)

    def read(fit: mtl.Fit) -> Outcome:
        found = np.asarray(fit.local["membership"]).argmax(axis=1) if is_clustered else fit.coef
        return Outcome(fit.log_evidence, len(fit.history), fit.converged, np.asarray(found))

    def fit(frame: pd.DataFrame) -> Callable[[], Outcome]:
        prior = mtl.Clusters(workload.clusters) if is_clustered else mtl.Evolving()
        tasks = mtl.Tasks.from_formula(workload.formula, frame)
        model = mtl.Model(prior, mtl.Gaussian())
        result = model.fit(tasks, mtl.EM(hyperprior=False), progress=False)
        return lambda: read(result)

    return fit


def has_flexmix(rscript: str) -> bool:
    command = [rscript, "-e", "library(flexmix)"]
    return (
        bool(shutil.which(rscript)) and not subprocess.run(command, capture_output=True).returncode
    )


def measure_flexmix(rscript: str, workload: Clustered, repeats: int) -> Timing:
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{seed}.csv") for seed in range(1 + repeats)]
        for seed, file in enumerate(files):
            workload.simulate(seed).to_csv(file, index=False)
        command = [rscript, Path(__file__).with_name("flexmix.R"), str(workload.clusters), *files]
        lines = np.loadtxt(subprocess.check_output(command, text=True).splitlines())
    outcomes = [Outcome(line[1], int(line[2]), bool(line[3]), line[4:]) for line in lines]
    return Timing(lines[0, 0], float(np.median(lines[1:, 0])), np.nan, outcomes)


def agreement(found: np.ndarray, true: np.ndarray) -> float:
    """Return the share of tasks in the right cluster, under the best matching of labels."""
    counts = pd.crosstab(found, true).to_numpy()
    return counts[optimize.linear_sum_assignment(counts, maximize=True)].sum() / len(true)


def summary(timing: Timing) -> dict[str, str]:
    outcomes = pd.DataFrame(timing.estimates)
    return {
        "repeat call": f"{timing.repeat:.3f} s",
        "first call": f"{timing.first:.1f} s",
        "peak memory": "" if np.isnan(timing.peak_gb) else f"{timing.peak_gb:.2f} GB",
        "iterations, median": f"{outcomes['iterations'].median():.0f}",
        "converged": f"{outcomes['converged'].sum()} of {len(outcomes)}",
        "log-likelihood, mean": f"{outcomes['log_likelihood'].mean():.1f}",
    }


def race_clusters(workload: Clustered, repeats: int, rscript: str) -> None:
    timings = {"mtl_ppl": in_fresh_process(measure, with_mtl_ppl, workload, repeats)}
    if has_flexmix(rscript):
        timings["flexmix"] = measure_flexmix(rscript, workload, repeats)
    table = {}
    for name, timing in timings.items():
        shares = [
            agreement(outcome.per_task, workload.labels(np.random.default_rng(seed)))
            for seed, outcome in enumerate(timing.estimates)
        ]
        table[name] = summary(timing) | {
            "right cluster, mean": f"{np.mean(shares):.3f}",
            "right cluster, worst": f"{min(shares):.3f}",
        }
    print(f"{workload}\n{pd.DataFrame(table).to_string()}")
    if "flexmix" in timings:
        print(f"time over flexmix's  {timings['mtl_ppl'].repeat / timings['flexmix'].repeat:.2f}×")
    else:
        print(f"{rscript} with flexmix is not installed: skipped")


def scale_evolving(short: Drifting, repeats: int) -> None:
    table, seconds = {}, []
    for workload in (short, short._replace(tasks=10 * short.tasks)):
        timing = in_fresh_process(measure, with_mtl_ppl, workload, repeats)
        errors = [
            (outcome.per_task - workload.coefficients(np.random.default_rng(seed))) ** 2
            for seed, outcome in enumerate(timing.estimates)
        ]
        error = {"coefficients' squared error": f"{np.mean(errors):.4f}"}
        table[f"{workload.tasks:,} tasks"] = summary(timing) | error
        seconds.append(timing.repeat)
    print(f"\n{short}\n{pd.DataFrame(table).to_string()}")
    print(f"time for 10 × the tasks  {seconds[1] / seconds[0]:.1f}×")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["clusters", "evolving"])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--tasks", type=int, default=W7.tasks)
    parser.add_argument("--rscript", default="Rscript", help="the Rscript that has flexmix")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    workload = W7._replace(tasks=arguments.tasks)
    if arguments.only != "evolving":
        race_clusters(workload, arguments.repeats, arguments.rscript)
    if arguments.only != "clusters":
        scale_evolving(Drifting(*workload), arguments.repeats)


if __name__ == "__main__":
    main()
