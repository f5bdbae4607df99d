"""The model as NumPyro sees it, simulation, and replacing priors."""

import subprocess
import sys

import examples
import jax
import numpy as np
import numpyro.distributions as dist
import pytest
import twins
from examples import FORMULA, LIKELIHOODS, each
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import infer, optim
from numpyro.infer.autoguide import AutoNormal
from numpyro.infer.inspect import get_model_relations
from scipy import optimize, special, stats

import mtl_ppl as mtl
from mtl_ppl.fit import state_of

FRAME = examples.simulate()
TASKS = mtl.Tasks.from_formula(FORMULA, FRAME)
MODEL = mtl.Model(mtl.Noisy(), mtl.Gaussian())
TRUTH = {
    "mean": np.array([10.0, 2, 1]),
    "covariance": np.array([[4.0, 1, 0], [1, 2, 0.2], [0, 0.2, 0.5]]),
    "common": np.array([-2.0]),
    "noise_sd": 2.5,
}


@pytest.mark.slow
def test_numpyro_tools_accept_the_model():
    key = jax.random.key(0)
    guide = AutoNormal(MODEL, init_loc_fn=infer.init_to_median)
    svi = infer.SVI(MODEL, guide, optim.Adam(0.01), infer.Trace_ELBO())
    params = svi.run(key, 3000, TASKS, progress_bar=False).params
    predictive = infer.Predictive(MODEL, guide=guide, params=params, num_samples=200)
    draws = jax.jit(lambda: predictive(key, TASKS))()
    fit = MODEL.fit(TASKS)
    assert np.abs((draws["coef"].mean(axis=0) - fit.coef.values) / fit.coef_sd.values).max() < 1
    assert "noise_sd" in get_model_relations(MODEL, (TASKS,))["sample_sample"]["y"]
    assert infer.Predictive(MODEL(TASKS), num_samples=2)(key)["coef"].shape == (2, 12, 3)


@each("likelihood", LIKELIHOODS)
def test_simulation_follows_the_values_given(likelihood):
    frame = FRAME.sample(frac=1, random_state=0).assign(shift=lambda f: -10 - f["z"])
    tasks = mtl.Tasks.from_formula(FORMULA[1:], frame, offset="shift")
    values = {k: v for k, v in TRUTH.items() if likelihood.exact or k != "noise_sd"}
    result = mtl.Model(mtl.Noisy(), likelihood).simulate(tasks, 2000, values=values)
    coef = result["coef"].values
    assert_allclose(coef.mean(axis=(0, 1)), TRUTH["mean"], atol=0.05)
    assert_allclose(np.cov(coef.reshape(-1, 3).T), TRUTH["covariance"], atol=0.12)
    eta = (coef[:, frame["g"]] * twins.design(frame)).sum(axis=2) - 10 - 3 * frame["z"].to_numpy()
    if likelihood.exact:
        assert stats.kstest((result["y"].values - eta).ravel() / 2.5, "norm").pvalue > 0.001
    else:
        assert np.abs((result["y"].values - special.expit(eta)).mean(axis=0)).max() < 0.045


def test_simulation_is_seeded_and_can_hold_the_coefficients():
    first, again, other = (MODEL.simulate(TASKS, seed=seed) for seed in (0, 0, 1))
    assert first.identical(again)
    assert not np.allclose(first["y"], other["y"])
    assert first["y"].dtype == np.float64
    coef = np.arange(36.0).reshape(12, 3)
    held = MODEL.simulate(TASKS, values={"coef": coef, "common": 0, "noise_sd": 1e-9})
    assert_allclose(held["y"][0], (coef[FRAME["g"]] * twins.design(FRAME)).sum(axis=1), atol=1e-6)


def test_without_standardising_the_prior_ignores_the_data():
    model = mtl.Model(mtl.Noisy(), mtl.Gaussian(), standardize=False)
    other = mtl.Tasks.from_formula(FORMULA, FRAME.assign(y=FRAME["y"] * 100, x1=FRAME["x1"] + 9))
    assert model.simulate(TASKS).drop_vars("y").identical(model.simulate(other).drop_vars("y"))
    with pytest.warns(UserWarning, match="standardize=False"):
        model.fit(other)


