"""Undo label switching, sign flips and rotations across draws.

Without this, the averages and R-hat of clusters and factors would mean nothing. Labels are matched
by the tasks that they hold (Stephens 2000), and factors by least squares.
"""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from mtl_ppl.core.analysis import analyse
from mtl_ppl.core.joint import Joint
from mtl_ppl.data.columns import Floats
from mtl_ppl.posteriors.sampled.symmetries import (
    ColumnGroup,
    Symmetry,
    SymmetryKind,
    SymmetrySearch,
    gather,
    may_have_symmetries,
    run_model,
    site_of,
    to_sticks,
    to_weights,
    transformed,
)
from mtl_ppl.runtime.backend import device_put
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.support.deferred import optimize
from mtl_ppl.support.types import Values

# The first round aligns to the reference, and each later one to the average of the round before.
_ROUNDS = 3


class _Criterion(NamedTuple):
    """What is compared with the reference, to choose a symmetry's matrix for each draw."""

    groups: list[ColumnGroup]
    ignore_signs: bool  # because another symmetry chooses them


def aligned(joint: Joint, draws: Values, reference: Values) -> Values:
    """Align draws of the sites, memberships and sources. Return only those that may change."""
    if not may_have_symmetries(joint):
        return {}
    analysis = analyse(joint)
    sticks = analysis.names("sticks")
    draws = draws | {name: to_weights(draws[name]) for name in sticks}
    last_draw = {name: values[-1] for name, values in draws.items()}
    search = SymmetrySearch(device_put(joint), last_draw)
    if not (symmetries := search.symmetries()):
        return {}

    # Atoms and local sites are poor things to match by, since many of them are mostly noise.
    reliable = {*search.names.latent} - {*search.names.local, *analysis.names("integrated")}
    criteria = [_criterion(symmetry, symmetries, reliable) for symmetry in symmetries]
    groups = [group for symmetry in symmetries for group in symmetry.groups]
    affected = {column.site for group in groups for column in group}
    for _ in range(_ROUNDS):
        for symmetry, criterion in zip(symmetries, criteria, strict=True):
            overlaps = [_overlap(draws, reference, group) for group in criterion.groups]
            matrices = _best_matrices(
                symmetry.kind, np.sum(overlaps, axis=0), criterion.ignore_signs
            )
            draws = transformed(draws, symmetry.groups, matrices)
        reference = {name: draws[name].mean(axis=0) for name in affected}

    changed = {name: to_sticks(draws[name]) if name in sticks else draws[name] for name in affected}
    return changed | _deterministic_sites(joint, search, draws)


def _deterministic_sites(joint: Joint, search: SymmetrySearch, draws: Values) -> Values:
    """Compute these again for each draw, since they may be any function of the latent sites."""
    latent = search.names.latent
    left_out = frozenset({*latent, *(search.names.local - draws.keys())})
    return jax.tree.map(np.asarray, _variables(joint, {x: draws[x] for x in latent}, left_out))


@partial(jit, static_argnames="left_out")
def _variables(joint: Joint, draws: Values, left_out: frozenset[str]) -> Values:
    def of_draw(draw: Values) -> Values:
        return {
            name: x for name, x in run_model(joint, draw).variables.items() if name not in left_out
        }

    return jax.lax.map(of_draw, draws)


def _criterion(symmetry: Symmetry, symmetries: list[Symmetry], reliable: set[str]) -> _Criterion:
    """Match by memberships if there are any, and otherwise by reliable sites if there are any."""
    if symmetry.membership is not None:
        return _Criterion([symmetry.membership], ignore_signs=False)
    flippable = [
        group for other in symmetries if other.kind is SymmetryKind.SIGNS for group in other.groups
    ]
    sign_free = [group for group in symmetry.groups if group in flippable]
    groups = sign_free or list(symmetry.groups)
    preferred = [group for group in groups if site_of(group) in reliable]
    return _Criterion(preferred or groups, ignore_signs=bool(sign_free))


def _overlap(draws: Values, reference: Values, group: ColumnGroup) -> Floats:
    """Return, for each draw, the inner products of its columns with the reference's."""
    of_draws = gather(draws, group)
    of_reference = gather(reference, group).reshape(-1, len(group))
    return of_draws.reshape(len(of_draws), *of_reference.shape).mT @ of_reference


def _best_matrices(kind: SymmetryKind, overlap: Floats, ignore_signs: bool) -> Floats:
    """Return, for each draw, the matrix of this kind that brings it closest to the reference."""
    identity = np.eye(overlap.shape[-1])
    if kind is SymmetryKind.ROTATION:
        svd = np.linalg.svd(overlap)  # the orthogonal Procrustes problem
        return svd.U @ svd.Vh
    if kind is SymmetryKind.SIGNS:
        return np.where(overlap < 0, -identity, identity)
    scores = np.abs(overlap) if ignore_signs else overlap
    assignments = (optimize.linear_sum_assignment(score, maximize=True) for score in scores)
    return identity[[columns for _, columns in assignments]]
