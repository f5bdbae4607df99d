"""A rough fit of `Noisy`, from which the priors with local optima take their starts.

It is NumPy, so that it compiles nothing.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.times import Clock
from mtl_ppl.kernels.potential import Gram
from mtl_ppl.runtime.processes import ProcessGroup
from mtl_ppl.support.concurrency import cached_property

_STEPS = 12
_LLOYD_STEPS = 10
_SEEDINGS = 3
# Of each process's tasks, for the starts that need no more than a sample.
_MOST_POINTS = 20_000
# Times the residual standard deviation of one regression on all rows.
_MOST_NOISE = 10.0
# From less noise than this, in standard units, the first steps would be lost to rounding.
_LEAST_NOISE = 1e-3


class Rough(NamedTuple):
    """The estimates after a few steps of EM."""

    deviations: Float[np.ndarray, "tasks features"]  # of the posterior means, from their average
    covariance: Float[np.ndarray, "features features"]
    residual: float  # the sum of squares, with every task at that average
    slopes: Float[np.ndarray, "tasks features"]  # of minus half of it


@dataclass(frozen=True, eq=False)
class WarmStart:
    """What a prior's parts may consult for a start. Everything is in standard units."""

    gram: Gram
    spread: Floats  # a size of each coefficient that would explain the response
    noise_unknown: bool  # whether the Gram form is still to be divided by a noise variance
    processes: ProcessGroup = ProcessGroup()
    clock: Clock | None = None  # of the tasks, if the prior reads their times

    @property
    def duration(self) -> float:
        """The time from the first task to the last, in standard units."""
        assert self.clock is not None
        return float(self.clock.elapsed.max()) or 1.0

    @cached_property
    def rough(self) -> Rough:
        square, cross = self.gram.tasks.square, self.gram.tasks.cross
        total, count = self.gram.total, self.gram.count
        add, size = self.processes.sum, square.shape[1]
        num_tasks = add(len(square))
        pooled, left = _pooled_fit(total)
        point = np.append(pooled, -1.0)
        slope = -(square @ pooled[:size] + cross @ point[size:])
        noise = left / count / 2 if self.noise_unknown else 1.0
        target = np.diag(self.spread**2)
        mean, covariance = np.zeros(size), target / size
        for _ in range(_STEPS):
            cov = np.linalg.inv(np.linalg.inv(covariance) + square / noise)
            means = mean + np.einsum("kfg,kg->kf", cov, slope - square @ mean) / noise
            mean = add(means.sum(axis=0)) / num_tasks
            scatter = add(cov.sum(axis=0) + (means - mean).T @ (means - mean))
            level = (np.diagonal(scatter) / self.spread**2).mean() / num_tasks
            covariance = (scatter + size * level * target) / (num_tasks + size)
            if self.noise_unknown:
                second = cov + means[:, :, None] * means[:, None]
                residual = left + add((square * second).sum() - 2 * (slope * means).sum())
                noise = max(residual, 1e-9 * left) / count
        at_mean = slope - square @ mean
        left -= add((slope + at_mean).sum(axis=0)) @ mean
        return Rough(means - mean, covariance, left, at_mean)

    @cached_property
    def has_rows(self) -> Bool[np.ndarray, " tasks"]:
        """Mark the tasks whose rows say anything of their coefficients, or all if none does."""
        marked = self.gram.tasks.square.any(axis=(1, 2))
        return marked | ~marked.any()

    @cached_property
    def points(self) -> Float[np.ndarray, "tasks features"]:
        """An even sample of the deviations, in an order that the tasks' labels do not affect."""
        own = _by_length(self.rough.deviations[self.has_rows])
        return _by_length(self.processes.join(own[:: -(-len(own) // _MOST_POINTS)]))

    def clusters(self, number: int, rng: np.random.Generator) -> Float[np.ndarray, "number tasks"]:
        """Return nearly hard assignments from the best of a few k-means runs, largest first."""
        runs = [_k_means(self.points, number, rng) for _ in range(_SEEDINGS)]
        return self._around(min(runs, key=lambda x: _distances(x, self.points).min(axis=0).sum()))

    def rough_clusters(self, number: int, rng: np.random.Generator) -> Floats:
        """Return `clusters` around tasks that are picked at random."""
        return self._around(rng.choice(self.points, number, replace=number > len(self.points)))

    def _around(self, centres: Floats) -> Floats:
        number = len(centres)
        members = _distances(centres, self.rough.deviations).argmin(axis=0)
        sizes = self.processes.sum(np.bincount(members[self.has_rows], minlength=number))
        order = np.argsort(-sizes, kind="stable")
        return _nearly_hard(members, number)[order]

    def rings(self, number: int) -> Float[np.ndarray, "number tasks"]:
        """Return nearly hard assignments by distance from the mean, the nearest tasks first."""
        distances = (self.rough.deviations**2).sum(axis=1)
        edges = np.quantile((self.points**2).sum(axis=1), np.sqrt(np.arange(1, number) / number))
        return _nearly_hard(np.searchsorted(edges, distances), number)


def most_noise(gram: Gram) -> float:
    """Return the largest noise to start from, in standard units.

    From a start far above what one regression on all rows leaves, the tasks' differences look like
    nothing, and maximum likelihood sets their variance to a zero that it cannot leave.
    """
    if gram.count < 2 * len(gram.total):
        return np.inf
    _, left = _pooled_fit(gram.total)
    return max(_MOST_NOISE * float(np.sqrt(left / gram.count)), _LEAST_NOISE)


def _pooled_fit(total: Floats) -> tuple[Floats, float]:
    """Return the coefficients of one regression on all rows, and its residual sum of squares."""
    ridge = 1e-6 * np.diag(np.diagonal(total)[:-1] + 1e-12)
    pooled = np.linalg.solve(total[:-1, :-1] + ridge, total[:-1, -1]).astype(float)
    point = np.append(pooled, -1.0)
    return pooled, max(point @ total @ point, 1e-12 * total[-1, -1])


def _by_length(points: Floats) -> Floats:
    return points[np.argsort((points**2).sum(axis=1), kind="stable")]


def _nearly_hard(members: Indices, number: int) -> Floats:
    return 0.999 * np.eye(number)[:, members] + 0.001 / number


def _distances(centres: Floats, points: Floats) -> Floats:
    squares = (centres**2).sum(axis=1)[:, None] + (points**2).sum(axis=1)
    return np.maximum(squares - 2 * centres @ points.T, 0.0)


def _k_means(points: Floats, number: int, rng: np.random.Generator) -> Floats:
    """Return centres from k-means++. SciPy's fails on repeated points and empty clusters."""
    centres, nearest = np.zeros((number, points.shape[1])), np.ones(len(points))
    for index in range(number):
        chances = nearest + 1e-100
        centres[index] = points[rng.choice(len(points), p=chances / chances.sum())]
        own = _distances(centres[index, None], points)[0]
        nearest = np.minimum(nearest, own) if index else own
    earlier = np.full(len(points), -1)
    for _ in range(_LLOYD_STEPS):
        closest = _distances(centres, points).argmin(axis=0)
        if np.array_equal(closest, earlier):
            break
        members, earlier = np.eye(number)[:, closest] + 1e-12, closest
        centres = members @ points / members.sum(axis=1, keepdims=True)
    return centres
