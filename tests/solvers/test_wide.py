"""The wide solver against dense twins, quadrature and peers."""

import numpy as np
import numpyro.distributions as dist
import pytest
import wide_twins as twins
from examples import LIKELIHOODS, each
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, special, stats
from sklearn.linear_model import Lasso, LogisticRegression

import mtl_ppl as mtl
from mtl_ppl.kernels import tilts
from mtl_ppl.solvers.wide import relative, route

ROWS, NEW = twins.simulate(), twins.simulate(seed=1, rows=5)
K, F = 4, 121
NORMAL = [
    mtl.Independent(),
    mtl.Pooled(),
    mtl.Noisy("isotropic"),
    mtl.Noisy("diagonal"),
    mtl.RelevantDimensions(),
]


@pytest.fixture(params=["rows", "diagonal"])
def form(request, monkeypatch):
    if request.param == "diagonal":
        monkeypatch.setattr(route, "_MOST_WORK", 0)
    return request.param


def raw(prior, likelihood=mtl.Gaussian(), rows=ROWS, engine=mtl.EM(), **priors):  # noqa: B008
    return mtl.Model(prior, likelihood, priors, standardize=False).fit(rows.tasks(), engine)


def twin(fit, rows=ROWS):
    shared = fit.shared
    prior = twins.prior_covariance(shared, K, F)
    design, noise_sd = twins.expanded(rows, K), shared["noise_sd"].item()
    mean, cov, evidence = twins.posterior(design, rows.y, prior, noise_sd)
    if "relevance" in shared:  # its level has no learned scale, so the evidence is at its estimate
        level = 25.0 * np.kron(np.ones((K, K)), np.diag(np.arange(F) == 0))
        estimate = level @ np.linalg.solve(prior, mean)
        evidence = twins.posterior(design, rows.y - design @ estimate, prior - level, noise_sd)[2]
    return mean, cov, evidence


@each("prior", NORMAL)
def test_the_posterior_and_the_evidence_are_exact(prior):
    fit = raw(prior)
    mean, cov, evidence = twin(fit)
    assert_allclose(fit.coef.values.ravel(), mean, atol=1e-7)
    assert_allclose(fit.coef_sd.values.ravel() ** 2, np.diagonal(cov), atol=1e-8)
    assert_allclose(fit.log_evidence, evidence, atol=1e-6)
    assert "log evidence = " in repr(fit)
    design = twins.expanded(NEW, K)
    sd = np.sqrt(np.diagonal(design @ cov @ design.T) + fit.shared["noise_sd"].item() ** 2)
    expected = stats.norm(design @ mean, sd).logpdf(NEW.y)
    assert_allclose(fit.log_predictive(NEW.X, NEW.y, task=NEW.task), expected, atol=1e-6)

    eta = fit.draws(3000)["coef"].values.reshape(3000, -1) @ twins.expanded(ROWS, K)[:8].T
    expected = twins.expanded(ROWS, K)[:8] @ cov @ twins.expanded(ROWS, K)[:8].T
    assert_allclose(np.cov(eta.T), expected, atol=0.1 * expected.max())


@each("prior", NORMAL)
def test_the_diagonal_form_has_exact_means_and_close_variances(prior, monkeypatch):
    monkeypatch.setattr(route, "_MOST_WORK", 0)
    fit = raw(prior, noise_sd=0.5)
    mean, cov, evidence = twin(fit)
    assert_allclose(fit.coef.values.ravel(), mean, atol=1e-6)
    assert_allclose(
        fit.coef_sd.values[:, 1:], np.sqrt(np.diagonal(cov)).reshape(K, F)[:, 1:], rtol=0.2
    )
    assert abs(fit.log_evidence - evidence) < 0.1 * len(ROWS.y)
    assert "log evidence ~ " in repr(fit)


