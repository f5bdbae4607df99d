"""The syntax tree of a formula, the precedence of its operators, and its printed form."""

from dataclasses import dataclass
from enum import IntEnum, auto
from typing import TypeAlias


class Precedence(IntEnum):
    """R's order, from the loosest to the tightest, with Python's operators fitted in."""

    LAMBDA = auto()
    CONDITIONAL = auto()
    OR = auto()
    AND = auto()
    NOT = auto()
    COMPARISON = auto()
    SHIFT = auto()
    SUM = auto()
    PRODUCT = auto()
    PERCENT = auto()
    COLON = auto()
    SIGN = auto()
    POWER = auto()
    ATOM = auto()


INFIX = {
    **dict.fromkeys(["|", "||", "or"], Precedence.OR),
    **dict.fromkeys(["&", "&&", "and"], Precedence.AND),
    **dict.fromkeys(["==", "!=", "<", "<=", ">", ">=", "in", "not in"], Precedence.COMPARISON),
    **dict.fromkeys(["<<", ">>"], Precedence.SHIFT),
    **dict.fromkeys(["+", "-"], Precedence.SUM),
    **dict.fromkeys(["*", "/", "//", "%"], Precedence.PRODUCT),
    **dict.fromkeys(["%%", "%/%", "%in%"], Precedence.PERCENT),
    ":": Precedence.COLON,
    **dict.fromkeys(["^", "**"], Precedence.POWER),
}
PREFIX = {
    **dict.fromkeys(["!", "not"], Precedence.NOT),
    **dict.fromkeys(["-", "+", "~"], Precedence.SIGN),
}
CLOSING = {"(": ")", "[": "]", "{": "}"}


@dataclass(frozen=True)
class Name:
    """A name, which may have dots, as `log.radon`, `np.log` and `x.mean` do."""

    text: str
    quoted: bool = False  # whether it was in backticks


@dataclass(frozen=True)
class Literal:
    value: int | float | str


@dataclass(frozen=True)
class Group:
    """Parentheses."""

    inner: "Node"


@dataclass(frozen=True)
class Prefixed:
    operator: str
    operand: "Node"


@dataclass(frozen=True)
class Operation:
    """A run of operators of one precedence, such as `a + b - c`, so that long sums stay flat."""

    operands: tuple["Node", ...]
    operators: tuple[str, ...]

    @property
    def precedence(self) -> Precedence:
        return INFIX[self.operators[0]]


@dataclass(frozen=True)
class Application:
    """A call. Each argument has a keyword, which is None if it was given by position."""

    function: "Node"
    arguments: tuple["Node", ...]
    keywords: tuple[str | None, ...]


@dataclass(frozen=True)
class Attribute:
    """What follows a dot that is not inside a `Name`, as in `(x + z).abs`. It may have dots."""

    owner: "Node"
    name: str


@dataclass(frozen=True)
class Slice:
    """`start:stop:step`, with None for each that is left out. R's empty index has no bounds."""

    bounds: tuple["Node | None", ...]


@dataclass(frozen=True)
class Subscript:
    owner: "Node"
    indices: tuple["Node | Slice", ...]


@dataclass(frozen=True)
class Collection:
    """A list, a tuple or a set. `{x + z}` is also a way to write `I(x + z)`."""

    bracket: str
    items: tuple["Node", ...]


@dataclass(frozen=True)
class Dictionary:
    keys: tuple["Node", ...]
    values: tuple["Node", ...]


@dataclass(frozen=True)
class Lambda:
    parameter: str
    body: "Node"


@dataclass(frozen=True)
class Conditional:
    """`yes if test else no`."""

    test: "Node"
    yes: "Node"
    no: "Node"


Node: TypeAlias = (
    Name | Literal | Group | Prefixed | Operation | Application | Attribute | Subscript
    | Collection | Dictionary | Lambda | Conditional
)  # fmt: skip


def ungrouped(node: Node) -> Node:
    """Return what is inside any parentheses."""
    return ungrouped(node.inner) if isinstance(node, Group) else node


def show(node: Node, least: int = Precedence.LAMBDA) -> str:
    """Print a node with Python's spacing, in parentheses if it binds less tightly than `least`."""
    node = ungrouped(node)
    return f"({_text(node)})" if _precedence(node) < least else _text(node)


def _precedence(node: Node) -> Precedence:
    match node:
        case Operation():
            return node.precedence
        case Prefixed(operator):
            return PREFIX[operator]
        case Conditional():
            return Precedence.CONDITIONAL
        case Lambda():
            return Precedence.LAMBDA
    return Precedence.ATOM


def _text(node: Node) -> str:
    match node:
        case Name(text, quoted):
            return f"`{text}`" if quoted else text
        case Literal(value):
            return repr(value)
        case Group(inner):
            return _text(inner)
        case Prefixed("not", operand):
            return f"not {show(operand, Precedence.NOT)}"
        case Prefixed(operator, operand):
            return operator + _operand(operator, operand, PREFIX[operator])
        case Operation():
            return _operation(node)
        case Application(function, arguments, keywords):
            pairs = zip(keywords, map(show, arguments), strict=True)
            inside = ", ".join(f"{keyword}={text}" if keyword else text for keyword, text in pairs)
            return f"{show(function, Precedence.ATOM)}({inside})"
        case Attribute(owner, name):
            return f"{show(owner, Precedence.ATOM)}.{name}"
        case Subscript(owner, indices):
            return f"{show(owner, Precedence.ATOM)}[{', '.join(map(_index, indices))}]"
        case Collection("(", (item,)):
            return f"({show(item)},)"
        case Collection(bracket, items):
            return bracket + ", ".join(map(show, items)) + CLOSING[bracket]
        case Dictionary(keys, values):
            entries = zip(map(show, keys), map(show, values), strict=True)
            return "{" + ", ".join(map(": ".join, entries)) + "}"
        case Lambda(parameter, body):
            return f"lambda {parameter}: {show(body)}"
        case Conditional(test, yes, no):
            return f"{show(yes, Precedence.OR)} if {show(test, Precedence.OR)} else {show(no)}"


def _operation(node: Operation) -> str:
    level = node.precedence
    first, *others = node.operands
    groups_leftwards = level not in (Precedence.POWER, Precedence.COMPARISON)
    pieces = [_operand(node.operators[0], first, level if groups_leftwards else level + 1)]
    for operator, operand in zip(node.operators, others, strict=True):
        pieces.append(operator if operator in ("^", ":") else f" {operator} ")
        pieces.append(_operand(operator, operand, level + (level != Precedence.POWER)))
    return "".join(pieces)


def _operand(operator: str, node: Node, least: int) -> str:
    """Print an operand. Parentheses around a comparison are kept, since Python needs them."""
    is_comparison = _precedence(ungrouped(node)) == Precedence.COMPARISON
    if operator in ("&", "|", "!") and isinstance(node, Group) and is_comparison:
        least = Precedence.ATOM
    return show(node, least)


def _index(index: Node | Slice) -> str:
    if isinstance(index, Slice):
        return ":".join("" if bound is None else show(bound) for bound in index.bounds)
    return show(index)
