"""Compiled code on disk: what a later process reuses, and what it must never reuse or find."""

import json
import math
import os
import stat
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path

import examples
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import mtl_ppl as mtl
from mtl_ppl.engines.em import step
from mtl_ppl.priors.base import as_prior
from mtl_ppl.runtime import cache, keys, stages, threads
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.runtime.disk import DiskCache

FRAME = examples.simulate()
POSIX = pytest.mark.skipif(not hasattr(os, "geteuid"), reason="It needs POSIX permissions.")


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache" / "mtl_ppl"


@pytest.fixture
def restart(monkeypatch, folder):
    """Return a function that forgets all that is in memory, as a new process would have."""
    writing = []
    monkeypatch.setattr(
        cache, "in_background", lambda write: writing.append(threads.in_background(write))
    )

    def forget():
        wait(writing)
        monkeypatch.setattr(cache, "CACHE", cache.BoundedCache(math.inf, 1, DiskCache(folder, 1e8)))
        monkeypatch.setattr(stages, "_EXECUTABLES", {})

    forget()
    yield forget
    wait(writing)


def num_compiled(compilations):
    return sum(event.endswith("backend_compile_duration") for event in compilations)


@pytest.mark.parametrize(
    "damage",
    [lambda x: b"", lambda x: x[:-1], lambda x: x + b"0", lambda x: x[:40] + b"?" + x[41:]],
)
def test_a_damaged_entry_is_a_miss_until_it_is_written_again(folder, damage):
    disk = DiskCache(folder, 1e6)
    assert disk.read(b"key") is None
    assert disk.write(b"key", b"machine code")
    assert (disk.read(b"key"), disk.read(b"other")) == (b"machine code", None)
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert disk.read(b"key") is None
    assert disk.write(b"key", b"machine code")
    assert disk.read(b"key") == b"machine code"


def test_an_entry_under_another_name_is_a_miss(folder):
    disk = DiskCache(folder, 1e6)
    disk.write(b"a", b"first")
    disk.write(b"b", b"second")
    first, second = folder.iterdir()
    first.replace(second)
    assert disk.read(b"a") is disk.read(b"b") is None


def test_the_folder_stays_within_its_limit_and_keeps_what_is_used(folder):
    disk = DiskCache(folder, most_bytes=20_000)
    disk.write(b"used", bytes(500))
    (notes := folder / "notes.txt").write_bytes(bytes(50_000))
    for number in range(200):
        for path in folder.iterdir():  # so that the order does not rest on the clock's resolution
            os.utime(path, (path.stat().st_mtime - 1,) * 2)
        assert disk.write(str(number).encode(), bytes(500))
        assert disk.read(b"used") is not None
        assert sum(path.stat().st_size for path in folder.glob("*.compiled")) <= 20_000
    assert disk.read(b"0") is None
    assert disk.read(b"190") is not None
    assert notes.exists()
    assert not disk.write(b"huge", bytes(5000))


def test_writers_that_race_and_trim_never_show_a_reader_part_of_an_entry(folder):
    def work(seed):
        disk, rng, hits = DiskCache(folder, 40_000), np.random.default_rng(seed), 0
        for number in rng.integers(30, size=150).tolist():
            key, contents = bytes([number]), bytes([number]) * 2000
            found = disk.read(key)
            assert found in (None, contents)
            hits += found is not None
            disk.write(key, contents)
        return hits

    with ThreadPoolExecutor(4) as pool:
        assert min(pool.map(work, range(4))) > 10


@POSIX
@pytest.mark.parametrize("opened", ["folder", "file"])
def test_what_others_can_write_to_is_not_trusted(folder, opened):
    disk = DiskCache(folder, 1e6)
    disk.write(b"key", b"machine code")
    (path,) = folder.iterdir()
    assert [stat.S_IMODE(own.stat().st_mode) for own in (folder, path)] == [0o700, 0o600]
    (folder if opened == "folder" else path).chmod(0o777)
    assert disk.read(b"key") is None
    assert disk.write(b"other", b"machine code") == (opened == "file")


@POSIX
def test_another_users_folder_is_not_trusted(folder, monkeypatch):
    disk = DiskCache(folder, 1e6)
    disk.write(b"key", b"machine code")
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert disk.read(b"key") is None


def test_a_folder_that_cannot_be_made_is_passed_over_in_silence(restart, folder, capfd):
    folder.parent.write_text("This is a file.")
    assert jit(lambda x: 2 * x)(np.ones(3)).tolist() == [2, 2, 2]
    assert capfd.readouterr() == ("", "")


