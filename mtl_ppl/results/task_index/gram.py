"""The roster of a posterior that keeps a Gram matrix for each task."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import jax
import numpy as np
import pandas as pd

from mtl_ppl.core.joint import Joint
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices, appended, extend, label_text, locate
from mtl_ppl.data.layout import lay_out, round_up
from mtl_ppl.data.table import Table
from mtl_ppl.engines.em.adapt import revisit
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.posteriors.base import GramPosterior
from mtl_ppl.posteriors.marginals import TaskMarginals
from mtl_ppl.results.task_index.base import QUADRATURE_CELLS, Predictor, TaskIndex
from mtl_ppl.support.limits import require_room_to_fit
from mtl_ppl.support.refusals import no_new_tasks

# With more, copying them at each `adapt` would cost more than settling them now and then.
_MOST_AMENDMENTS = 1000


@dataclass(frozen=True, eq=False)
class GramTaskIndex(TaskIndex):
    posterior: GramPosterior

    @property
    def places_in_time(self) -> bool:
        analysis = self.posterior.em_estimate.analysis
        return analysis.coupled and "time" in analysis.reads

    def predictor(self, table: Table, position: Indices) -> tuple[Predictor, int]:
        posterior, is_new, sources = self.posterior, position < 0, self._sources(position)
        if is_new.any():
            place = np.full(len(position), -1)
            fresh, place[is_new] = self._newcomers(table.labels[is_new])
            sources.append((fresh, place))
        width, components = table.design.shape[1], len(posterior.tasks.mean)

        def of_rows(rows: slice) -> tuple[NormalMixture, Floats]:
            design = posterior.joint.units.standard_design(table.design_of(rows))
            task = table.task[rows]
            eta = np.empty((3, components, len(task)))
            local_stats = np.empty((components, len(task), posterior.tasks.local_stats.shape[2]))
            for marginals, place in sources:
                if (own := place[task] >= 0).any():
                    chosen = place[task[own]]
                    eta[:, :, own] = marginals.predictor(posterior.common, design[own], chosen)
                    local_stats[:, own] = marginals.local_stats[:, chosen]
            return NormalMixture(*eta), local_stats

        has_cov = is_new.any() or posterior.tasks.cov is not None
        return of_rows, components * max(2 * width**2 if has_cov else width, QUADRATURE_CELLS)

    def _sources(self, position: Indices) -> list[tuple[TaskMarginals, Indices]]:
        """Return the beliefs that are kept, each with these tasks' places in it or -1."""
        return [(self.posterior.tasks, position)]

    def adapted(self, table: Table, y: Floats) -> tuple[TaskIndex, pd.Index]:
        if self.posterior.em_estimate.analysis.coupled:
            return self._rewritten(table, y)
        own = self.posterior, self.context, self.labels, self.num_fitted
        return AmendedTaskIndex(*own, earlier=self, amendments=self._first).adapted(table, y)

    @cached_property
    def _first(self) -> "GramTaskIndex":
        """The first task stands in any amendments from the start, so that they are never empty."""
        return self._only(np.zeros(1, int))

    def _only(self, chosen: Indices) -> "GramTaskIndex":
        posterior = self._holding(lambda part: part[:, chosen])
        return GramTaskIndex(posterior, self.context, self.labels[chosen], len(chosen))

    def _holding(self, function: Callable[..., Floats], *others: "GramTaskIndex") -> GramPosterior:
        """Return the posterior with this function of each array per task, and of the others'."""
        arrays = [(own.posterior.sufficient_stats, own.posterior.tasks) for own in (self, *others)]
        sufficient_stats, tasks = jax.tree.map(function, *arrays)
        return replace(self.posterior, sufficient_stats=sufficient_stats, tasks=tasks)

    def _rewritten(self, table: Table, y: Floats) -> tuple["GramTaskIndex", pd.Index]:
        """Adapt by copying every task's arrays."""
        posterior, analysis = self.posterior, self.posterior.em_estimate.analysis
        known = locate(table.labels, self.labels)
        self._require_prior_for(table.labels[known < 0])
        labels, source, given = extend(
            self.labels, self.num_fitted, table.labels, known, table.row is not None
        )
        touched, before = given, known
        if analysis.coupled:
            touched, before = np.arange(len(labels)), source.copy()
            before[given] = known
            table = replace(table, task=given[table.task], labels=labels)

        touched_labels = labels[touched]
        joint, before = self._padded(touched_labels, before)
        terms, exact = joint.terms, joint.likelihood.exact
        sizes = joint.num_tasks, len(terms.varying), len(terms.names)
        require_room_to_fit(*sizes, 0 if exact else len(y), analysis.copies)
        rows = lay_out(table, y, joint.units, not exact, rounded=analysis.paddable)
        names = [label_text(label) for label in touched_labels]
        inferred = posterior.infer(joint, *revisit(posterior, joint, before, rows), names)

        def merge(old: Floats, new: Floats) -> Floats:
            merged = old.take(source, axis=1)
            merged[:, touched] = new[:, : len(touched)]
            return merged

        sufficient_stats, tasks = jax.tree.map(
            merge, (posterior.sufficient_stats, posterior.tasks), inferred
        )
        posterior = replace(
            posterior, joint=self._joint(labels), sufficient_stats=sufficient_stats, tasks=tasks
        )
        return replace(self, posterior=posterior, labels=labels), labels[given]

    def _newcomers(self, labels: pd.Index) -> tuple[TaskMarginals, Indices]:
        """Return beliefs about tasks with no rows, and each label's position among them."""
        self._require_prior_for(labels)
        analysis, count = self.posterior.em_estimate.analysis, len(labels)
        if not (analysis.coupled or analysis.reads):
            return self._any_newcomer, np.zeros(count, dtype=np.intp)
        source = np.full(count, -1)
        if analysis.coupled:
            labels, _, position = extend(self.labels, len(self.labels), labels, source, True)
            source = np.append(np.arange(len(self.labels)), source)
        else:
            position = np.arange(count)
        return self._predict_tasks(labels, source, np.resize(position, round_up(count))), np.arange(
            count
        )

    @cached_property
    def _any_newcomer(self) -> TaskMarginals:
        return self._predict_tasks(self.labels.take([0]), np.array([-1]), np.array([0]))

    def _predict_tasks(self, labels: pd.Index, source: Indices, chosen: Indices) -> TaskMarginals:
        joint, source = self._padded(labels, source)
        return self.posterior.predict_tasks(
            joint, *revisit(self.posterior, joint, source, None), chosen
        )

    def _require_prior_for(self, new: pd.Index) -> None:
        if len(new) and not self.posterior.em_estimate.analysis.extends:
            raise no_new_tasks(self.posterior.joint.prior, new)

    def _joint(self, labels: pd.Index) -> Joint:
        facts = self.context.facts(labels, self.posterior.em_estimate.analysis.reads)
        return replace(self.posterior.joint, num_tasks=len(labels), facts=facts)

    def _padded(self, labels: pd.Index, source: Indices) -> tuple[Joint, Indices]:
        """Repeat the last task, with no rows, up to a number that others will share."""
        count = len(labels)
        size = round_up(count) if self.posterior.em_estimate.analysis.paddable else count
        joint = self._joint(
            labels[np.minimum(np.arange(size), count - 1)] if size > count else labels
        )
        return joint, np.pad(source, (0, size - count), constant_values=-1)


