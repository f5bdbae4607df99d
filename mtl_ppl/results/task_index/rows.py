"""The roster of a posterior that keeps the rows themselves."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices, extend, locate
from mtl_ppl.data.sparse_rows import SparseRows
from mtl_ppl.data.table import Table
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.results.task_index.base import QUADRATURE_CELLS, Predictor, TaskIndex
from mtl_ppl.solvers.wide.posterior import WidePosterior
from mtl_ppl.support.messages import listing


@dataclass(frozen=True, eq=False)
class RowTaskIndex(TaskIndex):
    posterior: WidePosterior
    forgotten: pd.Index | None = None  # the tasks whose rows are gone

    def without_rows(self) -> TaskIndex:
        posterior = self.posterior.without_rows()
        forgotten = None if len(posterior.cells.y) else self.labels
        return replace(self, posterior=posterior, forgotten=forgotten)

    def predictor(self, table: Table, position: Indices) -> tuple[Predictor, int]:
        self._require_prior_for(table, position)
        every_row = np.arange(len(table.task)) if table.row is None else table.row

        def of_rows(rows: slice) -> tuple[NormalMixture, Floats]:
            used, row = np.unique(every_row[rows], return_inverse=True)
            design = self.posterior.joint.units.standard_design(table.design[used])
            mean, variance = self.posterior.predictor(design, row, position[table.task[rows]])
            eta = NormalMixture(mean[None], variance[None], np.zeros((1, len(row))))
            return eta, np.zeros((1, len(row), 0))

        return of_rows, max(QUADRATURE_CELLS, table.design.size // max(len(table.task), 1))

    def adapted(self, table: Table, y: Floats) -> tuple[TaskIndex, pd.Index]:
        posterior, known = self.posterior, locate(table.labels, self.labels)
        self._require_prior_for(table, known)
        if self.forgotten is not None:
            gone = table.labels[locate(table.labels, self.forgotten) >= 0]
            if len(gone):
                raise ValueError(
                    f"The fit was saved without the rows of {listing(gone)}, and on wide data a "
                    "task's new rows have to be weighed with its old ones. Save with rows=True."
                )
        labels, source, given = extend(
            self.labels, self.num_fitted, table.labels, known, table.row is not None
        )
        source[given] = known
        moved = np.flatnonzero(source >= 0)[np.argsort(source[source >= 0])]
        new = SparseRows.of(table, y, posterior.joint.units).renumbered(given, len(labels))
        cells = posterior.cells.renumbered(moved, len(labels)).joined(new)
        posterior = posterior.adapted(cells, source, np.sort(given))
        return replace(self, posterior=posterior, labels=labels), labels[given]

    def _require_prior_for(self, table: Table, position: Indices) -> None:
        if len(new := table.labels[position < 0]):
            self.posterior.require_prior_for(new)
