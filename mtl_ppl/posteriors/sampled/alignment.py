"""Turn every draw to face one way, so that averages and R-hat of clusters and factors make sense.

Labels are matched by the tasks that they hold (Stephens 2000), and factors by least squares.
"""

import jax
import numpy as np

from mtl_ppl.core.analysis import analyse
from mtl_ppl.core.joint import Joint
from mtl_ppl.data.columns import Floats
from mtl_ppl.posteriors.sampled.symmetries import (
    Search,
    Strand,
    Symmetry,
    SymmetryKind,
    gather,
    may_relabel,
    to_sticks,
    to_weights,
    turned,
)
from mtl_ppl.priors.base import Values
from mtl_ppl.support.deferred import optimize

# The first round faces the reference, and each later one the average of the round before.
_ROUNDS = 3


def aligned(joint: Joint, draws: Values, reference: Values) -> Values:
    """Return those of the sites, memberships and sources that aligning changes."""
    if not may_relabel(joint):
        return {}
    analysis = analyse(joint)
    joint, sticks = jax.device_put(joint), analysis.names("sticks")
    draws = draws | {name: to_weights(draws[name]) for name in sticks}
    search = Search(joint, {name: values[-1] for name, values in draws.items()})
    if not (symmetries := search.symmetries()):
        return {}

    firm = {*search.names.latent} - {*search.names.local, *analysis.names("integrated")}
    guides = [_guide(symmetry, symmetries, firm) for symmetry in symmetries]
    moving = {name for own in symmetries for strand in own.strands for name, _ in strand}
    for _ in range(_ROUNDS):
        for symmetry, (strands, signless) in zip(symmetries, guides, strict=True):
            overlap = np.sum([_overlap(draws, reference, strand) for strand in strands], axis=0)
            draws = turned(draws, symmetry.strands, _best(symmetry.kind, overlap, signless))
        reference = {name: draws[name].mean(axis=0) for name in moving}

    # A deterministic site may be any function of the others, so it is computed again.
    latent = search.names.latent
    each = zip(*(draws[name] for name in latent), strict=True)
    again = [search.view(dict(zip(latent, one, strict=True))).variables for one in each]
    computed = {n: np.stack([one[n] for one in again]) for n in again[0] if n not in latent}
    return {n: to_sticks(draws[n]) if n in sticks else draws[n] for n in moving} | computed


def _guide(symmetry: Symmetry, others: list[Symmetry], firm: set[str]) -> tuple[list[Strand], bool]:
    """Return the strands to match, and whether their signs are still to be chosen.

    Atoms and local sites are matched only if nothing `firm` is at hand: many are mostly noise.
    """
    if symmetry.membership is not None:
        return [symmetry.membership], False
    flipping = [
        strand for own in others if own.kind is SymmetryKind.SIGNS for strand in own.strands
    ]
    signless = [strand for strand in symmetry.strands if strand in flipping]
    strands = signless or list(symmetry.strands)
    return [strand for strand in strands if strand[0][0] in firm] or strands, bool(signless)


def _overlap(draws: Values, reference: Values, strand: Strand) -> Floats:
    """Return, for each draw, the product of each of its parts with each of the reference's."""
    ours, theirs = gather(draws, strand), gather(reference, strand).reshape(-1, len(strand))
    return ours.reshape(len(ours), *theirs.shape).mT @ theirs


def _best(kind: SymmetryKind, overlap: Floats, signless: bool) -> Floats:
    """Return the matrix of this kind, for each draw, that gives the greatest overlap."""
    identity = np.eye(overlap.shape[-1])
    if kind is SymmetryKind.ROTATION:
        left, _, right = np.linalg.svd(overlap)
        return left @ right
    if kind is SymmetryKind.SIGNS:
        return np.where(overlap < 0, -identity, identity)
    gains = np.abs(overlap) if signless else overlap
    return identity[[optimize.linear_sum_assignment(own, maximize=True)[1] for own in gains]]
