"""Time `SparseSources` on RCV1 against a cross-validated logistic regression per topic.

Each side runs in a fresh process, from the sparse matrices to a fit, and reports its peak memory.
models/rcv1.py describes the data.
"""

import argparse
import sys
import time
import warnings
from pathlib import Path

import numpy as np
from scipy import sparse
from timing import in_fresh_process, peak_gigabytes

_FOLDS = 5


def ours(words: sparse.csr_array, topics: np.ndarray, rank: int) -> float:
    import mtl_ppl as mtl

    start = time.perf_counter()
    model = mtl.Model(mtl.SparseSources(rank), mtl.Bernoulli())
    if not model.fit(mtl.Tasks.from_multioutput(words, topics), progress=False).converged:
        sys.exit("The fit did not converge.")
    return time.perf_counter() - start


def theirs(words: sparse.csr_array, topics: np.ndarray, solver: str) -> float:
    """Topics with fewer documents than folds cannot be cross-validated, and cost it nothing."""
    from sklearn.linear_model import LogisticRegressionCV

    warnings.simplefilter("ignore")
    start = time.perf_counter()
    for y in topics.T[topics.sum(axis=0) >= _FOLDS]:
        LogisticRegressionCV(cv=_FOLDS, solver=solver).fit(words, y)
    return time.perf_counter() - start


def measure(side, folder: Path, documents: int, setting) -> tuple[float, float]:
    words, topics = (
        sparse.csr_array(sparse.load_npz(folder / "rcv1_subset1" / name))[:documents]
        for name in ("features.npz", "labels.npz")
    )
    seconds = side(words.astype(float), topics.toarray(), setting)
    return seconds, peak_gigabytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument("--documents", type=int, default=1000)
    parser.add_argument("--ranks", type=int, nargs="+", default=[20, 101])
    parser.add_argument("--solvers", nargs="*", default=["lbfgs", "liblinear"])
    arguments = parser.parse_args()
    runs = [(f"scikit-learn, {solver}", theirs, solver) for solver in arguments.solvers]
    runs += [(f"SparseSources({rank})", ours, rank) for rank in arguments.ranks]
    peers: dict[str, float] = {}
    for name, side, setting in runs:
        given = side, arguments.data, arguments.documents, setting
        seconds, gigabytes = in_fresh_process(measure, *given)
        ratios = "".join(f"  {seconds / own:.2f} × {peer}" for peer, own in peers.items())
        print(f"{name:26}{seconds:7.1f} s{gigabytes:7.2f} GB{ratios}", flush=True)
        if side is theirs:
            peers[setting] = seconds


if __name__ == "__main__":
    main()
