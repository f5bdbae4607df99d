"""Lazy imports of libraries that most fits do not need, which keep `import mtl_ppl` fast."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["elementwise", "optax", "optimize", "stats", "xr"]


class _LazyModule:
    """A proxy that imports a module when one of its attributes is first read."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # tools that inspect a module's contents ask for these
            raise AttributeError(name)
        return getattr(import_module(self._module), name)


if TYPE_CHECKING:
    import optax
    import xarray as xr
    from scipy import optimize, stats
    from scipy.optimize import elementwise
else:
    optax, stats, xr = _LazyModule("optax"), _LazyModule("scipy.stats"), _LazyModule("xarray")
    optimize, elementwise = _LazyModule("scipy.optimize"), _LazyModule("scipy.optimize.elementwise")
