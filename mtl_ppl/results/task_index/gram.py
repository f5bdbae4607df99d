"""The task index of a posterior that keeps a Gram matrix for each task."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd

from mtl_ppl.core.joint import Joint
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices, appended, extend, label_text, locate
from mtl_ppl.data.layout import lay_out, round_up
from mtl_ppl.data.table import Mask, Table
from mtl_ppl.engines.em.adapt import revisit
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.posteriors.base import GramPosterior
from mtl_ppl.posteriors.marginals import TaskMarginals
from mtl_ppl.posteriors.sampled.posterior import SampledPosterior
from mtl_ppl.results.task_index.base import QUADRATURE_VALUES, PredictedRows, Predictor, TaskIndex
from mtl_ppl.results.task_index.leave_out import with_means_explained
from mtl_ppl.support.concurrency import cached_property
from mtl_ppl.support.limits import FitSize
from mtl_ppl.support.refusals import no_new_tasks

# With more amended tasks than this, copying them at each `adapt` would cost more than merging them
# into the posterior now and then.
_MAX_AMENDMENTS = 1000


class _Lookup(NamedTuple):
    """Marginal posteriors of some tasks, and where the tasks that were asked for are among them."""

    marginals: TaskMarginals
    position: Indices  # negative for a task that is not among them


@dataclass(frozen=True, eq=False)
class GramTaskIndex(TaskIndex):
    """Adapts by adding the new rows to the tasks' sufficient statistics."""

    posterior: GramPosterior

    @property
    def places_in_time(self) -> bool:
        analysis = self.posterior.analysis
        return analysis.coupled and "time" in analysis.reads

    def predictor(self, table: Table, position: Indices) -> Predictor:
        posterior = self.posterior
        lookups = self._known_tasks(position)
        is_new = position < 0
        if is_new.any():
            new = self._new_tasks(table.labels[is_new])
            among_new = np.full(len(position), -1)
            among_new[is_new] = new.position
            lookups.append(_Lookup(new.marginals, among_new))
        num_components = len(posterior.tasks.mean)
        num_stats = posterior.tasks.local_stats.shape[2]

        def of_rows(rows: slice) -> PredictedRows:
            design = posterior.joint.units.standard_design(table.design_of(rows))
            task = table.task[rows]
            eta = np.empty((len(NormalMixture._fields), num_components, len(task)))
            local_stats = np.empty((num_components, len(task), num_stats))
            for lookup in lookups:
                marginals = lookup.marginals
                found = lookup.position[task] >= 0
                if found.any():
                    chosen = lookup.position[task[found]]
                    eta[:, :, found] = marginals.predictor(posterior.common, design[found], chosen)
                    local_stats[:, found] = marginals.local_stats[:, chosen]
            return PredictedRows(NormalMixture._make(eta), local_stats)

        # A row holds its design a few times, and in each component its task's covariances.
        per_component = max(QUADRATURE_VALUES, *(x.marginals.values_per_row for x in lookups))
        values_per_row = num_components * per_component + 4 * table.design.shape[1]
        return Predictor(of_rows, values_per_row)

    def _known_tasks(self, position: Indices) -> list[_Lookup]:
        """Return where to find the tasks at these positions, which came from `position_of`."""
        return [_Lookup(self.posterior.tasks, position)]

    def without_rows(self, kept: Mask) -> TaskIndex:
        if kept.all():
            return self
        analysis, num_fitted = self.posterior.analysis, int(kept[: self.num_fitted].sum())
        context = self._context_of(kept, analysis.reads)
        index = replace(self._subset(np.flatnonzero(kept)), context=context, num_fitted=num_fitted)
        posterior = replace(index.posterior, joint=index._joint(index.labels))
        if not analysis.learns_average and not kept[: self.num_fitted].all():
            # The population is the tasks' average, from which the others could be subtracted.
            average = posterior.coef_mean[:num_fitted].sum(axis=0) / (num_fitted or np.nan)
            mean = np.append(average, posterior.population.mean[len(average) :])
            posterior = replace(posterior, population=posterior.population._replace(mean=mean))
        # The Monte Carlo error of draws already hides what one neighbour adds to their mean.
        is_linear = analysis.exact and analysis.components == 1
        if analysis.coupled and is_linear and not isinstance(posterior, SampledPosterior):
            every = np.arange(len(index.labels))

            def infer(trial: GramPosterior) -> TaskMarginals:
                return replace(index, posterior=trial)._predict_tasks(index.labels, every, every)

            posterior = with_means_explained(posterior, infer) if len(every) else posterior
        return replace(index, posterior=posterior)

    @cached_property
    def _nonempty_posterior(self) -> GramPosterior:
        """The posterior, with a blank task for new ones to overwrite if a file left all out."""
        if len(self.labels):
            return self.posterior
        return _map_task_arrays(lambda x: np.zeros((len(x), 1, *x.shape[2:])), self.posterior)

    def adapted(self, table: Table, y: Floats) -> tuple[TaskIndex, pd.Index]:
        # Under a prior that couples the tasks, new rows change every one.
        if self.posterior.analysis.coupled or not len(self.labels):
            return self._adapted_by_copying(table, y)
        amended = AmendedTaskIndex(
            posterior=self.posterior,
            context=self.context,
            labels=self.labels,
            num_fitted=self.num_fitted,
            earlier=self,
            amendments=self._first_task,
        )
        return amended.adapted(table, y)

    @cached_property
    def _first_task(self) -> "GramTaskIndex":
        """The amendments start as a copy of the first task, so that they are never empty."""
        return self._subset(np.zeros(1, int))

    def _subset(self, chosen: Indices) -> "GramTaskIndex":
        posterior = _map_task_arrays(lambda array: array[:, chosen], self.posterior)
        return GramTaskIndex(posterior, self.context, self.labels[chosen], num_fitted=len(chosen))

    def _adapted_by_copying(self, table: Table, y: Floats) -> tuple["GramTaskIndex", pd.Index]:
        """Infer the tasks that the rows affect, and copy the arrays of all the others."""
        posterior = self._nonempty_posterior
        analysis = posterior.analysis
        known = locate(table.labels, self.labels)
        self._require_prior_for(table.labels[known < 0])
        labels, old_position, in_table = extend(
            self.labels, self.num_fitted, table.labels, known, table.row is not None
        )
        # `affected` holds positions among the new labels. `source` holds the same tasks' positions
        # in the old posterior, or -1.
        affected, source = in_table, known
        if analysis.coupled:
            affected, source = np.arange(len(labels)), old_position.copy()
            source[in_table] = known
            table = replace(table, task=in_table[table.task], labels=labels)

        affected_labels = labels[affected]
        joint, source = self._padded(affected_labels, source)
        terms, exact = joint.terms, joint.likelihood.exact
        size = FitSize(
            num_tasks=joint.num_tasks,
            num_varying=len(terms.varying),
            num_common=len(terms.common),
            exact=exact,
            num_rows=len(y),
            shares_design=table.row is not None,
            components=analysis.copies,
        )
        size.require_room_to_adapt()
        rows = lay_out(
            table, y, joint.units, not exact, rounded=analysis.paddable, num_common=size.num_common
        )
        observed, state = revisit(posterior, joint, source, rows)
        names = [label_text(label) for label in affected_labels]
        inferred = posterior.infer(joint, observed, state, names)

        def merge(old: Floats, new: Floats) -> Floats:
            merged = old.take(old_position, axis=1)
            merged[:, affected] = new[:, : len(affected)]  # the rest are padding
            return merged

        sufficient_stats, tasks = jax.tree.map(
            merge, (posterior.sufficient_stats, posterior.tasks), inferred
        )
        posterior = replace(
            posterior, joint=self._joint(labels), sufficient_stats=sufficient_stats, tasks=tasks
        )
        return replace(self, posterior=posterior, labels=labels), labels[in_table]

    def _new_tasks(self, labels: pd.Index) -> _Lookup:
        """Return the distributions of tasks that have no rows."""
        self._require_prior_for(labels)
        analysis, count = self.posterior.analysis, len(labels)
        if not (analysis.coupled or analysis.reads):
            return _Lookup(self._exchangeable_new_task, np.zeros(count, dtype=np.intp))
        source = np.full(count, -1)
        position = np.arange(count)
        if analysis.coupled:
            # A new task then depends on the known ones, so they are inferred together.
            labels, _, position = extend(self.labels, len(self.labels), labels, source, True)
            source = np.append(np.arange(len(self.labels)), source)
        padded_position = np.resize(position, round_up(count))
        return _Lookup(self._predict_tasks(labels, source, padded_position), np.arange(count))

    @cached_property
    def _exchangeable_new_task(self) -> TaskMarginals:
        """The one distribution of all new tasks, if the prior has no way to tell them apart."""
        return self._predict_tasks(pd.RangeIndex(1), np.array([-1]), np.array([0]))

    def _predict_tasks(self, labels: pd.Index, source: Indices, chosen: Indices) -> TaskMarginals:
        """Return the marginals of the `chosen` ones among these tasks.

        `source` is each task's position in the posterior, or -1 if it is new.
        """
        joint, source = self._padded(labels, source)
        observed, state = revisit(self._nonempty_posterior, joint, source, None)
        return self.posterior.predict_tasks(joint, observed, state, chosen)

    def _require_prior_for(self, new: pd.Index) -> None:
        if len(new) and not self.posterior.analysis.extends:
            raise no_new_tasks(self.posterior.joint.prior, new)

    def _joint(self, labels: pd.Index) -> Joint:
        """Return the fitted model, bound to these tasks in place of its own."""
        facts = self.context.facts(labels, self.posterior.analysis.reads)
        return replace(self.posterior.joint, num_tasks=len(labels), facts=facts)

    def _padded(self, labels: pd.Index, source: Indices) -> tuple[Joint, Indices]:
        """Return the model and `source` for these tasks, with their number rounded up if allowed.

        Calls with similar numbers of tasks then share a compilation. The extra tasks repeat the
        last label, and have no rows.
        """
        count = len(labels)
        size = round_up(count) if self.posterior.analysis.paddable else count
        if size > count:
            labels = labels[np.minimum(np.arange(size), count - 1)]
        return self._joint(labels), np.pad(source, (0, size - count), constant_values=-1)


