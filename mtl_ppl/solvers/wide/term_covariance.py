"""The posterior covariance of the terms × terms form. `term_form` defines the symbols."""

from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float
from scipy import sparse

from mtl_ppl.data.columns import Design, Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.table import Mask
from mtl_ppl.solvers.wide.form import Columns, PosteriorCovariance, over
from mtl_ppl.solvers.wide.layout import covariance, groups, widened
from mtl_ppl.support.concurrency import cached_property

_ENTRIES_AT_ONCE = 1 << 22


@dataclass(frozen=True, eq=False)
class TermColumns(Columns):
    """The shared columns' covariance, as a matrix each. A term that no row has keeps its prior."""

    prior: Float[np.ndarray, "columns terms"]  # the variances
    used: Mask
    covariances: Float[np.ndarray, "columns used used"]

    @cached_property
    def marginal(self) -> Floats:
        result = self.prior.copy()
        result[:, self.used] = np.diagonal(self.covariances, axis1=1, axis2=2)
        return result

    def curvature_times(self, vectors: Floats) -> Floats:
        prior, values = self.prior[:, self.used], vectors[:, self.used]
        kept = (self.covariances @ over(values, prior)[:, :, None])[:, :, 0]
        result = np.zeros_like(vectors)
        result[:, self.used] = over(values - kept, prior)
        return result

    def cross_covariance(self, left: Design, right: Design) -> Floats:
        result = np.empty((len(self.prior), left.shape[0], right.shape[0]))
        (left_used, left_rest), (right_used, right_rest) = self._split(left), self._split(right)
        for j, (v, matrix) in enumerate(zip(self.prior, self.covariances, strict=True)):
            if left.shape[0] <= right.shape[0]:
                result[j] = (left_used @ matrix) @ right_used.T
            else:
                result[j] = left_used @ (right_used @ matrix).T
            result[j] += covariance(left_rest, v[~self.used], right_rest)
        return result

    def variance(self, design: Design) -> Floats:
        used, rest = self._split(design)
        result = self.prior[:, ~self.used] @ (rest**2).T
        step = max(1, _ENTRIES_AT_ONCE // max(used.shape[1], 1))
        for start in range(0, design.shape[0], step):
            rows = used[start : start + step]
            for variance, matrix in zip(result, self.covariances, strict=True):
                variance[start : start + step] += (rows * (rows @ matrix)).sum(axis=1)
        return result

    def draw(self, number: int, rng: np.random.Generator) -> Floats:
        standard = rng.standard_normal((number, *self.prior.shape))
        result = np.sqrt(self.prior) * standard
        for j, matrix in enumerate(self.covariances):
            result[:, j, self.used] = standard[:, j, self.used] @ _root(matrix)
        return result

    def widened(self, rows: Floats) -> Design:
        """Return rows over the used terms as rows over all terms, sparse if most are unused."""
        if 2 * self.used.sum() >= len(self.used):
            return widened(rows, self.used)
        return sparse.csr_array(rows) @ sparse.eye_array(len(self.used), format="csr")[self.used]

    def _split(self, design: Design) -> tuple[Design, Design]:
        """Return the design's columns of the terms that are used, and those of the others."""
        if self.used.all():
            return design, design[:, :0]
        return design[:, np.flatnonzero(self.used)], design[:, np.flatnonzero(~self.used)]


@dataclass(frozen=True, eq=False)
class TermCovariance(PosteriorCovariance):
    columns: TermColumns
    roots: dict[int, Floats]  # B over the used terms, for each task that has rows

    def variance(
        self, design: Design, row: Indices, task: Indices, columns: Columns, weights: Floats
    ) -> Floats:
        result = np.empty(len(row))
        used = np.flatnonzero(self.columns.used)
        column_variance = columns.variance(design)
        for k, chosen in groups(task):
            new, v, squares = design[row[chosen]], self.prior.own_of(k), weights[k] ** 2
            result[chosen] = new**2 @ v + squares @ column_variance[:, row[chosen]]
            if k not in self.roots:
                continue
            B = self.columns.widened(self.roots[k])
            among = np.tensordot(squares, columns.cross_covariance(B, B), 1)
            step = max(1, _ENTRIES_AT_ONCE // (B.shape[0] * max(len(squares), 1)))
            for start in range(0, len(chosen), step):
                part = new[start : start + step]
                gain = part[:, used] @ (self.roots[k] * v[used]).T
                shared = np.tensordot(squares, columns.cross_covariance(part, B), 1)
                explained = (gain * (gain + 2 * shared - gain @ among)).sum(axis=1)
                result[chosen[start : start + step]] -= explained
        return np.maximum(result, 0.0)

    def of_tasks(self, tasks: Indices) -> "TermCovariance":
        roots = {new: self.roots[old] for new, old in enumerate(tasks) if old in self.roots}
        return replace(self, prior=self._prior_of(tasks), roots=roots)

    def draw(self, centres: Floats, rng: np.random.Generator) -> Floats:
        result = centres + np.sqrt(self.prior.own) * rng.standard_normal(centres.shape)
        used = self.columns.used
        for task, B in self.roots.items():
            # Matheron's rule turns a draw from the prior into one from the posterior.
            v = self.prior.own_of(task)[used]
            noise = rng.standard_normal((len(result), len(B))) @ _root(np.eye(len(B)) - B * v @ B.T)
            result[:, task, used] -= v * ((result[:, task, used] @ B.T + noise) @ B)
        return result


def _root(matrix: Floats) -> Floats:
    """Return R with RᵀR equal to a covariance matrix, which may be singular."""
    sd = np.sqrt(np.diagonal(matrix).clip(0))
    eigenvalues, axes = np.linalg.eigh(over(matrix, np.outer(sd, sd)))
    return (axes * np.sqrt(eigenvalues.clip(0))).T * sd
