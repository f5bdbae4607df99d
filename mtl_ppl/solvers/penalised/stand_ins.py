"""Made-up rows that carry a task's summary, for a solver that reads nothing but rows."""

from dataclasses import replace

import numpy as np
from scipy import sparse, special

from mtl_ppl.data.columns import Floats, as_dense
from mtl_ppl.data.sparse_rows import SparseRows
from mtl_ppl.kernels.products import Products
from mtl_ppl.solvers.wide.layout import groups

_LEAST_CURVATURE = 1e-12


def stand_ins(cells: SparseRows, coef: Floats, logistic: bool) -> SparseRows:
    """Return cells whose loss has the same slope and curvature at `coef`, tasks by terms.

    The squared loss is then the same everywhere, but for a constant.
    """
    y, weights = cells.y, cells.weights
    if cells.trials is not None:
        y, weights = y / np.maximum(cells.trials, 1), weights * cells.trials
    mean = Products(cells.design, cells.row, cells.task, len(coef)).forward(coef) + cells.offset
    mean = special.expit(mean) if logistic else mean
    curvature = weights * (mean * (1 - mean) if logistic else 1.0) + _LEAST_CURVATURE
    step = weights * (y - mean) / curvature

    each = []
    for k, own in groups(cells.task):
        rows = as_dense(cells.design[cells.row[own]])
        points, steps = _sigma_points(rows, step[own], curvature[own] / curvature[own].sum())
        share = np.full(len(steps), curvature[own].sum() / len(steps))
        each.append((points, steps, share, np.full(len(steps), k)))
    design, y, weights, task = map(np.concatenate, zip(*each, strict=True))
    offset = -(design * coef[task]).sum(axis=1)
    if logistic:
        # At this chance, any step leaves the response between 0 and 1.
        chance = 0.5 - y / (4 + 2 * np.abs(y))
        variance = chance * (1 - chance)
        y, weights, offset = (
            chance + y * variance,
            weights / variance,
            offset + special.logit(chance),
        )
    return replace(
        cells,
        design=sparse.csr_array(design) if sparse.issparse(cells.design) else design,
        row=np.arange(len(y)),
        task=task,
        y=y,
        weights=weights,
        offset=offset,
        trials=None if cells.trials is None else np.ones(len(y)),
    )


def _sigma_points(rows: Floats, values: Floats, shares: Floats) -> tuple[Floats, Floats]:
    """Return points with the rows' mean and covariance, and values that covary with them alike."""
    centre, level, root = shares @ rows, shares @ values, np.sqrt(shares)
    left, sizes, axes = np.linalg.svd(root[:, None] * (rows - centre), full_matrices=False)
    reach = np.sqrt(len(sizes))
    moves, changes = reach * sizes[:, None] * axes, reach * (root * (values - level)) @ left
    return centre + np.vstack([moves, -moves]), level + np.append(changes, -changes)
