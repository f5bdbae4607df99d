"""Held-out scores against refits, closed forms and quadrature."""

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from examples import FORMULA, each, simulate
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, special, stats

import mtl_ppl as mtl
from mtl_ppl.data.tasks import data_of
from mtl_ppl.evaluation.validation.splits import Splits

NOISY = mtl.Model(mtl.Noisy(), mtl.Gaussian())
FRAME = simulate()
TASKS = mtl.Tasks.from_formula(FORMULA, FRAME)
COLUMNS = ["one", "x1", "x2"]


def validate(model, tasks=TASKS, folds=3, over="tasks", **settings):
    return mtl.cross_validate(model, tasks, folds, over=over, progress=False, **settings)


def refits(model, scores, frame=FRAME):
    """Yield each fold's fit to the other tasks alone, and each of its tasks' rows."""
    for _, held in scores.groupby("fold"):
        rest = frame[~frame["g"].isin(held.index)]
        fit = model.fit(mtl.Tasks.from_formula(FORMULA, rest), progress=False)
        for label in held.index:
            yield fit, label, frame[frame["g"] == label].assign(one=1.0)


def marginal(shared, rows):
    """Return the mean and covariance of a task's responses under `Noisy`."""
    x = rows[COLUMNS].to_numpy()
    mean = x @ shared["mean"].values + rows["z"].to_numpy() * shared["common"].item()
    noise = shared["noise_sd"].item() ** 2 * np.eye(len(x))
    return mean, x @ shared["covariance"].values @ x.T + noise


def test_evidence_is_the_marginal_density_under_a_refit():
    scores = validate(NOISY)
    assert scores.index.equals(TASKS.labels)
    for fit, label, rows in refits(NOISY, scores):
        exact = stats.multivariate_normal(*marginal(fit.shared, rows)).logpdf(rows["y"])
        assert scores.at[label, "score"] == pytest.approx(exact, abs=2e-3)


def test_likelihood_is_the_priors_density_at_the_separate_estimate():
    scores = validate(NOISY, by="likelihood")
    points = mtl.Model(mtl.Independent(), mtl.Gaussian()).fit(TASKS).coef
    for fit, label, _ in refits(NOISY, scores):
        distribution = stats.multivariate_normal(fit.shared["mean"], fit.shared["covariance"])
        assert scores.at[label, "score"] == pytest.approx(
            distribution.logpdf(points.loc[label]), rel=3e-3
        )


def test_error_predicts_each_row_from_the_tasks_other_rows():
    scores = validate(NOISY, by="error")
    inner = pd.Series(Splits.of(TASKS, "tasks", 3, 0).shuffled_rank % 3)
    for fit, label, rows in refits(NOISY, scores):
        (mean, cov), part = marginal(fit.shared, rows), inner[rows.index].to_numpy()
        residual, errors = rows["y"].to_numpy() - mean, []
        for held in (part == index for index in np.unique(part)):
            told = np.linalg.solve(cov[~held][:, ~held], residual[~held])
            errors.extend(residual[held] - cov[held][:, ~held] @ told)
        assert scores.at[label, "score"] == pytest.approx(-np.mean(np.square(errors)), rel=1e-3)


@pytest.mark.parametrize("by", ["evidence", "error"])
def test_rows_are_scored_as_a_refit_predicts_them(by):
    fold, parts = Splits.of(TASKS, "rows", 3, 0).fold, []
    for held in (fold == index for index in range(3)):
        # A task whose one row is held out is new to the refit.
        fit, rows = NOISY.fit(mtl.Tasks.from_formula(FORMULA, FRAME[~held])), FRAME[held]
        error = -((fit.predict(rows, new_tasks="prior") - rows["y"]) ** 2)
        density = fit.log_predictive(rows, new_tasks="prior")
        parts.append(rows.assign(error=error, evidence=density))
    expected = pd.concat(parts).groupby("g").agg({"error": "mean", "evidence": "sum"})
    np.testing.assert_allclose(validate(NOISY, over=None, by=by)["score"], expected[by], rtol=2e-3)


def one_term(likelihood, rng):
    task = np.arange(8).repeat(4)
    x, theta = rng.normal(size=32), rng.normal(0.5, 2, 8)[task]
    if isinstance(likelihood, mtl.Gaussian):
        return x, rng.normal(x * theta), task
    if isinstance(likelihood, mtl.Poisson):
        return x, rng.poisson(np.exp(x * theta / 3)), task
    return x, rng.binomial(1, special.expit(x * theta)), task


