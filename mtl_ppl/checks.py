"""Checks that need both the model and the data, made before any long work."""

import numpy as np

from mtl_ppl.data.table import Terms
from mtl_ppl.kernels.potential import Gram
from mtl_ppl.limits import require_memory
from mtl_ppl.messages import counted, listing, warn
from mtl_ppl.posteriors.base import cells_per_draw

# Roughly how many arrays of each kind are alive at once.
_DRAW_COPIES = 4


def require_room_for_draws(num_draws: int, num_tasks: int, num_features: int) -> None:
    """Refuse more draws of every coefficient and of the covariance than would fit in memory."""
    require_room_to_keep(num_draws, num_tasks, cells_per_draw(num_tasks, num_features))


def require_room_to_keep(num_draws: int, num_tasks: int, cells_each: int) -> None:
    require_memory(
        _DRAW_COPIES * num_draws * cells_each,
        f"Keeping {counted(num_draws, 'draw')} of {counted(num_tasks, 'task')}",
        "Ask for fewer draws, or use EM(), whose coef and coef_sd need none.",
    )


def warn_of_collinearity(gram: Gram, terms: Terms) -> None:
    """Name the terms in any exact linear relation that involves a common term."""
    if not terms.common:
        return
    products = gram.total[:-1, :-1]
    norms = np.sqrt(np.diagonal(products))
    norms = np.where(norms > 0, norms, 1.0)
    sizes, directions = np.linalg.eigh(products / norms / norms[:, None])
    involved = np.linalg.norm(directions[:, sizes < 1e-11], axis=1) > 1e-4
    if involved[len(terms.varying) :].any():
        names = [name for name, flag in zip(terms.names, involved, strict=True) if flag]
        warn(
            f"These terms are collinear or constant: {listing(names, 20)}. Predictions are sound, "
            "but the data cannot tell their coefficients apart; consider dropping one."
        )
