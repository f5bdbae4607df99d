"""Which data counts as wide, and which form the wide solver gives it. Only shapes decide."""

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

_ALWAYS_NARROW, _ALWAYS_WIDE = 100, 300
# The most arithmetic in a step of the n × n form, and what a task costs however small it is.
_MOST_WORK, _PER_TASK = 3e10, 5e6
_SPARSE_SLOWDOWN = 8
# About how many arrays of tasks by terms are alive at once.
_COPIES = 24


def is_wide(joint: Joint, num_rows: int) -> bool:
    most = np.clip(num_rows / joint.num_tasks, _ALWAYS_NARROW, _ALWAYS_WIDE)
    return len(joint.terms.varying) > most


def replaceable_sites(joint: Joint, layers: Layers) -> list[str]:
    """Return the names that `priors=` may have under the wide solver."""
    has_intercept = joint.terms.varying_intercept is not None
    names = scale_names(layers, has_intercept, joint.likelihood.exact)
    return [*names, DF] if layers.own is LayerPrior.VARIED else names


def require_room(num_tasks: int, num_terms: int, rank: int) -> None:
    require_memory(
        _COPIES * (num_tasks + rank + 1) * num_terms
        + 8 * num_tasks * (rank**2 + num_tasks * bool(rank)),
        f"Fitting {counted(num_tasks, 'task')} with {counted(num_terms, 'term')}",
        "Fit fewer tasks at a time, drop the rarest features, or lower any rank.",
    )


def form_for(cells: SparseRows, layers: Layers, columns: int) -> type[WideForm]:
    """Return the n × n form if a step of it is affordable with so many shared columns."""
    sizes, rows = np.bincount(cells.task).astype(float), float(cells.design.shape[0])
    work = (7 if columns else 3) * (sizes**3).sum() + 9 * columns * rows**3 + _PER_TASK * len(sizes)
    # A layer with a variance per feature needs its kernel anew at each step.
    entries = cells.design.size / rows * (_SPARSE_SLOWDOWN if sparse.issparse(cells.design) else 1)
    squares = rows**2 * min(
        columns,
        (layers.mean is LayerPrior.LAPLACE) + layers.rank * (layers.basis is LayerPrior.LAPLACE),
    )
    if layers.own not in (None, LayerPrior.NORMAL):
        alike = layers.own is not LayerPrior.LAPLACE and (sizes == rows).all()
        squares += rows**2 if alike else (sizes**2).sum()
    return RowForm if work + 4 * entries * squares <= _MOST_WORK else DiagonalForm
