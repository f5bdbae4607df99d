"""JointSparse as users meet it: its data, its choice of strength, its fits and its refusals."""

import tracemalloc

import examples
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from examples import LIKELIHOODS, each
from scipy import sparse, special

import mtl_ppl as mtl
from mtl_ppl.solvers.penalised import solver

TRUE = np.random.default_rng(0).normal(size=(3, 5))


def simulate(likelihood=None, rows=60, features=25, seed=1):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, features))
    eta = X[:, : len(TRUE)] @ TRUE
    if likelihood == mtl.Bernoulli():
        return X, rng.binomial(1, special.expit(2 * eta)).astype(float)
    return X, rng.normal(5 + eta, 0.5)


def stacked(X, Y):
    return X.repeat(Y.shape[1], axis=0), Y.ravel(), np.tile(np.arange(Y.shape[1]), len(X))


def fit(tasks, likelihood=None, p=2.0, strength=None, seed=0, **more):
    model = mtl.Model(mtl.JointSparse(p, strength), likelihood or mtl.Gaussian(), **more)
    return model.fit(tasks, mtl.MAP(), seed=seed, progress=False)


def assert_same(a, b):
    assert float(a.shared["strength"]) == pytest.approx(float(b.shared["strength"]), rel=1e-9)
    np.testing.assert_allclose(a.coef, b.coef, atol=2e-4)


@each("likelihood", LIKELIHOODS)
@pytest.mark.parametrize("p", [1.5, 2, np.inf])
def test_every_layout_of_the_same_observations_gives_one_fit(likelihood, p):
    X, Y = simulate(likelihood)
    X[np.abs(X) < 0.5], Y[:20, 1], Y[25] = 0, np.nan, np.nan
    x, y, task = (part[~np.isnan(Y.ravel())] for part in stacked(X, Y))
    layouts = [mtl.Tasks.from_multioutput(form(X), Y) for form in (np.asarray, sparse.csr_array)]
    layouts += [mtl.Tasks(form(x), y, task) for form in (np.asarray, sparse.csr_array)]
    strength = 8.0 if likelihood == mtl.Gaussian() else 5.0
    first, *others = (fit(own, likelihood, p, strength, standardize=False) for own in layouts)
    assert 3 <= first.coef.iloc[:, 1:].any().sum() < X.shape[1]
    for other in others:
        assert_same(first, other)


@each("likelihood", LIKELIHOODS)
def test_the_chosen_strength_predicts_nearly_as_well_as_any(likelihood):
    tasks, (X, Y) = mtl.Tasks.from_multioutput(*simulate(likelihood)), simulate(likelihood, 4000)

    def loss(result):
        if likelihood == mtl.Gaussian():
            return np.mean((Y - result.predict(X)) ** 2)
        return -result.log_predictive(X, Y).mean()

    chosen = fit(tasks, likelihood)
    strength = float(chosen.shared["strength"])
    assert_same(chosen, fit(tasks, likelihood, strength=strength))
    others = [loss(fit(tasks, likelihood, strength=strength * s)) for s in np.geomspace(0.1, 10, 9)]
    assert loss(chosen) < 1.05 * min(others) < 0.9 * min(others[0], others[-1])


@each("likelihood", LIKELIHOODS)
@pytest.mark.slow
def test_shuffled_rows_choose_the_same_strength(likelihood):
    # Few rows make the choice depend on the folds, as the seeds show.
    X, Y = simulate(likelihood, rows=20)
    for build, parts in ((mtl.Tasks.from_multioutput, (X, Y)), (mtl.Tasks, stacked(X, Y))):
        order = np.random.default_rng(0).permutation(len(parts[0]))
        fits = [fit(build(*parts), likelihood, seed=seed) for seed in range(4)]
        assert len({float(own.shared["strength"]) for own in fits}) > 1
        for seed, own in enumerate(fits):
            assert_same(own, fit(build(*(part[order] for part in parts)), likelihood, seed=seed))


def test_a_weight_is_a_repeat_even_in_cross_validation():
    x, y, task = stacked(*simulate(rows=20))
    weights = np.random.default_rng(0).integers(0, 4, len(y))
    weighted = fit(mtl.Tasks(x, y, task, weights=weights))
    repeated = fit(mtl.Tasks(*(part.repeat(weights, axis=0) for part in (x, y, task))))
    assert_same(weighted, repeated)
    assert float(weighted.shared["noise_sd"]) == pytest.approx(float(repeated.shared["noise_sd"]))


