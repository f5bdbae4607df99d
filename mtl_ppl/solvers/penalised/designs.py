"""The penalised columns, as a linear map from coefficients (features by tasks) to observations."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices

_LARGE = 100_000
_WIDEST = 1e10


@dataclass(frozen=True, eq=False)
class Design(ABC):
    matrix: Any
    num_tasks: int

    @property
    @abstractmethod
    def num_features(self) -> int: ...

    @abstractmethod
    def columns(self, features: Indices) -> "Design":
        """Return the design of these features alone."""

    def roughly(self) -> "Design":
        """Return the design in single precision, if that is faster. It suits an inexact step."""
        return self

    @abstractmethod
    def times(self, coef: Floats) -> Floats:
        """Return each observation's predictor."""

    @abstractmethod
    def correlate(self, values: Floats) -> Floats:
        """Return the transpose of `times`: Σ x · value, for each feature and task."""

    @abstractmethod
    def moments(self, weights: Floats) -> tuple[Floats, Floats, Floats]:
        """Return Σ weight · xʲ for j = 0, 1, 2 in each task, or once if all tasks agree."""

    @abstractmethod
    def by_task(self, values: Floats) -> Floats:
        """Sum values of the observations within each task."""

    @abstractmethod
    def of_task(self, values: Any) -> Any:
        """Give each observation its task's value."""


@dataclass(frozen=True, eq=False)
class SharedDesign(Design):
    """All tasks have the same rows. The observations are rows by tasks, flattened."""

    @classmethod
    def of(cls, rows: Any, num_tasks: int) -> "SharedDesign":
        return cls(sparse.csc_array(rows) if sparse.issparse(rows) else rows, num_tasks)

    @property
    def num_features(self) -> int:
        return self.matrix.shape[1]

    def columns(self, features: Indices) -> Design:
        if sparse.issparse(self.matrix):
            return SharedDesign(self.matrix[:, features], self.num_tasks)
        return SharedDesign(self.matrix.take(features, axis=1), self.num_tasks)

    def roughly(self) -> Design:
        if sparse.issparse(self.matrix) or self.matrix.size < _LARGE:
            return self
        in_range = 1 / _WIDEST < np.ptp(self.matrix) < _WIDEST
        return SharedDesign(self.matrix.astype(np.float32), self.num_tasks) if in_range else self

    def times(self, coef: Floats) -> Floats:
        return (self.matrix @ coef.astype(self.matrix.dtype, copy=False)).ravel()

    def correlate(self, values: Floats) -> Floats:
        grid = values.reshape(-1, self.num_tasks).astype(self.matrix.dtype, copy=False)
        # BLAS takes nearly twice as long over matrix.T @ grid.
        return np.ascontiguousarray((grid.T @ self.matrix).T, dtype=float)

    def moments(self, weights: Floats) -> tuple[Floats, Floats, Floats]:
        grid = weights.reshape(-1, self.num_tasks)
        grid = grid[:, :1].copy() if (grid == grid[:, :1]).all() else grid
        return grid.sum(axis=0), self.matrix.T @ grid, (self.matrix**2).T @ grid

    def by_task(self, values: Floats) -> Floats:
        return values.reshape(-1, self.num_tasks).sum(axis=0)

    def of_task(self, values: Any) -> Any:
        return np.tile(values, self.matrix.shape[0])


@dataclass(frozen=True, eq=False)
class OwnDesign(Design):
    """Each row belongs to one task. The matrix is sparse, with a column per feature and task."""

    task: Indices

    @classmethod
    def of(cls, rows: Any, task: Indices, num_tasks: int) -> "OwnDesign":
        entries = sparse.coo_array(rows)
        place = entries.row, entries.col.astype(np.intp) * num_tasks + task[entries.row]
        shape = len(task), rows.shape[1] * num_tasks
        return cls(sparse.csc_array((entries.data, place), shape), num_tasks, task)

    @property
    def num_features(self) -> int:
        return self.matrix.shape[1] // self.num_tasks

    def columns(self, features: Indices) -> Design:
        chosen = features[:, None] * self.num_tasks + np.arange(self.num_tasks)
        return OwnDesign(self.matrix[:, chosen.ravel()], self.num_tasks, self.task)

    def times(self, coef: Floats) -> Floats:
        return self.matrix @ coef.ravel()

    def correlate(self, values: Floats) -> Floats:
        return (self.matrix.T @ values).reshape(-1, self.num_tasks)

    def moments(self, weights: Floats) -> tuple[Floats, Floats, Floats]:
        squares = ((self.matrix**2).T @ weights).reshape(-1, self.num_tasks)
        return self.by_task(weights), self.correlate(weights), squares

    def by_task(self, values: Floats) -> Floats:
        return np.bincount(self.task, values, self.num_tasks).astype(float)

    def of_task(self, values: Any) -> Any:
        return values[self.task]
