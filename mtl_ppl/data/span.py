"""The exact linear relations among a design's columns, and the rows that break them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import sparse

from mtl_ppl.data.columns import Design, Floats, as_dense
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.table import Mask, Terms
from mtl_ppl.runtime.processes import ProcessGroup

# Columns are related if their correlations have an eigenvalue below this.
_NULL = 1e-12
# A row breaks a relation if it misses by this many times the training rows' root mean square.
_MISS = 30.0
# A column takes no part in a relation if its share of the unit vector is below this.
_NO_PART = 1e-6
# The share of a move that an interaction takes, relative to a term with one variable fewer.
_INTERACTION_SHARE = 1e4
# A value is far if it is this many standard deviations from the centre, and has to move as many.
_FAR = 5.0
# The scale of a constant column, as a share of its value.
_CONSTANT_SCALE = 1e-3
# A span keeps its centre to this many standard deviations.
_CENTRE_STEP = 0.25
_ROWS_FOR_ORIGIN = 101
_VALUES_AT_ONCE = 1 << 21
# Products are quicker in sparse form if fewer than this share of the values are not zero.
_SPARSE = 0.03


class Columns(NamedTuple):
    """Some columns of a design, shifted and scaled so that their products are accurate.

    Each is measured from its median on a few rows, which leaves a sparse column sparse.
    """

    design: Design
    places: Indices
    origin: Floats
    unit: Floats
    constant: Mask  # those that add up to 1. If there are none, no column is shifted.

    @classmethod
    def of(
        cls, design: Design, rows: Indices, places: Indices, terms: Terms, processes: ProcessGroup
    ) -> "Columns":
        constant = np.isin(places, terms.constant) & np.isin(terms.constant, places).all()
        few = processes.join(as_dense(design[sample_of(rows, _ROWS_FOR_ORIGIN)][:, places]))
        origin = np.sort(few, axis=0)[len(few) // 2] * (constant.any() & ~constant)
        unit = np.abs(few - origin).max(axis=0)
        unit = np.where(unit > 0, unit, np.abs(origin) + (origin == 0))
        return cls(design, places, origin, unit, constant)

    def batches(self, rows: Indices) -> Iterator[Design]:
        """Yield the values in these rows, a bounded number at a time."""
        step = max(1, _VALUES_AT_ONCE // len(self.places))
        for start in range(0, max(len(rows), 1), step):
            values = as_dense(self.design[rows[start : start + step]][:, self.places])
            values = (values - self.origin) / self.unit
            is_sparse = np.count_nonzero(values) < _SPARSE * values.size
            yield sparse.csr_array(values) if is_sparse else values


def sample_of(rows: Indices, number: int) -> Indices:
    """Return at most this many of the rows, chosen at random but the same on every call."""
    if len(rows) <= number:
        return rows
    return np.sort(np.random.default_rng(0).choice(rows, number, replace=False, shuffle=False))


def enough_rows(num_columns: int) -> int:
    """Return the size of a sample that usually shows that the columns are well determined."""
    return 200 + 20 * num_columns


class NullSpace(NamedTuple):
    """The combinations of some columns that are zero in every row."""

    basis: Float[np.ndarray, "columns relations"]  # orthonormal, for columns divided by `scale`
    scale: Floats
    residual: float  # the largest root mean square of such a combination

    @classmethod
    def of(cls, products: Float[np.ndarray, "columns columns"]) -> "NullSpace":
        """Find them from the means of the columns' products."""
        scale = np.sqrt(np.diagonal(products))
        scale = np.where(scale > 0, scale, 1.0)
        correlations = products / scale / scale[:, None]
        try:  # This takes a fraction of the time of finding the eigenvalues.
            np.linalg.cholesky(correlations - _NULL * np.eye(len(scale)))
        except np.linalg.LinAlgError:
            sizes, directions = np.linalg.eigh(correlations)
            is_null = sizes < _NULL
            largest = sizes[is_null].max(initial=np.finfo(float).eps)
            return cls(directions[:, is_null], scale, float(np.sqrt(largest)))
        return cls(np.zeros((len(scale), 0)), scale, 0.0)

    @property
    def tolerance(self) -> float:
        """The most by which a row may miss the relations, and still count as keeping them."""
        return _MISS * self.residual


