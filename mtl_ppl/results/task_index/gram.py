"""The task index of a posterior that keeps a Gram matrix for each task."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import jax
import numpy as np
import pandas as pd

from mtl_ppl.core.e_step import ObservedData, VariationalState
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.numpyro_model import draw_new_tasks
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices, appended, extend, label_text, locate
from mtl_ppl.data.layout import lay_out, round_up
from mtl_ppl.data.table import Mask, Table
from mtl_ppl.engines.em.adapt import revisit
from mtl_ppl.posteriors.base import GramPosterior, in_double, random_keys
from mtl_ppl.posteriors.gaussian import GaussianPosterior
from mtl_ppl.posteriors.joint_draws import JointDraws, TasksToDraw
from mtl_ppl.posteriors.marginals import TaskMarginals
from mtl_ppl.posteriors.new_tasks import drawn_from_prior, is_drawn
from mtl_ppl.posteriors.sampled.posterior import SampledPosterior
from mtl_ppl.posteriors.strata import Stratum
from mtl_ppl.results.task_index.base import Asked, PredictedRows, Predictor, TaskIndex, Wanted
from mtl_ppl.results.task_index.leave_out import with_means_explained
from mtl_ppl.results.task_index.lookups import DensityLookup, Lookup
from mtl_ppl.support.concurrency import cached_property
from mtl_ppl.support.limits import FitSize
from mtl_ppl.support.refusals import no_new_tasks

# With more amended tasks than this, copying them at each `adapt` would cost more than merging them
# into the posterior now and then.
_MAX_AMENDMENTS = 1000
# Drawing so many tasks is quicker than compiling a draw of only the wanted ones.
_FEW_TASKS = 200


@dataclass(frozen=True, eq=False)
class GramTaskIndex(TaskIndex):
    """Adapts by adding the new rows to the tasks' sufficient statistics."""

    posterior: GramPosterior

    @property
    def places_in_time(self) -> bool:
        analysis = self.posterior.analysis
        return analysis.coupled and "time" in analysis.reads

    def _with_tasks_of(self, table: Table) -> Self:
        """Return an index that can give the prior the times of the table's tasks."""
        if self.context.label_columns is None or "time" not in self.posterior.analysis.reads:
            return self
        return replace(self, context=self.context.with_tasks_of(table))

    def predictor(self, table: Table, positions: Sequence[Indices], asked: Asked) -> Predictor:
        (position,), for_intervals = positions, asked == "interval"
        lookups: list[Lookup | DensityLookup] = [*self._known_tasks(position, for_intervals)]
        is_new = position < 0
        if is_new.any():
            index, labels = self._with_tasks_of(table), table.labels[is_new]
            drawn = index._density_of_new(labels) if asked == "density" else None
            new = drawn or index._new_tasks(labels, for_intervals)
            among_new = np.full(len(position), -1)
            among_new[is_new] = new.position
            lookups.append(new._replace(position=among_new))

        def of_design(places: Indices, design: Floats) -> list[PredictedRows]:
            task = table.task[places]
            return [
                lookup.predicted(places[found], design[found], task[found])
                for lookup in lookups
                if (found := lookup.position[task] >= 0).any() or not len(task)
            ]

        def of_rows(rows: slice) -> list[PredictedRows]:
            design = self.posterior.joint.units.standard_design(table.design_of(rows))
            return of_design(np.arange(*rows.indices(len(table.task))), design)

        of_posterior = max(lookup.values_per_row for lookup in lookups)
        return Predictor(of_rows, of_posterior + 4 * table.design.shape[1], of_design)

    def _known_tasks(self, position: Indices, for_intervals: bool) -> list[Lookup]:
        """Return where to find the tasks at these positions, which came from `position_of`."""
        return [Lookup.of_known(self.posterior, position, for_intervals)]

    def draws(
        self, wanted: Sequence[Wanted], number: int, rng: np.random.Generator
    ) -> Iterator[JointDraws]:
        tasks, chosen = self._to_draw(*wanted)
        is_new = wanted[0].position < 0
        for draws, values in self._nonempty_posterior.draw_tasks(tasks, number, rng):
            draws = draws.of_tasks(chosen)
            if is_new.any() and is_drawn(self.posterior.analysis):
                # The E-step has only a normal in place of the prior of a task with no rows.
                with suppress(NotImplementedError):
                    keys = random_keys(rng, len(draws.common))
                    new = in_double(draw_new_tasks, tasks.joint, values, keys)
                    draws.effects[0][:, is_new] = new.coef[:, chosen[is_new]]
            yield draws

    def _to_draw(self, wanted: Wanted) -> tuple[TasksToDraw, Indices]:
        """Return the tasks that have to be drawn, and where the wanted ones are among them."""
        (labels, source, parts), analysis = wanted, self.posterior.analysis
        if (source >= 0).all() and not (
            isinstance(self.posterior, GaussianPosterior)
            and len(self.labels) > max(2 * len(labels), _FEW_TASKS)
            and analysis.extends
            and not analysis.coupled
        ):
            return self.posterior.own_tasks, source
        self._require_prior_for(labels[source < 0])
        index, chosen = replace(self, context=self.context.with_label_parts(parts)), None
        if analysis.coupled:
            labels, _, chosen = extend(self.labels, len(self.labels), labels, source, True)
            source = np.where(np.arange(len(labels)) < len(self.labels), np.arange(len(labels)), -1)
        joint, observed, state = index._revisited(labels, source)
        padded = np.pad(source, (0, joint.num_tasks - len(source)), constant_values=-1)
        tasks = TasksToDraw(joint, observed, state, padded, list(map(label_text, labels)))
        return tasks, np.arange(len(labels)) if chosen is None else chosen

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
        if analysis.coupled and (place := posterior.tasks.place) is not None:
            # The fitted strata owe something to the tasks that are left out.
            posterior = replace(posterior, tasks=posterior.tasks._replace(place=0 * place - 1))
        # The Monte Carlo error of draws already hides what one neighbour adds to their mean.
        is_linear = analysis.exact and analysis.components == 1
        if analysis.coupled and is_linear and not isinstance(posterior, SampledPosterior):
            every = np.arange(len(index.labels))

            def infer(trial: GramPosterior) -> TaskMarginals:
                inputs = replace(index, posterior=trial)._revisited(index.labels, every)
                return trial.predict_tasks(*inputs, every)

            posterior = with_means_explained(posterior, infer) if len(every) else posterior
        return replace(index, posterior=posterior)

    @cached_property
    def _nonempty_posterior(self) -> GramPosterior:
        """The posterior, with a blank task for new ones to overwrite if a file left all out."""
        if len(self.labels):
            return self.posterior
        return _map_task_arrays(
            lambda x: np.zeros((len(x), 1, *x.shape[2:]), x.dtype), self.posterior
        )

    def adapted(self, table: Table, y: Floats) -> tuple[TaskIndex, pd.Index]:
        # Under a prior that couples the tasks, new rows change every one.
        if self.posterior.analysis.coupled or not len(self.labels):
            return self._with_tasks_of(table)._adapted_by_copying(table, y)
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
            num_rows=table.num_predictors,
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

    def _new_tasks(self, labels: pd.Index, for_intervals: bool) -> Lookup:
        """Return the distributions of tasks that have no rows."""
        self._require_prior_for(labels)
        analysis, count = self.posterior.analysis, len(labels)
        if not (analysis.coupled or analysis.reads):
            # The prior has no way to tell new tasks apart, so one distribution serves them all.
            strata = self._any_new_task_for_intervals if for_intervals else self._any_new_task
            return Lookup(strata, np.zeros(count, dtype=np.intp))
        source = np.full(count, -1)
        position = np.arange(count)
        if analysis.coupled:
            # A new task then depends on the known ones, so they are inferred together.
            labels, _, position = extend(self.labels, len(self.labels), labels, source, True)
            source = np.append(np.arange(len(self.labels)), source)
        padded_position = np.resize(position, round_up(count))
        return Lookup(
            self._predict(labels, source, padded_position, for_intervals), np.arange(count)
        )

    def _density_of_new(self, labels: pd.Index) -> DensityLookup | None:
        """Return the draws that give new tasks their intervals, if under EM there are any."""
        posterior = self.posterior
        if not (isinstance(posterior, GaussianPosterior) and is_drawn(posterior.analysis)):
            return None
        (first, *_), position = self._new_tasks(labels, for_intervals=True)
        are_draws = first.tasks.cov is None
        return DensityLookup(first, position, posterior.params) if are_draws else None

    @cached_property
    def _any_new_task(self) -> list[Stratum]:
        return self._predict(pd.RangeIndex(1), np.array([-1]), np.array([0]), for_intervals=False)

    @cached_property
    def _any_new_task_for_intervals(self) -> list[Stratum]:
        return self._predict(pd.RangeIndex(1), np.array([-1]), np.array([0]), for_intervals=True)

    def _predict(
        self, labels: pd.Index, source: Indices, chosen: Indices, for_intervals: bool
    ) -> list[Stratum]:
        """Return the distributions of the `chosen` ones among these tasks, which are new."""
        posterior = self.posterior
        if not for_intervals:
            marginals = posterior.predict_tasks(*self._revisited(labels, source), chosen)
            return [posterior.as_stratum(marginals)]
        joint, _ = self._padded(labels, source)
        if drawn := drawn_from_prior(posterior, joint):
            return [drawn.of_tasks(chosen)]
        return posterior.predict_strata(*self._revisited(labels, source), chosen)

    def _revisited(
        self, labels: pd.Index, source: Indices
    ) -> tuple[Joint, ObservedData, VariationalState]:
        """Return the model of these tasks, and what is known of them.

        `source` is each task's position in the posterior, or -1 if it is new.
        """
        joint, source = self._padded(labels, source)
        return joint, *revisit(self._nonempty_posterior, joint, source, None)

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

    def _known_tasks(self, position: Indices, for_intervals: bool) -> list[Lookup]:
        num_earlier = len(self.earlier.labels)
        earlier = np.where(position < num_earlier, position, -1)
        return [
            Lookup.of_known(self.posterior, earlier, for_intervals),
            Lookup.of_known(self.amendments.posterior, position - num_earlier, for_intervals),
        ]

    def adapted(self, table: Table, y: Floats) -> tuple[TaskIndex, pd.Index]:
        position, context = self.position_of(table.labels), self._with_tasks_of(table).context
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
        amendments = replace(amendments, context=context, num_fitted=len(amendments.labels))
        amendments, table_labels = amendments._adapted_by_copying(table, y)

        labels = self.labels
        if len(new := table.labels[position < 0]):
            labels, _ = appended(labels, self.num_fitted, new, table.row is not None)
        task_index = replace(self, context=context, labels=labels, amendments=amendments)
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
