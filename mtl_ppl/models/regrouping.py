"""Moves that EM cannot make by small steps: merging, splitting and reordering groups of tasks."""

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.pilot import Pilot

_TRIES = 3
_SWEEPS = 2
_MOST_RESEATED = 400


def regroupings(shares: Floats, pilot: Pilot) -> list[Floats]:
    """Return other shares, groups by tasks, with the largest group first, as the sticks favour."""
    counts, places = shares.sum(axis=1), pilot.rough.deviations
    (used,) = np.nonzero(counts > 0.5)
    centres = shares[used] @ places / counts[used, None]
    proposals = [_reseated(shares, pilot), shares, *_merged(shares, used, centres)]
    if len(used) < len(shares):
        proposals += _split(shares, used, centres, places, int(counts.argmin()))
    return [own[np.argsort(-own.sum(axis=1), kind="stable")] for own in proposals]


def _reseated(shares: Floats, pilot: Pilot) -> Floats:
    """Move the worst-fitted tasks in turn to the group, or a new one, that predicts them best.

    The atoms are integrated out exactly here. EM averages the log-likelihood over an atom
    instead, so it never lets a task start a group, or join one that is still uncertain.
    """
    rough, members = pilot.rough, shares.argmax(axis=0)
    prior, seats = np.diag(1 / np.diagonal(rough.covariance)), np.eye(len(shares))[:, members]
    J, h = pilot.gram.tasks.square, rough.slopes
    group_J, group_h, sizes = np.tensordot(seats, J, 1), seats @ h, seats.sum(axis=1)

    def solve(J: Floats, h: Floats, noise: float) -> Floats:
        return np.linalg.solve(noise * prior + J, h[:, :, None])[:, :, 0]

    def gains_at(centres: Floats) -> Floats:
        return ((h - np.einsum("kfg,kg->kf", J, centres) / 2) * centres).sum(axis=1)

    noise = rough.residual / pilot.gram.count if pilot.noise_unknown else 1.0
    gains = gains_at(solve(group_J, group_h, noise)[members])
    if pilot.noise_unknown:
        noise = max(noise - 2 * gains.sum() / pilot.gram.count, 1e-9 * noise)

    def evidence(J: Floats, h: Floats) -> Floats:
        explained = (h * solve(J, h, noise)).sum(axis=1) / noise
        return (explained - np.linalg.slogdet(prior + J / noise)[1]) / 2

    worst = np.argsort(gains / noise - evidence(J, h))[:_MOST_RESEATED]
    alone = evidence(group_J, group_h)

    def move(task: int, group: int, sign: int) -> None:
        for totals, own in [(group_J, J[task]), (group_h, h[task]), (sizes, 1)]:
            totals[group] += sign * own
        alone[group] = evidence(group_J[group, None], group_h[group, None])[0]

    for task in np.tile(worst, _SWEEPS):
        move(task, members[task], -1)
        odds = evidence(group_J + J[task], group_h + h[task]) - alone + np.log(np.maximum(sizes, 1))
        members[task] = odds.argmax()
        move(task, members[task], 1)
    return np.eye(len(shares))[:, members]


def _merged(shares: Floats, used: Indices, centres: Floats) -> list[Floats]:
    """Join the pairs that would add least to the scatter (Ward's criterion)."""
    first, second = np.triu_indices(len(used), 1)
    inverse = 1 / shares[used].sum(axis=1)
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
    shares: Floats, used: Indices, centres: Floats, places: Floats, spare: int
) -> list[Floats]:
    """Give a spare group half of a widely scattered one, or a task that is far from its own."""
    members = shares[used].argmax(axis=0)
    residuals = places - centres[members]
    distances = (residuals**2).sum(axis=1)
    movers = [np.arange(len(places)) == task for task in np.argsort(-distances)[:_TRIES]]
    sizes = np.bincount(members, minlength=len(used))
    excess = np.bincount(members, distances - np.median(distances), len(used)) / np.sqrt(sizes + 1)
    for group in np.argsort(-excess)[:_TRIES]:
        if sizes[group] > 1:
            axis = np.linalg.svd(residuals[members == group], full_matrices=False).Vh[0]
            movers.append((members == group) & (residuals @ axis > 0))
    return [np.where(moved, np.eye(len(shares))[:, [spare]], shares) for moved in movers]