def laplace_prior(space):
    return dist.Laplace(0.5, 1.5).expand([1]).to_event(1)


@pytest.mark.parametrize(
    ("prior", "distribution", "likelihood", "log_density"),
    [
        (mtl.Noisy(), stats.norm(0.5, 3), mtl.Bernoulli(), lambda y, e: y * e - np.logaddexp(0, e)),
        (
            mtl.Noisy(),
            stats.norm(0.5, 3),
            mtl.Poisson(),
            lambda y, e: stats.poisson.logpmf(y, np.exp(e)),
        ),
        (laplace_prior, stats.laplace(0.5, 1.5), mtl.Gaussian(), stats.norm.logpdf),
    ],
    ids=["Bernoulli", "Poisson", "Laplace"],
)
def test_evidence_that_has_no_closed_form_matches_quadrature(
    prior, distribution, likelihood, log_density
):
    x, y, task = one_term(likelihood, np.random.default_rng(0))
    tasks, fixed = mtl.Tasks(x[:, None], y, task, intercept=False), {"noise_sd": 1.0}
    if prior is not laplace_prior:
        fixed = {"mean": [0.5], "covariance": [[9.0]]}
    model, grid = mtl.Model(prior, likelihood, fixed), np.linspace(-25, 25, 20001)
    per_task = log_density(y[:, None], x[:, None] * grid).reshape(8, 4, -1).sum(axis=1)
    exact = special.logsumexp(per_task + distribution.logpdf(grid), axis=1) + np.log(
        grid[1] - grid[0]
    )
    scores = validate(model, tasks, 2)["score"]
    np.testing.assert_allclose(scores, exact, atol=0.01)
    shortfall = exact.sum() - model.fit(tasks).log_evidence
    if prior is laplace_prior:  # the fit's evidence is then a bound, which would not have passed
        assert shortfall > 5 * abs(exact.sum() - scores.sum())
    else:
        assert abs(shortfall) < 0.01


def test_evolving_scores_each_task_given_the_earlier_ones_alone():
    drift, mean, noise = np.diag([0.5, 0.2, 0.1]), np.array([10.0, 2.0, 1.0]), 2.0
    fixed = {"mean": mean, "drift": drift, "noise_sd": noise, "common": [-2.0]}
    frame = FRAME.assign(g=FRAME["g"] ** 1.5, one=1.0)
    scores = validate(
        mtl.Model(mtl.Evolving(), mtl.Gaussian(), fixed), mtl.Tasks.from_formula(FORMULA, frame)
    )
    x, time = frame[COLUMNS].to_numpy(), frame["g"].to_numpy()
    cov = np.minimum.outer(time, time) * (x @ drift @ x.T) + noise**2 * np.eye(len(x))
    residual = frame["y"] - x @ mean + 2 * frame["z"]

    def log_density(seen):
        return stats.multivariate_normal(cov=cov[seen][:, seen]).logpdf(residual[seen])

    assert scores.index.tolist() == sorted(set(time))[6:]
    expected = [log_density(time <= t) - log_density(time < t) for t in scores.index]
    np.testing.assert_allclose(scores["score"], expected, atol=1e-5)


@pytest.mark.slow
def test_a_comparison_with_evolving_is_on_its_splits_for_all():
    evolving = mtl.Model(mtl.Evolving(), mtl.Gaussian())
    table = mtl.compare_models({"drift": evolving, "noise": NOISY}, TASKS, 3, progress=False)
    noise, drift = validate(NOISY, over="time")["score"], validate(evolving)["score"]
    assert table.index.tolist() == ["noise", "drift"]
    assert table.loc["noise"].tolist() == pytest.approx([noise.mean(), 0, 0])
    gap = drift - noise
    assert table.loc["drift"].tolist() == pytest.approx([drift.mean(), gap.mean(), gap.sem()])

    changed = FRAME.assign(y=FRAME["y"] + 50 * (FRAME["g"] == 11))
    again = validate(evolving, mtl.Tasks.from_formula(FORMULA, changed))["score"]
    np.testing.assert_allclose(again[:-1], drift[:-1], rtol=1e-9)
    assert again[11] < drift[11] - 10


