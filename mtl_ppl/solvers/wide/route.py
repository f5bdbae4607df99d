"""Decide from shapes alone whether data is wide, and which form the wide solver uses."""

import numpy as np
from scipy import sparse

from mtl_ppl.core.joint import Joint
from mtl_ppl.data.sparse_rows import SparseRows
from mtl_ppl.solvers.wide.diagonal_form import DiagonalForm
from mtl_ppl.solvers.wide.dual_form import RowForm
from mtl_ppl.solvers.wide.form import WideForm
from mtl_ppl.solvers.wide.hyperpriors import DF, scale_names
from mtl_ppl.solvers.wide.layers import LayerPrior, Layers
from mtl_ppl.support.limits import require_memory
from mtl_ppl.support.messages import counted

# Numbers of varying terms. Between the two, data is wide if it has more terms than rows per task.
_NEVER_WIDE_UP_TO = 100
_ALWAYS_WIDE_ABOVE = 300
# The most arithmetic operations allowed in one step of the n × n form.
_MOST_WORK = 3e10
# The overhead of one task, however few rows it has, in the same unit.
_WORK_PER_TASK = 5e6
# A product costs this many times more per stored entry if the matrix is sparse.
_SPARSE_SLOWDOWN = 8
# About how many arrays of tasks by terms are alive at once.
_COPIES = 24


def is_wide(joint: Joint, num_rows: int) -> bool:
    """Whether the model has enough varying terms for the wide solver to be the default."""
    threshold = np.clip(num_rows / joint.num_tasks, _NEVER_WIDE_UP_TO, _ALWAYS_WIDE_ABOVE)
    return len(joint.terms.varying) > threshold


def replaceable_sites(joint: Joint, layers: Layers) -> list[str]:
    """Return the names that `priors=` may have under the wide solver."""
    has_intercept = joint.terms.varying_intercept is not None
    names = scale_names(layers, has_intercept, joint.likelihood.exact)
    return [*names, DF] if layers.own is LayerPrior.VARIED else names


def require_room(num_tasks: int, num_terms: int, rank: int) -> None:
    """Refuse a problem whose arrays would not fit in memory."""
    require_memory(
        _COPIES * (num_tasks + rank + 1) * num_terms
        + 8 * num_tasks * (rank**2 + num_tasks * bool(rank)),
        f"Fitting {counted(num_tasks, 'task')} with {counted(num_terms, 'term')}",
        "Fit fewer tasks at a time, drop the rarest features, or lower any rank.",
    )


def form_for(observations: SparseRows, layers: Layers, columns: int) -> type[WideForm]:
    """Return the n × n form if one step of it is affordable, and otherwise the diagonal form.

    `columns` is the number of shared columns: one for a mean, and one per source.
    """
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
    return RowForm if work + 4 * cost_per_entry * kernel_entries <= _MOST_WORK else DiagonalForm
