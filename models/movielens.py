"""Predict users' film ratings from genres, by the protocol of Zhang (2006), section 7.3.2.

Each run samples 100 users, trains on 5, 10 or 20 ratings of each, and tests on all their other
ratings. The features are an intercept and 19 genre flags. The fits by number of clusters are
those of the thesis's Table 7.3, where one cluster is Noisy(). "Random subsets" is the mixture of
its Table 7.4, with the number of clusters chosen by cross-validation on the training ratings.

Absolute error is least at a median, and ratings are whole. So each ordinal model is scored by its
predictive median as well as its mean, and the baselines also after rounding.

The data is MovieLens 100k (GroupLens, University of Minnesota; Harper and Konstan, 2015), from
https://grouplens.org/datasets/movielens/100k/. It may not be redistributed. Save it as CSV
files with a header, in DIR/movielens100k/:

    ratings.csv.gz   from u.data, with the columns user, movie and rating
    movies.csv.gz    from u.item, with the column movie, and the 19 genre flags last
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from baselines import POOLED, SEPARATE, ridge
from study import Results, chosen, command_line, split

import mtl_ppl as mtl

RATINGS, MOVIES = "movielens100k/ratings.csv.gz", "movielens100k/movies.csv.gz"
FILES = RATINGS, MOVIES
USERS = 100
BASELINES = {SEPARATE: "user", POOLED: None}
PRIORS = {
    "Independent()": mtl.Independent(),
    "Pooled()": mtl.Pooled(),
    "Noisy(), maximum likelihood": mtl.Noisy(),
    "Noisy()": mtl.Noisy(),
}
SUBSETS = "Random subsets"
PROCESSES = {
    'ProcessClusters(1, "linear")': mtl.ProcessClusters(1, "linear"),
    "ProcessClusters(1)": mtl.ProcessClusters(1),
}
ORDINAL = {"Ordinal Noisy()": mtl.Noisy(), "Ordinal ProcessClusters(1)": mtl.ProcessClusters(1)}
ENGINES = {"Noisy(), maximum likelihood": mtl.EM(hyperprior=False)}
ERROR = "Mean absolute error with {} ratings per user"
CHOICE = "Clusters chosen with {} ratings per user"


def load(data: Path) -> pd.DataFrame:
    """Return a row per rating: the user, the rating, and the film's genre flags."""
    ratings = pd.read_csv(data / RATINGS, usecols=["user", "movie", "rating"])
    genres = pd.read_csv(data / MOVIES, index_col="movie").iloc[:, -19:]
    return ratings.join(genres, on="movie").drop(columns="movie")


def sample(
    ratings: pd.DataFrame, size: int, rng: np.random.Generator
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return `size` ratings of each of some users, and their other ratings."""
    users = rng.choice(np.unique(ratings["user"]), USERS, replace=False)
    return split(ratings[ratings["user"].isin(users)], "user", size, rng)


def best_validated(results: Results, priors: list, tasks: mtl.Tasks, seed: int) -> Any:
    """Return the prior under which held-out users have the highest evidence."""
    models = {place: mtl.Model(prior, mtl.Gaussian()) for place, prior in enumerate(priors)}
    with results.watching(SUBSETS):
        return priors[mtl.compare_models(models, tasks, seed=seed, progress=False).index[0]]


def run(results: Results, ratings: pd.DataFrame, priors: dict, size: int, seed: int) -> None:
    train, test = sample(ratings, size, np.random.default_rng(seed))
    genres = list(ratings.columns.drop(["user", "rating"]))
    predictions = {
        name: ridge(train, test, genres, "rating", by, np.abs) for name, by in BASELINES.items()
    }
    predictions |= {f"{name}, rounded": predictions[name].round() for name in BASELINES}
    tasks = mtl.Tasks(train[genres], train["rating"], task=train["user"])
    for name, prior in priors.items():
        if name == SUBSETS:
            prior = best_validated(results, [replace(own, seed=seed) for own in prior], tasks, seed)
            results.add(CHOICE.format(size), name, prior.n)
        likelihood = mtl.Ordinal() if name in ORDINAL else mtl.Gaussian()
        fit = results.fit(name, mtl.Model(prior, likelihood), tasks, seed, ENGINES.get(name))
        with results.watching("predictions"):  # a rare genre may be in no training row
            predictions[name] = fit.predict(test[genres], task=test["user"])
            if name in ORDINAL:
                interval = fit.predict_interval(test[genres], task=test["user"])
                predictions[f"{name}, median"] = interval["median"].to_numpy()
    for name, p in predictions.items():
        results.add(ERROR.format(size), name, np.abs(p - test["rating"].to_numpy()).mean())


def main() -> None:
    parser = command_line(__doc__, 5, *FILES)
    parser.add_argument("--ratings", nargs="+", type=int, default=[5, 10, 20], metavar="N")
    parser.add_argument("--clusters", nargs="*", type=int, default=[2, 3, 4], metavar="N")
    parser.add_argument(
        "--subsets",
        nargs="+",
        type=int,
        default=[1, 2, 3, 4, 6],
        metavar="N",
        help="the numbers of clusters that the random subsets choose from",
    )
    arguments = parser.parse_args()
    clusters = {f"Clusters({number})": mtl.Clusters(number) for number in arguments.clusters}
    subsets = {SUBSETS: [mtl.ProcessClusters(n, "random_subsets") for n in arguments.subsets]}
    priors = chosen(PRIORS | clusters | subsets | PROCESSES | ORDINAL, arguments.only)
    results = Results()
    ratings = load(arguments.data)
    for size in arguments.ratings:
        for seed in range(arguments.seeds):
            run(results, ratings, priors, size, seed)
        results.show(ERROR.format(size), BASELINES)
        results.show(CHOICE.format(size))
    results.show_warnings()


if __name__ == "__main__":
    main()