def test_a_new_duplicate_is_scored_by_its_atoms_posterior():
    rng = np.random.default_rng(0)
    x, task = rng.normal(size=(240, 1)), np.arange(24).repeat(10)
    y = rng.normal(x[:, 0] * np.where(task % 2, 4, -4), 0.5)
    model = mtl.Model(mtl.Duplicated(truncation=3), mtl.Gaussian(), {"noise_sd": 0.5})
    scores = validate(model, mtl.Tasks(x, y, task, intercept=False), 2)
    for label, (score, fold) in scores.iterrows():
        twins = scores.index[(scores["fold"] != fold) & (scores.index % 2 == label % 2)]
        seen, own = np.isin(task, twins), task == label
        precision = (x[seen] ** 2).sum() / 0.25
        mean = x[own, 0] * (x[seen, 0] @ y[seen]) / 0.25 / precision
        distribution = stats.multivariate_normal(
            mean, x[own] @ x[own].T / precision + 0.25 * np.eye(10)
        )
        # What is left is the log of the atom's weight.
        assert np.exp(score - distribution.logpdf(y[own])) == pytest.approx(
            len(twins) / 12, abs=0.12
        )


@pytest.mark.slow
@each(
    "prior",
    [
        mtl.Clusters(2, "diagonal", tied=True),
        mtl.Subspace(1, exponent=None),
        mtl.Duplicated(1),
        mtl.Evolving(1, reverting=True),
        mtl.Mixture([mtl.Pooled(), mtl.Subspace(1)]),
    ],
)
def test_every_kind_of_prior_is_scored_under_an_inexact_likelihood(prior):
    tasks = mtl.Tasks.from_formula(FORMULA, simulate(mtl.Bernoulli()))
    models = {"own": prior, "noisy": mtl.Noisy()}
    models = {name: mtl.Model(own, mtl.Bernoulli()) for name, own in models.items()}
    table = mtl.compare_models(models, tasks, 2, over="tasks", progress=False)
    # The tasks have about 12 rows each, and are noisy.
    assert -1.5 < table["difference"].min() < 0


@pytest.mark.slow
def test_folds_share_one_compilation(compilations):
    tasks = mtl.Tasks.from_formula(FORMULA, simulate(mtl.Bernoulli()))
    model, counts = mtl.Model(mtl.Noisy("isotropic"), mtl.Bernoulli()), []
    model.fit(tasks)
    for folds in (2, 6, 6):
        before = len(compilations)
        validate(model, tasks, folds)
        counts.append(len(compilations) - before)
    assert counts[0] == counts[1] > counts[2] == 0


@pytest.mark.parametrize("over", ["tasks", "rows"])
def test_order_labels_and_units_change_nothing(over):
    messy = FRAME.sample(frac=1, random_state=0)
    messy = messy.assign(g=[f"t{99 - g}" for g in messy["g"]], x1=1e6 * messy["x1"] + 1e9)
    scores = validate(NOISY, mtl.Tasks.from_formula(FORMULA, messy), over=over)["score"]
    np.testing.assert_allclose(scores[::-1], validate(NOISY, over=over)["score"], atol=1e-3)


def test_rows_that_differ_only_in_their_trials_are_split_alike_in_any_order():
    task, trials = np.arange(4).repeat(6), np.arange(3, 27)

    def folds(order):
        tasks = mtl.Tasks(np.empty((24, 0)), np.ones(24), task[order], trials=trials[order])
        return Splits.of(tasks, "rows", 3, 0).fold[order]

    np.testing.assert_array_equal(folds(slice(None)), folds(slice(None, None, -1)))


@given(
    sizes=st.lists(st.integers(1, 6), min_size=6, max_size=15),
    over=st.sampled_from(["tasks", "rows", "time"]),
    count=st.integers(2, 4),
    seed=st.integers(0, 99),
)
def test_splits_are_even_and_never_score_what_they_fit(sizes, over, count, seed):
    task = np.arange(len(sizes)).repeat(sizes)
    x = np.random.default_rng(seed).integers(3, size=(len(task), 2))
    splits = Splits.of(mtl.Tasks(x[:, :1], x[:, 1], task), over, count, seed).each()
    splits = [(split.fitted, split.scored) for split in splits]
    fitted, scored = np.array(splits).transpose(1, 0, 2)
    assert not (fitted & scored).any()
    assert fitted.any(axis=1).all()
    assert (scored.sum(axis=0) <= 1).all() if over == "time" else (scored.sum(axis=0) == 1).all()
    if over == "rows":
        assert np.ptp([np.bincount(task, own) for own in scored], axis=0).max() <= 1
    else:
        assert np.ptp([len(set(task[own])) for own in scored]) <= 1
        assert all(set(task[a]).isdisjoint(task[b]) for a, b in splits)
    if over == "time":
        assert all(task[a].max() < task[b].min() for a, b in splits)


