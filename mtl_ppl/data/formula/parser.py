"""Parse a formula's text, in which R's spellings and Python's may be mixed.

No word is reserved. `if`, `in` and the like are operators only where a name could not stand, so
any of them can be a column.
"""

import re
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import NamedTuple, TypeVar

from mtl_ppl.data.formula.syntax import (
    CLOSING,
    INFIX,
    PREFIX,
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
)

T = TypeVar("T")

EXAMPLE = "'y ~ x + (x | task)'"

# Anything but a space or ASCII punctuation other than "." and "_". `\w` lacks combining marks.
_LETTER = r"[^\s!-\-/:-@\[-^`{-~]"
_TOKEN = re.compile(
    rf"""\s+ | \#[^\n]*
    | (?P<TEXT> r?(?: "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*' ))
    | `(?P<QUOTED> (?:\\`|[^`])+ )`
    | (?P<NUMBER> (?:[0-9]+(?:_[0-9]{{3}})*\.?[0-9]* | \.[0-9]+) (?:[eE][-+]?[0-9]+)? L?
        (?!{_LETTER}) )
    | (?P<NAME> {_LETTER}+ (?: ::{_LETTER}+ )? )
    | (?P<SYMBOL> %(?:in|/|\*)?% | \*\* | // | \|\| | && | << | >> | [=!<>]= | . )""",
    re.VERBOSE,
)
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|[\\'\"nrt])")
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}
_ADVICE = {
    "$": "Write a column's name alone, as in 'x' for 'data$x'.",
    "=": "To compare, write '=='.",
    "~": f"A formula needs exactly one '~', as in {EXAMPLE}.",
    **dict.fromkeys("`'\"", "The quote is not closed."),
    **dict.fromkeys(["@", "%*%"], "A matrix product depends on other rows."),
    **dict.fromkeys(["for", "function"], "Compute this term as a column."),
}


class _Kind(Enum):
    TEXT = auto()
    QUOTED = auto()
    NUMBER = auto()
    NAME = auto()
    SYMBOL = auto()
    END = auto()


class _Token(NamedTuple):
    kind: _Kind
    text: str
    start: int

    @property
    def word(self) -> str | None:
        """The text, if it could be an operator or a bracket."""
        return self.text if self.kind in (_Kind.SYMBOL, _Kind.NAME) else None


class Sides(NamedTuple):
    left: Node | None
    right: Node


def parse(formula: str) -> Sides:
    """Return the trees on the two sides of the '~'."""
    if not isinstance(formula, str):
        raise TypeError(f"The formula must be a string such as {EXAMPLE}, not {type(formula)}.")
    return _Parser(formula).sides()


def _tokens(formula: str) -> Iterator[_Token]:
    for match in _TOKEN.finditer(formula):
        if match.lastgroup:
            yield _Token(_Kind[match.lastgroup], match[match.lastgroup], match.start())
    yield _Token(_Kind.END, "", len(formula))


def _number(text: str) -> int | float:
    digits = text.replace("_", "")
    if digits.isdigit():
        return int(digits)
    return int(float(digits[:-1])) if digits.endswith("L") else float(digits)


def _unquoted(text: str) -> str:
    def character(match: re.Match[str]) -> str:
        code = match[1]
        return chr(int(code[1:], 16)) if code[1:] else _CONTROLS.get(code, code)

    return text[2:-1] if text.startswith("r") else _ESCAPE.sub(character, text[1:-1])