def test_the_diagonal_form_learns_the_scales_of_the_exact_one(monkeypatch):
    rng = np.random.default_rng(0)
    X, coef = rng.normal(size=(150, 300)), twins.coefficients(rng, 8, 300) / 4
    tasks = mtl.Tasks.from_multioutput(X, rng.normal(X @ coef.T, 0.5))
    model = mtl.Model(mtl.SharedComponent(), mtl.Gaussian())
    exact = model.fit(tasks).shared
    monkeypatch.setattr(route, "_MOST_WORK", 0)
    rough = model.fit(tasks).shared
    for name in ("mean_scale", "slope_scale", "noise_sd"):
        assert_allclose(rough[name], exact[name], rtol=0.1)
    assert_allclose(exact["noise_sd"], 0.5, rtol=0.2)


def test_the_basis_is_integrated_out(form):
    rng = np.random.default_rng(0)
    X, sources = rng.normal(size=(40, 120)), rng.normal(size=(10, 2))
    Y = rng.normal(X @ rng.normal(0, 0.1, (120, 2)) @ sources.T, 0.3)
    model = mtl.Model(mtl.Subspace(2), mtl.Gaussian(), standardize=False)
    fit = model.fit(mtl.Tasks.from_multioutput(X, Y))
    found, shared = fit.local["sources"].values, fit.shared
    prior = twins.prior_covariance(shared, 10, 121)
    prior += shared["basis_scale"].item() ** 2 * np.kron(found @ found.T, np.eye(121))
    design = np.kron(np.eye(10), np.c_[np.ones(40), X])
    mean, _, evidence = twins.posterior(design, Y.T.ravel(), prior, shared["noise_sd"].item())
    assert_allclose(fit.coef.values.ravel(), mean, atol=1e-5)
    assert fit.log_evidence == pytest.approx(evidence, abs=10)
    assert form == "diagonal" or fit.log_evidence <= evidence
    assert np.linalg.lstsq(np.c_[found, np.ones(10)], sources)[1].sum() < 0.01 * (sources**2).sum()
    assert shared["basis"].dims == ("feature", "source")


@given(st.floats(-20, 20), st.floats(1e-3, 300), st.integers(0, 6))
def test_tilts_against_quadrature(mean, variance, count):
    def expected(log_density):
        z = np.linspace(-40, 40, 100_001)
        terms = log_density(mean + variance**0.5 * z) + stats.norm.logpdf(z) + np.log(z[1] - z[0])
        shares = special.softmax(terms)
        shift = shares @ z
        return (
            special.logsumexp(terms),
            shift / variance**0.5,
            (1 - shares @ (z - shift) ** 2) / variance,
        )

    one = np.ones(1)
    found = tilts.logistic(one, mean * one, variance * one)
    assert_allclose(np.ravel(found), expected(special.log_expit), atol=2e-3)
    found = mtl.Binomial().tilt(mean * one, variance * one, count * one, 6 * one)
    binomial = expected(
        lambda eta: (
            np.log(special.comb(6, count))
            + count * special.log_expit(eta)
            + (6 - count) * special.log_expit(-eta)
        )
    )
    assert_allclose(np.ravel(found), binomial, atol=2e-3)


@given(st.floats(0.01, 30), st.floats(0.05, 8), st.floats(-1, 2))
def test_a_laplace_entry_against_quadrature(p, q, log_rho):
    def moment(function):
        def integrand(x):
            return (
                function(x)
                * np.exp(-p / 2 * (x - q / p) ** 2)
                * stats.laplace.pdf(x, scale=0.5**0.5)
            )

        return integrate.trapezoid(integrand(grid), grid)

    q = min(q, 1 + 3 * p**0.5)
    grid = np.linspace(-40, 40, 160_001) / min(p, 1) ** 0.5
    z, rho = moment(np.ones_like), np.exp(log_rho)
    local_stats = relative.LocalStats(
        np.array([rho * (q / (1 + rho * p)) ** 2]), np.array([rho * p / (1 + rho * p)])
    )
    update = relative.laplace(np.array([log_rho]), local_stats)
    mean = moment(lambda x: x) / z
    assert_allclose(q / (p + np.exp(-update.logs)), mean, rtol=1e-3)
    assert_allclose(
        update.local_stats.signal - update.local_stats.information,
        2**0.5 * moment(np.abs) / z - 1,
        atol=1e-3,
    )
    assert_allclose(
        update.freedom + local_stats.information,
        p * moment(lambda x: (x - mean) ** 2) / z,
        atol=1e-3,
    )
    normal = stats.norm.logpdf(q / p, scale=np.sqrt(rho + 1 / p)) + np.log(2 * np.pi / p) / 2
    assert_allclose(update.log_evidence, np.log(z) - normal, atol=1e-3)


