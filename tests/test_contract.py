"""What every prior must satisfy, so that the kernels and the NumPyro function stay one model."""

import examples
import jax
import numpy as np
import pytest
import twins
from examples import FORMULA, LIKELIHOODS, ZOO, each
from numpy.testing import assert_allclose
from numpyro import handlers
from numpyro.infer.util import potential_energy
from scipy import stats

import mtl_ppl as mtl
from mtl_ppl.inference import em, em_step, flat
from mtl_ppl.inference.target import Target
from mtl_ppl.kernels.potential import Potential

pytestmark = [each("prior", ZOO), pytest.mark.usefixtures("x64")]
both_objectives = pytest.mark.parametrize("hyperprior", [True, False])


def set_up(prior, likelihood, seed=0):
    frame = examples.simulate(likelihood, seed)
    model, tasks = mtl.Model(prior, likelihood), mtl.Tasks.from_formula(FORMULA, frame)
    return frame, model, tasks, model._problem(tasks, model._response(tasks)[0], mtl.EM())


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
    sites, rank = joint.outline().free, joint.outline().rank
    origin = rng.normal(0, 0.4, len(flat.flatten({}, sites)))
    target = Target(joint, problem.gram, problem.rows, origin, np.eye(len(origin)), 0.0)
    white = rng.normal(size=(tasks.num_tasks, rank))

    @jax.jit
    def both(target):
        unconstrained = flat.unflatten(target.origin, sites)
        family, common, params = joint.evaluate({}, unconstrained).shared
        potential = likelihood.potential(target.gram, params)
        coef, _ = family.unwhiten(potential, common, white)
        if rank:
            unconstrained["coef_raw"] = jax.numpy.linalg.solve(
                family.factor, (coef - family.mean).T
            ).T
        position = np.r_[0 * origin, [] if likelihood.exact else white.ravel()]
        log_jacobian = -family.absorb(potential).log_det.sum() / 2
        numpyro_side = -potential_energy(model, (tasks,), {}, unconstrained) + log_jacobian
        return target.log_density(position), numpyro_side

    ours, numpyro_side = both(target)
    if likelihood.exact:
        ours += -(white**2).sum() / 2 - white.size * np.log(2 * np.pi) / 2
    assert ours == pytest.approx(float(numpyro_side), abs=1e-8)


def test_the_prior_returns_its_distribution_in_the_units_reported(prior):
    problem = set_up(prior, mtl.Gaussian())[3]
    space, key = problem.joint.space(np.array([0.3])), jax.random.key(0)

    @jax.jit
    def draw():
        with handlers.trace() as trace, handlers.seed(rng_seed=key):
            law = prior(space)
        coef = law.sample(key, (5,))
        return coef, law.log_prob(coef), {name: site["value"] for name, site in trace.items()}

    coef, log_density, sites = draw()
    mean = sites.get("mean", space._units.to_data(np.zeros(3)))
    if "covariance" in sites:
        assert_allclose(
            log_density, stats.multivariate_normal(mean, sites["covariance"]).logpdf(coef)
        )
    else:
        assert_allclose(coef, np.tile(mean, (5, 1)))


def test_posterior_moments_are_the_gradient_of_log_z(prior):
    problem = set_up(prior, mtl.Gaussian())[3]

    @jax.jit
    def both(gram):
        family, common, _ = problem.joint.evaluate(problem.prior_start).shared
        slope = jax.grad(lambda gram: family.log_normaliser(Potential(gram), common))(gram)
        return family.mean, slope.tasks, family.absorb(Potential(gram)).posterior(family, common)

    prior_mean, slope, posterior = both(problem.gram)
    mean, cov, _ = posterior.moments
    assert not prior_mean.any()
    assert_allclose(slope.cross[:, :, -1], mean, atol=1e-10)
    second = cov + mean[:, :, None] * mean[:, None]
    assert_allclose(-(slope.square + slope.square.mT), second, atol=1e-10)


@both_objectives
@each("likelihood", LIKELIHOODS)
def test_closed_forms_zero_the_gradient(prior, likelihood, hyperprior):
    problem = set_up(prior, likelihood)[3]
    engine = mtl.EM(hyperprior, tolerance=1e-14)
    assert not em._plan(engine, problem).searched
    values, gram, ascent = em.find_mode(engine, problem, False)
    assert ascent.stop_reason == "converged"

    @jax.jit
    @jax.grad
    def gradient(point):
        # Maximum likelihood may end on a boundary, which has no unconstrained coordinates.
        given = ({}, point) if hyperprior else (point, {})
        evaluation = problem.joint.evaluate(*given)
        family, common, params = evaluation.shared
        log_z = family.log_normaliser(likelihood.potential(gram, params), common)
        return log_z + evaluation.log_prior if hyperprior else log_z

    sites = problem.joint.outline().free
    point = flat.unflatten(flat.to_point(sites, problem.joint, values), sites)
    for name, slope in gradient(point if hyperprior else values).items():
        assert_allclose(slope, 0, atol=1e-3, err_msg=name)


@both_objectives
@each("likelihood", LIKELIHOODS)
def test_unguarded_steps_never_lower_the_objective(prior, likelihood, hyperprior):
    """The loop rejects a bad step, so a fit's history alone would hide a wrong M-step."""
    for seed in range(5):
        problem = set_up(prior, likelihood, seed)[3]
        plan = em._plan(
            mtl.EM(hyperprior, "quadrature" if likelihood.exact else "jaakkola_jordan"), problem
        )
        rng, gram, history = np.random.default_rng(seed), problem.gram, []
        starts = problem.prior_start | problem.likelihood_start
        values = {
            name: np.asarray(value * rng.choice([0.03, 0.3, 3, 20]))
            for name, value in starts.items()
        }
        for _ in range(25):
            step = em_step.iterate(plan, problem.joint, values, gram, problem.rows)
            values, gram = step.proposal[0], step.proposal[1] or gram
            history.append(float(step.objective))
        assert np.diff(history).min() > -1e-9
        assert history[-1] > history[0] + 0.01


@each("likelihood", LIKELIHOODS)
def test_new_data_of_the_same_size_does_not_recompile(prior, likelihood, compilations):
    examples.fit(examples.simulate(likelihood), prior, likelihood)
    before = len(compilations)
    assert before > 0
    evenly = [sum(examples.SIZES) - 11 * 11] + [11] * 11
    frame = examples.simulate(likelihood, 1, evenly)
    fit = examples.fit(frame, prior, likelihood)
    fit.predict_interval(frame)
    assert len(compilations) == before
    assert np.diff(fit.history).min() >= 0


def test_order_of_the_features_does_not_matter(prior):
    frame = examples.simulate()
    swapped = examples.fit(frame.rename(columns={"x1": "x2", "x2": "x1"}), prior)
    assert_allclose(swapped.coef.iloc[:, [0, 2, 1]], examples.fit(frame, prior).coef, atol=1e-4)


def test_model_has_the_documented_sites(prior):
    _, model, tasks, _ = set_up(prior, mtl.Gaussian())
    trace = jax.eval_shape(
        lambda: {
            name: site["value"]
            for name, site in handlers.trace(handlers.seed(model, 0)).get_trace(tasks).items()
        }
    )
    assert trace["coef"].shape == (12, 3)
    assert trace["y"].shape == (tasks.num_rows,)
    assert set(examples.fit(examples.simulate(), prior).shared) <= set(trace)
