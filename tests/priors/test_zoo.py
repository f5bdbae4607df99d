"""What is particular to each scenario: exact twins, structure, restarts and refusals."""

import examples
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import twins
from examples import FORMULA, each
from numpy.testing import assert_allclose
from scipy import special, stats

import mtl_ppl as mtl
from mtl_ppl.binding import bind
from mtl_ppl.engines.gram_problem import gram_problem
from mtl_ppl.priors.parts.regrouping import regroupings
from mtl_ppl.priors.warm_start import WarmStart

FRAME = examples.simulate()
TIMES = np.array([0, 1, 2, 5, 6, 6.5, 10, 11, 17, 18, 19, 30]) + 3


def grouped(centres, spread=0.1, tasks=60, seed=0):
    """Return tasks around these centres, and the centre of each."""
    rng, centres = np.random.default_rng(seed), np.asarray(centres, float)
    group, task = np.arange(tasks) % len(centres), np.repeat(range(tasks), 12)
    coef, x = rng.normal(centres[group], spread), rng.normal(size=(len(task), centres.shape[1]))
    return mtl.Tasks(x, rng.normal((x * coef[task]).sum(axis=1), 0.3), task, intercept=False), group


def agree(fit, group):
    found = fit.local["membership"].argmax("cluster").values
    return ((found[:, None] == found) == (group[:, None] == group)).all()


@pytest.mark.parametrize("seed", range(3))
def test_everything_comes_from_the_winning_start(seed):
    model = mtl.Model(mtl.Clusters(2), mtl.Gaussian())
    fit = model.fit(mtl.Tasks.from_formula(FORMULA, FRAME), seed=seed)
    rest = fit.shared["common"].values, fit.shared["noise_sd"].item()
    clusters = [
        (*own, *rest)
        for own in zip(fit.shared["mean"].values, fit.shared["covariance"].values, strict=True)
    ]
    tasks = [rows for _, rows in FRAME.groupby("g")]
    odds = np.log(fit.shared["weights"].values) + [
        [twins.log_evidence(rows, *c) for c in clusters] for rows in tasks
    ]
    means = [[twins.task_posterior(rows, *c)[0] for c in clusters] for rows in tasks]
    assert fit.log_evidence == pytest.approx(special.logsumexp(odds, axis=1).sum())
    assert_allclose(fit.local["membership"], special.softmax(odds, axis=1), atol=1e-9)
    assert_allclose(fit.coef, np.einsum("kc,kcf->kf", special.softmax(odds, axis=1), means))


@pytest.mark.slow
def test_a_logistic_mixture_has_sites_per_cluster():
    rng, means, variances = (
        np.random.default_rng(0),
        np.array([[-2.0], [2.0]]),
        np.array([0.3, 2.0]),
    )
    y = rng.binomial(1, special.expit(rng.normal(means[np.arange(30) % 2], 1, (30, 1))), (30, 5))
    tasks = mtl.Tasks.from_formula(
        "y ~ (1 | g)", pd.DataFrame({"y": y.ravel(), "g": np.repeat(range(30), 5)})
    )
    priors = {"mean": means, "covariance": variances[:, None, None], "weights": [0.4, 0.6]}
    fit = mtl.Model(mtl.Clusters(2), mtl.Bernoulli(), priors).fit(tasks)
    z = np.linspace(-8, 8, 401)
    eta = means + np.sqrt(variances)[:, None] * z
    fits = special.log_expit((2 * y - 1)[:, :, None, None] * eta).sum(axis=1)
    odds = np.log([0.4, 0.6]) + special.logsumexp(fits + special.log_softmax(-(z**2) / 2), axis=2)
    assert_allclose(fit.local["membership"], special.softmax(odds, axis=1), atol=1e-4)
    assert fit.log_evidence == pytest.approx(special.logsumexp(odds, axis=1).sum(), abs=1e-4)


@pytest.mark.parametrize("hyperprior", [True, False])
def test_more_clusters_than_the_data_hold(hyperprior):
    tasks, group = grouped([[3, 0], [-3, 1]], spread=0)
    fit = mtl.Model(mtl.Clusters(5, "isotropic"), mtl.Gaussian()).fit(tasks, mtl.EM(hyperprior))
    assert all(
        np.isfinite(x).all()
        for x in [fit.coef_sd.values, *fit.shared.values(), *fit.local.values()]
    )
    assert_allclose(fit.coef, np.array([[3, 0], [-3, 1]])[group], atol=0.15)


