"""Documents with planted topics."""

from typing import NamedTuple

import numpy as np
from scipy import optimize, special


class Planted(NamedTuple):
    counts: np.ndarray
    topics: np.ndarray
    proportions: np.ndarray

    def order_in(self, fit):
        """Return the fit's number for each planted topic."""
        gaps = np.abs(self.topics[:, None] - fit.topics.to_numpy()).sum(axis=-1)
        return optimize.linear_sum_assignment(gaps)[1]

    def distance(self, fit):
        """Return the largest total variation between a planted topic and its match."""
        return np.abs(self.topics - fit.topics.to_numpy()[self.order_in(fit)]).sum(1).max() / 2


def plant(seed, documents=300, words=80, length=80, concentration=(0.3,) * 4, covariance=None):
    """Draw from LDA or, given the covariance of the log proportions, from correlated topics."""
    rng = np.random.default_rng(seed)
    if covariance is None:
        proportions = rng.dirichlet(concentration, documents)
    else:
        logs = rng.multivariate_normal(np.zeros(len(covariance)), covariance, documents)
        proportions = special.softmax(logs, axis=1)
    topics = rng.dirichlet(np.full(words, 0.05), proportions.shape[1])
    counts = rng.multinomial(1 + rng.poisson(length, documents), proportions @ topics)
    return Planted(counts, topics, proportions)


def events(seed, sizes, words=400, length=60, smoothing=60.0):
    """Return shuffled stories, and the event of each. All seeds share one language."""
    language = 1 / np.arange(10, 10 + words)
    rng = np.random.default_rng(seed)
    topics = rng.dirichlet(smoothing * language / language.sum(), len(sizes))
    labels = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    return rng.multinomial(length, topics[labels]), labels
