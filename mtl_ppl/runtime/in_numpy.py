"""Run simple JAX code in NumPy, which neither compiles nor starts JAX's backend."""

from collections.abc import Callable, Sequence
from functools import cache

import jax
import numpy as np
from jaxtyping import PyTree

from mtl_ppl.runtime.backend import NUMPYRO_LOCK
from mtl_ppl.runtime.graph import Graph, Operation, Value
from mtl_ppl.runtime.tracing import default_settings

_ELEMENTWISE: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "convert_element_type": np.asarray,
    "copy": np.asarray,
    "div": np.divide,
    "exp": np.exp,
    "log": np.log,
    "mul": np.multiply,
    "neg": np.negative,
    "pow": np.power,
    "sub": np.subtract,
}


def in_numpy(function: Callable[[PyTree], PyTree], argument: PyTree) -> PyTree:
    """Return `function(argument)` in float64, as a tree of NumPy arrays.

    Raises:
        NotImplementedError: If it does more than arithmetic and reshaping.
    """
    leaves, structure = jax.tree.flatten(argument)
    numbers = {i: leaf for i, leaf in enumerate(leaves) if np.asarray(leaf).dtype.kind == "f"}

    def of_numbers(numbers: dict[int, jax.Array]) -> PyTree:
        return function(jax.tree.unflatten(structure, (dict(enumerate(leaves)) | numbers).values()))

    try:
        with NUMPYRO_LOCK, default_settings(), jax.enable_x64(True):
            traced, shapes = jax.make_jaxpr(of_numbers, return_shape=True)(numbers)
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        raise NotImplementedError("The function cannot be traced.") from error
    graph = Graph(traced, [False] * len(numbers))
    given = dict(zip(graph.arguments, numbers.values(), strict=True))

    @cache
    def evaluate(value: Value) -> np.ndarray:
        if value.source is None:
            return np.asarray(given.get(value, value.constant), value.dtype)
        inputs = list(map(evaluate, value.source.inputs))
        return np.array(_apply(value.source, inputs, value.shape), value.dtype)

    return jax.tree.unflatten(jax.tree.structure(shapes), map(evaluate, graph.results))


def _apply(op: Operation, inputs: Sequence[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    match op.primitive.name:
        case name if name in _ELEMENTWISE:
            return _ELEMENTWISE[name](*inputs)
        case "broadcast_in_dim":
            new_axes = set(range(len(shape))).difference(op.params["broadcast_dimensions"])
            return np.broadcast_to(np.expand_dims(inputs[0], tuple(new_axes)), shape)
        case "concatenate":
            return np.concatenate(inputs, op.params["dimension"])
        case "iota":
            return np.indices(shape)[op.params["dimension"]]
        case "reshape" if op.params["dimensions"] is None:
            return inputs[0].reshape(shape)
        case "squeeze":
            return inputs[0].reshape(shape)
        case "stack":
            return np.stack(inputs, op.params["axis"])
    raise NotImplementedError(f"There is no NumPy version of {op.primitive.name}.")
