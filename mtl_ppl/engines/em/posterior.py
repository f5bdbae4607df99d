"""From the point where EM stopped to its posterior."""

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.engines.base import GramProblem
from mtl_ppl.engines.em.postponed import Postponed
from mtl_ppl.engines.em.restarts import Mode
from mtl_ppl.engines.em.run import EMSettings
from mtl_ppl.engines.em.sandwich import sandwich_factor
from mtl_ppl.engines.em.uncertainty import with_uncertainty
from mtl_ppl.optimize.stopping import StopReason
from mtl_ppl.posteriors.gaussian import GaussianPosterior
from mtl_ppl.posteriors.last_e_step import Settings, summary_at


def posterior_at(problem: GramProblem, mode: Mode, settings: EMSettings) -> GaussianPosterior:
    """Return the posterior at a mode, with standard errors that allow for any sampling weights."""

    def at_mode(widening: Floats | None) -> GaussianPosterior:
        last = Settings(settings.hyperprior, settings.bound)
        summary = summary_at(mode.blocks, last, mode.values, mode.state, widening)
        return GaussianPosterior.of(mode.joint, summary, settings.bound)

    posterior, widening = at_mode(None), None
    if problem.design is not None and (root := posterior.root).size:
        factor = sandwich_factor(posterior, problem.design, problem.processes)
        widening = np.linalg.solve(root.T, (root @ factor).T).T
        posterior = at_mode(widening)
    if problem.processes.size > 1 and mode.ascent.stop_reason == StopReason.STEP_LIMIT:
        return posterior  # this is a checkpoint, and processes cannot leave the work for later
    return with_uncertainty(posterior, Postponed.of(problem, mode, settings, widening))