def test_a_later_process_neither_traces_nor_compiles_and_gets_the_same_bits(
    restart, folder, compilations, monkeypatch
):
    frame = FRAME.rename(columns={"x1": "salary"}).assign(g="patient " + FRAME["g"].astype(str))
    formula = "y ~ salary + z + (salary | g)"
    first = examples.fit(frame, formula=formula)
    restart()
    kept = b"".join(path.read_bytes() for path in folder.iterdir())
    assert len(kept) > 100_000
    for private in (b"salary", b"patient", frame["y"].to_numpy()[:1].tobytes()):
        assert private not in kept

    before = num_compiled(compilations)
    with monkeypatch.context() as patch:
        patch.setattr(jax, "make_jaxpr", None)
        again = examples.fit(frame, formula=formula)
        other = examples.simulate(seed=1, sizes=[5] * 150)
        assert examples.fit(other, formula="y ~ x2 + x1 + (x2 | g)").converged
    assert num_compiled(compilations) == before
    assert again.coef.equals(first.coef)
    assert again.log_evidence == first.log_evidence

    restart()
    for path in sorted(folder.iterdir(), key=lambda path: path.stat().st_size)[-2:]:
        path.write_bytes(path.read_bytes()[:1000])
    assert examples.fit(frame, formula=formula).coef.equals(first.coef)
    assert num_compiled(compilations) == before + 2


def test_a_users_function_is_traced_again_and_compiled_only_if_it_has_changed(
    restart, compilations
):
    def run(factor):
        restart()
        before = num_compiled(compilations)
        return float(jit(lambda x: factor * x)(1.0)), num_compiled(compilations) > before

    assert [run(2.0), run(3.0), run(2.0)] == [(2, True), (3, True), (2, False)]


def test_programs_that_differ_only_in_the_argument_that_they_use_are_told_apart(restart):
    functions = [lambda a, b: a + 1, lambda a, b: b + 1]
    assert [float(jit(function)(10.0, 20.0)) for function in functions] == [11, 21]


def test_code_that_calls_back_into_python_is_not_kept(restart, folder):
    result = jax.ShapeDtypeStruct((), np.float32)
    assert jit(lambda x: jax.pure_callback(np.negative, result, x))(np.float32(1)) == -1
    restart()
    assert not folder.exists()


def test_code_that_holds_a_users_array_is_not_kept(restart, folder):
    incomes = np.array([31_000.0, 52_000.0])
    assert jit(lambda x: jnp.sum(x * incomes))(np.ones(2)) == 83_000
    restart()
    assert not folder.exists()


def test_only_our_own_code_is_named_and_arrays_make_a_call_private():
    def plain(space):
        return space.from_standard(dist.Normal(jnp.zeros(space.num_features), 1.0).to_event(1))

    def with_table(space, table=FRAME):
        return plain(space)

    own_module = types.ModuleType("helpers")
    assert keys.key_of_call((step.iterate, mtl.Noisy())).name is not None
    for prior, is_private in [
        (plain, False),
        (with_table, True),
        (partial(with_table, table=np.ones(3)), True),
        (lambda space: own_module.prior(space), True),
    ]:
        mixture = mtl.Mixture([mtl.Pooled(), as_prior(prior)])
        assert keys.key_of_call((step.iterate, mixture)) == (None, is_private)


def test_a_name_changes_with_the_model_the_settings_and_the_source(monkeypatch):
    def name(prior=mtl.Noisy(), function=step.iterate):  # noqa: B008
        return keys.key_of_call((function, prior)).name

    names = [name(), name(mtl.Noisy("diagonal")), name(function=step.inform)]
    assert name() == names[0]
    with jax.default_matmul_precision("highest"):
        names.append(name())
    assert keys.source_is_as_imported()
    monkeypatch.setattr(keys, "_SOURCE", "of another release")
    names.append(name())
    assert len(set(names)) == len(names)
    assert not keys.source_is_as_imported()


SCRIPT = """
import json, jax, examples
compiled = []
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: compiled.append(event))
fit = examples.fit(examples.simulate())
count = sum(event.endswith("backend_compile_duration") for event in compiled)
print(json.dumps([count, fit.coef.values.tolist()]))
"""


@pytest.mark.slow
def test_real_processes_share_the_default_folder_beside_jaxs_own_cache(tmp_path):
    def start(**more):
        environment = {name: x for name, x in os.environ.items() if not name.startswith("MTL_PPL")}
        environment |= {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / ".cache")} | more
        return subprocess.Popen(
            [sys.executable, "-c", SCRIPT],
            cwd=Path(examples.__file__).parent,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )

    def result(process):
        output, errors = process.communicate()
        assert (process.returncode, errors) == (0, b"")
        return json.loads(output)

    # Code that JAX reads from its own cache cannot be serialised again.
    with_jaxs = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "jax"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    _, expected = result(start(MTL_PPL_DISK_CACHE_MB="0", **with_jaxs))
    assert not list(tmp_path.rglob("*.compiled"))
    assert result(start(**with_jaxs))[1] == expected
    at_once = [result(process) for process in [start(), start()]]
    assert [coef for _, coef in at_once] == [expected] * 2
    assert max(count for count, _ in at_once) > 5
    assert result(start()) == [0, expected]
