"""First guesses at a basis, from the tasks' rough estimates."""

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.priors.warm_start import WarmStart

_STEPS = 50


def principal(warm_start: WarmStart, rank: int) -> Floats:
    """Return the leading principal axes, each as long as the tasks' spread along it."""
    variances, axes = np.linalg.eigh(warm_start.rough.covariance)
    axes = (axes * np.sqrt(variances))[:, ::-1][:, :rank]
    return axes * np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(axes.shape[1])])


def independent(warm_start: WarmStart, rank: int, rng: np.random.Generator) -> Floats:
    """Return those axes turned to where the tasks' places are least Gaussian (FastICA)."""
    axes = principal(warm_start, rank)
    places = np.linalg.lstsq(axes, warm_start.points.T)[0].T
    standard_normal = np.linalg.svd(places, full_matrices=False)
    standard_normal, turn = (
        np.sqrt(len(places)) * standard_normal.U @ standard_normal.Vh,
        rng.normal(size=(rank, rank)),
    )
    for _ in range(_STEPS):
        bent = np.tanh(standard_normal @ turn)
        left, _, right = np.linalg.svd(
            standard_normal.T @ bent / len(bent) - turn * (1 - bent**2).mean(axis=0)
        )
        turn = left @ right
    return axes @ turn


def lines(warm_start: WarmStart, rank: int, rng: np.random.Generator) -> Floats:
    """Return any number of directions, each along the tasks that lie nearest to it."""
    points, covariance = warm_start.points, warm_start.rough.covariance
    axes = np.linalg.cholesky(covariance) @ rng.normal(size=(len(covariance), rank))
    for _ in range(_STEPS):
        axes /= np.linalg.norm(axes, axis=0)
        places = points @ axes
        nearest = np.eye(rank)[np.abs(places).argmax(axis=1)]
        axes = points.T @ (nearest * places) + 1e-9 * np.trace(covariance) * axes
    return axes / np.linalg.norm(axes, axis=0) * np.sqrt(np.trace(covariance) / rank)
