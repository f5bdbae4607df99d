"""How EM first assigns tasks to a mixture's components, and how it regroups them later.

Responsibilities are components by tasks. A Dirichlet process has starts and moves of its own. They
act on its rows, wherever it is among nested mixtures.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mtl_ppl.core.analysis import ModelAnalysis
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.families.slots import Role
from mtl_ppl.priors.parts.dirichlet import Sticks
from mtl_ppl.priors.parts.regrouping import regroupings
from mtl_ppl.priors.warm_start import WarmStart

_K_MEANS_STARTS = 6
_RECRUITMENTS = 3


class _Process(NamedTuple):
    sticks: Sticks
    rows: Indices  # its components


def _processes(analysis: ModelAnalysis) -> list[_Process]:
    found = []
    for part, placement in analysis.parts:
        if isinstance(part, Sticks) and placement.role is Role.WEIGHTS:
            depth = len(placement.path)
            rows = np.flatnonzero([path[:depth] == placement.path for path in analysis.paths])
            found.append(_Process(part, rows))
    return found


def first_responsibilities(
    analysis: ModelAnalysis, warm_start: WarmStart, rng: np.random.Generator, are_alike: bool
) -> list[Floats]:
    """Return distinct ways to assign the tasks, one for each start.

    If the components `are_alike`, starts that differ only in their order are the same.
    A Dirichlet process first gets its tasks as if it were one component, and then divides them.
    """
    if analysis.discrete and analysis.one_mean:  # The prior's own values tell them apart.
        return [np.full((analysis.components, len(warm_start.has_rows)), 1 / analysis.components)]
    processes = _processes(analysis)
    leaders = np.arange(analysis.components)
    for process in processes:
        leaders[process.rows] = process.rows[0]
    distinct, members = np.unique(leaders, return_inverse=True)
    among = _among_members(len(distinct), warm_start, rng, are_alike)
    within = [process.sticks.first_responsibilities(warm_start, rng) for process in processes]
    starts = []
    for index in range(max(map(len, [among, *within]))):
        start = among[index % len(among)][members]
        for process, choices in zip(processes, within, strict=True):
            start[process.rows] *= choices[index % len(choices)]
        starts.append(start)
    differs = warm_start.processes.sum(
        np.array([[not np.array_equal(a, b) for b in starts] for a in starts])
    )
    return [start for index, start in enumerate(starts) if differs[index, :index].all()]


def _among_members(
    number: int, warm_start: WarmStart, rng: np.random.Generator, are_alike: bool
) -> list[Floats]:
    """Group the tasks by where they are, by how far out they are, and not at all."""
    if number == 1:
        return [np.ones((1, len(warm_start.has_rows)))]
    by_place = [warm_start.clusters(number, rng) for _ in range(_K_MEANS_STARTS)]
    by_size = warm_start.rings(number)
    evenly = np.full_like(by_size, 1 / number)
    if are_alike:
        return [*by_place, by_size, evenly]
    # Components that differ in kind may suit a group in either order.
    return [*by_place, by_place[0][::-1], by_size, by_size[::-1], evenly]


def proposals(
    analysis: ModelAnalysis, responsibilities: Floats, warm_start: WarmStart
) -> Iterator[Floats]:
    """Yield other responsibilities that may lead to a better optimum."""
    for process in _processes(analysis):
        for regrouped in regroupings(responsibilities[process.rows], warm_start):
            proposal = responsibilities.copy()
            proposal[process.rows] = regrouped
            yield proposal
        if len(process.rows) < analysis.components:
            yield from _recruitments(process.rows, responsibilities, warm_start)


def _recruitments(
    rows: Indices, responsibilities: Floats, warm_start: WarmStart
) -> Iterator[Floats]:
    """Give an empty atom a group of similar tasks that other members of the mixture have."""
    add, inside = warm_start.processes.sum, responsibilities[rows]
    counts, is_outside = add(inside.sum(axis=1)), inside.sum(axis=0) < 0.5
    if counts.min() > 0.5:
        return
    in_spare = np.eye(len(responsibilities))[:, rows[[counts.argmin()]]]
    groups = (warm_start.clusters(2 * len(rows), np.random.default_rng(0)) > 0.5) & is_outside
    sizes = add(groups.sum(axis=1))
    for group in np.argsort(-sizes, kind="stable")[:_RECRUITMENTS]:
        if sizes[group] > 1:
            yield np.where(groups[group], in_spare, responsibilities)


def larger_truncations(analysis: ModelAnalysis, counts: Floats) -> dict[str, int]:
    """Return twice the number of atoms for each process whose atoms all have tasks."""
    return {
        process.sticks.sticks: 2 * process.sticks.size
        for process in _processes(analysis)
        if process.sticks.is_full(counts[process.rows])
    }


def among(grown: ModelAnalysis, earlier: ModelAnalysis, responsibilities: Floats) -> Floats:
    """Return the responsibilities in a model with more atoms, which have no tasks yet."""
    by_path = dict(zip(earlier.paths, responsibilities, strict=True))
    return np.stack([by_path.get(path, 0 * responsibilities[0]) for path in grown.paths])
