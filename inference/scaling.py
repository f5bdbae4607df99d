"""How our own time and memory grow, how fast a fit serves, and what float32 costs."""

import timeit
from functools import partial

import contenders
import numpy as np
from timing import in_fresh_process, time_calls
from workloads import Drifting, Workload

_PATIENCE = 600


def growth(workloads: dict[str, Workload], repeats: int) -> list[list[str]]:
    """Return each workload's time with ten times the tasks, and with ten times the rows."""
    rows = [["", "Tasks × rows × terms", "Repeat call", "Against the first line", "Peak memory"]]
    chain = {"W1 under `Evolving()`": Drifting(*workloads["W1"])}
    for name, base in (workloads | chain).items():
        larger = base._replace(tasks=10 * base.tasks), base._replace(rows=10 * base.rows)
        timings = [time_calls(contenders.mtl_ppl, w, repeats, _PATIENCE) for w in (base, *larger)]
        for workload, timing in zip((base, *larger), timings, strict=True):
            sizes = " × ".join(f"{size:,}" for size in workload[:3])
            ratio = f"{timing.repeat / timings[0].repeat:.1f}×" if workload is not base else ""
            seconds = timing.failure or f"{timing.repeat:.3g} s"
            rows.append(
                [name * (workload is base), sizes, seconds, ratio, f"{timing.peak_gb:.2f} GB"]
            )
    return rows


def _serve(workload: Workload, as_text: bool) -> list[float]:
    import mtl_ppl as mtl

    frame, new = workload.simulate(0), workload._replace(tasks=1).simulate(1).assign(task=-1)
    if as_text:
        frame, new = (rows.astype({"task": str}) for rows in (frame, new))
    model = mtl.Model(mtl.Noisy(), mtl.Bernoulli() if workload.logistic else mtl.Gaussian())
    fit = model.fit(mtl.Tasks.from_formula(workload.formula, frame), progress=False)
    calls = partial(fit.predict, frame[:1]), partial(fit.adapt, new)
    return [float(np.median(timeit.repeat(call, number=1, repeat=201))) for call in calls]


def serving(workload: Workload) -> list[list[str]]:
    rows = [[f"{workload.tasks:,} tasks", "`predict`, one row", "`adapt`, one new task"]]
    cases = {
        "Gaussian": (workload, False),
        "Gaussian, text labels": (workload, True),
        "Bernoulli": (workload._replace(logistic=True), False),
    }
    for name, case in cases.items():
        rows.append([name, *(f"{1000 * x:.1f} ms" for x in in_fresh_process(_serve, *case))])
    return rows


def _both_precisions(workload: Workload, seeds: int) -> list[float]:
    import mtl_ppl as mtl

    model = mtl.Model(mtl.Noisy(), mtl.Bernoulli() if workload.logistic else mtl.Gaussian())
    figures = []
    for seed in range(1 + seeds):
        tasks, fits, seconds = (
            mtl.Tasks.from_formula(workload.formula, workload.simulate(seed)),
            [],
            [],
        )
        for dtype in ("float64", "float32"):
            start = timeit.default_timer()
            fits.append(model.fit(tasks, mtl.EM(dtype=dtype), progress=False))
            seconds.append(timeit.default_timer() - start)
        exact, rough = fits
        shift = (np.abs(rough.coef - exact.coef) / exact.coef_sd).max(axis=None)
        spread = np.abs(rough.coef_sd / exact.coef_sd - 1).max(axis=None)
        average = np.abs(
            (rough.population - exact.population)["mean"] / exact.population["sd"]
        ).max()
        evidence = abs(rough.log_evidence - exact.log_evidence)
        figures.append([seconds[0] / seconds[1], shift, spread, average, evidence])
    return [np.median(figures[1:], axis=0)[0], *np.max(figures, axis=0)[1:]]


def precision(workloads: dict[str, Workload], seeds: int) -> list[list[str]]:
    rows = [["", "Speed-up", "`coef`, in sd", "`coef_sd`, relative", "`population`, in sd"]]
    rows[0].append("Log evidence")
    for name, workload in workloads.items():
        faster, *errors = in_fresh_process(_both_precisions, workload, seeds)
        rows.append([name, f"{faster:.1f}×", *(f"{error:.1g}" for error in errors)])
    return rows
