"""Gaussian belief propagation between the rows and the coefficients of one layer.

It gives each coefficient's posterior variance, and the log determinant of the posterior precision.
Each entry of the design carries a message from its row to its coefficient, and one back. For a
small entry, both are nearly what all the others of that row or coefficient get, so an expansion to
first order replaces them. This is approximate message passing. A large entry, such as the single
one in an indicator's row, keeps its two messages.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from mtl_ppl.data.columns import Design, Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.table import Mask
from mtl_ppl.kernels.products import Products

_MAX_SWEEPS = 50
_TOLERANCE = 1e-4
# An entry is large if its square is over this share of the sum of its row's squared slopes.
_LARGE_SHARE = 1 / 21
# If that would leave more messages than this to keep, the share is the second one.
_MOST_MESSAGES = 2_000_000
_DOMINANT_SHARE = 0.4


class LargeEntries(NamedTuple):
    """The entries that keep their own messages. Each array has one value per entry."""

    observation: Indices
    coefficient: Indices  # a position in the flattened array of coefficients
    square: Floats


class Connections:
    """How observations and coefficients are linked, by the squares of the design's entries.

    Observation i links the design's `row[i]` to the vector of coefficients number `vector[i]`.
    """

    def __init__(
        self, squares: Design, slopes: Mask, row: Indices, vector: Indices, num_vectors: int
    ) -> None:
        large = _large_entries(squares, slopes, np.bincount(row, minlength=squares.shape[0]))
        by_observation = large[row].tocoo()
        observation, term = by_observation.coords
        self.large = LargeEntries(
            observation=observation.astype(np.intp),
            coefficient=vector[observation].astype(np.intp) * len(slopes) + term,
            square=by_observation.data,
        )
        small = squares - large
        self.squares = Products(squares, row, vector, num_vectors)
        self.small_squares = Products(small, row, vector, num_vectors)
        self.small_fourths = Products(small**2, row, vector, num_vectors)


def _large_entries(squares: Design, slopes: Mask, uses: Indices) -> sparse.csr_array:
    """Return the large entries of the squared design, whose rows are each used `uses` times.

    The intercept and the common terms have variances of their own, so their entries cannot be
    compared with the slopes'. They count as large if there is room.
    """
    totals = squares @ slopes.astype(float)
    if sparse.issparse(squares):
        entries = sparse.coo_array(squares)
    else:
        entries = sparse.coo_array(squares * (~slopes | (squares > _LARGE_SHARE * totals[:, None])))
    row, term = entries.coords
    chosen = ~slopes[term] | (entries.data > _LARGE_SHARE * totals[row])
    if uses[row[chosen]].sum() > _MOST_MESSAGES:
        chosen = slopes[term] & (entries.data > _DOMINANT_SHARE * totals[row])
    return sparse.csr_array((entries.data[chosen], (row[chosen], term[chosen])), squares.shape)


class Messages(NamedTuple):
    """The fixed point of the messages. W is a row's precision."""

    cavity_variance: Floats  # the variance of each row's predictor, without that row
    discounted: Floats  # each row's precision, W / (1 + W · cavity_variance)
    coef_precision: Floats  # what the rows add to each coefficient's prior precision
    to_rows: Floats  # what each large entry adds to its row's cavity variance
    log_det: float


def pass_messages(
    prior: Floats, precision: Floats, connections: Connections, last: Messages | None
) -> Messages:
    """Pass messages until they converge, starting from any that an earlier call returned.

    The terms in fourth powers are Onsager corrections. To first order, they remove from a small
    entry's message the part that its own recipient sent.
    """
    squares, fourths = connections.small_squares, connections.small_fourths
    large = connections.large
    cavity_variance = np.zeros(len(precision)) if last is None else last.cavity_variance
    to_rows = np.zeros(len(large.square)) if last is None else last.to_rows
    discounted = precision / (1 + precision * cavity_variance)
    row_precision = precision[large.observation]
    # If all the vectors share their variances, `prior` has one row.
    large_prior = prior.ravel()[large.coefficient % prior.size]
    variance = prior
    for sweep in range(_MAX_SWEEPS):
        from_others = np.maximum(cavity_variance[large.observation] - to_rows, 0.0)
        to_coefficients = large.square * row_precision / (1 + row_precision * from_others)
        of_small = squares.backward(discounted)
        of_large = np.bincount(large.coefficient, to_coefficients, of_small.size)
        of_large = of_large.reshape(of_small.shape)
        variance = variance if sweep else variance / (1 + prior * (of_small + of_large))
        reaction = fourths.backward(discounted**2)
        of_small += variance * reaction
        coef_precision = of_small + of_large
        variance = prior / (1 + prior * coef_precision)

        from_others = np.maximum(coef_precision.ravel()[large.coefficient] - to_coefficients, 0.0)
        large_variance = large_prior / (1 + large_prior * from_others)
        to_rows = large.square * large_variance
        cavity_variance = squares.forward(variance) + discounted * fourths.forward(variance**2)
        cavity_variance += np.bincount(large.observation, to_rows, len(precision))
        previous = discounted
        discounted = precision / (1 + precision * cavity_variance)
        if sweep and (np.abs(discounted - previous) <= _TOLERANCE * previous).all():
            break
    # The Bethe approximation: a term per row and per coefficient, less one per entry.
    log_det = np.log1p(precision * cavity_variance).sum() + np.log1p(prior * coef_precision).sum()
    log_det -= np.log1p(large_variance * to_coefficients).sum()
    log_det -= np.vdot(variance, of_small + variance * reaction / 2)
    return Messages(cavity_variance, discounted, coef_precision, to_rows, log_det)
