"""Bayesian multi-task learning on NumPyro and JAX.

The names in `__init__.pyi` are the public interface, and most are imported on first use. Every
submodule is private but `parts`, `plots`, `sklearn` and `unsupervised`.
"""

# Every use needs these, and they take most of the time, which would seem part of the first fit.
import numpyro as _numpyro  # noqa: F401
from lazy_loader import attach_stub as _attach_stub

from mtl_ppl.data.tasks import Tasks  # noqa: F401
from mtl_ppl.support.deferred import IMPORT_LOCK as _IMPORT_LOCK

__version__ = "0.1.0"

_import, __dir__, _names = _attach_stub(__name__, __file__)
# A star import would otherwise need scikit-learn, and hide it.
__all__ = sorted(set(_names) - {"parts", "plots", "sklearn", "unsupervised"})  # noqa: PLE0605


def __getattr__(name: str) -> object:
    with _IMPORT_LOCK:
        return globals().setdefault(name, _import(name))
