"""Look up what a posterior says of the rows of some tasks, known or new."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.kernels.drawn_density import NUM_COMPONENTS, density_of
from mtl_ppl.posteriors.base import GramPosterior
from mtl_ppl.posteriors.strata import Stratum, predictor_of
from mtl_ppl.results.task_index.base import QUADRATURE_VALUES, PredictedRows


class Lookup(NamedTuple):
    """The posterior of some tasks, and where the tasks that were asked for are among them."""

    strata: list[Stratum]
    position: Indices  # negative for a task that is not among them

    @classmethod
    def of_known(cls, posterior: GramPosterior, position: Indices, for_intervals: bool) -> "Lookup":
        found = position >= 0
        if not (for_intervals and found.any()):
            return cls([posterior.as_stratum(posterior.tasks)], position)
        return cls(posterior.strata(position[found]), np.where(found, np.cumsum(found) - 1, -1))

    def predicted(self, rows: Indices, design: Floats, task: Indices) -> PredictedRows:
        """Return what the strata say of some rows, with all their components side by side."""
        chosen, strata = self.position[task], self.strata
        return PredictedRows(
            rows=rows,
            eta=predictor_of(strata, design, chosen),
            local_stats=np.concatenate([own.tasks.local_stats[:, chosen] for own in strata]),
            params=jax.tree.map(lambda *x: np.concatenate(x), *(own.params for own in strata)),
        )

    @property
    def values_per_row(self) -> int:
        """A row holds its task's covariances in each component."""
        tasks = [stratum.tasks for stratum in self.strata]
        return sum(len(own.mean) * max(QUADRATURE_VALUES, own.values_per_row) for own in tasks)


class DensityLookup(NamedTuple):
    """Draws of some new tasks, from which each row's predictor gets a smooth density."""

    draws: Stratum
    position: Indices
    params: PyTree  # the likelihood's estimate, with a first axis of equal values

    def predicted(self, rows: Indices, design: Floats, task: Indices) -> PredictedRows:
        drawn = predictor_of([self.draws], design, self.position[task])
        return PredictedRows(
            rows=rows,
            eta=density_of(drawn.mean),
            local_stats=np.zeros(
                (NUM_COMPONENTS, len(rows), self.draws.tasks.local_stats.shape[2])
            ),
            params=jax.tree.map(lambda x: np.repeat(x[:1], NUM_COMPONENTS, axis=0), self.params),
        )

    @property
    def values_per_row(self) -> int:
        tasks = self.draws.tasks
        return len(tasks.mean) * (tasks.values_per_row + 4) + NUM_COMPONENTS * QUADRATURE_VALUES
