"""An offset that is not on the link's scale is refused before any fitting."""

import examples
import numpy as np
import pytest
from scipy import special

import mtl_ppl as mtl
from mtl_ppl.binding import bind

COUNTS = [mtl.Poisson(), mtl.NegativeBinomial()]


def exposed(low, high):
    frame, rng = examples.simulate(), np.random.default_rng(0)
    frame["n"] = rng.integers(low, high + 1, len(frame)).astype(float)
    frame["y"] = rng.poisson(frame.n.abs() * special.expit(frame.x1))
    return frame


def bound(frame, likelihood, offset, formula="y ~ x1 + (1 | g)"):
    tasks = mtl.Tasks.from_formula(f"{formula} + offset({offset})", frame)
    return bind(mtl.Model(mtl.Noisy(), likelihood), tasks)


@examples.each("likelihood", COUNTS)
@pytest.mark.parametrize("span", [(1, 40), (0, 500), (100, 10**6), (200, 300), (1000, 1000)])
def test_an_exposure_without_its_log_is_refused_and_the_advice_works(likelihood, span):
    frame = exposed(*span)
    tasks = mtl.Tasks.from_formula("y ~ x1 + offset(n) + (1 | g)", frame)
    with pytest.raises(ValueError, match=r"on the log scale.*offset\(log\(n\)\)") as caught:
        mtl.Model(mtl.Noisy(), likelihood).fit(tasks)
    assert "priors=" not in str(caught.value)
    bound(frame[frame.n > 0], likelihood, "log(n)")


def test_small_exposures_without_their_log_warn():
    with pytest.warns(UserWarning, match="its logarithm fits the counts far better"):
        bound(exposed(1, 12), mtl.Poisson(), "n")


def test_unusual_offsets_that_are_on_the_log_scale_pass():
    frame = exposed(1, 12)
    frame["y"] = np.random.default_rng(0).poisson(np.exp(frame.n - 4))
    bound(frame, mtl.Poisson(), "n")
    frame["tiny"] = np.where(frame.y == 0, -2000, frame.n)
    bound(frame, mtl.Poisson(), "tiny")
    bound(exposed(1, 500), mtl.Poisson(), "2 * n", "y ~ n + (1 | g)")


def test_trials_given_as_an_offset_are_refused():
    frame = exposed(1, 500).assign(y=examples.simulate(mtl.Bernoulli()).y)
    with pytest.raises(ValueError, match=r"log odds.*trials="):
        bound(frame, mtl.Bernoulli(), "n")
    bound(frame, mtl.Bernoulli(), "log(n)")
