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
from mtl_ppl.data.scales import (
    UNLIKE,
    VALUES_AT_ONCE,
    Scales,
    centre_and_scale,
    moments_of,
    mostly_zero,
    scales_in_one_unit,
)
from mtl_ppl.data.table import Mask, Table, Terms
from mtl_ppl.data.weights import for_measuring
from mtl_ppl.runtime.processes import ProcessGroup
from mtl_ppl.support.types import AnyArray, ArrayT

# With more varying terms than this, nothing may make the design dense, or hold a matrix of them.
MOST_NARROW = 100
# A large effect on the scale of a link, as 1 is for a response in standard units.
_LINK_SD = 5.0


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
    level: Float[Any, ""]  # the centre of the response, on the scale of the predictor
    # An intercept that is only in the bar absorbs the varying columns' centres, and nothing else.
    bar: Centring | None = None
    # If each class has a copy of the terms, this is 1 / C for each of the C classes. A class's
    # intercept then absorbs only its own centres, and `level` may have a last axis of classes.
    class_shares: Float[Any, " classes"] | None = None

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
        coefficients = self.between_classes(self.to_data(standard))
        if self.bar is None:
            return coefficients
        total, count = (self.total(x, self.bar.pivot) for x in (coefficients, self.bar.pivot))
        return coefficients + self.spread(total / count, self.pivot)

    def between_classes(self, coefficients: ArrayT) -> ArrayT:
        """Subtract each term's average over any classes, on which no probability depends."""
        if self.class_shares is None:
            return coefficients
        by_class = self._by_class(coefficients)
        return (by_class - (by_class @ self.class_shares)[..., None]).reshape(coefficients.shape)

    def total(self, coefficients: ArrayT, factors: AnyArray) -> ArrayT:
        """Return the sum of the coefficients times the factors, or that sum for each class."""
        if self.class_shares is None:
            return coefficients @ factors
        return self._by_class(coefficients * factors).sum(axis=-2)

    def spread(self, totals: ArrayT, factors: AnyArray) -> ArrayT:
        """Return each term's factor times a result of `total`, or times that of its class."""
        if self.class_shares is None:
            return totals[..., None] * factors
        by_class = totals[..., None, :] * self._by_class(factors)
        return by_class.reshape(*totals.shape[:-1], len(factors))

    def _by_class(self, values: AnyArray) -> Float[Any, "*leading terms classes"]:
        assert self.class_shares is not None
        (*leading, size), count = values.shape, len(self.class_shares)
        return values.reshape(*leading, size // count, count)

    def _correction(self, coefficients: ArrayT) -> ArrayT:
        """Return what centring adds to the intercept, with zeros for the other terms."""
        correction = self.spread(self.level - self.total(coefficients, self.centre), self.pivot)
        if self.bar is None:
            return correction
        return correction - self.spread(self.total(coefficients, self.bar.centre), self.bar.pivot)

    @property
    def column_centres(self) -> Float[Any, " terms"]:
        """What is subtracted from each column."""
        return self.centre if self.bar is None else self.centre + self.bar.centre

    @property
    def _absorbed(self) -> Float[Any, "terms terms"]:
        """The centre of each column (second axis) that each term absorbs."""
        absorbed = self.products(self.pivot, self.centre)
        if self.bar is None:
            return absorbed
        return absorbed + self.products(self.bar.pivot, self.bar.centre)

    def products(self, left: ArrayT, right: AnyArray) -> ArrayT:
        """Return the outer product of two vectors of terms, with zeros between classes."""
        if self.class_shares is None:
            return left[:, None] * right
        arange = left.__array_namespace__().arange
        first, second = (arange(len(x)) % len(self.class_shares) for x in (left, right))
        return left[:, None] * right * (first[:, None] == second)

    def sparse_products(self, left: Floats, right: Floats) -> tuple[Design, Design]:
        """Return two sparse matrices whose product is `products`."""
        count = 1 if self.class_shares is None else len(self.class_shares)
        places = np.arange(len(left))
        first, second = (sparse.csr_array((x, (places, places % count))) for x in (left, right))
        first.eliminate_zeros()
        second.eliminate_zeros()
        return first, second.T.tocsr()

    def for_classes(self, count: int) -> "CoefficientMap":
        """Return the map of a copy of these terms for each class."""
        return CoefficientMap(
            gain=self.gain.repeat(count),
            centre=self.centre.repeat(count),
            pivot=self.pivot.repeat(count),
            level=self.level,
            bar=self.bar and Centring(self.bar.centre.repeat(count), self.bar.pivot.repeat(count)),
            class_shares=np.full(count, 1 / count),
        )

    @property
    def _identity(self) -> Float[Any, "terms terms"]:
        # In traced code that does not use it, JAX's is never made.
        return self.gain.__array_namespace__().eye(len(self.gain))

    @property
    def matrix(self) -> Float[Any, "terms terms"]:
        """The Jacobian of `to_data`."""
        return (self._identity - self._absorbed) * self.gain

    @property
    def inverse_matrix(self) -> Float[Any, "terms terms"]:
        """The Jacobian of `to_standard`."""
        return (self._identity + self._absorbed) / self.gain[:, None]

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
    slope: Float[Any, ""] = np.float64(1)  # see `Space.slope_unit`
    # Under a link the level cannot be taken from the response, and so it is added to the offset.
    link_centre: Float[Any, ""] = np.float64(0)

    @property
    def noise(self) -> Float[Any, ""]:
        """The scale of a normal likelihood's `noise_sd`, which is that of a row of weight 1."""
        return self.response * self.precision**0.5

    @classmethod
    def identity(cls, num_terms: int, num_classes: int = 1) -> "Units":
        """Return units that leave the data as it is."""
        zeros = np.zeros(num_terms // num_classes)
        units = cls(CoefficientMap(zeros + 1, zeros, zeros, np.float64(0)), np.float64(1))
        return units.for_classes(num_classes)

    def for_classes(self, count: int) -> "Units":
        """Return the units of a copy of these terms for each class."""
        if count == 1:
            return self
        return self._replace(coefficients=self.coefficients.for_classes(count))

    @classmethod
    def measure(
        cls,
        table: Table,
        terms: Terms,
        y: Floats | None,
        processes: ProcessGroup = ProcessGroup(),
        near: Mask | None = None,
    ) -> "Units":
        """Find the centre and scale of each column, and of the response if `y` is given.

        Kernel features are left as they are. A column is centred only if an intercept can absorb
        the shift: that of its own bar for a varying column, and one that has a mean for a common
        column or the response. A factor that has a column for every level serves as an intercept.

        The common columns and the response are measured on the `near` rows of the design. Their
        centres are plain means, which follow any linear change of the columns.
        """
        if terms.of_each_class is not None:
            of_one = cls.measure(table.without_classes(), terms.of_each_class, y, processes, near)
            return of_one.for_classes(terms.num_classes)
        table, precision = for_measuring(table.as_compared(), processes)
        num_varying, num_terms = len(terms.varying), len(terms.names)
        places = np.arange(num_terms)
        pivot, of_bar = np.isin(places, terms.constant), np.isin(places, terms.varying_constant)
        has_intercept, is_varying = bool(terms.constant), places < num_varying
        weights = design_weights(table)
        near = np.ones(len(weights), dtype=bool) if near is None else near

        centre, scale = np.zeros(num_terms), np.ones(num_terms)
        if not terms.mapped:
            is_centred = np.isin(places, terms.centred)
            for centred, chosen in [(True, is_centred), (False, is_varying & ~is_centred)]:
                if chosen.any():
                    # A slice copies nothing.
                    own = slice(num_varying) if chosen.sum() == num_varying else chosen
                    centre[own], scale[own] = _varying_scales(
                        table.design[:, own], weights, centred, processes
                    )
        if terms.common:
            common = as_dense(table.design[:, num_varying:])
            centre[~is_varying], scale[~is_varying] = centre_and_scale(
                common, weights * near, has_intercept, processes, plain_centre=True
            )
        centre[pivot | of_bar], scale[pivot | of_bar] = 0.0, 1.0
        bar = None
        if (of_bar & ~pivot).any():
            bar, centre = Centring(centre * is_varying, of_bar.astype(float)), centre * ~is_varying
        level, unit = 0.0, 1.0
        if y is not None:
            counted = table.weights * (near if table.row is None else near[table.row])
            moments = moments_of((y - table.offset)[:, None], counted, processes)
            (level,), (unit,) = moments.spread(has_intercept)
        coefficients = CoefficientMap(
            gain=unit / scale,
            centre=centre,
            pivot=pivot.astype(float),
            level=np.float64(level),
            bar=bar,
        )
        units = cls(coefficients, np.float64(unit), precision)
        if num_varying <= MOST_NARROW:
            return units
        return units._replace(slope=1 / units._row_length(table.design, terms, weights, processes))

    def _row_length(
        self, design: Design, terms: Terms, weights: Floats, processes: ProcessGroup
    ) -> np.float64:
        """Return the root mean square length of the rows' varying slopes, or 1 if that is zero."""
        is_slope = np.isin(np.arange(len(terms.names)), terms.inputs).astype(float)
        step = len(weights) if sparse.issparse(design) else 1 + VALUES_AT_ONCE // len(is_slope)
        batches = (slice(start, start + step) for start in range(0, len(weights), step))
        squares = sum(
            weights[rows] @ (self.standard_design(design[rows]) ** 2 @ is_slope) for rows in batches
        )
        squares, total = processes.sum(np.array([squares, weights.sum()]))
        return np.float64(np.sqrt(squares / total) or 1.0)

    def with_response_scale(self, scale: float) -> "Units":
        """Return the units with another scale of the response."""
        gain = self.coefficients.gain * (scale / self.response)
        coefficients = self.coefficients._replace(gain=gain)
        return self._replace(coefficients=coefficients, response=np.float64(scale))

    def under_link(self, centre: float, terms: Terms) -> "Units":
        """Return the units for a response that has none, with its predictor centred here."""
        return self._replace(
            coefficients=self.coefficients._replace(level=np.float64(centre)),
            slope=self.slope * (_LINK_SD if len(terms.varying) > MOST_NARROW else 1.0),
            link_centre=np.float64(centre),
        )

    def common(self, num_varying: int) -> CoefficientMap:
        """Return the map of the common coefficients."""
        return self.coefficients.part(slice(num_varying, None))

    def varying(self, common: AnyArray) -> CoefficientMap:
        """Return the map of a task's coefficients, given the common ones in standard units."""
        full = self.coefficients
        split = len(full.gain) - common.shape[-1]
        # Centring the common columns also moves the intercept.
        shift = full.total(common * full.gain[split:], full.centre[split:])
        return full.part(slice(split))._replace(level=full.level - shift)

    def standard_design(self, design: Design) -> Design:
        """Return the design with its columns centred and scaled, and dense if most are centred."""
        of_terms = self.coefficients
        gain, centre = of_terms.gain / self.response, of_terms.column_centres
        if of_terms.class_shares is not None:
            # A row is centred only in the class whose constant it has.
            pivot = of_terms.pivot if of_terms.bar is None else of_terms.bar.pivot
            constants, centres = of_terms.sparse_products(pivot, centre)
            design = sparse.csr_array(design)
            return (design - design @ constants @ centres) @ sparse.diags_array(gain, format="csr")
        if sparse.issparse(design) and 2 * np.count_nonzero(centre) < len(centre):
            centres = sparse.csr_array(np.ones((design.shape[0], 1))) @ sparse.csr_array([centre])
            return (design - centres) @ sparse.diags_array(gain, format="csr")
        standard = as_dense(design) - centre
        standard *= gain
        return standard

    def standard_response(self, y: Floats) -> Floats:
        return (y - (self.coefficients.level - self.link_centre)) / self.response

    def standard_offset(self, offset: Floats) -> Floats:
        if not (self.link_centre or offset.any()):
            return offset  # zeros take no memory until they are written
        return offset / self.response + self.link_centre

    def predictor_to_data(self, standard: ArrayT) -> ArrayT:
        """Convert a linear predictor from standard units to the data's units."""
        return self.coefficients.level + self.response * standard


def design_weights(table: Table) -> Floats:
    """Return the weight of each row of the design, which several tasks may share."""
    if table.row is None:
        return table.weights
    return np.bincount(table.row, table.weights, table.design.shape[0]).astype(float)


def _varying_scales(
    columns: Design, weights: Floats, centred: bool, processes: ProcessGroup
) -> Scales:
    """Measure the varying columns. Among many, those that are mostly zeros keep their zeros."""
    size = columns.shape[1]
    if size <= MOST_NARROW or not (thin := mostly_zero(columns, weights, processes)).any():
        return centre_and_scale(as_dense(columns), weights, centred, processes)
    centre, scale = np.zeros(size), np.ones(size)
    scale[thin] = scales_in_one_unit(columns[:, thin], weights, processes)
    filled = as_dense(columns[:, ~thin])
    centre[~thin], scale[~thin] = centre_and_scale(filled, weights, centred, processes)
    if 2 * thin.sum() > size:
        # The commonest words are centred, but keep their weights among the others.
        unit = np.median(scale[thin])
        has_zeros = processes.sum(weights @ (filled == 0)) > 0
        is_alike = np.abs(np.log(scale[~thin] / unit)) < np.log(UNLIKE)
        scale[~thin] = np.where(has_zeros & is_alike, unit, scale[~thin])
    return Scales(centre, scale)
