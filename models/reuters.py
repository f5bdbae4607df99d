"""Label news with nine related topics, from few documents (thesis 5.3.1.1).

The documents are those of the ModApte split that have one of the nine topics, as TF-IDF vectors.
The vocabulary comes from all the training texts, without their labels.

The data is "Reuters-21578, Distribution 1.0" (David D. Lewis). Save it with a JSON object per line:

    DIR/reuters21578/modapte90.jsonl.gz   with split (train or test), topics (a list), title, body
"""

from pathlib import Path

import numpy as np
import pandas as pd
from labelling import Documents, study
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from study import command_line

import mtl_ppl as mtl

FILE = "reuters21578/modapte90.jsonl.gz"
TOPICS = ["corn", "wheat", "grain", "ship", "crude", "interest", "money-fx", "dlr", "nat-gas"]
FITS = {
    "Independent()": (mtl.Independent(), mtl.EM()),
    "Noisy('diagonal')": (mtl.Noisy("diagonal"), mtl.EM()),
    "SparseSources(9)": (mtl.SparseSources(9), mtl.EM()),
    "SparseSources(9), MAP": (mtl.SparseSources(9), mtl.MAP()),
}


def load(folder: Path) -> tuple[Documents, Documents]:
    """Return the training and the test documents."""
    frame = pd.read_json(folder / FILE, lines=True)
    topics = np.array([[topic in own for topic in TOPICS] for own in frame["topics"]], dtype=float)
    frame, topics = frame[topics.any(axis=1)], topics[topics.any(axis=1)]
    text, train = (
        frame["title"].fillna("") + " " + frame["body"].fillna(""),
        frame["split"] == "train",
    )
    counter = TfidfVectorizer(stop_words="english", min_df=3, sublinear_tf=True).fit(text[train])
    documents = Documents(sparse.csr_array(counter.transform(text)), topics)
    return documents.take(np.flatnonzero(train)), documents.take(np.flatnonzero(~train))


def main() -> None:
    parser = command_line(__doc__, 10, FILE)
    parser.add_argument("--sizes", type=int, nargs="+", default=[25, 100, 400], help="of training")
    arguments = parser.parse_args()
    study(arguments, *load(arguments.data), FITS)


if __name__ == "__main__":
    main()
