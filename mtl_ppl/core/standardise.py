"""What the default priors take from the data: standard units, and the prior of the linear block."""

from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from mtl_ppl.data.columns import Floats, as_dense
from mtl_ppl.data.scales import centre_and_scale
from mtl_ppl.data.table import Mask, Table, Terms
from mtl_ppl.data.units import Units, design_weights
from mtl_ppl.data.weights import for_measuring
from mtl_ppl.data.whitening import StandardColumns, Whitening
from mtl_ppl.likelihoods.base import BaseLikelihood
from mtl_ppl.likelihoods.level import link_level
from mtl_ppl.priors.base import Prior
from mtl_ppl.priors.linear_prior import LinearPrior, linear_prior, narrowed
from mtl_ppl.runtime.processes import ProcessGroup
from mtl_ppl.support.limits import FEWER_COMMON, require_memory
from mtl_ppl.support.messages import counted

# About how many arrays of rows by common terms, and of those by themselves, are alive at once.
_DESIGN_COPIES, _SQUARE_COPIES = 2, 12


class Standardised(NamedTuple):
    units: Units
    linear_prior: LinearPrior | None  # None if every coefficient is independent of the others


def standardise(
    prior: Prior,
    likelihood: BaseLikelihood,
    table: Table,
    terms: Terms,
    y: Floats | None,
    many_terms: bool,
    processes: ProcessGroup,
) -> Standardised:
    """Measure the table, with its coded response if it has one.

    With `many_terms`, or with kernel features, the mean has a prior of its own, and its slopes are
    not whitened with the common terms.
    """
    _require_room(table, terms)
    if terms.of_each_class is not None:
        return _of_classes(table.without_classes(), terms, y, many_terms, processes)
    if table.alternatives is not None:
        table, y = table.as_compared(), None
    measured = y if likelihood.has_units else None
    units, span, found = Units.measure(table, terms, measured, processes), None, None
    with_slopes = not (many_terms or terms.mapped)
    varying = _whitened_places(terms, with_slopes)
    if terms.common or len(varying) > 1:
        units, span = _without_far_rows(table, terms, varying, measured, units, processes)
        root = span.root([] if y is None else _held_rows(likelihood, table, y, processes))
        found = linear_prior(root, span.gram, varying, len(terms.varying) if with_slopes else None)
    if measured is not None and not likelihood.exact:
        units = _without_outliers(table, terms, measured, units, span, processes)
    if not likelihood.has_units:
        level = 0.0
        if y is not None and terms.constant:
            spread = 0.0 if terms.varying_intercept is None else prior.intercept_sd
            level = link_level(likelihood, table, y, spread, processes)
        units = units.under_link(level, terms)
    return Standardised(units, found)


def _whitened_places(terms: Terms, with_slopes: bool) -> list[int]:
    """Return the varying terms whose means are whitened with the common terms."""
    return [
        place
        for place in range(len(terms.varying))
        if (with_slopes or place == terms.intercept) and place not in terms.zero_mean
    ]


def _of_classes(
    table: Table, of_all: Terms, y: Floats | None, many_terms: bool, processes: ProcessGroup
) -> Standardised:
    """Give each class the prior that it would have against the rest, with an intercept near 0."""
    terms, count = of_all.of_each_class, of_all.num_classes
    assert terms is not None
    table = replace(table, design=table.design if many_terms else as_dense(table.design))
    units, found = Units.measure(table, terms, None, processes), None
    with_slopes = not (many_terms or terms.mapped)
    varying = _whitened_places(terms, with_slopes)
    if terms.common or len(varying) > 1:
        units, span = _without_far_rows(table, terms, varying, None, units, processes)
        roots = (span.root([] if y is None else [y == code, y != code]) for code in range(count))
        size = len(terms.varying) if with_slopes else None
        found = jax.tree.map(
            _interleaved, *(linear_prior(x, span.gram, varying, size) for x in roots)
        )
    return Standardised(units.under_link(0.0, terms).for_classes(count), found)


def _interleaved(*of_classes: Floats) -> Floats:
    """Join the classes' vectors, or their matrices with zeros between classes, term by term."""
    stacked = np.stack(of_classes, axis=-1)
    if stacked.ndim == 2:
        return stacked.ravel()
    rows, columns, count = stacked.shape
    return (stacked[:, None] * np.eye(count)[:, None]).reshape(rows * count, columns * count)


