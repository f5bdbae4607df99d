"""How often 90% intervals hold the population's coefficients, under several survey designs.

In the population, the predictor is x plus the task's intercept, whose standard deviation is 0.5.
Tasks, and then rows, are sampled with chances that each design sets, and a row's weight is the
inverse of the two chances. "ignored" is the same model without the weights.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from replicates import command_line, each_seed, quiet_fit
from scipy import special, stats

import mtl_ppl as mtl

TASK_SD = 0.5
TRUTH = pd.Series({"Intercept": 0.0, "x": 1.0})
FIRST_SEED = 1000  # the earlier ones were used to develop the method
CANDIDATES = 40  # for each task or row that is sampled
Chance = Callable[[pd.DataFrame], pd.Series]


class Design(NamedTuple):
    """The chances are functions of the candidates, whose column `other` is unrelated noise."""

    tasks: int
    rows: int
    of_row: Chance = lambda rows: 1 + 0 * rows["other"]
    of_task: Chance = lambda tasks: 1 + 0 * tasks["other"]
    binary: bool = False


DESIGNS = {
    "equal chances": Design(30, 5),
    "unrelated, 1 to 3": Design(30, 5, lambda rows: 2 + np.tanh(rows["other"])),
    "unrelated, skewed": Design(30, 10, lambda rows: np.exp(rows["other"])),
    "rows by x": Design(30, 20, lambda rows: 1 + 4 * (rows["x"].abs() < 1)),
    "rows by residual": Design(30, 20, lambda rows: 1 + 2 * (rows["residual"] > 0)),
    "tasks, unrelated": Design(60, 5, of_task=lambda tasks: np.exp(tasks["other"] / 2)),
    "tasks by intercept": Design(60, 10, of_task=lambda tasks: 1 + 2 * (tasks["effect"] > 0)),
    "binary, by response": Design(40, 30, lambda rows: 1 + 2 * rows["y"], binary=True),
}


def sampled(
    candidates: pd.DataFrame, chance: Chance, groups: int, rng: np.random.Generator
) -> pd.DataFrame:
    """Return one in `CANDIDATES` of each equal group, with the inverse chance as `weight`."""
    candidates = candidates.assign(other=rng.normal(size=len(candidates)))
    chances = chance(candidates).to_numpy(dtype=float).reshape(groups, -1)
    chances = chances / chances.sum(axis=1, keepdims=True)
    counts = rng.multinomial(chances.shape[1] // CANDIDATES, chances).ravel()
    chosen = np.repeat(np.arange(len(counts)), counts)
    return candidates.assign(weight=1 / chances.ravel()).iloc[chosen].reset_index(drop=True)


def survey(design: Design, seed: int) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    effects = pd.DataFrame({"effect": rng.normal(0, TASK_SD, CANDIDATES * design.tasks)})
    tasks = sampled(effects, design.of_task, 1, rng)
    task = np.repeat(np.arange(design.tasks), CANDIDATES * design.rows)
    effect, x = tasks["effect"].to_numpy()[task], rng.normal(size=len(task))
    y = rng.binomial(1, special.expit(effect + x)) if design.binary else rng.normal(effect + x)
    columns = {"task": task, "effect": effect, "x": x, "y": y, "residual": y - effect - x}
    rows = sampled(pd.DataFrame(columns), design.of_row, design.tasks, rng)
    return rows.assign(w=rows["weight"] * tasks["weight"].to_numpy()[rows["task"]])


def score(name: str, seed: int) -> dict[str, float]:
    design = DESIGNS[name]
    frame, z = survey(design, FIRST_SEED + seed), stats.norm.ppf(0.95)
    model = mtl.Model(mtl.Noisy(), mtl.Bernoulli() if design.binary else mtl.Gaussian())

    def fitted(**weights: str) -> mtl.Fit:
        tasks = mtl.Tasks.from_formula("y ~ x + (1 | task)", frame, **weights)
        return quiet_fit(model, tasks, mtl.EM(), seed)

    def covered(fit: mtl.Fit) -> pd.Series:
        return 100.0 * ((fit.population["mean"] - TRUTH).abs() < z * fit.population["sd"])

    fit = fitted(weights="w", weight_type="sampling")
    errors = fit.coef["Intercept"] - frame.groupby("task")["effect"].first()
    return {
        **covered(fit),
        "tasks": 100 * (errors.abs() < z * fit.coef_sd["Intercept"]).mean(),
        "task sd": fit.shared["covariance"].item() ** 0.5,
        **covered(fitted()).add_prefix("ignored: "),
    }


def main() -> None:
    parser = command_line(__doc__, 1000)
    parser.add_argument("--only", nargs="+", choices=DESIGNS, default=list(DESIGNS))
    arguments = parser.parse_args()
    results = each_seed(score, arguments.only, arguments.runs, arguments.jobs)
    table = pd.DataFrame([pd.DataFrame(runs).mean() for runs in results], arguments.only)
    error = 100 * np.sqrt(0.09 / arguments.runs)
    print(f"Percent covered, ± {error:.1f}, over {arguments.runs} surveys")
    print(table.round({name: 2 if name == "task sd" else 1 for name in table}).to_string())


if __name__ == "__main__":
    main()
