"""Divide weighted rows into bins, and say how many rows they amount to."""

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.table import Table


def weights_of(table: Table) -> Floats:
    """Return each observation's frequency or sampling weight. A precision is neither."""
    if table.task_weights is None:
        return np.asarray(table.weights)
    return table.weights * table.task_weights[table.task]


def effective_size(weights: Floats) -> float:
    """Return the number of unweighted rows whose average is as precise as these rows' is."""
    return float(weights.sum() ** 2 / (weights**2).sum())


def in_bins(x: Floats, weights: Floats, count: int) -> list[Indices]:
    """Return the rows of up to `count` bins of about equal weight. Equal values share a bin."""
    order = np.argsort(x, kind="stable")
    starts = np.flatnonzero(np.diff(x[order], prepend=-np.inf))
    totals = np.add.reduceat(weights[order], starts)
    bin_of_value = (count * (totals.cumsum() - totals / 2) / totals.sum()).astype(int)
    return np.split(order, starts[1:][np.diff(bin_of_value) > 0])


def quantiles(values: Floats, weights: Floats, levels: Floats) -> Floats:
    """Return weighted quantiles, interpolated between the middles of the values' steps."""
    order = np.argsort(values)
    return np.interp(levels, middle_ranks(weights[order]), values[order])


def middle_ranks(weights: Floats) -> Floats:
    """Return the share of the weight that lies before the middle of each row."""
    return (weights.cumsum() - weights / 2) / weights.sum()
