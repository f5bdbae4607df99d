"""Running a function in stages, with the tasks last in memory, changes no result."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from mtl_ppl.kernels import linalg, logistic
from mtl_ppl.runtime import threads
from mtl_ppl.runtime.layout import TaskMinorLayout
from mtl_ppl.runtime.marks import PerTask, gradient_over_all, over_all, unmarked
from mtl_ppl.runtime.processes import ProcessGroup
from mtl_ppl.runtime.sweep import BlockRunner

pytestmark = pytest.mark.usefixtures("x64")
SIZE = 7


def sweep_of(edges, dtype="float64", lengths=(SIZE,), **settings):
    return BlockRunner(edges, SIZE, TaskMinorLayout(lengths, np.dtype(dtype)), **settings)


def present(sweep):
    counts = np.diff(sweep.edges)
    return sweep.hold(lambda block: 1.0 * (np.arange(SIZE) < counts[block])[None])


def standardised(_, mask, x, point):
    """Three rounds of totals, with a gradient that passes through them."""

    def z_scores(point):
        count, moved = over_all(mask.sum()), x * point
        deviations = moved - over_all((mask[..., None] * moved).sum(axis=1)) / count
        spread = over_all((mask[..., None] * deviations**2).sum(axis=1)) / count
        return deviations / jnp.sqrt(spread + 1)

    def objective(point):
        return over_all((mask[..., None] * jnp.sin(z_scores(point))).sum()) + (point**3).sum()

    return PerTask(z_scores(point)), objective(point), gradient_over_all(objective, point)


@given(st.lists(st.integers(1, SIZE), min_size=1, max_size=11))
def test_any_cut_gives_the_function_of_all_tasks(sizes):
    x, point = np.random.default_rng(0).normal(size=(1, sum(sizes), 3)), np.array([0.5, 1.0, -2.0])
    sweep = sweep_of(np.cumsum([0, *sizes]))
    z_scores, value, slope = sweep.run(standardised, None, present(sweep), PerTask(x), point)

    def twin(point):
        scores = (x * point - (x * point).mean(axis=1)) / np.sqrt((x * point).var(axis=1) + 1)
        return scores, np.sin(scores).sum() + (point**3).sum()

    steps = 1e-6 * np.eye(3)
    assert_allclose(z_scores, twin(point)[0], atol=1e-12)
    assert value == pytest.approx(twin(point)[1], abs=1e-11)
    differences = [(twin(point + h)[1] - twin(point - h)[1]) / 2e-6 for h in steps]
    assert_allclose(slope, differences, atol=1e-6)


def assorted(_, a, b, m):
    """Every rewriting rule, and operations that have none. Nothing is cut here."""
    wide = jnp.tile(a, (1, 1, 4, 4))
    return PerTask(
        [
            a @ b + a.mT @ m - m @ b,
            wide @ jnp.tile(m, (4, 4)),
            wide @ jnp.tile(m[0], 4),
            jnp.pad(a[:, :, ::2], ((0, 0), (0, 0), (1, 2), (0, 1)), constant_values=2.0),
            jnp.concatenate([a, b], axis=3).reshape(2, SIZE, -1),
            a.reshape(-1, 3).cumsum(axis=0).reshape(a.shape),
            jnp.where(a > 0, a, -jnp.inf).max(axis=2) + a.min(axis=(0, 3))[None],
            a + jnp.einsum("ckfg,ckfh->gh", a, b) + a.sum(axis=(1, 2))[:, None, None],
            a + jnp.einsum("ckfg,ckfh->cgh", wide, wide)[:, None, :3, :3],
            jnp.einsum("ckf,clf->ckl", a[..., 0], b[..., 1]) @ a[..., 2],
            jnp.linalg.inv(a @ a.mT + np.eye(3)),
            jax.lax.scan(lambda total, x: (total + x, total), 0 * a[0], a)[1],
            (a > b).sum(axis=3),
        ]
    )


@pytest.mark.parametrize("lengths", [(), (SIZE,), (3,), (2, 3, SIZE)], ids=str)
@pytest.mark.parametrize(("dtype", "error"), [("float64", 1e-12), ("float32", 1e-4)])
def test_the_layout_changes_no_result(lengths, dtype, error):
    rng = np.random.default_rng(1)
    (a, b), m = rng.normal(size=(2, 2, SIZE, 3, 3)), rng.normal(size=(3, 3))
    results = sweep_of([0, SIZE], dtype, lengths).run(assorted, None, PerTask(a), PerTask(b), m)
    expected = unmarked(jax.jit(assorted)(None, a, b, m))
    for ours, theirs in zip(results, expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert_allclose(ours, theirs, rtol=error, atol=error)
    assert (np.abs(results[0] - expected[0]).max() > 1e-9) == (dtype == "float32")


def test_a_sum_that_is_not_marked_is_refused():
    with pytest.raises(RuntimeError, match="without calling over_all"):
        sweep_of([0, 5, 9]).run(lambda _, x: x.sum(), None, PerTask(np.ones((1, 9))))


def test_a_mark_inside_a_loop_is_refused_for_several_processes():
    def looped(_, x):
        return PerTask(jax.lax.fori_loop(0, 3, lambda _, x: x / over_all(x.sum()), x))

    with pytest.raises(ValueError, match="inside a loop"):
        sweep_of([0, 5, 9], processes=ProcessGroup(size=2)).run(
            looped, None, PerTask(np.ones((1, 9)))
        )


def test_the_number_of_cores_changes_no_bit(monkeypatch):
    x = np.random.default_rng(2).normal(size=(1, 140, 3))
    sweep = sweep_of(range(0, 141, 7))
    results = []
    for cores in (1, 3):
        monkeypatch.setattr(threads, "num_threads", lambda cores=cores: cores)
        results.append(sweep.run(standardised, None, present(sweep), PerTask(x), np.ones(3)))
    jax.tree.map(assert_array_equal, *results)


def test_pieces_run_at_the_same_time_and_pass_errors_on(monkeypatch):
    monkeypatch.setattr(threads, "num_threads", lambda: 2)
    meeting = threading.Barrier(2, timeout=30)
    assert sorted(threads.in_threads(lambda _: meeting.wait(), "ab")) == [0, 1]
    with pytest.raises(ZeroDivisionError):
        threads.in_threads(lambda x: 1 / x, [3, 2, 0, 1])


@pytest.mark.parametrize("size", [5, 12])
def test_inverses_along_the_tasks_are_as_exact_as_lapack(size):
    rng = np.random.default_rng(3)
    roots = rng.normal(size=(1, SIZE, size, size)) * np.geomspace(1e-3, 1e6, size)[:, None]
    matrices = np.eye(size) + roots @ roots.mT

    def invert(_, matrices):
        return PerTask([part[None] for part in linalg.invert(matrices[0])])

    inverse, log_det = sweep_of([0, SIZE]).run(invert, None, PerTask(matrices))
    scale = np.sqrt(np.diagonal(inverse, axis1=2, axis2=3))
    gap = (inverse - np.linalg.inv(matrices)) / scale[..., None] / scale[..., None, :]
    assert np.abs(gap).max() < 1e-9
    assert_allclose(log_det, np.linalg.slogdet(matrices)[1], rtol=1e-11)


def test_the_series_of_the_logarithm_is_exact_to_rounding():
    values = np.append(np.geomspace(1e-300, 1, 200), np.linspace(0, 1, 200))
    assert_allclose(logistic._log1p(values), np.log1p(values), rtol=1e-15)
