"""Fisher scoring, against a dense information matrix and against EM alone."""

import examples
import numpy as np
import pytest
from numpy.testing import assert_allclose

import mtl_ppl as mtl
from mtl_ppl.engines.em import run, scoring
from mtl_ppl.kernels.linalg import paired_sums

SIZES = np.random.default_rng(0).integers(1, 25, 400)
FRAME = examples.simulate(sizes=SIZES)
ML, REML = mtl.EM(hyperprior=False), mtl.EM(hyperprior=False, reml=True)


def by_em_alone(frame, engine, **settings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run, "scored_part", lambda *_: None)
        return examples.fit(frame, engine=engine, **settings)


def assert_same_optimum(ours, theirs):
    assert ours.converged
    assert np.diff(ours.history).min() >= 0
    assert ours.log_evidence == pytest.approx(theirs.log_evidence, abs=1e-6)
    assert_allclose(ours.shared["covariance"], theirs.shared["covariance"], rtol=1e-3, atol=1e-4)
    assert_allclose(ours.shared["noise_sd"], theirs.shared["noise_sd"], rtol=1e-5)


@pytest.mark.usefixtures("x64")
def test_the_curvature_is_the_expected_information_of_the_rows():
    """It is tr(V⁻¹ A V⁻¹ B) for the changes A and B in the covariance V of each task's rows."""
    rng = np.random.default_rng(0)
    loadings = [rng.normal(size=(rows, 3)) for rows in (1, 2, 4, 7)]  # X L, with unit noise
    moves = [np.outer(*np.eye(3)[[i, j]]) for i, j in zip(*np.tril_indices(3), strict=True)]
    expected = 0
    for own in loadings:
        changes = [own @ (move + move.T) / 2 @ own.T for move in moves] + [np.eye(len(own))]
        solved = np.linalg.solve(own @ own.T + np.eye(len(own)), np.array(changes))
        expected += np.einsum("aij,bji->ab", solved, solved)
    R = np.array([np.eye(3) - np.linalg.inv(np.eye(3) + own.T @ own) for own in loadings])
    information = scoring.Information(np.zeros((3, 3)), 0, paired_sums(R, R), R.sum(axis=0), 4, 14)
    assert_allclose(information.curvature(), expected, atol=1e-12)


@pytest.mark.parametrize("engine", [ML, pytest.param(REML, marks=pytest.mark.slow)])
def test_scoring_finds_ems_optimum_in_fewer_steps(engine):
    ours, theirs = examples.fit(FRAME, engine=engine), by_em_alone(FRAME, engine)
    assert_same_optimum(ours, theirs)
    assert len(ours.history) < 0.8 * len(theirs.history)


def changed(name):
    rng = np.random.default_rng(1)
    noise, level = rng.normal(size=len(FRAME)), rng.normal(size=len(SIZES))[FRAME["g"]]
    return {
        "no variation": FRAME.assign(y=FRAME["x1"] + noise),
        "a singular covariance": FRAME.assign(y=level * (1 + FRAME["x1"]) + noise),
        "heavy tails": FRAME.assign(y=FRAME["y"] + 3 * rng.standard_t(2, len(FRAME))),
    }[name]


@pytest.mark.parametrize("name", ["no variation", "a singular covariance", "heavy tails"])
def test_em_takes_over_where_scoring_is_in_doubt(name):
    ours, theirs = examples.fit(changed(name), engine=ML), by_em_alone(changed(name), ML)
    assert ours.converged
    assert np.diff(ours.history).min() >= 0
    assert ours.log_evidence > theirs.log_evidence - 1e-5


def test_the_step_limit_counts_both_kinds_of_step():
    with pytest.warns(UserWarning, match="step limit"):
        fit = examples.fit(FRAME, engine=mtl.EM(hyperprior=False, max_steps=2))
    assert len(fit.history) == 3
