"""Moves that EM cannot make by small steps: merging, splitting and reordering groups of tasks."""

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices

_TRIES = 3


def regroupings(shares: Floats, places: Floats) -> list[Floats]:
    """Return other shares, groups by tasks, given a rough estimate of each task.

    Each has its largest group first, as stick breaking favours.
    """
    counts = shares.sum(axis=1)
    (used,) = np.nonzero(counts > 0.5)
    centres = shares[used] @ places / counts[used, None]
    proposals = [shares, *_merged(shares, used, centres)]
    if len(used) < len(shares):
        proposals += _split(shares, used, centres, places, int(counts.argmin()))
    return [own[np.argsort(-own.sum(axis=1), kind="stable")] for own in proposals]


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
