"""The user's columns: where a fit keeps them, and how one is laid along the x axis."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib import dates
from matplotlib.axes import Axes

from mtl_ppl.data.arrays import ArrayReader, MultiOutputReader
from mtl_ppl.data.classes import ClassReader
from mtl_ppl.data.columns import Design, Floats, as_dense
from mtl_ppl.data.features import MappedReader
from mtl_ppl.data.formula import FormulaReader
from mtl_ppl.data.formula.design import Design as FormulaDesign
from mtl_ppl.data.formula.expressions import Input
from mtl_ppl.data.formula.values import Kind
from mtl_ppl.data.inputs import is_quantity
from mtl_ppl.data.table import Reader, Table
from mtl_ppl.data.weights import WeightedReader
from mtl_ppl.plots._text import name_columns, names_of, space_dates, space_numbers
from mtl_ppl.results.state import FitState

PlainReader = FormulaReader | ArrayReader | MultiOutputReader


def plain_reader(reader: Reader) -> PlainReader:
    """Return the reader of the user's columns, before any kernel features or classes."""
    while isinstance(reader, ClassReader | MappedReader | WeightedReader):
        reader = reader.source
    assert isinstance(reader, PlainReader)
    return reader


def response_name(state: FitState) -> str:
    reader = plain_reader(state.reader)
    return reader.response.name if isinstance(reader, FormulaReader) and reader.response else "y"


def design_column(design: Design, place: int) -> Floats:
    return as_dense(design[:, [place]])[:, 0]


def column_in_design(state: FitState, table: Table, name: Hashable) -> pd.Series | None:
    """Return a term or a column for each row of a fitted design, or None if that does not hold it.

    A column is there if it is a term of its own, whether as numbers or as categories.
    """
    reader, table = plain_reader(state.reader), table.without_classes()
    terms = state.reader.terms.of_each_class or state.reader.terms
    if isinstance(reader, FormulaReader):
        designs = [] if terms.mapped else [(reader.design, table.design)]
        further = zip(reader.further, table.groups.values(), strict=True)
        for recipe, design in designs + [(own.design, rows.design) for own, rows in further]:
            if (column := _decoded(recipe, design, name)) is not None:
                return column
    if name in terms.names:
        return pd.Series(design_column(table.design, terms.names.index(name)))
    return None


def _decoded(recipe: FormulaDesign, design: Design, name: Hashable) -> pd.Series | None:
    for block in recipe.blocks:
        if len(block.parts) != 1:
            continue
        variable = recipe.variables[block.parts[0].variable]
        column = variable.expression
        if not isinstance(column, Input) or column.name != name:
            continue
        if variable.levels is None:
            values = pd.Series(design_column(design, block.places[0]))
            return values.astype(
                {Kind.WHOLE: int, Kind.LOGICAL: bool}.get(column.kind or Kind.REAL, float)
            )
        levels = pd.Series(list(variable.levels))
        labels = variable.labels(variable.evaluate({column.name: levels}))
        coding = labels.contrast.matrix(variable.levels, block.parts[0].reduced).toarray()
        # A random combination of a factor's columns tells its levels apart.
        mix = np.random.default_rng(0).normal(size=len(block.places))
        keys, order = design[:, list(block.places)] @ mix, np.argsort(coding @ mix)
        known = (coding @ mix)[order]
        codes = order[np.searchsorted((known[1:] + known[:-1]) / 2, keys)]
        if column.kind is not Kind.OTHER:
            return levels.iloc[codes].reset_index(drop=True)
        return pd.Series(pd.Categorical.from_codes(codes, levels, column.order is not None))
    return None


class Positions(NamedTuple):
    """A column's values as places on the x axis."""

    x: Floats  # NaN for a missing value
    categories: pd.Index | None  # if they stand at 0, 1, 2, ...
    dtype: object

    @classmethod
    def of(cls, column: pd.Series, as_categories: bool = False) -> "Positions":
        if as_categories or not is_quantity(column):
            codes, categories = pd.factorize(column, sort=True)
            return cls(np.where(codes < 0, np.nan, codes), pd.Index(categories), column.dtype)
        if column.dtype.kind == "M":
            instants = pd.to_datetime(column, utc=True).dt.tz_localize(None).to_numpy()
            return cls(dates.date2num(instants), None, column.dtype)
        numbers = column / pd.Timedelta(days=1) if column.dtype.kind == "m" else column
        return cls(numbers.to_numpy(dtype=float, na_value=np.nan), None, column.dtype)

    def named(self, name: Hashable) -> Hashable:
        """Return the axis's label for a column of this name."""
        is_duration = self.categories is None and getattr(self.dtype, "kind", "") == "m"
        return f"{name}, in days" if is_duration else name

    def tick(self, ax: Axes) -> None:
        if self.categories is not None:
            ax.set_xlim(-0.6, len(self.categories) - 0.4)
            name_columns(
                ax, np.arange(len(self.categories), dtype=float), names_of(self.categories)
            )
        elif getattr(self.dtype, "kind", "") == "M":
            space_dates(ax, getattr(self.dtype, "tz", None))
        else:
            space_numbers(ax.xaxis, whole=bool((self.x[~np.isnan(self.x)] % 1 == 0).all()))
