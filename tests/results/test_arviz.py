"""The groups that a fit gives ArviZ, against SciPy and closed forms, on either generation."""

import dataclasses
import subprocess
import sys

import arviz as az
import examples
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import twins
import xarray as xr
from examples import with_state
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import mtl_ppl as mtl
from mtl_ppl.binding import coded_response, joint_of
from mtl_ppl.core.numpyro_model import draw_from_prior
from mtl_ppl.data.tasks import data_of
from mtl_ppl.fit import state_of
from mtl_ppl.results import pointwise
from mtl_ppl.results.training_rows import TrainingRows
from mtl_ppl.support import limits

pytestmark = pytest.mark.integrates

FRAME = examples.simulate()
OLD_ARVIZ = az.__version__.startswith("0.")
NONE = {"log_likelihood": False, "posterior_predictive": False, "prior": False}
OPTIONAL = {"log_likelihood", "posterior_predictive", "prior", "prior_predictive"}


@pytest.fixture(scope="module")
def fit():
    return examples.fit(FRAME)


def names(data):
    return set(data.groups() if OLD_ARVIZ else data.children)


def predictor(group, frame):
    coef = group["coef"].sel(task=frame["g"].to_numpy()).values
    return (coef * twins.design(frame)).sum(axis=-1) + group["common"].values * frame["z"].values


def normal(group, frame, offset=0.0):
    return stats.norm(predictor(group, frame) + offset, group["noise_sd"].values[..., None])


def assert_drawn_from(distribution, y):
    """Require uniform probability transforms, spread at random over any atom."""
    below = distribution.cdf(y - 1) if y.dtype.kind == "i" else distribution.cdf(y)
    uniform = below + np.random.default_rng(0).random(y.shape) * (distribution.cdf(y) - below)
    assert stats.kstest(uniform.ravel(), "uniform").pvalue > 1e-4


def test_predictive_draws_follow_their_own_groups_draws(fit):
    data = fit.to_arviz()
    assert names(data) == {"posterior", "observed_data", *OPTIONAL}
    assert_drawn_from(normal(data.posterior, FRAME), data.posterior_predictive["y"].values)
    assert_drawn_from(normal(data.prior, FRAME), data.prior_predictive["y"].values)
    assert set(data.prior.data_vars) == set(data.posterior.data_vars)
    assert_drawn_from(stats.halfnorm(0, FRAME["y"].std(ddof=0)), data.prior["noise_sd"].values)
    deviation = data.prior["coef"].values - data.prior["mean"].values[:, :, None]
    sd = np.sqrt(np.diagonal(data.prior["covariance"].values, axis1=-2, axis2=-1))
    assert_drawn_from(stats.norm(0, sd[:, :, None, 1]), deviation[..., 1])


def test_weights_offsets_dropped_rows_and_adapted_batches(monkeypatch):
    rng = np.random.default_rng(0)
    extra = pd.DataFrame({"y": 0.0, "x1": [np.nan, 1], "x2": 0.0, "z": 0.0, "g": 3, "w": [1, 0]})
    old = pd.concat([extra, FRAME.assign(w=rng.integers(1, 4, 140))], ignore_index=True)
    old["o"], old["g"] = rng.normal(size=142), 2 * old["g"]
    formula = examples.FORMULA.replace("z", "z + offset(o)")
    with pytest.warns(UserWarning, match="Dropped 1 row"):
        fit = examples.fit(old, formula=formula, weights="w")
    # The second new task is listed before the first, which so changes its position.
    first, second = old[-8:].assign(g=99), old[-16:-8].assign(g=51)
    fit = fit.adapt(first, weights="w").adapt(second, weights="w")
    monkeypatch.setattr(pointwise, "_VALUES_AT_ONCE", 50_000)  # slices that span the batches

    data, rows = fit.to_arviz(prior=False), pd.concat([old[2:], first, second])
    distribution = normal(data.posterior, rows, rows["o"].values)
    assert_allclose(data.log_likelihood["y"], rows["w"].values * distribution.logpdf(rows["y"]))
    assert_drawn_from(distribution, data.posterior_predictive["y"].values)
    assert_array_equal(data.observed_data["row_task"], rows["g"])
    assert_array_equal(data.observed_data["row_position"], np.r_[2:142, :8, :8])


