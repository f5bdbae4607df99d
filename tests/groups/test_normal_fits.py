"""Normal noise and normal priors, against the dense model of the rows."""

import crossed
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from crossed import FORMULA, brownian, dense_of, independent, mean_and_sd
from numpy.testing import assert_allclose
from scipy import integrate, optimize

import mtl_ppl as mtl

ML = mtl.EM(hyperprior=False)
FRAME = crossed.ratings()
# Both levels seen, a new item, a new user, and both new. 3.5 and -2 matter as times.
NEW = FRAME.head(6).assign(user=[3, 3, 99, 99, 4, 4], item=[2, 11, 2, 11, 3.5, -2])


def fitted(frame=FRAME, formula=FORMULA, engine=ML, prior=None, tasks=None, **settings):
    model = mtl.Model(prior or mtl.Noisy(), mtl.Gaussian(), **settings)
    return model.fit(mtl.Tasks.from_formula(formula, frame, **(tasks or {})), engine)


@pytest.fixture(scope="module")
def fit():
    return fitted()


def assert_is(fit, dense, new=NEW):
    assert fit.converged
    assert_allclose(fit.log_evidence, dense.log_likelihood, atol=1e-5)
    assert_allclose(mean_and_sd(fit, new), dense.predict(new), atol=1e-5)


def test_the_posterior_is_the_dense_one_for_any_mix_of_seen_and_new_levels(fit):
    dense = dense_of(fit, FRAME)
    assert_is(fit, dense)
    mean, cov = dense.fixed
    assert_allclose(fit.population, np.column_stack([mean, np.sqrt(np.diag(cov))]), atol=1e-6)
    assert fit.solver == "schur"
    assert "log evidence = " in str(fit)
    assert "item: 8 levels" in str(fit)
    assert "sd(Intercept | item)" in str(fit)


def test_further_effects_are_deviations_and_the_tasks_have_whole_coefficients(fit):
    dense, items = dense_of(fit, FRAME), fit.groups["item"]
    at_zero = pd.DataFrame({"user": range(25), "item": np.arange(25) % 8, "x": 0.0, "z": 0.0})
    expected = dense.predict(at_zero[:8], kernels=dense.kernels[1:], terms=[])
    assert_allclose([items.coef["Intercept"], items.coef_sd["Intercept"]], expected, atol=1e-6)
    expected = dense.predict(at_zero, kernels=dense.kernels[:1])
    assert_allclose([fit.coef["Intercept"], fit.coef_sd["Intercept"]], expected, atol=1e-6)
    assert list(items.shared) == ["covariance"]
    with pytest.raises(KeyError, match="no grouping factor 'movie'"):
        fit.groups["movie"]


def test_draws_are_joint(fit):
    draws, row = fit.draws(4000), NEW.iloc[0]
    coef = draws["coef"].sel(task=row["user"]).values
    item = draws["item.coef"].sel({"item.level": row["item"]}).values[:, 0]
    eta = coef @ [1, row["x"]] + draws["common"].values[:, 0] * row["z"] + item
    (mean,), (sd,) = dense_of(fit, FRAME).predict(NEW[:1])
    assert_allclose([eta.mean(), eta.std()], [mean, sd], atol=4 * sd / np.sqrt(4000))
    assert_allclose(draws["mean"].std("draw"), fit.population["sd"][:2], rtol=0.05)


def test_adapting_is_the_posterior_of_all_the_rows_with_the_fixed_effects_held(fit):
    added = crossed.ratings(seed=1).head(30).assign(user=[3, 99, 98] * 10, item=[2, 11] * 15)
    fixed = dense_of(fit, FRAME).fixed
    expected = dense_of(fit, pd.concat([FRAME, added])).predict(NEW, fixed)
    for adapted in (fit.adapt(added), fit.adapt(added[:7]).adapt(added[7:])):
        assert_allclose(mean_and_sd(adapted, NEW), expected, atol=1e-5)
        assert list(adapted.coef.index[-2:]) == [98, 99]
        assert adapted.groups["item"].coef.index[-1] == 11
        assert adapted.population.equals(fit.population)


def test_a_new_level_warns_or_is_refused_as_a_new_task_is(fit):
    with pytest.warns(UserWarning, match="not seen 1 level of 'item': 11"):
        fit.predict(NEW[:2])
    with pytest.raises(ValueError, match="not seen 1 level of 'item'"):
        fit.predict(NEW[:2], new_tasks="error")
    assert np.isnan(fit.predict(NEW[:1].assign(item=np.nan))).all()
    assert fit.predict(NEW[:0]).shape == (0,)


def test_arrays_give_what_the_formula_does_in_any_order_of_the_rows(fit):
    def arrays(frame):
        return {"task": frame["user"], "groups": {"item": frame["item"]}, "common": frame[["z"]]}

    frame = FRAME.sample(frac=1, random_state=0)
    tasks = mtl.Tasks(frame[["x"]], frame["y"], **arrays(frame))
    other = mtl.Model(mtl.Noisy(), mtl.Gaussian()).fit(tasks, ML)
    predictions = other.predict(NEW[["x"]], **arrays(NEW), new_tasks="prior")
    assert_allclose(predictions, fit.predict(NEW, new_tasks="prior"), atol=1e-6)


def test_a_frequency_weight_stands_for_copies_of_its_row():
    counts = np.random.default_rng(0).integers(1, 4, len(FRAME))
    weighted = fitted(tasks={"weights": counts})
    assert_is(weighted, dense_of(weighted, FRAME.loc[FRAME.index.repeat(counts)]))


