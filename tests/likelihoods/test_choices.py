"""Choices and classes agree with a known maximum, with Bernoulli, and with plain NumPy."""

import choice_peers
import examples
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from choices import (
    CLASS,
    choice_tasks,
    fit_choices,
    fit_classes,
    simulate_choices,
    simulate_classes,
    softmax_by_set,
)
from numpy.testing import assert_allclose
from purchases import purchases
from scipy import sparse, special, stats
from sklearn.datasets import load_digits, load_iris
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.metrics import log_loss

import mtl_ppl as mtl
from mtl_ppl.engines import checks
from mtl_ppl.sklearn import MultiTaskClassifier

FRAME, CLASSES = simulate_choices(), simulate_classes()
ML = mtl.EM(hyperprior=False)
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


@pytest.fixture(scope="module")
def fit():
    return fit_choices(FRAME)


@slow
def test_yogurt_has_the_conditional_logits_maximum():
    tasks = choice_peers.tasks_of(purchases("Yogurt"))
    fit = mtl.Model(mtl.Pooled(), mtl.DiscreteChoice()).fit(tasks, ML)
    assert fit.log_evidence == pytest.approx(-2656.8879, abs=1e-4)


@slow
def test_pairs_are_bernoulli_rows_of_their_differences():
    pairs = simulate_choices(size=2, ragged=False).sort_values(["g", "trip"])
    first, second = pairs[::2], pairs[1::2]
    differences = second.assign(**{x: second[x] - first[x].values for x in ("x1", "x2", "z")})
    formula = "y ~ 0 + x1 + x2 + z + (0 + x1 + x2 | g)"
    ours = fit_choices(pairs)
    theirs = examples.fit(differences, likelihood=mtl.Bernoulli(), formula=formula)
    assert_allclose(ours.coef, theirs.coef, atol=1e-4)
    assert_allclose(ours.predict(pairs)[1::2], theirs.predict(differences), atol=1e-4)
    assert ours.log_evidence == pytest.approx(theirs.log_evidence, abs=1e-4)


@slow
def test_two_classes_are_bernoulli():
    frame = examples.simulate(mtl.Bernoulli())
    ours, theirs = (examples.fit(frame, None, x) for x in (mtl.Categorical(), mtl.Bernoulli()))
    assert_allclose(ours.predict_proba(frame), theirs.predict_proba(frame))


def test_probabilities_average_the_softmax_over_the_posterior(fit):
    draws = fit.draws(4000)
    terms = FRAME[["x1", "x2"]].to_numpy()
    utility = (draws["coef"].values[:, FRAME.g] * terms).sum(axis=2)
    odds = pd.DataFrame(np.exp(utility + draws["common"].values * FRAME.z.values).T)
    chances = (odds / odds.groupby([FRAME.g, FRAME.trip]).transform("sum")).mean(axis=1)
    assert_allclose(fit.predict(FRAME), chances, atol=0.015)
    assert_allclose(fit.log_predictive(FRAME), FRAME.y * np.log(fit.predict(FRAME)), atol=1e-10)


def test_the_order_of_rows_and_the_units_do_not_matter(fit):
    other = FRAME.assign(x1=100 * FRAME.x1 + 7, z=FRAME.z + 3 * FRAME.trip)[::-1]
    assert_allclose(fit_choices(other).predict(other)[::-1], fit.predict(FRAME), atol=1e-6)


def test_a_new_alternative_takes_its_share(fit):
    own = FRAME[(FRAME.g == 3) & (FRAME.trip == 1)].drop(columns="y")
    before, after = fit.predict(own), fit.predict(pd.concat([own, own[:1]]))
    assert after.sum() == pytest.approx(1)
    assert after[0] == pytest.approx(after[-1], abs=1e-3)
    assert (after[:-1] < before).all()
    assert fit.predict(own[:1]) == pytest.approx(1)
    assert fit.predict(own[:0]).shape == (0,)


def test_a_saved_fit_predicts_what_it_did(fit, tmp_path):
    fit.save(tmp_path / "fit.nc", rows=True)
    assert_allclose(mtl.load(tmp_path / "fit.nc").predict(FRAME), fit.predict(FRAME))


