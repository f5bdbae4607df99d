"""Choose the points at which a kernel is approximated. A saved fit holds them, so none is a row."""

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.table import Mask
from mtl_ppl.support.saving import FEWEST_ROWS

_MOST_INPUTS = 4000


def landmarks_for(inputs: Floats, is_shared: Mask, most: int) -> Floats:
    """Return points that are spread as these distinct, sorted inputs are, in sorted order.

    An input that several tasks share belongs to no one row, and can be a landmark itself.
    """
    if (grid := _grid_through(inputs, most)) is not None:
        return grid
    shared, others = inputs[is_shared], inputs[~is_shared]
    if len(shared) and len(others) < FEWEST_ROWS:
        return evenly(shared, most)
    shared = evenly(shared, int(np.ceil((most - 1) * is_shared.mean())))
    return np.unique(np.vstack([shared, points_like(others, most - len(shared))]), axis=0)


def evenly(points: Floats, most: int) -> Floats:
    """Return at most so many of the points, evenly spaced in their order."""
    return points[np.linspace(0, len(points) - 1, min(len(points), most)).round().astype(np.intp)]


def points_like(inputs: Floats, number: int) -> Floats:
    """Draw points around the centres of groups of three or more inputs.

    They scatter as inputs do within groups, on average. The centres alone would be too few for a
    small table, and would not reach the edges of the data.
    """
    inputs = evenly(inputs, _MOST_INPUTS)
    groups = _groups(inputs, np.arange(len(inputs)), max(FEWEST_ROWS, len(inputs) // number), 0)
    centres = np.vstack([[inputs[group].mean(axis=0)] * len(group) for group in groups])
    scale = np.where(np.ptp(inputs, axis=0) > 0, inputs.std(axis=0), np.inf)
    residuals = (inputs[np.concatenate(groups)] - centres) / scale
    _, sizes, axes = np.linalg.svd(residuals / np.sqrt(len(inputs)), full_matrices=False)
    root = axes.T @ (sizes[:, None] * axes) * np.where(np.isfinite(scale), scale, 0.0)
    noise = np.random.default_rng(0).standard_normal((number, inputs.shape[1]))
    return (
        centres[((np.arange(number) + 0.5) * len(centres) / number).astype(np.intp)] + noise @ root
    )


def _groups(inputs: Floats, members: Indices, least: int, depth: int) -> list[Indices]:
    """Halve the members along one input after another, until halves would have too few."""
    if len(members) < 2 * least:
        return [members]
    (varying,) = np.nonzero(np.ptp(inputs[members], axis=0))
    order = members[np.argsort(inputs[members, varying[depth % len(varying)]], kind="stable")]
    halves = np.array_split(order, 2)
    return [group for half in halves for group in _groups(inputs, half, least, depth + 1)]


def _grid_through(inputs: Floats, most: int) -> Floats | None:
    """Return the whole grid, if there is one input and its values lie on a short, regular grid."""
    if inputs.shape[1] > 1 or len(inputs) < FEWEST_ROWS:
        return None
    steps = (inputs[:, 0] - inputs[0]) / np.diff(inputs[:, 0]).min()
    if steps[-1] > most - 0.5 or not np.allclose(steps, np.rint(steps), rtol=0, atol=1e-6):
        return None
    return np.linspace(inputs[0], inputs[-1], round(steps[-1]) + 1)
