"""Predict how 190 people rate personal computers, from 13 two-valued attributes.

Each run trains on a random 8 of the 16 calibration profiles of each person, fewer than there are
coefficients, and tests on the survey's 4 validation profiles. The ranks are not tuned.

The data is from Lenk, DeSarbo, Green and Young (1996). Save it as a CSV file with a header:

    DIR/computer_survey/ratings.csv.gz   with the columns person, profile (1 to 20), rating, and
                                         one per attribute
"""

import numpy as np
import pandas as pd
from baselines import POOLED, SEPARATE, ridge
from study import Results, chosen, command_line, split

import mtl_ppl as mtl

FILE = "computer_survey/ratings.csv.gz"
ROWS, LAST_CALIBRATION = 8, 16
BASELINES = {SEPARATE: "person", POOLED: None}
PRIORS = {
    "Noisy()": mtl.Noisy(),
    **{f"Subspace({rank})": mtl.Subspace(rank) for rank in (1, 2, 4)},
    "SparseSources(4)": mtl.SparseSources(4),
    "SparseBasis(4)": mtl.SparseBasis(4),
}
ERROR = "Root mean squared error"


def run(results: Results, frame: pd.DataFrame, priors: dict, seed: int) -> None:
    calibration = frame["profile"] <= LAST_CALIBRATION
    train, _ = split(frame[calibration], "person", ROWS, np.random.default_rng(seed))
    test = frame[~calibration]
    features = list(frame.columns.drop(["person", "profile", "rating"]))
    predictions = {
        name: ridge(train, test, features, "rating", by) for name, by in BASELINES.items()
    }
    tasks = mtl.Tasks(train[features], train["rating"], task=train["person"])
    for name, prior in priors.items():
        fit = results.fit(name, mtl.Model(prior, mtl.Gaussian()), tasks, seed)
        predictions[name] = fit.predict(test[features], task=test["person"])
    for name, p in predictions.items():
        results.add(ERROR, name, np.sqrt(np.mean((test["rating"].to_numpy() - p) ** 2)))


def main() -> None:
    arguments = command_line(__doc__, 5, FILE).parse_args()
    frame = pd.read_csv(arguments.data / FILE)
    results, priors = Results(), chosen(PRIORS, arguments.only)
    for seed in range(arguments.seeds):
        run(results, frame, priors, seed)
    results.show(ERROR, BASELINES)
    results.show_warnings()


if __name__ == "__main__":
    main()