@slow
def test_an_observation_of_arviz_is_a_whole_choice(fit):
    data = fit.to_arviz(prior=False)
    draw = data["posterior"].isel(chain=0, draw=0)
    utility = (draw["coef"].values[FRAME.g] * FRAME[["x1", "x2"]].values).sum(axis=1)
    chances = softmax_by_set(FRAME, utility + draw["common"].values * FRAME.z.values)
    assert_allclose(data["log_likelihood"]["y"][0, 0], np.log(chances[FRAME.y]), atol=1e-8)


@slow
def test_a_copy_of_a_person_gets_their_tastes(fit):
    adapted = fit.adapt(FRAME[FRAME.g == 3].assign(g=100))
    assert_allclose(adapted.coef.loc[100], fit.coef.loc[3], atol=2e-3)


@slow
def test_classes_may_have_any_names_and_order(tmp_path):
    ours = fit_classes(CLASSES)
    renamed = CLASSES.assign(y=CLASSES.y.map({"bus": 3, "car": 1, "train": 2}))[::-1]
    chances = ours.predict_proba(CLASSES)
    assert_allclose(fit_classes(renamed).predict_proba(CLASSES)[:, [2, 0, 1]], chances, atol=1e-6)
    assert_allclose(ours.coef.filter(like=": x").sum(axis=1), 0, atol=1e-10)
    ours.save(tmp_path / "fit.nc", rows=True)
    assert_allclose(mtl.load(tmp_path / "fit.nc").predict_proba(CLASSES), chances)


@pytest.mark.parametrize("engine", [mtl.EM(), mtl.MAP()], ids=str)
def test_a_full_covariance_of_many_classes_and_features_is_refused(engine):
    X, rows = np.random.default_rng(0).normal(size=(60, 256)), np.arange(60)
    tasks = mtl.Tasks(X, rows % 10, task=rows % 3)
    with pytest.raises(ValueError, match=r'2,570 coefficients.*Noisy\("isotropic"\)'):
        mtl.Model(mtl.Noisy(), mtl.Categorical()).fit(tasks, engine)


@slow
def test_a_named_solver_lifts_the_limit_on_classes(monkeypatch):
    expected = fit_classes(CLASSES).coef
    monkeypatch.setattr(checks, "_MOST_CLASS_COEFFICIENTS", 2)
    with pytest.raises(ValueError, match="too slow past 2"):
        fit_classes(CLASSES)
    assert_allclose(fit_classes(CLASSES, engine=mtl.EM(solver="gram")).coef, expected)


