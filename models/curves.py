"""Learn curves that come from two families, from a few noisy points of each.

Half of the tasks are waves, a·sin(2x + b) + c, and half are bumps, a·(2 exp(-(x - b)²) - 0.6) + c,
where a, b and c are each task's own. Neither family is a Gaussian process. The baselines are
scikit-learn's Gaussian process for each task, with its hyperparameters fitted to that task, and
the linear Clusters(2).
"""

import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy import stats
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel
from sklearn.metrics import adjusted_rand_score
from study import Results, command_line

import mtl_ppl as mtl

FORMULA = "y ~ x + (x | task)"
NOISE_SD, TEST_ROWS = 0.2, 50
PER_TASK, LINEAR, OURS = "A process per task", "Clusters(2)", "ProcessClusters(2)"
PRIORS = {
    LINEAR: mtl.Clusters(2),
    "ProcessClusters(1)": mtl.ProcessClusters(1),
    OURS: mtl.ProcessClusters(2),
}
OTHER_FORMS = {
    f"ProcessClusters(2), {form}": mtl.ProcessClusters(2, covariance=form)
    for form in ("isotropic", "full")
}
ERROR = "Root mean squared error from the true curves, with {} points per task"
RECOVERY = "Adjusted Rand index of the families, with {} points per task"
COVERAGE = "Share of new points in their 90% intervals, with {} points per task"


def draw_tasks(count: int, rng: np.random.Generator) -> pd.DataFrame:
    """Return each task's family and its a, b and c."""
    a, b, c = rng.normal([1, 0, 0], [0.3, 0.4, 0.3], (count, 3)).T
    return pd.DataFrame({"is_wave": rng.permutation(count) < count / 2, "a": a, "b": b, "c": c})


def curve(tasks: pd.DataFrame, task: np.ndarray, x: np.ndarray) -> np.ndarray:
    is_wave, a, b, c = (tasks[name].to_numpy()[task] for name in tasks)
    return a * np.where(is_wave, np.sin(2 * x + b), 2 * np.exp(-((x - b) ** 2)) - 0.6) + c


def draw_rows(tasks: pd.DataFrame, size: int, rng: np.random.Generator) -> pd.DataFrame:
    task = np.repeat(tasks.index, size)
    x = rng.uniform(-3, 3, len(task))
    truth = curve(tasks, task, x)
    return pd.DataFrame({"task": task, "x": x, "truth": truth, "y": rng.normal(truth, NOISE_SD)})


def process_per_task(train: pd.DataFrame, test: pd.DataFrame) -> pd.DataFrame:
    """Return the predictive `mean` and 90% interval of a separate process for each task."""
    # The bounds keep a few points from being fitted as pure noise, or as none.
    kernel = ConstantKernel(1, (0.1, 10)) * RBF(1, (0.3, 10)) + WhiteKernel(0.1, (0.01, 1))
    mean, sd = np.empty((2, len(test)))
    for task, rows in train.groupby("task"):
        process = GaussianProcessRegressor(kernel, n_restarts_optimizer=2, random_state=0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # a value at one of its bounds
            process.fit(rows[["x"]], rows["y"])
        own = (test["task"] == task).to_numpy()
        mean[own], sd[own] = process.predict(test.loc[own, ["x"]], return_std=True)
    lower, upper = stats.norm.interval(0.9, mean, sd)
    return pd.DataFrame({"mean": mean, "lower": lower, "upper": upper}, test.index)


def run(results: Results, priors: dict, count: int, size: int, seed: int) -> None:
    rng = np.random.default_rng(seed)
    truth = draw_tasks(count, rng)
    train, test = draw_rows(truth, size, rng), draw_rows(truth, TEST_ROWS, rng)
    tasks = mtl.Tasks.from_formula(FORMULA, train)
    predictions = {PER_TASK: process_per_task(train, test)}
    for name, prior in priors.items():
        fit = results.fit(name, mtl.Model(prior, mtl.Gaussian()), tasks, seed)
        predictions[name] = fit.predict_interval(test).assign(mean=fit.predict(test))
        if prior.n > 1:
            found = fit.local["membership"].argmax("cluster")
            results.add(RECOVERY.format(size), name, adjusted_rand_score(truth["is_wave"], found))
    for name, p in predictions.items():
        results.add(ERROR.format(size), name, np.sqrt(((p["mean"] - test["truth"]) ** 2).mean()))
        results.add(COVERAGE.format(size), name, test["y"].between(p["lower"], p["upper"]).mean())


def plot(path: Path, count: int, size: int) -> None:
    """Draw the clusters' means, and a task of each family with its interval."""
    rng = np.random.default_rng(0)
    truth = draw_tasks(count, rng)
    train = draw_rows(truth, size, rng)
    tasks = mtl.Tasks.from_formula(FORMULA, train)
    fit = mtl.Model(PRIORS[OURS], mtl.Gaussian()).fit(tasks, progress=False)
    figure, (first, *others) = plt.subplots(
        1, 3, figsize=(11, 3.2), sharey=True, layout="constrained"
    )
    family = fit.local["membership"].argmax("cluster").values
    first.scatter(train["x"], train["y"], 4, [f"C{c}" for c in family[train["task"]]], alpha=0.4)
    first.plot(fit.shared["points"].sel(input="x"), fit.shared["mean"].T)
    first.set(title="The clusters' mean functions", xlabel="x", ylabel="y")
    for axes, task in zip(others, truth.drop_duplicates("is_wave").index, strict=True):
        grid, colour = (
            pd.DataFrame({"x": np.linspace(-5, 5, 200), "task": task}),
            f"C{family[task]}",
        )
        band, own = fit.predict_interval(grid, of="mean"), train[train["task"] == task]
        axes.fill_between(
            grid["x"], band["lower"], band["upper"], color=colour, alpha=0.25, label="90% interval"
        )
        axes.plot(grid["x"], fit.predict(grid), colour, label="predicted")
        axes.plot(grid["x"], curve(truth, grid["task"], grid["x"]), "k:", label="true")
        axes.plot(own["x"], own["y"], "ko", markersize=4)
        axes.set(title=f"Task {task}, from its {size} points", xlabel="x")
    axes.legend(loc="upper center", ncols=3, fontsize="small", frameon=False)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = command_line(__doc__, 5)
    parser.add_argument("--tasks", type=int, default=100, metavar="K")
    parser.add_argument("--points", nargs="+", type=int, default=[5, 10, 20], metavar="N")
    parser.add_argument("--forms", action="store_true", help="also fit the other covariances")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the first run")
    arguments = parser.parse_args()
    results, priors = Results(), PRIORS | (OTHER_FORMS if arguments.forms else {})
    for size in arguments.points:
        for seed in range(arguments.seeds):
            run(results, priors, arguments.tasks, size, seed)
        results.show(ERROR.format(size), [PER_TASK, LINEAR])
        results.show(RECOVERY.format(size))
        results.show(COVERAGE.format(size))
    results.show_warnings()
    if arguments.plot:
        plot(arguments.plot, arguments.tasks, arguments.points[0])


if __name__ == "__main__":
    main()
