"""The task index of a fit with several grouping factors, which also labels the further ones."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import permutations
from operator import itemgetter
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd

from mtl_ppl.core.analysis import ModelTraits
from mtl_ppl.core.joint import Joint
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.context import Context
from mtl_ppl.data.labels import Indices, extend, locate
from mtl_ppl.data.table import Mask, Table
from mtl_ppl.engines.grouped.adapt import Saved, adapted, with_covariances
from mtl_ppl.posteriors.joint_draws import JointDraws, batches
from mtl_ppl.posteriors.marginals import Estimate
from mtl_ppl.results.task_index.base import (
    QUADRATURE_VALUES,
    Asked,
    PredictedRows,
    Predictor,
    TaskIndex,
    Wanted,
    by_factor,
)
from mtl_ppl.results.training_rows import TrainingRows
from mtl_ppl.solvers.grouped.components import Components, spans_of
from mtl_ppl.solvers.grouped.new_levels import NewLevels, draw_new_levels, new_levels
from mtl_ppl.solvers.grouped.posterior import GroupedPosterior
from mtl_ppl.solvers.grouped.predictor import Asking, predictor_of
from mtl_ppl.solvers.grouped.sampled import SampledGroupedPosterior
from mtl_ppl.solvers.grouped.saving import SavedLevels, SavedPosterior, Summariser
from mtl_ppl.solvers.grouped.tree import Parents
from mtl_ppl.support.concurrency import Lazy, cached_property
from mtl_ppl.support.messages import listing
from mtl_ppl.support.refusals import no_new_tasks


class Levels(NamedTuple):
    """The levels of a factor, as `TaskIndex` has the tasks."""

    labels: pd.Index
    context: Context
    num_fitted: int


@dataclass(frozen=True, eq=False)
class GroupedTaskIndex(TaskIndex):
    """Adapts by solving again with all the rows, since a new row bears on every factor.

    If a file has left some rows out, the posterior that it saved takes their place.
    """

    posterior: GroupedPosterior
    groups: Mapping[str, Levels] = field(default_factory=dict)
    training_rows: TrainingRows = field(default_factory=TrainingRows)
    saved_levels: tuple[SavedLevels, ...] = ()  # of each factor, if a file has left rows out
    # Their posterior in that file. It is None as long as `posterior` is the same.
    saved_posterior: SavedPosterior | None = None

    @property
    def factors(self) -> list[Levels]:
        """In the order of the posterior's."""
        return [Levels(self.labels, self.context, self.num_fitted), *self.groups.values()]

    @property
    def places_in_time(self) -> bool:
        return self._is_in_time(0)

    def _is_in_time(self, factor: int) -> bool:
        traits = self.posterior.factors[factor].traits
        return traits.coupled and "time" in traits.reads

    def unseen_levels(self, table: Table, in_time: bool) -> dict[str, pd.Index]:
        """Return the table's new levels of each further factor that has any.

        Those that are interpolated or forecast count only if `in_time`.
        """
        found = {}
        for factor, (name, levels) in enumerate(self.groups.items(), start=1):
            labels = table.groups[name].labels
            unseen = labels[locate(labels, levels.labels) < 0]
            if len(unseen) and (in_time or not self._is_in_time(factor)):
                found[name] = unseen
        return found

    def predictor(self, table: Table, positions: Sequence[Indices], asked: Asked) -> Predictor:
        posterior, tables, position = self.posterior, by_factor(table), positions[0]
        components = posterior.uncertain if asked == "interval" else posterior.estimate
        spans, askings = spans_of(posterior.joints), []
        for factor, (own, known) in enumerate(zip(tables, positions, strict=True)):
            new, among_new = self._new_levels(factor, components, own, known < 0)
            askings.append(Asking(spans[factor], known, new, among_new))
        # Under normal noise, a response's mean does not depend on the predictor's variance.
        has_variance = asked != "average" or not posterior.joint.likelihood.takes_precision

        def of_rows(rows: slice) -> list[PredictedRows]:
            places = np.arange(*rows.indices(len(table.task)))
            is_new = position[table.task[rows]] < 0
            designs = [
                joint.units.standard_design(own.design_of(rows))
                for joint, own in zip(posterior.joints, tables, strict=True)
            ]
            found: list[PredictedRows] = []
            for chosen in (~is_new, is_new):
                if not chosen.any() and (found or is_new.any()):
                    continue
                levels = [own.task[places[chosen]] for own in tables]
                eta, source = predictor_of(
                    components, askings, [x[chosen] for x in designs], levels, has_variance
                )
                known = position[levels[0]]
                stats = np.zeros((len(source), len(known), components.local_stats.shape[2]))
                if chosen is not is_new:
                    stats = components.local_stats[:, known]
                params = jax.tree.map(lambda x, source=source: x[source], components.params)
                found.append(PredictedRows(places[chosen], eta, stats, params))
            return found

        members = len(components.mean if askings[0].new is None else askings[0].new.source)
        dense = max((len(own.given.dense) for own in components.covariances), default=0)
        width = sum(own.design.shape[1] for own in tables)
        return Predictor(of_rows, members * (QUADRATURE_VALUES + width**2) + 4 * dense)

    def draws(
        self, wanted: Sequence[Wanted], number: int, rng: np.random.Generator
    ) -> Iterator[JointDraws]:
        posterior = self.posterior
        components, (*spans, of_common) = posterior.uncertain, spans_of(posterior.joints)
        of_new = [self._joint_for_new(factor, own) for factor, own in enumerate(wanted)]
        chosen, tasks = posterior.choose_components(number, rng), wanted[0].position
        # Draws of one component share its factorisation, so the batches are large.
        size = components.mean.shape[1] + sum(len(own.labels) for own in wanted)
        for batch in batches(number, size // 4):
            own = chosen[batch]
            (vectors, values), effects = posterior.draw_vectors(own, rng), []
            for factor, (fitted, levels) in enumerate(zip(posterior.factors, wanted, strict=True)):
                shape = len(own), fitted.joint.num_tasks, len(fitted.joint.terms.varying)
                known, new = vectors[:, spans[factor]].reshape(shape), None
                if (joint := of_new[factor]) is not None:
                    given = known if fitted.traits.coupled else known[:, :0]
                    new = draw_new_levels(joint, fitted.traits, values[factor], given, rng)
                effects.append(_known_or_new(levels.position, known, new))
            stats = _known_or_new(tasks, components.local_stats[own], None)
            params = jax.tree.map(itemgetter(own), components.params)
            yield JointDraws(tuple(effects), vectors[:, of_common], params, stats)

    def _joint_for_new(self, factor: int, wanted: Wanted) -> Joint | None:
        """Return a factor's model of the new levels, after any known ones that they depend on."""
        labels, levels = wanted.labels[wanted.position < 0], self.factors[factor]
        if not len(labels):
            return None
        self._require_prior_for(factor, labels)
        if self.traits[factor].coupled:
            count, unknown = len(levels.labels), np.full(len(labels), -1)
            labels, _, _ = extend(levels.labels, count, labels, unknown, in_order=True)
        return self._joint(factor, labels, levels.context.with_label_parts(wanted.label_parts))

    def _new_levels(
        self, factor: int, components: Components, table: Table, is_new: Mask
    ) -> tuple[NewLevels | None, Indices]:
        """Return the new levels' distribution, and each of the table's levels' place in it."""
        among_new = np.cumsum(is_new) - 1
        if not is_new.any():
            return None, among_new
        fitted, levels = self.posterior.factors[factor], self.factors[factor]
        labels, size = table.labels[is_new], len(fitted.joint.terms.varying)
        self._require_prior_for(factor, labels)
        known = np.zeros((len(components.mean), 0, size))
        if fitted.traits.coupled:
            known = components.mean[:, spans_of(self.posterior.joints)[factor]]
            known = known.reshape(len(known), -1, size)
            count, unknown = len(levels.labels), np.full(len(labels), -1)
            labels, _, _ = extend(levels.labels, count, labels, unknown, in_order=True)
        is_any = not (fitted.traits.coupled or fitted.traits.reads)
        key = factor, components is self.posterior.estimate
        if is_any and key in self._any_new_level:
            return self._any_new_level[key], 0 * among_new
        joint = self._joint(
            factor, labels[:1] if is_any else labels, levels.context.with_tasks_of(table)
        )
        found = new_levels(joint, fitted.traits, components, components.values[factor], known)
        if is_any:  # The prior cannot tell new levels apart, so one distribution serves them all.
            return self._any_new_level.setdefault(key, found), 0 * among_new
        return found, among_new

    @cached_property
    def _any_new_level(self) -> dict[tuple[int, bool], NewLevels]:
        return {}

    def _require_prior_for(self, factor: int, new: pd.Index) -> None:
        if len(new) and not (fitted := self.posterior.factors[factor]).traits.extends:
            raise no_new_tasks(fitted.joint.prior, new)

    def _joint(self, factor: int, labels: pd.Index, context: Context) -> Joint:
        """Return a factor's fitted model, bound to these levels in place of its own."""
        fitted = self.posterior.factors[factor]
        facts = context.facts(labels, fitted.traits.reads)
        return replace(fitted.joint, num_tasks=len(labels), facts=facts)

    def adapted(self, table: Table, y: Floats) -> tuple[TaskIndex, pd.Index]:
        tables, extended = by_factor(table), []
        for factor, (own, levels) in enumerate(zip(tables, self.factors, strict=True)):
            known = locate(own.labels, levels.labels)
            self._require_prior_for(factor, own.labels[known < 0])
            labels, _, _ = extend(levels.labels, levels.num_fitted, own.labels, known, False)
            extended.append(
                levels._replace(labels=labels, context=levels.context.with_tasks_of(own))
            )
        tasks, groups = extended[0], dict(zip(self.groups, extended[1:], strict=True))
        joints = [self._joint(i, own.labels, own.context) for i, own in enumerate(extended)]
        saved_levels = tuple(
            own._replace(position=locate(old.labels[own.position], new.labels))
            for own, old, new in zip(self.saved_levels, self.factors, extended, strict=False)
        )
        index = replace(
            self,
            labels=tasks.labels,
            context=tasks.context,
            groups=groups,
            training_rows=self.training_rows.extended(table, y),
            saved_levels=saved_levels,
            saved_posterior=self._saved and self._saved.posterior,
        )
        whole = index.table
        if saved_levels:
            index._require_summaries_for(whole)
        posterior = adapted(self.posterior, joints, whole, index.training_rows.y, index._saved)
        return replace(index, posterior=posterior), tasks.labels[locate(table.labels, tasks.labels)]

    @property
    def names(self) -> list[str]:
        return [*super().names, *self.groups]

    @property
    def labels_by_factor(self) -> list[pd.Index]:
        return [own.labels for own in self.factors]

    @property
    def joints(self) -> list[Joint]:
        return self.posterior.joints

    @property
    def traits(self) -> list[ModelTraits]:
        return [own.traits for own in self.posterior.factors]

    @property
    def table(self) -> Table:
        """The rows that the fit has, with the levels in the posterior's order."""
        levels = {name: own.labels for name, own in self.groups.items()}
        return self.training_rows.as_table(self.labels, levels)

    @property
    def _saved(self) -> Saved | None:
        if not self.saved_levels:
            return None
        return Saved(self.saved_levels, self.saved_posterior or SavedPosterior.of(self.posterior))

    def _require_summaries_for(self, table: Table) -> None:
        """Refuse rows that a saved posterior cannot be combined with."""
        advice = "Save the original fit with rows=True."
        likelihood, known = self.posterior.joint.likelihood, self.saved_levels[0].position
        if likelihood.local_stats_size and len(tasks := np.intersect1d(table.task, known)):
            raise ValueError(
                "Each task has a noise of its own, and this fit was saved without the rows that "
                f"show it. So adapt takes only new tasks, not {listing(self.labels[tasks])}. "
                f"{advice}"
            )
        levels = _levels_of(table)
        for inner, saved in enumerate(self.saved_levels):
            for outer in saved.parents:
                parent = np.full(len(self.factors[inner].labels), -1)
                parent[saved.position] = self.saved_levels[outer].position[saved.parents[outer]]
                expected = parent[levels[inner]]
                if (moved := (expected >= 0) & (expected != levels[outer])).any():
                    labels = self.factors[inner].labels[np.unique(levels[inner][moved])]
                    raise ValueError(
                        f"This fit was saved without its rows, in which each level of "
                        f"{self.names[inner]!r} lay within one of {self.names[outer]!r}. So adapt "
                        f"cannot take rows that put {listing(labels)} in another. {advice}"
                    )

    def parents(self, table: Table) -> list[Parents]:
        """Return each factor's parents, in the fit's `table` and in any rows that a file lacks."""
        counts, levels = [len(own.labels) for own in self.factors], _levels_of(table)
        found: list[dict[int, Indices]] = [{} for _ in counts]
        for inner, outer in permutations(range(len(counts)), 2):
            parent = np.zeros(counts[inner], np.intp)
            if self.saved_levels:
                saved = self.saved_levels[inner]
                if outer not in saved.parents:
                    continue
                parent[saved.position] = self.saved_levels[outer].position[saved.parents[outer]]
            elif (counts[inner], outer) < (counts[outer], inner):
                continue
            parent[levels[inner]] = levels[outer]
            if np.array_equal(parent[levels[inner]], levels[outer]):
                found[inner][outer] = parent
        return list(found)

    def without_rows(
        self,
        kept: Mask,
        of_groups: Sequence[Mask] = (),
        is_spanned: Sequence[Mask] = (),
        must_round: bool = True,
    ) -> "GroupedTaskIndex":
        """Return an index that predicts the kept levels from summaries, and the others as new.

        Args:
            kept: Which tasks to keep.
            of_groups: The same for each further factor. By default all are kept.
            is_spanned: For each factor; see `SavedLevels`. By default no level is.
            must_round: If False, nested factors keep their exact posterior, with every level.
        """
        masks = [kept, *(of_groups or (np.ones(len(x.labels), bool) for x in self.groups.values()))]
        whole, table = self.posterior, self.table
        summariser, saved = Summariser(whole.joints, self.parents(table), masks), None
        summary = SavedPosterior.of(whole)
        if not whole.estimate.covariances:
            saved = with_covariances(whole, table, self.training_rows.y, self._saved)
            saved = summariser.posterior(saved, None)
        if must_round or not summariser.is_nested:
            summary = summariser.posterior(summary, saved)

        levels = [self._kept_levels(factor, own) for factor, own in enumerate(masks)]
        factors = [
            fitted._replace(
                joint=self._joint(factor, own.labels, own.context),
                local={name: values[mask] for name, values in fitted.local.items()},
            )
            for factor, (fitted, own, mask) in enumerate(
                zip(whole.factors, levels, masks, strict=True)
            )
        ]
        if not whole.analysis.learns_average and not kept[: self.num_fitted].all():
            summary = _with_average_of(summary, levels[0].num_fitted)
            saved = saved and _with_average_of(saved, levels[0].num_fitted)
        posterior = replace(
            whole,
            factors=tuple(factors),
            estimate=summary.estimate,
            integrated=summary.integrated and Lazy.of(summary.integrated),
            potentials=summary.potentials,
            as_fitted=None,
        )
        if isinstance(posterior, SampledGroupedPosterior):
            posterior = posterior.with_local_draws_of(kept if summariser.is_nested else None)
        is_spanned = is_spanned or [np.zeros_like(own) for own in masks]
        parts = zip(masks, is_spanned, summariser.parents, strict=True)
        return GroupedTaskIndex(
            posterior=posterior,
            context=levels[0].context,
            labels=levels[0].labels,
            num_fitted=levels[0].num_fitted,
            groups=dict(zip(self.groups, levels[1:], strict=True)),
            saved_levels=tuple(
                SavedLevels(np.arange(mask.sum()), spanned[mask], parents)
                for mask, spanned, parents in parts
            ),
            saved_posterior=saved,
        )

    def _kept_levels(self, factor: int, kept: Mask) -> Levels:
        labels, context, num_fitted = self.factors[factor]
        as_tasks = replace(self, labels=labels, context=context)
        context = as_tasks._context_of(kept, self.posterior.factors[factor].traits.reads)
        return Levels(labels if kept.all() else labels[kept], context, int(kept[:num_fitted].sum()))


def _known_or_new(position: Indices, known: Floats, new: Floats | None) -> Floats:
    """Return draws of the levels at these positions. The new ones are in order, or else zero."""
    draws = np.zeros((len(known), len(position), known.shape[2]))
    draws[:, position >= 0] = known[:, position[position >= 0]]
    if new is not None:
        draws[:, position < 0] = new
    return draws


def _levels_of(table: Table) -> list[Indices]:
    return [table.task, *(own.level for own in table.groups.values())]


def _with_average_of(posterior: SavedPosterior, num_tasks: int) -> SavedPosterior:
    """Average only the first tasks, since those that are left out could be subtracted."""

    def averaged(components: Components) -> Components:
        average = components.coef[0].mean[:num_tasks].sum(axis=0) / (num_tasks or np.nan)
        mean, sd = components.population
        return components._replace(
            population=Estimate(np.append(average, mean[len(average) :]), sd)
        )

    integrated = posterior.integrated and averaged(posterior.integrated)
    return posterior._replace(estimate=averaged(posterior.estimate), integrated=integrated)
