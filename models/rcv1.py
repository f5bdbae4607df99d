"""Label news with 101 topics, most of them rare, from 47,236 words (thesis 5.3.1.2).

The first half of the documents is for training and validation, and the second for testing.

The data is the first subset of RCV1 (Lewis, Yang, Rose and Li 2004) in the LIBSVM and Mulan
collections. Save it with scipy.sparse.save_npz, a row per document:

    DIR/rcv1_subset1/features.npz   unit-length TF-IDF vectors
    DIR/rcv1_subset1/labels.npz     0 or 1 for each topic
"""

from pathlib import Path

import numpy as np
from labelling import Documents, study
from scipy import sparse
from study import command_line

import mtl_ppl as mtl

FILES = "rcv1_subset1/features.npz", "rcv1_subset1/labels.npz"
RANK = 20
FITS = {
    f"SparseSources({RANK})": (mtl.SparseSources(RANK), mtl.EM()),
    f"SparseSources({RANK}), MAP": (mtl.SparseSources(RANK), mtl.MAP()),
}


def load(folder: Path) -> tuple[Documents, Documents]:
    """Return the training and the test documents."""
    words, topics = (sparse.csr_array(sparse.load_npz(folder / file)) for file in FILES)
    documents = Documents(words.astype(float), topics.toarray().astype(float))
    first, second = np.array_split(np.arange(words.shape[0]), 2)
    return documents.take(first), documents.take(second)


def main() -> None:
    parser = command_line(__doc__, 2, *FILES)
    parser.add_argument("--sizes", type=int, nargs="+", default=[100, 1000], help="of training")
    arguments = parser.parse_args()
    study(arguments, *load(arguments.data), FITS)


if __name__ == "__main__":
    main()
