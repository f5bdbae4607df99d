"""Comparing priors that read different covariates, or none."""

import custom_priors as own
import examples
import pytest
from grouped_priors import BATCHES, FIXED, FRAME, by_batch

import mtl_ppl as mtl
from mtl_ppl.data.tasks import data_of
from mtl_ppl.evaluation.validation.covariates import tasks_for_each

MODELS = {
    "batch": mtl.Model(by_batch, mtl.Gaussian(), FIXED),
    "size": mtl.Model(own.shifted_zoo, mtl.Gaussian()),
    "noisy": mtl.Model(mtl.Noisy(), mtl.Gaussian()),
    "heavy": mtl.Model(own.heavy_tailed, mtl.Gaussian()),
}


def tasks_with(covariates):
    return mtl.Tasks.from_formula(examples.FORMULA, FRAME, covariates=covariates)


def test_a_column_is_dropped_only_if_another_prior_reads_it():
    each = tasks_for_each(list(MODELS.values()), tasks_with(BATCHES.assign(unread="a")))
    frames = [data_of(tasks).context.covariates for tasks in each]
    assert [None if frame is None else list(frame) for frame in frames] == [
        ["batch", "size", "unread"],
        ["size", "unread"],
        None,
        None,
    ]


def test_covariates_that_no_prior_reads_are_refused():
    with pytest.raises(ValueError, match="never reads"):
        mtl.compare_models({name: MODELS[name] for name in ("heavy", "noisy")}, tasks_with(BATCHES))
    with pytest.raises(ValueError, match="never reads"):
        mtl.cross_validate(MODELS["noisy"], tasks_with(BATCHES))


@pytest.mark.slow
@pytest.mark.parametrize(("by", "over"), [("evidence", "rows"), ("likelihood", "tasks")])
def test_each_score_is_that_of_the_prior_alone(by, over):
    given = {"batch": BATCHES, "noisy": None}
    table = mtl.compare_models(
        {name: MODELS[name] for name in given}, tasks_with(BATCHES), 2, by, over
    )
    for name, covariates in given.items():
        alone = mtl.cross_validate(MODELS[name], tasks_with(covariates), 2, by, over)
        assert table.loc[name, "score"] == pytest.approx(alone["score"].mean())
