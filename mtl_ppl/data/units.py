"""The map between the data's units and the standard units in which everything is computed.

Standard units keep the arithmetic well conditioned for years, Unix times and huge responses,
and let one default prior suit any data. These classes use array operators only, so they work
on NumPy arrays and inside traced JAX code alike.
"""

from typing import Any, NamedTuple

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.table import Table, Terms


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
    def measure(cls, table: Table, terms: Terms, y: Floats | None, as_given: int = 0) -> "Units":
        """Centre and scale the columns, except the first `as_given`, and `y` if it is given.

        A column is centred only if an intercept can absorb the shift: a varying one for a
        varying column, and any for a common column or the response.
        """
        num_varying, num_terms = len(terms.varying), len(terms.names)
        has_intercept = terms.intercept is not None
        intercept_varies = terms.varying_intercept is not None
        weights = table.weights
        if table.row is not None:
            weights = np.bincount(table.row, minlength=len(table.design)).astype(float)
        used = slice(None) if weights.all() else weights > 0
        weights = weights[used] / weights.sum()

        centre, scale = np.zeros(num_terms), np.ones(num_terms)
        for index in range(as_given, num_terms):
            if index != terms.intercept:
                centred = intercept_varies if index < num_varying else has_intercept
                column = table.design[used, index]
                centre[index], scale[index] = _centre_and_scale(column, weights, centred)
                scale[index] = _two_valued_range(column, centred) or scale[index]
        level, unit = 0.0, 1.0
        if y is not None:
            shares = table.weights / table.weights.sum()
            level, unit = _centre_and_scale(y - table.offset, shares, has_intercept)
        pivot = np.array([index == terms.intercept for index in range(num_terms)], dtype=float)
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

    def standard_design(self, design: Floats) -> Floats:
        standard = design - self.coefficients.centre
        standard *= self.coefficients.gain / self.response
        return standard

    def predictor_to_data(self, standard: Any) -> Any:
        return self.coefficients.level + self.response * standard


def is_constant(column: Floats) -> bool:
    """Whether the values differ by no more than their own rounding."""
    low, high = column.min(), column.max()
    return bool(high - low <= 4 * np.spacing(max(abs(low), abs(high))))


def _centre_and_scale(column: Floats, shares: Floats, centred: bool) -> tuple[float, float]:
    if is_constant(column):
        return column[0] * centred, abs(column[0]) or 1.0
    centre = (shares * column).sum() if centred else 0.0
    deviation = column - centre
    peak = np.abs(deviation).max()  # dividing by it keeps the squares from overflowing
    return centre, peak * np.sqrt((shares * (deviation / peak) ** 2).sum())


def _two_valued_range(column: Floats, centred: bool) -> float | None:
    """A rare dummy has a tiny standard deviation, and scaling by that would inflate its prior."""
    low, high = column.min(), column.max()
    if is_constant(column) or not ((column == low) | (column == high)).all():
        return None
    return high - low if centred else max(high - low, abs(low), abs(high))
