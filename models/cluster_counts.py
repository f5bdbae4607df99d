"""Choose the number of clusters by cross-validation over tasks: Zhang (2006), Tables 8.1 and 8.2.

Each run has 100 tasks of 10 rows, with 2 standard normal features, no intercept and unit noise.
The coefficients come from a mixture whose weights are proportional to 0.3 + Uniform(0, 1), whose
means are uniform on (-6, 6)², and whose covariances are Wishart(I, 20) / 19. The number with the
highest 5-fold score is refitted to all tasks. Its expected squared error on a new row is divided
by that of the posterior mean under the true prior.
"""

import numpy as np
import oracles
import pandas as pd
from scipy import stats
from study import Results, command_line, mean_and_error

import mtl_ppl as mtl

TASKS, ROWS = 100, 10
NUMBERS = [1, 2, 3, 4, 6, 8]
# The thesis's ratios for those true numbers.
THESIS = {
    "likelihood": [1.0028, 1.0099, 1.0084, 1.0120, 1.0186, 1.0128],
    "error": [1.0016, 1.0041, 1.0091, 1.0102, 1.0113, 1.0190],
}
MODELS = {n: mtl.Model(mtl.Clusters(n) if n > 1 else mtl.Noisy(), mtl.Gaussian()) for n in NUMBERS}


def run(results: Results, number: int, models: dict, criteria: list[str], seed: int) -> None:
    rng = np.random.default_rng([seed, number])
    weights, means = 0.3 + rng.random(number), rng.uniform(-6, 6, (number, 2))
    covariances = np.array([stats.wishart.rvs(20, np.eye(2), random_state=rng) / 19 for _ in means])
    weights /= weights.sum()
    members = rng.choice(number, TASKS, p=weights)
    coef = np.array([rng.multivariate_normal(means[c], covariances[c]) for c in members])
    x = rng.normal(size=(TASKS, ROWS, 2))
    y = rng.normal(np.einsum("knf,kf->kn", x, coef))
    tasks = mtl.Tasks(x.reshape(-1, 2), y.ravel(), np.arange(TASKS).repeat(ROWS), intercept=False)

    def error(estimate: np.ndarray) -> float:
        return 1 + ((estimate - coef) ** 2).sum(axis=1).mean()

    least = error(oracles.mixture(x, y, weights, means, covariances))
    separate = np.linalg.solve(x.mT @ x, x.mT @ y[..., None])[..., 0]
    results.add("separate", str(number), error(separate) / least)
    for by in criteria:
        with results.watching(by):
            picked = mtl.compare_models(models, tasks, by=by, seed=seed, progress=False).index[0]
        fit = results.fit(f"Clusters({picked})", models[picked], tasks, seed)
        results.add(by, str(number), error(fit.coef.to_numpy()) / least)
        results.add(f"number by {by}", str(number), picked)


def show(results: Results, by: str) -> None:
    ratios = pd.DataFrame(results.scores[by])
    table = {
        "error over the true prior's": ratios.apply(mean_and_error, digits=4),
        "number chosen": pd.DataFrame(results.scores[f"number by {by}"]).mean().round(1),
        "separate fits": pd.DataFrame(results.scores["separate"]).mean().round(3),
    }
    if by in THESIS:
        thesis = pd.Series(THESIS[by], map(str, NUMBERS))[ratios.columns]
        table |= {"thesis": thesis, "within 2 se": ratios.mean() <= thesis + 2 * ratios.sem()}
    print(f"\nBy {by}, for each true number (± standard error, over {len(ratios)} runs)")
    print(pd.DataFrame(table).to_string())


def main() -> None:
    parser, criteria = command_line(__doc__, 20), [*THESIS, "evidence"]
    parser.add_argument("--clusters", nargs="+", type=int, default=NUMBERS, choices=NUMBERS)
    parser.add_argument("--by", nargs="+", default=list(THESIS), choices=criteria)
    parser.add_argument("--most", type=int, default=NUMBERS[-1], help="the most clusters to try")
    arguments, results = parser.parse_args(), Results()
    models = {number: model for number, model in MODELS.items() if number <= arguments.most}
    for number in arguments.clusters:
        for seed in range(arguments.seeds):
            run(results, number, models, arguments.by, seed)
    for by in arguments.by:
        show(results, by)
    results.show_warnings()


if __name__ == "__main__":
    main()
