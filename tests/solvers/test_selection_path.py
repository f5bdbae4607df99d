"""The path is the fits at its strengths, and can be drawn."""

import matplotlib as mpl
import numpy as np
import pytest
from examples import LIKELIHOODS, each
from matplotlib.figure import Figure
from scipy import sparse
from test_joint_sparse import fit, simulate

import mtl_ppl as mtl


@each("likelihood", LIKELIHOODS)
@pytest.mark.parametrize(("p", "standardize"), [(1, True), (3, False), (np.inf, True)])
def test_each_point_is_the_fit_at_its_strength(likelihood, p, standardize):
    X, Y = simulate(likelihood, features=12)
    tasks = mtl.Tasks.from_multioutput(3 * X + 1, Y)
    path = mtl.selection_path(tasks, likelihood, p, num_strengths=7, standardize=standardize)
    assert path.coef.sizes == {"strength": 7, "task": 5, "feature": 13}
    for strength in path.strengths[:5]:
        own = fit(tasks, likelihood, p, strength, standardize=standardize).coef
        np.testing.assert_allclose(path.coef.sel(strength=strength), own, atol=1e-3)
        np.testing.assert_array_equal(path.norms.loc[strength] > 0, own.iloc[:, 1:].any())
    assert not path.norms.iloc[0].any()
    just_below = fit(tasks, likelihood, p, 0.99 * path.strengths[0], standardize=standardize)
    assert just_below.coef.iloc[:, 1:].any(axis=None)


def test_the_true_features_enter_first_and_the_path_ends_where_asked():
    tasks = mtl.Tasks.from_multioutput(*simulate())
    path = mtl.selection_path(tasks, mtl.Gaussian(), max_features=3)
    used = path.norms > 0
    assert np.flatnonzero(used.iloc[-1]).tolist() == [0, 1, 2]
    assert used.iloc[-2].sum() < 3
    assert "0 to 3 of 25 features selected" in repr(path)


def test_given_strengths_are_taken_largest_first():
    X, Y = simulate()
    tasks = mtl.Tasks.from_multioutput(X, Y, intercept=False)
    path = mtl.selection_path(tasks, mtl.Gaussian(), strengths=[1, 30, 5], standardize=False)
    assert path.strengths.tolist() == [30, 5, 1]
    np.testing.assert_allclose(path.norms, np.linalg.norm(path.coef, axis=1))


def test_the_plot_shows_names_as_typed():
    names = ["$x_{$", "_hidden", "<b>", *(f"noise {index}" for index in range(22))]
    tasks = mtl.Tasks.from_multioutput(*simulate(), features=names)
    path, before = mtl.selection_path(tasks, mtl.Gaussian(), num_strengths=12), dict(mpl.rcParams)
    ax = path.plot(Figure().subplots())
    ax.figure.draw_without_rendering()
    labels = [text.get_text() for text in ax.get_legend().get_texts()]
    assert set(labels[:3]) == set(names[:3])
    assert labels[-1] == "15 more"
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), path.norms[labels[0]])
    assert dict(mpl.rcParams) == before
    assert not mtl.selection_path(tasks, mtl.Gaussian(), num_strengths=1).plot(Figure().gca()).lines


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"strengths": 20}, "use num_strengths="),
        ({"strengths": [1, 0]}, "positive numbers"),
        ({"num_strengths": 0}, "num_strengths must be"),
        ({"max_features": 2.5}, "max_features must be"),
        ({"p": 0}, "p must be"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        mtl.selection_path(mtl.Tasks.from_multioutput(*simulate()), mtl.Gaussian(), **settings)


def test_a_path_too_large_to_hold_is_refused():
    Y = np.random.default_rng(0).normal(size=(10, 1000))
    tasks = mtl.Tasks.from_multioutput(sparse.eye_array(10, 50_000), Y)
    with pytest.raises(ValueError, match=r"40 GB.*num_strengths="):
        mtl.selection_path(tasks, mtl.Gaussian())
