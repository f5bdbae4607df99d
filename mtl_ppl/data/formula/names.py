"""Turn syntax into an expression, by finding what each name stands for.

A name before parentheses is a function, and any other is a column or else a constant. So a column
may be called `scale`, `T` or `np`. A name with dots is first taken whole, and then as a column
followed by its attributes.
"""

from collections.abc import Collection as Names
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

from mtl_ppl.data.formula.expressions import Call, Constant, Expression, Input
from mtl_ppl.data.formula.functions import FUNCTIONS, look_up, suggestion
from mtl_ppl.data.formula.functions.base import RowWise, match_arguments
from mtl_ppl.data.formula.functions.constants import CONSTANTS, SETTINGS
from mtl_ppl.data.formula.syntax import (
    Application,
    Attribute,
    Collection,
    Conditional,
    Dictionary,
    Group,
    Lambda,
    Literal,
    Name,
    Node,
    Operation,
    Precedence,
    Prefixed,
    Slice,
    Subscript,
    show,
)
from mtl_ppl.support.messages import listing

_PACKAGES = ("base", "stats", "splines", "dplyr", "tidyr", "lubridate", "lme4", "MASS", "boot")
_ACCESSORS = ("str", "dt", "cat")
_PROPERTIES = (*_ACCESSORS, "values", "size", "shape", "index")
_OPERATORS = {"**": "^", "%": "%%", "//": "%/%", "<<": "np.left_shift", ">>": "np.right_shift"}
# These take any number of operands, or a sum of hundreds would be too deep to recurse into.
_JOINED = ("+", "&", "|")
# What these mean when they are given a list of columns, as in `np.mean([x, z], axis=0)`.
_ACROSS = {"sum": "rowSums", "np.sum": "rowSums", "np.mean": "rowMeans"}
# In a lambda, these names are given one row's value, and not a column.
_IN_A_LAMBDA = {"max": "pmax", "min": "pmin", "len": "nchar", ".replace": ".str.replace"}


