"""The penalised columns, as a linear map from coefficients (features by tasks) to observations."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from mtl_ppl.data.columns import Design, Floats
from mtl_ppl.data.labels import Indices

_MIN_SIZE_FOR_FLOAT32 = 100_000
_MAX_RANGE_FOR_FLOAT32 = 1e10

_Scalar = TypeVar("_Scalar", bound=np.generic)


class Moments(NamedTuple):
    """Weighted sums over each task's rows. The last axis has length 1 if all tasks agree."""

    total: Floats  # Σ weight, by task
    first: Floats  # Σ weight · x, features by tasks
    second: Floats  # Σ weight · x², features by tasks


@dataclass(frozen=True, eq=False)
class DesignOperator(ABC):
    """Maps the penalised coefficients to the observations' linear predictors, and back."""

    matrix: Floats | sparse.csc_array
    num_tasks: int

    @property
    @abstractmethod
    def num_features(self) -> int: ...

    @abstractmethod
    def columns(self, features: Indices) -> "DesignOperator":
        """Return the design of these features alone."""

    def in_single_precision(self) -> "DesignOperator":
        """Return the design in float32 where that is faster, for steps that need not be exact."""
        return self

    @abstractmethod
    def forward(self, coef: Floats) -> Floats:
        """Return each observation's linear predictor, given coefficients as features by tasks."""

    @abstractmethod
    def backward(self, values: Floats) -> Floats:
        """Return the transpose of `forward`: Σ x · value, for each feature and task."""

    @abstractmethod
    def moments(self, weights: Floats) -> Moments:
        """Return the weighted sums of 1, x and x² over each task's rows."""

    @abstractmethod
    def sum_by_task(self, values: Floats) -> Floats:
        """Given a value per observation, return the sum within each task."""

    @abstractmethod
    def per_observation(self, values: NDArray[_Scalar]) -> NDArray[_Scalar]:
        """Given a value per task, return for each observation the value of its task."""


@dataclass(frozen=True, eq=False)
class SharedDesign(DesignOperator):
    """All tasks have the same rows. The observations are rows by tasks, flattened."""

    @classmethod
    def of(cls, rows: Design, num_tasks: int) -> "SharedDesign":
        return cls(sparse.csc_array(rows) if sparse.issparse(rows) else rows, num_tasks)

    @property
    def num_features(self) -> int:
        return self.matrix.shape[1]

    def columns(self, features: Indices) -> DesignOperator:
        if sparse.issparse(self.matrix):
            return SharedDesign(self.matrix[:, features], self.num_tasks)
        return SharedDesign(self.matrix.take(features, axis=1), self.num_tasks)

    def in_single_precision(self) -> DesignOperator:
        if sparse.issparse(self.matrix) or self.matrix.size < _MIN_SIZE_FOR_FLOAT32:
            return self
        in_range = 1 / _MAX_RANGE_FOR_FLOAT32 < np.ptp(self.matrix) < _MAX_RANGE_FOR_FLOAT32
        return SharedDesign(self.matrix.astype(np.float32), self.num_tasks) if in_range else self

    def forward(self, coef: Floats) -> Floats:
        return (self.matrix @ coef.astype(self.matrix.dtype, copy=False)).ravel()

    def backward(self, values: Floats) -> Floats:
        grid = values.reshape(-1, self.num_tasks).astype(self.matrix.dtype, copy=False)
        # The same product written as matrix.T @ grid takes BLAS nearly twice as long.
        return np.ascontiguousarray((grid.T @ self.matrix).T, dtype=float)

    def moments(self, weights: Floats) -> Moments:
        grid = weights.reshape(-1, self.num_tasks)
        grid = grid[:, :1].copy() if (grid == grid[:, :1]).all() else grid
        return Moments(grid.sum(axis=0), self.matrix.T @ grid, (self.matrix**2).T @ grid)

    def sum_by_task(self, values: Floats) -> Floats:
        return values.reshape(-1, self.num_tasks).sum(axis=0)

    def per_observation(self, values: NDArray[_Scalar]) -> NDArray[_Scalar]:
        return np.tile(values, self.matrix.shape[0])


@dataclass(frozen=True, eq=False)
class PerTaskDesign(DesignOperator):
    """Each row belongs to one task. The matrix is sparse, with a column per feature and task."""

    task: Indices

    @classmethod
    def of(cls, rows: Design, task: Indices, num_tasks: int) -> "PerTaskDesign":
        entries = sparse.coo_array(rows)
        indices = entries.row, entries.col.astype(np.intp) * num_tasks + task[entries.row]
        shape = len(task), rows.shape[1] * num_tasks
        return cls(sparse.csc_array((entries.data, indices), shape), num_tasks, task)

    @property
    def num_features(self) -> int:
        return self.matrix.shape[1] // self.num_tasks

    def columns(self, features: Indices) -> DesignOperator:
        chosen = features[:, None] * self.num_tasks + np.arange(self.num_tasks)
        return PerTaskDesign(self.matrix[:, chosen.ravel()], self.num_tasks, self.task)

    def forward(self, coef: Floats) -> Floats:
        return self.matrix @ coef.ravel()

    def backward(self, values: Floats) -> Floats:
        return (self.matrix.T @ values).reshape(-1, self.num_tasks)

    def moments(self, weights: Floats) -> Moments:
        squares = ((self.matrix**2).T @ weights).reshape(-1, self.num_tasks)
        return Moments(self.sum_by_task(weights), self.backward(weights), squares)

    def sum_by_task(self, values: Floats) -> Floats:
        return np.bincount(self.task, values, self.num_tasks).astype(float)

    def per_observation(self, values: NDArray[_Scalar]) -> NDArray[_Scalar]:
        return values[self.task]
