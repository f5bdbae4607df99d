"""The tasks' sources, as point estimates with the basis integrated out (thesis 3.1's dual view)."""

import numpy as np
from jaxtyping import Float
from scipy import special

from mtl_ppl.data.columns import Floats
from mtl_ppl.optimize.lasso import Quadratic, propose
from mtl_ppl.solvers.wide.form import WideForm
from mtl_ppl.solvers.wide.layers import LayerPrior, Layers

_TURNS = 50
_TINY = 1e-12


def first(layers: Layers, coef: Float[np.ndarray, "tasks slopes"]) -> Floats:
    """Return the tasks' principal components, turned to be as sparse as the prior asks."""
    coef = coef - coef.mean(axis=0)
    sizes, axes = np.linalg.eigh(coef @ coef.T)
    count = min(layers.rank, int((sizes > _TINY * sizes[-1]).sum()))
    sizes, axes = sizes[::-1][:count], axes[:, ::-1][:, :count]
    sources = axes * np.sqrt(sizes)
    if layers.exponent < 2:
        sources = sources @ _varimax(sources)
    elif layers.basis is LayerPrior.LAPLACE:
        sources = sources @ _varimax(coef.T @ axes)
    sources *= np.sign((sources**3).sum(axis=0) + _TINY * sources[0])
    return np.pad(sources, ((0, 0), (0, layers.rank - count)))


def _varimax(columns: Floats) -> Floats:
    """Return the rotation that makes the squares of the entries most unequal (Kaiser 1958)."""
    turn = np.eye(columns.shape[1])
    for _ in range(_TURNS):
        turned = columns @ turn
        left, _, right = np.linalg.svd(
            columns.T @ (turned * (turned**2 - (turned**2).mean(axis=0)))
        )
        turn = left @ right
    return turn


def curvature(form: WideForm, basis: Floats) -> Float[np.ndarray, "tasks sources sources"]:
    """Return that of each task's log evidence in its sources, at a known basis."""
    cells = form.layout.cells
    result, on_rows = np.zeros((cells.num_tasks, len(basis), len(basis))), cells.design @ basis.T
    for index, (task, own) in enumerate(form.layout.tasks):
        values = on_rows[cells.row[own]]
        result[task] = values.T @ form.weigh(index, values)
    return result


def _rate(exponent: float) -> float:
    """Return c, for the density exp(-c |s|^exponent) of unit variance."""
    return np.exp((special.gammaln(3 / exponent) - special.gammaln(1 / exponent)) * exponent / 2)


def log_density(sources: Floats, exponent: float) -> float:
    """Return that of the sources, less its value at zero."""
    return float(-_rate(exponent) * (np.abs(sources) ** exponent).sum())


def _stiffness(sources: Floats, curvature: Floats, exponent: float, at_mode: bool) -> Floats:
    """Return the precision of the normal prior that pulls as hard, at the root mean square."""
    variance = 0.0 if at_mode else 1 / (np.diagonal(curvature, axis1=1, axis2=2) + 1)
    return _rate(exponent) * exponent * (sources**2 + variance + _TINY) ** (exponent / 2 - 1)


def pull(sources: Floats, curvature: Floats, exponent: float, at_mode: bool) -> Floats:
    """Return minus the slope of the log prior."""
    return _stiffness(sources, curvature, exponent, at_mode) * sources


def improved(
    sources: Floats, slope: Floats, curvature: Floats, exponent: float, at_mode: bool
) -> Floats:
    """Return the sources that are best under a quadratic and their prior.

    Unless `at_mode`, the prior is averaged over each source's posterior, so none is exactly zero.
    """
    if at_mode and exponent == 1:
        return propose(
            Quadratic(slope, curvature, np.full(slope.shape, _rate(1.0))), sources
        ).target
    prior = _stiffness(sources, curvature, exponent, at_mode)
    # Above 2, the prior's curvature exceeds its stiffness.
    whole = curvature + max(exponent - 1, 1) * prior[:, :, None] * np.eye(sources.shape[1])
    return sources + np.linalg.solve(whole, (slope - prior * sources)[:, :, None])[:, :, 0]
