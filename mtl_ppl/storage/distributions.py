"""NumPyro's own distributions, stored as the call that makes them."""

import inspect

import jax
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions.transforms import Transform

from mtl_ppl.runtime.in_numpy import in_numpy
from mtl_ppl.runtime.tracing import tracing, without_validation
from mtl_ppl.storage.manifest import UnsavableError, ValueType

_CLASSES = {
    name: cls
    for module in (dist, dist.transforms)
    for name, cls in vars(module).items()
    if isinstance(cls, type) and issubclass(cls, dist.Distribution | Transform)
}
_ATTRIBUTES = {"base_distribution": "base_dist"}
# A class that takes a Cholesky factor takes these instead of it, never as well.
_ALTERNATIVES = {"covariance_matrix", "precision_matrix", "scale_matrix", "rate_matrix"}


def alike(a: object, b: object) -> bool:
    """Whether two distributions or arrays are the same, but for single-precision rounding."""
    ours = jax.tree.leaves(a)
    theirs = jax.tree.leaves(b)
    return (type(a), len(ours)) == (type(b), len(theirs)) and all(
        np.shape(x) == np.shape(y) and np.allclose(x, y, rtol=1e-5, atol=0)
        for x, y in zip(ours, theirs, strict=True)
    )


def _split(distribution: dist.Distribution | Transform) -> dict[str, object]:
    name = type(distribution).__name__
    parameters = inspect.signature(type(distribution).__init__).parameters
    skipped = {"self", "validate_args"} | (_ALTERNATIVES if "scale_tril" in parameters else set())
    try:
        arguments = {
            key: value
            for key, parameter in parameters.items()
            if key not in skipped
            and (value := getattr(distribution, _ATTRIBUTES.get(key, key))) is not parameter.default
        }
        is_numpyros = _CLASSES.get(name) is type(distribution)
        if is_numpyros and alike(_build(name, arguments), distribution):
            return {"name": name, "arguments": arguments}
    except (AssertionError, AttributeError, TypeError, ValueError):
        pass
    raise UnsavableError(f"This {name} cannot be made again from its attributes.")


def _build(name: str, arguments: dict[str, object]) -> dist.Distribution | Transform:
    """Call the class, if possible without starting JAX, so that the process can still fork."""

    def construct(arguments: dict[str, object]) -> dist.Distribution | Transform:
        with without_validation():
            return _CLASSES[name](**arguments)

    try:
        built = in_numpy(construct, arguments)
    except NotImplementedError:
        with tracing(), jax.enable_x64(True):
            built = construct(arguments)
    return jax.tree.map(lambda leaf: np.asarray(leaf, float), built)


TYPES = [
    ValueType("distribution", dist.Distribution, _split, _build, inherited=True),
    ValueType("transform", Transform, _split, _build, inherited=True),
]