def robust(eta):
    return dist.StudentT(3, eta, numpyro.sample("noise", dist.HalfNormal(5)))


class Ordered:
    """Proportional odds over the classes 1, 2, 3."""

    def __init__(self, eta, cutpoints):
        self.below = special.expit(cutpoints[:, None] - eta[..., None])

    def cdf(self, y):
        return np.choose(y, [0.0, self.below[..., 0], self.below[..., 1], 1.0])

    def logpmf(self, y):
        return np.log(self.cdf(y) - self.cdf(y - 1))


TRIALS = np.arange(140) % 7
POSITIVE = np.random.default_rng(0).uniform(0.5, 3, (100, 12))
# A likelihood, draws of its sites, and the same distribution in SciPy.
TWINS = [
    (mtl.Bernoulli(), {}, lambda eta: stats.bernoulli(special.expit(eta))),
    (mtl.Binomial(), {}, lambda eta: stats.binom(TRIALS, special.expit(eta))),
    (mtl.Poisson(), {}, lambda eta: stats.poisson(np.exp(eta))),
    (
        mtl.NegativeBinomial(),
        {"count_concentration": POSITIVE[:, 0]},
        lambda eta: stats.nbinom(POSITIVE[:, :1], 1 / (1 + np.exp(eta) / POSITIVE[:, :1])),
    ),
    (
        mtl.Ordinal(),
        {"cutpoints": POSITIVE[:, :1] * [-1, 1]},
        lambda eta: Ordered(eta, POSITIVE[:, :1] * [-1, 1]),
    ),
    (
        mtl.Gaussian(per_task=True),
        {"noise_sd": np.ones(100), "noise_df": np.ones(100), "task_noise_sd": POSITIVE},
        lambda eta: stats.norm(eta, POSITIVE[:, FRAME["g"]]),
    ),
    (mtl.Likelihood(robust), {"noise": POSITIVE[:, 0]}, lambda e: stats.t(3, e, POSITIVE[:, :1])),
]


@pytest.mark.parametrize(("likelihood", "sites", "twin"), TWINS, ids=[str(x[0]) for x in TWINS])
def test_every_likelihood_against_scipy(likelihood, sites, twin):
    rng = np.random.default_rng(1)
    draws = {"coef": rng.normal(0, 0.3, (100, 12, 3)), "common": rng.normal(0, 0.3, (100, 1))}
    eta = (draws["coef"][:, FRAME["g"]] * twins.design(FRAME)).sum(axis=2)
    distribution = twin(eta + draws["common"] * FRAME["z"].values)
    y = (
        rng.integers(1, 4, 140)
        if isinstance(distribution, Ordered)
        else distribution.rvs(random_state=rng)[0]
    )
    trials = TRIALS if isinstance(likelihood, mtl.Binomial) else None
    tasks = mtl.Tasks.from_formula(examples.FORMULA, FRAME.assign(y=y), trials=trials)
    model = mtl.Model(mtl.Noisy(), likelihood)
    coded, classes = coded_response(model.likelihood, data_of(tasks).table)
    joint, record = (
        joint_of(model, tasks, coded, classes),
        TrainingRows().extended(data_of(tasks).table, coded),
    )

    rows = pointwise.Pointwise(joint, record, tasks.labels, draws | sites)
    assert rows.discrete == (y.dtype.kind == "i")
    assert_allclose(
        rows.log_likelihood(),
        (distribution.logpmf if rows.discrete else distribution.logpdf)(y),
        1e-5,
    )
    assert_drawn_from(distribution, rows.responses(rng).astype(y.dtype))


