"""Detect landmines in 29 fields, and see whether clusters of fields match their terrain.

Each run trains on 160 random rows of each field, and averages the fields' AUCs on the others.
Fields 1 to 15 are foliated and the others are bare earth or desert. Only one baseline is told so.

The data is from Xue, Liao, Carin and Krishnapuram (2007). Save it as a CSV file with a header:

    DIR/landmine/landmine.csv.gz   with the columns field (1 to 29), mine (0 or 1) and x1 to x9
"""

import numpy as np
import pandas as pd
from baselines import POOLED, SEPARATE, logistic
from recovery import assignments
from sklearn.metrics import adjusted_rand_score, roc_auc_score
from study import Results, chosen, command_line, split

import mtl_ppl as mtl

FILE = "landmine/landmine.csv.gz"
FEATURES = [f"x{index}" for index in range(1, 10)]
ROWS, LAST_FOLIATED = 160, 15
BASELINES = {SEPARATE: "field", POOLED: None, "Pooled by known terrain, tuned": "foliated"}
PRIORS = {
    "Noisy()": mtl.Noisy(),
    "Clusters(2)": mtl.Clusters(2),
    "Duplicated()": mtl.Duplicated(),
}
AUC = f"Mean AUC with {ROWS} training rows per field"
AGREEMENT = "Clusters against terrain, adjusted Rand index"
PURITY = "Fields whose terrain is the commonest in their cluster"
FOUND = "Clusters in use"


def run(results: Results, frame: pd.DataFrame, priors: dict, seed: int) -> None:
    train, test = split(frame, "field", ROWS, np.random.default_rng(seed))
    predictions = {
        name: logistic(train, test, FEATURES, "mine", by) for name, by in BASELINES.items()
    }
    tasks = mtl.Tasks(train[FEATURES], train["mine"], task=train["field"])
    for name, prior in priors.items():
        fit = results.fit(name, mtl.Model(prior, mtl.Bernoulli()), tasks, seed)
        predictions[name] = fit.predict(test[FEATURES], task=test["field"])
        if not isinstance(prior, mtl.Noisy):
            clusters, foliated = assignments(fit), fit.coef.index.to_numpy() <= LAST_FOLIATED
            results.add(AGREEMENT, name, adjusted_rand_score(foliated, clusters))
            results.add(PURITY, name, pd.crosstab(clusters, foliated).max(axis=1).sum())
            results.add(FOUND, name, len(np.unique(clusters)))
    for name, p in predictions.items():
        fields = test.assign(p=p).groupby("field")
        results.add(AUC, name, np.mean([roc_auc_score(f["mine"], f["p"]) for _, f in fields]))


def main() -> None:
    arguments = command_line(__doc__, 5, FILE).parse_args()
    frame = pd.read_csv(arguments.data / FILE)
    frame["foliated"] = (frame["field"] <= LAST_FOLIATED).astype(int)
    results, priors = Results(), chosen(PRIORS, arguments.only)
    for seed in range(arguments.seeds):
        run(results, frame, priors, seed)
    results.show(AUC, [SEPARATE, POOLED], higher=True)
    for measure in (AGREEMENT, PURITY, FOUND):
        results.show(measure)
    results.show_warnings()


if __name__ == "__main__":
    main()
