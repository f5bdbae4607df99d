"""A common factor with many levels: the results, the memory, and the limit on it."""

import tracemalloc
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from running import numbers, run
from scipy import linalg, stats

import mtl_ppl as mtl
from mtl_ppl.data.layout import lay_out
from mtl_ppl.data.tasks import data_of
from mtl_ppl.data.units import Units
from mtl_ppl.kernels.linalg import covariance_root
from mtl_ppl.kernels.rows import least_squares_gram
from mtl_ppl.posteriors.base import in_double
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.runtime.executable import Executable
from mtl_ppl.support import limits

ROWS, TASKS, LEVELS = 1500, 60, 300
FORMULA = "y ~ x + factor(h) + (x | g)"
SQUARE = 8 * (LEVELS + 2) ** 2  # the bytes in a matrix of terms by terms


def simulate(counts=False):
    rng = np.random.default_rng(0)
    g, h = rng.permutation(ROWS) % TASKS, np.arange(ROWS) % LEVELS
    x = rng.normal(1, 2, ROWS)
    coef = rng.normal([0, 0.2], [1, 0.3], (TASKS, 2))
    eta = coef[g, 0] + coef[g, 1] * x + rng.normal(0, 0.5, LEVELS)[h]
    y = rng.poisson(np.exp(1 + eta / 3)) if counts else rng.normal(eta)
    return pd.DataFrame({"y": y, "x": x, "g": g, "h": h})


@contextmanager
def numpy_peak():
    """Yield a function that returns the most bytes allocated so far, outside compiled code."""
    tracemalloc.start()
    try:
        yield lambda: tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@contextmanager
def compiled_peak():
    """Yield a function that returns the most bytes that any one compiled program has needed."""
    programs, original = {}, Executable.compile

    def record(self):
        program = original(self)
        programs[id(program)] = program
        return program

    def peak():
        analyses = [program.memory_analysis() for program in programs.values()]
        return max(x.temp_size_in_bytes + x.output_size_in_bytes for x in analyses)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Executable, "compile", record)
        yield peak


@pytest.fixture(scope="module")
def fitted():
    frame = simulate()
    tasks = mtl.Tasks.from_formula(FORMULA, frame)
    with compiled_peak() as peak:
        fit = mtl.Model(mtl.Noisy(), mtl.Gaussian()).fit(tasks, mtl.EM(hyperprior=False))
    return frame, fit, peak()


def dense_design(frame):
    """Return the columns of [mean, common, each task's deviation], as in Henderson's equations."""
    varying = np.c_[np.ones(len(frame)), frame.x]
    by_task = np.eye(TASKS)[frame.g][:, :, None] * varying[:, None]
    return np.c_[varying, np.eye(LEVELS)[frame.h][:, 1:], by_task.reshape(len(frame), -1)]


def test_estimates_and_intervals_solve_the_mixed_model_equations(fitted):
    frame, fit, _ = fitted
    design, fixed = dense_design(frame), LEVELS + 1
    noise = fit.shared["noise_sd"].item() ** 2
    of_task = np.linalg.inv(fit.shared["covariance"].values)
    prior = linalg.block_diag(np.zeros((fixed, fixed)), *[of_task] * TASKS)
    cov = np.linalg.inv(prior + design.T @ design / noise)
    mean = cov @ design.T @ frame.y.to_numpy() / noise

    def sd_of(rows):
        return np.sqrt(((rows @ cov) * rows).sum(axis=1))

    assert_allclose(fit.population["mean"], mean[:fixed], atol=1e-8)
    assert_allclose(fit.population["sd"], np.sqrt(np.diag(cov))[:fixed], rtol=1e-8)
    to_coef = np.eye(2 * TASKS, len(mean), fixed) + np.tile(np.eye(2, len(mean)), (TASKS, 1))
    assert_allclose(fit.coef.to_numpy().ravel(), to_coef @ mean, atol=1e-8)
    assert_allclose(fit.coef_sd.to_numpy().ravel(), sd_of(to_coef), rtol=1e-8)
    half_width = stats.norm.ppf(0.95) * np.sqrt(sd_of(design) ** 2 + noise)
    expected = (design @ mean)[:, None] + half_width[:, None] * [-1, 0, 1]
    assert_allclose(np.asarray(fit.predict_interval(frame, level=0.9)), expected, atol=1e-6)


