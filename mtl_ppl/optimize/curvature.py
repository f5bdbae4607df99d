"""The curvature of a log density, from finite differences of its gradient or of its values.

Curvature means minus the Hessian. Away from a maximum that need not be positive definite, so its
eigenvalues are replaced by their absolute values.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mtl_ppl.data.columns import Floats
from mtl_ppl.support.types import AnyArray

Gradient = Callable[[Floats], AnyArray]

# An axis along which the curvature, scaled to a unit diagonal, is below this may follow a ridge.
WEAK_CURVATURE = 0.05

FIRST_STEP = 0.01
_MAX_ATTEMPTS = 12
# Curvature times a squared step is aimed at the middle value, and accepted between the outer two.
_MIN_DROP, _TARGET_DROP, _MAX_DROP = 1e-5, 0.01, 1.0
# Of a curvature that is scaled to have a unit diagonal.
_MIN_EIGENVALUE = 1e-8
_MAX_HALVINGS = 40


def curvature_matrix(gradient: Gradient, point: Floats) -> Floats:
    """Return the curvature at a point, made positive definite."""
    scale, axes, eigenvalues = differences(gradient, point).decomposed()
    factor = axes * np.sqrt(eigenvalues) / scale[:, None]
    return factor @ factor.T


def curvature_root(gradient: Gradient, point: Floats) -> Floats:
    """Return R such that R Rᵀ is the inverse of `curvature_matrix`.

    Under a normal approximation at the mode, each column of R is one standard deviation long.
    """
    scale, axes, eigenvalues = differences(gradient, point).decomposed()
    return scale[:, None] * axes / np.sqrt(eigenvalues)


def shortened(gradient: Gradient, point: Floats, root: Floats, drop: float) -> Floats:
    """Halve each column of `root` until the log density falls by no more than `drop` along it.

    A direction may have no curvature at the mode and yet be steep a short way off. One example is
    the tangent to a circle of equally good rotations.
    """
    root = root.copy()
    for axis in root.T:
        for _ in range(_MAX_HALVINGS):
            below, above = (np.asarray(gradient(point + side * axis)) for side in (-1, 1))
            if (below - above) @ axis / 4 <= drop:
                break
            axis /= 2
    return root


class Derivatives(NamedTuple):
    """The derivatives of a gradient, and of any further values that are returned after it."""

    jacobian: Float[np.ndarray, "coordinates outputs"]
    steps: Float[np.ndarray, " coordinates"]  # of the differences

    def decomposed(self) -> tuple[Floats, Floats, Floats]:
        """Return scales that give the curvature a unit diagonal, its eigenvectors and values."""
        curvature = -self.jacobian[:, : len(self.steps)]
        diagonal = np.abs(np.diagonal(curvature))
        scale = 1 / np.sqrt(np.where(diagonal > 0, diagonal, self.steps**-2))
        eigenvalues, axes = np.linalg.eigh((curvature + curvature.T) / 2 * scale * scale[:, None])
        return scale, axes, np.maximum(np.abs(eigenvalues), _MIN_EIGENVALUE)


def differences(
    gradient: Gradient,
    point: Floats,
    at_point: Floats | None = None,
    first_step: float = FIRST_STEP,
) -> Derivatives:
    """Return central differences, or one-sided ones at half the cost if `at_point` is given.

    Coordinates may be in any units, so each one searches for a step that is a small fraction of
    its standard deviation.
    """
    rows, steps = [], np.full(len(point), first_step)
    for index, axis in enumerate(np.eye(len(point))):
        step, row = first_step, None
        for _ in range(_MAX_ATTEMPTS):
            above = np.asarray(gradient(point + step * axis))
            below = np.asarray(gradient(point - step * axis)) if at_point is None else at_point
            if not (np.isfinite(below).all() and np.isfinite(above).all()):
                step /= 30
                continue
            row = (above - below) / (2 * step if at_point is None else step)
            steps[index] = step
            if (step := _better_step(step, abs(row[index]) * step**2)) == steps[index]:
                break
        rows.append(np.zeros(len(above)) if row is None else row)
    return Derivatives(np.array(rows) if rows else np.zeros((0, 0)), steps)


def step_along(fall_at: Callable[[float], float]) -> float:
    """Return a step for second differences, given the sum of the falls so far to either side.

    It is the last step that `fall_at` was called with.
    """
    step = FIRST_STEP
    for _ in range(_MAX_ATTEMPTS):
        tried, fall = step, abs(fall_at(step))
        if (step := _better_step(step, fall) if np.isfinite(fall) else step / 30) == tried:
            break
    return tried


def _better_step(step: float, drop: float) -> float:
    if _MIN_DROP < drop < _MAX_DROP or drop == 0:
        return step
    return step * float(np.clip(np.sqrt(_TARGET_DROP / drop), 1e-3, 1e3))