def test_a_precision_weight_divides_the_noise_variance():
    weights = np.random.default_rng(0).uniform(10, 90, len(FRAME))
    weighted = fitted(tasks={"weights": weights, "weight_type": "precision"})
    dense = dense_of(weighted, FRAME)
    assert_is(weighted, dense._replace(noise_variance=dense.noise_variance / weights))


@pytest.mark.slow
def test_either_factor_may_be_the_task(fit):
    other = fitted(tasks={"task": "item"})
    assert_allclose(other.log_evidence, fit.log_evidence, atol=1e-6)
    assert_allclose(other.population, fit.population, atol=1e-4)
    deviations = fit.coef - fit.population["mean"][fit.coef.columns]
    assert_allclose(other.groups["user"].coef, deviations, atol=1e-4)
    assert_is(other, dense_of(other, FRAME))


@pytest.mark.slow
@pytest.mark.parametrize("task", ["user", "item"])
def test_a_factor_that_drifts_is_smoothed_interpolated_and_forecast(task):
    settings = {"groups": {"item": mtl.Evolving()}} if task == "user" else {"prior": mtl.Evolving()}
    fit = fitted(tasks={"task": task}, **settings)
    drift = (fit.groups["item"] if task == "user" else fit).shared["drift"]
    assert_is(fit, dense_of(fit, FRAME, item=brownian("item", drift, start=0)))
    fit.predict(NEW[:2])  # a new time needs no warning


@pytest.mark.slow
def test_a_subspace_and_a_prior_of_ones_own_serve_a_further_factor(fit):
    def own(space):
        sd = numpyro.sample("sd", dist.HalfNormal(2).expand([2]).to_event(1))
        factor = sd[:, None] * numpyro.sample("root", dist.LKJCholesky(2))
        return dist.MultivariateNormal(jnp.zeros(2), scale_tril=factor)

    # With two terms, each can express any covariance.
    for prior in (mtl.Subspace(1), own):
        other = fitted(tasks={"task": "item"}, groups={"user": prior})
        assert_allclose(other.log_evidence, fit.log_evidence, atol=1e-5)
        assert_allclose(mean_and_sd(other, NEW), mean_and_sd(fit, NEW), atol=1e-3)


@pytest.mark.slow
def test_effects_with_a_learned_scale_in_the_tasks_prior_are_a_nested_factor():
    def by_region(space):
        shape = [len(space.levels("region"))]
        effects = numpyro.sample("effects", dist.Normal().expand(shape).to_event(1))
        shift = numpyro.sample("sd", dist.HalfNormal(2)) * effects[space.codes("region")]
        mean = mtl.parts.mean(space) + shift[:, None] * jnp.array([1.0, 0.0])
        factor = mtl.parts.covariance(space)
        return space.from_standard(dist.MultivariateNormal(mean, scale_tril=factor))

    region = np.arange(25) % 5
    frame = FRAME.assign(region=region[FRAME["user"]]).eval("y = y + 0.6 * region")
    covariates = pd.DataFrame({"region": pd.Categorical(region)})
    own = fitted(frame, prior=by_region, tasks={"covariates": covariates})
    nested = fitted(frame, FORMULA + " + (1 | region)")
    assert_allclose(own.log_evidence, nested.log_evidence, atol=1e-5)
    assert_allclose(mean_and_sd(own, frame[:9]), mean_and_sd(nested, frame[:9]), atol=1e-3)


@pytest.mark.slow
def test_the_default_averages_over_a_further_factors_variance():
    """With the rest fixed, that is an integral in one dimension."""
    frame, formula = FRAME.query("item < 4"), "y ~ 1 + (1 | user) + (1 | item)"
    priors = {
        "mean": dist.Normal(0, 1e3),
        "covariance": [[1.0]],
        "noise_sd": 1.0,
        "item.intercept_scale": dist.HalfNormal(1.0),
    }
    fit = fitted(frame, formula, mtl.EM(), priors=priors, standardize=False)
    unit, new = fit.shared["covariance"], NEW[1:2]

    def at(sd):
        kernels = [independent("user", unit), independent("item", sd**2 * unit)]
        dense = crossed.Dense(frame, ["Intercept"], kernels, 1.0)
        (mean,), ((variance,),) = dense.fixed
        return dense.log_likelihood + np.log(variance) / 2 - sd**2 / 2, mean, variance, dense

    mode = optimize.minimize_scalar(lambda x: -at(np.exp(x))[0] - x, (-2, 1)).x
    assert_allclose(fit.groups["item"].shared["covariance"], np.exp(2 * mode), rtol=1e-3)
    grid = np.linspace(1e-3, 5, 80)
    log_density, means, variances, models = zip(*map(at, grid), strict=True)
    weights = np.exp(np.subtract(log_density, max(log_density)))
    weights /= integrate.trapezoid(weights, grid)
    squares = variances + (np.array(means) - fit.population["mean"].item()) ** 2
    expected = np.sqrt(integrate.trapezoid(weights * squares, grid))
    assert_allclose(fit.population["sd"], expected, rtol=0.03)
    assert expected > 1.05 * np.sqrt(at(np.exp(mode))[2])  # which the mode alone would give

    mean, sd = np.hstack([model.predict(new) for model in models])
    upper = fit.predict_interval(new, 0.95, of="mean", new_tasks="prior")["upper"].item()
    below = integrate.trapezoid(weights * crossed.stats.norm.cdf(upper, mean, sd), grid)
    assert_allclose(below, 0.975, atol=0.004)
