"""The terms × terms form, which holds each shared column's covariance as a matrix of that size.

Like the n × n form, it is exact if there is at most one shared column. Its cost grows only in
proportion to the rows, so it suits many rows of a few hundred or thousand correlated features.

Symbols: Z is a task's rows times the roots of their precisions, reduced to no more rows than terms,
with ZᵀZ = XᵀWX. The curvature of the task's own layer is BᵀB, where B = L⁻¹Z and
LLᵀ = I + Z diag(v) Zᵀ. The rows add the precision Σₖ wₖⱼ² BₖᵀBₖ to shared column j.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mtl_ppl.data.columns import Design, Floats, as_dense
from mtl_ppl.data.table import Mask
from mtl_ppl.solvers.wide.form import Assessment, Detail, Normal, WideForm, over
from mtl_ppl.solvers.wide.layout import TaskLayout, in_use
from mtl_ppl.solvers.wide.term_covariance import TermColumns, TermCovariance

_ENTRIES_AT_ONCE = 1 << 23


class TermForm(WideForm):
    columns: TermColumns
    reduced: list[Floats]  # Z, in the order of `layout.tasks`

    def __init__(
        self, layout: TaskLayout, prior: Normal, precision: Floats, last: WideForm | None = None
    ) -> None:
        super().__init__(layout, prior, precision)
        self._used = used = in_use(layout.observations.design)
        self.reduced = self._reduced_rows(last)
        self._roots = {}
        self._log_det = 0.0
        for (task, _), Z in zip(layout.tasks, self.reduced, strict=True):
            scaled = Z * np.sqrt(prior.own_of(task)[used])
            L = np.linalg.cholesky(np.eye(len(Z)) + scaled @ scaled.T)
            self._roots[task] = np.linalg.solve(L, Z)
            self._log_det += 2 * np.log(np.diagonal(L)).sum()
        self.columns, self._column_curvature, self.column_log_dets = absorbed(
            prior, used, self._roots
        )

    def _reduced_rows(self, last: WideForm | None) -> list[Floats]:
        """Return each Z. If all precisions changed by one factor, the last ones are rescaled."""
        if isinstance(last, TermForm) and last.precision.any():
            factor = self.precision.sum() / last.precision.sum()
            if np.allclose(self.precision, factor * last.precision, rtol=1e-12, atol=0):
                return [np.sqrt(factor) * Z for Z in last.reduced]
        observations = self.layout.observations
        design = observations.design[:, np.flatnonzero(self._used)]
        return [
            _reduced(design[observations.row[positions]], self.precision[positions])
            for _, positions in self.layout.tasks
        ]

    def curvature_times(self, vectors: Floats) -> Floats:
        result = np.zeros_like(vectors)
        for task, B in self._roots.items():
            result[task, self._used] = B @ vectors[task, self._used] @ B
        return result

    def curvature_along(self, directions: Floats) -> Floats:
        result = np.zeros((len(self.prior.weights), len(directions), len(directions)))
        for task, B in self._roots.items():
            along = B @ directions[:, self._used].T
            result[task] = along.T @ along
        return result

    def assess(self, detail: Detail) -> Assessment:
        shared, own, weights = self.prior.shared, self.prior.own, self.prior.weights
        information, leverage = np.zeros_like(own), np.zeros_like(weights)
        for task, B in self._roots.items():
            among = B @ self.columns.covariances @ B.T
            leverage[task] = np.trace(among, axis1=1, axis2=2)
            explained = np.tensordot(weights[task] ** 2, among, 1) @ B
            information[task % len(own), self._used] += (B * (B - explained)).sum(axis=0)
        if detail.rows:
            rows = self.layout.observations
            variance = self.spread().variance(
                rows.design, rows.row, rows.task, self.columns, weights
            )
        else:
            freedom = np.vdot(own, information) + np.vdot(shared, self._column_curvature)
            variance = np.full(len(self.precision), freedom / self.precision.sum())
        return Assessment(
            predictor_variance=variance,
            shared_information=self._column_curvature,
            own_information=information,
            leverage=leverage,
            log_det=self._log_det + self.column_log_dets.sum(),
        )

    def spread(self) -> TermCovariance:
        return TermCovariance(self.prior, self.columns, self._roots)


class Absorbed(NamedTuple):
    """The shared columns, once they have absorbed the tasks' rows."""

    columns: TermColumns
    curvature: Floats  # its diagonal, as columns by terms
    log_dets: Floats


def absorbed(prior: Normal, used: Mask, roots: Mapping[int, Floats]) -> Absorbed:
    """Return the posterior of the shared columns, given each task's B."""
    size = used.sum()
    covariances = np.empty((len(prior.shared), size, size))
    curvature, log_dets = np.zeros_like(prior.shared), np.zeros(len(prior.shared))
    for j, v in enumerate(prior.shared[:, used]):
        rows = np.vstack([np.zeros((0, size))] + [prior.weights[k, j] * roots[k] for k in roots])
        rows *= np.sqrt(v)
        precision = rows.T @ rows
        system = np.eye(size) + precision
        inverse = np.linalg.inv(system)
        log_dets[j] = np.linalg.slogdet(system).logabsdet
        covariances[j] = (inverse + inverse.T) * np.sqrt(np.outer(v, v)) / 2
        curvature[j, used] = over((inverse * precision).sum(axis=1), v)
    return Absorbed(TermColumns(prior.shared, used, covariances), curvature, log_dets)


def _reduced(design: Design, precision: Floats) -> Floats:
    """Return Z for one task's rows."""
    size = design.shape[1]
    result, step = np.zeros((0, size)), max(size, _ENTRIES_AT_ONCE // max(size, 1))
    for start in range(0, len(precision), step):
        part = slice(start, start + step)
        result = np.vstack([result, np.sqrt(precision[part, None]) * as_dense(design[part])])
        if len(result) > size:
            result = np.asarray(np.linalg.qr(result, mode="r"))
    return result
