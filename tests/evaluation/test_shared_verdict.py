"""The verdict of `compare_posteriors` on the shared quantities, a user's own sites included."""

import examples
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from grouped_priors import BATCHES, FIXED, FRAME, by_batch
from numpy.testing import assert_allclose
from scipy import stats

import mtl_ppl as mtl
from mtl_ppl.evaluation.comparison.shared_finding import Judged, SharedFinding, robust_summary


def judge(a, b):
    return SharedFinding.of([Judged(["s"], robust_summary(a[:, None]), robust_summary(b[:, None]))])


def test_the_summary_is_that_of_a_normal():
    median, sd, error = robust_summary(np.random.default_rng(0).normal(3, 2, (2500, 400)))
    assert_allclose([median.mean(), sd.mean()], [3, 2], rtol=0.01)
    assert error.mean() == pytest.approx(median.std(), rel=0.1)


def test_skewed_quantities_are_judged_by_their_quantiles():
    posterior = stats.invgamma(1.5)  # it has no variance
    a, b = posterior.rvs((2, 4000), random_state=0)
    sd = np.ptp(posterior.interval(0.9)) / np.ptp(stats.norm.interval(0.9))
    assert judge(a, b).agrees
    assert judge(a + 0.3 * sd, b).agrees
    assert judge(a + 0.8 * sd, b).shifted
    assert judge(np.median(a) + (a - np.median(a)) / 3, b).resized == ["s"]


def test_points_are_judged_by_the_other_fit_or_by_their_size():
    point, spread = np.ones(1000), np.random.default_rng(0).normal(1, 1, 1000)
    for a, b in [(point, spread), (spread, point), (1.05 * point, point), (0 * point, 0 * point)]:
        assert judge(a, b).agrees
    for a, b in [(point + 1, spread), (spread, point + 1), (1.2 * point, point)]:
        assert not judge(a, b).agrees


def words(comparison):
    return " ".join(comparison.verdict.split())


def test_levels_are_matched_by_label():
    backwards = BATCHES.astype({"batch": pd.CategoricalDtype(["b", "a", "10", "02"])})
    a, b = (examples.fit(FRAME, by_batch, priors=FIXED, covariates=x) for x in (BATCHES, backwards))
    result = mtl.compare_posteriors(a, b)
    assert result.agrees
    expected = a.shared["effect"].sel(batch="10", feature="x1").item()
    assert_allclose(list(result.shared.loc["effect[10, x1]", ["mean_a", "mean_b"]]), expected)


def with_bystanders(space):
    """These sites move no coefficient, so only the shared quantities can tell two fits apart."""
    numpyro.sample("batch_sd", dist.LogNormal())
    numpyro.sample("correlation", dist.LKJCholesky(space.num_features))
    numpyro.sample("basis", dist.Normal().expand([space.num_features, 2]).to_event(2))
    return dist.Normal(space.location, space.scale).to_event(1)


BYSTANDERS = {"batch_sd": 1.3, "correlation": np.eye(3), "basis": np.arange(6.0).reshape(3, 2)}
TURN = np.array([[0.6, 0.8], [0.8, -0.6]])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changed", "named"),
    [
        ({"batch_sd": 4.8}, "batch_sd (4.8 in a, 1.3 in b)"),
        ({"correlation": [[1, 0, 0], [0.6, 0.8, 0], [0, 0, 1]]}, "correlation[x1, Intercept] (0.6"),
        ({"basis": 2 * BYSTANDERS["basis"]}, "the size of basis"),
        ({"basis": BYSTANDERS["basis"] @ TURN}, None),
    ],
)
def test_a_users_site_decides_the_verdict(changed, named):
    a, b = (examples.fit(FRAME, with_bystanders, priors=BYSTANDERS | x) for x in (changed, {}))
    result = mtl.compare_posteriors(a, b)
    assert_allclose(result.table["shift"], 0, atol=1e-6)
    assert result.agrees == (named is None)
    assert (named or "no median is far apart") in words(result)
    assert words(result).startswith(f"The posteriors {'differ' if named else 'agree'}.")
