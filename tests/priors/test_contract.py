"""What every prior must satisfy, so that the kernels and the NumPyro function stay one model."""

import pickle
from functools import cache
from unittest import mock

import examples
import gallery
import internals
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import saved
import tables
from examples import COVARIATES, GALLERY, ZOO, each
from hypothesis import given, settings
from numpy.testing import assert_allclose
from numpyro import handlers

import mtl_ppl as mtl
from mtl_ppl.core import blocks
from mtl_ppl.core.draws import log_normalisers
from mtl_ppl.core.e_step import Factorisation, expect
from mtl_ppl.engines.em.adapt import revisit
from mtl_ppl.fit import state_of

pytestmark = [each("prior", [*ZOO, *GALLERY]), pytest.mark.usefixtures("x64")]
FRAME = examples.simulate()
GAUSSIAN = mtl.Gaussian()
# For a task of a row or two, these priors' variational posteriors are far from normal and not
# sharply determined, so two ways to compute with them agree less closely.
ROUGH = gallery.horseshoe, gallery.neural_decoder


def needs_a_mode(prior):
    if prior is gallery.neural_decoder:
        pytest.skip("43 weights with no prior have no one mode on 12 tasks; see test_parameters.")


@cache
def fitted(prior):
    return examples.fit(FRAME, prior)


def analysis(prior):
    return state_of(fitted(prior)).posterior.em_estimate.analysis


@pytest.fixture(autouse=True)
def _runs_in_stages(fallbacks, caplog):
    """Falling back to plain `jit` is silent, and would only show as a slower fit."""
    yield
    assert not [record for record in caplog.get_records("call") if "runtime" in record.name]


def test_the_engines_see_the_evidence_of_the_function_and_bounds_lie_below_it(prior):
    assert mtl.check_prior(prior, examples.tasks_for(prior, FRAME))["densities agree"].startswith(
        "to "
    )


def test_the_numpyro_model_draws_coefficients_from_the_function(prior):
    posterior, model = state_of(fitted(prior)).posterior, mtl.Model(prior, GAUSSIAN)
    values = examples.sites_of(fitted(prior))
    common = posterior.common.mean[0]

    @jax.jit
    @jax.vmap
    def both(key):
        with handlers.seed(rng_seed=key), handlers.substitute(data=values):
            with handlers.trace() as trace:
                model(examples.tasks_for(prior, FRAME))
            distribution = posterior.joint.call_prior(common)
        own = distribution.sample(key, () if len(distribution.shape()) == 2 else (12,))
        shown = {name: trace[name]["value"] for name in posterior.reported}
        return trace["coef"]["value"], own, shown

    *draws, shown = both(jax.random.split(jax.random.key(0), 4000))
    for name, value in shown.items():
        assert_allclose(value[0], posterior.reported[name], atol=1e-9)
    if analysis(prior).components == 1:  # given y, a mixture's labels follow their posterior
        ours, own = (np.quantile(x, [0.2, 0.5, 0.8], axis=0) for x in draws)
        is_near = np.abs(ours - own) <= 0.15 * np.std(draws[1], axis=0) + 1e-9
        if prior is gallery.neural_decoder:  # a quantile may lie in a gap between its draws
            is_near |= (
                np.abs((draws[0][:, None] < own).mean(axis=0).T - np.array([0.2, 0.5, 0.8])).T
                < 0.04
            )
        assert is_near.all()


def test_posterior_moments_are_the_gradient_of_log_z(prior):
    posterior, problem = state_of(fitted(prior)).posterior, internals.set_up(prior, GAUSSIAN)[3]
    joint = posterior.joint
    # The fit's own state is the best for the average over the linear block, not for its estimate.
    _, state = revisit(posterior, joint, np.arange(12), None)

    def log_z(observed):
        shared = joint.evaluate(posterior.em_estimate.values).shared
        factorisation = Factorisation.of(joint, shared, observed, state)
        expected = expect(joint, shared, observed, factorisation, "quadrature")
        total = expected.log_evidence  # a bound has the same gradient at its best state
        if analysis(prior).exact:
            each = log_normalisers(
                shared.mixture, factorisation.e_step_inputs(shared), jnp.zeros((12, 0))
            )
            total = jax.nn.logsumexp(shared.mixture.log_weights + each, axis=0).sum()
        return total / factorisation.potential.scale[0], (
            expected.moments,
            expected.log_responsibilities,
        )

    slope, ((mean, cov, *_), log_responsibilities) = jax.jit(jax.grad(log_z, has_aux=True))(
        problem.observed
    )
    (square, cross), shares = slope.gram.tasks, np.exp(log_responsibilities)
    tolerance = 1e-10 if analysis(prior).exact else 1e-3
    assert_allclose(cross[0, :, :, -1], np.einsum("ck,ckf->kf", shares, mean), atol=tolerance)
    second = np.einsum("ck,ckfg->kfg", shares, cov + mean[..., None] * mean[:, :, None])
    assert_allclose(-(square + square.mT)[0], second, atol=tolerance)


@pytest.mark.parametrize(
    "likelihood",
    [GAUSSIAN, pytest.param(mtl.Bernoulli(), marks=pytest.mark.slow)],
    ids=["Gaussian", "Bernoulli"],
)
def test_em_stops_where_the_gradient_is_zero(prior, likelihood):
    needs_a_mode(prior)
    for name, (value, slope) in internals.gradient_at_mode(prior, likelihood, True).items():
        on_a_kink = name in ("basis_std", "mean_std") and np.abs(value) < 1e-7
        assert_allclose(np.where(on_a_kink, 0, slope), 0, atol=1e-3, err_msg=name)


