"""A part brings its start and its closed form into any function, and only where they are right."""

import ast
from pathlib import Path

import examples
import internals
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import twins
from examples import each
from numpy.testing import assert_allclose
from numpyro import handlers

import mtl_ppl as mtl
from mtl_ppl import parts
from mtl_ppl.core.parameters import parameters_of, site_values
from mtl_ppl.engines.em.plan import make_plan
from mtl_ppl.fit import state_of

pytestmark = pytest.mark.usefixtures("x64")
FRAME, GAUSSIAN = examples.simulate(), mtl.Gaussian()


def searched(prior, priors=None):
    """Return the names of the sites that EM has no closed form for."""
    problem = internals.set_up(prior, GAUSSIAN, priors=priors)[3]
    return {site.name for site in make_plan(True, "quadrature", problem).searched}


def wrapping(prior):
    return lambda space: prior(space)


def noisy(space):
    mean, scale_tril = parts.mean(space), parts.covariance(space)
    return space.from_standard(dist.MultivariateNormal(mean, scale_tril=scale_tril))


@each("prior", examples.ZOO)
def test_a_function_that_calls_the_zoo_has_its_closed_forms(prior):
    assert searched(wrapping(prior)) == searched(prior)


@pytest.mark.parametrize("prior", [noisy, wrapping(mtl.Noisy())], ids=["parts", "wrapper"])
def test_such_a_function_takes_the_same_steps(prior):
    ours, zoo = examples.fit(FRAME, prior), examples.fit(FRAME)
    assert_allclose(ours.history, zoo.history, rtol=1e-10)
    assert_allclose(ours.coef, zoo.coef, rtol=1e-8)
    assert_allclose(ours.shared["covariance"], zoo.shared["covariance"], rtol=1e-8)


def heavy_tails(space):
    return space.from_standard(dist.StudentT(4, parts.mean(space), parts.scales(space)).to_event(1))


def trend_in_the_mean(space):
    trend = parts.effect(space, dist.Normal(0, 0.5), name="trend")
    means = parts.mean(space) + space.time[:, None] / 10 * trend
    return space.from_standard(dist.MultivariateNormal(means, scale_tril=parts.covariance(space)))


def factors_alone(space):
    structure = parts.LatentStructure(parts.mean(space), parts.basis(space, 2), dist.Normal())
    return space.from_standard(structure)


def factors_of_numpyro(space):
    low_rank = dist.LowRankMultivariateNormal(
        parts.mean(space), parts.basis(space, 1), jnp.full(space.num_features, 0.05)
    )
    return space.from_standard(low_rank)


def near_in_time(space):
    gaps = jnp.abs(space.time[:, None] - space.time)
    rows = jnp.linalg.cholesky(jnp.exp(-gaps / 2))
    means = jnp.broadcast_to(parts.mean(space), (space.num_tasks, space.num_features))
    return space.from_standard(dist.MatrixNormal(means, rows, parts.covariance(space)))


def two_spreads(space):
    mean = parts.mean(space)
    usual = dist.MultivariateNormal(mean, scale_tril=parts.covariance(space, "isotropic"))
    unusual = parts.covariance(space, "diagonal", name="unusual")
    both = [usual, dist.MultivariateNormal(mean, scale_tril=unusual)]
    return space.from_standard(dist.MixtureGeneral(dist.Categorical(parts.weights(space, 2)), both))


def clusters_of_one_spread(space):
    clusters = dist.Normal(parts.mean(space, clusters=2), parts.scales(space)).to_event(1)
    labels = dist.Categorical(parts.weights(space, 2))
    return space.from_standard(dist.MixtureSameFamily(labels, clusters))


@each(
    "prior",
    [
        heavy_tails,
        trend_in_the_mean,
        factors_alone,
        factors_of_numpyro,
        near_in_time,
        two_spreads,
        clusters_of_one_spread,
    ],
)
@pytest.mark.slow
def test_closed_forms_in_new_company_stop_where_the_gradient_is_zero(prior):
    assert not searched(prior)
    for name, (_, slope) in internals.gradient_at_mode(prior, GAUSSIAN, True).items():
        assert_allclose(slope, 0, atol=1e-3, err_msg=name)


@pytest.mark.slow
def test_a_mean_and_an_effect_are_reported_in_the_datas_units():
    fit = examples.fit(FRAME, trend_in_the_mean)
    new = FRAME[:5].assign(g=30)
    coef = fit.shared["mean"].values + 30 / 10 * fit.shared["trend"].values
    expected = twins.design(new) @ coef + new["z"] * fit.shared["common"].item()
    assert_allclose(fit.predict(new, new_tasks="prior"), expected)


def doubled(space):
    scale_tril = 2 * parts.covariance(space, "isotropic")
    return space.from_standard(dist.MultivariateNormal(parts.mean(space), scale_tril=scale_tril))


def in_the_mean_too(space):
    sd = parts.scales(space)
    return space.from_standard(dist.Normal(parts.mean(space) + sd, sd).to_event(1))


def in_another_prior_too(space):
    sd = parts.scales(space)
    mean = numpyro.sample("centre", dist.Normal(0, 10 * sd).to_event(1))
    return space.from_standard(dist.Normal(mean, sd).to_event(1))


def in_a_factor_too(space):
    sd = parts.scales(space)
    numpyro.factor("penalty", -5 * sd.sum())
    return space.from_standard(dist.Normal(parts.mean(space), sd).to_event(1))


