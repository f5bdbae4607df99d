"""Pareto smoothing, against ArviZ's."""

import arviz
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

from mtl_ppl.evaluation.validation.leave_out import _pareto_smoothed_loo
from mtl_ppl.kernels.pareto import smooth
from mtl_ppl.results.labelled import to_arviz

# ArviZ's generations round the tail's size, 3 √draws, in opposite ways. Here it is whole.
LOG_EVIDENCE = -3 - np.random.default_rng(0).normal(size=(900, 4)) ** 2 * [0.01, 0.2, 0.5, 5]


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_scores_and_shapes_are_those_of_arviz():
    group = xr.Dataset({"y": (("chain", "draw", "task"), LOG_EVIDENCE[None])})
    loo = arviz.loo(to_arviz({"log_likelihood": group}), pointwise=True, reff=1.0)
    scores, k = _pareto_smoothed_loo(LOG_EVIDENCE)
    assert_allclose(scores, loo.loo_i if arviz.__version__ < "1" else loo.elpd_i, atol=1e-6)
    assert_allclose(k, loo.pareto_k, atol=1e-6)


@pytest.mark.parametrize("rounding", [0.0, 1e-15])
def test_a_constant_evidence_is_its_own_score(rounding):
    scores, k = _pareto_smoothed_loo(2 + rounding * LOG_EVIDENCE)
    assert_allclose(scores, 2)
    assert not k.any()


@pytest.mark.parametrize("odd", [np.inf, np.nan, 1e4])
def test_a_tail_that_cannot_be_estimated_has_an_infinite_shape(odd):
    assert smooth(np.append(LOG_EVIDENCE[:, 1], odd)).k == np.inf
    assert smooth(LOG_EVIDENCE[:10, 1]).k == np.inf
