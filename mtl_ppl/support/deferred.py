"""Libraries that most fits do without. They are imported when first used, so ours imports fast."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["elementwise", "optax", "optimize", "stats", "xr"]


class _Deferred:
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
    optax, stats, xr = _Deferred("optax"), _Deferred("scipy.stats"), _Deferred("xarray")
    optimize, elementwise = _Deferred("scipy.optimize"), _Deferred("scipy.optimize.elementwise")
