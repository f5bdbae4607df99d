"""The centres and scales of columns."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import mtl_ppl as mtl
from mtl_ppl.binding import joint_of
from mtl_ppl.data.scales import centre_and_scale, quantile
from mtl_ppl.runtime.processes import ProcessGroup

RNG = np.random.default_rng(0)
NORMAL = RNG.normal(3, 2, 600)


def measured(column, weights=None, centred=True):
    weights = np.ones(len(column)) if weights is None else weights
    return np.ravel(centre_and_scale(column[:, None], weights, centred))


def units_of(X):
    tasks = mtl.Tasks(X, np.arange(X.shape[0]) % 7, np.arange(X.shape[0]) % 3)
    model = mtl.Model(mtl.Noisy("diagonal"), mtl.Gaussian())
    return joint_of(model, tasks, None).units


@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
def test_the_quantile_is_numpys(share):
    values, weights = RNG.standard_cauchy(501).round(1), RNG.uniform(0, 2, 501)
    expected = np.quantile(values, share, weights=weights, method="inverted_cdf")
    assert quantile(values, weights, share, ProcessGroup()) == expected


@pytest.mark.parametrize("column", [NORMAL, RNG.exponential(size=600), RNG.poisson(0.5, 600) * 1.0])
def test_an_ordinary_column_has_its_mean_and_sd(column):
    assert_allclose(measured(column), [column.mean(), column.std()])
    assert_allclose(measured(column, centred=False), [0, np.sqrt(np.mean(column**2))])


@pytest.mark.parametrize("far", [[9999], [-1e12], [9999, 999, -9999], [9999] * 40])
@pytest.mark.parametrize("centred", [True, False])
def test_far_values_do_not_decide(far, centred):
    expected = measured(NORMAL, centred=centred)
    assert_allclose(measured(np.r_[far, NORMAL], centred=centred), expected, rtol=1e-3)


def test_a_skewed_column_keeps_most_of_its_sd():
    column = RNG.lognormal(size=5000)
    assert 0.75 < measured(column)[1] / column.std() <= 1


def test_a_rare_value_is_not_inflated():
    dummy = (np.arange(600) < 3) * 1.0
    assert_allclose(measured(dummy), [0.005, 1])
    assert measured(dummy * np.r_[9.0, 10, 11, np.zeros(597)])[1] == pytest.approx(10, rel=0.05)


def test_frequencies_count_as_repeated_rows():
    column, counts = np.r_[40, 90, NORMAL[:60]], RNG.integers(0, 4, 62)
    counts[:2] = 1
    assert_allclose(measured(column, counts * 1.0), measured(np.repeat(column, counts)))


@pytest.mark.parametrize("width", [5, 150])
def test_storage_does_not_matter(width):
    X = RNG.uniform(0.1, 0.3, (200, width)) * (RNG.random((200, width)) < 0.1)
    X[:, 0] = RNG.normal(2000, 5, 200)
    dense, stored = units_of(X), units_of(sparse.csr_array(X))
    assert_allclose(dense.coefficients.gain, stored.coefficients.gain)
    assert_allclose(dense.coefficients.centre, stored.coefficients.centre)
    assert dense.slope == pytest.approx(stored.slope)


def test_many_columns_of_mostly_zeros_keep_their_zeros_and_their_ratios():
    X = RNG.uniform(0.1, 0.3, (200, 150)) * (RNG.random((200, 150)) < 0.1)
    X[:, 0] /= 1000
    X[:, 1:3] = 0
    X[:5, 1], X[0, 2] = [1e-9, 0.2, 0.2, 0.2, 0.2], 1e-4  # small by chance
    units = units_of(sparse.csr_array(X))
    gain = units.coefficients.gain
    assert np.ptp(gain[2:]) == 0
    assert gain[1] / gain[2] == pytest.approx(1000, rel=0.2)
    standard = units.standard_design(sparse.csr_array(np.c_[np.ones(200), X]))
    assert_array_equal(standard[:, 1:].toarray() != 0, X != 0)
    assert units.slope == pytest.approx(((X * gain[1:]) ** 2).sum(axis=1).mean() ** -0.5)


def test_a_common_word_is_centred_and_keeps_its_weight():
    X = RNG.uniform(0.1, 0.3, (200, 150)) * (RNG.random((200, 150)) < [0.9, *[0.1] * 149])
    units = units_of(sparse.csr_array(X)).coefficients
    assert np.ptp(units.gain[1:]) == 0
    assert_allclose(units.centre[1:3], [X[:, 0].mean(), 0])