@dataclass(frozen=True, eq=False)
class Span:
    """The relations that some rows all keep: (x[places] - centre) / scale @ relations = 0."""

    places: Indices  # of the columns that take part
    centre: Floats
    scale: Floats
    relations: Float[np.ndarray, "places relations"]
    tolerance: float

    @classmethod
    def of(
        cls, design: Design, rows: Indices, places: Indices, terms: Terms, processes: ProcessGroup
    ) -> "Span | None":
        """Return the span of these rows in these columns, or None if it holds every row."""
        if not len(places):
            return None
        columns = Columns.of(design, rows, places, terms, processes)
        sample = sample_of(rows, enough_rows(len(places)))
        span = cls._of_columns(columns, sample, processes)
        if span is None or not processes.sum(len(rows) - len(sample)):
            return span
        return cls._of_columns(columns, rows, processes)

    @classmethod
    def _of_columns(cls, columns: Columns, rows: Indices, processes: ProcessGroup) -> "Span | None":
        size = len(columns.places)
        products, sums = np.zeros((size, size)), np.zeros(size)
        for values in columns.batches(rows):
            products += as_dense(values.T @ values)
            sums += values.sum(axis=0)
        products, sums, count = processes.sum((products, sums, len(rows)))
        mean = sums / count * columns.constant.any()
        products /= count
        products -= np.outer(mean, mean)
        centre = columns.origin + columns.unit * mean
        is_constant = np.diagonal(products) <= (4 * np.spacing(centre) / columns.unit) ** 2
        products[is_constant], products[:, is_constant] = 0.0, 0.0

        # Every row keeps the relation that the constant's columns add up to 1. Leaving one of them
        # out of the search hides it.
        searched = np.ones(size, dtype=bool)
        if columns.constant.any():
            searched[np.where(columns.constant, centre, -1.0).argmax()] = False
        null = NullSpace.of(products[np.ix_(searched, searched)])
        takes_part = np.linalg.norm(null.basis, axis=1) > _NO_PART
        if not takes_part.any():
            return None
        chosen = np.flatnonzero(searched)[takes_part]
        scale = np.where(
            is_constant[chosen],
            _CONSTANT_SCALE * np.abs(centre[chosen]) + (centre[chosen] == 0),
            null.scale[takes_part] * columns.unit[chosen],
        )
        span = cls(
            columns.places[chosen], centre[chosen], scale, null.basis[takes_part], null.tolerance
        )
        return span._coarsened()

    def _coarsened(self) -> "Span":
        """Return the same relations, with a centre and scales that are only roughly the rows'.

        A file has other means and scales too, and exact differences would show single rows.
        """
        scale = np.exp2(np.round(np.log2(self.scale)), dtype=np.float64)
        relations, _ = np.linalg.qr(self.relations * (scale / self.scale)[:, None])
        rough = np.round(self.centre / scale / _CENTRE_STEP) * _CENTRE_STEP
        centre = scale * (rough - relations @ ((rough - self.centre / scale) @ relations))
        tolerance = 2.0 ** np.ceil(np.log2(self.tolerance))
        return Span(self.places, centre, scale, relations, float(tolerance))

    def moves(self, design: Design, terms: Terms) -> sparse.csr_array:
        """Return what to add to the design to bring every row into the span.

        Each move is the shortest in standard units, except that interactions take nearly all of it
        if they can. So an empty cell is predicted from its main effects. A far value first goes to
        its column's centre, since a column that hardly varied would drag the others far out too.
        """
        orders = np.array([str(terms.names[place]).count(":") for place in self.places])
        shares = _INTERACTION_SHARE ** np.maximum(orders - orders.max(), -2)
        weighted = self.relations.T * shares
        correction = np.linalg.solve(weighted @ self.relations, weighted)

        step = max(1, _VALUES_AT_ONCE // len(self.places))
        batches = []
        for start in range(0, max(design.shape[0], 1), step):
            values = as_dense(design[start : start + step][:, self.places])
            standard = (values - self.centre) / self.scale
            misses = standard @ self.relations
            misses[np.linalg.norm(misses, axis=1) <= self.tolerance] = 0.0
            is_far = (np.abs(standard) > _FAR) & (np.abs(misses @ correction) > _FAR)
            inward = -standard * is_far
            moves = inward - (misses + inward @ self.relations) @ correction
            batches.append(sparse.csr_array(moves * self.scale))
        return sparse.vstack(batches, format="csr") @ self._placing(terms.constant, design.shape[1])

    def _placing(self, constant: Sequence[int], width: int) -> sparse.csr_array:
        """Return the matrix that carries a move of `places` to all the design's columns.

        The constant's other columns make up for any move of its own, so that they still add to 1.
        """
        placing = sparse.lil_array((len(self.places), width))
        placing[np.arange(len(self.places)), self.places] = 1.0
        moved, others = np.isin(self.places, constant), np.setdiff1d(constant, self.places)
        if moved.any() and len(others):
            placing[np.ix_(np.flatnonzero(moved), others)] = -1 / len(others)
        return placing.tocsr()
