"""Moves that EM cannot make by small steps: merging, splitting and reordering groups of tasks."""

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.priors.warm_start import Pilot

_TRIES = 3
_SWEEPS = 2
_MOST_RESEATED = 400


def regroupings(shares: Floats, pilot: Pilot) -> list[Floats]:
    """Return other shares, groups by tasks, with the largest group first, as the sticks favour."""
    add, places = pilot.team.sum, pilot.rough.deviations
    counts, sums = add((shares.sum(axis=1), shares @ places))
    (used,) = np.nonzero(counts > 0.5)
    centres = sums[used] / counts[used, None]
    proposals = [_reseated(shares, pilot), shares, *_merged(shares, used, centres, counts)]
    if len(used) < len(shares):
        proposals += _split(shares, used, centres, pilot, int(counts.argmin()))
    return [own[np.argsort(-add(own.sum(axis=1)), kind="stable")] for own in proposals]


def _reseated(shares: Floats, pilot: Pilot) -> Floats:
    """Move the worst-fitted tasks in turn to the group, or a new one, that predicts them best.

    The atoms are integrated out exactly here. EM averages the log-likelihood over an atom
    instead, so it never lets a task start a group, or join one that is still uncertain.
    """
    rough, members = pilot.rough, shares.argmax(axis=0)
    prior, seats = np.diag(1 / np.diagonal(rough.covariance)), np.eye(len(shares))[:, members]
    J, h, team = pilot.gram.tasks.square, rough.slopes, pilot.team
    groups = team.sum([np.tensordot(seats, J, 1), seats @ h, seats.sum(axis=1)])

    def solve(J: Floats, h: Floats, noise: float) -> Floats:
        return np.linalg.solve(noise * prior + J, h[:, :, None])[:, :, 0]

    def gains_at(centres: Floats) -> Floats:
        return ((h - np.einsum("kfg,kg->kf", J, centres) / 2) * centres).sum(axis=1)

    noise = rough.residual / pilot.gram.count if pilot.noise_unknown else 1.0
    gains = gains_at(solve(groups[0], groups[1], noise)[members])
    if pilot.noise_unknown:
        noise = max(noise - 2 * team.sum(gains.sum()) / pilot.gram.count, 1e-9 * noise)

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
    for rank in range(team.size):
        if rank == team.rank:
            misfits = np.argsort(gains / noise - evidence(J, h))
            reseat(misfits[: -(-_MOST_RESEATED // team.size)], *groups)
        groups = team.agreed(groups, rank)
    return np.eye(len(shares))[:, members]


def _merged(shares: Floats, used: Indices, centres: Floats, counts: Floats) -> list[Floats]:
    """Join the pairs that would add least to the scatter (Ward's criterion)."""
    first, second = np.triu_indices(len(used), 1)
    inverse = 1 / counts[used]
    costs = ((centres[first] - centres[second]) ** 2).sum(axis=1) / (
        inverse[first] + inverse[second]
    )
    proposals = []
    for pair in np.argsort(costs)[:_TRIES]:
        own = shares.copy()
        own[used[first[pair]]] += own[used[second[pair]]]
        own[used[second[pair]]] = 0.0
        proposals.append(own)
    return proposals


def _split(
    shares: Floats, used: Indices, centres: Floats, pilot: Pilot, spare: int
) -> list[Floats]:
    """Give a spare group half of a widely scattered one, or a task that is far from its own."""
    team, members = pilot.team, shares[used].argmax(axis=0)
    residuals = pilot.rough.deviations - centres[members]
    distances = (residuals**2).sum(axis=1)
    farthest = np.sort(team.join(np.sort(distances)[-_TRIES:]))[::-1][:_TRIES]
    movers = [distances == distance for distance in farthest]
    typical = np.median(team.gather(np.median(distances)))
    sizes, excess = team.sum(
        [np.bincount(members, x, len(used)) for x in (None, distances - typical)]
    )
    for group in np.argsort(-excess / np.sqrt(sizes + 1))[:_TRIES]:
        if sizes[group] > 1:
            own = residuals[members == group]
            axis = team.agreed(np.linalg.eigh(team.sum(own.T @ own)).eigenvectors[:, -1])
            movers.append((members == group) & (residuals @ axis > 0))
    return [np.where(moved, np.eye(len(shares))[:, [spare]], shares) for moved in movers]
