"""SVI and NUTS on the zoo and on custom priors."""

import arviz as az
import custom_priors as own
import examples
import jax
import numpy as np
import pandas as pd
import pytest
import saved
from examples import each
from numpyro import diagnostics, infer
from scipy import special

import mtl_ppl as mtl

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("normal_bound")]
FORMULA = "y ~ x + z + (x | g)"
NUTS, SVI = mtl.NUTS(2, 250, 600), mtl.SVI()
GAUSSIAN, BERNOULLI = mtl.Gaussian(), mtl.Bernoulli()
# Chains need this long to agree on how often one cluster takes nearly all the tasks.
LONG_NUTS = mtl.NUTS(2, 250, 3000)


def two_groups(likelihood, num_tasks=30, rows=16):
    """Return tasks that every prior can describe: two tight groups along a line, in time order."""
    rng, g = np.random.default_rng(0), np.repeat(range(num_tasks), rows)
    coef = rng.normal(np.outer(np.sign(np.arange(num_tasks) - 0.4 * num_tasks), [0.8, 1.6]), 0.15)
    x, z = rng.normal(size=(2, len(g)))
    eta = coef[g, 0] + coef[g, 1] * x + 0.5 * z
    y = rng.normal(eta) if likelihood.exact else rng.binomial(1, special.expit(eta))
    return pd.DataFrame({"y": y, "x": x, "z": z, "g": g})


def tasks_of(prior, frame):
    return mtl.Tasks.from_formula(FORMULA, frame, covariates=own.covariates_for(prior))


# The engines see families, not priors, so each family is here once or twice.
@pytest.mark.parametrize(
    ("prior", "likelihood", "engine"),
    [
        pytest.param(mtl.Clusters(2), BERNOULLI, LONG_NUTS, marks=pytest.mark.exhaustive),
        (mtl.Subspace(1), GAUSSIAN, NUTS),
        (mtl.SparseSources(1), BERNOULLI, SVI),
        (mtl.RelevantDimensions(), BERNOULLI, NUTS),
        (mtl.Duplicated(truncation=4), GAUSSIAN, NUTS),
        pytest.param(mtl.Duplicated(1, truncation=4), BERNOULLI, SVI, marks=pytest.mark.exhaustive),
        pytest.param(mtl.Evolving(1, reverting=True), BERNOULLI, SVI, marks=pytest.mark.exhaustive),
        (mtl.Mixture([mtl.Pooled(), mtl.Noisy()]), GAUSSIAN, SVI),
        (own.unknown_family, BERNOULLI, SVI),
        pytest.param(own.by_place, BERNOULLI, SVI, marks=pytest.mark.exhaustive),
    ],
    ids=lambda value: getattr(value, "__name__", type(value).__name__),
)
def test_full_bayes_is_near_em_and_adapts(prior, likelihood, engine):
    frame, model = two_groups(likelihood, 29), mtl.Model(prior, likelihood)
    quick, full = (model.fit(tasks_of(prior, frame), e, progress=False) for e in (mtl.EM(), engine))
    assert np.abs((full.coef - quick.coef) / full.coef_sd).mean(axis=None) < 0.4
    assert 0.8 < (full.coef_sd / quick.coef_sd).median(axis=None) < 1.6
    assert set(full.local) == set(quick.local)
    assert set(full.shared) <= set(full.to_arviz().posterior)

    new = frame[-16:].assign(g=29)
    before = full.predict_interval(new, of="mean", new_tasks="prior").eval("upper - lower")
    adapted = full.adapt(new)
    assert adapted.predict_interval(new, of="mean").eval("upper - lower").mean() < before.mean()
    assert (np.abs(adapted.coef.loc[29] - full.coef.loc[28]) < 2 * adapted.coef_sd.loc[29]).all()
    saved.assert_survives(full, new, passed=saved.functions_of(prior))


@pytest.mark.heavy
@each(
    "prior",
    [mtl.Clusters(2, "isotropic", tied=True), mtl.Evolving(), own.heavy_tailed, own.one_trait],
    exhaustive=[mtl.Evolving(), own.one_trait],
)
def test_nuts_agrees_with_numpyro_on_the_plain_model(prior, x64):
    model, tasks = mtl.Model(prior, GAUSSIAN), tasks_of(prior, two_groups(GAUSSIAN, 12, 6))
    start = infer.init_to_value(values=examples.sites_of(model.fit(tasks)))
    # With longer steps, the plain chain can stick where the clusters are wide.
    kernel = infer.NUTS(model, target_accept_prob=0.99, init_strategy=start)
    plain = infer.MCMC(kernel, num_warmup=700, num_samples=4000, progress_bar=False)
    plain.run(jax.random.key(0), tasks)
    reference = plain.get_samples()
    assert diagnostics.effective_sample_size(reference["coef"][None]).min() > 400
    ours = model.fit(tasks, mtl.NUTS(2, 400, 1500), progress=False).draws(3000)
    for name in ("coef", "noise_sd", "common"):
        examples.assert_same_quartiles(ours[name], reference[name], 0.2)


def test_label_switching_does_not_ruin_r_hat_in_arviz():
    model = mtl.Model(mtl.Clusters(2, "isotropic", tied=True), GAUSSIAN)
    tasks, first_means = tasks_of(None, two_groups(GAUSSIAN, 12, 6)), []
    for seed in range(3):
        data = model.fit(tasks, mtl.NUTS(4, 400, 300), seed, progress=False).to_arviz(prior=False)
        assert max(float(x.max()) for x in az.rhat(data).data_vars.values()) < 1.05
        first_means.append(data.posterior["mean"].mean(["chain", "draw"]).values[:, 1])
    assert (np.ptp(first_means, axis=1) > 2).all()
