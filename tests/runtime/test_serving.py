"""Threads, forks, the bound on compiled code, and the user's settings of JAX."""

import gc
import os
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import examples
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from running import run

import mtl_ppl as mtl
from mtl_ppl.runtime import cache
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.runtime.in_numpy import in_numpy
from mtl_ppl.runtime.tracing import tracing, without_validation
from mtl_ppl.support.concurrency import Lock, cached_property

HERE = Path(__file__).parent
FRAME = examples.simulate()
# Only a call that would otherwise wait for ever takes this long.
PATIENCE = 120

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="There is no fork here.")


@contextmanager
def held_by_another_thread(context):
    entered, done = threading.Event(), threading.Event()

    def hold():
        with context:
            entered.set()
            done.wait(PATIENCE)

    with ThreadPoolExecutor(1) as pool:
        holder = pool.submit(hold)
        entered.wait()
        try:
            yield
            assert not holder.done(), "The call waited for the other thread."
        finally:
            done.set()


def run_script(name, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(HERE.parent), prepend=os.pathsep)
    return run(HERE / name)


@pytest.mark.slow
def test_cold_threads_give_the_serial_results(monkeypatch):
    assert "1600 calls agree" in run_script("mixed_calls.py", monkeypatch)


@pytest.mark.slow
@needs_fork
def test_a_server_can_load_and_fork_and_nothing_hangs(monkeypatch):
    run_script("forking.py", monkeypatch)


def test_compiled_calls_return_while_another_thread_traces():
    def work():
        rows = FRAME[:8].assign(g=100)
        fit = examples.fit(FRAME)
        return fit.adapt(rows).predict(rows), fit.predict(rows, new_tasks="prior")

    expected = work()
    with held_by_another_thread(tracing()):
        assert_array_equal(work(), expected)


def test_compiling_does_not_wait_for_another_threads_trace():
    executable = jit(jnp.cumsum).executable(np.arange(3))
    with held_by_another_thread(tracing()):
        assert executable(np.arange(3)).tolist() == [0, 1, 3]


def test_threads_trace_one_at_a_time_and_each_shape_once():
    traced, start = [], threading.Barrier(4)

    @jit
    def double(x):
        with numpyro.handlers.block():
            threading.Event().wait(0.02)  # which gives the other threads time to enter
            traced.append(len(numpyro.primitives._PYRO_STACK))
        return 2 * x

    def work(size):
        start.wait()
        return double(np.ones(size)).sum()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, [1, 2, 1, 2])) == [2, 4, 2, 4]
    assert traced == [1, 1]


def test_validation_is_off_in_the_tracing_thread_alone():
    with without_validation():
        dist.HalfNormal(-1.0)
    with held_by_another_thread(without_validation()), pytest.raises(ValueError, match="invalid"):
        dist.HalfNormal(-1.0)
    assert dist.Distribution._validate_args is True


def test_cached_properties_of_two_objects_do_not_wait_for_each_other():
    both = threading.Barrier(2, timeout=PATIENCE)

    class Slow:
        @cached_property
        def value(self):
            return [both.wait()]

    objects = [Slow(), Slow()]
    with ThreadPoolExecutor(2) as pool:
        values = list(pool.map(lambda x: x.value, objects))
    assert all(x.value is value for x, value in zip(objects, values, strict=True))


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_lock_is_free_in_a_copy_and_in_a_forked_process():
    lock = Lock()
    with held_by_another_thread(lock):
        with pickle.loads(pickle.dumps(lock)):
            pass
        if (child := os.fork()) == 0:
            os._exit(0 if lock._lock.acquire(blocking=False) else 1)
        assert os.waitpid(child, 0)[1] == 0


def test_the_least_recently_used_entries_go_first():
    bounded, built = cache.BoundedCache(most_bytes=30, fewest_entries=2), []

    def use(key, num_bytes=10):
        bounded.get(key, lambda: built.append(key) or cache.Sized(key, num_bytes), nullcontext)

    for key in "abcadacb":
        use(key)
    assert "".join(built) == "abcdb"
    for key in "XYXYb":
        use(key, 1000)
    assert "".join(built) == "abcdbXYb"


def test_jax_frees_the_code_and_the_trace_of_a_dropped_entry(monkeypatch):
    monkeypatch.setattr(cache, "CACHE", cache.BoundedCache(most_bytes=0, fewest_entries=2))
    constants = []

    @jit
    def shifted_by_a_constant(x):
        constant = np.arange(len(x), dtype=np.float32)
        constants.append(weakref.ref(constant))
        return x + constant

    for size in range(2, 8):
        assert shifted_by_a_constant(np.ones(size, np.float32)).tolist()[-1] == size
    gc.collect()
    programs = jax.devices()[0].client.live_executables()
    assert sum("shifted_by_a_constant" in x.hlo_modules()[0].name for x in programs) == 2
    assert [constant() for constant in constants[:-2]] == [None] * 4


def test_jit_takes_static_arguments_by_position_or_name_and_inside_other_traces(x64):
    @partial(jit, static_argnames="power")
    def raised(x, power, shift=0.0):
        return jnp.prod(jnp.full(power, x)) + shift

    assert raised(2.0, 3) == raised(2.0, power=3) == raised(3.0, 2, shift=-1.0) == 8
    assert jax.grad(raised)(2.0, 3) == 12
    with jax.enable_x64(False):
        assert raised(2.0, 3).dtype == np.float32


def test_the_users_settings_of_jax_change_no_draw(monkeypatch):
    fit = examples.fit(FRAME)
    expected = fit.draws(3)
    monkeypatch.setattr(cache, "CACHE", cache.BoundedCache(1e9, 1))
    with (
        jax.default_prng_impl("rbg"),
        jax.threefry_partitionable(False),
        jax.legacy_prng_key("error"),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
    ):
        assert fit.draws(3).equals(expected)


@examples.each(
    "construct",
    [
        lambda x: dist.StudentT(x, 0.0, x),
        lambda x: dist.Beta(x, 2.0),
        lambda x: dist.LKJCholesky(4, x),
        lambda x: dist.LogUniform(x, 9.0),
        lambda x: dist.AsymmetricLaplaceQuantile(x, 1.0, 0.3),
        lambda x: dist.MultivariateNormal(x, scale_tril=np.array([[1.0, 0.0], [0.5, 2.0]])),
    ],
)
def test_numpy_builds_a_distribution_as_jax_does(construct, x64):
    x = np.array([2.5, 4.0])
    with without_validation():
        ours, theirs = in_numpy(construct, x), jax.jit(construct)(x)
    jax.tree.map(partial(assert_allclose, rtol=1e-14, strict=True), ours, theirs)


def test_a_model_outside_any_handler_is_not_run_by_another_threads_handlers():
    @contextmanager
    def tracing_a_model():
        with tracing(), numpyro.handlers.seed(rng_seed=0):
            yield

    model = mtl.Model(mtl.Noisy(), mtl.Gaussian())
    tasks = mtl.Tasks.from_formula(examples.FORMULA, FRAME)
    with ThreadPoolExecutor(1) as pool:
        with held_by_another_thread(tracing_a_model()):
            bound = pool.submit(model, tasks)
            threading.Event().wait(0.1)
        assert callable(bound.result())
