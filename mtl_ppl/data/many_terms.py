"""Decide from the data's shape whether the varying terms are so many that their mean is shrunk.

Each slope of an unshrunk mean adds about 1 / rows of the noise's variance to the error of a
prediction. Shrinking recovers some of that, but it also draws a lone large slope toward zero, by up
to √slopes / 2 standard errors. So it is used only where there is much to recover.
"""

from mtl_ppl.data.table import Table, Terms
from mtl_ppl.data.units import MOST_NARROW
from mtl_ppl.runtime.processes import ProcessGroup

# Fewer slopes than this say too little of their own size.
_FEWEST_SLOPES = 10
# With this many rows for each slope, an unshrunk mean adds under 2% to the root mean square error.
_ENOUGH_ROWS = 30


def has_many_terms(table: Table, terms: Terms, processes: ProcessGroup) -> bool:
    """Whether the default prior of the mean's slopes has a learned scale."""
    if terms.mapped:
        return False
    if len(terms.varying) > MOST_NARROW:
        return True
    num_slopes = len(set(terms.inputs) - set(terms.zero_mean))
    # Every fold of a table has the model of the whole.
    return num_slopes >= _FEWEST_SLOPES and bool(
        processes.sum(_num_rows(table.whole or table)) < _ENOUGH_ROWS * num_slopes
    )


def _num_rows(table: Table) -> float:
    """Return the number of rows that the table stands for, with each trial as one."""
    if table.weight_type == "precision":
        return len(table.task)
    copies = table.weights > 0 if table.weight_type == "sampling" else table.weights
    return float(copies.sum() if table.trials is None else copies @ table.trials)