@slow
class TestExhaustively:
    pytestmark = exhaustive

    def test_a_frequency_repeats_a_choice(self):
        weighted = fit_choices(FRAME, weights=1 + (FRAME.trip == 0), weight_type="frequency")
        repeated = fit_choices(pd.concat([FRAME, FRAME[FRAME.trip == 0].assign(trip=-1)]))
        assert_allclose(weighted.coef, repeated.coef, atol=1e-5)

    def test_pooled_classes_are_a_multinomial_regression(self):
        ours, X = fit_classes(CLASSES, mtl.Pooled(), ML), CLASSES[["x", "z"]]
        theirs = LogisticRegression(C=np.inf, tol=1e-10, max_iter=5000).fit(X, CLASSES.y)
        loss = log_loss(CLASSES.y, theirs.predict_proba(X), normalize=False)
        assert ours.log_evidence == pytest.approx(-loss, abs=1e-4)
        assert_allclose(ours.coef.filter(like=": x").iloc[0], theirs.coef_[:, 0], atol=1e-3)

    def test_nuts_and_em_match_quadrature(self):
        def known(space):
            return dist.Normal(np.array([-1.0, 0.4]), np.array([0.8, 0.3])).to_event(1)

        nodes = stats.qmc.MultivariateNormalQMC([-1, 0.4], np.diag([0.64, 0.09]), rng=0).random(
            8192
        )
        odds = pd.DataFrame(np.exp(FRAME[["x1", "x2"]].values @ nodes.T))
        chances = odds / odds.groupby([FRAME.g, FRAME.trip]).transform("sum")
        weights = special.softmax(np.log(chances[FRAME.y]).groupby(FRAME.g).sum().values, axis=1)
        mean = weights @ nodes
        sd = np.sqrt(weights @ nodes**2 - mean**2)
        for engine in (mtl.EM(), mtl.NUTS()):
            fit = fit_choices(FRAME, known, engine, "y ~ x1 + x2 + (x1 + x2 | g)")
            assert (np.abs(fit.coef.values - mean) < 0.15 * sd).all()
            assert_allclose(fit.coef_sd, sd, rtol=0.1)

    def test_ems_sds_between_people_are_those_of_nuts(self):
        frame, _ = choice_peers.simulate(seed=5, people=300, choices=8, size=4, terms=4)
        model, tasks = mtl.Model(mtl.Noisy(), mtl.DiscreteChoice()), choice_peers.tasks_of(frame)
        em, nuts = (
            model.fit(tasks, x).shared["covariance"] for x in (mtl.EM(), mtl.NUTS(chains=2))
        )
        assert_allclose(np.sqrt(np.diag(em) / np.diag(nuts)), 1, atol=0.05)

    def test_a_log_normal_taste_has_one_sign_and_no_printed_sd(self):
        def negative(space):
            mean, scale_tril = mtl.parts.mean(space), mtl.parts.covariance(space)
            with space.plate:
                z = numpyro.sample("z", dist.MultivariateNormal(mean, scale_tril=scale_tril))
            return space.from_standard(dist.Delta(z.at[:, 0].set(-jnp.exp(z[:, 0])), event_dim=1))

        fit = fit_choices(FRAME, negative)
        assert (fit.draws()["coef"].sel(feature="x1") < 0).all()
        assert "sd(" not in str(fit)

    def test_em_is_near_nuts_where_a_class_is_separated(self):
        X, y = load_iris(return_X_y=True)
        task = np.arange(75) % 5
        tasks = mtl.Tasks(X[::2], y[::2], task=task)
        model = mtl.Model(mtl.Pooled(), mtl.Categorical())
        em, nuts = (model.fit(tasks, x).predict(X[1::2], task=task) for x in (mtl.EM(), mtl.NUTS()))
        assert_allclose(em, nuts, atol=0.1)

    def test_simulated_choices_follow_the_softmax(self):
        def known(space):
            return dist.Normal(np.array([-1.0, 0.4]), 1e-6).to_event(1)

        tasks = choice_tasks(FRAME, "y ~ x1 + x2 + (x1 + x2 | g)")
        y = mtl.Model(known, mtl.DiscreteChoice()).simulate(tasks, 2000)["y"].values
        assert_allclose(y.mean(axis=0), softmax_by_set(FRAME, 0.4 * FRAME.x2 - FRAME.x1), atol=0.05)

    @examples.each("prior", [*examples.ZOO[:12], mtl.ProcessClusters(2)])
    @pytest.mark.parametrize("kind", ["choices", "classes"])
    def test_every_prior_fits_and_adapts(self, prior, kind):
        frame, fit = (FRAME, fit_choices) if kind == "choices" else (CLASSES, fit_classes)
        fitted, own = fit(frame, prior), frame[frame.g == 3]
        chance = -np.log(FRAME.groupby(["g", "trip"]).size()).sum()
        assert fitted.log_predictive(frame).sum() > (chance if kind == "choices" else -240 * 1.09)
        assert fitted.adapt(own).log_predictive(own).sum() > fitted.log_predictive(own).sum() - 0.05

    def test_select_finds_that_people_differ(self):
        tasks = mtl.Tasks.from_formula(CLASS, simulate_classes(people=40, rows=20))
        scores = mtl.select(tasks, mtl.Categorical(), progress=False).leaderboard["score"]
        assert scores["varying intercepts"] > scores["Pooled()"]

    @pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array])
    def test_many_features_are_as_good_as_a_tuned_regression(self, kind):
        X, y = load_digits(return_X_y=True)
        order = np.random.default_rng(0).permutation(len(y))
        X, y = X[order] / 16, y[order]
        ours = MultiTaskClassifier().fit(kind(X[:150]), y[:150])
        theirs = LogisticRegressionCV(
            scoring="neg_log_loss", max_iter=2000, l1_ratios=(0,), use_legacy_attributes=False
        ).fit(X[:150], y[:150])
        our_loss = log_loss(y[150:], ours.predict_proba(kind(X[150:])))
        assert our_loss < 1.1 * log_loss(y[150:], theirs.predict_proba(X[150:]))
