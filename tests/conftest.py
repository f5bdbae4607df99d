import gc
import logging
import os
import tempfile
import warnings
from contextlib import nullcontext
from pathlib import Path

import jax
import pytest
from hypothesis import settings

from mtl_ppl.engines.em import integration
from mtl_ppl.runtime import cache, options, threads
from mtl_ppl.runtime.disk import DiskCache

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


# Tests in these folders fit the same models to the same shapes, so one worker runs them all.
_COMPILE_ALIKE = {
    "zoo": ("core", "evaluation", "posteriors", "priors", "runtime"),
    "engines": ("data", "engines", "plots", "results", "sklearn", "storage", "tests"),
}


def pytest_configure(config):
    """Compiling is most of the time of all but the heavy tests. These settings halve it."""
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    flags = [os.environ.get("XLA_FLAGS", "")]
    if jax.__version__.startswith("0.10."):
        flags.append("--xla_cpu_use_fusion_emitters=false")
    if not config.option.markexpr.startswith("heavy"):
        flags.append("--xla_backend_optimization_level=0")
    if config.option.markexpr == "not slow":
        flags.append("--xla_llvm_disable_expensive_passes=true")
        flags.append("--xla_cpu_parallel_codegen_split_count=1")
        # Their data is so small that optimising costs more than it gains.
        patch.setattr(options, "FEWEST_VALUES_TO_OPTIMISE", 2_000_000)
    os.environ["XLA_FLAGS"] = " ".join(flags).strip()
    jax.config.update("jax_traceback_in_locations_limit", 0)
    if config.option.markexpr != "exhaustive":
        _take_one_core(config, patch)
    # Workers inherit this. Each has one core, and tracing makes many objects that live long.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    gc.set_threshold(50_000, 20, 50)
    if not hasattr(config, "workerinput"):
        _share_work(config, patch)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    groups = {folder: name for name, folders in _COMPILE_ALIKE.items() for folder in folders}
    for item in items:
        item.add_marker(pytest.mark.xdist_group(groups.get(item.path.parent.name, item.path.stem)))
        if _is_costly_variant(item):
            item.add_marker(pytest.mark.slow)
            item.add_marker(pytest.mark.exhaustive)


def _is_costly_variant(item):
    """Whether it repeats a test under SVI with binary rows, or is a long check that must fail."""
    if "MultiTaskClassifier()-check_sample_weight_equivalence" in item.name:
        return True
    values = getattr(getattr(item, "callspec", None), "params", {}).values()
    kinds = {type(value).__name__ for value in values}
    return {"SVI", "Bernoulli"} <= kinds and item.path.parent.name != "engines"


def pytest_sessionfinish():
    """Spare the collections at exit the millions of objects in JAX's caches."""
    gc.collect()
    gc.freeze()


def _take_one_core(config, patch):
    """Keep a worker to a core of its own, if each has one. It still runs blocks on threads."""
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    worker = getattr(config, "workerinput", None)
    if worker and worker["workercount"] == len(cores):
        os.sched_setaffinity(0, {cores[int(worker["workerid"].removeprefix("gw"))]})
        patch.setattr(threads, "num_threads", lambda: len(cores))


def _share_work(config, patch):
    """Let the workers and the scripts of one run reuse each other's compilations."""
    # ArviZ writes a file at its first import of the day, and fails if two processes do so at once.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        import arviz  # noqa: F401, PLC0415
    folder = tempfile.TemporaryDirectory(prefix="compiled-")
    config.add_cleanup(folder.cleanup)
    patch.setattr(cache.CACHE, "disk", DiskCache(Path(folder.name), most_bytes=4e9))
    os.environ.update(
        MTL_PPL_CACHE_DIR=folder.name,
        MTL_PPL_DISK_CACHE_MB="4000",
        # Tests come back to the same models. Much more would pass Linux's limit on memory maps.
        MTL_PPL_CACHE_MB="2400",
        # Or glibc returns the compiler's memory to the system, and faults it in again each time.
        MALLOC_TOP_PAD_=str(2**26),
        MALLOC_TRIM_THRESHOLD_=str(2**30),
        MALLOC_MMAP_THRESHOLD_=str(2**25),
    )


_compilations = []


def _count(event, duration, **_):
    if event in (
        "/jax/core/compile/backend_compile_duration",
        "/jax/core/compile/jaxpr_to_mlir_module_duration",
    ):
        _compilations.append(event)


jax.monitoring.register_event_duration_secs_listener(_count)


@pytest.fixture
def compilations():
    """A list that grows whenever JAX lowers or compiles anything."""
    return _compilations


@pytest.fixture
def fallbacks(caplog):
    """A function that counts the programs which have fallen back to plain `jit`."""
    logger = "mtl_ppl.runtime.program"
    caplog.set_level(logging.INFO, logger=logger)
    return lambda: sum(record.name == logger for record in caplog.records)


@pytest.fixture(scope="module", autouse=True)
def _plug_in_unless_marked(request):
    """Outside the modules that are marked `integrates`, EM() reports its posterior at the mode.

    The integral over the shared sites takes longer than a fit, and most tests read a standard
    deviation only as a yardstick, or compare it with a closed form at the estimate.
    """
    import examples  # noqa: PLC0415 (it must not make an array before XLA's flags are set)

    with nullcontext() if request.node.get_closest_marker("integrates") else examples.plugging_in():
        yield


@pytest.fixture(scope="module")
def normal_bound():
    """Let EM treat small tasks as it does large ones, which takes half as long to compile."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(integration, "_typical_events", lambda _: float("inf"))
        yield


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