class _Span(NamedTuple):
    """The common columns, and then the varying ones that have a mean."""

    table: Table  # with the weights of `for_measuring`
    columns: StandardColumns
    weights: Floats  # of the rows of the design
    gram: Floats
    whitening: Whitening

    @classmethod
    def of(
        cls,
        table: Table,
        terms: Terms,
        varying: list[int],
        units: Units,
        processes: ProcessGroup,
        near: Mask | bool = True,
    ) -> "_Span":
        table, _ = for_measuring(table, processes)
        places = np.array(terms.common_places + varying)
        of_terms = units.coefficients
        # With no intercept outside the bar, the mean's columns are in effect not centred.
        centre = of_terms.column_centres if terms.constant else of_terms.centre
        scale = units.response / of_terms.gain
        columns = StandardColumns(table.design, places, centre[places], scale[places], processes)
        weights = design_weights(table) * near
        gram = columns.gram(weights)
        whitening = Whitening.of(gram, np.sqrt(np.diagonal(gram)))
        return cls(table, columns, weights, gram, whitening)

    def residual_sd(self, y: Floats, units: Units) -> float:
        """Return the root mean square that one regression on the span's rows leaves."""
        table, add = self.table, self.columns.processes.sum
        row = np.arange(len(y)) if table.row is None else table.row
        weights = table.weights * (self.weights[row] > 0)
        response, total = units.standard_response(y - table.offset), add(weights.sum())
        weighted = np.bincount(row, weights * response, len(self.weights)).astype(float)
        residual = response - self.columns.fitted(weighted, float(total), self.whitening)[row]
        return float(units.response * np.sqrt(add(weights @ residual**2) / total))

    def root(self, held: list[Mask]) -> Floats:
        """Return a root of the prior's covariance, over 5²."""
        directions = self.whitening.directions
        for rows in held:
            directions = narrowed(self.columns, self.weights, directions, rows)
        return np.hstack([directions, self.whitening.null])


def _without_far_rows(
    table: Table,
    terms: Terms,
    varying: list[int],
    y: Floats | None,
    units: Units,
    processes: ProcessGroup,
) -> tuple[Units, _Span]:
    """Return the units and the span of the near rows, given the units of all."""

    def of_rows(near: Mask) -> tuple[Units, _Span]:
        own = Units.measure(table, terms, y, processes, near)
        if y is not None:
            # A far row's response counts only as far as the terms leave it unexplained.
            own = own.with_response_scale(max(own.response, whole.residual_sd(y, units)))
        return own, _Span.of(table, terms, varying, own, processes, near)

    whole = _Span.of(table, terms, varying, units, processes)
    moderate = whole.columns.moderate_rows(whole.weights, whole.gram)
    has_extremes = processes.sum(whole.weights[~moderate].sum())
    own, span = of_rows(moderate) if has_extremes else (units, whole)
    near = span.columns.near_rows(span.weights, span.whitening)
    return of_rows(moderate & near) if processes.sum(span.weights[~near].sum()) else (own, span)


def _without_outliers(
    table: Table,
    terms: Terms,
    y: Floats,
    units: Units,
    span: _Span | None,
    processes: ProcessGroup,
) -> Units:
    """Return units that far responses do not decide, for noise that may set such rows aside.

    Far responses that the terms or the tasks' means explain are no outliers, and still count.
    """
    table, _ = for_measuring(table, processes)
    response, weights = y - table.offset, table.weights
    (centre,), (scale,) = centre_and_scale(
        response[:, None], weights, bool(terms.constant), processes
    )
    if scale > units.response / 2:
        return units
    sizes = np.bincount(table.task, weights)
    means = np.bincount(table.task, weights * response) / np.where(sizes > 0, sizes, 1.0)
    squares = weights @ ((response - means[table.task]) / units.response) ** 2
    share_left = processes.sum(squares) / processes.sum(weights.sum())
    if span is not None:
        share_left = min(share_left, (span.residual_sd(y, units) / units.response) ** 2)
    if share_left < 0.5:
        return units
    units = units.with_response_scale(scale)
    return units._replace(coefficients=units.coefficients._replace(level=centre))


def _held_rows(
    likelihood: BaseLikelihood, table: Table, y: Floats, processes: ProcessGroup
) -> list[Mask]:
    """Mark the rows of the design whose predictor cannot fall freely, and then those for a rise."""
    if (ranks := likelihood.ranks(y, table.trials)) is None:
        return []
    last = max(processes.gather(ranks.highest.max()).max(), 1)
    held = [ranks.highest > 0, ranks.lowest < last]
    if table.trials is not None:
        held = [marked & (table.trials > 0) for marked in held]
    if table.row is None:
        return held
    return [np.bincount(table.row, marked, table.design.shape[0]) > 0 for marked in held]


def _require_room(table: Table, terms: Terms) -> None:
    num_rows, size = table.design.shape[0], len(terms.common)
    require_memory(
        (_DESIGN_COPIES * num_rows + _SQUARE_COPIES * size) * size,
        f"Fitting {counted(num_rows, 'row')} with {counted(size, 'common term')}",
        FEWER_COMMON,
    )
