"""Race maximum-likelihood EM against mixedlm, from a data frame and a formula to a fit.

Each library gets a fresh process per workload. Its first call, on seed 0, excludes imports;
the repeat calls are on new data of the same shape. Run it on an otherwise idle machine.
"""

import argparse
import resource
import sys
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from importlib.util import find_spec
from multiprocessing import get_context
from typing import NamedTuple

import numpy as np
import pandas as pd
from workloads import WORKLOADS, Estimate, Workload

# Fits a frame, and returns a function that reads the estimate, which is not timed.
Fitter = Callable[[pd.DataFrame], Callable[[], tuple]]


def with_mtl_ppl(workload: Workload) -> Fitter:
    import mtl_ppl as mtl

    def fit(frame: pd.DataFrame) -> Callable[[], Estimate]:
        model = mtl.Model(mtl.Noisy(), mtl.Bernoulli() if workload.logistic else mtl.Gaussian())
        tasks = mtl.Tasks.from_formula(workload.formula, frame)
        result = model.fit(tasks, mtl.EM(hyperprior=False), progress=False)
        return lambda: Estimate(*(np.array(result.shared.get(name)) for name in Estimate._fields))

    return fit


def with_mixedlm(workload: Workload) -> Fitter:
    import mixedlm

    def fit(frame: pd.DataFrame) -> Callable[[], Estimate]:
        if workload.logistic:
            result = mixedlm.glmer(workload.formula, frame, family=mixedlm.families.Binomial())
        else:
            result = mixedlm.lmer(workload.formula, frame, REML=False)
        noise_sd = None if workload.logistic else result.sigma
        return lambda: Estimate(result.beta, result.VarCorr().groups["task"].cov, noise_sd)

    return fit


class Timing(NamedTuple):
    first: float
    repeat: float
    peak_gb: float
    estimates: list[tuple]


def measure(library: Callable[[Workload], Fitter], workload: Workload, repeats: int) -> Timing:
    fit, seconds, estimates = library(workload), [], []
    for seed in range(1 + repeats):
        frame = workload.simulate(seed)
        start = time.perf_counter()
        read = fit(frame)
        seconds.append(time.perf_counter() - start)
        estimates.append(read())
    return Timing(seconds[0], float(np.median(seconds[1:])), peak_gigabytes(), estimates)


def peak_gigabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def measure_adapt(workload: Workload) -> float:
    """Return the median seconds that a fit takes to adapt to one new task, once compiled."""
    import mtl_ppl as mtl

    model = mtl.Model(mtl.Noisy(), mtl.Bernoulli() if workload.logistic else mtl.Gaussian())
    fit = model.fit(mtl.Tasks.from_formula(workload.formula, workload.simulate(0)), progress=False)
    rows = workload._replace(tasks=1).simulate(0).assign(task=-1)
    return float(np.median(timeit.repeat(lambda: fit.adapt(rows), number=1, repeat=21)))


def in_fresh_process(function: Callable, *arguments: object) -> object:
    # A fork server starts small. A spawned child would inherit this process's peak memory.
    with ProcessPoolExecutor(1, mp_context=get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()


def race(workload: Workload, repeats: int, has_peer: bool) -> dict[str, str]:
    ours = in_fresh_process(measure, with_mtl_ppl, workload, repeats)
    larger = workload._replace(tasks=10 * workload.tasks)
    tenfold = in_fresh_process(measure, with_mtl_ppl, larger, 1)
    results = {
        "repeat call": f"{ours.repeat:.3f} s",
        "first call": f"{ours.first:.1f} s",
        "peak memory": f"{ours.peak_gb:.2f} GB",
        "10 × the tasks": f"{tenfold.repeat:.2f} s, {tenfold.peak_gb:.1f} GB",
        "adapt to a new task": f"{1000 * in_fresh_process(measure_adapt, workload):.0f} ms",
    }
    if has_peer:
        peer = in_fresh_process(measure, with_mixedlm, workload, repeats)
        scores = np.array(
            [
                [workload.log_likelihood(workload.simulate(seed), e) for e in pair]
                for seed, pair in enumerate(zip(ours.estimates, peer.estimates, strict=True))
            ]
        )
        lead = scores[:, 0] - scores[:, 1]
        results |= {
            "mixedlm repeat call": f"{peer.repeat:.3f} s",
            "mixedlm first call": f"{peer.first:.1f} s",
            "mixedlm peak memory": f"{peer.peak_gb:.2f} GB",
            "speed-up, repeat": f"{peer.repeat / ours.repeat:.1f}×",
            "speed-up, first": f"{peer.first / ours.first:.1f}×",
            "log-likelihood, seed 0": f"{scores[0, 0]:.3f}",
            "least lead over mixedlm": f"{lead.min():+.1e}",
            "largest lead": f"{lead.max():+.1e}",
        }
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    has_peer = find_spec("mixedlm") is not None
    peer = f"mixedlm {version('mixedlm')}" if has_peer else "mixedlm is not installed: skipped"
    print(f"jax {version('jax')}; {peer}")
    table = {}
    for name in arguments.workloads:
        print(f"Running {name}: {WORKLOADS[name]}", file=sys.stderr)
        table[name] = race(WORKLOADS[name], arguments.repeats, has_peer)
    print(pd.DataFrame(table).to_string())


if __name__ == "__main__":
    main()
