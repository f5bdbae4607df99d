"""Decide the design's columns from the training rows: their coding, their names and their order.

The varying columns are each bar's own model matrix, as in lme4. One of the task's that is also
outside the bars has a free mean, and any other has mean zero.
"""

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, product
from typing import NamedTuple

import numpy as np
import pandas as pd
from formulaic import Formula

from mtl_ppl.data.columns import require_distinct
from mtl_ppl.data.formula.bars import Factor
from mtl_ppl.data.formula.design import Block, Design, Part, require_room
from mtl_ppl.data.formula.expressions import Columns, Input
from mtl_ppl.data.formula.terms import Term
from mtl_ppl.data.formula.values import Basis, Column, Labels, Numbers, Times, as_labels
from mtl_ppl.data.formula.variables import Variable
from mtl_ppl.data.table import INTERCEPT, Terms
from mtl_ppl.data.text import check_categories
from mtl_ppl.support.messages import listing, warn

Product = tuple[Part, ...]
# A column is the same inside and outside the bar if it has the same variables and suffixes.
ColumnKey = frozenset[tuple[int, str]]


class _Coded(NamedTuple):
    """A trained variable, and its value on the training rows."""

    variable: Variable
    value: Numbers | Labels | Basis

    @property
    def spans_intercept(self) -> bool:
        if isinstance(self.value, Labels):
            return self.value.contrast.spans_intercept
        return isinstance(self.value, Basis) and self.value.spans_intercept

    def suffixes(self, reduced: bool) -> list[str]:
        if isinstance(self.value, Labels):
            return self.value.contrast.suffixes(self.variable.levels or (), reduced)
        if isinstance(self.value, Basis):
            return [f"[{field}]" for field in self.value.fields[reduced:]]
        return [""]


def learn_designs(
    outside: list[Term],
    factors: Sequence[Factor],
    trained: Mapping[Variable, Variable],
    columns: Columns,
    num_rows: int,
    cancels_intercept: bool = False,
) -> list[tuple[Design, Terms]]:
    """Return the design of each grouping factor, given each variable as it was trained.

    The first factor is the task, and its design also has the terms that are outside the bars.
    """
    task, *further = factors
    terms = outside + [term for factor in factors for term in factor.terms]
    coded = {variable: _code(trained[variable], columns) for variable in _variables_of(terms)}
    for term in terms:
        _require_room_for_dummies([coded[variable] for variable in term], num_rows)
    of_further = (_design([], factor, coded) for factor in further)
    return [_design(outside, task, coded, cancels_intercept), *of_further]


def learn_choice_design(
    outside: list[Term],
    factors: Sequence[Factor],
    trained: Mapping[Variable, Variable],
    columns: Columns,
    num_rows: int,
) -> list[tuple[Design, Terms]]:
    """Return `learn_designs` for the alternatives of choices, in which an intercept cancels."""
    task, *further = factors
    bars = [bar for bar in task.bars if any(bar.terms)]
    if not (bars or any(outside)):
        raise ValueError("An intercept cancels from a choice, and the formula has no other term.")
    task = task._replace(bars=bars or [task.bars[0]._replace(terms=outside)])
    (design, terms), *others = learn_designs(
        outside, [task, *further], trained, columns, num_rows, cancels_intercept=True
    )
    return [(design, replace(terms, indicators=(), are_pooled=not bars)), *others]


def _variables_of(terms: list[Term]) -> list[Variable]:
    return list(dict.fromkeys(variable for term in terms for variable in term))


def _design(
    outside: list[Term],
    factor: Factor,
    known: Mapping[Variable, _Coded],
    cancels_intercept: bool = False,
) -> tuple[Design, Terms]:
    variables = _variables_of(outside + factor.terms)
    coded = [known[variable] for variable in variables]
    index = {variable: position for position, variable in enumerate(variables)}

    def products_of(side: list[Term]) -> list[Product]:
        terms = [[index[variable] for variable in term] for term in side]
        if not cancels_intercept:
            return _products(terms, coded)
        # Whether or not it is written, a factor loses a level to it.
        return list(filter(None, _products([[], *filter(None, terms)], coded)))

    outer, *inner = map(products_of, (outside, *(bar.terms for bar in factor.bars)))

    # A product that is on both sides is built once.
    products: dict[frozenset[Part], Product] = {}
    for parts in chain(outer, *inner):
        products.setdefault(frozenset(parts), parts)
    keys = {parts: _columns(parts, coded) for parts in chain(outer, *inner)}
    names: dict[ColumnKey, str] = {}
    for parts in products.values():
        names.update({key: name for key, name in keys[parts].items() if key not in names})
    with_mean = {key for parts in outer for key in keys[parts]}
    bars = [{key for parts in own for key in keys[parts]} for own in inner]
    _check_bars(factor, bars, names)
    in_bar = set().union(*bars)

    # The varying columns come first, led by the intercept.
    order = sorted(names, key=lambda key: (key not in in_bar, key in in_bar and bool(key)))
    place = {key: position for position, key in enumerate(order)}
    blocks = tuple(
        Block(parts, tuple(map(place.__getitem__, keys[parts])))
        for parts in products.values()
        if keys[parts]
    )
    if frozenset() in names:
        names = {key: f"`{n}`" if key and n == INTERCEPT else n for key, n in names.items()}
    ordered_names: list[Hashable] = [names[key] for key in order]
    require_distinct(ordered_names, "The formula's terms")
    terms = Terms(
        varying=tuple(ordered_names[: len(in_bar)]),
        common=tuple(ordered_names[len(in_bar) :]),
        intercept=place.get(frozenset()),
        display_order=tuple(map(place.__getitem__, names)),
        zero_mean=tuple(place[key] for key in order if key not in with_mean),
        indicators=tuple(block.places for block in blocks if _adds_up_to_one(block.parts, coded)),
        bars=tuple(sorted(tuple(sorted(place[key] for key in bar)) for bar in bars))
        if len(bars) > 1
        else (),
    )
    return Design(tuple(each.variable for each in coded), blocks), terms


