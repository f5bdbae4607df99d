"""Point estimates of the tasks' sources, with the basis integrated out (thesis 3.1, dual view)."""

import numpy as np
from jaxtyping import Float
from scipy import special

from mtl_ppl.data.columns import Floats
from mtl_ppl.optimize.lasso import Quadratic, propose
from mtl_ppl.solvers.wide.layers import LayerPrior, Layers

_VARIMAX_STEPS = 50
_TINY = 1e-12


def first(layers: Layers, coef: Float[np.ndarray, "tasks slopes"]) -> Floats:
    """Return starting sources: principal components, rotated by varimax under a sparse prior."""
    coef = coef - coef.mean(axis=0)
    eigenvalues, axes = np.linalg.eigh(coef @ coef.T)
    count = min(layers.rank, int((eigenvalues > _TINY * eigenvalues[-1]).sum()))
    if count == 0:
        return np.zeros((len(coef), layers.rank))
    eigenvalues, axes = eigenvalues[::-1][:count], axes[:, ::-1][:, :count]
    sources = axes * np.sqrt(eigenvalues)
    if layers.exponent < 2:
        sources = sources @ _varimax(sources)
    elif layers.basis is LayerPrior.LAPLACE:
        sources = sources @ _varimax(coef.T @ axes)
    sources *= np.sign((sources**3).sum(axis=0) + _TINY * sources[0])
    return np.pad(sources, ((0, 0), (0, layers.rank - count)))


def _varimax(columns: Floats) -> Floats:
    """Return the rotation that makes the squares of the entries most unequal (Kaiser 1958)."""
    rotation = np.eye(columns.shape[1])
    for _ in range(_VARIMAX_STEPS):
        rotated = columns @ rotation
        gradient = columns.T @ (rotated * (rotated**2 - (rotated**2).mean(axis=0)))
        left, _, right = np.linalg.svd(gradient)
        rotation = left @ right
    return rotation


def _rate(exponent: float) -> float:
    """Return c, for the density exp(-c |s|^exponent) of unit variance."""
    return np.exp((special.gammaln(3 / exponent) - special.gammaln(1 / exponent)) * exponent / 2)


def log_density(sources: Floats, exponent: float) -> float:
    """Return the sources' log prior density, less its value at zero."""
    return float(-_rate(exponent) * (np.abs(sources) ** exponent).sum())


def _equivalent_precision(
    sources: Floats, curvature: Floats, exponent: float, at_mode: bool
) -> Floats:
    """Return the precision of a normal prior that has the same gradient as the sources' prior.

    The gradients are matched at each source's value if `at_mode`, and otherwise at its posterior
    root mean square.
    """
    variance = 0.0 if at_mode else 1 / (np.diagonal(curvature, axis1=1, axis2=2) + 1)
    return _rate(exponent) * exponent * (sources**2 + variance + _TINY) ** (exponent / 2 - 1)


def pull(sources: Floats, curvature: Floats, exponent: float, at_mode: bool) -> Floats:
    """Return minus the gradient of the sources' log prior."""
    return _equivalent_precision(sources, curvature, exponent, at_mode) * sources


def improved(
    sources: Floats, slope: Floats, curvature: Floats, exponent: float, at_mode: bool
) -> Floats:
    """Return the sources after a Newton step on a quadratic log evidence plus their log prior.

    Unless `at_mode`, the prior is averaged over each source's posterior, so none is exactly zero.
    """
    if at_mode and exponent == 1:
        rates = np.full(slope.shape, _rate(1.0))
        return propose(Quadratic(slope, curvature, rates), sources).target
    prior = _equivalent_precision(sources, curvature, exponent, at_mode)
    # With an exponent above 2, the prior's second derivative exceeds the equivalent precision.
    hessian = curvature + max(exponent - 1, 1) * prior[:, :, None] * np.eye(sources.shape[1])
    return sources + np.linalg.solve(hessian, (slope - prior * sources)[:, :, None])[:, :, 0]