@each("likelihood", [mtl.Bernoulli(), mtl.Poisson()])
def test_propagation_against_importance_sampling(likelihood):
    rows = twins.simulate(mtl.Bernoulli(), rows=2, density=0.5)
    rows = rows._replace(y=rows.y * (1 if isinstance(likelihood, mtl.Bernoulli) else 2))
    size = 0.3 if isinstance(likelihood, mtl.Bernoulli) else 0.05
    fit = raw(
        mtl.SharedComponent(),
        likelihood,
        rows,
        mean_scale=size,
        slope_scale=size,
        intercept_scale=0.5,
    )
    design = twins.expanded(rows, K)
    root = np.linalg.cholesky(design @ twins.prior_covariance(fit.shared, K, F) @ design.T)
    eta = np.random.default_rng(0).normal(size=(1_000_000, len(root))) @ root.T
    if isinstance(likelihood, mtl.Bernoulli):
        terms = special.log_expit((2 * rows.y - 1) * eta).sum(axis=1)
    else:
        terms = (rows.y * eta - np.exp(eta) - special.gammaln(rows.y + 1)).sum(axis=1)
    assert fit.log_evidence == pytest.approx(special.logsumexp(terms) - np.log(len(eta)), abs=0.05)
    assert_allclose(design @ fit.coef.values.ravel(), special.softmax(terms) @ eta, atol=0.06)


def test_the_mode_is_a_logistic_ridge_regression():
    rows = twins.simulate(mtl.Bernoulli())
    model = mtl.Model(mtl.Pooled(), mtl.Bernoulli(), {"mean_scale": 0.7}, standardize=False)
    fit = model.fit(rows.tasks(intercept=False), mtl.MAP())
    peer = LogisticRegression(C=0.49, fit_intercept=False, tol=1e-10, max_iter=1000).fit(
        rows.X, rows.y
    )
    assert_allclose(fit.coef.values[2], peer.coef_[0], atol=1e-4)
    assert_allclose(fit.predict(NEW.X, task=NEW.task), peer.predict_proba(NEW.X)[:, 1], atol=1e-4)
    assert fit.log_evidence is None


@pytest.mark.parametrize("layer", ["mean_scale", "slope_scale"])
def test_the_mode_under_a_laplace_layer_is_a_lasso(layer):
    priors = {"mean_scale": 1e-6, "slope_scale": 1e-6, "noise_sd": 0.5} | {layer: 0.2}
    model = mtl.Model(mtl.SharedComponent("laplace", "laplace"), mtl.Gaussian(), priors, False)
    fit = model.fit(ROWS.tasks(intercept=False), mtl.MAP())
    rows = ROWS if layer == "mean_scale" else ROWS.take(ROWS.task == 1)
    peer = Lasso(0.25 * 2**0.5 / 0.2 / len(rows.y), fit_intercept=False, tol=1e-12, max_iter=10**6)
    expected = peer.fit(rows.X.toarray(), rows.y).coef_
    assert 0 < np.count_nonzero(expected) < 60
    assert_allclose(fit.coef.values[1], expected, atol=1e-3)
    assert_array_equal(fit.coef.values[1] == 0, expected == 0)


