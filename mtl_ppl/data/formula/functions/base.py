"""An entry of the table of functions, and how a call's arguments reach its implementation.

An implementation's annotations say what it takes. A parameter that is annotated with `Numbers`,
`Labels`, `Times` or `Basis` takes a value for each row, and a constant is repeated for it. Any
other parameter is a setting, and takes only constants of its type.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from types import NoneType, UnionType
from typing import NamedTuple, Union, get_args, get_origin

import numpy as np

from mtl_ppl.data.formula.contrasts import Contrast
from mtl_ppl.data.formula.values import (
    Basis,
    Column,
    Fixed,
    Labels,
    Numbers,
    Times,
    Value,
    as_labels,
    as_numbers,
    as_times,
    column_of,
)
from mtl_ppl.support.messages import listing

Implementation = Callable[..., Value]
Settings = dict[str, Fixed]

_CONVERSIONS: dict[type, Callable[[Column], Column]] = {
    Numbers: as_numbers,
    Labels: as_labels,
    Times: as_times,
}
_DESCRIPTIONS = {
    bool: "TRUE or FALSE",
    int: "a whole number",
    float: "a number",
    str: "text",
    tuple: "a list such as c(1, 2)",
    dict: "a dictionary",
    Contrast: "contrasts such as contr.sum",
}


@dataclass(frozen=True)
class RowWise:
    """A function whose result for a row depends on that row alone."""

    apply: Implementation
    reads_missing: bool = False  # whether it has a result for a missing value, as is.na() has


@dataclass(frozen=True)
class Learned:
    """A row-wise function whose settings come from the training rows, as the mean in center(x).

    `learn` takes the user's arguments. `apply` takes the same columns, and what `learn` returned.
    """

    learn: Callable[..., Settings]
    apply: Implementation
    gives_missing: bool = False  # whether a row may have no result, as in cut()


@dataclass(frozen=True)
class Summary:
    """A constant that is computed from the training rows, such as mean(x)."""

    learn: Callable[..., Fixed]


Function = RowWise | Learned | Summary


def named(names: str, function: Function) -> dict[str, Function]:
    """Return the table's entries for a function with several names, which spaces separate."""
    return dict.fromkeys(names.split(), function)


class Parameter(NamedTuple):
    name: str
    types: tuple[type, ...]
    takes_rows: bool
    is_variadic: bool
    is_positional: bool
    is_required: bool


@cache
def _parameters(implementation: Callable[..., object]) -> dict[str, Parameter]:
    result = {}
    for name, each in inspect.signature(implementation).parameters.items():
        is_union = get_origin(each.annotation) in (Union, UnionType)
        choices = get_args(each.annotation) if is_union else (each.annotation,)
        types = tuple(get_origin(choice) or choice for choice in choices)
        result[name] = Parameter(
            name,
            types,
            takes_rows=any(cls in types for cls in (Numbers, Labels, Times, Basis)),
            is_variadic=each.kind is each.VAR_POSITIONAL,
            is_positional=each.kind is not each.KEYWORD_ONLY,
            is_required=each.default is each.empty,
        )
    return result


def match_arguments(
    name: str, implementation: Callable[..., object], keywords: Sequence[str | None]
) -> list[Parameter]:
    """Return each argument's parameter. As in R, keywords come first and may be cut short."""
    parameters = _parameters(implementation)
    by_keyword = {key: _by_keyword(name, parameters, key) for key in keywords if key}
    free = [p for p in parameters.values() if p.is_positional and p not in by_keyword.values()]
    matched = []
    for keyword in keywords:
        if not (keyword or free):
            raise ValueError(f"{shown(name)} has too many arguments. {_usage(parameters)}")
        parameter = by_keyword[keyword] if keyword else free[0]
        if not parameter.is_variadic:
            if parameter in matched:
                raise ValueError(f"{shown(name)} is given {parameter.name} twice.")
            free = [other for other in free if other is not parameter]
        matched.append(parameter)
    for parameter in parameters.values():
        if parameter.is_required and parameter not in matched:
            raise ValueError(f"{shown(name)} lacks its argument {parameter.name!r}.")
    return matched


