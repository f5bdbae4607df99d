"""Turn the Python code in a formula of format 1 into an expression of format 2.

The code is parsed and never run, and keeps the meaning that it had. Python's operators become
NumPy's functions, so `^` stays XOR, and what formulaic's transforms learned becomes constants.
Code that no expression stands for becomes a call of a function that does not exist. The fit then
still opens, and only reading new data is refused.
"""

import ast
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from mtl_ppl.storage.tables import Document

_UFUNCS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "mod",
    ast.Pow: "power",
    ast.BitAnd: "bitwise_and",
    ast.BitOr: "bitwise_or",
    ast.BitXor: "bitwise_xor",
    ast.LShift: "left_shift",
    ast.RShift: "right_shift",
    ast.UAdd: "positive",
    ast.USub: "negative",
    ast.Invert: "invert",
    ast.Not: "logical_not",
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
}
_CONSTANTS = {
    **{"np.pi": math.pi, "np.e": math.e, "np.inf": math.inf, "np.nan": math.nan},
    **{name: name for name in ("int", "float", "bool", "str", "object")},
    **{f"np.{name}": name for name in ("int8", "int16", "int32", "int64", "float32", "float64")},
}
_RENAMED = {"log": "np.log", "range": "np.arange", "cs": "cr"}
_IN_A_LAMBDA = {"max": "pmax", "min": "pmin", "len": "nchar", ".replace": ".str.replace"}
# The parameters of formulaic's classes of contrasts.
_CONTRASTS = {
    "treatment": ["base"],
    "SAS": ["base"],
    "sum": [],
    "helmert": ["reverse", "scale"],
    "diff": ["backward"],
    "poly": ["scores"],
    "custom": ["contrasts", "names"],
}
_BS = "x df knots degree include_intercept lower_bound upper_bound extrapolation"
_TEXT_OR_NAME = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|`([^`]+)`""")


def column(name: str, holds: str | None) -> Document:
    return {"kind": "column", "name": name, "holds": holds}


def constant(value: object) -> Document:
    return {"kind": "constant", "value": value}


def call(function: str, *arguments: Document, **keywords: Document) -> Document:
    return {
        "kind": "call",
        "function": function,
        "arguments": [*arguments, *keywords.values()],
        "keywords": [*[None] * len(arguments), *keywords],
    }


def translate(code: str, columns: Mapping[str, Document], states: Document) -> Document:
    """Return the expression for some code, given the columns and each transform's state."""
    names = dict(columns)
    aliases: dict[str, str] = {}

    def unquoted(match: re.Match[str]) -> str:
        if match[2] is None:
            return match[0]
        placeholder = f"_quoted_{len(aliases)}_"
        names[placeholder] = columns[match[2]]
        aliases[placeholder] = re.sub(r"\W|^(?=\d)", "_", match[2])
        return placeholder

    try:
        tree = ast.parse(_TEXT_OR_NAME.sub(unquoted, code), mode="eval")
        return _Translator(names, aliases, states).expression(tree.body)
    except (AttributeError, LookupError, SyntaxError, TypeError, ValueError):
        return call(f"{{{code}}}")


def _bound(node: ast.Call, parameters: str | Sequence[str]) -> dict[str, ast.expr]:
    names = parameters.split() if isinstance(parameters, str) else parameters
    return dict(zip(names, node.args, strict=False)) | {str(k.arg): k.value for k in node.keywords}


def _literal(node: ast.expr | None, default: object = None) -> object:
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "np.array":
        node = node.args[0]
    return default if node is None else ast.literal_eval(node)


def _vector(values: object) -> Document:
    return constant(tuple(np.ravel(values).tolist()))  # type: ignore[call-overload]


def _is_number(expression: Document) -> bool:
    """Whether it surely holds no truth values, two columns of which `+` combined by OR."""
    is_constant = type(expression.get("value")) in (int, float)
    return is_constant or expression.get("holds") == "real" or expression.get("function") == "+"


@dataclass(frozen=True)
class _Translator:
    """Translates a syntax tree, or raises if the code or its state is of an unknown form."""

    names: Mapping[str, Document]  # the columns, and the parameters of enclosing lambdas
    aliases: Mapping[str, str]  # formulaic's name for each column that is in backticks
    states: Document
    by_row: bool = False  # whether this is inside a lambda that is given one row at a time

    def expression(self, node: ast.expr | None) -> Document:
        match node:
            case None:
                return constant(None)
            case ast.Constant(None | int() | float() | str() as value):
                return constant(value)
            case ast.Name(name) if name in self.names:
                return self.names[name]
            case ast.Name() | ast.Attribute() if ast.unparse(node) in _CONSTANTS:
                return constant(_CONSTANTS[ast.unparse(node)])
            case ast.Attribute(_, name) if name != "codes":
                return self._method(node, [], {})
            case ast.BinOp(_, ast.Add()):
                return self._sum(node)
            case ast.BinOp(left, operator, right):
                return call(f"np.{_UFUNCS[type(operator)]}", *self._all([left, right]))
            case ast.UnaryOp(operator, operand):
                return call(f"np.{_UFUNCS[type(operator)]}", self.expression(operand))
            case ast.Compare(left, operators, rights):
                sides = pairwise(self._all([left, *rights]))
                tests = list(map(_comparison, operators, sides))
                return tests[0] if len(tests) == 1 else call("&", *tests)
            case ast.BoolOp(operator, [first, *others]):
                rest = others[0] if len(others) == 1 else ast.BoolOp(operator, others)
                return call(type(operator).__name__.lower(), *self._all([first, rest]))
            case ast.IfExp(test, yes, no):
                return call("np.where", *self._all([test, yes, no]))
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                return call("[]", *self._all(items))
            case ast.Dict(keys, values):
                return call("{}", call("[]", *self._all(keys)), call("[]", *self._all(values)))
            case ast.Subscript(owner, index):
                return self._subscript(owner, index)
            case ast.Call():
                return self._call(node)
        raise ValueError(node)

    def _all(self, nodes: Sequence[ast.expr | None]) -> list[Document]:
        return list(map(self.expression, nodes))

    def _sum(self, node: ast.expr) -> Document:
        """Translate a sum in a loop, and keep it flat, since it may have hundreds of terms."""
        later: list[ast.expr] = []
        while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
            later, node = [node.right, *later], node.left
        total = self.expression(node)
        for term in self._all(later):
            if total.get("function") == "+":
                total = call("+", *total["arguments"], term)
            else:
                is_plain = self.by_row or _is_number(total) or _is_number(term)
                total = call("+" if is_plain else "np.add", total, term)
        return total

    def _subscript(self, owner: ast.expr, index: ast.expr) -> Document:
        match owner, index:
            case ast.Dict(), _:
                return call(".get", *self._all([owner, index]))
            case _, ast.Tuple([ast.Slice(None, None, None), position]):
                return call("[,]", *self._all([owner, position]), constant(0))
            case ast.Attribute(text, "str"), _:
                owner = text
            case _ if not self.by_row:
                raise ValueError(owner)
        if isinstance(index, ast.Slice):
            return call(".str.slice", *self._all([owner, index.lower, index.upper, index.step]))
        return call(".str.get", *self._all([owner, index]))

    def _method(
        self, node: ast.Attribute, arguments: list[Document], keywords: dict[str, Document]
    ) -> Document:
        owner, name = node.value, f".{node.attr}"
        if isinstance(owner, ast.Attribute) and owner.attr in ("str", "dt", "cat"):
            name, owner = f".{owner.attr}{name}", owner.value
        return call(self._renamed(name), self.expression(owner), *arguments, **keywords)

    def _renamed(self, name: str) -> str:
        return (
            _IN_A_LAMBDA[name] if self.by_row and name in _IN_A_LAMBDA else _RENAMED.get(name, name)
        )

    def _call(self, node: ast.Call) -> Document:
        name = self._renamed(ast.unparse(node.func))
        match node.func, name, node.args:
            case _, "I", [only]:
                return self.expression(only)
            case _, "Q", [ast.Constant(str(quoted))]:
                return self.names[quoted]
            case _, "exp10", [only]:
                return call("np.power", self.expression(only), constant(10))
            case _, "np.column_stack", [ast.List(items) | ast.Tuple(items)]:
                return call("cbind", *self._all(items))
            case _, "sum" | "np.sum" | "np.mean", [ast.List(items), *_] if (
                _literal(_bound(node, "a axis").get("axis"), 0 if name == "sum" else None) == 0
            ):
                across = "rowMeans" if name == "np.mean" else "rowSums"
                return call(across, call("cbind", *self._all(items)))
            case _, "np.select", [ast.List(tests), ast.List(choices), *_]:
                result = self.expression(
                    _bound(node, "a b default").get("default", ast.Constant(0))
                )
                for test, choice in zip(tests[::-1], choices[::-1], strict=True):
                    result = call("np.where", *self._all([test, choice]), result)
                return result
            case _, "hashed", [x, *_]:
                levels = _literal(_bound(node, "x levels")["levels"])
                return call("hashed", self.expression(x), constant(levels))
            case _, "C" | "factor", _:
                return self._factor(_bound(node, "data contrasts"))
            case _, "scale" | "center" | "standardize" | "poly" | "bs" | "cr" | "cc", [x, *_]:
                return self._transform(name, self.expression(x), node)
            case ast.Attribute(owner, "map" | "apply" | "pipe" as method), _, [function]:
                return self._mapped(self.expression(owner), function, by_row=method != "pipe")
        arguments = self._all(node.args)
        keywords = {str(each.arg): self.expression(each.value) for each in node.keywords}
        if isinstance(node.func, ast.Attribute) and not re.fullmatch(r"np\.[\w.]+", name):
            return self._method(node.func, arguments, keywords)
        return call(name, *arguments, **keywords)

    def _mapped(self, owner: Document, function: ast.expr, by_row: bool) -> Document:
        match function:
            case ast.Lambda(ast.arguments(args=[ast.arg(parameter)]), body):
                pass
            case ast.Name() | ast.Attribute():
                parameter, body = "value", ast.Call(function, [ast.Name("value")], [])
            case _:
                return call(".map", owner, self.expression(function))
        return replace(self, names={**self.names, parameter: owner}, by_row=by_row).expression(body)

    def _factor(self, arguments: dict[str, ast.expr]) -> Document:
        scheme, options = "treatment", {}
        if (given := arguments.get("contrasts")) and ast.unparse(given) != "None":
            name = ast.unparse(given.func if isinstance(given, ast.Call) else given)
            scheme = name.removeprefix("contr.") if name.startswith("contr.") else name.lower()
            if scheme not in _CONTRASTS:
                scheme, options = "custom", {"contrasts": _literal(given)}
            elif isinstance(given, ast.Call):
                options = {
                    "base" if key == "reference" else key: _literal(value)
                    for key, value in _bound(given, _CONTRASTS[scheme]).items()
                }
        return call(
            "C",
            self.expression(arguments["data"]),
            scheme=constant(scheme),
            options=constant(options),
            spans_intercept=constant(_literal(arguments.get("spans_intercept"), True)),
        )

    def _transform(self, name: str, x: Document, node: ast.Call) -> Document:
        """Return a transform with its state, which formulaic kept under the call's text."""
        key = re.sub(r"_quoted_\d+_", lambda match: self.aliases[match[0]], ast.unparse(node))
        state = self.states[key]
        if name == "poly":
            degree = self.expression(_bound(node, "x degree").get("degree", ast.Constant(1)))
            recurrence = {k: _vector([row[i] for i in sorted(row)]) for k, row in state.items()}
            return call("poly", x, degree=degree, **recurrence)
        if name == "bs":
            given = _bound(node, _BS)
            return call(
                "bs",
                x,
                knots=_vector(state["knots"]),
                degree=self.expression(given.get("degree", ast.Constant(3))),
                intercept=constant(_literal(given.get("include_intercept"), False)),
                extrapolation=self.expression(given.get("extrapolation")),
            )
        if name in ("cr", "cc"):
            rows = state["constraints"]
            return call(
                "cc" if state["cyclic"] else "cr",
                x,
                knots=_vector(state["knots"]),
                constraints=constant(None if rows is None else tuple(map(tuple, rows.tolist()))),
                extrapolation=constant(_literal(_bound(node, "").get("extrapolation"), "extend")),
            )
        # A spline that was scaled has a state for each of its columns.
        columns = [state] if "ddof" in state else list(state.values())
        return call(
            "scale",
            x,
            center=_vector([0 if each["center"] is None else each["center"] for each in columns]),
            scale=_vector([1 if each["scale"] is None else each["scale"] for each in columns]),
        )


def _comparison(operator: ast.cmpop, sides: tuple[Document, Document]) -> Document:
    if isinstance(operator, ast.NotIn):
        return call("!", _comparison(ast.In(), sides))
    if isinstance(operator, ast.In):
        return call(
            "%in%" if sides[1].get("function") in ("[]", "{}", "np.arange") else "in", *sides
        )
    return call(f"np.{_UFUNCS[type(operator)]}", *sides)
