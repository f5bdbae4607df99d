"""What `EM()`'s integral over the variances adds to tables, contrasts and draws."""

import examples
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mtl_ppl as mtl
from mtl_ppl.engines import gram_problem
from mtl_ppl.fit import state_of

pytestmark = [pytest.mark.integrates, pytest.mark.slow]


def both_sides(frame):
    return frame.assign(x1=frame.x1 + 1), frame


@pytest.mark.parametrize(
    "likelihood",
    [mtl.Gaussian(), pytest.param(mtl.Bernoulli(), marks=pytest.mark.exhaustive)],
)
def test_intervals_are_near_those_of_nuts(likelihood):
    frame = examples.simulate(likelihood)
    quick, full = (examples.fit(frame, None, likelihood, x) for x in (mtl.EM(), mtl.NUTS()))
    pairs = [[fit.summary() for fit in (quick, full)]]
    for at in ("task", "typical", "new"):
        pairs.append([fit.contrast(*both_sides(frame), at=at) for fit in (quick, full)])
    for ours, theirs in pairs:
        assert ours.index.equals(theirs.index)
        gap = (ours - theirs)[["lower", "upper"]].abs().max(axis=1)
        assert (gap < 0.2 * (theirs["upper"] - theirs["lower"])).all()


def test_draws_of_duplicated_tasks_have_the_spread_of_their_posterior():
    """Atoms must neither share their noise, nor move with the draws of the prior's scale."""
    frame = examples.simulate()
    fit = examples.fit(frame, mtl.Duplicated())
    assert_allclose(fit.draws(3000)["coef"].std("draw"), fit.coef_sd, rtol=0.2)
    # This is the sd under NUTS.
    assert_allclose(fit.contrast(*both_sides(frame))["sd"], 0.20, rtol=0.25)


def many_tasks(outlier):
    sizes = np.random.default_rng(0).geometric(0.25, 20_000) + 1
    frame = examples.simulate(sizes=sizes)
    return frame.assign(y=frame.y + outlier * frame.g.isin(np.flatnonzero(sizes == 2)[:2]))


@pytest.mark.exhaustive
def test_a_sample_of_many_tasks_gives_the_intervals_of_all(monkeypatch):
    frame = many_tasks(outlier=0)
    sampled = examples.fit(frame)
    assert state_of(sampled).posterior.quick_draws.value is not None
    monkeypatch.setattr(gram_problem, "FEWEST_SAMPLED", np.inf)
    assert_allclose(sampled.summary()["sd"], examples.fit(frame).summary()["sd"], rtol=0.06)


@pytest.mark.exhaustive
def test_no_sample_is_used_if_a_few_tasks_decide_a_variance():
    fit = examples.fit(many_tasks(outlier=1000))
    assert state_of(fit).posterior.quick_draws.value is None
