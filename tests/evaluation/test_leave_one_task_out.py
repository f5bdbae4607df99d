"""Leaving a task out with no refit, against the refits."""

import numpy as np
import numpyro.distributions as dist
import pytest
from examples import FORMULA, fit, simulate
from scipy import special, stats

import mtl_ppl as mtl

SIZES = [8] * 40


def grouped(likelihood, gap=0.0):
    """Return 40 tasks; with a gap, in two groups whose intercepts lie so far apart."""
    frame = simulate(likelihood, 1, SIZES)
    return frame.assign(y=frame["y"] + gap * (frame["g"] % 2))


@pytest.mark.parametrize(
    ("prior", "likelihood", "gap"),
    [
        (mtl.Noisy(), mtl.Gaussian(), 0),
        pytest.param(mtl.Noisy(), mtl.Bernoulli(), 0, marks=pytest.mark.slow),
        pytest.param(mtl.Clusters(2, tied=True), mtl.Gaussian(), 25, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_newton_steps_match_refits(prior, likelihood, gap):
    tasks = mtl.Tasks.from_formula(FORMULA, grouped(likelihood, gap))
    model = mtl.Model(prior, likelihood)
    ours = mtl.leave_one_task_out(model.fit(tasks, progress=False))
    refitted = mtl.cross_validate(model, tasks, tasks.num_tasks, progress=False)["score"]
    assert ours.index.equals(tasks.labels)
    assert (ours["score"] - refitted).abs().mean() < 0.02
    # The fitted evidence alone would not have passed.
    assert ours["influence"].mean() > 0.1


def test_a_task_that_does_not_belong_is_flagged():
    frame = grouped(mtl.Gaussian())
    frame["y"] += 12 * frame["x1"] * (frame["g"] == 7)
    table = mtl.leave_one_task_out(fit(frame))
    assert table["influence"].idxmax() == 7
    assert table.at[7, "unreliable"]
    assert table["unreliable"].sum() <= 3


def test_a_task_in_a_chain_is_scored_given_both_sides():
    frame, drift = simulate().assign(one=1.0), np.diag([0.5, 0.2, 0.1])
    fixed = {"mean": [10.0, 2.0, 1.0], "drift": drift, "noise_sd": 2.0, "common": [-2.0]}
    table = mtl.leave_one_task_out(fit(frame, mtl.Evolving(), priors=fixed))
    x, time = frame[["one", "x1", "x2"]].to_numpy(), frame["g"].to_numpy()
    cov = np.minimum.outer(time, time) * (x @ drift @ x.T) + 4 * np.eye(len(x))
    residual = frame["y"] - x @ fixed["mean"] + 2 * frame["z"]

    def log_density(seen):
        return stats.multivariate_normal(cov=cov[seen][:, seen]).logpdf(residual[seen])

    expected = [log_density(time >= 0) - log_density(time != t) for t in table.index]
    np.testing.assert_allclose(table["score"], expected, atol=1e-5)


@pytest.mark.parametrize("binary", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_reweighted_draws_match_quadrature(binary):
    """Only the mean is unknown, so a grid over it and over a task's level is exact."""
    rng, task = np.random.default_rng(0), np.arange(12).repeat(5)
    level = np.append(rng.normal(size=11), 2.5 if binary else 16)[task]
    y = rng.binomial(1, special.expit(level)) if binary else rng.normal(level)
    priors = {"mean": dist.Normal(np.zeros(1), 3).to_event(1), "covariance": [[1.0]]}
    likelihood = mtl.Bernoulli() if binary else mtl.Gaussian()
    model = mtl.Model(mtl.Noisy(), likelihood, priors | ({} if binary else {"noise_sd": 1.0}))
    tasks = mtl.Tasks(np.ones((60, 1)), y, task, intercept=False)
    table = mtl.leave_one_task_out(model.fit(tasks, mtl.NUTS(chains=2, warmup=200), progress=False))

    grid = np.linspace(-10, 22, 641)
    rows = (
        y[:, None] * grid - np.logaddexp(0, grid) if binary else stats.norm.logpdf(y[:, None], grid)
    )
    given_level = rows.reshape(12, 5, -1).sum(axis=1)
    spread = stats.norm.logpdf(grid[:, None], grid) + np.log(grid[1] - grid[0])
    each = special.logsumexp(given_level[:, None] + spread, axis=2)
    every = each.sum(axis=0) + stats.norm.logpdf(grid, 0, 3)
    exact = special.logsumexp(every) - special.logsumexp(every - each, axis=1)
    np.testing.assert_allclose(table["score"][:11], exact[:11], atol=0.08)
    assert table.index[table["unreliable"]].tolist() == ([] if binary else [11])


def test_fits_that_have_no_answer_are_refused():
    frame = simulate()
    with pytest.raises(ValueError, match="rows from adapt"):
        mtl.leave_one_task_out(fit(frame).adapt(frame[:3]))
    with pytest.raises(ValueError, match=r"Fit by EM\(\) or NUTS"):
        mtl.leave_one_task_out(fit(frame, engine=mtl.MAP()))
    with pytest.raises(ValueError, match="over='rows'"):
        mtl.leave_one_task_out(fit(frame, mtl.JointSparse(2, 1.0), engine=mtl.MAP()))
    with pytest.raises(TypeError, match="must be a Fit"):
        mtl.leave_one_task_out(mtl.Model(mtl.Noisy(), mtl.Gaussian()))
