"""The map between the data's units and the standard units in which everything is computed.

Standard units keep the arithmetic well conditioned for years, Unix times and huge responses,
and let one default prior suit any data. These classes use array operators only, so they work
on NumPy arrays and inside traced JAX code alike.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from mtl_ppl.data.columns import Design, Floats, as_dense
from mtl_ppl.data.table import Table, Terms
from mtl_ppl.runtime.processes import ProcessGroup
from mtl_ppl.runtime.threads import in_threads

_CELLS_AT_ONCE = 1 << 17


class CoefficientMap(NamedTuple):
    """Takes coefficients (last axis) from standard units to the data's.

    Each is multiplied by its `gain`. The intercept, marked by the one-hot `pivot`, then gains
    `level` and loses what centring the columns at `centre` had moved into it.
    """

    gain: Any
    centre: Any
    pivot: Any
    level: Any

    def to_data(self, standard: Any) -> Any:
        scaled = standard * self.gain
        return scaled + self._correction(scaled)

    def to_standard(self, coefficients: Any) -> Any:
        return (coefficients - self._correction(coefficients)) / self.gain

    def _correction(self, coefficients: Any) -> Any:
        return self.pivot * (self.level - coefficients @ self.centre)[..., None]

    @property
    def matrix(self) -> Any:
        """The Jacobian of `to_data`."""
        return (np.eye(len(self.gain)) - self.pivot[:, None] * self.centre) * self.gain

    @property
    def inverse_matrix(self) -> Any:
        return (np.eye(len(self.gain)) + self.pivot[:, None] * self.centre) / self.gain[:, None]

    def differences(self, per: Any = 1.0) -> "CoefficientMap":
        """Return the map of differences between coefficients, divided by `per`."""
        return self._replace(gain=self.gain / per, level=0 * self.level)

    def part(self, columns: slice) -> "CoefficientMap":
        gain, centre, pivot, level = self
        return CoefficientMap(gain[columns], centre[columns], pivot[columns], level)


class Units(NamedTuple):
    """The map of all coefficients, varying then common, and the response's unit."""

    coefficients: CoefficientMap
    response: Any

    @classmethod
    def identity(cls, num_terms: int) -> "Units":
        zeros = np.zeros(num_terms)
        return cls(CoefficientMap(zeros + 1, zeros, zeros, np.float64(0)), np.float64(1))

    @classmethod
    def measure(
        cls, table: Table, terms: Terms, y: Floats | None, processes: ProcessGroup = ProcessGroup()
    ) -> "Units":
        """Centre and scale the columns, except sparse or mapped varying ones, and any `y`.

        A column is centred only if an intercept can absorb the shift: a varying one for a
        varying column, and any for a common column or the response.
        """
        num_varying, num_terms = len(terms.varying), len(terms.names)
        has_intercept = terms.intercept is not None
        intercept_varies = terms.varying_intercept is not None
        weights = table.weights
        if table.row is not None:
            weights = np.bincount(table.row, minlength=table.design.shape[0]).astype(float)
        used = slice(None) if weights.all() else weights > 0
        weights = weights[used] / processes.sum(weights.sum())

        centre, scale = np.zeros(num_terms), np.ones(num_terms)
        centred = np.where(np.arange(num_terms) < num_varying, intercept_varies, has_intercept)
        own = slice(num_varying if terms.mapped or sparse.issparse(table.design) else 0, None)
        columns = as_dense(table.design[:, own])[used]
        centre[own], scale[own] = centre_and_scale(columns, weights, centred[own], processes)
        pivot = (np.arange(num_terms) == terms.intercept).astype(float)
        centre[pivot > 0], scale[pivot > 0] = 0.0, 1.0
        level, unit = 0.0, 1.0
        if y is not None:
            shares = table.weights / processes.sum(table.weights.sum())
            response = (y - table.offset)[:, None]
            (level,), (unit,), _ = _measure(response, shares, has_intercept, processes)
        return cls(CoefficientMap(unit / scale, centre, pivot, np.float64(level)), np.float64(unit))

    def common(self, num_varying: int) -> CoefficientMap:
        """Return the map of the common coefficients."""
        return self.coefficients.part(slice(num_varying, None))

    def varying(self, common: Any) -> CoefficientMap:
        """Return the map of a task's coefficients, given the common ones in standard units."""
        gain, centre, _, level = self.coefficients
        split = len(gain) - common.shape[-1]
        moved = (common * gain[split:]) @ centre[split:]
        return self.coefficients.part(slice(split))._replace(level=level - moved)

    def standard_design(self, design: Design) -> Design:
        gain, centre = self.coefficients.gain / self.response, self.coefficients.centre
        if sparse.issparse(design):
            # Only common columns are centred, so only they fill in.
            centres = sparse.csr_array(np.ones((design.shape[0], 1))) @ sparse.csr_array([centre])
            return (design - centres) @ sparse.diags_array(gain, format="csr")
        standard = design - centre
        standard *= gain
        return standard

    def predictor_to_data(self, standard: Any) -> Any:
        return self.coefficients.level + self.response * standard


def is_constant(columns: Floats) -> Any:
    """Whether each column's values differ by no more than their own rounding."""
    return _coincide(columns.min(axis=0), columns.max(axis=0))


def _coincide(low: Floats, high: Floats) -> Any:
    return high - low <= 4 * np.spacing(np.maximum(np.abs(low), np.abs(high)))


def centre_and_scale(
    columns: Floats, shares: Floats, centred: Any, processes: ProcessGroup = ProcessGroup()
) -> tuple[Floats, Floats]:
    """Return what takes each column to standard units, given its rows' shares of the data.

    A rare dummy has a tiny standard deviation, and scaling by that would inflate its prior. So a
    column with two values is scaled by their range.
    """
    centre, spread, two_valued = _measure(columns, shares, centred, processes)
    return centre, np.where(two_valued > 0, two_valued, spread)


def _measure(
    columns: Floats, shares: Floats, centred: Any, processes: ProcessGroup
) -> tuple[Floats, Floats, Floats]:
    """Return each column's centre, its spread, and its range if it has two values or else 0."""
    step = max(1, _CELLS_AT_ONCE // max(columns.shape[1], 1))
    pieces = [slice(start, start + step) for start in range(0, len(columns), step)]

    def located(rows: slice) -> list[Floats]:
        part = np.asfortranarray(columns[rows]) if step > columns.shape[1] else columns[rows]
        return [part.min(axis=0), part.max(axis=0), np.einsum("n,nf->f", shares[rows], part)]

    def combined(each: Any) -> Floats:
        return np.array([each[:, 0].min(axis=0), each[:, 1].max(axis=0), each[:, 2].sum(axis=0)])

    low, high, mean = combined(processes.gather(combined(np.array(in_threads(located, pieces)))))
    constant = _coincide(low, high)
    centre = np.where(constant, low, mean) * centred
    # Dividing by the peak keeps the squares from overflowing.
    peak = np.where(constant, np.abs(low) + (low == 0), np.maximum(high - centre, centre - low))

    def scattered(rows: slice) -> list[Floats]:
        part = columns[rows]
        deviation = (part - centre) / peak
        others = ((part != low) & (part != high)).any(axis=0)
        return [np.einsum("n,nf,nf->f", shares[rows], deviation, deviation), others]

    squares, others = processes.sum(np.sum(in_threads(scattered, pieces), axis=0))
    size = np.where(centred, high - low, np.max([high - low, np.abs(low), np.abs(high)], axis=0))
    spread = peak * np.where(constant, 1.0, np.sqrt(squares))
    return centre, spread, np.where((others == 0) & ~constant, size, 0.0)