def in_the_datas_units(space):
    return dist.Normal(parts.mean(space), parts.scales(space)).to_event(1)


def in_two_components(space):
    sd = parts.scales(space)
    both = [dist.Normal(mean, sd).to_event(1) for mean in parts.mean(space, clusters=2)]
    return space.from_standard(dist.MixtureGeneral(dist.Categorical(jnp.array([0.3, 0.7])), both))


def tempered(space):
    with handlers.scale(scale=3.0):
        sd = parts.scales(space)
    return space.from_standard(dist.Normal(parts.mean(space), sd).to_event(1))


def as_a_variance(space):
    low_rank = dist.LowRankMultivariateNormal(
        parts.mean(space), jnp.ones((space.num_features, 1)), parts.scales(space)
    )
    return space.from_standard(low_rank)


@each(
    "prior",
    [
        doubled,
        in_the_mean_too,
        in_another_prior_too,
        in_a_factor_too,
        in_the_datas_units,
        in_two_components,
        tempered,
        as_a_variance,
    ],
)
def test_a_value_that_is_changed_or_used_twice_gets_no_closed_form(prior):
    assert searched(prior) & {"feature_scale", "slope_scale"}


def test_without_a_closed_form_em_still_reaches_the_mode():
    for name, (_, slope) in internals.gradient_at_mode(in_a_factor_too, GAUSSIAN, True).items():
        assert_allclose(slope, 0, atol=1e-3, err_msg=name)


def test_a_replaced_site_loses_the_closed_form_of_its_part_alone():
    priors = {"0.slope_scale": dist.Exponential(2.0)}
    prior = mtl.Mixture([mtl.Noisy("isotropic"), mtl.Noisy("isotropic")])
    assert searched(prior, priors) == {"0.intercept_scale", "0.slope_scale"}


@pytest.mark.parametrize(
    ("prior", "priors", "kept"),
    [
        (mtl.Noisy(), None, {"covariance_std"}),
        (mtl.Noisy(), {"slope_scale": 0.3}, {"covariance_std"}),
        (mtl.Noisy(), {"slope_scale": dist.Exponential(2.0)}, {"covariance_std", "slope_scale"}),
        (mtl.Clusters(2, "diagonal"), None, {"covariance_std", "weights"}),
    ],
)
@pytest.mark.slow
def test_a_fit_keeps_the_covariance_and_its_hyperparameters_can_be_found_again(prior, priors, kept):
    fit = examples.fit(FRAME, prior, priors=priors)
    posterior = state_of(fit).posterior
    parameters = posterior.em_estimate.values
    assert parameters.keys() == {"common_std", "mean_std", "noise_sd", *kept}
    again = parameters_of(posterior.joint, site_values(posterior.joint, parameters))
    for name, value in parameters.items():
        assert_allclose(again[name], value, rtol=1e-10, atol=1e-14)
    resumed = mtl.Model(prior, GAUSSIAN, priors).fit(
        mtl.Tasks.from_formula(examples.FORMULA, FRAME), init=fit
    )
    assert resumed.history[0] == pytest.approx(fit.history[-1], abs=1e-4)


@pytest.mark.slow
def test_a_dirichlet_process_keeps_its_moves_and_grows_inside_a_mixture():
    rng = np.random.default_rng(0)
    centres = 2.0 * np.stack(np.meshgrid(range(3), range(2)), axis=-1).reshape(-1, 2)
    group = np.arange(60) % len(centres)
    task, x = np.repeat(np.arange(60), 12), rng.normal(size=(720, 1))
    y = rng.normal(centres[group[task], 0] + centres[group[task], 1] * x[:, 0], 0.3)
    prior = mtl.Mixture([mtl.Duplicated(truncation=4), mtl.Independent()])
    fit = mtl.Model(prior, GAUSSIAN).fit(mtl.Tasks(x, y, task))
    assert fit.local.sizes["0.cluster"] == 8
    assert (fit.local["membership"][:, 0] > 0.9).all()
    found = fit.local["0.membership"].values.argmax(axis=1)
    assert ((found[:, None] == found) == (group[:, None] == group)).all()


def test_only_standard_normal_sources_limit_the_rank():
    with pytest.raises(ValueError, match="The rank is 4"):
        searched(mtl.Latent(4))
    assert not searched(mtl.Latent(4, dist.Normal(0, 2)))


def in_the_plate(space):
    with space.plate:
        return noisy(space)


@pytest.mark.parametrize(
    ("prior", "error", "message"),
    [
        (in_the_plate, ValueError, "is inside a plate"),
        (lambda space: parts.covariance(space, "round"), ValueError, "form must be"),
        (lambda space: parts.basis(space, 0), ValueError, "rank must be"),
        (lambda space: parts.mean(space, 3.0), TypeError, "NumPyro distribution"),
        (lambda space: parts.mean(space, dist.Normal(np.zeros(7))), ValueError, "has shape"),
        (lambda space: (parts.scales(space), parts.scales(space)), ValueError, "variance"),
    ],
)
def test_a_misused_part_says_so(prior, error, message):
    with pytest.raises(error, match=message):
        examples.fit(FRAME, prior)


def test_the_zoo_uses_nothing_that_a_user_cannot():
    files = sorted((Path(mtl.__file__).parent / "priors" / "zoo").glob("*.py"))
    assert len(files) > 10
    for file in files:
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
                if node.value.id == "parts":
                    assert node.attr in parts.__all__, file.name
                assert node.value.id != "space" or not node.attr.startswith("_"), file.name
