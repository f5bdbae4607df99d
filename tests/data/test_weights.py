"""Reading weights and counts. Nothing here fits a model."""

import examples
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import mtl_ppl as mtl
from mtl_ppl.binding import coded_response
from mtl_ppl.data.tasks import data_of

FRAME = examples.simulate()
THREE_MEANINGS = "frequency.*precision.*sampling"


def from_formula(frame=FRAME, **arguments):
    return mtl.Tasks.from_formula(examples.FORMULA, frame, **arguments)


def from_arrays(frame=FRAME, **arguments):
    return mtl.Tasks(frame[["x1", "x2"]], frame["y"], frame["g"], **arguments)


@pytest.mark.parametrize("build", [from_formula, from_arrays])
@pytest.mark.parametrize("weights", [0.5, 1e-12, 21, np.linspace(500, 1500, 140).round()])
def test_weights_that_may_not_be_frequencies_need_a_type(build, weights):
    with pytest.raises(ValueError, match=THREE_MEANINGS):
        build(weights=weights)
    for weight_type in ("precision", "sampling"):
        assert build(weights=weights, weight_type=weight_type).num_rows == 140


def test_large_frequencies_are_plain_unless_the_likelihood_is_continuous():
    counts = FRAME.assign(y=FRAME["y"].abs().round())
    table = data_of(from_formula(counts, weights=1000)).table
    assert_array_equal(coded_response(mtl.Poisson(), table)[0], counts["y"])
    with pytest.raises(ValueError, match=THREE_MEANINGS):
        coded_response(mtl.Gaussian(), table)


@pytest.mark.parametrize("weights", [20, np.arange(140) % 3, (0.1 + 0.2) * 10])
def test_small_whole_weights_are_frequencies(weights):
    plain = data_of(from_formula(weights=weights)).table
    stated = data_of(from_formula(weights=weights, weight_type="frequency")).table
    assert_array_equal(plain.weights, stated.weights)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weight_type": "sampling"}, "needs weights="),
        ({"weights": 2, "weight_type": "survey"}, "weight_type must be one of"),
        ({"weights": -1.0, "weight_type": "precision"}, "must not be negative"),
        ({"weights": np.inf, "weight_type": "precision"}, "(?i)infinit"),
        ({"weights": 2, "weight_type": "precision", "trials": 3}, "cannot have both"),
    ],
)
@pytest.mark.parametrize("build", [from_formula, from_arrays])
def test_wrong_uses_of_weight_type_are_refused(build, arguments, message):
    with pytest.raises(ValueError, match=message):
        build(**arguments)


@examples.each("likelihood", [mtl.Bernoulli(), mtl.Binomial(), mtl.Poisson(), mtl.Ordinal()])
def test_precision_weights_need_a_noise_variance(likelihood):
    tasks = from_formula(FRAME.assign(y=FRAME.index % 2), weights=2, weight_type="precision")
    with pytest.raises(ValueError, match=r"need Gaussian\(\)"):
        mtl.Model(mtl.Noisy(), likelihood).fit(tasks)


@given(st.integers(0, 2**32 - 1), st.floats(-200, 200))
def test_sampling_weights_keep_their_ratios_and_add_up_to_each_tasks_effective_size(seed, power):
    weights = np.random.default_rng(seed).lognormal(size=140)
    table = data_of(from_arrays(weights=weights * 10**power, weight_type="sampling")).table
    whole = table.weights * table.task_weights[table.task]
    assert_allclose(whole / whole[0], weights / weights[0])
    effective = pd.Series(weights).groupby(FRAME["g"]).agg(lambda w: w.sum() ** 2 / (w**2).sum())
    assert_allclose(np.bincount(table.task, table.weights), effective)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_counts_that_are_whole_to_rounding_are_whole(dtype):
    rng = np.random.default_rng(0)
    n = rng.integers(5, 3000, 140)
    successes = rng.binomial(n, rng.uniform(size=140) ** 0.3)
    frame = FRAME.assign(n=n, p=(successes / n).astype(dtype))
    assert (frame["p"] * n != successes).any()
    for tasks in (
        mtl.Tasks.from_formula("cbind(p * n, (1 - p) * n) ~ x1 + (1 | g)", frame),
        mtl.Tasks.from_formula("I(p * n) ~ x1 + (1 | g)", frame, trials=n * (0.1 + 0.2) / 0.3),
        from_arrays(frame.assign(y=frame["p"] * n), trials=n * (0.1 + 0.2) / 0.3),
    ):
        table = data_of(tasks).table
        assert_array_equal(coded_response(mtl.Binomial(), table)[0], successes)
        assert_array_equal(table.trials, n)


@pytest.mark.parametrize("value", [12.99, 0.01, 1e6 + 0.5, -1.0])
def test_other_numbers_are_not_counts(value):
    table = data_of(from_arrays(FRAME.assign(y=np.append(np.arange(139.0), value)))).table
    with pytest.raises(ValueError, match="must be counts"):
        coded_response(mtl.Poisson(), table)