@pytest.mark.slow
def test_multi_output_classes_under_a_mixture():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(30, 1))
    y = 1.0 + np.searchsorted([-1, 1], rng.logistic(x * [2, 2, 2, -2, -2, -2]))
    y[rng.random(y.shape) < 0.2] = np.nan
    tasks = mtl.Tasks.from_multioutput(x, pd.DataFrame(y, columns=list("fedcba")))
    data = mtl.Model(mtl.Clusters(2), mtl.Ordinal()).fit(tasks, progress=False).to_arviz()
    row, task = np.nonzero(~np.isnan(y))
    assert_array_equal(data.observed_data["row_position"], row)
    assert_array_equal(data.observed_data["y"], y[row, task])

    def distribution(group):
        coef = group["coef"].values.reshape(1000, 6, 2)[:, task]
        eta = coef[..., 0] + coef[..., 1] * x[row, 0]
        return Ordered(eta, group["cutpoints"].values.reshape(1000, 2))

    expected = distribution(data.posterior).logpmf(data.observed_data["y"].values)
    assert_allclose(data.log_likelihood["y"].values.reshape(1000, -1), expected, 1e-6)
    assert_drawn_from(distribution(data.prior), data.prior_predictive["y"].values[0])


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_loo_is_exact_leave_one_out():
    covariance, sd = np.diag([1.0, 0.3, 0.1]), 3.0
    priors = {"covariance": covariance, "noise_sd": sd}
    data = examples.fit(FRAME, engine=mtl.EM(hyperprior=False), priors=priors).to_arviz()
    assert "prior" not in names(data)
    exact = []
    for row in range(len(FRAME)):
        mean, cov = twins.joint_posterior(FRAME.drop(row), covariance, sd, 12)
        (x,) = twins.joint_design(FRAME[row : row + 1], 12)
        exact.append(stats.norm(x @ mean, np.sqrt(x @ cov @ x + sd**2)).logpdf(FRAME["y"][row]))
    loo = az.loo(data, pointwise=True)
    total, each = (loo.elpd_loo, loo.loo_i) if OLD_ARVIZ else (loo.elpd, loo.elpd_i)
    assert total == pytest.approx(sum(exact), abs=1.0)
    assert np.abs(each.values - exact).mean() < 0.02


# ArviZ remarks on EM's constant variances, and on its own dependencies.
@pytest.mark.filterwarnings(
    "ignore:invalid value encountered:RuntimeWarning",
    "ignore:Your data appears to have a single value",
    "ignore:Estimated shape parameter",
    "ignore::DeprecationWarning",
    "ignore::FutureWarning",
)
def test_arviz_reads_it(fit):
    data, some = fit.to_arviz(), ["noise_sd", "mean"]
    summary, noise_sd = az.summary(data, var_names=some, round_to=6), fit.shared["noise_sd"].item()
    assert summary.loc["noise_sd", "mean"] == pytest.approx(noise_sd, rel=0.02)
    # Of the 140 rows, the tasks' coefficients use up about 30.
    assert summary.loc["noise_sd", "sd"] == pytest.approx(noise_sd / np.sqrt(2 * 110), rel=0.15)
    pooled = examples.fit(FRAME, mtl.Pooled()).to_arviz(prior=False)
    assert list(az.compare({"pooled": pooled, "noisy": data}).index) == ["noisy", "pooled"]
    az.plot_trace(data, var_names=some)
    az.plot_forest(data, var_names=some)
    if OLD_ARVIZ:
        az.plot_ppc(data, num_pp_samples=3)
    else:
        az.plot_ppc_dist(data, num_samples=3)
    assert len(plt.get_fignums()) == 3
    plt.close("all")


