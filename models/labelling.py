"""What the studies of multi-label text share: baselines, thresholds and F1.

Each run trains on a few documents of the training part. Its other documents are the validation
set, which chooses the baselines' penalty and class weights, and every method's thresholds.
"""

import argparse
from collections import Counter
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
from baselines import POOLED, SEPARATE
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from study import Results, chosen

import mtl_ppl as mtl

# scikit-learn's C: the inverse of the penalty.
STRENGTHS = np.logspace(-1, 5, 7)
_QUANTILES = 1 - np.geomspace(0.6, 2e-4, 200)


class Documents(NamedTuple):
    words: sparse.csr_array
    topics: np.ndarray  # 0 or 1, documents by topics

    def take(self, rows: np.ndarray) -> "Documents":
        return Documents(self.words[rows], self.topics[rows])


class Scored(NamedTuple):
    """Probabilities, documents by topics."""

    validation: np.ndarray
    test: np.ndarray


def f1(topics: np.ndarray, found: np.ndarray, micro: bool = False) -> float:
    """Return the F1 of all the decisions, or the mean F1 of the topics that have a document."""
    hits, sizes = 2 * (topics * found).sum(axis=0), topics.sum(axis=0) + found.sum(axis=0)
    present = topics.any(axis=0)
    return hits.sum() / sizes.sum() if micro else np.mean(hits[present] / sizes[present])


def best_threshold(topics: np.ndarray, scores: np.ndarray, micro: bool = False) -> float:
    """Return the one threshold for all these topics that gives the best F1."""
    if not topics.any():
        return np.inf
    return max(np.quantile(scores, _QUANTILES), key=lambda cut: f1(topics, scores > cut, micro))


def each_threshold(topics: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return the threshold that gives each topic its best F1."""
    order = np.argsort(-scores, axis=0)
    hits, ranked = (np.take_along_axis(x, order, axis=0) for x in (topics, scores))
    gains = hits.cumsum(axis=0) / (np.arange(1, len(hits) + 1)[:, None] + hits.sum(axis=0))
    # A threshold cannot part equal scores.
    best = np.where(ranked[:-1] > ranked[1:], gains[:-1], 0).argmax(axis=0)
    return ranked[best + 1, np.arange(scores.shape[1])]


# For each measure: how its thresholds are chosen, and whether it is micro-F1.
MEASURES = {
    "Macro-F1, one tuned threshold": (best_threshold, False),
    "Micro-F1, one tuned threshold": (lambda *given: best_threshold(*given, micro=True), True),
    "Macro-F1, a tuned threshold per topic": (each_threshold, False),
    "Macro-F1 at a probability of 0.5": (lambda *_: 0.5, False),
}


def logistic_paths(
    words: sparse.csr_array, y: np.ndarray, weights: np.ndarray
) -> Iterator[tuple[np.ndarray, float]]:
    """Yield the coefficients and intercept of a logistic regression at each of the strengths."""
    if np.ptp(y[weights > 0]) == 0:
        level = 30.0 * (2 * y[weights > 0][0] - 1)
        yield from [(np.zeros(words.shape[1]), level)] * len(STRENGTHS)
        return
    used = np.unique(words.indices)
    model, some = LogisticRegression(solver="newton-cg", tol=1e-7, warm_start=True), words[:, used]
    for strength in STRENGTHS:
        coef = np.zeros(words.shape[1])
        coef[used] = model.set_params(C=strength).fit(some, y, weights).coef_[0]
        yield coef, model.intercept_[0]


def candidates(train: Documents, new: list[Documents], pooled: bool) -> Iterator[Scored]:
    """Yield the predictions of a baseline, with and without balanced classes, at each strength."""
    words, (count, size) = train.words, train.topics.shape
    problems = [(y, np.ones(count)) for y in train.topics.T]
    if pooled:
        words, positives = sparse.vstack([words, words], format="csr"), train.topics.sum(axis=1)
        problems = [(np.repeat([1, 0], count), np.r_[positives, size - positives])]

    def balanced(y: np.ndarray, weights: np.ndarray) -> np.ndarray:
        totals = np.bincount(y.astype(int), weights, minlength=2)
        return weights * weights.sum() / 2 / np.maximum(totals, 1)[y.astype(int)]

    for balance in (False, True):
        paths = [logistic_paths(words, y, balanced(y, w) if balance else w) for y, w in problems]
        for fits in zip(*paths, strict=True):
            coef, levels = map(np.array, zip(*fits, strict=True))
            odds = (
                np.broadcast_to(part.words @ coef.T + levels, part.topics.shape) for part in new
            )
            yield Scored(*(1 / (1 + np.exp(-x)) for x in odds))


def record(
    results: Results, method: str, size: int, options: list[Scored], new: list[Documents]
) -> None:
    """Add each measure, at the option and the thresholds that are best on the validation set."""
    validation, test = (part.topics for part in new)
    for name, (choose, micro) in MEASURES.items():
        cuts = [choose(validation, option.validation) for option in options]
        option, cut = max(
            zip(options, cuts, strict=True),
            key=lambda pair: f1(validation, pair[0].validation > pair[1], micro),
        )
        results.add(f"{name}, {size} documents", method, f1(test, option.test > cut, micro))


def study(arguments: argparse.Namespace, pool: Documents, test: Documents, fits: dict) -> None:
    """Run and print the study. `fits` has a prior and an engine under each name."""
    results, fits, sparsity = Results(), chosen(fits, arguments.only), {}
    for size, seed in product(arguments.sizes, range(arguments.seeds)):
        order = np.random.default_rng(seed).permutation(len(pool.topics))
        train, new = pool.take(order[:size]), [pool.take(order[size:]), test]
        for name in (SEPARATE, POOLED):
            record(results, name, size, list(candidates(train, new, name == POOLED)), new)
        tasks = mtl.Tasks.from_multioutput(*train)
        for name, (prior, engine) in fits.items():
            fit = results.fit(name, mtl.Model(prior, mtl.Bernoulli()), tasks, seed, engine)
            record(results, name, size, [Scored(*(fit.predict(part.words) for part in new))], new)
            if "sources" in fit.local and isinstance(engine, mtl.MAP):
                counts = np.count_nonzero(fit.local["sources"], axis=1)
                sparsity.setdefault((name, size), Counter()).update(counts.tolist())
    for size, name in product(arguments.sizes, MEASURES):
        results.show(f"{name}, {size} documents", [SEPARATE, POOLED], higher=True)
    for (name, size), counts in sparsity.items():
        print(f"\nTopics by their number of sources in use: {name}, {size} documents")
        print("  ".join(f"{n}: {counts[n] / arguments.seeds:.1f}" for n in sorted(counts)))
    results.show_warnings()
