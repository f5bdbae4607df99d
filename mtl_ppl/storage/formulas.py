"""Which formulas may be evaluated on the word of a file: arithmetic and known transforms."""

import ast
from collections.abc import Collection

import numpy as np
from formulaic.utils.code import sanitize_variable_names

from mtl_ppl.data.encoding import code_in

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


def untrusted(text: str, columns: Collection[str]) -> str | None:
    """Return an expression in this bar-free formula that does more, if there is one."""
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