def test_one_cluster_is_noisy():
    one, noisy = examples.fit(FRAME, mtl.Clusters(1)), examples.fit(FRAME)
    examples.assert_same_fit(one, noisy)
    assert (one.local["membership"] == 1).all()


@pytest.mark.slow
def test_the_truncation_grows_until_every_distinct_task_has_an_atom():
    centres = 2 * np.stack(np.meshgrid(range(3), range(2)), axis=-1).reshape(-1, 2)
    tasks, group = grouped(centres, spread=0)
    fit = mtl.Model(mtl.Duplicated(truncation=4), mtl.Gaussian()).fit(tasks)
    assert agree(fit, group)
    assert fit.local.sizes["cluster"] == 8
    assert_allclose(
        fit.shared["atoms"][fit.local["membership"].argmax("cluster")], centres[group], atol=0.1
    )

    x = np.random.default_rng(1).normal(size=(12, 2))
    novel = fit.adapt(x, x @ [-1.5, 1], task=[99] * 12)
    assert_allclose(novel.coef.loc[99], [-1.5, 1], atol=0.05)


def test_regrouping_finds_rare_tasks_that_have_fewer_rows_than_terms(x64):
    rng, group = np.random.default_rng(0), np.repeat(range(6), [60, 40, 4, 3, 1, 1])
    task = np.repeat(range(len(group)), 12)
    x, atoms = rng.normal(size=(len(task), 20)), rng.normal(size=(6, 20))
    tasks = mtl.Tasks(x, rng.normal((x * atoms[group[task]]).sum(axis=1)), task, intercept=False)
    problem = gram_problem(bind(mtl.Model(mtl.Duplicated(), mtl.Gaussian()), tasks), mtl.EM())
    shares, warm_start = (
        np.eye(16)[:, np.minimum(group, 1)],
        WarmStart(problem.gram, problem.spread, True),
    )
    for _ in range(3):  # each round has a better estimate of the noise
        shares = regroupings(shares, warm_start)[0]
    found = shares.argmax(axis=0)
    assert ((found[:, None] == found) == (group[:, None] == group)).all()


def test_a_mixture_tells_identical_tasks_from_the_others():
    tasks, group = grouped([[1, 1]] * 3, spread=np.array([0, 0, 3])[np.arange(60) % 3, None])
    fit = mtl.Model(mtl.Mixture([mtl.Noisy(), mtl.Pooled()]), mtl.Gaussian()).fit(tasks)
    assert (fit.local["membership"].argmax("cluster") == (group < 2)).all()
    assert {"0.mean", "0.covariance", "1.mean", "weights"} < set(fit.shared)


@pytest.mark.parametrize(("rank", "reverting"), [(None, False), (1, True)])
@pytest.mark.slow
def test_the_smoother_and_forecasts_match_a_dense_gaussian_process(rank, reverting):
    frame = FRAME.assign(g=TIMES[FRAME["g"]])
    fit = examples.fit(frame, mtl.Evolving(rank, reverting))
    shared = {name: value.values for name, value in fit.shared.items()}

    def kernel(a, b):
        (s, t), x, w = (
            np.meshgrid(a["g"] - 3, b["g"] - 3, indexing="ij"),
            twins.design(a),
            twins.design(b),
        )
        if not reverting:
            return x @ shared["drift"] @ w.T * (np.abs(s) + np.abs(t) - np.abs(s - t)) / 2
        chain = (
            x
            @ shared["basis"]
            @ (w @ shared["basis"]).T
            * np.exp(-np.abs(s - t) / shared["timescale"])
        )
        return chain + x @ shared["covariance"] @ w.T * (s == t)

    def level(rows):
        return twins.design(rows) @ shared["mean"] + rows["z"] * shared["common"]

    def expected(seen, rows):
        cov = kernel(seen, seen) + shared["noise_sd"] ** 2 * np.eye(len(seen))
        return level(rows) + kernel(rows, seen) @ np.linalg.solve(cov, seen["y"] - level(seen)), cov

    new = frame[:6].assign(g=[50, -4, 7, 3, 1, 34])
    means, cov = expected(frame, new)
    assert fit.log_evidence == pytest.approx(
        stats.multivariate_normal(level(frame), cov).logpdf(frame["y"])
    )
    assert_allclose(fit.predict(new), means, rtol=1e-7)
    assert_allclose(
        fit.adapt(new).predict(frame), expected(pd.concat([frame, new]), frame)[0], rtol=1e-7
    )
    widths = fit.predict_interval(frame.iloc[[9, 9]].assign(g=[33.5, 80]), of="mean").eval(
        "upper - lower"
    )
    assert widths.iloc[0] <= widths.iloc[1]


