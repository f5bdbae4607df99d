"""Statistics and draws of rows' predictive distributions."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import get_args

import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.table import Table
from mtl_ppl.data.undetermined import Undetermined
from mtl_ppl.data.units import Units
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.likelihoods.base import RowContext
from mtl_ppl.results.choices import Statistic, independent_utilities, joint_utilities, per_choice
from mtl_ppl.results.predictive_draws import Of, draws_by_row
from mtl_ppl.results.separated_rows import MOST_SEPARATED_VARIANCE, predictor_of
from mtl_ppl.results.sources import NewTasks, Source
from mtl_ppl.results.task_index.base import Asked
from mtl_ppl.support.messages import require_choice

_VALUES_AT_ONCE = 1 << 23


@dataclass(frozen=True, eq=False)
class Prediction:
    """Predicts rows from a source of coefficients. The tables must come from `checking`."""

    source: Source
    undetermined: Undetermined

    @contextmanager
    def checking(self, tables: Sequence[Table], new_tasks: NewTasks) -> Iterator[list[Table]]:
        """Give the tables as the fit can determine them, and announce what is new in them."""
        require_choice("new_tasks", new_tasks, get_args(NewTasks))
        terms = self.source.index.posterior.joint.terms
        with self.source.announcing(tables, new_tasks):
            yield [self.undetermined.within_span(table, terms) for table in tables]

    def per_row(
        self,
        table: Table,
        statistic: Statistic,
        asked: Asked = "average",
        chosen: Floats | None = None,
    ) -> Floats:
        """Return a statistic of each row's predictive distribution, laid out as the data was given.

        The rows are taken a few at a time, to bound the memory. `statistic` is given their linear
        predictor in the data's units, their context, and their places in the table. It returns an
        array whose last axis is those rows.

        For choices the rows are the alternatives, or with the coded response in `chosen`, the sets.
        """
        joint, undetermined = self.source.index.posterior.joint, self.undetermined
        # A smooth density is that of one predictor, and `separated_rows` bounds only a normal's.
        if asked == "density" and (table.alternatives or undetermined.is_separated):
            asked = "average"
        predict = partial(self.source.predictor, asked=asked)
        if table.alternatives is not None:
            predictor = predict(table)
            if predictor.of_design is None:
                utilities = independent_utilities(table, predictor)
            else:
                most = MOST_SEPARATED_VARIANCE if undetermined.separates_all else np.inf
                size = predictor.values_per_row
                utilities = joint_utilities(table, joint.units, predictor.of_design, size, most)
            values = per_choice(table, utilities, statistic, chosen)
            return table.alternatives_as_given(values) if chosen is None else table.as_given(values)

        predictor = predictor_of(predict, undetermined, table, joint.terms)
        rows_at_once = max(1, _VALUES_AT_ONCE // predictor.values_per_row)
        results, places = [], []
        # An empty table still makes one pass, which gives the result its shape.
        for start in range(0, max(len(table.task), 1), rows_at_once):
            for predicted in predictor.of_rows(slice(start, start + rows_at_once)):
                rows = predicted.rows
                eta = in_data_units(predicted.eta, joint.units, table.offset[rows])
                context = RowContext(
                    params=predicted.params,
                    trials=None if table.trials is None else table.trials[rows],
                    local_stats=predicted.local_stats,
                )
                results.append(statistic(eta, context, rows))
                places.append(rows)
        order = np.argsort(np.concatenate(places), kind="stable")
        return table.as_given(np.concatenate(results, axis=-1)[..., order])

    def mean(self, table: Table, of_predictor: bool = False) -> Floats:
        """Return each row's predictive mean, or the posterior mean of its linear predictor."""
        likelihood = self.source.index.posterior.joint.likelihood

        def mean(eta: NormalMixture, context: RowContext, _: Indices) -> Floats:
            if of_predictor:
                return eta.average(eta.mean)
            return likelihood.predictive_mean(eta, context)

        return self.per_row(table, mean)

    def draws(
        self, tables: Sequence[Table], of: Of, number: int, rng: np.random.Generator
    ) -> Iterator[list[Floats]]:
        """Yield batches of joint draws by each table's observations, or by its alternatives."""
        return draws_by_row(self.source, self.undetermined, tables, of, number, rng)


def in_data_units(eta: NormalMixture, units: Units, offset: Floats) -> NormalMixture:
    """Convert some rows' linear predictor from standard units, and add their offset."""
    return NormalMixture(
        mean=units.predictor_to_data(eta.mean) + offset,
        variance=eta.variance * units.response**2,
        log_weights=eta.log_weights,
    )
