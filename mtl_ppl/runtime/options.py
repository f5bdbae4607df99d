"""XLA's options for a CPU. They apply to our own programs, and not to the rest of the process."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import jax

Options = Mapping[str, Any]  # text, flags and integers, though JAX declares only the first two

_ALWAYS: dict[str, Any] = {
    # The newer emitters take twice as long to compile code that is no faster here.
    "xla_cpu_use_fusion_emitters": False,
    # If YNNPACK also took over sums of products, it would write every product to memory first.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_cpu_prefer_vector_width": 512,
    # Our stages are compiled in parallel already.
    "xla_cpu_parallel_codegen_split_count": 1,
}
_ONE_THREAD: dict[str, Any] = {
    "xla_cpu_multi_thread_eigen": False,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}


def compiler_options(one_thread: bool, level: int | None = None) -> Options:
    """Return the `compiler_options` for `jit`.

    Pass `one_thread` if the caller keeps the cores busy by running several programs at once.
    `level` is XLA's level of optimisation, from 0 to 3.
    """
    if jax.default_backend() != "cpu":
        return {}
    wanted = _ALWAYS | (_ONE_THREAD if one_thread else {})
    known = {name: value for name, value in wanted.items() if name not in _unknown()}
    return known if level is None else known | {"xla_backend_optimization_level": level}


@cache
def _unknown() -> frozenset[str]:
    """Return the options that this release of XLA lacks. Only compiling reveals them."""
    options = _ALWAYS | _ONE_THREAD
    empty_program = jax.jit(lambda: None).lower()
    while True:
        try:
            empty_program.compile(options)
        except jax.errors.JaxRuntimeError as error:
            if not (named := [name for name in options if name in str(error)]):
                raise
            del options[named[0]]
        else:
            return frozenset((_ALWAYS | _ONE_THREAD).keys() - options.keys())
