"""Moves that EM cannot make by small steps: merging, splitting and reordering groups of tasks.

Responsibilities are groups by tasks. If the groups are one member of a larger mixture, a task's
add up to less than 1. Every move keeps those sums, and only tasks that are mostly in the member
are moved.
"""

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.priors.warm_start import WarmStart

_TRIES = 3
_SWEEPS = 2
_MOST_REASSIGNED = 400
# A task is offered to so many groups, whose atoms fit it best, and to the smallest one.
_MOST_OFFERS = 16


def regroupings(responsibilities: Floats, warm_start: WarmStart) -> list[Floats]:
    """Return other responsibilities, each with the largest group first, as the sticks favour."""
    add, places = warm_start.processes.sum, warm_start.rough.deviations
    counts, sums = add((responsibilities.sum(axis=1), responsibilities @ places))
    (used,) = np.nonzero(counts > 0.5)
    if not len(used):
        return []
    centres = sums[used] / counts[used, None]
    proposals = [
        _reassigned(responsibilities, warm_start),
        responsibilities,
        *_merged(responsibilities, used, centres, counts),
    ]
    if len(used) < len(responsibilities):
        proposals += _split(responsibilities, used, centres, warm_start, int(counts.argmin()))
    return [each[np.argsort(-add(each.sum(axis=1)), kind="stable")] for each in proposals]


def _reassigned(responsibilities: Floats, warm_start: WarmStart) -> Floats:
    """Move the worst-fitted tasks in turn to the group, or a new one, that predicts them best.

    The atoms are integrated out exactly here. EM averages the log-likelihood over an atom
    instead, so it never lets a task start a group, or join one that is still uncertain.

    Symbols: J and h are the curvature and the slope of a log-likelihood, at the tasks' mean.
    """
    rough, gram, processes = warm_start.rough, warm_start.gram, warm_start.processes
    totals, members = responsibilities.sum(axis=0), responsibilities.argmax(axis=0)
    is_inside = totals > 0.5
    indicators = np.eye(len(responsibilities))[:, members] * is_inside
    prior, J, h = np.diag(1 / np.diagonal(rough.covariance)), gram.tasks.square, rough.slopes
    group_J, group_h, sizes = processes.sum(
        [np.tensordot(indicators, J, 1), indicators @ h, indicators.sum(axis=1)]
    )

    def solve(J: Floats, h: Floats, noise: float) -> Floats:
        return np.linalg.solve(noise * prior + J, h[:, :, None])[:, :, 0]

    noise = rough.residual / gram.count if warm_start.noise_unknown else 1.0
    places = np.where(is_inside[:, None], solve(group_J, group_h, noise)[members], rough.deviations)
    gains = ((h - np.einsum("kfg,kg->kf", J, places) / 2) * places).sum(axis=1)
    if warm_start.noise_unknown:
        noise = max(noise - 2 * processes.sum(gains.sum()) / gram.count, 1e-9 * noise)

    def evidence(J: Floats, h: Floats) -> Floats:
        explained = (h * solve(J, h, noise)).sum(axis=1) / noise
        return (explained - np.linalg.slogdet(prior + J / noise).logabsdet) / 2

    def reassign(worst: Indices) -> None:
        before, atoms = evidence(group_J, group_h), solve(group_J, group_h, noise)

        def move(task: int, group: int, sign: int) -> None:
            group_J[group] += sign * J[task]
            group_h[group] += sign * h[task]
            sizes[group] += sign
            before[group] = evidence(group_J[group, None], group_h[group, None])[0]
            atoms[group] = solve(group_J[group, None], group_h[group, None], noise)[0]

        for task in np.tile(worst, _SWEEPS):
            move(task, members[task], -1)
            misfits = np.where(sizes > 0, ((atoms @ J[task] / 2 - h[task]) * atoms).sum(1), np.inf)
            near = np.union1d(np.argsort(misfits)[:_MOST_OFFERS], sizes.argmin())
            log_odds = evidence(group_J[near] + J[task], group_h[near] + h[task]) - before[near]
            members[task] = near[(log_odds + np.log(np.maximum(sizes[near], 1))).argmax()]
            move(task, members[task], 1)

    # Processes take turns, or they would all start their new groups in the same place.
    for rank in range(processes.size):
        if rank == processes.rank:
            by_misfit = np.argsort(gains / noise - evidence(J, h))
            reassign(by_misfit[is_inside[by_misfit]][: -(-_MOST_REASSIGNED // processes.size)])
        group_J, group_h, sizes = processes.broadcast([group_J, group_h, sizes], rank)
    return np.eye(len(responsibilities))[:, members] * totals


def _merged(
    responsibilities: Floats, used: Indices, centres: Floats, counts: Floats
) -> list[Floats]:
    """Join the pairs that would add least to the scatter (Ward's criterion)."""
    first, second = np.triu_indices(len(used), 1)
    inverse = 1 / counts[used]
    distances = ((centres[first] - centres[second]) ** 2).sum(axis=1)
    proposals = []
    for pair in np.argsort(distances / (inverse[first] + inverse[second]))[:_TRIES]:
        merged = responsibilities.copy()
        merged[used[first[pair]]] += merged[used[second[pair]]]
        merged[used[second[pair]]] = 0.0
        proposals.append(merged)
    return proposals


def _split(
    responsibilities: Floats, used: Indices, centres: Floats, warm_start: WarmStart, spare: int
) -> list[Floats]:
    """Give a spare group half of a widely scattered one, or a task that is far from its own."""
    processes, members = warm_start.processes, responsibilities[used].argmax(axis=0)
    totals = responsibilities.sum(axis=0)
    is_inside = totals > 0.5
    residuals = (warm_start.rough.deviations - centres[members]) * is_inside[:, None]
    distances = (residuals**2).sum(axis=1)
    farthest = np.sort(processes.join(np.sort(distances)[-_TRIES:]))[::-1][:_TRIES]
    movers = [is_inside & (distances == distance) for distance in farthest]

    own_median = np.median(distances[is_inside]) if is_inside.any() else 0.0
    typical = np.median(processes.gather(own_median))
    sizes, excess = processes.sum(
        [np.bincount(members, is_inside * x, len(used)) for x in (1.0, distances - typical)]
    )
    for group in np.argsort(-excess / np.sqrt(sizes + 1))[:_TRIES]:
        if sizes[group] > 1:
            scatter = residuals[members == group].T @ residuals[members == group]
            axis = processes.broadcast(np.linalg.eigh(processes.sum(scatter)).eigenvectors[:, -1])
            movers.append((members == group) & (residuals @ axis > 0))
    in_spare = np.eye(len(responsibilities))[:, [spare]] * totals
    return [np.where(moved, in_spare, responsibilities) for moved in movers]