def test_em_never_lowers_its_objective(prior):
    assert np.diff(fitted(prior).history).min() >= 0
    # The sites of sources that are not Gaussian may overshoot, as a likelihood's do.
    for history in internals.histories(prior, GAUSSIAN, True, guarded=not analysis(prior).exact):
        assert history[-1] > history[0] + 0.01
        assert np.diff(history).min() > -1e-9


def test_new_data_of_the_same_size_does_not_recompile(prior, compilations):
    # Not `fitted`: the bounded cache may since have dropped the code of that fit.
    examples.fit(FRAME, prior).predict_interval(FRAME)
    before = len(compilations)
    frame = examples.simulate(None, 1, [sum(examples.SIZES) - 11 * 11] + [11] * 11)
    assert np.isfinite(examples.fit(frame, prior).predict_interval(frame).values).all()
    assert len(compilations) == before


def test_cutting_the_tasks_into_blocks_changes_nothing(prior, monkeypatch):
    needs_a_mode(prior)
    whole = fitted(prior)
    monkeypatch.setattr(blocks, "_partition", lambda *_: blocks._Partition(16, 16, [0, 5, 6, 12]))
    cut = examples.fit(FRAME, prior)
    # Rounding can change which steps are taken, and so where on a flat top the fit stops.
    assert cut.history[-1] == pytest.approx(whole.history[-1], abs=1e-5)
    assert (np.abs(cut.coef - whole.coef) / whole.coef_sd).max(axis=None) < 2e-3
    assert_allclose(cut.population, whole.population, rtol=2e-3, atol=1e-4)


def test_a_finished_fit_is_resumed_at_its_top(prior):
    needs_a_mode(prior)
    resumed = mtl.Model(prior, GAUSSIAN).fit(examples.tasks_for(prior, FRAME), init=fitted(prior))
    assert resumed.converged
    assert_allclose(resumed.history[[0, -1]], fitted(prior).history[-1], rtol=0, atol=1e-4)


def test_units_and_the_order_of_rows_do_not_matter(prior):
    needs_a_mode(prior)
    messy = FRAME.assign(
        y=FRAME["y"] * 1e6 + 1e9, x1=FRAME["x1"] * 1e7 + 2e9, g=FRAME["g"] * 30 + 5
    )
    covariates = COVARIATES[prior].rename(lambda g: g * 30 + 5) if prior in COVARIATES else None
    fit = examples.fit(messy.sample(frac=1, random_state=0), prior, covariates=covariates)
    assert_allclose((fit.predict(messy) - 1e9) / 1e6, fitted(prior).predict(FRAME), atol=5e-3)


@settings(max_examples=4)
@given(tables.tables(), tables.spellings(tables.TIMES))
def test_any_ragged_table_written_any_way(prior, table, spelling):
    needs_a_mode(prior)
    tables.assert_spelling_does_not_matter(table, spelling, prior)


def test_draws_have_the_moments_reported(prior):
    fit = pickle.loads(pickle.dumps(fitted(prior)))
    draws = fit.draws(3000)
    gaps = np.abs((draws["coef"].mean("draw").values - fit.coef) / fit.coef_sd)
    assert gaps.max(axis=None) < (0.25 if prior is gallery.horseshoe else 0.1)
    # Under a horseshoe, a task with no more rows than terms has hardly a finite variance.
    first = 3 if prior is gallery.horseshoe else 0
    sds = draws["coef"].std("draw").values[first:], fit.coef_sd.values[first:]
    assert_allclose(*sds, rtol=0.3 if prior in ROUGH else 0.12)
    assert set(draws) == {"coef", *fit.shared, *fit.local} - {"membership"}


def test_adapting_and_new_tasks(prior):
    fit, rows = fitted(prior), examples.simulate(None, 5, [8] * 2)
    rows = rows.assign(g=np.array([3, 14])[rows["g"]])
    once, twice = fit.adapt(rows), fit.adapt(rows[::2]).adapt(rows[1::2])
    pd.testing.assert_frame_equal(
        once.coef, twice.coef, atol=1e-9 if analysis(prior).exact else 1e-3
    )
    assert once.shared.identical(fit.shared)
    assert set(once.local) == set(fit.local)
    saved.assert_survives(fit, rows, passed=saved.functions_of(prior))

    # Rows of no weight leave a known task as it was, and a new one at its prior.
    faint = fit.adapt(rows, weights=1e-12, weight_type="frequency")
    # A Laplace mean has a wider posterior in a fit than the one that EM averaged its sources over.
    share = 5e-3 if isinstance(prior, mtl.SharedComponent) else 0.05 if prior in ROUGH else 1e-3
    assert np.abs((faint.coef[:12] - fit.coef) / fit.coef_sd).max(axis=None) < share
    with mock.patch("mtl_ppl.results.task_index.gram.is_drawn", return_value=False):
        before = fit.log_predictive(rows[8:], new_tasks="prior")
    assert_allclose(faint.log_predictive(rows[8:]), before, atol=1e-3)
    if analysis(prior).exact:  # or else a new task's intervals have the prior's own tails
        before = fit.predict_interval(rows[8:], of="mean", new_tasks="prior")
        assert_allclose(faint.predict_interval(rows[8:], of="mean"), before, atol=1e-3)
