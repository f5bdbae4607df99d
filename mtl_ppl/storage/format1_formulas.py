"""Turn a formula of format 1 into the design of format 2, with its columns kept.

Format 1 held a formula's text and formulaic's state. Formulaic parses that text here, and never
runs it.
"""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import NamedTuple

import pandas as pd
from formulaic import Formula
from formulaic.errors import FormulaicError
from formulaic.parser.types import Factor

from mtl_ppl.storage.format1_expressions import call, column, constant, translate
from mtl_ppl.storage.tables import Document


def migrate_formula(old: Document) -> Document:
    """Return the entries of a formula's reader that hold expressions."""
    return {
        "design": _design(old["features"], old["terms"]["display_order"]),
        "offsets": list(map(_only_variable, old["offsets"])),
        "response": old["response"] and _only_variable(old["response"]),
        "failures": old["failures"] and _only_variable(old["failures"]),
    }


def _only_variable(old: Document | str) -> Document:
    if isinstance(old, str):
        return {"name": old, "expression": column(old, holds=None)}
    (variable,) = _variables(old, _parse(old["text"])).values()
    return variable


def _parse(text: str) -> Formula:
    try:
        return Formula(text)
    except (FormulaicError, SyntaxError) as error:
        raise TypeError(f"a formula that cannot be parsed, {text!r}") from error


def _variables(old: Document, formula: Formula) -> dict[str, Document]:
    """Return the variable of each of formulaic's factors, by its text."""
    states, levels = old["learned"] or ({}, {})
    factors = [factor for term in formula for factor in term.factors if not _is_number(factor)]
    # Numbers were read as floats, but kept their dtype if some factor() or C() had them.
    declared = " ".join(each.expr for each in factors if each.expr.startswith(("factor(", "C(")))
    kept = {quoted or plain for quoted, plain in re.findall(r"`([^`]+)`|(\w+)", declared)}
    columns = {
        name: column(name, holds="other" if not is_numeric else None if name in kept else "real")
        for name, is_numeric in old["numeric"].items()
    }
    variables = {}
    for factor in factors:
        if factor.eval_method is Factor.EvalMethod.LOOKUP:
            expression = columns[factor.expr]
        else:
            expression = translate(factor.expr, columns, states)
        found = levels.get(factor.expr)
        if expression.get("function") == "hashed":
            found = range(expression["arguments"][1]["value"])
        variables[factor.expr] = {
            "name": factor.expr,
            "expression": expression,
            "levels": found and [float(x) if isinstance(x, Decimal) else x for x in found],
        }
    return variables


def _is_number(factor: Factor) -> bool:
    return factor.eval_method is Factor.EvalMethod.LITERAL


def _design(old: Document, places: Sequence[int]) -> Document:
    formula = _parse(old["text"])
    by_text = _variables(old, formula)
    products = _products(formula, by_text)
    owners = _owners(old["names"], [product.texts for product in products])
    variables, blocks = list(by_text.values()), []
    position = {text: index for index, text in enumerate(by_text)}
    for index, product in enumerate(products):
        pairs = zip(product.texts, product.reduced, strict=True)
        parts = [{"variable": position[text], "reduced": reduced} for text, reduced in pairs]
        if product.scale != 1:  # as in `2:x`
            parts.append({"variable": len(variables), "reduced": False})
            variables.append(_repeated(product.scale, next(iter(old["numeric"]))))
        if index in owners:
            blocks.append({"parts": parts, "columns": [places[each] for each in owners[index]]})
    return {"variables": variables, "blocks": blocks}


def _repeated(number: float, any_column: str) -> Document:
    """Return a variable that has this number in every row."""
    test = call("is.na", column(any_column, holds=None))
    return {"name": str(number), "expression": call("ifelse", test, *[constant(number)] * 2)}


class _Product(NamedTuple):
    texts: list[str]
    reduced: list[bool]
    scale: float


def _products(formula: Formula, variables: Mapping[str, Document]) -> list[_Product]:
    """Return the products that formulaic made, by giving it made-up names and two made-up rows."""
    has_interactions = any(len(term.factors) > 1 for term in formula)
    if not (has_interactions or any(map(_spans_intercept, variables.values()))):
        plain = ([f.expr for f in term.factors if not _is_number(f)] for term in formula)
        return [_Product(texts, [False] * len(texts), 1) for texts in plain]
    texts = {f"v{index}": text for index, text in enumerate(variables)}
    names = {text: name for name, text in texts.items()}
    rows = {
        name: ["a", "b"] if _spans_intercept(variables[text]) else [0.0, 1.0]
        for name, text in texts.items()
    }
    terms = (
        ":".join(f.expr if _is_number(f) else names[f.expr] for f in term.factors)
        for term in formula
    )
    matrix = Formula(" + ".join(["0", *terms])).get_model_matrix(pd.DataFrame(rows), output="numpy")
    return [
        _Product(
            texts=[texts[each.factor.expr] for each in scoped.factors],
            reduced=[each.reduced for each in scoped.factors],
            scale=scoped.scale,
        )
        for term in matrix.model_spec.structure
        for scoped in term.scoped_terms
    ]


def _spans_intercept(variable: Document) -> bool:
    expression = variable["expression"]
    settings = dict(
        zip(expression.get("keywords", ()), expression.get("arguments", ()), strict=True)
    )
    match expression.get("function"):
        case "bs":
            return bool(settings["intercept"]["value"])
        case "C":
            return bool(settings["spans_intercept"]["value"])
        case "hashed":
            return False
    return variable["levels"] is not None


def _owners(names: Sequence[str], products: Sequence[list[str]]) -> dict[int, list[int]]:
    """Return the columns of each product. A name belongs to the longest product that it fits."""
    exact = {":".join(texts) or "Intercept": index for index, texts in enumerate(products)}
    longest_first = sorted(range(len(products)), key=lambda index: -len(products[index]))

    def fits(name: str, index: int) -> bool:
        pattern = ":".join(rf"{re.escape(text)}(\[.*\])?" for text in products[index])
        return name.startswith(tuple(products[index][:1])) and bool(
            re.fullmatch(pattern, name, re.S)
        )

    owners: dict[int, list[int]] = {}
    for position, name in enumerate(names):
        found = [exact[name]] if name in exact else [i for i in longest_first if fits(name, i)]
        owners.setdefault(found[0], []).append(position)
    return owners