def test_units_do_not_matter():
    X, Y = simulate()
    moved = X * np.geomspace(1e-7, 1e7, X.shape[1])
    moved[:, 20] += 1.7e9
    plain, huge = (fit(mtl.Tasks.from_multioutput(*own)) for own in ((X, Y), (moved, 1e9 + 7 * Y)))
    np.testing.assert_allclose((huge.predict(moved) - 1e9) / 7, plain.predict(X), atol=1e-4)
    assert float(huge.shared["noise_sd"]) == pytest.approx(7 * float(plain.shared["noise_sd"]))


def test_far_off_columns_converge_without_standardising():
    X, Y = simulate()
    near, far = (
        fit(mtl.Tasks.from_multioutput(X + shift, Y + shift), strength=10.0, standardize=False)
        for shift in (0, 1e9)
    )
    np.testing.assert_allclose(far.coef.iloc[:, 1:], near.coef.iloc[:, 1:], atol=1e-5)


@pytest.mark.parametrize("p", [1, 1.5, 2, np.inf])
@pytest.mark.parametrize("strength", [4.0, 30.0])
def test_noise_sd_is_the_error_on_new_rows(p, strength):
    tasks = mtl.Tasks.from_multioutput(*simulate(rows=150, features=200))
    result, (X, Y) = fit(tasks, p=p, strength=strength), simulate(None, 2000, 200, seed=2)
    error = np.sqrt(np.mean((Y - result.predict(X)) ** 2))
    assert float(result.shared["noise_sd"]) == pytest.approx(error, rel=0.12)
    interval = result.predict_interval(X)
    assert 0.84 < np.mean((interval["lower"] < Y) & (interval["upper"] > Y)) < 0.95


@pytest.mark.parametrize("strength", [None, 3.0])
def test_tasks_of_one_class_are_finite_and_leave_the_others_alone(strength):
    X, Y = simulate(mtl.Bernoulli())
    both = np.c_[Y, np.zeros(len(Y)), np.ones(len(Y))]
    result = fit(mtl.Tasks.from_multioutput(X, both), mtl.Bernoulli(), strength=strength)
    alone = fit(mtl.Tasks.from_multioutput(X, Y), mtl.Bernoulli(), 2, float(result.shared.strength))
    np.testing.assert_allclose(result.coef[:-2], alone.coef, atol=2e-4)
    np.testing.assert_allclose(result.predict(X)[:, -2:], [[0.5 / 61, 60.5 / 61]] * len(X))


@each("likelihood", LIKELIHOODS)
def test_awkward_columns_and_tasks_give_a_sound_fit(likelihood):
    x, y, task = stacked(*simulate(likelihood, features=4))
    task[:3] = 5, 6, 7
    frame = pd.DataFrame(x, columns=list("abcd")).assign(y=y, g=task, one=1.0, twin=x[:, 0])
    frame["level"] = np.sqrt(frame["g"])
    varying = "a + b + c + twin + one"
    formula = f"y ~ {varying} + level + d + I(2 * d) + ({varying} | g)"
    with pytest.warns(UserWarning, match="collinear or constant: .*'d'"):
        messy = fit(mtl.Tasks.from_formula(formula, frame), likelihood, strength=2.0)
    tidy = mtl.Tasks.from_formula("y ~ a + b + c + d + (a + b + c | g)", frame)
    expected = fit(tidy, likelihood, strength=2.0).predict(frame)
    np.testing.assert_allclose(messy.predict(frame), expected, atol=2e-4)


@pytest.mark.parametrize("noise", [0, 1])
def test_features_of_no_use_are_all_left_out(noise):
    task = np.arange(40) % 4
    y = task / 3 + noise * np.random.default_rng(0).normal(size=40)
    result = fit(mtl.Tasks(np.c_[task * 0.1, np.ones(40)], y, task))
    assert not result.coef.iloc[:, 1:].any(axis=None)
    np.testing.assert_allclose(result.coef["Intercept"], y.reshape(-1, 4).mean(axis=0), atol=1e-12)