@dataclass(frozen=True, eq=False)
class AmendedTaskIndex(GramTaskIndex):
    """An earlier index, plus a small one of the tasks that `adapt` has changed or added since.

    Keeping the two apart means that the time to adapt and predict does not grow with the number of
    tasks that are left alone. `posterior` is the earlier index's, so only its shared quantities
    are up to date. `merged` joins the two.
    """

    earlier: GramTaskIndex
    amendments: GramTaskIndex

    @cached_property
    def merged(self) -> GramTaskIndex:
        # A task that is not among the earlier ones is overwritten, so any position will do for it.
        old_position = np.maximum(locate(self.labels, self.earlier.labels), 0)
        amended = locate(self.amendments.labels, self.labels)

        def merge(old: Floats, new: Floats) -> Floats:
            merged = old.take(old_position, axis=1)
            merged[:, amended] = new
            return merged

        posterior = _map_task_arrays(merge, self.earlier.posterior, self.amendments.posterior)
        posterior = replace(posterior, joint=self._joint(self.labels))
        return GramTaskIndex(posterior, self.context, self.labels, self.num_fitted)

    def position_of(self, labels: pd.Index) -> Indices:
        """Return positions in which the amended tasks are numbered after all the earlier ones."""
        amended = locate(labels, self.amendments.labels)
        earlier = locate(labels, self.earlier.labels)
        return np.where(amended >= 0, len(self.earlier.labels) + amended, earlier)

    def _known_tasks(self, position: Indices) -> list[_Lookup]:
        num_earlier = len(self.earlier.labels)
        return [
            _Lookup(self.posterior.tasks, np.where(position < num_earlier, position, -1)),
            _Lookup(self.amendments.posterior.tasks, position - num_earlier),
        ]

    def adapted(self, table: Table, y: Floats) -> tuple[TaskIndex, pd.Index]:
        position = self.position_of(table.labels)
        amendments = self.amendments
        # An earlier task is copied into the amendments when it first gets new rows.
        not_yet_amended = position[(position >= 0) & (position < len(self.earlier.labels))]
        if len(not_yet_amended):
            copied = self.earlier._subset(not_yet_amended)
            posterior = _map_task_arrays(
                lambda *arrays: np.concatenate(arrays, axis=1),
                amendments.posterior,
                copied.posterior,
            )
            amendments = replace(
                amendments, posterior=posterior, labels=amendments.labels.append(copied.labels)
            )
        amendments = replace(amendments, context=self.context, num_fitted=len(amendments.labels))
        amendments, table_labels = amendments._adapted_by_copying(table, y)

        labels = self.labels
        if len(new := table.labels[position < 0]):
            labels, _ = appended(labels, self.num_fitted, new, table.row is not None)
        task_index = replace(self, labels=labels, amendments=amendments)
        if len(amendments.labels) > _MAX_AMENDMENTS:
            return task_index.merged, table_labels
        return task_index, table_labels


def _map_task_arrays(
    function: Callable[..., Floats], posterior: GramPosterior, *others: GramPosterior
) -> GramPosterior:
    """Return the posterior with a function applied to each array whose second axis is the tasks.

    The function is also given the same array of each other posterior.
    """
    arrays = [(each.sufficient_stats, each.tasks) for each in (posterior, *others)]
    sufficient_stats, tasks = jax.tree.map(function, *arrays)
    return replace(posterior, sufficient_stats=sufficient_stats, tasks=tasks)
