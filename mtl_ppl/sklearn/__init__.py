"""The models as scikit-learn estimators, for pipelines, searches and cross-validation.

The names exported here are public. Every submodule is private.
"""

from importlib.util import find_spec as _find_spec

if _find_spec("sklearn") is None:
    raise ModuleNotFoundError(
        "mtl_ppl.sklearn needs scikit-learn 1.6 or later: pip install scikit-learn", name="sklearn"
    )

from mtl_ppl.sklearn.classifier import MultiTaskClassifier
from mtl_ppl.sklearn.regressor import MultiTaskRegressor

__all__ = ["MultiTaskClassifier", "MultiTaskRegressor"]