@pytest.mark.parametrize("shared", [True, False])
def test_sparse_columns_are_never_made_dense(shared):
    rng = np.random.default_rng(0)
    X = sparse.random_array((2000, 40_000), density=5e-4, rng=rng, format="lil")
    X[:, [7]] = signal = rng.integers(0, 2, (2000, 1))
    Y = rng.binomial(1, special.expit(signal * [3, -3, 2]))
    tracemalloc.start()
    if shared:
        tasks = mtl.Tasks.from_multioutput(X.tocsr(), Y)
    else:
        tasks = mtl.Tasks(X.tocsr(), Y[range(2000), np.arange(2000) % 3], np.arange(2000) % 3)
    # The columns' unit is their typical value, 0.4, so this is a strength of 5 in the data's units.
    result = fit(tasks, mtl.Bernoulli(), strength=12.5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * np.prod(X.shape) / 10
    assert np.flatnonzero(result.coef.any()).tolist() == [0, 8]


@each("likelihood", LIKELIHOODS)
def test_adapting_is_a_fit_of_all_rows_at_the_same_strength(likelihood):
    X, Y = simulate(likelihood)
    first = fit(mtl.Tasks.from_multioutput(X[:40], Y[:40]), likelihood, standardize=False)
    strength = float(first.shared["strength"])
    whole = fit(mtl.Tasks.from_multioutput(X, Y), likelihood, 2, strength, standardize=False)
    assert_same(first.adapt(X[40:], Y[40:]), whole)


def test_priors_may_fix_the_strength_and_the_noise():
    tasks = mtl.Tasks.from_multioutput(*simulate())
    result = fit(tasks, priors={"strength": 7, "noise_sd": 2})
    assert_same(result, fit(tasks, strength=7))
    assert float(result.shared["noise_sd"]) == 2
    for priors in ({"noise_sd": dist.HalfNormal(1)}, {"strength": -1}, {"mean": 0}):
        with pytest.raises(ValueError, match="can only fix 'strength', 'noise_sd'"):
            fit(tasks, priors=priors)


def test_not_converging_warns(monkeypatch):
    monkeypatch.setattr(solver, "_MAX_ROUNDS", 1)
    tasks = mtl.Tasks.from_multioutput(*simulate())
    with pytest.warns(UserWarning, match="did not converge"):
        assert not fit(tasks, strength=1.0).converged
    with pytest.warns(UserWarning, match="did not converge at 1 strength, from 1 down"):
        mtl.selection_path(tasks, mtl.Gaussian(), strengths=[1e6, 1.0])


def test_refusals():
    x, y, task = stacked(*simulate())
    tasks = mtl.Tasks(x, y, task)
    with pytest.raises(ValueError, match=r"no evidence.*MAP\(\)"):
        mtl.Model(mtl.JointSparse(), mtl.Gaussian()).fit(tasks)
    with pytest.raises(ValueError, match="part of a mixture"):
        mtl.Model(mtl.Mixture([mtl.JointSparse(), mtl.Noisy()]), mtl.Gaussian()).fit(tasks)
    for likelihood in (mtl.Poisson(), mtl.Gaussian(per_task=True)):
        with pytest.raises(ValueError, match="squared and the logistic loss only"):
            fit(mtl.Tasks(x, np.abs(y).round(), task), likelihood)
    with pytest.raises(ValueError, match="covariates"):
        fit(mtl.Tasks(x, y, task, covariates=pd.DataFrame({"age": np.arange(5.0)})))
    result = fit(tasks, strength=5.0)
    with pytest.raises(ValueError, match="no distribution for a new task"):
        result.predict(x[:1], task=[9], new_tasks="prior")
    with pytest.raises(ValueError, match="no distribution for a new task"):
        result.adapt(x[:1], y[:1], task=[9])


@pytest.mark.parametrize(
    "settings",
    [{"p": p} for p in (0.5, np.nan, "inf", True)]
    + [{"strength": strength} for strength in (0, -1.0, np.inf, [1.0])],
    ids=str,
)
def test_bad_settings_are_named(settings):
    with pytest.raises(ValueError, match=f"{next(iter(settings))} must be a"):
        mtl.JointSparse(**settings)


def test_common_terms_reach_arviz():
    frame = examples.simulate()
    result = examples.fit(frame, mtl.JointSparse(2, 1.0), engine=mtl.MAP()).adapt(frame[:0:-9])
    assert result.shared["common"].item() == pytest.approx(result.population.loc["z", "mean"])
    densities = result.to_arviz().log_likelihood["y"][0, 0, : len(frame)]
    np.testing.assert_allclose(densities, result.log_predictive(frame))
