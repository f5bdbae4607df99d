"""Give EM's posterior the uncertainty of the shared sites, to be computed when it is asked for."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.engines.em.nodes import Integral, Sampled, from_sample, integrate
from mtl_ppl.engines.em.postponed import Postponed
from mtl_ppl.engines.em.profile import Settled
from mtl_ppl.optimize.curvature import Derivatives
from mtl_ppl.posteriors.gaussian import MANY_TASKS, GaussianPosterior
from mtl_ppl.posteriors.marginals import Estimate
from mtl_ppl.posteriors.uncertainty import Nodes, SharedUncertainty
from mtl_ppl.support.concurrency import Lazy

# Under maximum likelihood, a site whose curvature is less than this is on a boundary or redundant.
_LEAST_CURVATURE, _LEAST_EIGENVALUE = 1e-2, 1e-4


def with_uncertainty(posterior: GaussianPosterior, postponed: Postponed) -> GaussianPosterior:
    """Return the posterior with the uncertainty of the other sites, to be computed on first use.

    Maximum likelihood plugs those sites in. As in lme4, its standard errors still invert the whole
    curvature unless the likelihood is Gaussian, where the two blocks are nearly orthogonal.
    """
    joint, processes = posterior.joint, postponed.processes
    if not postponed.sites:
        return posterior
    if postponed.plan.hyperprior:
        sampled = Lazy(partial(from_sample, postponed))
        integral = Lazy(partial(integrate, postponed, sampled))
        posterior = replace(posterior, quick_draws=Lazy(partial(_draws_of, sampled)))
        posterior = posterior.with_uncertainty(Lazy(partial(_uncertainty_of, integral)))
        analysis = posterior.analysis
        is_linear = joint.likelihood.exact and analysis.exact and analysis.components == 1
        is_plain = is_linear and analysis.learns_average and not analysis.coupled
        if not (is_plain and processes.sum(joint.num_tasks) >= MANY_TASKS):
            posterior = replace(posterior, standard_errors=Lazy(partial(_errors_of, integral)))
    elif not joint.likelihood.exact:
        posterior = replace(posterior, standard_errors=Lazy(partial(_wald_errors, postponed)))
    # Processes have to do the work together, and later one of them may ask alone.
    return posterior.completed() if processes.size > 1 else posterior


def _uncertainty_of(integral: Lazy[Integral]) -> SharedUncertainty:
    return integral.value.uncertainty


def _draws_of(sampled: Lazy[Sampled | None]) -> Nodes | None:
    return sampled.value and sampled.value.draws


def _errors_of(integral: Lazy[Integral]) -> Floats:
    return integral.value.standard_errors


def _wald_errors(postponed: Postponed) -> Floats:
    """Return the population's standard errors from the curvature in all the shared sites."""
    units = postponed.joint.units.coefficients
    with jax.enable_x64(True):
        profile = postponed.profile()

        def estimate(settled: Settled) -> Estimate:
            return postponed.summary(profile, settled).population.estimate(units)

        derivatives = postponed.derivatives(profile, lambda own: estimate(own).mean, central=True)
        plugged_in = estimate(profile.mode).sd
    return np.sqrt(plugged_in**2 + wald_variances(derivatives))


def wald_variances(derivatives: Derivatives) -> Floats:
    """Return what the sites add to the variances of the estimates that follow their gradient."""
    of_gradient, of_estimate = np.hsplit(derivatives.jacobian, [len(derivatives.steps)])
    used = (-np.diagonal(of_gradient) > _LEAST_CURVATURE) & (derivatives.steps < 1)
    scale, axes, eigenvalues = derivatives._replace(
        jacobian=of_gradient[np.ix_(used, used)], steps=derivatives.steps[used]
    ).decomposed()
    root = scale[:, None] * axes / np.sqrt(np.maximum(eigenvalues, _LEAST_EIGENVALUE))
    return ((root.T @ of_estimate[used]) ** 2).sum(axis=0)
