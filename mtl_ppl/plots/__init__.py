"""Plots of a fit.

Each function takes a fit, draws on one matplotlib `Axes` and returns it. It makes a figure only if
`ax` is None, and never shows or saves one. If a plot has no meaning for the fit, it raises a
`ValueError` that says what to use instead.
"""

from mtl_ppl.plots._basis import basis
from mtl_ppl.plots._calibration import calibration
from mtl_ppl.plots._coefficients import coefficients
from mtl_ppl.plots._convergence import convergence
from mtl_ppl.plots._drift import drift
from mtl_ppl.plots._effects import effects
from mtl_ppl.plots._relevance import relevance
from mtl_ppl.plots._residuals import residuals
from mtl_ppl.plots._shrinkage import shrinkage
from mtl_ppl.plots._task_map import task_map

__all__ = [
    "basis",
    "calibration",
    "coefficients",
    "convergence",
    "drift",
    "effects",
    "relevance",
    "residuals",
    "shrinkage",
    "task_map",
]
