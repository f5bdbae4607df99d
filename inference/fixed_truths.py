"""How often central 90% intervals hold a truth that is fixed, and owes nothing to our priors.

The model is y ~ x + z + (x | task) under Noisy(). The tasks' intercepts and slopes have the means
0.5 and 1, the standard deviations 1 and 0.5, and the correlation 0.3, and z has the coefficient
0.5. Intervals are quantiles of draws, but for "± sd", which is the estimate ± 1.645 of its sd.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd
from replicates import command_line, each_seed, quiet_fit

import mtl_ppl as mtl

MEAN, COMMON, SD, CORRELATION = np.array([0.5, 1.0]), 0.5, np.array([1.0, 0.5]), 0.3
CUTPOINTS = [-1.5, 0.0, 1.5]
# Each response has its likelihood, and its number of rows in a task.
RESPONSES = {
    "Gaussian": (mtl.Gaussian(), 10),
    "binary": (mtl.Bernoulli(), 30),
    "ordinal": (mtl.Ordinal(levels=range(4)), 18),
}
ENGINES = {"ML": mtl.EM(hyperprior=False), "EM": mtl.EM(), "NUTS": mtl.NUTS(2, 250, 500)}


def simulated_frame(response: str, num_tasks: int, seed: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the rows, and the tasks' true coefficients."""
    rng, (_, rows) = np.random.default_rng(seed), RESPONSES[response]
    task = np.repeat(np.arange(num_tasks), rows)
    x, z = rng.normal(size=(2, len(task)))
    covariance = np.outer(SD, SD) * [[1, CORRELATION], [CORRELATION, 1]]
    coef = rng.multivariate_normal(MEAN, covariance, num_tasks)
    eta = coef[task, 0] + coef[task, 1] * x + COMMON * z
    if response == "Gaussian":
        y = rng.normal(eta)
    else:
        y = np.digitize(rng.logistic(eta), [0.0] if response == "binary" else CUTPOINTS)
    return pd.DataFrame({"y": y, "x": x, "z": z, "task": task}), coef


def simulate(response: str, num_tasks: int, seed: int) -> tuple[mtl.Tasks, np.ndarray]:
    """Return the tasks and their true coefficients."""
    frame, coef = simulated_frame(response, num_tasks, seed)
    return mtl.Tasks.from_formula("y ~ x + z + (x | task)", frame), coef


def held_by_draws(draws: np.ndarray, truth: np.ndarray) -> float:
    low, high = np.quantile(draws, [0.05, 0.95], axis=0)
    return np.mean((low <= truth) & (truth <= high))


def score(setting: tuple[str, int, str], seed: int) -> dict[str, float]:
    response, num_tasks, engine = setting
    (tasks, coef), (likelihood, _) = simulate(response, num_tasks, seed), RESPONSES[response]
    fit = quiet_fit(mtl.Model(mtl.Noisy(), likelihood), tasks, ENGINES[engine], seed)
    draws, population = fit.draws(1000, seed), fit.population.loc[["Intercept", "x", "z"]]
    truth = np.append(MEAN, COMMON)
    return {
        "population": held_by_draws(np.hstack([draws["mean"], draws["common"]]), truth),
        "population ± sd": np.mean(abs(population["mean"] - truth) <= 1.645 * population["sd"]),
        "coefficients": held_by_draws(draws["coef"].values, coef),
        "coefficients ± sd": np.mean(abs(fit.coef.values - coef) <= 1.645 * fit.coef_sd.values),
        "variances": held_by_draws(np.einsum("dii->di", draws["covariance"]), SD**2),
    }


def run_study(
    score: Callable[[tuple[str, int, str], int], dict[str, float]],
    description: str,
    runs: int,
    tasks: list[int],
    responses: list[str],
    engines: list[str],
) -> None:
    """Print the average scores, for these settings unless the command line gives others."""
    parser = command_line(description, runs)
    parser.add_argument("--tasks", nargs="+", type=int, default=tasks)
    parser.add_argument("--responses", nargs="+", choices=responses, default=responses)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=engines)
    arguments = parser.parse_args()
    settings = [
        (response, num_tasks, engine)
        for response in arguments.responses
        for num_tasks in arguments.tasks
        for engine in arguments.engines
    ]
    results = each_seed(score, settings, arguments.runs, arguments.jobs)
    table = {
        "{}, {} tasks, {}".format(*setting): {
            name: f"{column.mean():.1f} ± {column.sem():.1f}"
            for name, column in (100 * pd.DataFrame(runs)).items()
        }
        for setting, runs in zip(settings, results, strict=True)
    }
    print(f"Percentages, ± a standard error, over {arguments.runs} data sets")
    print(pd.DataFrame(table).T.to_string())


if __name__ == "__main__":
    run_study(score, __doc__, 300, [5, 8, 15, 200], list(RESPONSES), list(ENGINES))
