"""The average difference between the predictions for two sets of rows, with its uncertainty."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from mtl_ppl.data.columns import Floats, as_column, require_columns, require_same_order
from mtl_ppl.data.frames import in_pandas
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.row_checks import read_numbers
from mtl_ppl.data.table import Given, Table
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.posteriors.base import Posterior
from mtl_ppl.posteriors.joint_draws import batches
from mtl_ppl.results.combinations import Combinations
from mtl_ppl.results.intervals import columns_of, columns_of_mixture, without_spread
from mtl_ppl.results.one_task import number_of_draws
from mtl_ppl.results.prediction import Prediction
from mtl_ppl.results.predictive_draws import Of
from mtl_ppl.results.sources import Source
from mtl_ppl.support.limits import require_memory
from mtl_ppl.support.messages import counted, warn

# Larger problems get fewer draws, so that about so many values are computed.
_MOST_VALUES = 200_000_000
_VALUES_OF_A_TASK = 50  # that take as long to compute as one task takes to draw
_ROUNDING = 1e-10


class Averages(NamedTuple):
    """Weighted averages of results that are laid out as the data was given, and then flattened."""

    labels: pd.Index
    shares: sparse.csc_array  # averages by results; each row adds up to 1

    @classmethod
    def of(
        cls,
        arguments: Given,
        tables: Sequence[Table],
        by: object,
        weights: object,
        classes: Sequence[Hashable],
    ) -> "Averages":
        """Return the averages over the rows that are complete in both tables."""
        first, second = tables
        if first.kept.shape != second.kept.shape:
            raise ValueError(
                f"a has {counted(len(first.kept), 'row')} and b has {len(second.kept):,}. They "
                "must be the same rows in the same order, with the change that is to be measured, "
                "as in contrast(frame.assign(dose=1), frame.assign(dose=0))."
            )
        count = 0 if first.alternatives is None else first.alternatives.num_classes
        shape = first.kept.shape + (count,) * bool(count)
        in_tables = np.bincount(np.concatenate([places_of(first), places_of(second)]))
        places = np.flatnonzero(in_tables == len(tables))
        row, *within = np.unravel_index(places, shape)
        keys = _keys(arguments, by, first, row, within)
        if count:
            name = "response_class" if "class" in keys else "class"
            keys[name] = pd.Categorical.from_codes(within[-1], pd.Index(classes))
        weight = _weights(arguments, weights, shape[0])[row]
        is_usable = keys.notna().all(axis=1).to_numpy() & ~np.isnan(weight)
        _announce_dropped(shape[0], row[is_usable])
        is_usable &= weight > 0
        if not is_usable.any():
            raise ValueError("There are no complete rows of positive weight to average over.")
        keys, weight = keys[is_usable], weight[is_usable]
        labels, group = pd.Index(["a - b"]), np.zeros(len(keys), np.intp)
        if len(keys.columns):
            groups = keys.groupby(list(keys.columns), observed=True)
            labels, group = groups.size().index, groups.ngroup().to_numpy()
        shares = weight / np.bincount(group, weight)[group]
        size = len(labels), int(np.prod(shape))
        return cls(labels, sparse.csc_array((shares, (group, places[is_usable])), size))

    def of_table(self, table: Table) -> sparse.csc_array:
        """Return the averages by the table's observations, or by its alternatives."""
        return self.shares[:, places_of(table)]


def contrast(
    prediction: Prediction,
    tables: Sequence[Table],
    averages: Averages,
    of: Of,
    level: float,
    chains: int | None,
    rng: np.random.Generator,
) -> pd.DataFrame:
    """Return the averages of the first table's predictions less the second's."""
    source, undetermined = prediction.source, prediction.undetermined
    posterior = source.index.posterior
    shares = [averages.of_table(tables[0]), -averages.of_table(tables[1])]
    is_linear = of == "predictor" or (of == "mean" and posterior.joint.likelihood.mean_is_predictor)
    if is_linear and tables[0].alternatives is None and not undetermined.is_separated:
        found = _of_linear(source, tables, shares, rng)
    else:
        size = sum(table.num_predictors for table in tables)
        pieces = prediction.draws(
            tables, of, _number_of_draws(posterior, size, averages.shares), rng
        )
        found = np.concatenate([a @ shares[0].T + b @ shares[1].T for a, b in pieces])
    if isinstance(found, NormalMixture):
        columns = columns_of_mixture(found, level)
    else:
        estimate = found.mean(axis=0)
        # Where the predictions give the average with no Monte Carlo error, that is the estimate.
        if of == "mean" or (of == "predictor" and tables[0].alternatives is None):
            first, second = (prediction.mean(table, of == "predictor") for table in tables)
            estimate = averages.shares @ (first - second).ravel()
        columns = columns_of(estimate, found, level, chains)
    if posterior.is_point:
        columns = without_spread(
            columns, columns["sd"] < _ROUNDING * posterior.joint.units.response
        )
    return pd.DataFrame(columns, averages.labels)