def test_uncorrelated_coefficients_in_the_units_given():
    model = mtl.Model(mtl.Noisy("diagonal"), mtl.Gaussian(), standardize=False)
    fit = model.fit(TASKS, mtl.EM(hyperprior=False))

    def loss(p):
        return -twins.log_evidence(FRAME, p[:3], np.diag(p[3:6] ** 2), p[6:7], p[7])

    best = optimize.minimize(loss, [10, 2, 1, 2, 1, 1, -2, 2])
    assert fit.log_evidence == pytest.approx(-best.fun, abs=1e-6)
    assert_allclose(fit.shared["covariance"], np.diag(best.x[3:6] ** 2), atol=1e-3)


def test_fixed_values_stay_fixed():
    fit = examples.fit(FRAME, priors=TRUTH)
    for name, value in TRUTH.items():
        assert_array_equal(fit.shared[name], value)
    assert fit.log_evidence == pytest.approx(twins.log_evidence(FRAME, *TRUTH.values()))
    assert (fit.population["sd"] == 0).all()


def test_a_singular_covariance_can_be_fixed():
    values = TRUTH | {"covariance": np.outer([1, 2, 3], [1, 2, 3]) / 7}
    fit = examples.fit(FRAME, priors=values)
    assert fit.log_evidence == pytest.approx(twins.log_evidence(FRAME, *values.values()))


def test_em_finds_the_mode_under_replaced_priors():
    priors = {
        "mean": dist.StudentT(3, 0, 2),
        "covariance": TRUTH["covariance"],
        "common": dist.Normal(0, 0.25),
        "noise_sd": dist.LogNormal(0, 0.125),
    }
    fit = examples.fit(FRAME, priors=priors)

    def loss(p):
        """The common coefficient has a normal prior, and so is integrated out."""
        prior = stats.t(3, 0, 2).logpdf(p[:3]).sum() + stats.norm(0, 0.125).logpdf(p[3])
        cov = twins.response_covariance(FRAME, TRUTH["covariance"], np.exp(p[3]))
        cov += 0.25**2 * np.outer(FRAME["z"], FRAME["z"])
        evidence = stats.multivariate_normal(twins.design(FRAME) @ p[:3], cov).logpdf(FRAME["y"])
        return -prior - evidence

    best = optimize.minimize(loss, [10, 2, 1, 1])
    found = np.r_[fit.shared["mean"], np.log(fit.shared["noise_sd"].item())]
    assert_allclose(found, best.x, atol=1e-4)
    assert fit.history[-1] == pytest.approx(-best.fun, abs=1e-6)
    assert np.diff(fit.history).min() >= 0


@each("likelihood", LIKELIHOODS, slow=[mtl.Bernoulli()])
@pytest.mark.slow
def test_gradient_steps_reach_the_optimum_of_the_closed_forms(likelihood):
    frame = examples.simulate(likelihood)
    closed = examples.fit(frame, None, likelihood)
    with jax.enable_x64(True):
        default = state_of(closed).posterior.joint.evaluate({}).distributions["intercept_scale"]
    searched = examples.fit(frame, None, likelihood, priors={"intercept_scale": default})
    assert searched.history[-1] == pytest.approx(closed.history[-1], abs=1e-6)
    assert_allclose(searched.coef, closed.coef, atol=1e-3)


def test_a_laplace_prior_gives_the_posterior_mean():
    centre, scale = np.array([10.0, 0, 1]), np.array([1, 0.01, 1])
    fit = examples.fit(FRAME, priors=TRUTH | {"mean": dist.Laplace(centre, scale)})
    x, y = twins.design(FRAME), FRAME["y"].to_numpy() - FRAME["z"].to_numpy() * TRUTH["common"][0]
    cov = twins.response_covariance(FRAME, TRUTH["covariance"], TRUTH["noise_sd"])
    weighted = np.linalg.solve(cov, x).T

    draws = np.random.default_rng(0).laplace(centre, scale, (400_000, 3))
    log_weights = draws @ (weighted @ y) - ((draws @ (weighted @ x)) * draws).sum(axis=1) / 2
    weights = special.softmax(log_weights)
    mean = weights @ draws
    sd = np.sqrt(weights @ (draws - mean) ** 2)
    assert (np.abs(fit.shared["mean"].values - mean) < 0.1 * sd).all()


