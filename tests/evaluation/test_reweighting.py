"""Leaving a task out of a sampled fit gives the same scores under any ArviZ."""

import arviz
import numpy as np
import pandas as pd
import pytest

import mtl_ppl as mtl


@pytest.mark.slow
def test_a_task_with_no_trials_scores_zero_under_any_settings():
    task = np.arange(12).repeat(5)
    trials = np.where(task == 3, 0, 8)
    y = np.random.default_rng(0).binomial(trials, 0.2 + task / 20)
    tasks = mtl.Tasks(np.ones((60, 1)), y, task, trials=trials, intercept=False)
    model = mtl.Model(mtl.Noisy(), mtl.Binomial(), {"covariance": [[0.5]]})
    fit = model.fit(tasks, mtl.NUTS(chains=2, warmup=200), progress=False)
    table = mtl.leave_one_task_out(fit)
    assert abs(table.at[3, "score"]) < 1e-6
    assert not table["unreliable"].any()
    assert (table["score"].drop(3) < -4).all()
    settings = {"stats.ic_scale": "deviance"} if arviz.__version__ < "1" else {}
    with arviz.rc_context(settings | {"stats.ic_pointwise": False}):
        pd.testing.assert_frame_equal(mtl.leave_one_task_out(fit), table)
