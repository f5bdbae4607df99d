"""Let priors that read different covariates, or none, be compared on the same tasks."""

from collections.abc import Sequence
from dataclasses import replace

import jax

from mtl_ppl.binding import bind
from mtl_ppl.data.tasks import Tasks, data_of, tasks_of
from mtl_ppl.engines.dry_run import ColumnsRead, dry_run
from mtl_ppl.model import Model
from mtl_ppl.support.messages import gathering


def tasks_for_each(models: Sequence[Model], tasks: Tasks) -> list[Tasks]:
    """Return each model's tasks, without the covariates that only other models read.

    Those that none reads stay, so that they meet the same checks as in a single fit.
    """
    data = data_of(tasks)
    if (frame := data.context.covariates) is None:
        return [tasks] * len(models)
    reads = [_columns_read(model, tasks) for model in models]
    if not any(read.numeric or read.categorical for read in reads):
        return [tasks] * len(models)
    by_any = frozenset().union(*(read.categorical for read in reads))

    def for_one(read: ColumnsRead) -> Tasks:
        kept = frame.drop(columns=list(by_any - read.categorical))
        if not (read.categorical or (read.numeric and len(kept.columns))):
            return without_covariates(tasks)
        return tasks_of(data._replace(context=replace(data.context, covariates=kept)))

    return list(map(for_one, reads))


def without_covariates(tasks: Tasks) -> Tasks:
    """Return the tasks as if they had been built with no covariates."""
    data = data_of(tasks)
    context = replace(data.context, covariates=None, centre=0.0, scale=1.0)
    return tasks_of(data._replace(context=context))


def _columns_read(model: Model, tasks: Tasks) -> ColumnsRead:
    if not model.prior.is_custom:
        return ColumnsRead()
    # Any warnings are dropped, because the folds will give them again.
    with jax.enable_x64(True), gathering():
        return dry_run(bind(model, tasks).joint).columns_read