def test_sparse_sources_and_a_sparse_basis_have_exact_zeros():
    rng = np.random.default_rng(0)
    X, basis = rng.normal(size=(60, 120)), np.repeat(np.eye(3, 30), 4, axis=1)
    sources = np.repeat(np.eye(3), 6, axis=0) * rng.choice([-0.5, 0.5], (18, 1))
    tasks = mtl.Tasks.from_multioutput(X, rng.normal(X @ basis.T @ sources.T, 1.0))
    found = (
        mtl.Model(mtl.SparseSources(6), mtl.Gaussian())
        .fit(tasks, mtl.MAP())
        .local["sources"]
        .values
    )
    assert (found == 0).mean() > 0.2
    strongest = np.abs(found).argmax(axis=1).reshape(3, 6)
    assert len(set(strongest[:, 0])) == 3
    assert (strongest == strongest[:, :1]).all()
    found = (
        mtl.Model(mtl.SparseBasis(3), mtl.Gaussian())
        .fit(tasks, mtl.MAP())
        .shared["basis"]
        .values[1:]
    )
    assert (found[12:] == 0).mean() > 0.4
    assert np.abs(found[:12]).max(axis=1).min() > 3 * np.abs(found[12:]).mean()


@each("likelihood", LIKELIHOODS)
def test_relevant_features_are_found_by_name(likelihood, form):
    rng = np.random.default_rng(0)
    coef = rng.normal(size=(8, 150)) * (np.arange(150) < 3)
    rows = twins.simulate(likelihood, rows=40, coef=coef, density=0.5)
    tasks = rows.tasks(features=[f"word {i}" for i in range(150)])
    fit = mtl.Model(mtl.RelevantDimensions(), likelihood).fit(tasks)
    top = fit.top_features(3)
    assert set(top["shared"]) == {"word 0", "word 1", "word 2"}
    assert list(top.columns) == ["shared", *range(8)]
    assert fit.shared["relevance"][1:4].min() > 3 * fit.shared["relevance"][4:].mean()


def test_adapting_is_exact_given_the_mean(form):
    fit = raw(mtl.SharedComponent())
    later = NEW._replace(task=np.where(NEW.task == 0, 7, NEW.task)).take(NEW.task < 2)
    adapted, shared = fit.adapt(later.X, later.y, task=later.task), fit.shared
    assert adapted.shared.identical(shared)
    assert adapted.population.equals(fit.population)
    assert adapted.coef.loc[[0, 2, 3]].equals(fit.coef.loc[[0, 2, 3]])
    prior = np.diag(np.r_[shared["intercept_scale"], np.full(F - 1, shared["slope_scale"])] ** 2)
    for label in (1, 7):
        parts = [rows.take(rows.task == label) for rows in (ROWS, later)]
        design = np.vstack([twins.expanded(rows._replace(task=0 * rows.task), 1) for rows in parts])
        residual = np.concatenate([rows.y for rows in parts]) - design @ shared["mean"].values
        mean, cov, _ = twins.posterior(design, residual, prior, shared["noise_sd"].item())
        assert_allclose(adapted.coef.loc[label], shared["mean"] + mean, atol=1e-7)
        assert (adapted.coef_sd.loc[label][1:] > 0.9 * np.sqrt(np.diagonal(cov))[1:]).all()


def test_replaced_scales():
    fit = raw(
        mtl.Noisy("diagonal"),
        noise_sd=dist.LogNormal(np.log(0.8), 0.01),
        slope_scale=dist.Uniform(0.3, 0.4),
        variance_df=3,
    )
    assert fit.shared["noise_sd"] == pytest.approx(0.8, rel=0.01)
    assert 0.3 <= fit.shared["slope_scale"] <= 0.4
    assert fit.shared["variance_df"] == 3
    for wrong in (-1.0, [1.0, 2.0], dist.Normal()):
        with pytest.raises(ValueError, match=r"a scale is positive|has shape \(\)"):
            raw(mtl.Independent(), noise_sd=wrong)


def test_stopping_short_warns():
    for engine in (mtl.EM(max_steps=2), mtl.MAP(max_steps=2)):
        with pytest.warns(UserWarning, match="did not converge"):
            assert not raw(mtl.SharedComponent(), engine=engine).converged
