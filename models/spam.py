"""Filter the spam of 15 users, with a part that they share and a part of each (thesis 5.3.2).

Each run tests on half of the mails, and trains on a few of each user's others. The rest choose the
baselines' penalty. Identical mails stay on one side of the test split. The features are TF-IDF
vectors, and a mail is called spam above a probability of 0.5.

The data is task B of the ECML/PKDD 2006 Discovery Challenge (Steffen Bickel). Save it as:

    DIR/spam_ecml2006/counts.npz    word counts, a row per mail, by scipy.sparse.save_npz
    DIR/spam_ecml2006/rows.csv.gz   with the columns user, label (1 is spam) and dup_group
"""

from itertools import product

import numpy as np
import pandas as pd
from baselines import POOLED, SEPARATE
from labelling import STRENGTHS, f1, logistic_paths
from scipy import sparse
from sklearn.feature_extraction.text import TfidfTransformer
from study import Results, chosen, command_line, split

import mtl_ppl as mtl

FILES = "spam_ecml2006/counts.npz", "spam_ecml2006/rows.csv.gz"
FITS = {
    "SharedComponent()": (mtl.SharedComponent(), mtl.EM()),
    "SharedComponent(), MAP": (mtl.SharedComponent(), mtl.MAP()),
    "SharedComponent('laplace', 'laplace')": (mtl.SharedComponent("laplace", "laplace"), mtl.EM()),
}


def mean_f1(mails: pd.DataFrame, is_spam: np.ndarray) -> float:
    """Return the users' mean F1."""
    users = mails["user"].to_numpy()[:, None] == mails["user"].unique()
    return f1(users * mails["label"].to_numpy()[:, None], users & is_spam[:, None])


def baseline(words: sparse.csr_array, train: pd.DataFrame, groups: pd.Series) -> np.ndarray:
    """Return whether each mail is called spam, at each strength, by a regression per group."""
    calls = np.zeros((len(STRENGTHS), words.shape[0]), dtype=bool)
    for group, own in train.groupby(groups):
        (rows,), y = np.nonzero(groups == group), own["label"].to_numpy()
        for index, (coef, level) in enumerate(logistic_paths(words[own.index], y, np.ones(len(y)))):
            calls[index, rows] = words[rows] @ coef + level > 0
    return calls


def run(
    results: Results,
    counts: sparse.csr_array,
    mails: pd.DataFrame,
    fits: dict,
    size: int,
    seed: int,
) -> None:
    rng, measure = np.random.default_rng(seed), f"Mean F1 with {size} mails per user"
    held = (rng.random(mails["dup_group"].max() + 1) < 0.5)[mails["dup_group"]]
    (train, validation), test = split(mails[~held], "user", size, rng), mails[held]
    words = sparse.csr_array(
        TfidfTransformer(sublinear_tf=True).fit(counts[~held]).transform(counts)
    )
    for name, groups in {SEPARATE: mails["user"], POOLED: 0 * mails["user"]}.items():
        best = max(
            baseline(words, train, groups), key=lambda x: mean_f1(validation, x[validation.index])
        )
        results.add(measure, name, mean_f1(test, best[test.index]))
    tasks = mtl.Tasks(words[train.index], train["label"], task=train["user"])
    for name, (prior, engine) in fits.items():
        fit = results.fit(name, mtl.Model(prior, mtl.Bernoulli()), tasks, seed, engine)
        results.add(
            measure, name, mean_f1(test, fit.predict(words[test.index], task=test["user"]) > 0.5)
        )


def main() -> None:
    parser = command_line(__doc__, 5, *FILES)
    parser.add_argument("--sizes", type=int, nargs="+", default=[10, 50, 150], help="per user")
    arguments = parser.parse_args()
    counts = sparse.csr_array(sparse.load_npz(arguments.data / FILES[0]))
    mails, results = pd.read_csv(arguments.data / FILES[1]), Results()
    for size, seed in product(arguments.sizes, range(arguments.seeds)):
        run(results, counts, mails, chosen(FITS, arguments.only), size, seed)
    for measure in results.scores:
        results.show(measure, [SEPARATE, POOLED], higher=True)
    results.show_warnings()


if __name__ == "__main__":
    main()
