"""Draws of a new task under a prior that is not normal, whose tails a Gaussian would miss."""

import numpy as np

from mtl_ppl.core.analysis import ModelTraits
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.numpyro_model import draw_new_tasks
from mtl_ppl.posteriors.base import GramPosterior, in_double, random_keys
from mtl_ppl.posteriors.marginals import Common, TaskMarginals
from mtl_ppl.posteriors.strata import Stratum

# The most draws leave 50 beyond each end of a 99% interval. There are fewer if they are large.
_FEWEST_DRAWS, _MOST_DRAWS, _MOST_VALUES = 250, 10_000, 20_000_000


def is_drawn(analysis: ModelTraits) -> bool:
    """Whether normals do not describe a new task, and it can be drawn without the others."""
    return not (analysis.exact or analysis.coupled or analysis.has_atoms)


def drawn_from_prior(posterior: GramPosterior, joint: Joint) -> Stratum | None:
    """Return draws of the joint's tasks, or None if normals describe them or nothing else can."""
    if not is_drawn(posterior.analysis):
        return None
    size = joint.num_tasks * len(joint.terms.varying)
    size += sum(map(np.size, posterior.em_estimate.values.values()))
    count, rng = (
        int(np.clip(_MOST_VALUES // size, _FEWEST_DRAWS, _MOST_DRAWS)),
        np.random.default_rng(0),
    )
    shared_draws = posterior.shared_draws(count, rng)
    try:
        drawn = in_double(draw_new_tasks, joint, shared_draws, random_keys(rng, count))
    except NotImplementedError:
        return None
    tasks = TaskMarginals(
        log_responsibilities=None,
        mean=drawn.coef,
        cov=None,
        with_common=None,
        local_stats=np.zeros((count, joint.num_tasks, joint.likelihood.local_stats_size)),
        local={},
    )
    common = Common(drawn.common, np.zeros((drawn.common.shape[1], 0)))
    return Stratum(0.0, tasks, common, drawn.params)
