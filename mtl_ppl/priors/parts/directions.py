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
    """Return those axes rotated to where the tasks' scores are least Gaussian (FastICA)."""
    axes = principal(warm_start, rank)
    scores = np.linalg.lstsq(axes, warm_start.points.T)[0].T
    svd = np.linalg.svd(scores, full_matrices=False)
    whitened, rotation = np.sqrt(len(scores)) * svd.U @ svd.Vh, rng.normal(size=(rank, rank))
    for _ in range(_STEPS):
        contrast = np.tanh(whitened @ rotation)
        update = whitened.T @ contrast / len(contrast) - rotation * (1 - contrast**2).mean(axis=0)
        svd = np.linalg.svd(update)
        rotation = svd.U @ svd.Vh
    return axes @ rotation


def lines(warm_start: WarmStart, rank: int, rng: np.random.Generator) -> Floats:
    """Return any number of directions, each along the tasks that lie nearest to it."""
    points, covariance = warm_start.points, warm_start.rough.covariance
    axes = np.linalg.cholesky(covariance) @ rng.normal(size=(len(covariance), rank))
    for _ in range(_STEPS):
        axes /= np.linalg.norm(axes, axis=0)
        scores = points @ axes
        nearest = np.eye(rank)[np.abs(scores).argmax(axis=1)]
        axes = points.T @ (nearest * scores) + 1e-9 * np.trace(covariance) * axes
    return axes / np.linalg.norm(axes, axis=0) * np.sqrt(np.trace(covariance) / rank)
