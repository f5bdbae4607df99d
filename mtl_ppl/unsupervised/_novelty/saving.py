"""Leave out of a detector's file the clusters whose word counts are those of a document."""

import numpy as np
from scipy import sparse

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.table import Mask
from mtl_ppl.support.messages import counted, listing
from mtl_ppl.support.saving import FEWEST_ROWS, must_choose
from mtl_ppl.unsupervised._novelty.clusters import ClusterCounts

# A smaller count is the trace that a soft update leaves of a document from another cluster.
_LEAST_COUNT = 0.1


def counts_to_save(clusters: ClusterCounts, rows: bool | None) -> ClusterCounts:
    """Return the statistics that `Detector.save` writes, given its `rows`."""
    if rows:
        return clusters
    counts = sparse.csc_array(clusters.word_counts * clusters.scales)
    # Soft updates make the sizes fractional.
    is_small = np.rint(clusters.sizes) < FEWEST_ROWS
    exposed = (clusters.sizes > 0) & (is_small | _repeats_one_document(counts, clusters.sizes))
    if not exposed.any():
        return clusters
    if rows is None:
        raise must_choose(
            "A file would give documents away, because there are only one or two different ones "
            f"in {counted(exposed.sum(), 'cluster')} ({listing(np.flatnonzero(exposed))}).",
            "leave out those clusters, whose next stories then count as new",
        )
    kept = sparse.csr_array(counts * ~exposed)
    kept.eliminate_zeros()
    kept = _rounded(kept)
    return clusters._replace(
        sizes=clusters.sizes * ~exposed,
        lengths=kept.sum(axis=0),
        word_counts=kept,
        scales=np.ones(len(exposed)),
    )


def _repeats_one_document(counts: sparse.csc_array, sizes: Floats) -> Mask:
    """Mark the clusters that are copies of one document, by counts that have a common factor."""
    result = np.zeros(len(sizes), dtype=bool)
    for cluster, size in enumerate(sizes):
        own = counts.data[counts.indptr[cluster] : counts.indptr[cluster + 1]]
        if len(own := own[own >= _LEAST_COUNT]):
            factor = own.min()
            # Counts that are whole, or were rounded, have a small power of two as a factor anyway.
            is_telling = factor >= size or not _are_whole(np.log2(factor))
            result[cluster] = is_telling and _are_whole(own / factor)
    return result


def _rounded(counts: sparse.csr_array) -> sparse.csr_array:
    """Round weighted counts to powers of two. A document's weight would mark its words."""
    if _are_whole(counts.data):
        return counts
    result = counts.copy()
    result.data[result.data < _LEAST_COUNT] = 0
    result.eliminate_zeros()
    result.data = 2 ** np.rint(np.log2(result.data))
    return result


def _are_whole(values: Floats) -> bool:
    return np.allclose(values, np.rint(values), rtol=1e-9, atol=1e-6)
