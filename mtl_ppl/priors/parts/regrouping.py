"""Moves that EM cannot make by small steps: merging, splitting and reordering groups of tasks."""

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.priors.warm_start import WarmStart

_TRIES = 3
_SWEEPS = 2
_MOST_RESEATED = 400


def regroupings(responsibilities: Floats, warm_start: WarmStart) -> list[Floats]:
    """Return other shares, groups by tasks, with the largest group first, as the sticks favour."""
    add, places = warm_start.processes.sum, warm_start.rough.deviations
    counts, sums = add((responsibilities.sum(axis=1), responsibilities @ places))
    (used,) = np.nonzero(counts > 0.5)
    centres = sums[used] / counts[used, None]
    proposals = [
        _reseated(responsibilities, warm_start),
        responsibilities,
        *_merged(responsibilities, used, centres, counts),
    ]
    if len(used) < len(responsibilities):
        proposals += _split(responsibilities, used, centres, warm_start, int(counts.argmin()))
    return [own[np.argsort(-add(own.sum(axis=1)), kind="stable")] for own in proposals]


def _reseated(responsibilities: Floats, warm_start: WarmStart) -> Floats:
    """Move the worst-fitted tasks in turn to the group, or a new one, that predicts them best.

    The atoms are integrated out exactly here. EM averages the log-likelihood over an atom
    instead, so it never lets a task start a group, or join one that is still uncertain.
    """
    rough, members = warm_start.rough, responsibilities.argmax(axis=0)
    prior, seats = (
        np.diag(1 / np.diagonal(rough.covariance)),
        np.eye(len(responsibilities))[:, members],
    )
    J, h, processes = warm_start.gram.tasks.square, rough.slopes, warm_start.processes
    groups = processes.sum([np.tensordot(seats, J, 1), seats @ h, seats.sum(axis=1)])

    def solve(J: Floats, h: Floats, noise: float) -> Floats:
        return np.linalg.solve(noise * prior + J, h[:, :, None])[:, :, 0]

    def gains_at(centres: Floats) -> Floats:
        return ((h - np.einsum("kfg,kg->kf", J, centres) / 2) * centres).sum(axis=1)

    noise = rough.residual / warm_start.gram.count if warm_start.noise_unknown else 1.0
    gains = gains_at(solve(groups[0], groups[1], noise)[members])
    if warm_start.noise_unknown:
        noise = max(noise - 2 * processes.sum(gains.sum()) / warm_start.gram.count, 1e-9 * noise)

    def evidence(J: Floats, h: Floats) -> Floats:
        explained = (h * solve(J, h, noise)).sum(axis=1) / noise
        return (explained - np.linalg.slogdet(prior + J / noise)[1]) / 2

    def reseat(worst: Indices, group_J: Floats, group_h: Floats, sizes: Floats) -> None:
        alone = evidence(group_J, group_h)

        def move(task: int, group: int, sign: int) -> None:
            for totals, own in [(group_J, J[task]), (group_h, h[task]), (sizes, 1)]:
                totals[group] += sign * own
            alone[group] = evidence(group_J[group, None], group_h[group, None])[0]

        for task in np.tile(worst, _SWEEPS):
            move(task, members[task], -1)
            odds = evidence(group_J + J[task], group_h + h[task]) - alone
            members[task] = (odds + np.log(np.maximum(sizes, 1))).argmax()
            move(task, members[task], 1)

    # Processes take turns, or they would all start their new groups in the same place.
    for rank in range(processes.size):
        if rank == processes.rank:
            misfits = np.argsort(gains / noise - evidence(J, h))
            reseat(misfits[: -(-_MOST_RESEATED // processes.size)], *groups)
        groups = processes.agreed(groups, rank)
    return np.eye(len(responsibilities))[:, members]


def _merged(
    responsibilities: Floats, used: Indices, centres: Floats, counts: Floats
) -> list[Floats]:
    """Join the pairs that would add least to the scatter (Ward's criterion)."""
    first, second = np.triu_indices(len(used), 1)
    inverse = 1 / counts[used]
    costs = ((centres[first] - centres[second]) ** 2).sum(axis=1) / (
        inverse[first] + inverse[second]
    )
    proposals = []
    for pair in np.argsort(costs)[:_TRIES]:
        own = responsibilities.copy()
        own[used[first[pair]]] += own[used[second[pair]]]
        own[used[second[pair]]] = 0.0
        proposals.append(own)
    return proposals


def _split(
    responsibilities: Floats, used: Indices, centres: Floats, warm_start: WarmStart, spare: int
) -> list[Floats]:
    """Give a spare group half of a widely scattered one, or a task that is far from its own."""
    processes, members = warm_start.processes, responsibilities[used].argmax(axis=0)
    residuals = warm_start.rough.deviations - centres[members]
    distances = (residuals**2).sum(axis=1)
    farthest = np.sort(processes.join(np.sort(distances)[-_TRIES:]))[::-1][:_TRIES]
    movers = [distances == distance for distance in farthest]
    typical = np.median(processes.gather(np.median(distances)))
    sizes, excess = processes.sum(
        [np.bincount(members, x, len(used)) for x in (None, distances - typical)]
    )
    for group in np.argsort(-excess / np.sqrt(sizes + 1))[:_TRIES]:
        if sizes[group] > 1:
            own = residuals[members == group]
            axis = processes.agreed(np.linalg.eigh(processes.sum(own.T @ own)).eigenvectors[:, -1])
            movers.append((members == group) & (residuals @ axis > 0))
    return [
        np.where(moved, np.eye(len(responsibilities))[:, [spare]], responsibilities)
        for moved in movers
    ]
