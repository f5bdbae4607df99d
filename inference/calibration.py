"""Simulation-based calibration of NUTS (Talts et al. 2018).

The truth is drawn from the prior, with standardize=False so that the prior does not depend on the
data. Under an exact sampler, its rank among 99 posterior draws is uniform. The table has a
chi-squared test of that for each quantity, over ten bins. ML's ranks are beside them, to show what
an approximation looks like.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from replicates import command_line, each_seed, quiet_fit, replicate
from scipy import stats

import mtl_ppl as mtl

sys.path.append(str(Path(__file__).parent.parent / "models"))
from simulated import student_t

TASKS, ROWS, ITEMS, DRAWS, BINS = 10, 8, 6, 99, 10
ENGINES = {"NUTS": mtl.NUTS(2, 300, 400), "ML": mtl.EM(hyperprior=False)}
MODELS = {
    "Noisy": (mtl.Noisy(), mtl.Gaussian()),
    "Noisy-Bernoulli": (mtl.Noisy(), mtl.Bernoulli()),
    "Clusters": (mtl.Clusters(2), mtl.Gaussian()),
    "Evolving": (mtl.Evolving(), mtl.Gaussian()),
    "SparseSources": (mtl.SparseSources(1), mtl.Gaussian()),
    "Duplicated": (mtl.Duplicated(), mtl.Gaussian()),
    "Student-t": (student_t, mtl.Gaussian()),
    "crossed": (mtl.Noisy(), mtl.Gaussian()),
}


def quantities(sites: xr.Dataset) -> dict[str, xr.DataArray]:
    """Return scalars that do not depend on the clusters' labels."""

    def averaged(site: xr.DataArray) -> xr.DataArray:
        return (site * sites["weights"]).sum("cluster") if "cluster" in site.dims else site

    coef, mean = sites["coef"], averaged(sites["mean"])
    terms = mean.dims[-1]  # which a custom prior's site does not call features
    found = {
        "first task's intercept": coef.isel(task=0, feature=0),
        "last task's slope": coef.isel(task=-1, feature=1),
        "mean intercept": mean.isel({terms: 0}),
        "mean slope": mean.isel({terms: 1}),
    }
    if "spread" in sites:
        found["slopes' spread"] = sites["spread"][..., 1]
    else:
        spread = averaged(sites["drift" if "drift" in sites else "covariance"])
        found["intercepts' variance"] = spread.isel(feature=0, feature_2=0)
        found["slopes' variance"] = spread.isel(feature=1, feature_2=1)
        if "basis" not in sites and "atoms" not in sites:  # whose covariance is diagonal
            found["their covariance"] = spread.isel(feature=0, feature_2=1)
    if "basis" in sites:
        found["size of the basis"] = (sites["basis"] ** 2).sum(["feature", "source"])
    if "weights" in sites:
        found["largest weight"] = sites["weights"].max("cluster")
    if "item.coef" in sites:
        found["first item's effect"] = sites["item.coef"][..., 0, 0]
        found["items' variance"] = sites["item.covariance"][..., 0, 0]
    return found | {name: sites[name] for name in ["concentration", "noise_sd"] if name in sites}


def ranks(name: str, seed: int) -> pd.DataFrame:
    model, columns = mtl.Model(*MODELS[name], standardize=False), {}
    tasks, truth = replicate(model, TASKS, ROWS, seed, items=ITEMS * (name == "crossed"))
    for label, engine in ENGINES.items():
        fit = quiet_fit(model, tasks, engine, seed)
        draws = quantities(fit.draws(DRAWS, seed))
        below = {key: int((draws[key] < true).sum()) for key, true in quantities(truth).items()}
        columns[label] = below | {"converged": fit.converged}
    return pd.DataFrame(columns, dtype=int)


def main() -> None:
    parser = command_line(__doc__, 400)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    arguments = parser.parse_args()
    results = each_seed(ranks, arguments.only, arguments.runs, arguments.jobs)
    for name, runs in zip(arguments.only, results, strict=True):
        together, table = pd.concat(runs), {}
        for quantity, own in together.drop("converged").groupby(level=0, sort=False):
            counts = {e: np.histogram(own[e], BINS, (0, DRAWS + 1))[0] for e in ENGINES}
            table[quantity] = {
                f"p, {e}": f"{stats.chisquare(counts[e]).pvalue:.3f}" for e in counts
            }
            table[quantity]["NUTS's ranks"] = " ".join(f"{count:3}" for count in counts["NUTS"])
        converged = together.loc[["converged"], "NUTS"].sum()
        print(f"\n{name}: NUTS converged in {converged} of {len(runs)} runs")
        print(pd.DataFrame(table).T.to_string())


if __name__ == "__main__":
    main()