def _check_bars(
    factor: Factor, columns: Sequence[set[ColumnKey]], names: Mapping[ColumnKey, str]
) -> None:
    """Refuse a bar that has no columns, and a column that is in two of a factor's bars."""
    for bar, own in zip(factor.bars, columns, strict=True):
        if not own:
            reason = "it has only one level" if bar.terms else "it has no terms"
            raise ValueError(f"Nothing varies in '({bar.text} | {factor.name})': {reason}.")
    counts = Counter(chain(*columns))
    if repeated := [key for key in names if counts[key] > 1]:
        advice = (
            "A bar has an intercept unless it starts with 0, as in "
            f"'(1 | {factor.name}) + (0 + x | {factor.name})'."
            if frozenset() in repeated
            else "Keep each term in one bar."
        )
        raise ValueError(
            f"More than one bar of {factor.name!r} has {listing(names[key] for key in repeated)}, "
            f"and the data could not divide a variance between them. {advice}"
        )


def _code(variable: Variable, columns: Columns) -> _Coded:
    """Evaluate a variable, check that it is fit to be a term, and drop its unused levels."""
    value = variable.evaluate(columns)
    if not isinstance(value, Column | Basis):
        raise ValueError(
            f"{variable.name!r} is the same for every row, so it cannot be a term. To compare row "
            "by row, write pmax() or pmin(), and put a test such as x %in% c(1, 2) inside I()."
        )
    if isinstance(value, Numbers | Basis):
        return _Coded(variable, value)
    labels, source = as_labels(value), variable.expression
    is_text = isinstance(source, Input) and columns[source.name].dtype != "category"
    if is_text or isinstance(value, Times):
        check_categories(pd.Series(labels.distinct, dtype=object), variable.name)
    levels = variable.levels or ()
    if not labels.contrast.keeps_unused:
        levels = replace(labels, levels=levels).used_levels()
    if len(levels) == 1:
        warn(
            f"{variable.name!r} has only one level, {listing(levels)}, so it has no contrasts and "
            "its effect is not estimated."
        )
    return _Coded(replace(variable, levels=levels), labels)


def _require_room_for_dummies(term: Sequence[_Coded], num_rows: int) -> None:
    """Raise for a term, such as a column of identifiers, before its many names are made."""
    if sizes := [len(each.variable.levels) for each in term if each.variable.levels]:
        name = ":".join(each.variable.name for each in term)
        require_room(repr(name), math.prod(sizes), num_rows)


def _products(terms: list[list[int]], coded: Sequence[_Coded]) -> list[Product]:
    """Choose which factors lose a column in each term, so that no term repeats what others span.

    Formulaic does that. It is given made-up names and two made-up rows, and so evaluates nothing.
    """
    used = {position for term in terms for position in term}
    if not any(coded[position].spans_intercept for position in used):
        return [tuple(Part(position, reduced=False) for position in term) for term in terms]
    rows = {f"v{i}": ["a", "b"] if coded[i].spans_intercept else np.arange(2.0) for i in used}
    texts = (":".join(f"v{position}" for position in term) or "1" for term in terms)
    matrix = Formula(" + ".join(["0", *texts])).get_model_matrix(pd.DataFrame(rows), output="numpy")
    return [
        tuple(Part(int(each.factor.expr[1:]), each.reduced) for each in scoped.factors)
        for term in matrix.model_spec.structure
        for scoped in term.scoped_terms
    ]


def _columns(parts: Product, coded: Sequence[_Coded]) -> dict[ColumnKey, str]:
    """Return the key and the name of each column of a product. The first part varies fastest."""
    choices = [
        [(part.variable, suffix) for suffix in coded[part.variable].suffixes(part.reduced)]
        for part in parts
    ]
    columns = {}
    for backwards in product(*reversed(choices)):
        names = [coded[variable].variable.name + suffix for variable, suffix in backwards[::-1]]
        if (key := frozenset(backwards)) in columns:
            raise ValueError(f"Two different levels are both written {':'.join(names)!r}.")
        columns[key] = ":".join(names) if parts else INTERCEPT
    return columns


def _adds_up_to_one(parts: Product, coded: Sequence[_Coded]) -> bool:
    values = [coded[part.variable].value for part in parts]
    are_dummies = all(isinstance(x, Labels) and x.contrast.scheme != "custom" for x in values)
    return bool(parts) and are_dummies and not any(part.reduced for part in parts)
