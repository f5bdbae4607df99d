"""Rows in which one of the user's columns runs over its range, while the others stay put."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from mtl_ppl.data.arrays import ArrayReader, MultiOutputReader
from mtl_ppl.data.choice_sets import as_choices
from mtl_ppl.data.columns import Design, MatrixLike, as_dense
from mtl_ppl.data.factors import grouping_by
from mtl_ppl.data.formula import FormulaReader
from mtl_ppl.data.inputs import Inputs, is_quantity
from mtl_ppl.data.labels import one_label
from mtl_ppl.data.table import Given, Purpose, Table
from mtl_ppl.evaluation.drawing import brief
from mtl_ppl.plots._columns import column_in_design, design_column, plain_reader
from mtl_ppl.results.state import FitState
from mtl_ppl.support.messages import listing

_NUM_POINTS, _MAX_CATEGORIES, _MAX_LISTED = 60, 100, 4


class Grid(NamedTuple):
    """The rows of one task, as the user's columns give them.

    For choices, each value has a set of two: an alternative with that value, then a typical rival.
    """

    name: Hashable
    values: pd.Series
    are_categories: bool
    table: Table
    held: str  # what the other columns are held at, for the caption


def grid_of(
    state: FitState,
    term: Hashable | None,
    held: Mapping[Any, Any],
    data: MatrixLike | None,
    common: MatrixLike | None,
) -> Grid:
    """Return the grid of a column, or of the column that a term is made from."""
    if not isinstance(held, Mapping):
        raise TypeError(f"held must be a dictionary such as {{'sex': 'F'}}, not {held!r}.")
    if not isinstance(term, Hashable):
        raise TypeError(f"effects draws one column, given by its name, not {type(term).__name__}.")
    reader, arguments = plain_reader(state.reader), Given.of(data, common=common)
    if data is None or not getattr(reader, "common", None):
        arguments.refuse("common", because="it goes with data=, for tasks that were built with it")
    if isinstance(reader, FormulaReader):
        return _of_formula(state, reader, term, held, arguments)
    return _of_arrays(state, reader, term, held, arguments)


def _of_formula(
    state: FitState,
    reader: FormulaReader,
    term: Hashable | None,
    held: Mapping[Any, Any],
    arguments: Given,
) -> Grid:
    name = _column_of(state, reader, term)
    _check_held(held, name, reader.input_names)
    inputs = _inputs(state, reader, arguments.data)
    values, are_categories = _values(name, inputs.values(name), name in reader.in_factors)
    typical = {own: _typical(inputs, own) for own in reader.input_names}
    typical |= {str(own): pd.Series([value]) for own, value in held.items()}

    has_sets = bool(reader.choice_column or reader.needs_choice_array)
    size = len(values) * (1 + has_sets)
    frame = pd.DataFrame({own: x.repeat(size).reset_index(drop=True) for own, x in typical.items()})
    order = np.arange(len(values))
    order = np.column_stack([order, np.full_like(order, -1)]).ravel() if has_sets else order
    frame[name] = pd.concat([values, typical[name]]).iloc[order].reset_index(drop=True)
    has_offset = bool(reader.offset_column or reader.needs_offset_array)
    rows = Given(
        frame,
        offset=np.zeros(size) if has_offset else None,
        choice_set=np.arange(size) // 2 if has_sets else None,
        has_labels=False,
    )
    table = reader.read(rows, Purpose.PREDICT)
    if table.num_predictors < size:
        raise ValueError(
            f"The formula has no value for some of {name!r}, with the other columns at "
            f"{_listed({own: x.iloc[0] for own, x in typical.items() if own != name})}. Choose "
            "others with held=."
        )
    stated = {own: x.iloc[0] for own, x in typical.items() if own != name or has_sets}
    if len(stated) > _MAX_LISTED:
        note = _with_held(held, "other columns at their median or commonest value")
    else:
        note = _listed(stated)
    return Grid(name, values, are_categories, table, _with_offset(note, has_offset))


def _column_of(state: FitState, reader: FormulaReader, term: Hashable | None) -> str:
    """Return the column that the user means, who may have named a term such as `log(x)`."""
    columns, design = reader.input_names, reader.design
    if not columns:
        raise _no_columns()
    if term in columns:
        return str(term)
    sources: dict[Hashable, list[str]] = {own.name: own.inputs for own in design.variables}
    for block in design.blocks:
        inputs = [name for part in block.parts for name in design.variables[part.variable].inputs]
        sources |= {reader.terms.names[place]: [*dict.fromkeys(inputs)] for place in block.places}
    if term is None:
        return next(iter(sources.get(_strongest_slope(state), [])), columns[0])
    if len(found := sources.get(term, [])) != 1:
        fault = f"is made from {listing(found)}" if found else "is no column of the formula"
        raise ValueError(
            f"{term!r} {fault}. Name one of the columns {listing(columns, 12)}, and set others "
            "with held=."
        )
    return found[0]


def _strongest_slope(state: FitState) -> Hashable | None:
    """Return the varying slope that is largest in standard units, if the fit has any."""
    terms, posterior = state.reader.terms, state.posterior
    if terms.mapped or not (slopes := terms.inputs) or not len(posterior.coef_mean):
        return None
    sizes = np.linalg.norm(posterior.coef_mean, axis=0)[slopes]
    place = slopes[np.argmax(sizes / posterior.joint.units.coefficients.gain[slopes])]
    return (terms.of_each_class or terms).names[place // terms.num_classes]


def _inputs(state: FitState, reader: FormulaReader, data: MatrixLike | None) -> Inputs:
    """Return the columns of the given frame, or else those of the training frame."""
    if data is not None:
        inputs = reader.inputs_of_frame(data)
        if not len(next(iter(inputs.sample.values()))):
            raise ValueError("data has no complete rows.")
        return inputs
    tables = state.training_rows.tables
    if reader.inputs is not None and len(tables) == 1:
        return reader.inputs
    columns = {}
    for name in reader.input_names:
        pieces = [column_in_design(state, table, name) for table in tables]
        if state.training_rows.sizes_left_out or any(piece is None for piece in pieces):
            if reader.inputs is not None:
                return reader.inputs
            raise _needs_data(name, "a frame such as the training one")
        columns[name] = pd.concat(pieces, ignore_index=True)
    return reader.inputs_in(columns)


def _typical(inputs: Inputs, name: str) -> pd.Series:
    """Return a column's median or commonest value. It is one that occurs, so it is always valid."""
    column = inputs.sample[name].dropna()
    if column.empty:
        return inputs.sample[name].iloc[:1]
    if is_quantity(column):
        return column.sort_values().iloc[[(len(column) - 1) // 2]]
    codes, _ = pd.factorize(column, sort=True)
    return column.iloc[[np.argmax(codes == np.bincount(codes).argmax())]]


def _values(name: Hashable, column: pd.Series, is_in_factor: bool) -> tuple[pd.Series, bool]:
    """Return the values to draw, ascending, and whether they are categories."""
    seen = column.drop_duplicates()
    seen = seen.iloc[np.argsort(pd.factorize(seen, sort=True)[0])].reset_index(drop=True)
    if not is_quantity(seen) or len(seen) <= 2 or (is_in_factor and len(seen) <= _NUM_POINTS // 3):
        if not 0 < len(seen) <= _MAX_CATEGORIES:
            raise ValueError(
                f"{name!r} has {len(seen):,} categories, and from 1 to {_MAX_CATEGORIES} can be "
                "drawn. Pass the rows that have those of interest as data=."
            )
        return seen, True
    if is_in_factor or seen.dtype.kind in "mM":
        # A value between those that were seen might make a category that the fit does not have.
        places = np.linspace(0, len(seen) - 1, 4 * _NUM_POINTS).round().astype(int)
        return seen.iloc[np.unique(places)].reset_index(drop=True), False
    # Even steps cover the range, and quantiles follow a curve such as a log's where it is steep.
    numbers = seen.to_numpy(dtype=float)
    steps = np.linspace(numbers[0], numbers[-1], _NUM_POINTS)
    steps = np.append(
        steps, np.quantile(numbers, np.linspace(0, 1, _NUM_POINTS // 2), method="lower")
    )
    if (numbers % 1 == 0).all():
        steps = steps.round()
    return pd.Series(np.unique(steps)).astype(int if seen.dtype.kind in "iu" else float), False


def _of_arrays(
    state: FitState,
    reader: ArrayReader | MultiOutputReader,
    term: Hashable | None,
    held: Mapping[Any, Any],
    arguments: Given,
) -> Grid:
    names = reader.terms.names
    columns = [name for place, name in enumerate(names) if place != reader.terms.intercept]
    if not columns:
        raise _no_columns()
    if term is None:
        term = columns[0] if (strongest := _strongest_slope(state)) is None else strongest
    if term not in columns:
        raise ValueError(f"{term!r} is no column. Name one of {listing(columns, 12)}.")
    _check_held(held, term, columns)
    designs, place = _designs(state, reader, arguments, term), names.index(term)
    column = pd.Series(np.concatenate([design_column(design, place) for design in designs]))
    if arguments.data is None and reader.inputs is not None:
        column = reader.inputs.values(term)
    values, are_categories = _values(term, Inputs.of({term: column}).values(term), False)

    size = sum(design.shape[0] for design in designs)
    typical = np.sum([design.sum(axis=0) for design in designs], axis=0) / size
    note = "other columns at their means"
    if reader.x.is_sparse:
        typical[sum((design != 0).sum(axis=0) for design in designs) < size / 2] = 0.0
        note += ", or at 0 if mostly 0"
    for name, value in held.items():
        typical[names.index(name)] = value
    has_sets = isinstance(reader, ArrayReader) and reader.has_choice_sets
    stated = {name: typical[names.index(name)] for name in columns[: _MAX_LISTED + 2]}
    stated = {name: value for name, value in stated.items() if name != term or has_sets}
    note = _with_held(held, note) if len(stated) > _MAX_LISTED else _listed(stated)

    x = values.to_numpy()
    x = np.column_stack([x, np.full(len(x), typical[place])]).ravel() if has_sets else x
    typical[place], rows = 0.0, np.arange(len(x))
    design = sparse.csr_array(typical[None])[np.zeros_like(rows)]
    design += sparse.csr_array((x, (rows, np.full_like(rows, place))), design.shape)
    table = Table(
        design=design if reader.x.is_sparse else design.toarray(),
        task=np.zeros_like(rows),
        labels=pd.RangeIndex(1),
        y=None,
        weights=np.ones(len(x)),
        offset=np.zeros(len(x)),
        kept=np.ones(len(x), bool),
    )
    groups = {name: grouping_by(name, [one_label(len(x))]) for name, _ in reader.terms.groups}
    table = replace(table, groups=groups)
    if has_sets:
        table = as_choices(table, rows // 2, pd.Series(rows // 2), Purpose.PREDICT)
    has_offset = isinstance(reader, ArrayReader) and reader.has_offset
    return Grid(term, values, are_categories, table, _with_offset(note, has_offset))


def _designs(
    state: FitState, reader: ArrayReader | MultiOutputReader, arguments: Given, term: Hashable
) -> list[Design]:
    """Return some rows of the user's columns, with the intercept's."""
    if arguments.data is not None:
        if isinstance(reader, ArrayReader):
            reader = replace(reader, has_offset=False, has_trials=False, has_choice_sets=False)
        design = reader.read(arguments._replace(has_labels=False), Purpose.PREDICT).design
        if not design.shape[0]:
            raise ValueError("data has no complete rows.")
        return [design]
    if reader.inputs is not None:
        return [np.column_stack(list(reader.inputs.sample.values()))]
    if state.training_rows.sizes_left_out or state.reader.terms.mapped:
        raise _needs_data(term, "rows such as those of X")
    designs = [table.without_classes().design for table in state.training_rows.tables]
    return designs if reader.x.is_sparse else list(map(as_dense, designs))


def _check_held(held: Mapping[Any, Any], drawn: Hashable, columns: list) -> None:
    for name, value in held.items():
        if name == drawn or name not in columns:
            others = listing([own for own in columns if own != drawn], 12) or "none"
            raise ValueError(f"held has {name!r}, but the other columns are {others}.")
        if not pd.api.types.is_scalar(value) or pd.isna(value):
            raise ValueError(f"held must give {name!r} one value, not {value!r}.")


def _listed(values: Mapping) -> str:
    def written(value: object) -> str:
        if isinstance(value, float | np.floating):
            return f"{value:.3g}" if abs(float(value)) < 100 else f"{value:.0f}"
        return brief(value)

    return ", ".join(f"{brief(name)} = {written(value)}" for name, value in values.items())


def _with_held(held: Mapping[Any, Any], others: str) -> str:
    return f"{_listed(held)}, {others}" if held else others


def _with_offset(note: str, has_offset: bool) -> str:
    return ", ".join(filter(None, [note, "offset = 0" * has_offset]))


def _no_columns() -> ValueError:
    return ValueError("This fit has only intercepts, so it has no curve. Use coefficients.")


def _needs_data(name: Hashable, what: str) -> ValueError:
    return ValueError(
        f"effects needs the values of {name!r}, which a saved fit does not have. Pass {what} as "
        "data=."
    )
