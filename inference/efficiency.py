"""Compare an EM step with the machine's rate of matrix multiplication, and profile it."""

import gzip
import json
import tempfile
import time
import timeit
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
from timing import in_fresh_process
from workloads import Workload

_CALLS = 20
# An exponential, two divisions and a series of 16 terms, at each of 20 nodes.
_PER_LOGISTIC_ROW = 20 * 70


def operations(workload: Workload) -> float:
    """Count the floating-point operations of a step, in its leading terms."""
    F = workload.features
    # Four products to and from the prior's coordinates, an inverse, and two for the mean's step;
    # then the covariance's sums over pairs of entries.
    per_task = 7 * 2 * F**3 + 2 * (F * (F + 1) / 2) ** 2
    per_row = workload.logistic * (4 * F**2 + _PER_LOGISTIC_ROW)
    return workload.tasks * (per_task + workload.rows * per_row)


def matmul_rate() -> float:
    """Return the floating-point operations per second of a large matrix product."""
    square = np.random.default_rng(0).normal(size=(2000, 2000))
    return 2 * len(square) ** 3 / min(timeit.repeat(lambda: square @ square, number=1, repeat=5))


def _profile(workload: Workload) -> tuple[float, dict[str, float]]:
    """Return a step's seconds, and the fraction of the cores' time in each kind of kernel."""
    import jax

    import mtl_ppl as mtl
    from mtl_ppl.core.blocks import Blocks
    from mtl_ppl.runtime.threads import num_threads

    model = mtl.Model(mtl.Noisy(), mtl.Bernoulli() if workload.logistic else mtl.Gaussian())
    tasks = mtl.Tasks.from_formula(workload.formula, workload.simulate(0))
    with mock.patch.object(Blocks, "run", autospec=True, side_effect=Blocks.run) as spy:
        model.fit(tasks, mtl.EM(hyperprior=False), progress=False)
    step = spy.call_args_list[-2].args
    with jax.enable_x64(True), tempfile.TemporaryDirectory() as folder:
        seconds = np.median(timeit.repeat(lambda: Blocks.run(*step), number=1, repeat=5 * _CALLS))
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        with jax.profiler.trace(folder, create_perfetto_trace=True, profiler_options=options):
            start = time.perf_counter()
            for _ in range(_CALLS):
                Blocks.run(*step)
            available = num_threads() * (time.perf_counter() - start)
        with gzip.open(next(Path(folder).rglob("perfetto_trace.json.gz"))) as file:
            events = json.load(file)["traceEvents"]
    fractions: Counter[str] = Counter()
    for event in events:
        # A loop's own event spans those of its body.
        if "hlo_op" in event.get("args", {}) and not event["name"].startswith("while"):
            kind = "products" if event["name"].startswith(("dot", "ynn")) else "others"
            fractions[kind] += event["dur"] / 1e6 / available
    return float(seconds), fractions


def table(workloads: dict[str, Workload]) -> list[list[str]]:
    rate = in_fresh_process(matmul_rate)
    rows = [["", "A step", "GFLOP/s", f"Share of {rate / 1e9:.0f} GFLOP/s"]]
    rows[0] += ["Cores in matrix products", "In other kernels", "In Python, or waiting"]
    for name, workload in workloads.items():
        seconds, fractions = in_fresh_process(_profile, workload)
        achieved = operations(workload) / seconds
        idle = 1 - sum(fractions.values())
        ratios = achieved / rate, fractions["products"], fractions["others"], idle
        percentages = [f"{ratio:.0%}" for ratio in ratios]
        rows.append([name, f"{1000 * seconds:.1f} ms", f"{achieved / 1e9:.1f}", *percentages])
    return rows
