"""Predict users' film ratings from genres, by the protocol of Zhang (2006), section 7.3.2.

Each run samples 100 users, trains on 5, 10 or 20 ratings of each, and tests on all their other
ratings. The features are an intercept and 19 genre flags.

The data is MovieLens 100k (GroupLens, University of Minnesota; Harper and Konstan, 2015), from
https://grouplens.org/datasets/movielens/100k/. It may not be redistributed. Save it as CSV
files with a header, in DIR/movielens100k/:

    ratings.csv.gz   from u.data, with the columns user, movie and rating
    movies.csv.gz    from u.item, with the column movie, and the 19 genre flags last
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import mtl_ppl as mtl

USERS = 100
SIZES = (5, 10, 20)
PENALTIES = np.logspace(-1, 3, 17)
FITS = {
    "Independent()": (mtl.Independent(), mtl.EM()),
    "Pooled()": (mtl.Pooled(), mtl.EM()),
    "Noisy(), maximum likelihood": (mtl.Noisy(), mtl.EM(hyperprior=False)),
    "Noisy()": (mtl.Noisy(), mtl.EM()),
}


def load(folder: Path) -> tuple[pd.DataFrame, list[str]]:
    """Return a row per rating, and the names of its genre columns."""
    ratings = pd.read_csv(folder / "ratings.csv.gz", usecols=["user", "movie", "rating"])
    genres = pd.read_csv(folder / "movies.csv.gz", index_col="movie").iloc[:, -19:]
    return ratings.join(genres, on="movie"), list(genres.columns)


def split(ratings: pd.DataFrame, size: int, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    rng = np.random.default_rng(seed)
    users = rng.choice(np.unique(ratings["user"]), USERS, replace=False)
    chosen = ratings[ratings["user"].isin(users)].sample(frac=1, random_state=rng)
    train = chosen.groupby("user").head(size)
    return train, chosen.drop(train.index)


def tuned_ridge(train: pd.DataFrame, test: pd.DataFrame, genres: list[str], by: str) -> np.ndarray:
    """Predict by a ridge regression per value of `by`, shrunk toward the overall mean rating.

    One penalty serves all, chosen by leave-one-out error on the training rows.
    """
    level, coef, errors = train["rating"].mean(), {}, np.zeros(len(PENALTIES))
    for key, rows in train.groupby(by):
        x, y = np.c_[np.ones(len(rows)), rows[genres]], rows["rating"].to_numpy() - level
        solver = np.linalg.solve(x.T @ x + PENALTIES[:, None, None] * np.eye(x.shape[1]), x.T)
        coef[key] = solver @ y
        leverage = np.einsum("nf,pfn->pn", x, solver)
        errors += np.abs((y - coef[key] @ x.T) / (1 - leverage)).sum(axis=1)
    chosen = np.array([coef[key][errors.argmin()] for key in test[by]])
    return level + (np.c_[np.ones(len(test)), test[genres]] * chosen).sum(axis=1)


def run(ratings: pd.DataFrame, genres: list[str], size: int, seed: int) -> dict[str, float]:
    """Return each method's mean absolute error on one split."""
    train, test = split(ratings.assign(everyone=0), size, seed)
    predictions = {
        "Ridge per user, tuned": tuned_ridge(train, test, genres, "user"),
        "Pooled ridge, tuned": tuned_ridge(train, test, genres, "everyone"),
    }
    tasks = mtl.Tasks(train[genres], train["rating"], task=train["user"])
    for name, (prior, engine) in FITS.items():
        fit = mtl.Model(prior, mtl.Gaussian()).fit(tasks, engine, progress=False)
        predictions[name] = fit.predict(test[genres], task=test["user"])
    return {name: np.abs(p - test["rating"]).mean() for name, p in predictions.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument("--seeds", type=int, default=20)
    arguments = parser.parse_args()
    folder = arguments.data / "movielens100k"
    if not folder.is_dir():
        parser.error(f"{folder} does not exist; --help says how to make it")
    ratings, genres = load(folder)

    table = {}
    for size in SIZES:
        errors = pd.DataFrame([run(ratings, genres, size, seed) for seed in range(arguments.seeds)])
        table[f"{size} ratings"] = errors.apply(lambda e: f"{e.mean():.3f} ± {e.sem():.3f}")
    print(f"Mean absolute error ± standard error, over {arguments.seeds} seeds")
    print(pd.DataFrame(table).to_string())


if __name__ == "__main__":
    main()
