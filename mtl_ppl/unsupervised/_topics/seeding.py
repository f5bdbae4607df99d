"""Where EM on topics starts: a spectral estimate, whatever order the rows came in."""

import numpy as np
from scipy import sparse

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.unsupervised._counts import Counts

_SPARE_VECTORS = 10
_POWER_STEPS = 5
_VARIMAX_STEPS = 40
# This fraction of each document is spread over all topics, since EM never moves a count off zero.
_SPREAD = 0.2


def canonical_order(counts: Counts) -> Indices:
    """Return an order of the documents that depends on their contents alone.

    Only the last key, which breaks rare ties, depends on the order of the words.
    """
    totals = counts.sum(axis=0)
    scramble = np.random.default_rng(0).random(counts.shape[1])
    return np.lexsort((counts @ scramble, counts @ totals, counts.sum(axis=1)))


def rough_proportions(counts: Counts, size: int, rng: np.random.Generator) -> Floats:
    """Return proportions from the leading singular vectors, rotated to be sparse.

    That is Rohe and Zeng's vintage sparse PCA. Starts from k-means split the large topics and lose
    the small ones, and EM does not recover from that.
    """
    lengths = counts.sum(axis=1)
    totals = counts.sum(axis=0)
    scaled = _damping(lengths) @ counts @ _damping(totals)
    span = rng.standard_normal((len(lengths), size + _SPARE_VECTORS))
    for _ in range(_POWER_STEPS):
        span = np.linalg.qr(scaled @ (scaled.T @ span)).Q
    by_word = scaled.T @ span
    leading = span @ np.linalg.eigh(by_word.T @ by_word).eigenvectors[:, -size:]

    loadings = leading
    for _ in range(_VARIMAX_STEPS):
        squares = loadings**2
        left, _, right = np.linalg.svd(leading.T @ (loadings * (squares - squares.mean(axis=0))))
        loadings = leading @ (left @ right)
    signs = np.where((loadings**3).sum(axis=0) < 0, -1, 1)
    weights = np.maximum(signs * loadings, 1e-12) ** 2
    return (1 - _SPREAD) * weights / weights.sum(axis=1, keepdims=True) + _SPREAD / size


def _damping(sums: Floats) -> sparse.dia_array:
    """Even out the counts' noise, without inflating the shortest documents or rarest words."""
    return sparse.diags_array((sums + sums.mean()) ** -0.5)