class _Parser:
    """A precedence-climbing parser."""

    def __init__(self, formula: str) -> None:
        self._formula = formula
        self._tokens = list(_tokens(formula))
        self._position = 0

    def sides(self) -> Sides:
        if not any(token.word == "~" for token in self._tokens):
            raise ValueError(f"Cannot read {self._formula!r}. {_ADVICE['~']}")
        left = None if self._peek().word == "~" else self._expression()
        self._expect("~")
        right = self._expression()
        if self._peek().kind is not _Kind.END:
            raise self._unexpected()
        return Sides(left, right)

    def _peek(self, ahead: int = 0) -> _Token:
        return self._tokens[min(self._position + ahead, len(self._tokens) - 1)]

    def _next(self) -> _Token:
        token = self._peek()
        self._position += 1
        return token

    def _accept(self, word: str) -> bool:
        found = self._peek().word == word
        self._position += found
        return found

    def _expect(self, word: str) -> None:
        if not self._accept(word):
            raise self._unexpected()

    def _unexpected(self) -> ValueError:
        token = self._peek()
        words = [each.word for each in self._tokens]
        if token.word in _ADVICE:
            advice = _ADVICE[token.text]
        elif any(words.count(left) != words.count(right) for left, right in CLOSING.items()):
            advice = "The brackets do not match."
        elif token.kind is _Kind.END:
            advice = "A term is missing."
        else:
            advice = "Join terms with '+', and put an unusual column name in `backticks`."
        place = "its end" if token.kind is _Kind.END else repr(self._formula[token.start :][:20])
        return ValueError(f"Cannot read {self._formula!r} at {place}. {advice}")

    def _expression(self, least: int = Precedence.LAMBDA) -> Node:
        """Parse for as long as the operators bind at least this tightly."""
        node = self._prefixed()
        while (level := INFIX.get(self._operator())) and level >= least:
            operands, operators = [node], []
            while INFIX.get(operator := self._operator()) == level:
                self._position += len(operator.split())
                operators.append(operator)
                operands.append(self._expression(level + (level != Precedence.POWER)))
            node = Operation(tuple(operands), tuple(operators))
        if least <= Precedence.CONDITIONAL and self._accept("if"):
            test = self._expression(Precedence.OR)
            self._expect("else")
            return Conditional(test, node, self._expression())
        return node

    def _operator(self) -> str:
        word = self._peek().word or ""
        return "not in" if (word, self._peek(1).word) == ("not", "in") else word

    def _prefixed(self) -> Node:
        token, following = self._peek(), self._peek(1)
        if token.word == "lambda" and following.kind is _Kind.NAME and self._peek(2).word == ":":
            self._position += 3
            return Lambda(following.text, self._expression())
        precedes_operand = following.word == "(" or following.kind not in (_Kind.SYMBOL, _Kind.END)
        if token.word in PREFIX and (token.kind is _Kind.SYMBOL or precedes_operand):
            self._position += 1
            return Prefixed(token.text, self._expression(PREFIX[token.text]))
        return self._trailed(self._atom())

    def _atom(self) -> Node:
        token = self._peek()
        if token.kind in (_Kind.SYMBOL, _Kind.END) and token.word not in CLOSING:
            raise self._unexpected()
        self._position += 1
        match token.kind:
            case _Kind.NUMBER:
                return Literal(_number(token.text))
            case _Kind.TEXT:
                return Literal(_unquoted(token.text))
            case _Kind.QUOTED:
                return Name(token.text.replace("\\`", "`"), quoted=True)
            case _Kind.NAME:
                return Name(token.text)
        if token.text == "{" and self._at_colon_after_constant():
            keys, values = zip(*self._list(self._entry, "}"), strict=True)
            return Dictionary(keys, values)
        items = self._list(self._expression, CLOSING[token.text])
        if token.text == "(" and len(items) == 1 and self._peek(-2).word != ",":
            return Group(items[0])
        return Collection(token.text, items)

    def _trailed(self, node: Node) -> Node:
        """Parse the calls, subscripts and attributes that follow a node."""
        while True:
            token = self._peek()
            if isinstance(node, Name | Attribute) and self._accept("("):
                pairs = self._list(self._argument, ")")
                keywords = tuple(keyword for keyword, _ in pairs)
                node = Application(node, tuple(value for _, value in pairs), keywords)
            elif self._accept("["):
                node = Subscript(node, self._list(self._index, "]"))
            elif token.kind is _Kind.NAME and token.text.startswith(".") and token.text != ".":
                node = Attribute(node, self._next().text[1:])
            else:
                return node

    def _list(self, item: Callable[[], T], closing: str) -> tuple[T, ...]:
        items = []
        while not self._accept(closing):
            items.append(item())
            if self._peek().word != closing:
                self._expect(",")
        return tuple(items)

    def _argument(self) -> tuple[str | None, Node]:
        keyword = None
        if self._peek().kind in (_Kind.NAME, _Kind.QUOTED) and self._peek(1).word == "=":
            keyword = self._next().text
            self._position += 1
        return keyword, self._expression()

    def _at_colon_after_constant(self) -> bool:
        """Whether a dictionary's entry or a slice comes next, where ':' is not R's operator."""
        start = int(self._peek().word == "-")
        token = self._peek(start)
        is_constant = token.kind in (_Kind.NUMBER, _Kind.TEXT) or token.word in ("True", "False")
        return is_constant and self._peek(start + 1).word == ":"

    def _entry(self) -> tuple[Node, Node]:
        key = self._expression(Precedence.SIGN)
        self._expect(":")
        return key, self._expression()

    def _index(self) -> Node | Slice:
        if self._peek().word == ",":
            return Slice(())
        if self._peek().word != ":" and not self._at_colon_after_constant():
            return self._expression()
        bounds: list[Node | None] = []
        while not bounds or self._accept(":"):
            is_absent = self._peek().word in (":", ",", "]")
            bounds.append(None if is_absent else self._expression(Precedence.SIGN))
        return Slice(tuple(bounds))
