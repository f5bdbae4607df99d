"""Find the rows that the terms separate, from the design and the response alone.

A row's likelihood may rise for ever as its predictor moves one way, as a count of zero's does. So
each row gives one or two conditions aᵀd ≥ 0 on the directions d of the coefficients in which its
likelihood does not fall. A condition is separated if some d meets all of them, and that one
strictly. Maximum likelihood then runs off along d (Albert and Anderson 1984).

Ordered classes have thresholds between them, which are further entries of d.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse, special

from mtl_ppl.data.columns import Design, Floats, as_dense
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.span import Columns, NullSpace, enough_rows, sample_of
from mtl_ppl.data.table import Mask
from mtl_ppl.likelihoods.base import Ranks
from mtl_ppl.runtime.processes import ProcessGroup

_MOST_STEPS = 60
_RIDGE = 1e-13
# A Newton step raises the margin of a separated condition by about 1, or more. It shows separation
# once no margin falls by more than `_SLACK`, and it rules it out if none rises by `_NEARLY_ONE`.
_SLACK, _CLEAR_RISE, _NEARLY_ONE = 1e-6, 0.1, 0.9
# A column is named if its part in the direction is at least this share of the largest.
_LEAST_PART = 1e-3
# Up to this many columns are tested one by one, on this many conditions of each kind.
_MOST_TESTED, _TEST_CONDITIONS = 30, 1000


class Conditions(NamedTuple):
    """That sign × (a row's predictor - a threshold) must not fall."""

    columns: Columns
    observation: Indices
    row: Indices  # of the design
    sign: Floats
    threshold: Indices  # -1 for one that is held at zero
    num_thresholds: int

    @classmethod
    def of(
        cls, columns: Columns, row: Indices, ranks: Ranks, processes: ProcessGroup
    ) -> "Conditions":
        """Return the conditions of observations that have these rows of the design."""
        size = int(processes.gather(ranks.highest.max(initial=0)).max()) + 1
        counts = sum(np.bincount(own, minlength=size) for own in (ranks.lowest, ranks.highest))
        place = np.cumsum(processes.sum(counts) > 0) - 1  # among the classes that occur
        lowest, highest = place[ranks.lowest], place[ranks.highest]
        above, below = np.flatnonzero(highest > 0), np.flatnonzero(lowest < place[-1])
        observation = np.concatenate([above, below])
        held = int(columns.constant.any() or not ranks.learns_thresholds)
        return cls(
            columns=columns,
            observation=observation,
            row=row[observation],
            sign=np.repeat([1.0, -1.0], [len(above), len(below)]),
            threshold=np.concatenate([highest[above] - 1, lowest[below]]) - held,
            num_thresholds=max(int(place[-1]) - held, 0),
        )

    def matrix(self, chosen: Indices, basis: Floats | None = None) -> Design:
        """Return the vectors a of these conditions, or their products with a basis."""
        batches, start = [], 0
        for values in self.columns.batches(self.row[chosen]):
            own = chosen[start : start + values.shape[0]]
            start += len(own)
            thresholds = -1.0 * (self.threshold[own, None] == np.arange(self.num_thresholds))
            if sparse.issparse(values):
                both = sparse.hstack([values, sparse.csr_array(thresholds)], format="csr")
            else:
                both = np.hstack([values, thresholds])
            batches.append(_times(self.sign[own], both if basis is None else both @ basis))
        if any(map(sparse.issparse, batches)):
            return sparse.vstack([sparse.csr_array(batch) for batch in batches], format="csr")
        return np.vstack(batches)


class Separation(NamedTuple):
    separated: Mask  # for each condition
    parts: Floats  # the size of each column's part in the directions that separate them


def find_separation(conditions: Conditions, processes: ProcessGroup) -> Separation:
    """Return the conditions that are separated.

    Those that are not separated within a sample cannot be in the whole, and usually leave no
    direction open. Only the open directions are then searched, on the rows that they move.
    """
    num_columns = len(conditions.columns.places)
    size, every = num_columns + conditions.num_thresholds, np.arange(len(conditions.sign))
    sides = every[conditions.sign > 0], every[conditions.sign < 0]
    sample = np.concatenate([sample_of(side, enough_rows(size) // 2) for side in sides])
    matrix = conditions.matrix(sample)
    separated, direction = _separate(matrix, processes)
    if not processes.sum(len(every) - len(sample)):
        return Separation(separated, np.abs(direction[:num_columns]))

    rest = matrix[np.flatnonzero(~separated)]
    products, count = processes.sum((as_dense(rest.T @ rest), rest.shape[0]))
    null = NullSpace.of(products / max(count, 1))
    separated, basis = np.zeros(len(every), dtype=bool), null.basis / null.scale[:, None]
    if not basis.size:
        return Separation(separated, np.zeros(num_columns))
    matrix = conditions.matrix(every, basis)
    matrix[np.abs(matrix) <= null.tolerance] = 0.0
    is_moved = matrix.any(axis=1)
    separated[is_moved], direction = _separate(matrix[is_moved], processes)
    return Separation(separated, np.abs(basis @ direction)[:num_columns])


def separating_columns(
    conditions: Conditions, separation: Separation, processes: ProcessGroup
) -> Indices:
    """Return the design's positions of a few columns that suffice for the separation."""
    columns, separated = conditions.columns, separation.separated
    is_intercept = columns.constant & (columns.constant.sum() == 1)
    parts = np.where(is_intercept, 0.0, separation.parts)
    named = parts > _LEAST_PART * parts.max()
    if 1 < named.sum() <= _MOST_TESTED:
        kinds = np.flatnonzero(separated), np.flatnonzero(~separated)
        sample = np.concatenate([sample_of(kind, _TEST_CONDITIONS) for kind in kinds])
        matrix = conditions.matrix(sample)
        is_free = np.append(named | is_intercept, np.ones(conditions.num_thresholds, dtype=bool))
        for column in np.flatnonzero(named)[np.argsort(parts[named])]:
            is_free[column] = False
            without, _ = _separate(matrix[:, np.flatnonzero(is_free)], processes)
            is_free[column] = processes.sum((separated[sample] & ~without).sum()) > 0
        named &= is_free[: len(named)]
    return columns.places[named if named.any() else is_intercept]


def _separate(matrix: Design, processes: ProcessGroup) -> tuple[Mask, Floats]:
    """Return the rows that are separated, and the sum of unit directions that do it."""
    separated, total = np.zeros(matrix.shape[0], dtype=bool), np.zeros(matrix.shape[1])
    while processes.sum((~separated).sum()) and len(total):
        rest = matrix[np.flatnonzero(~separated)]
        if (direction := _direction(rest, processes)) is None:
            break
        # A large enough multiple of the earlier directions outweighs any harm that this one does.
        separated[~separated] = rest @ direction > _CLEAR_RISE
        total += direction / np.linalg.norm(direction)
    return separated, total


def _direction(matrix: Design, processes: ProcessGroup) -> Floats | None:
    """Return a d that raises some of the rows' margins and lowers none, or None if there is none.

    This runs Newton's method on Σ log(1 + exp(-aᵀd)). After any step, the weights
    λ = p (1 - (1 - p) rise) give Σ λ a = 0, where p is a row's probability of the wrong side. If
    they are all positive, no such d exists (Stiemke's theorem).
    """
    margins, point = np.zeros(matrix.shape[0]), np.zeros(matrix.shape[1])

    def largest(values: Floats) -> float:
        return float(processes.gather(values.max(initial=-np.inf)).max())

    def loss(margins: Floats) -> float:
        return float(processes.sum(np.logaddexp(0, -margins).sum()))

    for _ in range(_MOST_STEPS):
        wrong = special.expit(-margins)
        curvature = as_dense(matrix.T @ _times(wrong * (1 - wrong), matrix))
        step = _solve(*processes.sum((curvature, matrix.T @ wrong)))
        rises = matrix @ step
        if largest((1 - wrong) * rises) < _NEARLY_ONE:
            return None
        if largest(-rises) < _SLACK:
            return step
        length, before = 1.0, loss(margins)
        while loss(margins + length * rises) > before and length > _SLACK:
            length /= 2
        margins, point = margins + length * rises, point + length * step
        if largest(-margins) < -_CLEAR_RISE:
            return point
    return None


def _solve(curvature: Floats, slope: Floats) -> Floats:
    """Solve a system that may be singular."""
    scale = np.sqrt(np.diagonal(curvature))
    scale = np.where(scale > 0, scale, 1.0)
    scaled = curvature / scale / scale[:, None] + _RIDGE * len(scale) * np.eye(len(scale))
    return linalg.cho_solve(linalg.cho_factor(scaled), slope / scale) / scale


def _times(factors: Floats, matrix: Design) -> Design:
    """Multiply each row by its factor."""
    if sparse.issparse(matrix):
        return sparse.diags_array(factors, format="csr") @ matrix
    return factors[:, None] * matrix
