"""Fit each scenario's own prior to data simulated from it: 400 tasks of 10 rows.

The first table gives the mean squared error of the coefficients under the matching prior, under
Noisy(), and under the true prior, whose parameters are known and not learned. The second says
how much of the structure was recovered. thesis_mixture is section 7.3.1 of Zhang (2006).
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import recovery
import scenarios
from scenarios import CLUSTERS, RANK, Simulation
from study import Results, command_line, mean_and_error, verdict

import mtl_ppl as mtl


def student_t(space: Any) -> dist.Distribution:
    """A custom prior, whose heavy tails leave room for a few outlying tasks."""
    mean = numpyro.sample("mean", dist.Normal(space.location, 5 * space.scale).to_event(1))
    spread = numpyro.sample("spread", dist.HalfNormal(space.scale).to_event(1))
    return dist.StudentT(3, mean, spread).to_event(1)


class Case(NamedTuple):
    simulate: Callable[[np.random.Generator, int], Simulation]
    prior: Callable
    measures: tuple[Callable[[mtl.Fit, recovery.Truth], recovery.Measures], ...] = ()
    features: int | None = None  # for a scenario that sets its own


REPEATS = (recovery.memberships, recovery.distinct_tasks)
DIRECTIONS = (recovery.subspace, recovery.directions)
CASES = {
    case.simulate.__name__: case
    for case in [
        Case(scenarios.noisy, mtl.Noisy()),
        Case(scenarios.clusters, mtl.Clusters(CLUSTERS), (recovery.memberships,)),
        Case(scenarios.thesis_mixture, mtl.Clusters(3), (recovery.memberships,), features=2),
        Case(scenarios.subspace, mtl.Subspace(RANK), (recovery.subspace,)),
        Case(scenarios.sparse_sources, mtl.SparseSources(RANK), DIRECTIONS),
        Case(scenarios.sparse_basis, mtl.SparseBasis(RANK), DIRECTIONS),
        Case(scenarios.shared_component, mtl.SharedComponent(), (recovery.base,)),
        Case(
            scenarios.sparse_shared_component,
            mtl.SharedComponent("laplace", "laplace"),
            (recovery.base,),
        ),
        Case(
            scenarios.relevant_dimensions, mtl.RelevantDimensions(), (recovery.relevant_features,)
        ),
        Case(scenarios.duplicated, mtl.Duplicated(), REPEATS),
        Case(scenarios.duplicated_sources, mtl.Duplicated(RANK), (*REPEATS, recovery.subspace)),
        Case(scenarios.evolving, mtl.Evolving(), (recovery.drift,)),
        Case(scenarios.evolving_sources, mtl.Evolving(RANK), (recovery.subspace,)),
        Case(scenarios.outliers, student_t),
    ]
}
CASES["outliers_by_mixture"] = Case(scenarios.outliers, mtl.Mixture([mtl.Noisy("isotropic")] * 2))


def run(results: Results, label: str, case: Case, features: int, seed: int) -> None:
    data = case.simulate(np.random.default_rng(seed), features)
    task = np.repeat(data.labels, data.y.shape[1])
    tasks = mtl.Tasks(np.concatenate(data.x), data.y.ravel(), task=task, intercept=False)
    fit = results.fit(label, mtl.Model(case.prior, mtl.Gaussian()), tasks, seed)
    noisy = results.fit(f"Noisy() on {label}", mtl.Model(mtl.Noisy(), mtl.Gaussian()), tasks, seed)
    for name, coef in {"matching": fit.coef, "Noisy()": noisy.coef, "true": data.oracle}.items():
        results.add(f"{name} error", label, np.mean((np.asarray(coef) - data.coef) ** 2))
    for measure in case.measures:
        for name, value in measure(fit, data.truth).items():
            results.add(label, name, value)


def error_row(results: Results, label: str) -> dict[str, str]:
    matching, noisy, true = (
        np.array(results.scores[f"{name} error"][label]) for name in ("matching", "Noisy()", "true")
    )
    return {
        "matching prior": mean_and_error(matching, 4),
        "Noisy()": mean_and_error(noisy, 4),
        "true prior": mean_and_error(true, 4),
        "matching / true": mean_and_error(matching / true, 2),
        "matching / Noisy()": mean_and_error(matching / noisy),
        # On the log scale, as the errors of different seeds can differ severalfold.
        "verdict": verdict(np.log(noisy / matching)),
    }


def main() -> None:
    parser = command_line(__doc__, 3)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--features", nargs="+", type=int, default=[5, 30])
    arguments = parser.parse_args()
    if min(arguments.features) <= RANK:
        parser.error(f"--features must exceed the rank of the subspaces, which is {RANK}")

    results, errors = Results(), {}
    for name in arguments.only:
        case = CASES[name]
        for features in [case.features] if case.features else arguments.features:
            label = f"{name}, F={features}"
            for seed in range(arguments.seeds):
                run(results, label, case, features, seed)
            errors[label] = error_row(results, label)
            print(*errors[label].values(), sep="; ", file=sys.stderr)

    print(f"Mean squared error per coefficient (± standard error, over {arguments.seeds} seeds)")
    print(pd.DataFrame(errors).T.to_string())
    print("\nStructure recovered")
    for label in errors:
        for name, values in results.scores[label].items():
            print(f"{label:31} {name:46} {mean_and_error(values)}")
    results.show_warnings()


if __name__ == "__main__":
    main()
