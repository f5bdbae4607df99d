"""The map between the data's units and the standard units in which everything is computed.

Standard units keep the arithmetic well conditioned for years, Unix times and huge responses,
and let one default prior suit any data. These classes use array operators only, so they work
on NumPy arrays and inside traced JAX code alike.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import sparse

from mtl_ppl.data.columns import Design, Floats, as_dense
from mtl_ppl.data.table import Mask, Table, Terms
from mtl_ppl.data.weights import for_measuring
from mtl_ppl.runtime.processes import ProcessGroup
from mtl_ppl.runtime.threads import in_threads
from mtl_ppl.support.types import AnyArray, ArrayT

_VALUES_AT_ONCE = 1 << 17


class Centring(NamedTuple):
    """The centres of some columns, and the terms that absorb them."""

    centre: Float[Any, " terms"]
    pivot: Float[Any, " terms"]  # 1 at columns that add up to 1, and 0 elsewhere


class CoefficientMap(NamedTuple):
    """The affine map of coefficients (last axis) from standard units to the data's units.

    Each coefficient is multiplied by its `gain`. The intercept then has the response's `level`
    added, and `coefficients @ centre` subtracted, which undoes the centring of the columns. In
    `y ~ 0 + f`, the columns of `f` together take the intercept's place.
    """

    # The fields are traced inside compiled code, and NumPy arrays or scalars elsewhere.
    gain: Float[Any, " terms"]  # the response's scale over the column's
    centre: Float[Any, " terms"]  # of each column
    pivot: Float[Any, " terms"]  # 1 at the intercept and 0 elsewhere
    level: Float[Any, ""]  # the centre of the response
    # An intercept that is only in the bar absorbs the varying columns' centres, and nothing else.
    bar: Centring | None = None

    def to_data(self, standard: ArrayT) -> ArrayT:
        scaled = standard * self.gain
        return scaled + self._correction(scaled)

    def to_standard(self, coefficients: ArrayT) -> ArrayT:
        return (coefficients - self._correction(coefficients)) / self.gain

    def to_population(self, standard: ArrayT) -> ArrayT:
        """Convert the average varying coefficients, followed by the common ones.

        An intercept that is only in the bar is not shown among them. Under some priors the fitted
        tasks' average of it is not zero, so that is added to the terms that stand in its place.
        """
        coefficients = self.to_data(standard)
        if self.bar is None:
            return coefficients
        average = coefficients @ self.bar.pivot / self.bar.pivot.sum()
        return coefficients + self.pivot * average[..., None]

    def _correction(self, coefficients: ArrayT) -> ArrayT:
        """Return what centring adds to the intercept, with zeros for the other terms."""
        correction = self.pivot * (self.level - coefficients @ self.centre)[..., None]
        if self.bar is None:
            return correction
        return correction - self.bar.pivot * (coefficients @ self.bar.centre)[..., None]

    @property
    def column_centres(self) -> Float[Any, " terms"]:
        """What is subtracted from each column."""
        return self.centre if self.bar is None else self.centre + self.bar.centre

    @property
    def _absorbed(self) -> Float[Any, "terms terms"]:
        """The centre of each column (second axis) that each term absorbs."""
        absorbed = self.pivot[:, None] * self.centre
        if self.bar is None:
            return absorbed
        return absorbed + self.bar.pivot[:, None] * self.bar.centre

    @property
    def matrix(self) -> Float[Any, "terms terms"]:
        """The Jacobian of `to_data`."""
        return (np.eye(len(self.gain)) - self._absorbed) * self.gain

    @property
    def inverse_matrix(self) -> Float[Any, "terms terms"]:
        """The Jacobian of `to_standard`."""
        return (np.eye(len(self.gain)) + self._absorbed) / self.gain[:, None]

    def differences(self, per: AnyArray | float = 1.0) -> "CoefficientMap":
        """Return the map of differences between coefficients, divided by `per`."""
        return self._replace(gain=self.gain / per, level=0 * self.level)

    def part(self, columns: slice) -> "CoefficientMap":
        """Return the map of these coefficients alone."""
        return self._replace(
            gain=self.gain[columns],
            centre=self.centre[columns],
            pivot=self.pivot[columns],
            bar=self.bar and Centring(self.bar.centre[columns], self.bar.pivot[columns]),
        )


class Units(NamedTuple):
    """The standardisation of a model: of all its coefficients, and of the response."""

    coefficients: CoefficientMap  # the varying terms, then the common ones
    response: Float[Any, ""]  # the response's scale
    precision: Float[Any, ""] = np.float64(1)  # a typical precision weight, if the rows have them

    @property
    def noise(self) -> Float[Any, ""]:
        """The scale of a normal likelihood's `noise_sd`, which is that of a row of weight 1."""
        return self.response * self.precision**0.5

    @classmethod
    def identity(cls, num_terms: int) -> "Units":
        """Return units that leave the data as it is."""
        zeros = np.zeros(num_terms)
        return cls(CoefficientMap(zeros + 1, zeros, zeros, np.float64(0)), np.float64(1))

    @classmethod
    def measure(
        cls, table: Table, terms: Terms, y: Floats | None, processes: ProcessGroup = ProcessGroup()
    ) -> "Units":
        """Find the centre and scale of each column, and of the response if `y` is given.

        Varying columns that are sparse or are kernel features are left as they are. A column is
        centred only if an intercept can absorb the shift: a varying intercept for a varying column,
        and one that has a mean for a common column or the response. A factor that has a column
        for every level serves as an intercept.
        """
        table, precision = for_measuring(table, processes)
        num_varying, num_terms = len(terms.varying), len(terms.names)
        places = np.arange(num_terms)
        pivot, of_bar = np.isin(places, terms.constant), np.isin(places, terms.varying_constant)
        has_intercept, is_varying = bool(terms.constant), places < num_varying
        weights = table.weights
        if table.row is not None:
            weights = np.bincount(table.row, minlength=table.design.shape[0]).astype(float)
        used = slice(None) if weights.all() else weights > 0
        weights = weights[used] / processes.sum(weights.sum())

        centre = np.zeros(num_terms)
        scale = np.ones(num_terms)
        centred = np.where(is_varying, of_bar.any(), has_intercept)
        skip_varying = terms.mapped or sparse.issparse(table.design)
        measured = slice(num_varying if skip_varying else 0, None)
        columns = as_dense(table.design[:, measured])[used]
        centre[measured], scale[measured] = centre_and_scale(
            columns, weights, centred[measured], processes
        )
        centre[pivot | of_bar], scale[pivot | of_bar] = 0.0, 1.0
        bar = None
        if (of_bar & ~pivot).any():
            bar, centre = Centring(centre * is_varying, of_bar.astype(float)), centre * ~is_varying
        level, unit = 0.0, 1.0
        if y is not None:
            row_weights = table.weights / processes.sum(table.weights.sum())
            response = (y - table.offset)[:, None]
            summary = _measure(response, row_weights, has_intercept, processes)
            level, unit = summary.centre[0], summary.spread[0]
        coefficients = CoefficientMap(
            gain=unit / scale,
            centre=centre,
            pivot=pivot.astype(float),
            level=np.float64(level),
            bar=bar,
        )
        return cls(coefficients, np.float64(unit), precision)

    def common(self, num_varying: int) -> CoefficientMap:
        """Return the map of the common coefficients."""
        return self.coefficients.part(slice(num_varying, None))

    def varying(self, common: AnyArray) -> CoefficientMap:
        """Return the map of a task's coefficients, given the common ones in standard units."""
        full = self.coefficients
        split = len(full.gain) - common.shape[-1]
        # Centring the common columns also moves the intercept.
        shift = (common * full.gain[split:]) @ full.centre[split:]
        return full.part(slice(split))._replace(level=full.level - shift)

    def standard_design(self, design: Design) -> Design:
        """Return the design with its columns centred and scaled."""
        gain = self.coefficients.gain / self.response
        centre = self.coefficients.column_centres
        if sparse.issparse(design):
            # Only common columns are centred, so the varying ones stay sparse.
            centres = sparse.csr_array(np.ones((design.shape[0], 1))) @ sparse.csr_array([centre])
            return (design - centres) @ sparse.diags_array(gain, format="csr")
        standard = design - centre
        standard *= gain
        return standard

    def predictor_to_data(self, standard: ArrayT) -> ArrayT:
        """Convert a linear predictor from standard units to the data's units."""
        return self.coefficients.level + self.response * standard