@dataclass(frozen=True, eq=False)
class AmendedTaskIndex(GramTaskIndex):
    """A roster as an earlier one and the tasks that `adapt` has touched since.

    So adapting and predicting take no longer for the tasks that they leave alone. `posterior` is
    the earlier roster's, and right only in what the tasks share.
    """

    earlier: GramTaskIndex
    amendments: GramTaskIndex

    @cached_property
    def settled(self) -> GramTaskIndex:
        source = np.maximum(locate(self.labels, self.earlier.labels), 0)
        places = locate(self.amendments.labels, self.labels)

        def merge(old: Floats, new: Floats) -> Floats:
            merged = old.take(source, axis=1)
            merged[:, places] = new
            return merged

        posterior = self.earlier._holding(merge, self.amendments)
        posterior = replace(posterior, joint=self._joint(self.labels))
        return GramTaskIndex(posterior, self.context, self.labels, self.num_fitted)

    def position_of(self, labels: pd.Index) -> Indices:
        """The amendments are numbered after the earlier tasks."""
        amended = locate(labels, self.amendments.labels)
        earlier = locate(labels, self.earlier.labels)
        return np.where(amended >= 0, len(self.earlier.labels) + amended, earlier)

    def _sources(self, position: Indices) -> list[tuple[TaskMarginals, Indices]]:
        count, amended = len(self.earlier.labels), self.amendments.posterior.tasks
        earlier = np.where(position < count, position, -1)
        return [(self.posterior.tasks, earlier), (amended, position - count)]

    def adapted(self, table: Table, y: Floats) -> tuple[TaskIndex, pd.Index]:
        position, own, labels = self.position_of(table.labels), self.amendments, self.labels
        if len(known := position[(position >= 0) & (position < len(self.earlier.labels))]):
            more = self.earlier._only(known)
            posterior = own._holding(lambda *parts: np.concatenate(parts, axis=1), more)
            own = replace(own, posterior=posterior, labels=own.labels.append(more.labels))
        own = replace(own, context=self.context, num_fitted=len(own.labels))
        own, touched = own._rewritten(table, y)
        if len(new := table.labels[position < 0]):
            labels = appended(labels, self.num_fitted, new, table.row is not None)[0]
        task_index = replace(self, labels=labels, amendments=own)
        return task_index.settled if len(own.labels) > _MOST_AMENDMENTS else task_index, touched
