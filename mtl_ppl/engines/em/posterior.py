"""From the point where EM stopped to its posterior."""

from functools import partial

from mtl_ppl.engines.base import GramProblem
from mtl_ppl.engines.em.restarts import Mode
from mtl_ppl.engines.em.run import EMSettings
from mtl_ppl.engines.em.sandwich import sandwich_factor
from mtl_ppl.posteriors.gaussian import GaussianPosterior


def posterior_at(problem: GramProblem, mode: Mode, settings: EMSettings) -> GaussianPosterior:
    """Return the posterior at a mode, with standard errors that allow for any sampling weights."""
    at_mode = partial(
        GaussianPosterior.at,
        joint=mode.joint,
        values=mode.values,
        blocks=mode.blocks,
        state=mode.state,
        hyperprior=settings.hyperprior,
        bound=settings.bound,
    )
    posterior = at_mode()
    if problem.design is None or not posterior.root.size:
        return posterior
    return at_mode(widening=sandwich_factor(posterior, problem.design, problem.processes))
