"""Sources with several distributions, as when they come from several of a prior's local sites."""

from collections.abc import Sequence
from itertools import accumulate

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array


class SideBySide(dist.Distribution):
    """Independent real numbers along the last axis, in runs that each have one distribution."""

    support = dist.constraints.real
    pytree_data_fields = ("runs",)
    pytree_aux_fields = ("lengths",)

    def __init__(self, runs: Sequence[dist.Distribution], lengths: Sequence[int]) -> None:
        self.runs, self.lengths = tuple(runs), tuple(lengths)
        super().__init__((sum(lengths),))

    def split(self, value: Array) -> list[Array]:
        """Return each run's entries."""
        return jnp.split(value, list(accumulate(self.lengths[:-1])), axis=-1)

    def log_prob(self, value: Array) -> Array:
        pieces = self.split(value)
        terms = [run.log_prob(piece) for run, piece in zip(self.runs, pieces, strict=True)]
        return jnp.concatenate(terms, axis=-1)