@dataclass(frozen=True)
class Scope:
    """The names in reach: the frame's columns, and the parameters of any enclosing lambdas."""

    columns: Names[str]
    parameters: Mapping[str, Expression] = field(default_factory=dict)
    by_row: bool = False  # whether this is inside a lambda that is given one row at a time

    def resolve(self, node: Node) -> Expression:
        match node:
            case Literal(value):
                return Constant(value)
            case Group(inner) | Collection("{", (inner,)) | Prefixed("+", inner):
                return self.resolve(inner)
            case Name():
                return self._whole(node.text) or self._dotted(node)
            case Attribute():
                return self._method(node, (), ())
            case Prefixed(operator, operand):
                return Call.of("unary -" if operator == "-" else operator, self.resolve(operand))
            case Operation():
                return self._operation(node)
            case Application():
                return self._application(node)
            case Subscript():
                return self._subscript(node)
            case Collection(_, items):
                return self._list(items)
            case Dictionary(keys, values):
                return Call.of("{}", self._list(keys), self._list(values))
            case Conditional(test, yes, no):
                return Call.of("ifelse", *map(self.resolve, (test, yes, no)))
        raise ValueError("A lambda can only be the argument of .map() or .apply().")

    def column(self, name: str) -> Input:
        """Return the column, or raise an error that names it."""
        if name not in self.columns:
            hint = suggestion(name, self.columns) or "A formula does not see your variables. "
            raise ValueError(
                f"The data has no column {name!r}. {hint}Its columns: {listing(self.columns, 20)}."
            )
        return Input(name)

    def _whole(self, name: str) -> Expression | None:
        if name in self.parameters:
            return self.parameters[name]
        if name in self.columns:
            return Input(name)
        return Constant(CONSTANTS[name]) if name in CONSTANTS else None

    def _dotted(self, name: Name) -> Expression:
        """Resolve a name such as `d.dt.year`. One such as `x.mean` is a column that is absent."""
        _, words = self._owner_of(name) or (None, [""])
        if words[0] in _PROPERTIES or name.text.partition(".")[0] in self.parameters:
            return self._method(name, (), ())
        return self.column(name.text)

    def _list(self, items: Sequence[Node]) -> Expression:
        return Call.of("[]", *map(self.resolve, items))

    def _operation(self, node: Operation) -> Expression:
        operands = list(map(self.resolve, node.operands))
        if node.precedence is Precedence.COMPARISON:
            pairs = zip(node.operators, pairwise(operands), strict=True)
            tests = [_comparison(operator, *sides) for operator, sides in pairs]
            return tests[0] if len(tests) == 1 else Call.of("&", *tests)
        if node.precedence is Precedence.COLON and all(map(_is_factor, operands)):
            settings = Constant(":"), Constant(True)
            keywords = (*[None] * len(operands), "sep", "lex_order")
            return Call("interaction", (*operands, *settings), keywords)
        result = operands[0]
        for operator, operand in zip(node.operators, operands[1:], strict=True):
            if operator in _JOINED and isinstance(result, Call) and result.function == operator:
                result = Call.of(operator, *result.arguments, operand)
            else:
                result = Call.of(_OPERATORS.get(operator, operator), result, operand)
        return result

    def _application(self, node: Application) -> Expression:
        function, arguments, keywords = node.function, node.arguments, node.keywords
        if not isinstance(function, Name):
            return self._method(function, arguments, keywords)
        package, _, name = function.text.rpartition("::")
        name = name if package in _PACKAGES else function.text
        match name, arguments:
            case "Q", (Literal(str(column)),):
                return self.column(column)
            case (("I" | "c"), (only,)):
                return self.resolve(only)
            case "diff", (Application(Name("range"), inner, inner_keywords),):
                return self._call("np.ptp", [], inner, inner_keywords)
            case "np.column_stack", (Collection(_, items),):
                return Call.of("cbind", *map(self.resolve, items))
            case _, (Collection(_, items), *axis) if name in _ACROSS and (
                axis == ([] if name == "sum" else [Literal(0)])
            ):
                return Call.of(_ACROSS[name], Call.of("cbind", *map(self.resolve, items)))
            case "np.select", (Collection(_, tests), Collection(_, choices), *default):
                result = self.resolve(default[0]) if default else Constant(0)
                for test, choice in reversed(list(zip(tests, choices, strict=True))):
                    result = Call.of("np.where", self.resolve(test), self.resolve(choice), result)
                return result
            case "poly", (_, Name() | Application(), *_) if (
                keywords[1] is None and "degree" in keywords
            ):
                name = "polym"
            case "range", (Literal(), *_):
                name = "np.arange"
        is_function = name in FUNCTIONS and bool(arguments)
        if not is_function and self._owner_of(function):
            return self._method(function, arguments, keywords)
        return self._call(name, [], arguments, keywords)

    def _owner_of(self, name: Name) -> tuple[Expression, list[str]] | None:
        """Split a name into its longest start that is a column, and the attributes after that."""
        words = [] if name.quoted else name.text.split(".")
        for end in range(len(words) - 1, 0, -1):
            if owner := self._whole(".".join(words[:end])):
                return owner, words[end:]
        return None

    def _attributes(self, node: Node) -> tuple[Expression, list[str]]:
        """Return what a run of attributes starts from, and their names."""
        if isinstance(node, Attribute):
            owner, words = self._attributes(node.owner)
            return owner, words + node.name.split(".")
        if isinstance(node, Name) and not self._whole(node.text):
            return self._owner_of(node) or (self.column(node.text), [])
        return self.resolve(node), []

    def _method(
        self, node: Node, arguments: Sequence[Node], keywords: Sequence[str | None]
    ) -> Expression:
        owner, words = self._attributes(node)
        while words:
            length = 2 if words[0] in _ACCESSORS else 1
            name, words = "." + ".".join(words[:length]), words[length:]
            if words:
                owner = self._call(name, [owner], (), ())
            elif name in (".map", ".apply", ".pipe") and len(arguments) == 1:
                owner = self._mapped(owner, arguments[0], by_row=name != ".pipe")
            else:
                owner = self._call(name, [owner], arguments, keywords)
        return owner

    def _mapped(self, owner: Expression, function: Node, by_row: bool) -> Expression:
        """Resolve `owner.map(function)`. In a lambda, the parameter stands for the owner."""
        if isinstance(function, Name) and not function.quoted:
            function = Lambda("value", Application(function, (Name("value"),), (None,)))
        if not isinstance(function, Lambda):
            return self._call(".map", [owner], [function], [None])
        parameters = {**self.parameters, function.parameter: owner}
        return replace(self, parameters=parameters, by_row=by_row).resolve(function.body)

    def _call(
        self,
        name: str,
        owners: list[Expression],
        arguments: Sequence[Node],
        keywords: Sequence[str | None],
    ) -> Expression:
        name = _IN_A_LAMBDA.get(name, name) if self.by_row else name
        function = look_up(name)
        keywords = (*[None] * len(owners), *keywords)
        implementation = function.apply if isinstance(function, RowWise) else function.learn
        parameters = match_arguments(name, implementation, keywords)[len(owners) :]
        resolved = [
            Constant(SETTINGS[node.text])
            if isinstance(node, Name) and node.text in SETTINGS and not parameter.takes_rows
            else self.resolve(node)
            for node, parameter in zip(arguments, parameters, strict=True)
        ]
        return Call(name, (*owners, *resolved), keywords)

    def _subscript(self, node: Subscript) -> Expression:
        owner, words = self._attributes(node.owner)
        is_text = words == ["str"] or (self.by_row and not words)
        match node.indices:
            case (key,) if _is_call(owner, "{}") and not isinstance(key, Slice):
                return Call.of(".get", owner, self.resolve(key))
            case (Slice(bounds),) if is_text:
                limits = (Constant(None) if end is None else self.resolve(end) for end in bounds)
                return Call.of(".str.slice", owner, *limits)
            case (Literal() | Prefixed("-", Literal()) as position,) if is_text:
                return Call.of(".str.get", owner, self.resolve(position))
            case (Slice(() | (None, None) as rows), index) if not isinstance(index, Slice):
                first = Constant(0 if rows else 1)
                return Call.of("[,]", self.resolve(node.owner), self.resolve(index), first)
        raise ValueError(
            f"Indexing, as in {show(node)}, depends on other rows, so it would change at "
            "prediction. Choose between values with ifelse(), or compute it as a column."
        )


def _is_call(expression: Expression, *functions: str) -> bool:
    return isinstance(expression, Call) and expression.function in functions


def _is_factor(expression: Expression) -> bool:
    return isinstance(expression, Input) or _is_call(expression, "factor", "as.factor")


def _comparison(operator: str, left: Expression, right: Expression) -> Expression:
    if operator == "not in":
        return Call.of("!", _comparison("in", left, right))
    is_list = _is_call(right, "[]", "{}", "c", ":", "np.arange")
    return Call.of("%in%" if operator == "in" and is_list else operator, left, right)