@pytest.mark.slow
def test_a_kink_that_the_search_is_not_told_of_is_found_all_the_same():
    loc, scale = np.array([10.0, 0, 1]), np.array([1, 0.01, 1])
    known = dist.TransformedDistribution(
        dist.Laplace(np.zeros(3)), dist.transforms.AffineTransform(loc, scale)
    )
    ours, exact = (
        examples.fit(FRAME, priors={"mean": x})
        for x in (dist.AsymmetricLaplace(loc, scale, 1.0), known)
    )
    assert exact.shared["mean"][1] == 0
    assert ours.history[-1] == pytest.approx(exact.history[-1], abs=1e-3)
    assert_allclose(ours.coef, exact.coef, atol=0.01)


@pytest.mark.slow
def test_replaced_priors_work_in_huge_units():
    def fit(unit):
        priors = {
            "mean": dist.StudentT(4, 0, 20 * unit),
            "covariance": dist.InverseWishart(6.0, 5 * unit**2 * np.eye(3)),
        }
        return examples.fit(FRAME.assign(y=FRAME["y"] * unit), priors=priors)

    assert_allclose(fit(1e8).coef / 1e8, fit(1.0).coef, atol=1e-3)


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({"sigma": 1.0}, "no site 'sigma'.*'noise_sd'"),
        ({"noise_sd": -1.0}, "'noise_sd' goes outside"),
        ({"noise_sd": dist.Normal()}, "'noise_sd' goes outside"),
        ({"noise_sd": dist.Poisson(1)}, "continuous"),
        ({"noise_sd": np.nan}, "finite numbers"),
        ({"noise_sd": dist.HalfNormal}, "NumPyro distribution"),
        ({"mean": [1.0, 2.0]}, r"shape \(3,\).*\(2,\)"),
        ({"covariance": 1.0}, r"shape \(3, 3\)"),
        ({"covariance": -np.eye(3)}, "positive semidefinite"),
        ({"covariance": np.tri(3)}, "symmetric"),
    ],
)
def test_priors_that_are_refused(priors, message):
    with pytest.raises(ValueError, match=message):
        examples.fit(FRAME, priors=priors)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mtl.Model(mtl.Noisy, mtl.Gaussian()), r"write Noisy\(\)"),
        (lambda: mtl.Model(mtl.Gaussian(), mtl.Noisy()), "prior must be"),
        (lambda: mtl.Noisy("banded"), "'full', 'diagonal', 'isotropic'"),
        (lambda: MODEL.fit(FRAME), "from_formula"),
        (lambda: MODEL.fit(TASKS, "nuts"), r"NUTS\(\)"),
        (lambda: MODEL.fit(TASKS, seed=1.5), "seed must be"),
        (lambda: MODEL.fit(mtl.Tasks.from_formula("~ (1 | g)", FRAME)), "no response"),
        (lambda: MODEL.simulate(TASKS, values={"coef": [1.0]}), r"\(12, 3\)"),
        (lambda: mtl.EM(bound="laplace"), "'quadrature', 'jaakkola_jordan'"),
        (lambda: mtl.NUTS(chains=0), "chains must be"),
        (lambda: mtl.SVI(optimizer=optim.Adam(0.1)), "optax"),
    ],
)
def test_calls_that_are_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_importing_and_fitting_change_no_global_state():
    script = """
import jax, numpy as np, numpyro, sys
state = lambda: (dict(jax.config.values), np.geterr(), np.random.get_state()[1].tolist())
before = state()
import mtl_ppl as mtl
from mtl_ppl import *
assert not jax._src.xla_bridge.backends_are_initialized()
assert not {"h5py", "optax", "scipy.optimize", "sklearn", "xarray"} & set(sys.modules)
tasks = mtl.Tasks(np.arange(30.0), np.arange(30.0) % 7, np.arange(30) % 5)
fit = mtl.Model(mtl.Pooled(), mtl.Gaussian()).fit(tasks)
assert fit.coef.values.dtype == np.float64
assert "mtl_ppl.unsupervised" not in sys.modules and not hasattr(mtl, "supervised")
assert mtl.unsupervised.LDA(2).fit([[3, 0], [0, 2]]).converged
assert state() == before and jax.numpy.ones(1).dtype == np.float32
assert not {"arviz", "matplotlib"} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
