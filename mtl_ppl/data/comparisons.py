"""A choice as a few linear predictors, from which its alternatives' utilities follow.

Only differences between utilities matter. So each alternative is compared with one reference, and
the differences are offset + loadings · η. A set of J alternatives has J - 1 predictors η, or as
many as there are terms if those are fewer.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from mtl_ppl.data.alternatives import ABSENT
from mtl_ppl.data.columns import Floats, as_dense
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.table import Table
from mtl_ppl.data.units import Units

_VALUES_AT_ONCE = 1 << 22
# Large sets are cut into pieces only if that saves this factor of work, since joining them is slow.
_LEAST_SAVING = 2.0


class Comparisons(NamedTuple):
    """Some choice sets of one size, in standard units."""

    observations: Indices
    members: Int[np.ndarray, "sets alternatives"]  # their rows of the design, the reference first
    design: Float[np.ndarray, "sets predictors terms"]
    loadings: Float[np.ndarray, "sets rivals predictors"]
    offset: Float[np.ndarray, "sets rivals"]


class Rivals(NamedTuple):
    """The alternatives that were not chosen, in the layout of `ChunkedRows`.

    A set with more rivals than a piece holds takes several pieces in a row, which all have its
    predictors. So one large set does not enlarge the others.
    """

    loadings: Float[Any, "chunks pieces rivals predictors"]
    offset: Float[Any, "chunks pieces rivals"]  # `ABSENT` where a piece is not full
    continues: Float[Any, "chunks pieces"] | None  # 1 after a set's first piece; None if none is


def comparisons_of(
    table: Table, units: Units, reference: Indices | None = None, values_each: int = 0
) -> Iterator[Comparisons]:
    """Yield all the table's sets, a bounded number at a time.

    Args:
        table: One with alternatives.
        units: The model's.
        reference: Its position in each set. By default it is the first by rank.
        values_each: How many values the caller will hold for each alternative.
    """
    alternatives, width = table.alternatives, table.design.shape[1]
    assert alternatives is not None
    starts = alternatives.starts
    for size in np.unique(alternatives.sizes):
        sets = np.flatnonzero(alternatives.sizes == size)
        step = max(1, _VALUES_AT_ONCE // (size * (width + values_each)))
        for own in np.split(sets, range(step, len(sets), step)):
            members = starts[own, None] + np.arange(size)
            rank = alternatives.rank[members]
            if reference is not None:
                rank[np.arange(len(own)), reference[own]] = -1
            order = np.lexsort((alternatives.offset[members], rank))
            members = np.take_along_axis(members, order, axis=1)
            rows = as_dense(units.standard_design(table.design[members.ravel()]))
            rows, offset = rows.reshape(len(own), size, width), alternatives.offset[members]
            design, loadings = _factorised(rows[:, 1:] - rows[:, :1])
            yield Comparisons(own, members, design, loadings, offset[:, 1:] - offset[:, :1])


def _factorised(differences: Floats) -> tuple[Floats, Floats]:
    """Return the design and the loadings. These have orthogonal columns, and no row over 1 long."""
    num_sets, num_rivals, width = differences.shape
    if num_rivals <= width:
        return differences, np.broadcast_to(np.eye(num_rivals), (num_sets, num_rivals, num_rivals))
    loadings, design = np.linalg.qr(differences)
    longest = np.linalg.norm(loadings, axis=2).max(axis=1)[:, None, None]
    return design * longest, loadings / longest


class Pieces(NamedTuple):
    """A table's choices, each compared with its chosen alternative, in pieces of one shape."""

    observation: Indices
    design: Float[np.ndarray, "pieces predictors terms"]
    rivals: Rivals  # with no axis of chunks

    @classmethod
    def of(cls, table: Table, chosen: Indices, units: Units) -> "Pieces":
        """A set of one alternative says nothing, and has no piece."""
        assert table.alternatives is not None
        width, num_rivals = table.design.shape[1], table.alternatives.sizes - 1
        # The folds of a table have the shapes of the whole.
        in_whole = ((table.whole and table.whole.alternatives) or table.alternatives).sizes - 1
        num_predictors = max(min(in_whole.max(), width), 1)
        size = _piece_size(in_whole, num_predictors)
        counts = -(-num_rivals // size)
        observation, first = np.repeat(np.arange(len(counts)), counts), counts.cumsum() - counts

        design = np.zeros((len(observation), num_predictors, width))
        loadings = np.zeros((len(observation) * size, num_predictors))
        offset = np.full(len(observation) * size, ABSENT)
        for own in comparisons_of(table, units, chosen):
            _, rivals, predictors = own.loadings.shape
            start = first[own.observations, None]
            design[start + np.arange(-(-rivals // size)), :predictors] = own.design[:, None]
            loadings[size * start + np.arange(rivals), :predictors] = own.loadings
            offset[size * start + np.arange(rivals)] = own.offset
        continues = None
        if in_whole.max() > size:
            continues = (np.diff(observation, prepend=-1) == 0).astype(float)
        loadings = loadings.reshape(-1, size, num_predictors)
        return cls(observation, design, Rivals(loadings, offset.reshape(-1, size), continues))


def num_pieces(table: Table, size: int) -> int:
    """Return how many pieces of this size the table's observations take."""
    if table.alternatives is None:
        return len(table.task)
    return int((-(-(table.alternatives.sizes - 1) // size)).sum())


def _piece_size(num_rivals: Indices, num_predictors: int) -> int:
    sizes, counts = np.unique(np.maximum(num_rivals, 1), return_counts=True)
    work = (-(-sizes // sizes[:, None]) @ counts) * (sizes + num_predictors)
    return int(sizes[work.argmin() if _LEAST_SAVING * work.min() < work[-1] else -1])
