"""Time `summary`, `contrast` and `residuals` on W3, as ratios to the fit that they follow.

Each is timed on a fit of its own, since a fit keeps what one of them works out for the next. The
first round compiles, and is reported apart. Memory is the peak that NumPy adds during the call.
"""

import argparse
import time
import tracemalloc
from collections.abc import Callable

import numpy as np
import pandas as pd
from workloads import Workload

import mtl_ppl as mtl


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    workload = Workload(arguments.tasks, rows=10, features=5)
    frame, model = workload.simulate(0), mtl.Model(mtl.Noisy(), mtl.Gaussian())
    a, b = frame.assign(x1=1.0), frame.assign(x1=0.0)
    calls: dict[str, Callable[[mtl.Fit], object]] = {
        "summary": mtl.Fit.summary,
        "contrast": lambda fit: fit.contrast(a, b),
        "contrast by task": lambda fit: fit.contrast(a, b, by="task"),
        "contrast at typical": lambda fit: fit.contrast(a, b, at="typical"),
        "residuals": mtl.Fit.residuals,
    }

    def fitted() -> mtl.Fit:
        return model.fit(mtl.Tasks.from_formula(workload.formula, frame), progress=False)

    def timed(call: Callable[[mtl.Fit], object]) -> tuple[float, float]:
        fits: list[mtl.Fit] = []
        return seconds(lambda: fits.append(fitted())), seconds(lambda: call(fits[0]))

    rows = {}
    for name, call in calls.items():
        (_, first), *rounds = (timed(call) for _ in range(1 + arguments.repeats))
        of_fit, of_call = np.transpose(rounds)
        fit = fitted()
        tracemalloc.start()
        call(fit)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        rows[name] = {
            "fit, s": np.median(of_fit),
            "call, s": np.median(of_call),
            "ratio": np.median(of_call / of_fit),
            "largest ratio": (of_call / of_fit).max(),
            "first call, s": first,
            "peak, MB": peak / 1e6,
        }
    print(pd.DataFrame(rows).T.round(2).to_string())


if __name__ == "__main__":
    main()
