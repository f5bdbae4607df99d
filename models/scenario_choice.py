"""Simulate each scenario, and see whether `select` finds it.

A run succeeds if the chosen prior is the scenario's, at any size, or if its expected squared error
on a new row is within 2% of that of the scenario's own prior at the true size.
"""

import sys

import numpy as np
import pandas as pd
import scenarios
from study import Results, chosen, command_line

import mtl_ppl as mtl

SCENARIOS = {
    "noisy": (scenarios.noisy, mtl.Noisy()),
    "clusters": (scenarios.clusters, mtl.Clusters(scenarios.CLUSTERS, tied=True)),
    "subspace": (scenarios.subspace, mtl.Subspace(scenarios.RANK)),
    "sparse sources": (scenarios.sparse_sources, mtl.SparseSources(scenarios.RANK)),
    "sparse basis": (scenarios.sparse_basis, mtl.SparseBasis(scenarios.RANK)),
    "shared component": (scenarios.sparse_shared_component, mtl.SharedComponent(own="laplace")),
    "relevant dimensions": (scenarios.relevant_dimensions, mtl.RelevantDimensions()),
    "duplicated": (scenarios.duplicated, mtl.Duplicated()),
    "evolving": (scenarios.evolving, mtl.Evolving()),
}
MARGIN = 1.02


def run(results: Results, name: str, features: int, seed: int) -> dict:
    simulate, prior = SCENARIOS[name]
    x, y, coef, *_ = simulation = simulate(np.random.default_rng(seed), features)
    labels = simulation.labels.repeat(x.shape[1])
    tasks = mtl.Tasks(x.reshape(-1, features), y.ravel(), labels, intercept=False)
    with results.watching(name):
        choice = mtl.select(tasks, mtl.Gaussian(), seed=seed, progress=False)
    own = results.fit(name, mtl.Model(prior, mtl.Gaussian()), tasks, seed)
    errors = [
        1 + ((fit.coef.to_numpy() - coef) ** 2).sum(axis=1).mean() for fit in (choice.best, own)
    ]
    picked, ratio = choice.leaderboard["chosen"].idxmax(), errors[0] / errors[1]
    print(f"Chose {picked}, with {ratio:.4f} of the error", file=sys.stderr)
    found = picked.startswith(f"{type(prior).__name__}(")
    return {"scenario": name, "picked": picked, "found": found, "ratio": ratio}


def main() -> None:
    parser = command_line(__doc__, 10)
    parser.add_argument("--features", type=int, default=6)
    parser.add_argument("--only", nargs="*", metavar="SCENARIO")
    arguments, results = parser.parse_args(), Results()
    runs = pd.DataFrame(
        run(results, name, arguments.features, seed)
        for name in chosen(SCENARIOS, arguments.only)
        for seed in range(arguments.seeds)
    )
    runs["succeeded"] = runs["found"] | (runs["ratio"] <= MARGIN)
    table = runs.groupby("scenario", sort=False).agg(
        succeeded=("succeeded", "sum"),
        found=("found", "sum"),
        worst_ratio=("ratio", "max"),
        commonest=("picked", lambda names: names.mode()[0]),
    )
    print(f"Of {arguments.seeds} runs each\n{table.to_string(float_format='{:.4f}'.format)}")
    results.show_warnings()


if __name__ == "__main__":
    main()