def test_no_compiled_program_holds_a_matrix_of_terms_for_each_task(fitted):
    _, _, peak = fitted
    assert SQUARE < peak < 12 * SQUARE


@pytest.mark.slow
def test_counts_need_no_matrix_of_terms_for_each_row_or_cluster():
    tasks = mtl.Tasks.from_formula(FORMULA, simulate(counts=True))
    with compiled_peak() as peak, pytest.warns(UserWarning, match="did not converge"):
        fit = mtl.Model(mtl.Clusters(4), mtl.Poisson()).fit(tasks, mtl.EM(max_steps=1))
    design = 8 * ROWS * (LEVELS + 2)
    # The common terms' uncertainty takes one more array of that size for each of the four clusters.
    assert design < peak() < (6 + 4) * design

    # The iteration that infers a new task does not carry a matrix of terms by terms.
    new = simulate(counts=True)[:8].assign(g=-1)
    fit.adapt(new)
    with numpy_peak() as peak:
        fit.adapt(new)
        assert peak() < 6 * SQUARE


def test_prediction_on_many_rows_makes_no_dense_design(fitted):
    frame, fit, _ = fitted
    many = pd.concat([frame] * 60)
    with numpy_peak() as peak:
        predictions = fit.predict(many)
        assert peak() < 8 * len(many) * LEVELS / 2
    assert_allclose(predictions, np.tile(fit.predict(frame), 60))


@pytest.mark.parametrize("compiled", [False, True])
def test_chunks_take_little_more_than_the_design(compiled):
    rng = np.random.default_rng(0)
    x, y, z = rng.normal(size=4000), rng.normal(size=4000), rng.normal(size=(4000, 500))
    table = data_of(mtl.Tasks(x, y, rng.integers(20, size=4000), common=z)).table
    with numpy_peak() as peak:
        rows = lay_out(table, y, Units.identity(502), compiled, num_common=500)
        assert peak() < 1.5 * z.nbytes
    columns = np.c_[np.ones(4000), x, z, y]
    assert_allclose(least_squares_gram(rows, rows.y, 20, 2).total, columns.T @ columns, atol=1e-9)


@pytest.mark.parametrize("rank", [120, 117])
def test_the_root_of_a_large_precision_even_if_it_is_singular(rank):
    factor = np.random.default_rng(0).normal(size=(120, rank))
    precision = factor @ factor.T
    root = in_double(jit(covariance_root), precision)
    # Along the columns of the factor the variance is 1, however large it is in other directions.
    whitened = factor.T @ root
    assert_allclose(whitened @ whitened.T, np.eye(rank), atol=1e-6)
    assert np.abs(root).max() < 1e6


@pytest.mark.parametrize("engine", [mtl.EM(), mtl.MAP(), mtl.SVI(), mtl.NUTS()], ids=str)
def test_too_many_common_terms_are_refused_before_their_matrix_is_made(engine):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 20))
    tasks = mtl.Tasks(x, y, np.arange(20) % 5, common=rng.normal(size=(20, 15_000)))
    message = r"15,000 common terms would need about \d\d GB.*Merge the rare levels"
    with numpy_peak() as peak:
        with pytest.raises(ValueError, match=message):
            mtl.Model(mtl.Noisy(), mtl.Gaussian()).fit(tasks, engine)
        assert peak() < 8 * 15_000**2 / 20


def test_the_rows_count_toward_the_limit(monkeypatch):
    x, y, z = np.random.default_rng(0).normal(size=(3, 100_000))
    tasks = mtl.Tasks(x, y, np.arange(len(y)) % 5, common=z)
    monkeypatch.setattr(limits, "MEMORY_LIMIT_GB", 0.005)
    with pytest.raises(ValueError, match=r"to 100,000 rows would need.*copies of the rows"):
        mtl.Model(mtl.Noisy(), mtl.Gaussian()).fit(tasks)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_estimate_is_within_a_factor_of_two_of_the_peak():
    _, estimate, peak, _ = numbers(run("inference/peak_memory.py", "survey"), "survey")
    assert peak / 2 < estimate < 2 * peak