def test_large_groups_are_built_only_when_asked_for(fit, monkeypatch):
    assert not names(fit.to_arviz(**NONE)) & OPTIONAL
    monkeypatch.setattr("mtl_ppl.results.arviz.MOST_DEFAULT_VALUES", 140 * 1000 - 1)
    assert not names(fit.to_arviz()) & OPTIONAL
    assert names(fit.to_arviz(log_likelihood=True)) & OPTIONAL == {"log_likelihood"}
    monkeypatch.setattr(limits, "MEMORY_LIMIT_GB", 0.002)
    with pytest.raises(ValueError, match="Building log_likelihood for 1,000 draws of 140 rows"):
        fit.to_arviz(log_likelihood=True)
    assert "posterior" in names(fit.to_arviz())
    with pytest.raises(ValueError, match="prior must be True, False or None"):
        fit.to_arviz(prior=500)


def test_the_seed_alone_decides_the_draws(fit):
    y = fit.to_arviz(seed=1).posterior_predictive["y"]
    assert_array_equal(fit.to_arviz(seed=1, prior=False).posterior_predictive["y"], y)
    assert (fit.to_arviz(seed=2).posterior_predictive["y"] != y).all()


def flat(space):
    return dist.Normal(numpyro.sample("centre", dist.Normal().mask(False)), space.scale).to_event(1)


def tilted(space):
    centre = numpyro.sample("centre", dist.Normal())
    numpyro.factor("tilt", centre)
    return dist.Normal(centre, space.scale).to_event(1)


@pytest.mark.parametrize(
    ("prior", "priors", "message"),
    [
        (flat, None, "'centre' is improper"),
        (tilted, None, "'tilt' reweights"),
        (mtl.Noisy(), {"noise_sd": dist.ImproperUniform(dist.constraints.positive, (), ())}, "sd"),
    ],
)
def test_priors_that_cannot_be_drawn_are_recognised(prior, priors, message):
    tasks = mtl.Tasks.from_formula(examples.FORMULA, FRAME)
    joint = joint_of(mtl.Model(prior, mtl.Gaussian(), priors), tasks, FRAME["y"].values)
    with pytest.raises(NotImplementedError, match=message):
        draw_from_prior(joint, np.zeros((1, 2), np.uint32))


def test_an_improper_prior_is_refused_only_if_asked_for(fit):
    flat = with_state(fit, engine=mtl.EM(hyperprior=False))
    assert names(flat.to_arviz()) & OPTIONAL == {"log_likelihood", "posterior_predictive"}
    with pytest.raises(ValueError, match=r"prior=True needs draws .* improper"):
        flat.to_arviz(prior=True)


def test_changing_the_data_or_the_result_leaves_the_fit_alone():
    columns = {name: FRAME[name].to_numpy(copy=True) for name in FRAME}
    weights, offset = np.ones(140), np.zeros(140)
    frame = pd.DataFrame(columns, copy=False)
    fit = examples.fit(frame, weights=weights, offset=offset)
    data = fit.to_arviz(prior=False)
    before = data.log_likelihood["y"].values.copy()
    for values in (*columns.values(), weights, offset):
        values += 1
    data.observed_data["y"].values[:] = data.posterior["coef"].values[:] = 0
    assert_array_equal(fit.to_arviz(prior=False).log_likelihood["y"], before)


def test_diagnostics_are_printed_and_saved(fit, tmp_path):
    diagnostics = {"largest R-hat": 1.00412, "smallest ESS": 1812.4, "divergences": 0}
    fit = with_state(
        fit, outcome=dataclasses.replace(state_of(fit).outcome, diagnostics=diagnostics)
    )
    assert "\nDiagnostics: largest R-hat 1.004; smallest ESS 1,812; divergences 0\n" in repr(fit)
    data = fit.to_arviz(**NONE)
    assert data.posterior.attrs["largest_r_hat"] == 1.00412
    posterior = data.posterior if OLD_ARVIZ else data.posterior.to_dataset()
    posterior.to_netcdf(tmp_path / "fit.nc", engine="scipy")
    assert xr.load_dataset(tmp_path / "fit.nc", engine="scipy").attrs["smallest_ess"] == 1812.4


@pytest.mark.slow
def test_importing_the_library_imports_neither_arviz_nor_matplotlib():
    code = "import sys, mtl_ppl; sys.exit(bool({'arviz', 'matplotlib'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
