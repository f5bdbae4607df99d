"""The task index of a posterior that keeps the rows themselves, as the wide solver's does."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices, extend, locate
from mtl_ppl.data.sparse_rows import SparseRows
from mtl_ppl.data.table import Mask, Table
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.posteriors.joint_draws import JointDraws, batches
from mtl_ppl.results.task_index.base import (
    QUADRATURE_VALUES,
    Asked,
    PredictedRows,
    Predictor,
    TaskIndex,
    Wanted,
)
from mtl_ppl.solvers.penalised import saving as penalised
from mtl_ppl.solvers.penalised.fitting import Selection
from mtl_ppl.solvers.wide import saving as wide
from mtl_ppl.solvers.wide.posterior import WidePosterior
from mtl_ppl.support.messages import listing


@dataclass(frozen=True, eq=False)
class RowTaskIndex(TaskIndex):
    """Adapts by adding the new rows to the old, and solving again for the tasks that have any."""

    posterior: WidePosterior
    labels_without_rows: pd.Index | None = None  # the tasks whose rows a file left out

    def without_rows(self, kept: Mask) -> TaskIndex:
        posterior, labels = self.posterior, self.labels[kept]
        num_fitted = int(kept[: self.num_fitted].sum())
        if isinstance(posterior, wide.WideFit):
            posterior = wide.without_rows(posterior, kept)
        else:
            assert isinstance(posterior, Selection)
            posterior = penalised.without_rows(posterior, kept)
        return RowTaskIndex(
            posterior=posterior,
            context=self._context_of(kept),
            labels=labels,
            num_fitted=num_fitted,
            labels_without_rows=None if len(posterior.observations.y) else labels,
        )

    def predictor(self, table: Table, positions: Sequence[Indices], asked: Asked) -> Predictor:
        (position,) = positions
        self._require_prior_for(table.labels, position)
        table = table.by_alternative()
        design_row = np.arange(len(table.task)) if table.row is None else table.row

        def of_rows(rows: slice) -> list[PredictedRows]:
            # In multi-output data, many observations have the same row of the design.
            distinct, row = np.unique(design_row[rows], return_inverse=True)
            design = self.posterior.joint.units.standard_design(table.design[distinct])
            task = position[table.task[rows]]
            mean, variance = self.posterior.predictor(design, row, task)
            if asked != "interval":
                variance = variance * self.posterior.variance_share(task)
            eta = NormalMixture(mean[None], variance[None], log_weights=np.zeros((1, len(row))))
            places, local_stats = (
                np.arange(*rows.indices(len(table.task))),
                np.zeros((1, len(row), 0)),
            )
            return [PredictedRows(places, eta, local_stats, self.posterior.params)]

        entries_per_row = table.design.size // max(len(table.task), 1)
        return Predictor(of_rows, values_per_row=max(QUADRATURE_VALUES, entries_per_row))

    def draws(
        self, wanted: Sequence[Wanted], number: int, rng: np.random.Generator
    ) -> Iterator[JointDraws]:
        ((labels, position, _),), posterior = wanted, self.posterior
        self._require_prior_for(labels, position)
        terms = posterior.joint.terms
        # Each batch factorises the tasks' covariances again, so the batches are large.
        for batch in batches(number, len(labels) * len(terms.names) // 8):
            count = batch.stop - batch.start
            coef = posterior.draw_coefficients(position, count, rng)
            varying, common = np.split(coef, [len(terms.varying)], axis=2)
            no_stats = np.zeros((count, len(labels), 0))
            yield JointDraws((varying,), common[:, 0], posterior.draw_params(count), no_stats)

    def adapted(self, table: Table, y: Floats) -> tuple[TaskIndex, pd.Index]:
        posterior = self.posterior
        known = locate(table.labels, self.labels)
        self._require_prior_for(table.labels, known)
        if self.labels_without_rows is not None:
            gone = table.labels[locate(table.labels, self.labels_without_rows) >= 0]
            if len(gone):
                raise ValueError(
                    f"The fit was saved without the rows of {listing(gone)}, and its solver has "
                    "to weigh a task's new rows with its old ones. Save with rows=True."
                )
        labels, old_position, touched = extend(
            self.labels, self.num_fitted, table.labels, known, table.row is not None
        )
        old_position[touched] = known  # which marks the new tasks with -1
        is_old = old_position >= 0
        new_position = np.flatnonzero(is_old)[np.argsort(old_position[is_old])]
        new_rows = SparseRows.of(table, y, posterior.joint.units).renumbered(touched, len(labels))
        all_rows = posterior.observations.renumbered(new_position, len(labels)).joined(new_rows)
        posterior = posterior.adapted(all_rows, old_position, np.sort(touched))
        return replace(self, posterior=posterior, labels=labels), labels[touched]

    def _require_prior_for(self, labels: pd.Index, position: Indices) -> None:
        if len(new := labels[position < 0]):
            self.posterior.require_prior_for(new)