def test_dates_and_ordered_categories_are_times():
    days = FRAME.assign(g=2 * TIMES[FRAME["g"]])
    dates = days.assign(g=pd.Timestamp("2024-02-20") + pd.to_timedelta(days["g"], "D"))
    numbers, dated = (examples.fit(frame, mtl.Evolving()) for frame in (days, dates))
    assert_allclose(dated.shared["drift"], numbers.shared["drift"], rtol=1e-6)
    later = dates[:3].assign(g=pd.Timestamp("2024-05-30"))
    assert_allclose(dated.predict(later), numbers.predict(days[:3].assign(g=100.0)), rtol=1e-6)

    months = pd.date_range("2024-01", periods=12, freq="MS").strftime("%b")
    named = FRAME.assign(g=pd.Categorical(months[FRAME["g"]], [*months, "next"], ordered=True))
    ordered, plain = (examples.fit(frame, mtl.Evolving()) for frame in (named, FRAME))
    assert_allclose(ordered.coef, plain.coef)
    assert_allclose(
        ordered.predict(FRAME[:3].assign(g="next")), plain.predict(FRAME[:3].assign(g=12))
    )
    with pytest.raises(ValueError, match="have a time"):
        ordered.predict(FRAME[:3].assign(g="never"))


@pytest.mark.parametrize("kind", [str, "category"])
def test_text_is_never_time(kind):
    with pytest.raises(ValueError, match="numbers, dates or ordered categories"):
        examples.fit(FRAME.assign(g=FRAME["g"].astype(str).astype(kind)), mtl.Evolving())


def test_a_factor_prior_is_the_normal_of_its_covariance():
    fit = examples.fit(FRAME, mtl.Subspace(2))
    mean, noise, common = twins.shared_values(fit)
    basis = fit.shared["basis"].values
    shared = mean, basis @ basis.T + noise, common, fit.shared["noise_sd"].item()
    assert fit.log_evidence == pytest.approx(twins.log_evidence(FRAME, *shared))
    sources = np.linalg.solve(shared[1], (fit.coef - mean).T).T @ basis
    assert_allclose(fit.local["sources"], sources, atol=1e-8)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mtl.Clusters(0), "n must be"),
        (lambda: mtl.Clusters(13), "more than the 12 tasks"),
        (lambda: mtl.Subspace(4), "rank is 4.*3 varying terms"),
        (lambda: mtl.Subspace(1, exponent=0), "exponent must be"),
        (lambda: mtl.Latent(1, dist.Poisson(1)), "continuous NumPyro distribution"),
        (lambda: mtl.SharedComponent(own="cauchy"), "'normal', 'laplace'"),
        (lambda: mtl.Evolving(1.5), "rank must be"),
        (lambda: mtl.Mixture([mtl.Noisy()]), "two or more"),
        (lambda: mtl.Mixture([mtl.Noisy(), mtl.Evolving()]), "cannot be part of a mixture"),
    ],
)
def test_priors_that_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        examples.fit(FRAME, make())


@each("prior", [mtl.Clusters(2), mtl.Duplicated(), mtl.Evolving(1)])
def test_simulating_tasks_with_no_response(prior):
    drawn = mtl.Model(prior, mtl.Bernoulli()).simulate(
        mtl.Tasks.from_formula(FORMULA[1:], FRAME), 3
    )
    assert drawn["coef"].dims == ("draw", "task", "feature")
    assert set(np.unique(drawn["y"])) == {0, 1}
    if "atoms" in drawn:
        assert_allclose(
            drawn["coef"], drawn["membership"].values @ drawn["atoms"].values, atol=1e-9
        )
