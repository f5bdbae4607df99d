"""The priors that are one normal distribution, against dense algebra and NumPyro's density."""

import examples
import internals
import jax
import numpy as np
import pytest
import twins
from examples import LIKELIHOODS, NORMAL, each
from internals import set_up
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.infer.util import potential_energy
from scipy import stats

import mtl_ppl as mtl
from mtl_ppl.core.analysis import analyse, size_of, unflatten
from mtl_ppl.core.e_step import Factorisation, first_state
from mtl_ppl.engines.sampling.target import Target
from mtl_ppl.families.mixture import component

pytestmark = [each("prior", NORMAL), pytest.mark.usefixtures("x64")]


def test_evidence_and_coefficients_match_dense_algebra(prior):
    frame = examples.simulate()
    fit = examples.fit(frame, prior)
    mean, covariance, common = twins.shared_values(fit)
    if mean is None:
        mean = np.array([frame["y"].mean() - frame["z"].mean() * common[0], 0, 0])
    shared = mean, covariance, common, fit.shared["noise_sd"].item()
    assert fit.log_evidence == pytest.approx(twins.log_evidence(frame, *shared), abs=1e-8)
    expected = [twins.task_posterior(rows, *shared)[0] for _, rows in frame.groupby("g")]
    assert_allclose(fit.coef, expected, atol=1e-9)


@each("likelihood", LIKELIHOODS)
def test_samplers_see_the_density_of_the_numpyro_model(prior, likelihood):
    """p(shared, u, y) = (whitened density) / (Jacobian), or (collapsed density) · p(u | y)."""
    _, model, tasks, problem = set_up(prior, likelihood)
    joint, rng = problem.joint, np.random.default_rng(0)
    sites, rank = analyse(joint).free, 0 if prior == mtl.Pooled() else 3
    origin = rng.normal(0, 0.4, size_of(sites))
    state = first_state(joint, None, None if likelihood.exact else problem.gram)
    target = Target(joint, problem.observed, state, origin, np.eye(len(origin)), 0.0)
    standard_normal = rng.normal(size=(tasks.num_tasks, rank))

    @jax.jit
    def both(target):
        unconstrained = unflatten(target.origin, sites)
        shared = joint.evaluate({}, unconstrained).shared
        factorisation = Factorisation.of(joint, shared, target.observed, target.state)
        family, at = component((shared.mixture.families[0], factorisation.e_step_inputs(shared)[0]))
        if rank:
            moved = family.draw(at, standard_normal).coef - family.mean
            unconstrained["coef_raw"] = jax.numpy.linalg.solve(family.factor, moved.T).T
        position = np.r_[0 * origin, [] if likelihood.exact else standard_normal.ravel()]
        log_jacobian = -factorisation.absorbed[0].collapsed.noise.log_det.sum() / 2
        numpyro_side = -potential_energy(model, (tasks,), {}, unconstrained) + log_jacobian
        return target.log_density(position), numpyro_side

    ours, numpyro_side = both(target)
    if likelihood.exact:
        ours += -(standard_normal**2).sum() / 2 - standard_normal.size * np.log(2 * np.pi) / 2
    assert ours == pytest.approx(float(numpyro_side), abs=1e-8)


def test_the_prior_returns_its_distribution_in_the_units_reported(prior):
    problem = set_up(prior, mtl.Gaussian())[3]
    space, key = problem.joint.space(np.array([0.3])), jax.random.key(0)

    @jax.jit
    def draw():
        with handlers.trace() as trace, handlers.seed(rng_seed=key), space._sites:
            distribution = prior(space)
        coef = distribution.sample(key, (5,))
        return (
            coef,
            distribution.log_prob(coef),
            {name: site["value"] for name, site in trace.items()},
        )

    coef, log_density, sites = draw()
    mean = sites.get("mean", space._units.to_data(np.zeros(3)))
    if "covariance" in sites:
        assert_allclose(
            log_density, stats.multivariate_normal(mean, sites["covariance"]).logpdf(coef)
        )
    else:
        assert_allclose(coef, np.tile(mean, (5, 1)))


@each("likelihood", LIKELIHOODS)
def test_closed_forms_zero_the_gradient(prior, likelihood):
    assert not internals.runner(set_up(prior, likelihood)[3], hyperprior=False)[0].plan.searched
    for hyperprior in (True, False):
        # Maximum likelihood may end on a boundary, which has no unconstrained coordinates.
        found = internals.gradient_at_mode(
            prior, likelihood, hyperprior, constrained=not hyperprior
        )
        for name, (_, slope) in found.items():
            assert_allclose(slope, 0, atol=1e-3, err_msg=name)


@pytest.mark.parametrize("hyperprior", [True, False])
@each("likelihood", LIKELIHOODS)
def test_unguarded_steps_never_lower_the_objective(prior, likelihood, hyperprior):
    for history in internals.histories(prior, likelihood, hyperprior):
        assert np.diff(history).min() > -1e-9
        assert history[-1] > history[0] + 0.01


def test_order_of_the_features_does_not_matter(prior):
    frame = examples.simulate()
    swapped = examples.fit(frame.rename(columns={"x1": "x2", "x2": "x1"}), prior)
    assert_allclose(swapped.coef.iloc[:, [0, 2, 1]], examples.fit(frame, prior).coef, atol=1e-4)
