"""Which unknowns NUTS moves, and which are drawn by Gibbs steps between its trajectories."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from mtl_ppl.core.analysis import analyse
from mtl_ppl.engines.sampling.partition import Labels
from mtl_ppl.engines.sampling.regrouping import regrouped
from mtl_ppl.engines.sampling.target import Density, Target, split_position
from mtl_ppl.engines.sampling.task_moves import moved_tasks
from mtl_ppl.support.types import AnyArray


class Point(NamedTuple):
    """The state of a chain."""

    position: AnyArray
    labels: Labels | None = None  # if the prior has a Dirichlet process


class DensityOfTasks(Density, Protocol):
    """A density that holds a `Target`.

    That one's shared coordinates begin a position, and its tasks' follow all the shared ones.
    """

    @property
    def tasks(self) -> Target: ...

    def with_tasks(self, tasks: Target) -> Self: ...

    def tasks_at(self, position: Array) -> Target:
        """Return the target, given the values at this position of any other unknowns."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Kernel:
    """NUTS on all the coordinates of a density."""

    density: Density

    @property
    def name(self) -> str:
        return "NUTS"

    @property
    def held(self) -> list[slice]:
        """The coordinates that NUTS leaves to `gibbs`, in order."""
        return []

    @property
    def has_gibbs(self) -> bool:
        return False

    @property
    def moving(self) -> np.ndarray:
        """The positions of the coordinates that NUTS moves."""
        is_moving = np.ones(self.density.size, bool)
        for own in self.held:
            is_moving[own] = False
        return np.flatnonzero(is_moving)

    def given(self, labels: Labels | None) -> Density:
        return self.density

    def first_labels(self, chain: int, rng: np.random.Generator) -> Labels | None:
        return None

    def gibbs(self, point: Point, key: Array) -> Point:
        return point

    def draw(self, point: Point, key: Array) -> PyTree:
        return self.given(point.labels).draw(jnp.asarray(point.position), key)

    def task_terms(self, point: Point) -> Array:
        """Return each task's log density, which no relabelling or rotation changes."""
        density = self.given(point.labels)
        return density.terms(*split_position(density, jnp.asarray(point.position)))[1]

    def unwhitened(self) -> "Kernel | None":
        """Return the kernel in coordinates that owe nothing to EM's mode, if there are any."""
        return None

    def sites_along(self, direction: np.ndarray) -> list[str]:
        """Name the sites that a change of the moving coordinates mostly changes."""
        return []


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TaskKernel(Kernel):
    """NUTS within Gibbs, for the posterior of a multi-task model."""

    density: DensityOfTasks
    moves_tasks: bool = field(metadata={"static": True})

    @classmethod
    def of(cls, density: DensityOfTasks) -> "TaskKernel":
        analysis = analyse(density.tasks.joint)
        # The generic family's coordinates do not follow the shared sites, so the two move together.
        needs_nuts = analysis.exact or analysis.coupled or analysis.generic
        return cls(density, not needs_nuts and density.tasks.width > 0)

    @property
    def name(self) -> str:
        steps = ["Gibbs steps for each task"] * self.moves_tasks
        steps += ["Gibbs and split-merge steps for the groups"] * self.density.tasks.holds_labels
        return f"NUTS, with {' and '.join(steps)}" if steps else "NUTS"

    @property
    def has_gibbs(self) -> bool:
        return bool(self.held) or self.density.tasks.holds_labels

    @property
    def _of_tasks(self) -> slice:
        start, tasks = self.density.num_shared, self.density.tasks
        return slice(start, start + tasks.num_tasks * tasks.width)

    @property
    def held(self) -> list[slice]:
        tasks = self.density.tasks
        normal = slice(tasks.num_shared - tasks.num_normal, tasks.num_shared)
        return [normal] * bool(tasks.num_normal) + [self._of_tasks] * self.moves_tasks

    def given(self, labels: Labels | None) -> DensityOfTasks:
        return self.density.with_tasks(self.density.tasks._replace(labels=labels))

    def first_labels(self, chain: int, rng: np.random.Generator) -> Labels | None:
        """Start every other chain from EM's groups, and the rest from groups drawn at random."""
        tasks = self.density.tasks
        if tasks.labels is None:
            return None
        labels = np.asarray(tasks.labels)
        return rng.permutation(labels) if chain % 2 else labels

    def gibbs(self, point: Point, key: Array) -> Point:
        position, labels = jnp.asarray(point.position), point.labels
        tasks = self.given(labels).tasks_at(position)
        shared = position[: tasks.num_shared]
        _, values = split_position(self.density, position)
        for_tasks, for_shared = jax.random.split(key)
        if self.moves_tasks:
            values = moved_tasks(tasks, shared, values, for_tasks)
        if tasks.holds_labels:
            shared, labels = regrouped(tasks, shared, values, for_shared)
        elif tasks.num_normal:
            shared = tasks.with_fresh_normals(shared, for_shared)
        position = position.at[: len(shared)].set(shared)
        if self.moves_tasks:
            position = position.at[self._of_tasks].set(values.ravel())
        return Point(position, labels)

    def unwhitened(self) -> Kernel:
        return replace(self, density=self.density.with_tasks(self.density.tasks.unwhitened()))

    def sites_along(self, direction: np.ndarray) -> list[str]:
        change = np.zeros(self.density.size)
        change[self.moving] = direction
        return self.density.tasks.sites_along(change[: self.density.tasks.num_shared])
