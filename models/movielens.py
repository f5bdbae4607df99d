"""Predict users' film ratings from genres, by the protocol of Zhang (2006), section 7.3.2.

Each run samples 100 users, trains on 5, 10 or 20 ratings of each, and tests on all their other
ratings. The features are an intercept and 19 genre flags. The fits by number of clusters are
those of the thesis's Table 7.3, where one cluster is Noisy().

The data is MovieLens 100k (GroupLens, University of Minnesota; Harper and Konstan, 2015), from
https://grouplens.org/datasets/movielens/100k/. It may not be redistributed. Save it as CSV
files with a header, in DIR/movielens100k/:

    ratings.csv.gz   from u.data, with the columns user, movie and rating
    movies.csv.gz    from u.item, with the column movie, and the 19 genre flags last
"""

from pathlib import Path

import numpy as np
import pandas as pd
from baselines import POOLED, SEPARATE, ridge
from study import Results, chosen, command_line, split

import mtl_ppl as mtl

RATINGS, MOVIES = "movielens100k/ratings.csv.gz", "movielens100k/movies.csv.gz"
USERS = 100
BASELINES = {SEPARATE: "user", POOLED: None}
PRIORS = {
    "Independent()": mtl.Independent(),
    "Pooled()": mtl.Pooled(),
    "Noisy(), maximum likelihood": mtl.Noisy(),
    "Noisy()": mtl.Noisy(),
}
ENGINES = {"Noisy(), maximum likelihood": mtl.EM(hyperprior=False)}
ERROR = "Mean absolute error with {} ratings per user"


def load(data: Path) -> pd.DataFrame:
    """Return a row per rating: the user, the rating, and the film's genre flags."""
    ratings = pd.read_csv(data / RATINGS, usecols=["user", "movie", "rating"])
    genres = pd.read_csv(data / MOVIES, index_col="movie").iloc[:, -19:]
    return ratings.join(genres, on="movie").drop(columns="movie")


def run(results: Results, ratings: pd.DataFrame, priors: dict, size: int, seed: int) -> None:
    rng = np.random.default_rng(seed)
    users = rng.choice(np.unique(ratings["user"]), USERS, replace=False)
    train, test = split(ratings[ratings["user"].isin(users)], "user", size, rng)
    genres = list(ratings.columns.drop(["user", "rating"]))
    predictions = {
        name: ridge(train, test, genres, "rating", by, np.abs) for name, by in BASELINES.items()
    }
    tasks = mtl.Tasks(train[genres], train["rating"], task=train["user"])
    for name, prior in priors.items():
        fit = results.fit(name, mtl.Model(prior, mtl.Gaussian()), tasks, seed, ENGINES.get(name))
        predictions[name] = fit.predict(test[genres], task=test["user"])
    for name, p in predictions.items():
        results.add(ERROR.format(size), name, np.abs(p - test["rating"].to_numpy()).mean())


def main() -> None:
    parser = command_line(__doc__, 5, RATINGS, MOVIES)
    parser.add_argument("--ratings", nargs="+", type=int, default=[5, 10, 20], metavar="N")
    parser.add_argument("--clusters", nargs="*", type=int, default=[2, 3, 4], metavar="N")
    arguments = parser.parse_args()
    clusters = {f"Clusters({number})": mtl.Clusters(number) for number in arguments.clusters}
    results, priors = Results(), chosen(PRIORS | clusters, arguments.only)
    ratings = load(arguments.data)
    for size in arguments.ratings:
        for seed in range(arguments.seeds):
            run(results, ratings, priors, size, seed)
        results.show(ERROR.format(size), BASELINES)
    results.show_warnings()


if __name__ == "__main__":
    main()
