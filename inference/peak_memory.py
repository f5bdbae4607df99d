"""The memory that a fit is estimated to need, beside its measured peak, with many common terms.

    python inference/peak_memory.py [CASE ...]

Each case runs in a process of its own. Its peak counts reading the formula, compiling and fitting,
and not what the process held after a tiny fit. The largest takes about 2 GB.
"""

import sys
import time
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from timing import in_fresh_process, peak_gigabytes

import mtl_ppl as mtl
from mtl_ppl.binding import bind
from mtl_ppl.engines import checks
from mtl_ppl.engines.base import Engine
from mtl_ppl.likelihoods.base import BaseLikelihood
from mtl_ppl.priors.base import Prior


class Case(NamedTuple):
    """A model with a common factor of this many levels."""

    rows: int
    tasks: int
    levels: int
    bar: str = "1"
    likelihood: BaseLikelihood = mtl.Gaussian()
    prior: Prior = mtl.Noisy()
    # By then the iteration's history is full, and the memory grows no further.
    engine: Engine = mtl.EM(max_steps=10)
    has_sampling_weights: bool = False

    def read(self) -> mtl.Tasks:
        rng = np.random.default_rng(0)
        frame = pd.DataFrame(rng.normal(size=(self.rows, 3)), columns=["x", "u", "v"])
        frame["g"] = rng.permutation(self.rows) % self.tasks
        frame["h"] = np.arange(self.rows) % self.levels
        eta = frame.x + rng.normal(size=self.tasks)[frame.g]
        eta += rng.normal(0, 0.5, self.levels)[frame.h]
        is_count = isinstance(self.likelihood, mtl.Poisson)
        frame["y"] = rng.poisson(np.exp(1 + eta / 3)) if is_count else rng.normal(eta)
        formula = f"y ~ x + u + v + factor(h) + ({self.bar} | g)"
        if not self.has_sampling_weights:
            return mtl.Tasks.from_formula(formula, frame)
        weights = rng.uniform(1, 3, self.rows)
        return mtl.Tasks.from_formula(formula, frame, weights=weights, weight_type="sampling")


CASES = {
    "levels": Case(10_000, 100, 2000),
    "rows": Case(150_000, 100, 300),
    "tasks": Case(30_000, 10_000, 400, "1 + x + u"),
    "clusters": Case(10_000, 2000, 600, "1 + x", prior=mtl.Clusters(6)),
    "survey": Case(20_000, 100, 500, has_sampling_weights=True),
    "poisson": Case(10_000, 100, 2000, likelihood=mtl.Poisson()),
    "poisson-rows": Case(60_000, 100, 300, likelihood=mtl.Poisson()),
    "poisson-clusters": Case(6000, 1000, 400, "1 + x", mtl.Poisson(), mtl.Clusters(3)),
    "per-task": Case(15_000, 5, 800, "1 + x", mtl.Gaussian(per_task=True)),
    "evolving": Case(50_000, 100, 300, likelihood=mtl.Poisson(), prior=mtl.Evolving()),
    "map": Case(5000, 100, 1500, engine=mtl.MAP()),
    "map-poisson": Case(40_000, 100, 300, likelihood=mtl.Poisson(), engine=mtl.MAP(max_steps=2)),
    "svi": Case(5000, 100, 1000, engine=mtl.SVI(steps=500)),
    "nuts": Case(5000, 100, 1000, engine=mtl.NUTS(chains=2, warmup=50, draws=500)),
}


class Measurement(NamedTuple):
    design_gb: float
    estimate_gb: float
    peak_gb: float
    cpu_seconds: float


def measure(case: Case) -> Measurement:
    warnings.simplefilter("ignore")  # most of these fits are cut short
    mtl.Model(mtl.Noisy(), mtl.Gaussian()).fit(Case(100, 10, 3).read(), progress=False)
    before, start = peak_gigabytes(), time.process_time()
    model, tasks = mtl.Model(case.prior, case.likelihood), case.read()
    model.fit(tasks, case.engine, progress=False)
    peak, seconds = peak_gigabytes() - before, time.process_time() - start
    problem = bind(model, tasks)
    size = checks.with_model(checks.size_of_fit(problem), problem.joint)
    values = size._replace(num_draws=case.engine.num_draws).values_to_fit
    return Measurement(problem.table.design.nbytes / 1e9, 8 * values / 1e9, peak, seconds)


def main(names: list[str]) -> None:
    print(f"{'':17}    rows   tasks  levels  design  estimate    peak  ratio   CPU s")
    for name in names or CASES:
        case = CASES[name]
        found = in_fresh_process(measure, case)
        print(
            f"{name:17}{case.rows:8,}{case.tasks:8,}{case.levels:8,}{found.design_gb:8.2f}"
            f"{found.estimate_gb:10.2f}{found.peak_gb:8.2f}{found.estimate_gb / found.peak_gb:7.2f}"
            f"{found.cpu_seconds:8.0f}",
            flush=True,
        )
    print("Sizes are in GB. The ratio is that of the estimate to the peak.")


if __name__ == "__main__":
    main(sys.argv[1:])