def _by_keyword(name: str, parameters: Mapping[str, Parameter], keyword: str) -> Parameter:
    wanted = keyword.replace(".", "_").lower()
    candidates = [p for p in parameters.values() if not p.is_variadic and p.name.startswith(wanted)]
    exact = [parameter for parameter in candidates if parameter.name == wanted]
    if len(exact or candidates) != 1:
        raise ValueError(f"{shown(name)} has no argument {keyword!r}. {_usage(parameters)}")
    return (exact or candidates)[0]


def _usage(parameters: Mapping[str, Parameter]) -> str:
    return f"It takes {listing(parameters, 12)}."


def shown(name: str) -> str:
    """Return a function's name for a message."""
    return f"{name.lstrip('.')}()" if name[-1].isalnum() else repr(name)


def call(
    name: str,
    implementation: Callable[..., object],
    values: Sequence[Value],
    keywords: Sequence[str | None],
) -> object:
    """Call an implementation with checked arguments. A call on constants gives a constant."""
    parameters = match_arguments(name, implementation, keywords)
    pairs = list(zip(parameters, values, strict=True))
    for position, (parameter, value) in enumerate(pairs):
        if isinstance(value, Basis) and parameter.takes_rows and Basis not in parameter.types:
            before, after = values[:position], values[position + 1 :]
            results = [
                call(name, implementation, [*before, column, *after], keywords)
                for column in value.columns
            ]
            return _side_by_side(name, results, value)

    operands = [value for parameter, value in pairs if parameter.takes_rows]
    columns = [operand for operand in operands if isinstance(operand, Column | Basis)]
    vectors = [operand for operand in operands if isinstance(operand, tuple)]
    if columns and vectors:
        raise ValueError(
            f"The list {listing(vectors[0])} would be matched to the rows by position, which "
            "depends on other rows. To test for several values, write x %in% c(...)."
        )
    size = len(columns[0]) if columns else max(map(len, vectors), default=1)
    positional, by_name = [], {}
    for parameter, value in pairs:
        if parameter.takes_rows:
            converted = _operand(name, parameter, value, size)
        else:
            converted = _setting(name, parameter, value)
        if parameter.is_variadic:
            positional.append(converted)
        else:
            by_name[parameter.name] = converted
    result = implementation(*positional, **by_name)
    if columns or not isinstance(result, Column):
        return result
    return tuple(result.tolist()) if vectors else result.tolist()[0]


def _side_by_side(name: str, results: Sequence[object], basis: Basis) -> Basis:
    columns = [result.values for result in results if isinstance(result, Numbers)]
    if len(columns) < len(results):
        raise ValueError(f"{shown(name)} takes one column, but is given {len(basis.fields)}.")
    return Basis(np.column_stack(columns), basis.fields)


def _operand(name: str, parameter: Parameter, value: Value, size: int) -> Value:
    if isinstance(value, Basis) or (value is None and NoneType in parameter.types):
        return value
    if isinstance(value, Mapping | Contrast):
        raise ValueError(f"{parameter.name} of {shown(name)} must be a column or a number.")
    if not isinstance(value, Column):
        items = value if isinstance(value, tuple) else (value,)
        if len(items) not in (1, size):
            raise ValueError(f"The lists in {shown(name)} differ in length.")
        value = column_of(items).take(np.arange(size) if len(items) > 1 else np.zeros(size, int))
    if isinstance(value, parameter.types):
        return value
    if parameter.types[0] is Basis:
        return Basis(as_numbers(value).values[:, None], (1,))
    return _CONVERSIONS[parameter.types[0]](value)


def _setting(name: str, parameter: Parameter, value: Value) -> Value:
    if isinstance(value, Column | Basis):
        raise ValueError(
            f"{parameter.name!r} of {shown(name)} must be a constant, such as 2 or median(x). A "
            "column there would make the result depend on other rows."
        )
    types = parameter.types
    if isinstance(value, types):
        return value
    if isinstance(value, int | float):
        if float in types:
            return float(value)
        if int in types and value % 1 == 0:
            return int(value)
        if bool in types and value in (0, 1):
            return bool(value)
    if tuple in types and not isinstance(value, Mapping | Contrast):
        return (value,)
    wanted = " or ".join(_DESCRIPTIONS[cls] for cls in types if cls in _DESCRIPTIONS)
    raise ValueError(f"{parameter.name!r} of {shown(name)} must be {wanted}, not {value!r}.")
