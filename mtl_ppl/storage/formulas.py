"""Which saved formulas are safe to evaluate: those of arithmetic and known transforms alone."""

import ast
from collections.abc import Collection, Iterator

import numpy as np
from formulaic.utils.code import sanitize_variable_names

from mtl_ppl.data.encoding import code_in
from mtl_ppl.data.formula import texts_of
from mtl_ppl.storage.tables import Document, without
from mtl_ppl.support.messages import warn

_FUNCTIONS = {
    *("I", "abs", "exp", "exp2", "log", "log10", "log1p", "log2", "sqrt"),
    *("bs", "cc", "center", "cr", "cs", "poly", "scale", "standardize"),
    *("C", "factor", "Diff", "Helmert", "Poly", "Sum", "Treatment"),
}
_MEMBERS = {
    "np": {name for name, value in vars(np).items() if isinstance(value, np.ufunc)}
    | {"clip", "e", "inf", "pi", "round", "where"},
    "contr": {"SAS", "diff", "helmert", "poly", "sum", "treatment"},
}
_SYNTAX = (
    ast.BinOp | ast.UnaryOp | ast.Compare | ast.List | ast.Tuple | ast.Load
    | ast.operator | ast.unaryop | ast.cmpop
)  # fmt: skip
# Formulaic pastes an expression into other source text, which these could break out of.
_BREAKING = frozenset("\"'`\\{}\n\r")


def require_trusted(section: Document, formula: str | None) -> None:
    """Refuse any expression in the section that is not safe, unless it is in the user's formula."""
    for expression in _expressions(section):
        text = expression["expression"]
        if formula is not None:
            if text not in texts_of(formula):
                raise ValueError(f"The saved formula has {text!r}, and the one passed does not.")
        elif code := untrusted(text, expression["numeric_columns"]):
            raise ValueError(
                f"The saved formula has {code!r}, which is more than arithmetic and the usual "
                "transforms, so it is not run on the word of a file. If it is yours, pass the "
                "whole formula again: load(path, formula=...)."
            )


def warn_if_untrusted(section: Document) -> None:
    """Tell the user who is saving if `require_trusted` will ask for the formula."""
    for expression in _expressions(section):
        if code := untrusted(expression["expression"], expression["numeric_columns"]):
            warn(
                f"{code!r} is more than arithmetic and the usual transforms, so loading this file "
                "will need the formula again: load(path, formula=...)."
            )


def _expressions(node: object) -> Iterator[Document]:
    """Find the saved expressions at any depth, so that a new place for one cannot be missed."""
    if isinstance(node, dict):
        if "expression" in node:
            yield node
        # Under these two, the keys are the user's columns, and one may be named "expression".
        yield from _expressions(list(without(node, "numeric_columns", "learned").values()))
    elif isinstance(node, list | tuple):
        for item in node:
            yield from _expressions(item)


def untrusted(text: str, columns: Collection[str]) -> str | None:
    """Return the first unsafe piece of code in a formula that has no bars, if there is one."""
    return next((code for code in code_in(text) if not _is_plain(code, columns)), None)


def _is_plain(code: str, columns: Collection[str]) -> bool:
    quoted: dict[str, str] = {}
    try:
        tree = ast.parse(sanitize_variable_names(code, {}, quoted), mode="eval")
    except SyntaxError:
        return False

    def allows(node: ast.AST) -> bool:
        match node:
            case ast.Name(name):
                name = quoted.get(name, name)
                return _BREAKING.isdisjoint(name) and (name in columns or name in _FUNCTIONS)
            case ast.Constant(value):
                return _BREAKING.isdisjoint(repr(value).strip("'"))
            case ast.Attribute(ast.Name(owner), member):
                return member in _MEMBERS.get(owner, ())
            case ast.Call(ast.Name(name)) if name not in _FUNCTIONS:
                return False
            case ast.Call(ast.Name() | ast.Attribute()):
                return all(map(allows, ast.iter_child_nodes(node)))
            case ast.keyword(str(name), value):
                return not name.startswith("_") and allows(value)
        return isinstance(node, _SYNTAX) and all(map(allows, ast.iter_child_nodes(node)))

    return allows(tree.body)