def is_constant(columns: Floats) -> Mask:
    """Whether each column's values differ by no more than their own rounding."""
    return _coincide(columns.min(axis=0), columns.max(axis=0))


def _coincide(low: Floats, high: Floats) -> Mask:
    return high - low <= 4 * np.spacing(np.maximum(np.abs(low), np.abs(high)))


def centre_and_scale(
    columns: Floats,
    row_weights: Floats,
    centred: Mask | bool,
    processes: ProcessGroup = ProcessGroup(),
) -> tuple[Floats, Floats]:
    """Return each column's centre and scale, under row weights that add up to 1.

    The centre is 0 where `centred` is False. A rare dummy has a tiny standard deviation, and
    scaling by that would inflate its prior. So a column with two values is scaled by their range.
    """
    summary = _measure(columns, row_weights, centred, processes)
    return summary.centre, np.where(summary.binary_range > 0, summary.binary_range, summary.spread)


class _ColumnSummary(NamedTuple):
    centre: Floats
    spread: Floats  # the root mean square around the centre
    binary_range: Floats  # the range of a column with two values, and 0 for any other


def _measure(
    columns: Floats, row_weights: Floats, centred: Mask | bool, processes: ProcessGroup
) -> _ColumnSummary:
    """Summarise the columns in two passes over batches of rows, across threads and processes."""
    step = max(1, _VALUES_AT_ONCE // max(columns.shape[1], 1))
    row_batches = [slice(start, start + step) for start in range(0, len(columns), step)]

    def extremes_and_sum(rows: slice) -> list[Floats]:
        part = np.asfortranarray(columns[rows]) if step > columns.shape[1] else columns[rows]
        return [part.min(axis=0), part.max(axis=0), np.einsum("n,nf->f", row_weights[rows], part)]

    def combine(batches: Floats) -> Floats:
        lows, highs, sums = batches.swapaxes(0, 1)
        return np.array([lows.min(axis=0), highs.max(axis=0), sums.sum(axis=0)])

    low, high, mean = combine(
        processes.gather(combine(np.array(in_threads(extremes_and_sum, row_batches))))
    )
    constant = _coincide(low, high)
    centre = np.where(constant, low, mean) * centred
    # Dividing by the peak keeps the squares from overflowing.
    peak = np.where(constant, np.abs(low) + (low == 0), np.maximum(high - centre, centre - low))

    def squares_and_levels(rows: slice) -> list[Floats]:
        part = columns[rows]
        deviation = (part - centre) / peak
        has_third_value = ((part != low) & (part != high)).any(axis=0)
        return [np.einsum("n,nf,nf->f", row_weights[rows], deviation, deviation), has_third_value]

    squares, has_third_value = processes.sum(
        np.sum(in_threads(squares_and_levels, row_batches), axis=0)
    )
    size = np.where(centred, high - low, np.max([high - low, np.abs(low), np.abs(high)], axis=0))
    spread = peak * np.where(constant, 1.0, np.sqrt(squares))
    return _ColumnSummary(centre, spread, np.where((has_third_value == 0) & ~constant, size, 0.0))
