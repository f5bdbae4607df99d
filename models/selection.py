"""Select features jointly on the simulated tasks of the thesis (Zhang 2006, Figures 6.2 to 6.6).

Twenty tasks share 100 rows of 100 standard normal features, and each uses about 10 of them, with
standard normal coefficients and unit noise. The baselines are scikit-learn's lassos: one per
task, each with a strength of its own, and one for all tasks, with an intercept per task.

Measures along a path take its best point, knowing the truth, for every method alike. The error of
the coefficients is at the strength that cross-validation chose.
"""

import numpy as np
import pandas as pd
from baselines import POOLED, SEPARATE
from sklearn.linear_model import LassoCV, lars_path
from study import Results, command_line, mean_and_error

import mtl_ppl as mtl

TASKS, ROWS, FEATURES, RELEVANT = 20, 100, 100, 10
EXPONENTS = [1, 1.1, 1.5, 2, 5, np.inf]
# For p > 1 a selected feature is nonzero in every task, if only just.
SMALLEST = 0.01
SAME, EIGHT, OVERLAPPING = "the same features", "8 of 10 shared", "each shared with chance 0.8"
EXACT = "Share of tasks whose features are selected exactly, somewhere on the path"
F1 = "Best F1 of the selected coefficients on the path"
ERROR = "Squared error of a task's slopes"


def supports(scenario: str, rng: np.random.Generator) -> np.ndarray:
    """Mark the features that each task uses."""
    first = np.tile(np.arange(FEATURES) < RELEVANT, (TASKS, 1))
    if scenario == EIGHT:
        return np.c_[first[:, :8], rng.permuted(first[:, 8:], axis=1)]
    if scenario == OVERLAPPING:
        return rng.random(first.shape) < np.where(
            first, 0.8, 0.2 * RELEVANT / (FEATURES - RELEVANT)
        )
    return first


def simulate(used: np.ndarray, rows: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    coef, X = rng.normal(size=used.shape) * used, rng.normal(size=(rows, used.shape[1]))
    return X, rng.normal(rng.normal(size=len(used)) + X @ coef.T), coef


def lasso_path(X: np.ndarray, y: np.ndarray, steps: int = 80) -> np.ndarray:
    """Return the coefficients at each of the exact path's first bends, bends by features."""
    return lars_path(X - X.mean(axis=0), y - y.mean(), method="lasso", max_iter=steps)[2].T


def f1_scores(path: np.ndarray, used: np.ndarray) -> np.ndarray:
    """Return the F1 of each point of the path, for each task."""
    chosen = np.abs(path) > SMALLEST
    return 2 * (chosen & used).sum(axis=-1) / (chosen.sum(axis=-1) + used.sum(axis=-1))


def compare(results: Results, scenario: str, exponents: list[float], seed: int) -> None:
    rng = np.random.default_rng(seed)
    used = supports(scenario, rng)
    X, Y, truth = simulate(used, ROWS, rng)

    def add(method: str, paths: list[np.ndarray], coef: np.ndarray) -> None:
        """Score one path for all tasks, or one for each."""
        pairs = list(zip(paths, np.split(used, len(paths)), strict=True))
        if scenario == SAME:
            exact = [((path != 0) == own).all(axis=2).mean(axis=1).max() for path, own in pairs]
            results.add(f"{scenario}: {EXACT}", method, np.mean(exact))
        best = [f1_scores(path, own).mean(axis=1).max() for path, own in pairs]
        results.add(f"{scenario}: {F1}", method, np.mean(best))
        results.add(f"{scenario}: {ERROR}", method, ((coef - truth) ** 2).sum(axis=1).mean())

    with results.watching(SEPARATE):
        coef = np.array([LassoCV(eps=1e-2).fit(X, y).coef_ for y in Y.T])
        add(SEPARATE, [lasso_path(X, y)[:, None] for y in Y.T], coef)
    # On shared rows, one lasso for all tasks is the lasso of their mean response.
    with results.watching(POOLED):
        mean = Y.mean(axis=1)
        add(POOLED, [lasso_path(X, mean)[:, None]], LassoCV(eps=1e-2).fit(X, mean).coef_)
    tasks = mtl.Tasks.from_multioutput(X, Y)
    for p in exponents:
        name, model = f"p = {p:g}", mtl.Model(mtl.JointSparse(p), mtl.Gaussian())
        with results.watching(name):
            options = {"num_strengths": 100, "max_features": FEATURES, "progress": False}
            path = mtl.selection_path(tasks, mtl.Gaussian(), p, **options)
        coef = results.fit(name, model, tasks, seed, mtl.MAP()).coef.to_numpy()
        add(name, [path.coef.values[..., 1:]], coef[:, 1:])


def share_right(sizes: np.ndarray) -> float:
    """Return the share of the 10 largest that are relevant."""
    return np.mean(np.argsort(-np.abs(sizes))[:RELEVANT] < RELEVANT)


def first_ten_of_lasso(X: np.ndarray, y: np.ndarray) -> float:
    path = lasso_path(X, y, 3 * RELEVANT)
    return share_right(path[np.argmax(np.count_nonzero(path, axis=1) >= RELEVANT)])


def effective_size(seed: int) -> dict[tuple[str, int], float]:
    """Figure 6.6: among 1,000 features, do more tasks help as more rows do?"""
    rng, scores = np.random.default_rng(seed), {}
    X, Y, _ = simulate(np.tile(np.arange(1000) < RELEVANT, (TASKS, 1)), 10 * ROWS, rng)
    for count in (1, 2, 3, 5, 10, 20):
        x, y = X[:ROWS], Y[:ROWS, :count]
        tasks, options = mtl.Tasks.from_multioutput(x, y), {"max_features": RELEVANT}
        for p in (2, np.inf):
            path = mtl.selection_path(tasks, mtl.Gaussian(), p, num_strengths=200, **options)
            scores[f"p = {p:g}, n tasks", count] = share_right(path.norms.iloc[-1].to_numpy())
        scores["Pooled, n tasks", count] = first_ten_of_lasso(x, y.mean(axis=1))
        if (rows := count * ROWS) <= len(X):
            scores["Separate, n × the rows", count] = first_ten_of_lasso(X[:rows], Y[:rows, 0])
    return scores


def main() -> None:
    parser = command_line(__doc__, 10)
    parser.add_argument("--exponents", nargs="+", type=float, default=EXPONENTS, metavar="P")
    arguments, results = parser.parse_args(), Results()
    for scenario in (SAME, EIGHT, OVERLAPPING):
        for seed in range(arguments.seeds):
            compare(results, scenario, arguments.exponents, seed)
    for measure in list(results.scores):
        results.show(measure, [SEPARATE, POOLED], higher=ERROR not in measure)
    scores = pd.DataFrame([pd.Series(effective_size(seed)) for seed in range(arguments.seeds)])
    print("\nShare of the first 10 selected of 1,000 features that are relevant, by n")
    print(scores.apply(mean_and_error, digits=2).unstack().to_string(na_rep=""))
    results.show_warnings()


if __name__ == "__main__":
    main()
