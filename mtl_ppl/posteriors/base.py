"""What a fit needs from a posterior, whichever engine made it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import jax
import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.joint import Shared
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.kernels.potential import Gram
from mtl_ppl.prior import Values

Tree = TypeVar("Tree")


class Estimate(NamedTuple):
    """Posterior means and standard deviations, in the data's units."""

    mean: Floats
    sd: Floats


class Posterior(Protocol):
    """Holds NumPy arrays only. `tasks` is a pytree of arrays whose first axis is the task."""

    @property
    def tasks(self) -> Any: ...

    @property
    def num_components(self) -> int:
        """The number of normal components in a row's predictor."""

    @property
    def params(self) -> Any:
        """The likelihood's parameters, per component."""

    @property
    def centre(self) -> Shared:
        """A typical value of the shared quantities."""

    def coef(self) -> Estimate:
        """Return each task's coefficients."""

    def population(self) -> Estimate:
        """Return the average varying coefficients, then the common ones."""

    def reported(self) -> Values:
        """Return the estimate of each shared quantity."""

    def predictor(self, design: Floats, task: Indices) -> NormalMixture:
        """Return the predictor of rows in standard units; task -1 is a new one."""

    def draws(self, number: int, rng: np.random.Generator) -> Values:
        """Return draws of `coef` and of the shared quantities."""

    def chains(self) -> Values:
        """Return the same, with leading axes of chain and draw."""

    def infer(self, gram: Gram, names: Sequence[str]) -> Any:
        """Return `tasks` for the named tasks, which come first in the Gram form."""

    def with_tasks(self, tasks: Any) -> Self:
        """Return this posterior with other tasks and the same shared quantities."""


def in_double(function: Callable[..., Tree], *args: Any) -> Tree:
    """Call JAX code in float64, and return NumPy arrays, which stay float64 outside."""
    with jax.enable_x64(True):
        return jax.tree.map(np.asarray, function(*args))
