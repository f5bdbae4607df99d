"""XLA's options for a CPU. They apply to our own programs, and not to the rest of the process."""

from functools import cache
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxprs_in_params

# If a program computes fewer values than this, optimising it takes longer than a fit could gain.
FEWEST_VALUES_TO_OPTIMISE = 100_000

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


class CompilerSettings(NamedTuple):
    """How a function is to be compiled."""

    one_thread: bool = False  # whether the caller keeps the cores busy with several programs
    level: int | None = None  # of XLA's optimisation, from 0 to 3. None is XLA's default.
    only_if_large: bool = False  # whether a program that computes few values goes unoptimised
    has_short_loops: bool = False  # whether a loop of unknown length counts as one turn

    def options(self, program: Jaxpr) -> dict[str, Any]:
        """Return XLA's `compiler_options`."""
        if jax.default_backend() != "cpu":
            return {}
        wanted = _ALWAYS | (_ONE_THREAD if self.one_thread else {})
        known = {name: value for name, value in wanted.items() if name not in _unknown()}
        level, turns = self.level, 1 if self.has_short_loops else FEWEST_VALUES_TO_OPTIMISE
        if self.only_if_large and _num_values(program, turns) < FEWEST_VALUES_TO_OPTIMISE:
            level = 0
        return known if level is None else known | {"xla_backend_optimization_level": level}


def _num_values(program: Jaxpr | ClosedJaxpr, turns: int) -> int:
    """Return how many values a program computes, if its `while` loops take so many turns."""
    total = 0
    for equation in program.eqns:
        inside = sum(_num_values(own, turns) for own in jaxprs_in_params(equation.params))
        is_while = equation.primitive.name == "while"
        total += inside * (turns if is_while else equation.params.get("length") or 1)
        total += sum(getattr(result.aval, "size", 0) for result in equation.outvars)
    return total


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
