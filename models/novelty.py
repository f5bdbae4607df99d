"""Detect the first story of each news topic (thesis 9.3.3 and Table 9.1).

Each run takes a third of the topics as labelled history, and streams the first 40 stories of the
others in date order. Every setting, the baselines' too, is learned from the history alone. The
costs are not comparable with the thesis's, which are on TDT3 and its official evaluation set.

The data is the 30 largest topics of NIST's and the Linguistic Data Consortium's TDT2, as Deng Cai's
bag of words:

    DIR/tdt2_top30/counts.npz    stories by words, a SciPy sparse matrix, in date order
    DIR/tdt2_top30/rows.csv.gz   a row per story, with date and topic
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, normalize
from study import Results, chosen, command_line

from mtl_ppl.unsupervised import NoveltyDetector, detection_cost

FILES = "tdt2_top30/counts.npz", "tdt2_top30/rows.csv.gz"
STORIES = 40
DETECTORS = {
    f"{source}{update}, {rate}": NoveltyDetector(update, rate, **settings)
    for source, settings in (("", {}), ("thesis: ", {"memory": None}))
    for update in ("hard", "soft")
    for rate in ("fixed", "variable")
} | {"by evidence": NoveltyDetector(smoothing="evidence")}
BASELINES = "TF-IDF clustering", "logistic regression", "nearest story"
# At 2 no story joins a cluster, which leaves the nearest earlier story.
THRESHOLDS = 0.05, 0.1, 0.15, 0.2, 0.3, 0.5, 2.0
REHEARSALS = 10


class Stories(NamedTuple):
    counts: sparse.csr_array
    rows: pd.DataFrame

    def of(self, topics: np.ndarray, most: float = np.inf) -> "Stories":
        """Return the first stories of these topics."""
        early = self.rows.groupby("topic").cumcount() < most
        keep = (self.rows["topic"].isin(topics) & early).to_numpy()
        return Stories(self.counts[keep], self.rows[keep])


def load(folder: Path) -> Stories:
    counts = sparse.csr_array(sparse.load_npz(folder / FILES[0]))
    return Stories(counts, pd.read_csv(folder / FILES[1], parse_dates=["date"]))


def cosines(past: Stories, stream: Stories) -> np.ndarray:
    """Return the similarities of ltc vectors, with document frequencies that follow the stream."""
    vectors = stream.counts.astype(float)
    num_using = np.bincount(past.counts.indices, minlength=vectors.shape[1])
    for row, (start, end) in enumerate(zip(vectors.indptr, vectors.indptr[1:], strict=False)):
        words = vectors.indices[start:end]
        num_using[words] += 1
        rarity = np.log((len(past.rows) + row + 1.5) / num_using[words])
        vectors.data[start:end] = (1 + np.log(vectors.data[start:end])) * rarity
    vectors = normalize(vectors)
    return (vectors @ vectors.T).toarray()


def cluster(similarity: np.ndarray, stream: Stories, threshold: float) -> pd.DataFrame:
    """Let each story join the nearest centroid if it is near enough; describe that cluster."""
    days = (stream.rows["date"] - stream.rows["date"].min()).dt.days.to_numpy()
    clusters, squares = np.zeros(len(days), int), np.zeros(len(days))  # of the centroids' norms
    squares[0], features = 1.0, [(0.0, 0.0, 0.0, 0.0)]
    for row in range(1, len(days)):
        products = np.bincount(clusters[:row], similarity[row, :row])
        cosine = products / np.sqrt(squares[: len(products)])
        nearest = cosine.argmax()
        (members,) = np.nonzero(clusters[:row] == nearest)
        sizes = np.log([len(members), 1 + days[row] - days[members[-1]]])
        features.append((cosine[nearest], *sizes, similarity[row, :row].max()))
        joins = cosine[nearest] >= threshold
        clusters[row] = nearest if joins else len(products)
        squares[clusters[row]] += 1 + 2 * products[nearest] * joins
    return pd.DataFrame(features, columns=["cosine", "log size", "log gap", "nearest story"])


def baselines(history: Stories, stream: Stories, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Return each baseline's novelty. Like the detector, they rehearse on held-out topics."""
    topics, trials = history.rows["topic"].unique(), {threshold: [] for threshold in THRESHOLDS}
    for _ in range(REHEARSALS):
        held, rest = np.split(rng.permutation(topics), [round(0.6 * len(topics))])
        trial = history.of(held, STORIES)
        similarity = cosines(history.of(rest), trial)
        for threshold, runs in trials.items():
            runs.append((cluster(similarity, trial, threshold), trial.rows["topic"].to_numpy()))

    def cost(threshold: float) -> float:
        return sum(detection_cost(-x["cosine"], topic).minimum for x, topic in trials[threshold])

    threshold = min(THRESHOLDS, key=cost)
    examples = pd.concat([x for x, _ in trials[threshold]])
    first = np.concatenate([~pd.Series(topic).duplicated() for _, topic in trials[threshold]])
    classifier = make_pipeline(StandardScaler(), LogisticRegression()).fit(examples, first)
    features = cluster(cosines(history, stream), stream, threshold)
    scores = -features["cosine"], classifier.decision_function(features), -features["nearest story"]
    return dict(zip(BASELINES, map(np.asarray, scores), strict=True))


def main() -> None:
    parser = command_line(__doc__, 20, *FILES)
    parser.add_argument("--topics", type=int, nargs="+", help="use only these topics")
    parser.add_argument("--stories", type=int, default=STORIES, help="streamed of each topic")
    parser.add_argument("--plot", type=Path, help="save the first run's DET plot here")
    arguments = parser.parse_args()
    stories, results, ax = load(arguments.data), Results(), None
    for seed in range(arguments.seeds):
        rng = np.random.default_rng(seed)
        topics = rng.permutation(arguments.topics or np.unique(stories.rows["topic"]))
        known, unknown = np.split(topics, [len(topics) // 3])
        history, stream = stories.of(known), stories.of(unknown, arguments.stories)
        scores = baselines(history, stream, rng)
        for name, detector in chosen(DETECTORS, arguments.only).items():
            fitted = detector.fit(history.counts, history.rows["topic"], seed, progress=False)
            scores[name] = fitted.stream(stream.counts)["novelty"].to_numpy()
            results.add("smoothing", name, fitted.smoothing)
        for name, novelty in scores.items():
            for weighting in ("story", "topic"):
                cost = detection_cost(novelty, stream.rows["topic"], weighting)
                results.add(f"minimum {weighting}-weighted cost", name, cost.minimum)
            if arguments.plot and seed == 0 and name in (*BASELINES[:2], "hard, fixed"):
                ax = cost.plot(ax, name)
    results.show("minimum topic-weighted cost", BASELINES[:1])
    results.show("minimum story-weighted cost", BASELINES[:1])
    results.show("smoothing")
    if ax is not None:
        ax.figure.savefig(arguments.plot, dpi=100)


if __name__ == "__main__":
    main()
