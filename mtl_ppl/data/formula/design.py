"""Build the design matrix from learned variables."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from scipy import sparse

from mtl_ppl.data import columns as data_columns
from mtl_ppl.data.columns import MAX_DENSE_VALUES, Floats
from mtl_ppl.data.formula.expressions import Columns
from mtl_ppl.data.formula.values import Basis, Numbers, Value
from mtl_ppl.data.formula.variables import Variable, not_finite_error

# The matrix is filled in batches of this size, so that building it takes little more than itself.
_VALUES_AT_ONCE = 1 << 20
# A larger matrix that is mostly dummies is kept sparse, if it is only used for predicting.
_LARGEST_DENSE_PREDICTION = 1 << 23

# Gives some rows of one part's columns.
_Source = Callable[[slice], Floats]


@dataclass(frozen=True)
class Part:
    """A variable's columns. A `reduced` factor has its contrasts, and not a dummy per level."""

    variable: int
    reduced: bool


@dataclass(frozen=True)
class Block:
    """The products of some parts' columns, with the first varying fastest, and where they go.

    The intercept has no parts.
    """

    parts: tuple[Part, ...]
    places: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Design:
    variables: tuple[Variable, ...]
    blocks: tuple[Block, ...]

    def matrix(
        self, columns: Columns, num_rows: int, names: Sequence[Hashable], may_be_sparse: bool
    ) -> data_columns.Design:
        """Return the matrix of these complete rows. `names` are those of its columns."""
        if num_rows == 0:
            return np.empty((0, len(names)))
        is_mostly_dummies = len(names) > 4 * len(self.blocks) and self._has_factors
        if is_mostly_dummies and not may_be_sparse:
            require_room("The formula", len(names), num_rows)
        values = [variable.evaluate(columns) for variable in self.variables]
        sources = {
            part: _source(self.variables[part.variable], values[part.variable], part.reduced)
            for part in {part for block in self.blocks for part in block.parts}
        }
        for variable, value in zip(self.variables, values, strict=True):
            if len(variable.levels or ()) == 1:  # it may have no column, but can have a new level
                variable.codes(variable.labels(value))
        if (
            may_be_sparse
            and is_mostly_dummies
            and num_rows * len(names) > _LARGEST_DENSE_PREDICTION
        ):
            batches = _batches(range(num_rows), len(names))
            pieces = (sparse.csr_array(self._dense(sources, rows, names)) for rows in batches)
            return sparse.vstack(list(pieces), format="csr")
        return self._dense(sources, range(num_rows), names)

    @property
    def _has_factors(self) -> bool:
        return any(variable.levels for variable in self.variables)

    def _dense(
        self, sources: dict[Part, _Source], rows: range, names: Sequence[Hashable]
    ) -> Floats:
        matrix = np.empty((len(rows), len(names)), order="F")
        for block in self.blocks:
            for batch in _batches(rows, len(block.places)):
                factors = [sources[part](slice(batch.start, batch.stop)) for part in block.parts]
                values = reduce(_products, factors) if factors else np.ones((1, 1))
                if not (is_finite := np.isfinite(values).all(axis=0)).all():
                    wrong = np.array(block.places)[~is_finite]
                    raise not_finite_error([str(names[place]) for place in wrong])
                matrix[batch.start - rows.start : batch.stop - rows.start, block.places] = values
        return matrix


def _batches(rows: range, width: int) -> list[range]:
    step = max(1, _VALUES_AT_ONCE // width)
    return [rows[start : start + step] for start in range(0, len(rows), step)]


def _products(left: Floats, right: Floats) -> Floats:
    with np.errstate(all="ignore"):
        return (right[:, :, None] * left[:, None, :]).reshape(len(left), -1)


def _source(variable: Variable, value: Value, reduced: bool) -> _Source:
    if variable.levels is not None:
        labels = variable.labels(value)
        codes = variable.codes(labels)
        coding = labels.contrast.matrix(variable.levels, reduced)
        return lambda rows: coding[codes[rows]].toarray()
    if isinstance(value, Numbers):
        return value.values[:, None].__getitem__
    if isinstance(value, Basis):
        return value.values[:, int(reduced) :].__getitem__
    raise ValueError(f"{variable.name!r} gave numbers in the training data, and does not here.")


def require_room(subject: str, width: int, num_rows: int) -> None:
    """Raise if this many dummy columns would exhaust memory."""
    if width * num_rows > MAX_DENSE_VALUES:
        raise ValueError(
            f"{subject} would become {width:,} dummy columns of {num_rows:,} rows, and the limit "
            f"is {MAX_DENSE_VALUES:,} values. Convert the largest factor to numbers, merge its "
            "levels, or make it the task."
        )
