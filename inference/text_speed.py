"""Race the topic models against scikit-learn's batch LDA, and time the novelty detector's stream.

The topic models learn from the training documents of Reuters (see models/reuters.py). Each word of
a test document falls by a fair coin into a half that is shown or a half that is predicted, and one
function scores every model. The detector streams all of TDT2 (see models/novelty.py), after
learning from a third of its topics. Every run is a first call in a fresh process.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from timing import in_fresh_process, peak_gigabytes

PEER = "scikit-learn"


def reuters(folder: Path) -> tuple[sparse.csr_array, sparse.csr_array]:
    from sklearn.feature_extraction.text import CountVectorizer

    frame = pd.read_json(folder / "reuters21578/modapte90.jsonl.gz", lines=True)
    text, train = (
        frame["title"].fillna("") + " " + frame["body"].fillna(""),
        frame["split"] == "train",
    )
    counter = CountVectorizer(stop_words="english", min_df=3).fit(text[train])
    return tuple(sparse.csr_array(counter.transform(text[part])) for part in (train, ~train))


def topic_model(name: str, settings: dict, train, test, size: int, seed: int) -> dict[str, float]:
    if name.startswith(PEER):
        from joblib import parallel_config
        from sklearn.decomposition import LatentDirichletAllocation

        model = LatentDirichletAllocation(size, learning_method="batch", random_state=seed)
        start = time.perf_counter()
        # The default backend's idle workers would keep this process alive for five minutes.
        with parallel_config("multiprocessing"):
            fit = model.set_params(**settings).fit(train)
        fit.set_params(n_jobs=None)
        topics = fit.components_ / fit.components_.sum(axis=1, keepdims=True)
    else:
        from mtl_ppl import unsupervised

        start = time.perf_counter()
        fit = getattr(unsupervised, name)(size).fit(train, seed, progress=False)
        topics = fit.topics.to_numpy()
    seconds = time.perf_counter() - start
    shown = test.copy()
    shown.data = np.random.default_rng(seed).binomial(test.data, 0.5)
    held, proportions = (test - shown).tocoo(), np.asarray(fit.transform(shown))
    log_probabilities = np.log((proportions[held.row] * topics.T[held.col]).sum(axis=1))
    perplexity = np.exp(-np.average(log_probabilities, weights=held.data))
    return {"perplexity": perplexity, "seconds": seconds, "GB": peak_gigabytes()}


def race(folder: Path, size: int, seeds: int, iterations: list[int]) -> None:
    train, test = reuters(folder)
    print(f"Reuters: {train.shape[0]:,} + {test.shape[0]:,} documents, {train.shape[1]:,} words")
    entries = {f"{PEER}, {n} iterations": {"max_iter": n} for n in iterations}
    entries |= {f"{PEER}, 2 jobs": {"max_iter": iterations[0], "n_jobs": 2}}
    entries |= {"LDA": {}, "CorrelatedTopics": {}}
    runs = pd.DataFrame(
        {"name": name, **in_fresh_process(topic_model, name, settings, train, test, size, seed)}
        for seed in range(seeds)
        for name, settings in entries.items()
    ).groupby("name", sort=False)
    table = runs.mean().assign(error=runs["perplexity"].sem())
    for column in ("perplexity", "seconds"):
        table[f"{column} ratio"] = table[column] / table[column].iloc[0]
    print(table.rename_axis(None).to_string(float_format="{:.3f}".format))


def stream(folder: Path, update: str, smoothing: str | float, stretch: int) -> dict[str, float]:
    """`stretch` multiplies the vocabulary, by adding words that never occur."""
    from mtl_ppl.unsupervised import NoveltyDetector

    counts = sparse.csr_array(sparse.load_npz(folder / "tdt2_top30/counts.npz"))
    counts.resize(counts.shape[0], stretch * counts.shape[1])
    topics = pd.read_csv(folder / "tdt2_top30/rows.csv.gz")["topic"].to_numpy()
    known = np.isin(topics, np.random.default_rng(0).permutation(np.unique(topics))[::3])
    start = time.perf_counter()
    settings = NoveltyDetector(update, smoothing=smoothing)
    detector = settings.fit(counts[known], topics[known], progress=False)
    middle = time.perf_counter()
    detector.stream(counts, progress=False)
    return {
        "stories a second": len(topics) / (time.perf_counter() - middle),
        "clusters": len(detector.sizes),
        "seconds to learn": middle - start,
        "GB": peak_gigabytes(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument("--only", choices=["topics", "stream"])
    parser.add_argument("--topics", type=int, default=20)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--iterations", type=int, nargs="+", default=[10, 50], help="of the peer")
    arguments = parser.parse_args()
    if arguments.only != "stream":
        race(arguments.data, arguments.topics, arguments.seeds, arguments.iterations)
    if arguments.only != "topics":
        cases = {
            "hard": ("hard", "validation", 1),
            "soft": ("soft", "validation", 1),
            "10 × the words": ("hard", "validation", 10),
            "smoothing=300": ("hard", 300, 1),
        }
        rows = {n: in_fresh_process(stream, arguments.data, *case) for n, case in cases.items()}
        print(pd.DataFrame(rows).T.to_string(float_format="{:.2f}".format))


if __name__ == "__main__":
    main()