def test_multioutput_data_holds_out_whole_rows():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30, 2))
    Y = rng.normal(X @ rng.normal(size=(2, 25)))
    Y[0, :3] = np.nan
    tasks = mtl.Tasks.from_multioutput(X, Y)
    fold, row = Splits.of(tasks, "rows", 3, 0).fold, data_of(tasks).table.row
    assert (pd.Series(fold).groupby(row).nunique() == 1).all()
    held = np.unique(row[fold == 0])
    fit = NOISY.fit(mtl.Tasks.from_multioutput(np.delete(X, held, 0), np.delete(Y, held, 0)))
    scores = validate(NOISY, tasks, over=None)
    assert scores.columns.tolist() == ["score"]
    assert scores["score"].sum() / 30 == pytest.approx(
        np.nansum(fit.log_predictive(X[held], Y[held])) / 10, rel=0.1
    )


def test_wide_data_and_joint_sparse_go_over_rows():
    rng = np.random.default_rng(0)
    X, task = sparse.random(200, 400, 0.05, "csr", rng=rng), np.arange(20).repeat(10)
    tasks = mtl.Tasks(X, rng.normal(3.0 * (task % 2), 0.5), task)
    models = {"own": mtl.SharedComponent(), "pooled": mtl.Pooled(), "few": mtl.JointSparse(2, 50.0)}
    models = {name: mtl.Model(prior, mtl.Gaussian()) for name, prior in models.items()}
    table = mtl.compare_models(models, tasks, 2, "error", progress=False)
    assert table.index[-1] == "pooled"
    assert table["score"].iloc[1] > -0.5
    for model in models.values():
        with pytest.raises(ValueError, match="over='rows'"):
            validate(model, tasks)


def test_a_class_that_one_fold_lacks_is_still_scored():
    frame = simulate(mtl.Bernoulli()).assign(y=lambda f: np.where(f["g"] == 0, "rare", "usual"))
    tasks = mtl.Tasks.from_formula(FORMULA, frame)
    scores = validate(mtl.Model(mtl.Pooled(), mtl.Bernoulli()), tasks, by="error")["score"]
    assert scores.tolist() == pytest.approx([-1] + [0] * 11)


def test_the_folds_warnings_come_once():
    frame = FRAME.assign(z=2 * FRAME["x1"])
    with pytest.warns(UserWarning, match="In 3 of 3 folds") as caught:
        validate(NOISY, mtl.Tasks.from_formula(FORMULA, frame), over="rows")
    assert len(caught) == 1


@pytest.mark.slow
def test_densities_beside_probabilities_get_a_warning():
    tasks = mtl.Tasks.from_formula(FORMULA, simulate(mtl.Bernoulli()))
    models = {"real": NOISY, "binary": mtl.Model(mtl.Noisy("isotropic"), mtl.Bernoulli())}
    with pytest.warns(UserWarning, match="densities"):
        mtl.compare_models(models, tasks, 2, over="tasks", progress=False)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"folds": 1}, "folds must be"),
        ({"folds": 13}, "13 folds need at least 13 tasks"),
        ({"folds": 11, "over": "time"}, "at least 13 tasks"),
        ({"by": "bound"}, "by must be one of"),
        ({"over": "groups"}, "over must be one of"),
        ({"by": "likelihood", "over": "rows"}, "cannot go over rows"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        validate(NOISY, **settings)


def test_bad_arguments_are_refused():
    named = mtl.Tasks.from_formula(FORMULA, FRAME.assign(g="s" + FRAME["g"].astype(str)))
    with pytest.raises(ValueError, match="labels that are times"):
        validate(NOISY, named, over="time")
    with pytest.raises(TypeError, match="must be a Model"):
        mtl.compare_models({"prior": mtl.Noisy()}, TASKS)
    with pytest.raises(TypeError, match="map names to models"):
        mtl.compare_models([NOISY], TASKS)
