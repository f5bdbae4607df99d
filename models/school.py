"""Predict the exam scores of pupils in 139 London schools.

Each run trains on a random 20% of each school's pupils. The score is the share of the other
pupils' total variance that is explained, so it includes the differences between schools. In the
multi-task fits, the columns that describe a school are common and the others vary.

The data is from the Inner London Education Authority (Nuttall et al., 1989; Goldstein, 1991), as
distributed with MALSAR. Save it as a CSV file with a header:

    DIR/school/school.csv.gz   with the columns school, score, pct_fsm, pct_vr1, and the 0/1
                               columns year_1 to 3, gender_1 to 2, vr_band_1 to 3, ethnic_1 to
                               11, school_gender_1 to 3 and denomination_1 to 3
"""

import numpy as np
import pandas as pd
from baselines import POOLED, SEPARATE, ridge
from study import Results, chosen, command_line, split

import mtl_ppl as mtl

FILE = "school/school.csv.gz"
TRAINING_SHARE = 0.2
OF_THE_SCHOOL = ("pct_", "school_gender_", "denomination_")
BASELINES = {SEPARATE: "school", POOLED: None}
PRIORS = {
    "Noisy()": mtl.Noisy(),
    "Noisy('diagonal')": mtl.Noisy("diagonal"),
    "RelevantDimensions()": mtl.RelevantDimensions(),
    "SharedComponent()": mtl.SharedComponent(),
    "SharedComponent('laplace', 'laplace')": mtl.SharedComponent("laplace", "laplace"),
    "Subspace(2)": mtl.Subspace(2),
    "SparseBasis(2)": mtl.SparseBasis(2),
    "Clusters(2)": mtl.Clusters(2),
}
EXPLAINED = "Explained variance"


def run(results: Results, frame: pd.DataFrame, priors: dict, seed: int) -> None:
    sizes = (TRAINING_SHARE * frame.groupby("school")["score"].transform("size")).round()
    train, test = split(frame, "school", sizes, np.random.default_rng(seed))
    features = list(frame.columns.drop(["school", "score"]))
    predictions = {
        name: ridge(train, test, features, "score", by) for name, by in BASELINES.items()
    }

    # The first level of each category is its reference.
    terms = [name for name in features if not name.endswith("_1")]
    common = [name for name in terms if name.startswith(OF_THE_SCHOOL)]
    varying = [name for name in terms if name not in common]
    tasks = mtl.Tasks(train[varying], train["score"], task=train["school"], common=train[common])
    for name, prior in priors.items():
        fit = results.fit(name, mtl.Model(prior, mtl.Gaussian()), tasks, seed)
        predictions[name] = fit.predict(test[varying], task=test["school"], common=test[common])
    score = test["score"].to_numpy()
    for name, p in predictions.items():
        results.add(EXPLAINED, name, 1 - np.mean((score - p) ** 2) / score.var())


def main() -> None:
    arguments = command_line(__doc__, 5, FILE).parse_args()
    frame = pd.read_csv(arguments.data / FILE)
    results, priors = Results(), chosen(PRIORS, arguments.only)
    for seed in range(arguments.seeds):
        run(results, frame, priors, seed)
    results.show(EXPLAINED, BASELINES, higher=True)
    results.show_warnings()


if __name__ == "__main__":
    main()
