"""Objects as a tree of JSON and arrays. Only the kinds that are listed can be written or built."""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from mtl_ppl.storage.netcdf import Arrays


class UnsavableError(TypeError):
    """A value has no form in a file."""


class Kind(NamedTuple):
    """How one class is taken apart into named fields, and put together from them."""

    tag: str
    cls: Any
    split: Callable[[Any], dict[str, Any]]
    build: Callable[..., Any]
    inherited: bool = False  # whether it serves subclasses too


def record(tag: str, cls: Any) -> Kind:
    """Return the kind of a dataclass or a named tuple."""
    names = getattr(cls, "_fields", None) or [f.name for f in dataclasses.fields(cls) if f.init]
    return arguments(tag, cls, *names)


def arguments(tag: str, cls: Any, *names: str, build: Callable[..., Any] | None = None) -> Kind:
    """Return the kind of a class that is made from these attributes, less leading underscores."""
    inside = {name.lstrip("_"): name for name in names}
    return Kind(
        tag,
        cls,
        lambda value: {field: getattr(value, name) for field, name in inside.items()},
        lambda **fields: (build or cls)(**{inside[field]: x for field, x in fields.items()}),
    )


def attributes(tag: str, cls: Any, *names: str) -> Kind:
    """Return the kind of a class whose state is these attributes, and has moved on since init."""

    def build(**state: Any) -> Any:
        value = object.__new__(cls)
        vars(value).update({name: state[name] for name in names})
        return value

    return arguments(tag, cls, *names, build=build)


class Writer:
    """Turns values into nodes, and gathers their arrays. An array is stored once."""

    def __init__(self, kinds: Iterable[Kind]) -> None:
        self.arrays: Arrays = {}
        self._kinds = {kind.cls: kind for kind in kinds}
        self._names: dict[int, tuple[str, np.ndarray]] = {}  # holding an array keeps its id unique

    def node(self, value: Any, field: str = "") -> Any:
        if type(value) in (type(None), bool, int, str):
            return value
        if type(value) is float and math.isfinite(value):
            return value
        if type(value) is list:
            return [self.node(item, field) for item in value]
        if isinstance(value, np.ndarray | jax.Array) and value.dtype.kind in "biuf":
            return {"type": "array", **self._array(np.asarray(value), field)}
        kind = self._kind_of(value)
        # A container's arrays are named after the field that holds it.
        fields = {
            name: self.node(part, field if name in ("items", "values") else name)
            for name, part in kind.split(value).items()
        }
        return {"type": kind.tag, **fields}

    def _kind_of(self, value: Any) -> Kind:
        for cls in type(value).__mro__:
            if (kind := self._kinds.get(cls)) and (kind.inherited or cls is type(value)):
                return kind
        raise UnsavableError(
            f"A file cannot hold the {type(value).__name__} {value!r}. Labels, names and classes "
            "must be text, numbers, dates, times, periods, intervals, UUIDs or tuples of those."
        )

    def _array(self, values: np.ndarray, field: str) -> dict[str, Any]:
        form = {"dtype": values.dtype.name, "shape": list(values.shape)}
        if values.size <= 1:  # to netCDF, a length of zero means an unlimited one
            return form | {"values": self.node(values.ravel().tolist())}
        if id(values) not in self._names:
            name = f"{field}_{len(self.arrays)}"
            self._names[id(values)] = name, values
            distinct = values[tuple(slice(None if step else 1) for step in values.strides)]
            self.arrays[name] = distinct.view(np.uint8) if values.dtype == bool else distinct
        # Sums run in memory order, so the layout decides a prediction's last digit.
        layout = np.argsort(-np.abs(values.strides), kind="stable")
        return form | {"variable": self._names[id(values)][0], "layout": layout.tolist()}


class Reader:
    """Turns nodes back into values."""

    def __init__(self, kinds: Iterable[Kind], arrays: Arrays) -> None:
        self._builders = {kind.tag: kind.build for kind in kinds} | {"array": self._array}
        self._stored, self._made = arrays, Arrays()

    def value(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.value(item) for item in node]
        if not isinstance(node, dict):
            return node
        fields = {name: self.value(part) for name, part in node.items() if name != "type"}
        return self._builders[node["type"]](**fields)

    def _array(
        self, dtype: str, shape: Any, values: Any = None, variable: str = "", layout: Any = None
    ) -> np.ndarray:
        if np.dtype(dtype).kind not in "biuf":
            raise TypeError(f"an array of {dtype}")
        if values is not None:
            return np.array(values, dtype).reshape(shape)
        if variable not in self._made:
            turned = np.ascontiguousarray(self._stored[variable].transpose(layout), dtype)
            made = turned.transpose(np.argsort(layout))
            self._made[variable] = (
                made if list(made.shape) == shape else np.broadcast_to(made, shape)
            )
        return self._made[variable]