def _of_linear(
    source: Source,
    tables: Sequence[Table],
    shares: Sequence[sparse.csc_array],
    rng: np.random.Generator,
) -> NormalMixture | Floats:
    """Return the distribution of contrasts of the predictor, or failing that, draws of them."""
    wanted, posterior = source.wanted_by(tables), source.index.posterior
    combinations = Combinations.of(source.index.joints, tables, shares, wanted)
    offset = sum(own @ table.offset for own, table in zip(shares, tables, strict=True))
    unit = posterior.joint.units.response
    if (known := source.distribution_of(combinations, wanted)) is not None:
        return known._replace(mean=unit * known.mean + offset, variance=unit**2 * known.variance)
    number = _number_of_draws(posterior, combinations.num_cells * _VALUES_OF_A_TASK, shares[0])
    pieces = (
        combinations.of_draws(draws.select(batch))
        for draws in source.draws(wanted, number, rng)
        for batch in batches(len(draws.common), combinations.num_cells)
    )
    return unit * np.concatenate(list(pieces)) + offset


def _number_of_draws(posterior: Posterior, values_per_draw: int, shares: sparse.csc_array) -> int:
    number = number_of_draws(posterior, values_per_draw, _MOST_VALUES)
    require_memory(
        3 * number * shares.shape[0],
        f"Keeping {counted(number, 'draw')} of {counted(shares.shape[0], 'contrast')}",
        "Ask for some of the values of by at a time.",
    )
    return number


def places_of(table: Table) -> Indices:
    """Return where each observation, or each alternative, is in the flattened results."""
    return np.flatnonzero(table.kept) if table.alternatives is None else table.alternatives.place


def _keys(
    arguments: Given, by: Any, table: Table, row: Indices, within: Sequence[Indices]
) -> pd.DataFrame:
    """Return the values of `by` for the results in these rows, and these columns of theirs."""
    data, by = arguments.data, in_pandas(by)
    if by is None:
        return pd.DataFrame(index=range(len(row)))
    is_task = isinstance(by, str) and by == "task"
    if is_task and table.kept.ndim == 2:
        return pd.DataFrame({"task": pd.Categorical.from_codes(within[0], table.labels)})
    if is_task and arguments.task is not None:
        by = pd.DataFrame({"task": as_column(arguments.task, "task", len(table.kept))})
    elif isinstance(by, str) or _names_columns(by, data):
        names = [by] if isinstance(by, str) else list(by)
        if not isinstance(data, pd.DataFrame):
            raise ValueError(
                f"by={by!r} names a column, but a has none. Give a value for each row."
            )
        require_columns(data, names)
        by = data[names]
    require_same_order(a=data, by=by)
    if not isinstance(by, pd.DataFrame):
        column = as_column(by, "by", len(table.kept))
        by = column.to_frame("by" if column.name is None else column.name)
    elif len(by) != len(table.kept):
        raise ValueError(f"by has {counted(len(by), 'row')}, but a has {len(table.kept):,}.")
    return by.iloc[row].reset_index(drop=True)


def _names_columns(by: object, data: object) -> bool:
    if not (isinstance(by, list | tuple) and isinstance(data, pd.DataFrame)):
        return False
    is_text = all(isinstance(name, str) for name in by)
    return is_text and (len(by) != len(data) or all(name in data.columns for name in by))


def _weights(arguments: Given, weights: object, num_rows: int) -> Floats:
    data, weights = arguments.data, in_pandas(weights)
    if isinstance(weights, str) and isinstance(data, pd.DataFrame):
        require_columns(data, [weights])
        weights = data[weights]
    require_same_order(a=data, weights=weights)
    numbers = read_numbers(weights, "weights", num_rows, 1.0)
    if (numbers < 0).any():
        raise ValueError("The weights of an average cannot be negative.")
    return numbers


def _announce_dropped(num_rows: int, used: Indices) -> None:
    if len(used) and (count := num_rows - np.count_nonzero(np.bincount(used))):
        warn(f"The average leaves out {counted(int(count), 'row')} with a missing value in a or b.")
