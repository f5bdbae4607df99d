"""The multinomial likelihood of word counts: as a NumPyro site, and on sparse counts."""

import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Float
from scipy import sparse
from scipy.special import gammaln

from mtl_ppl.data.columns import Floats, as_dense
from mtl_ppl.support.limits import require_memory
from mtl_ppl.support.messages import counted
from mtl_ppl.unsupervised._counts import Counts

# So many values are gathered at once, which is few enough to stay in a core's cache.
_VALUES_AT_ONCE = 32_768


def require_room_for_model(num_documents: int, num_words: int) -> None:
    """Refuse a NumPyro model whose dense counts would not fit in memory."""
    require_memory(
        10 * num_documents * num_words,
        f"The NumPyro model of {counted(num_documents, 'document')} and {num_words:,} words",
        "It holds dense counts. Pass fewer documents or words.",
    )


def sample_counts(
    counts: Counts, probabilities: Float[Array, "documents words"], observed: bool
) -> None:
    """Sample the site `counts`, for documents as long as these."""
    dense = as_dense(counts).astype(int)
    lengths = dense.sum(axis=1)
    distribution = dist.Multinomial(
        lengths, probabilities, total_count_max=int(lengths.max(initial=0))
    )
    numpyro.sample("counts", distribution, obs=dense if observed else None)


def log_orderings(counts: Counts) -> Floats:
    """Return each document's log multinomial coefficient."""
    return gammaln(counts.sum(axis=1) + 1) - with_values(counts, gammaln(counts.data + 1)).sum(1)


def mixed(counts: Counts, weights: Floats, topics: Floats) -> Floats:
    """Return Σₖ weights[d, k] · topics[v, k] at each stored count (d, v)."""
    rows = np.arange(counts.shape[0]).repeat(np.diff(counts.indptr))
    result = np.empty(counts.nnz)
    step = max(1, _VALUES_AT_ONCE // topics.shape[1])
    for start in range(0, counts.nnz, step):
        entries = slice(start, start + step)
        of_documents = weights.take(rows[entries], axis=0)
        of_words = topics.take(counts.indices[entries], axis=0)
        np.einsum("ik,ik->i", of_documents, of_words, out=result[entries])
    return result


def with_values(counts: Counts, values: Floats) -> Counts:
    """Return a matrix that has these values where the counts have their stored entries."""
    return sparse.csr_array((values, counts.indices, counts.indptr), counts.shape)
