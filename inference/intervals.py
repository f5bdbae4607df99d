"""How often each engine's central 90% intervals hold the truth, and what the verdict says.

The model is Noisy() with Gaussian() and standardize=False, on tasks of 5 rows, and the truth is
drawn from its own prior. "flagged" is the share of data sets on which compare_posteriors says that
the engine and NUTS differ; for NUTS itself, that is a second run with another seed. The last two
columns split the coefficients' coverage by that verdict.
"""

import numpy as np
import pandas as pd
from replicates import command_line, each_seed, quiet_fit, replicate

import mtl_ppl as mtl

ROWS = 5
MODEL = mtl.Model(mtl.Noisy(), mtl.Gaussian(), standardize=False)
ENGINES = {"EM": mtl.EM(), "SVI": mtl.SVI(), "NUTS": mtl.NUTS(2, 250, 500)}
SITES = {"coefficients": "coef", "population": "mean"}


def score(num_tasks: int, seed: int) -> pd.DataFrame:
    (tasks, truth), rows = replicate(MODEL, num_tasks, ROWS, seed), {}
    reference = quiet_fit(MODEL, tasks, ENGINES["NUTS"], seed + 10**6)
    for name, engine in ENGINES.items():
        fit = quiet_fit(MODEL, tasks, engine, seed)
        draws, rows[name] = fit.draws(1000, seed), {}
        for label, site in SITES.items():
            low, high = np.quantile(draws[site], [0.05, 0.95], axis=0)
            rows[name][label] = np.mean((low <= truth[site].values) & (truth[site].values <= high))
        rows[name]["flagged"] = not mtl.compare_posteriors(fit, reference).agrees
    return 100 * pd.DataFrame(rows, dtype=float).T


def summary(runs: pd.DataFrame) -> dict[str, str]:
    flagged, coefficients = runs["flagged"] > 0, runs["coefficients"]
    return {label: f"{runs[label].mean():.1f} ± {runs[label].sem():.1f}" for label in SITES} | {
        "flagged": f"{runs['flagged'].mean():.1f}",
        "if flagged": f"{coefficients[flagged].mean():.1f}" if flagged.any() else "",
        "if not": "" if flagged.all() else f"{coefficients[~flagged].mean():.1f}",
    }


def main() -> None:
    parser = command_line(__doc__, 400)
    parser.add_argument("--tasks", nargs="+", type=int, default=[5, 20, 200])
    arguments, table = parser.parse_args(), {}
    results = each_seed(score, arguments.tasks, arguments.runs, arguments.jobs)
    for num_tasks, runs in zip(arguments.tasks, results, strict=True):
        for name, own in pd.concat(runs).groupby(level=0, sort=False):
            table[f"{name}, {num_tasks} tasks"] = summary(own)
    print(f"Percentages, ± a standard error, over {arguments.runs} data sets")
    print(pd.DataFrame(table).T.to_string())


if __name__ == "__main__":
    main()
