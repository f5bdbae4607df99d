"""Try to rebuild training rows from a file, as someone who has only the file would.

Each function returns candidate rows, which a test compares with the real ones.
"""

from itertools import chain

import numpy as np
from scipy import sparse, special

from mtl_ppl.storage import files


def dense(matrix):
    return matrix.toarray() if sparse.issparse(matrix) else np.asarray(matrix)


def count_found(rows, candidates, tolerance=1e-6):
    """Return how many of the rows are among the candidates."""
    gaps = np.abs(np.asarray(rows, float)[:, None] - candidates).max(axis=2)
    return int((np.nan_to_num(gaps, nan=np.inf).min(axis=1, initial=np.inf) < tolerance).sum())


def count_parallel(rows, candidates, cosine=0.99):
    """Return how many of the rows are, up to a factor, among the candidates."""
    rows, candidates = (
        x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-300)
        for x in (dense(rows), dense(candidates))
    )
    return int((np.abs(rows @ candidates.T).max(axis=1, initial=0) > cosine).sum())


def _summaries(document):
    """Return each task's Xᵀ[X, Z, y], in standard units."""
    posterior = document["posterior"]
    if posterior["kind"] != "penalised":
        gram = posterior["sufficient_statistics"]["gram"]
        return np.concatenate([gram["varying"][0], gram["with_common_and_response"][0]], axis=2)
    rows = posterior["observations"]
    x = dense(rows["design"])[rows["row"]]
    values = np.column_stack([x, rows["response"] - rows["offset"]])
    members = np.eye(rows["num_tasks"])[rows["task"]] * rows["weights"][:, None]
    return np.einsum("nk,nf,ng->kfg", members, x, values)


def from_summaries(path):
    """Return rows of inputs and response, from a fit whose first term is a varying intercept.

    These are the mean row of each task, of each level of a dummy within it, and of the rows that
    are missing from the total.
    """
    document = files.read_document(path)
    grams, units = _summaries(document), document["model"]["units"]
    unit, columns = units["response_scale"], units["coefficients"]
    scale = np.append(unit / columns["gain"], unit)
    centre = np.append(columns["column_centres"], columns["response_centre"])
    size = grams.shape[1]
    ones = grams[:, :1]
    dummies = scale[:size, None] * grams + centre[:size, None] * ones
    sums = np.concatenate([dummies, ones - dummies], axis=1).reshape(-1, len(scale))
    sums = sums[np.abs(sums[:, 0]) > 1e-9]
    total = ones[:, 0].sum(axis=0)
    return (np.vstack([sums / sums[:, :1], total, -total]) * scale + centre)[:, 1:]


def _nodes(node, key):
    """Yield everything in a document that is under this key."""
    if isinstance(node, dict):
        for name, item in node.items():
            yield from [item] if name == key else _nodes(item, key)
    elif isinstance(node, list | tuple):
        for item in node:
            yield from _nodes(item, key)


def from_wide(path):
    """Return rows of slopes, up to a factor, from a fit of sparse data with an intercept.

    These are each task's coefficients, and the rows of XᵀX for every stored design, task by task
    and in all. The row of XᵀX for a word that one document has is that document.
    """
    posterior = files.read_document(path)["posterior"]
    found = [*_nodes(posterior, "deviation_means"), *_nodes(posterior, "coefficients")]
    for covariance in [
        *_nodes(posterior, "covariance"),
        *chain.from_iterable(_nodes(posterior, "covariances")),
    ]:
        if isinstance(covariance, dict) and covariance["kind"] == "n by n":
            design = dense(covariance["columns"]["rows"]["design"])
            parts = [design[task["rows"]] for task in covariance["tasks"].values()]
            found += [design, *(part.T @ part for part in [design, *parts])]
    found += [dense(design) for design in _nodes(posterior, "design")]
    return np.vstack(found)[:, 1:]


def from_kernels(path):
    """Return every point that a kernel's features hold, in the data's units."""
    features = files.read_document(path)["data"]["features"]
    smooth = [kernel for kernel in features["kernels"] if kernel["kind"] == "rbf"]
    landmarks = [x["landmarks"] * x["lengthscale"] + x["centre"] for x in smooth]
    return np.vstack([features["example_inputs"], *landmarks])


def rare_words_by_document(path, words):
    """Return the likeliest document of each of these words, which LDA has seen once, or None.

    A word's expected counts over the topics are in proportion to the topics' probabilities of it,
    times its document's weights on the topics.
    """
    document = files.read_document(path)
    estimate = document["posterior"]["estimate"]
    if not len(estimate["documents"]):
        return None
    shapes = estimate["topic_concentrations"]
    smoothing = shapes.min()
    ratios = (shapes - smoothing)[:, words] / (shapes / shapes.sum(axis=1, keepdims=True))[:, words]
    concentration = np.exp(estimate["shared"]["log_concentration"])
    weights = np.exp(special.digamma(estimate["documents"] + concentration))
    ratios, weights = (x / x.sum(axis=1, keepdims=True) for x in (ratios.T, weights))
    nearest = np.abs(ratios[:, None] - weights).sum(axis=2).argmin(axis=1)
    return document["fitted_documents"][nearest]


def from_topics(path):
    """Return each topic's expected word counts."""
    shapes = files.read_document(path)["posterior"]["estimate"]["topic_concentrations"]
    return shapes - shapes.min()


def from_detector(path):
    """Return each cluster's word counts, and those of its words that are only faint traces."""
    clusters = files.read_document(path)["clusters"]
    counts = dense(clusters["word_counts"] * clusters["count_scales"]).T
    return np.vstack([counts, counts * (counts < 0.1)])
