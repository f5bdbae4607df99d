"""Plain data as a JSON manifest and named arrays. Only the listed types can be written or built."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

Arrays = dict[str, np.ndarray]

_LONGEST_NAME = 100  # netCDF limits the length of a variable's name


class UnsavableError(TypeError):
    """A value has no form in a file."""


class ValueType(NamedTuple):
    """How a value that JSON lacks is split into named fields, and built again from them."""

    tag: str
    cls: type
    split: Callable[[Any], Mapping[str, object]]
    build: Callable[..., object]
    inherited: bool = False  # whether it serves subclasses too


class Writer:
    """Turns values into JSON nodes, and gathers their arrays. An array is stored once."""

    def __init__(self, types: Iterable[ValueType]) -> None:
        self.arrays: Arrays = {}
        self._types = {value_type.cls: value_type for value_type in types}
        self._names: dict[int, str] = {}
        self._alive: list[np.ndarray] = []  # an array's id is unique only while the array lives

    def node(self, value: object, path: str = "") -> object:
        """Return the value's node. Its arrays are named after the path of keys that leads to it."""
        if type(value) in (type(None), bool, int, str):
            return value
        if type(value) is float and math.isfinite(value):
            return value
        if type(value) is list:
            return [self.node(item, path) for item in value]
        if isinstance(value, dict) and all(type(key) is str and key != "type" for key in value):
            return self._nodes(value, path)
        if isinstance(value, np.ndarray | jax.Array) and value.dtype.kind in "biuf":
            return {"type": "array", **self._array(np.asarray(value), path)}
        value_type = self._type_of(value)
        return {"type": value_type.tag, **self._nodes(value_type.split(value), path)}

    def _nodes(self, fields: Mapping[str, object], path: str) -> dict[str, object]:
        return {key: self.node(value, f"{path}.{key}") for key, value in fields.items()}

    def _type_of(self, value: object) -> ValueType:
        for cls in type(value).__mro__:
            value_type = self._types.get(cls)
            if value_type and (value_type.inherited or cls is type(value)):
                return value_type
        raise UnsavableError(
            f"A file cannot hold the {type(value).__name__} {value!r}. Labels, names and classes "
            "must be text, numbers, dates, times, periods, intervals, UUIDs or tuples of those."
        )

    def _array(self, values: np.ndarray, path: str) -> dict[str, object]:
        node: dict[str, object] = {"dtype": values.dtype.name, "shape": list(values.shape)}
        if values.size <= 1:  # to netCDF, a length of zero means an unlimited one
            return node | {"values": self.node(values.ravel().tolist())}
        if id(values) not in self._names:
            name = re.sub(r"[^A-Za-z0-9.]", "_", path).lstrip(".")[:_LONGEST_NAME]
            name = f"{name}_{len(self.arrays)}"
            self._names[id(values)] = name
            self._alive.append(values)
            # An axis that was broadcast is stored with length 1.
            distinct = values[tuple(slice(None if step else 1) for step in values.strides)]
            self.arrays[name] = distinct.view(np.uint8) if values.dtype == bool else distinct
        # Sums run in memory order, so the layout decides a prediction's last digit.
        layout = np.argsort(-np.abs(values.strides), kind="stable")
        return node | {"variable": self._names[id(values)], "layout": layout.tolist()}


class Reader:
    """Turns JSON nodes back into values. An object of no listed `type` becomes a dictionary."""

    def __init__(self, types: Iterable[ValueType], arrays: Arrays) -> None:
        self._builders = {value_type.tag: value_type.build for value_type in types}
        self._builders["array"] = self._array
        self._stored = arrays
        self._built: Arrays = {}

    def value(self, node: object) -> object:
        if isinstance(node, list):
            return [self.value(item) for item in node]
        if not isinstance(node, dict):
            return node
        fields = {key: self.value(item) for key, item in node.items()}
        if node.get("type") not in self._builders:
            return fields
        del fields["type"]
        return self._builders[node["type"]](**fields)

    def _array(
        self,
        dtype: str,
        shape: list[int],
        values: list[float] | None = None,
        variable: str = "",
        layout: Iterable[int] = (),
    ) -> np.ndarray:
        if np.dtype(dtype).kind not in "biuf":
            raise TypeError(f"an array of {dtype}")
        if values is not None:
            return np.array(values, dtype).reshape(shape)
        if variable not in self._built:
            axes = list(layout)
            in_order = np.ascontiguousarray(self._stored[variable].transpose(axes), dtype)
            array = in_order.transpose(np.argsort(axes))
            was_broadcast = list(array.shape) != shape
            self._built[variable] = np.broadcast_to(array, shape) if was_broadcast else array
        return self._built[variable]
