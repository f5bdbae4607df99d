"""Several grouping factors: the cost at scale, and the factorised solver's error.

    python inference/several_factors.py [scale] [accuracy]

scale     Ten million rows over 100,000 by 10,000 crossed levels, and a tenth of each. Each fit has
          a process of its own, whose peak memory includes the frame.
accuracy  The factorised solver against the exact one, on data that is small enough for both.
"""

import sys
import time
from typing import NamedTuple

import numpy as np
import pandas as pd
from timing import in_fresh_process, peak_gigabytes
from workloads import Crossed

W8 = Crossed().formula
SIMULATED = "y ~ x + (1 | user) + (1 | item)"


class Layout(NamedTuple):
    rows: int
    users: int
    items: int
    loyalty: float = 0.0  # the share of a user's rows that have the user's own item

    def frame(self) -> pd.DataFrame:
        rng = np.random.default_rng(0)
        user, item = (rng.integers(size, size=self.rows) for size in (self.users, self.items))
        item = np.where(rng.random(self.rows) < self.loyalty, user % self.items, item)
        x = rng.normal(size=self.rows)
        y = rng.normal(0, 0.6, self.users)[user] + rng.normal(0, 0.4, self.items)[item]
        y += rng.normal(1 + 0.5 * x)
        return pd.DataFrame({"y": y, "x": x, "user": user, "item": item})


def _at_scale(layout: Layout, solver: str | None) -> tuple[str, float, float]:
    import mtl_ppl as mtl

    def fitted(frame: pd.DataFrame) -> tuple[mtl.Fit, float]:
        start, model = time.perf_counter(), mtl.Model(mtl.Noisy(), mtl.Gaussian())
        fit = model.fit(mtl.Tasks.from_formula(SIMULATED, frame), mtl.EM(solver=solver), 0, False)
        return fit, time.perf_counter() - start

    fitted(Layout(2000, 100, 100).frame())  # which compiles
    fit, seconds = fitted(layout.frame())
    assert fit.converged
    return fit.solver, seconds, peak_gigabytes()


def scale() -> None:
    tenth, whole = Layout(1_000_000, 10_000, 1000), Layout(10_000_000, 100_000, 10_000)
    for layout, solver in ((tenth, None), (tenth, "factorised"), (whole, None)):
        used, seconds, peak = in_fresh_process(_at_scale, layout, solver)
        print(f"{layout.rows:,} rows, {used}: {seconds:.1f} s, peak {peak:.2f} GB")


def accuracy() -> None:
    import mtl_ppl as mtl

    evaluations, gaussian = Crossed().simulate(0), mtl.Gaussian()
    binary = evaluations.assign(y=evaluations["y"] > 3)
    nearly_nested = Layout(20_000, 2000, 500, loyalty=0.95).frame()
    cases = {
        "InstEval": (W8, evaluations, gaussian),
        "InstEval, y > 3": (W8, binary, mtl.Bernoulli()),
        "100 rows a user": (SIMULATED, Layout(100_000, 1000, 300).frame(), gaussian),
        "2 rows a user": (SIMULATED, Layout(10_000, 5000, 2000).frame(), gaussian),
        "nearly nested": (SIMULATED, nearly_nested, gaussian),
        "nearly nested, y > 1": (SIMULATED, nearly_nested.eval("y = y > 1"), mtl.Bernoulli()),
    }
    rows = {}
    for name, (formula, frame, likelihood) in cases.items():
        model, tasks = mtl.Model(mtl.Noisy(), likelihood), mtl.Tasks.from_formula(formula, frame)
        exact, quick = (
            model.fit(tasks, mtl.EM(hyperprior=False, solver=solver), progress=False)
            for solver in ("schur", "factorised")
        )
        pairs = zip((quick, *quick.groups.values()), (exact, *exact.groups.values()), strict=True)
        ratios = [
            (a.shared["covariance"] / b.shared["covariance"], a.coef_sd / b.coef_sd)
            for a, b in pairs
        ]
        rows[name] = {
            "variances": max(abs(variance.item() - 1) for variance, _ in ratios),
            "standard errors": (quick.population["sd"] / exact.population["sd"] - 1).abs().max(),
            "typical coef_sd": max(abs(sd.median().item() - 1) for _, sd in ratios),
        }
        print(f"{name}: the evidence is {exact.log_evidence - quick.log_evidence:.1f} nats low")
    print("The largest relative errors")
    print(pd.DataFrame(rows).T.map("{:.2%}".format).to_string())


if __name__ == "__main__":
    parts = {"scale": scale, "accuracy": accuracy}
    for part in sys.argv[1:] or parts:
        parts[part]()
