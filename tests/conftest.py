import jax
import pytest
from hypothesis import settings

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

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
def x64():
    with jax.enable_x64(True):
        yield
