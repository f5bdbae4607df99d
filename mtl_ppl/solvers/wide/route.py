"""Decide whether data is wide, and which form the wide solver uses."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from mtl_ppl.core.joint import Joint
from mtl_ppl.data.columns import Design
from mtl_ppl.data.sparse_rows import SparseRows
from mtl_ppl.data.units import MOST_NARROW
from mtl_ppl.solvers.wide.diagonal_form import DiagonalForm
from mtl_ppl.solvers.wide.dual_form import RowForm
from mtl_ppl.solvers.wide.form import WideForm
from mtl_ppl.solvers.wide.layers import LayerPrior, Layers
from mtl_ppl.solvers.wide.layout import TaskLayout, in_use
from mtl_ppl.solvers.wide.reading import MOST_DENSE_TERMS
from mtl_ppl.solvers.wide.term_form import TermForm
from mtl_ppl.support.limits import require_memory
from mtl_ppl.support.messages import counted

# The most arithmetic operations allowed in one step of an exact form, and how many times more
# are allowed if the features are dense and correlated.
_MOST_WORK = 3e10
_MORE_WORK = 100
# Up to this share of that work, the n × n form is used even if the other is cheaper.
_TRIFLING = 0.03
# The most numbers that the terms × terms form may hold.
_MOST_VALUES = 1e9
# A design is dense if more than this share of its entries are not zero, however it is stored.
_DENSE = 0.1
# A weak and a strong `correlation`, and the number of random vectors that estimate it.
_WEAK, _STRONG = 0.1, 1.0
_PROBES = 32
# The overhead of one task, however few rows it has, in the same unit.
_WORK_PER_TASK = 5e6
# A product costs this many times more per stored entry if the matrix is sparse.
_SPARSE_SLOWDOWN = 8
# About how many arrays of tasks by terms are alive at once.
_COPIES = 24


def is_wide(joint: Joint, num_rows: int) -> bool:
    """Whether the model has enough varying terms for the wide solver to be the default."""
    threshold = np.clip(num_rows / joint.num_tasks, MOST_NARROW, MOST_DENSE_TERMS)
    return len(joint.terms.varying) > threshold


def require_room(num_tasks: int, num_terms: int, rank: int) -> None:
    """Refuse a problem whose arrays would not fit in memory."""
    require_memory(
        _COPIES * (num_tasks + rank + 1) * num_terms
        + 8 * num_tasks * (rank**2 + num_tasks * bool(rank)),
        f"Fitting {counted(num_tasks, 'task')} with {counted(num_terms, 'term')}",
        "Fit fewer tasks at a time, drop the rarest features, or lower any rank.",
    )


class Route(NamedTuple):
    form: type[WideForm]
    is_rough: bool = False  # whether the features are too correlated for that form's variances


def route_of(layout: TaskLayout, layers: Layers, columns: int, exact: bool) -> Route:
    """Return an exact form if one step of it is affordable, and otherwise the diagonal form.

    `columns` is the number of shared columns: one for a mean, and one per source. `exact` says
    whether the likelihood is Gaussian. The more the diagonal form would err, the more work is
    allowed.
    """
    observations = layout.observations
    by_rows = _work_by_rows(observations, layers, columns)
    if by_rows <= _MOST_WORK * _TRIFLING:
        return Route(RowForm)
    by_terms = _work_by_terms(observations, columns, exact)
    slopes = observations.design[:, np.flatnonzero(layout.slopes & in_use(observations.design))]
    is_dense = (slopes != 0).sum() > _DENSE * slopes.shape[0] * slopes.shape[1]
    if by_rows <= _MOST_WORK:
        return Route(TermForm if is_dense and by_terms < by_rows else RowForm)
    strength = correlation(slopes)
    if is_dense:
        allowance = _MOST_WORK * (_MORE_WORK if strength > _WEAK else 1)
    else:
        allowance = _MOST_WORK * (strength > _STRONG)
    if min(by_rows, by_terms) <= allowance:
        return Route(RowForm if by_rows < by_terms else TermForm)
    return Route(DiagonalForm, is_rough=bool(is_dense and strength > _STRONG))


def correlation(design: Design) -> float:
    """Return the share of |XᵀX|² that the diagonal form leaves out, over the share that it has.

    With many rows, that is the sum of a typical column's squared correlations with the others.
    """
    squares = design**2
    by_column, by_row = squares.sum(axis=0), squares.sum(axis=1)
    if_independent = by_column @ by_column + by_row @ by_row - (squares**2).sum()
    probes = np.random.default_rng(0).choice([-1.0, 1.0], (design.shape[1], _PROBES))
    total = ((design.T @ (design @ probes)) ** 2).sum() / _PROBES
    return float(total / if_independent - 1) if if_independent else 0.0


def _work_by_terms(observations: SparseRows, columns: int, exact: bool) -> float:
    """Return the operations in one step of the terms × terms form, if it fits in memory."""
    terms = float(in_use(observations.design).sum())
    sizes = np.bincount(observations.task).astype(float)
    reduced = np.minimum(sizes, terms)
    if (4 * reduced.sum() + (2 * columns + 4) * terms) * terms > _MOST_VALUES:
        return np.inf
    work = (6 + 2 * columns) * terms * (reduced**2).sum() + _WORK_PER_TASK * len(sizes)
    work += 3 * columns * terms**2 * (reduced.sum() + terms)
    if not exact:  # then every step reduces the rows again, and finds each one's variance
        work += terms * (sizes @ (8 * reduced) + 6 * columns * terms * sizes.sum())
    return work


def _work_by_rows(observations: SparseRows, layers: Layers, columns: int) -> float:
    """Return the operations in one step of the n × n form."""
    sizes = np.bincount(observations.task).astype(float)
    rows = float(observations.design.shape[0])
    work = (7 if columns else 3) * (sizes**3).sum() + 9 * columns * rows**3
    work += _WORK_PER_TASK * len(sizes)
    # A layer with a variance per feature must recompute its kernel, X diag(v) Xᵀ, at every step.
    slowdown = _SPARSE_SLOWDOWN if sparse.issparse(observations.design) else 1
    cost_per_entry = observations.design.size / rows * slowdown
    laplace_columns = int(layers.mean is LayerPrior.LAPLACE)
    laplace_columns += layers.rank * (layers.basis is LayerPrior.LAPLACE)
    kernel_entries = rows**2 * min(columns, laplace_columns)
    if layers.own not in (None, LayerPrior.NORMAL):
        one_kernel = layers.own is not LayerPrior.LAPLACE and (sizes == rows).all()
        kernel_entries += rows**2 if one_kernel else (sizes**2).sum()
    return work + 4 * cost_per_entry * kernel_entries
