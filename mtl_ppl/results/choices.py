"""Predict choices, from the joint posterior of each set's utilities.

An alternative's probability depends on the whole set. So the utilities are evaluated at fixed
points, and each alternative gets its log odds against the rest of its set at every point.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import special

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.comparisons import comparisons_of
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.table import Table
from mtl_ppl.data.units import Units
from mtl_ppl.kernels.mixtures import LOG_WEIGHTS, NODES, NormalMixture
from mtl_ppl.kernels.points import even_points
from mtl_ppl.likelihoods.base import RowContext
from mtl_ppl.results.task_index.base import PredictedRows, Predictor

Statistic = Callable[[NormalMixture, RowContext, Indices], Floats]

_NUM_POINTS = 1024
# With more components than this, as under a sampler, each takes only a few of the points.
_FEW_COMPONENTS, _POINTS_OF_A_DRAW = 100, 4
_VALUES_AT_ONCE, _VALUES_IN_CACHE = 1 << 23, 1 << 17


class Utilities(NamedTuple):
    """The posterior of some sets of one size: each component's utilities are mean + root · ε."""

    observations: Indices
    members: Indices  # sets by alternatives: their rows of the design
    mean: Float[np.ndarray, "components sets alternatives"]
    root: Float[np.ndarray, "components sets alternatives size"]
    log_weights: Float[np.ndarray, "components sets"]

    def select(self, sets: slice) -> "Utilities":
        return Utilities(
            observations=self.observations[sets],
            members=self.members[sets],
            mean=self.mean[:, sets],
            root=self.root[:, sets],
            log_weights=self.log_weights[:, sets],
        )


def joint_utilities(
    table: Table,
    units: Units,
    of_design: Callable[[Indices, Floats], list[PredictedRows]],
    values_per_row: int,
    most_variance: float = np.inf,
) -> Iterator[Utilities]:
    """Yield the utilities of all the sets, given `Predictor.of_design`."""
    for own in comparisons_of(table, units, values_each=values_per_row):
        for predicted in of_design(own.observations, own.design):
            found, eta = np.searchsorted(own.observations, predicted.rows), predicted.eta
            loadings = np.pad(own.loadings[found], ((0, 0), (1, 0), (0, 0)))
            mean = np.einsum("njp,cnp->cnj", loadings, eta.mean)
            mean[..., 1:] += own.offset[found]
            root = np.zeros((*mean.shape, 0))
            if eta.variance.any():
                # The first coordinates of the points are the most even, and get the most variance.
                variances, axes = (x[..., ::-1] for x in np.linalg.eigh(eta.variance))
                axes *= np.where(axes.sum(axis=2, keepdims=True) < 0, -1.0, 1.0)
                root = loadings @ (axes * np.sqrt(variances.clip(0, most_variance))[:, :, None])
            yield Utilities(predicted.rows, own.members[found], mean, root, eta.log_weights)


def independent_utilities(table: Table, of_classes: Predictor) -> Iterator[Utilities]:
    """Yield the utilities of a table's classes, given a predictor of each on its own."""
    assert table.alternatives is not None
    count = table.alternatives.num_classes
    order = np.argsort(table.alternatives.rank[:count])
    step = count * max(1, _VALUES_AT_ONCE // (count * max(count, of_classes.values_per_row)))
    for start in range(0, len(table.task) * count, step):
        ((rows, eta, *_),) = of_classes.of_rows(slice(start, start + step))
        members, mean, variance = (
            x.reshape(*x.shape[:-1], -1, count)[..., order] for x in (rows, eta.mean, eta.variance)
        )
        root = np.sqrt(variance.clip(0))[..., None] * np.eye(count, count if variance.any() else 0)
        yield Utilities(members[:, 0] // count, members, mean, root, eta.log_weights[:, ::count])


def per_choice(
    table: Table, utilities: Iterator[Utilities], statistic: Statistic, chosen: Floats | None
) -> Floats:
    """Return a statistic of each alternative or, given the coded response, of each chosen one.

    They are on the last axis, in the table's order.
    """
    assert table.alternatives is not None
    is_chosen = None if chosen is None else table.alternatives.is_chosen(chosen)
    no_stats, places = np.zeros((1, 0, 0)), [np.zeros(0, np.intp)]
    # An empty table has no sets, and this gives its result a shape.
    nothing = NormalMixture(*np.zeros((3, 1, 0)))
    results = [statistic(nothing, RowContext(None, None, no_stats, np.zeros(0)), places[0])]
    for own in (some for batch in utilities for some in _in_batches(batch)):
        log_odds, log_weights = _log_odds(own)
        context = RowContext(None, None, no_stats)
        if is_chosen is None:
            rows, log_odds = own.members.ravel(), log_odds.reshape(own.members.size, -1)
            log_weights = log_weights.repeat(own.members.shape[1], axis=0)
        else:
            rows, marks = own.observations, is_chosen[own.members]
            chances = np.einsum("nd,njd->nj", np.exp(log_weights), special.expit(log_odds))
            context = context._replace(best_rival=(chances * ~marks).max(axis=1))
            log_odds = log_odds[marks]
        eta = NormalMixture(log_odds.T, np.broadcast_to(0.0, log_odds.T.shape), log_weights.T)
        results.append(statistic(eta, context, rows))
        places.append(rows)
    return np.concatenate(results, axis=-1)[..., np.argsort(np.concatenate(places))]


def _in_batches(utilities: Utilities) -> Iterator[Utilities]:
    num_components, num_sets, size, width = utilities.root.shape
    step = max(1, _VALUES_IN_CACHE // (_points(num_components, width)[1].size * size))
    return (utilities.select(slice(start, start + step)) for start in range(0, num_sets, step))


@cache
def _points(num_components: int, size: int) -> tuple[Floats, Floats]:
    """Return each component's points, and their log weights."""
    if not size:
        return np.zeros((num_components, 1, 0)), np.zeros((num_components, 1))
    if num_components > _FEW_COMPONENTS:
        count = _POINTS_OF_A_DRAW // 2
        half = np.random.default_rng(0).permutation(even_points(size, num_components * count))
        half = half[: num_components * count].reshape(num_components, count, size)
        points = np.concatenate([half, -half], axis=1)
        return points, np.full(points.shape[:2], -np.log(_POINTS_OF_A_DRAW))
    points, log_weights = NODES[:, None], LOG_WEIGHTS
    if size > 1:
        points = even_points(size, _NUM_POINTS // 2)
        log_weights = np.full(len(points), -np.log(len(points)))
    return np.tile(points, (num_components, 1, 1)), np.tile(log_weights, (num_components, 1))


def _log_odds(utilities: Utilities) -> tuple[Floats, Floats]:
    """Return sets by alternatives by points, and each set's log weights of the points."""
    num_components, num_sets, size, width = utilities.root.shape
    points, log_weights = _points(num_components, width)
    values = utilities.root.reshape(num_components, num_sets * size, width) @ points.mT
    values += utilities.mean.reshape(num_components, -1, 1)
    values = values.swapaxes(0, 1).reshape(num_sets, size, -1)
    values -= values.max(axis=1, keepdims=True)
    terms = np.exp(values)
    rest = np.subtract(terms.sum(axis=1, keepdims=True), terms, out=terms)
    values -= np.log(np.maximum(rest, np.finfo(float).tiny, out=rest), out=rest)
    return values, (utilities.log_weights.T[..., None] + log_weights).reshape(num_sets, -1)
