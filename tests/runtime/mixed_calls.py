"""Make mixed calls from 8 threads in a cold process, and require the serial results."""

import math
import sys
import tempfile
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import examples
import numpy as np
import numpyro
import numpyro.distributions as dist
import released

import mtl_ppl as mtl
from mtl_ppl.runtime import cache, stages

THREADS, CALLS = 8, 200
# A thread begins with each kind of call, and then repeats all but the first few, which are slow.
NUM_SLOW = 5
FRAME = examples.simulate()
BINARY = examples.simulate(mtl.Bernoulli())
TASKS = mtl.Tasks.from_formula(examples.FORMULA, FRAME)
MODEL = mtl.Model(mtl.Noisy(), mtl.Gaussian())


def shared_fits():
    """Return fits that all the threads use. Loading them traces and compiles nothing."""
    folder = released.FOLDER / "version-1"
    names = ("sources", "custom", "evolving", "wide", "lda")
    return {x: mtl.load(folder / f"{x}.nc", **released.CASES[x].passed or {}) for x in names}


def mixed_calls(fits):
    """Return functions of a small number, each of which gives an array."""
    new, old, wide = released.NEW, released.OLD, released.WIDE_NEW

    def adapt(i):
        rows = new.assign(y=new.y + i)
        return fits["sources"].adapt(rows).predict(rows)

    def save_and_load(i):
        with tempfile.TemporaryDirectory() as folder:
            fits["sources"].save(Path(folder, "fit.nc"))
            return mtl.load(Path(folder, "fit.nc")).predict(old[i:])

    def refuses_a_negative_scale(_):
        try:
            dist.HalfNormal(-1.0)
        except ValueError:
            return True
        return False

    return [
        lambda i: examples.fit(FRAME.assign(y=FRAME.y + i * FRAME.z)).coef,
        lambda i: examples.fit(BINARY, likelihood=mtl.Bernoulli()).coef_sd,
        save_and_load,
        lambda i: fits["custom"].log_predictive(old[i : i + 2]),
        lambda i: fits["lda"].transform(released.COUNTS[i:]),
        lambda i: MODEL.simulate(TASKS, 2, seed=i)["y"],
        lambda i: callable(MODEL(TASKS)),
        lambda i: fits["sources"].predict_interval(old[i:]),
        lambda i: fits["sources"].predict(new[i:], new_tasks="prior"),
        lambda i: fits["sources"].draws(5, seed=i)["coef"],
        lambda i: fits["evolving"].predict(old[i:]),
        lambda i: fits["wide"].predict(wide["data"][0], task=wide["task"], new_tasks="prior"),
        adapt,
        refuses_a_negative_scale,
    ]


def global_state():
    flags = dist.Distribution._validate_args, dist.distribution._VALIDATION_ENABLED
    return list(numpyro.primitives._PYRO_STACK), [flag is True for flag in flags]


def compare():
    """Run the calls in threads and then serially, each time with nothing traced or compiled."""
    before, calls = global_state(), mixed_calls(shared_fits())
    start = threading.Barrier(THREADS)

    def work(thread):
        rng = np.random.default_rng(thread)
        later = rng.integers(NUM_SLOW, len(calls), CALLS - len(calls))
        chosen = [*rng.permutation(len(calls)), *later]
        start.wait()
        plan = zip(chosen, rng.integers(3, size=CALLS).tolist(), strict=True)
        return [(which, i, np.asarray(calls[which](i))) for which, i in plan]

    with ThreadPoolExecutor(THREADS) as pool:
        found = [result for results in pool.map(work, range(THREADS)) for result in results]
    assert global_state() == before

    cache.CACHE, stages._EXECUTABLES = cache.BoundedCache(math.inf, 1), {}
    calls = mixed_calls(shared_fits())
    serial = {(which, i): calls[which](i) for which, i in {result[:2] for result in found}}
    for which, i, values in found:
        np.testing.assert_array_equal(values, serial[which, i], f"call {which}")
    print(len(found), "calls agree")


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    sys.setswitchinterval(1e-3)
    compare()
