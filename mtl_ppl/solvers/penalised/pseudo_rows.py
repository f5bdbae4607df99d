"""Synthetic rows that summarise each task, so that a fit can be adapted without its data."""

from dataclasses import replace

import numpy as np
from scipy import sparse, special

from mtl_ppl.data.columns import Floats, as_dense
from mtl_ppl.data.sparse_rows import SparseRows
from mtl_ppl.kernels.products import Products
from mtl_ppl.solvers.wide.layout import groups

_MIN_CURVATURE = 1e-12


def pseudo_rows(observations: SparseRows, coef: Floats, logistic: bool) -> SparseRows:
    """Return synthetic observations whose loss has the real one's gradient and Hessian at `coef`.

    `coef` is tasks by terms. For the squared loss, the two then differ only by a constant.
    """
    y, weights = observations.y, observations.weights
    if observations.trials is not None:
        y, weights = y / np.maximum(observations.trials, 1), weights * observations.trials
    products = Products(observations.design, observations.row, observations.task, len(coef))
    mean = products.forward(coef) + observations.offset
    mean = special.expit(mean) if logistic else mean
    curvature = weights * (mean * (1 - mean) if logistic else 1.0) + _MIN_CURVATURE
    working_residual = weights * (y - mean) / curvature

    by_task = []
    for k, positions in groups(observations.task):
        rows = as_dense(observations.design[observations.row[positions]])
        points, residuals = _sigma_points(
            rows, working_residual[positions], curvature[positions] / curvature[positions].sum()
        )
        point_weights = np.full(len(residuals), curvature[positions].sum() / len(residuals))
        by_task.append((points, residuals, point_weights, np.full(len(residuals), k)))
    design, y, weights, task = map(np.concatenate, zip(*by_task, strict=True))
    offset = -(design * coef[task]).sum(axis=1)
    if logistic:
        # Around this probability, any working residual gives a response between 0 and 1.
        probability = 0.5 - y / (4 + 2 * np.abs(y))
        variance = probability * (1 - probability)
        y = probability + y * variance
        weights = weights / variance
        offset = offset + special.logit(probability)
    return replace(
        observations,
        design=sparse.csr_array(design) if sparse.issparse(observations.design) else design,
        row=np.arange(len(y)),
        task=task,
        y=y,
        weights=weights,
        offset=offset,
        trials=None if observations.trials is None else np.ones(len(y)),
    )


def _sigma_points(rows: Floats, values: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Return a few points, and a value for each, that have the moments of the weighted data.

    They match the mean and covariance of `rows`, the mean of `values`, and the covariance between
    the two. The weights sum to 1.
    """
    centre = weights @ rows
    level = weights @ values
    root = np.sqrt(weights)
    left, singular_values, axes = np.linalg.svd(
        root[:, None] * (rows - centre), full_matrices=False
    )
    radius = np.sqrt(len(singular_values))
    moves = radius * singular_values[:, None] * axes
    changes = radius * (root * (values - level)) @ left
    return centre + np.vstack([moves, -moves]), level + np.append(changes, -changes)
