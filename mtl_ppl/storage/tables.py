"""The tables in which a schema is written. Each maps some objects to plain data and back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any, Generic, Protocol, TypeVar

from mtl_ppl.storage.manifest import UnsavableError

T = TypeVar("T")

# A saved object, or a section of one: nested dictionaries and lists of plain values.
Document = dict[str, Any]

# Marks an attribute that a `Record` does not write. The caller of `read` supplies it, from
# another section or by computing it, or else it takes its default.
DERIVED = None


class Codec(Protocol):
    """Writes one attribute as plain data, and reads it back."""

    def write(self, value: Any, /) -> object: ...

    def read(self, node: Any, /) -> object: ...


@dataclass(frozen=True)
class Conversion:
    """A codec made of two functions."""

    write: Callable[..., object]
    read: Callable[..., object]


_AS_IT_IS = Conversion(lambda value: value, lambda node: node)


class Record(Generic[T]):
    """A class as a dictionary.

    Each keyword names an attribute. Its value is the key in the file, a pair of that key and the
    attribute's codec, or `DERIVED`. A key that a file lacks leaves its attribute at the default.
    """

    def __init__(
        self,
        cls: type[T],
        build: Callable[..., T] | None = None,
        /,
        **attributes: str | tuple[str, Codec] | None,
    ) -> None:
        self.cls = cls
        self.attributes = frozenset(attributes)
        self._build: Callable[..., T] = build or cls
        self._attribute_of: dict[str, str] = {}
        self._codec_of: dict[str, Codec] = {}
        for attribute, entry in attributes.items():
            if entry is not DERIVED:
                key, codec = (entry, _AS_IT_IS) if isinstance(entry, str) else entry
                self._attribute_of[key] = attribute
                self._codec_of[key] = codec

    def write(self, value: T, /) -> Document:
        return {
            key: self._codec_of[key].write(getattr(value, attribute))
            for key, attribute in self._attribute_of.items()
        }

    def read(self, section: Document, /, **derived: object) -> T:
        """Build the object. An unknown key is an error, since it may change what the rest means."""
        saved = {
            self._attribute_of[key]: self._codec_of[key].read(node) for key, node in section.items()
        }
        return self._build(**saved, **derived)


class OneOf(Generic[T]):
    """One of several classes, which the key "kind" names."""

    def __init__(self, records: Mapping[str, Record[Any]]) -> None:
        self.records = dict(records)

    def kind_of(self, value: object) -> str | None:
        """Return the value's kind, if its class is listed. A user's subclass is not."""
        kinds = (kind for kind, record in self.records.items() if record.cls is type(value))
        return next(kinds, None)

    def write(self, value: T, /) -> Document:
        if (kind := self.kind_of(value)) is None:
            raise UnsavableError(f"A file cannot hold a {type(value).__name__}.")
        return {"kind": kind, **self.records[kind].write(value)}

    def read(self, section: Document, /, **derived: object) -> T:
        return self.records[section["kind"]].read(without(section, "kind"), **derived)


def without(section: Document, *keys: str) -> Document:
    """Return the section less some keys, which the caller reads itself."""
    return {key: node for key, node in section.items() if key not in keys}


def optional(codec: Codec) -> Codec:
    """Return the codec that also takes None."""
    return Conversion(
        lambda value: None if value is None else codec.write(value),
        lambda node: None if node is None else codec.read(node),
    )


def plain_or(records: Mapping[str, Record[Any]]) -> Codec:
    """Return the codec of a value that is either plain data or one of these classes."""
    classes = OneOf[object](records)
    return Conversion(
        lambda value: classes.write(value) if classes.kind_of(value) else value,
        lambda node: classes.read(node) if isinstance(node, dict) else node,
    )


def sequence(codec: Codec = _AS_IT_IS, cls: type = tuple) -> Codec:
    """Return the codec of a tuple or a list, which a file holds as a list."""

    def read(nodes: object) -> object:
        if not isinstance(nodes, list | tuple):
            raise TypeError(f"a {type(nodes).__name__} in place of a list")
        return cls(map(codec.read, nodes))

    return Conversion(lambda values: list(map(codec.write, values)), read)


def mapping(codec: Codec) -> Codec:
    """Return the codec of a dictionary whose values have this codec."""
    return Conversion(
        lambda values: {key: codec.write(value) for key, value in values.items()},
        lambda nodes: {key: codec.read(node) for key, node in nodes.items()},
    )


def labelled(*keys: str) -> Codec:
    """Return the codec of a plain tuple, whose entries get these keys."""
    return Conversion(
        lambda values: dict(zip(keys, values, strict=True)),
        lambda section: tuple(section[key] for key in keys),
    )


def choice(members: Mapping[str, Enum]) -> Codec:
    """Return the codec of an enumeration, given each member's word in the file."""
    words = {member: word for word, member in members.items()}
    return Conversion(words.__getitem__, members.__getitem__)
