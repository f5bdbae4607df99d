"""What a `Fit` holds."""

from dataclasses import dataclass, field, replace
from functools import partial

from mtl_ppl.core.problem import Problem
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.context import Context
from mtl_ppl.data.features import features_of
from mtl_ppl.data.table import Reader, Table
from mtl_ppl.data.undetermined import Undetermined
from mtl_ppl.engines.base import Engine
from mtl_ppl.likelihoods.base import BaseLikelihood, Classes
from mtl_ppl.posteriors.base import GramPosterior, Posterior
from mtl_ppl.posteriors.outcome import Outcome
from mtl_ppl.results.choices import Statistic
from mtl_ppl.results.estimates import Estimates
from mtl_ppl.results.labelled import Axes, SiteAxes
from mtl_ppl.results.one_task import RandomTask, TypicalTask
from mtl_ppl.results.prediction import Prediction
from mtl_ppl.results.printed import Printed
from mtl_ppl.results.saving import Contents, contents_to_save
from mtl_ppl.results.sources import At, NewTask, NewTasks, OwnTasks
from mtl_ppl.results.task_index.base import Asked, TaskIndex
from mtl_ppl.results.task_index.gram import GramTaskIndex
from mtl_ppl.results.task_index.grouped import GroupedTaskIndex, Levels
from mtl_ppl.results.task_index.rows import RowTaskIndex
from mtl_ppl.results.training_rows import TrainingRows
from mtl_ppl.runtime import backend
from mtl_ppl.solvers.grouped.posterior import GroupedPosterior
from mtl_ppl.solvers.wide.posterior import WidePosterior
from mtl_ppl.support.concurrency import Lazy, cached_property
from mtl_ppl.support.refusals import no_coefficients, no_new_tasks


@dataclass(frozen=True, eq=False)
class FitState:
    """A fit as the library's other packages see it. `Fit` is what users see of it."""

    title: str  # the model, as it prints
    engine: Engine
    solver: str
    reader: Reader  # reads new data as the fitted data was read
    classes: Classes  # empty unless the response is categorical
    task_index: TaskIndex  # the tasks' labels and their posterior
    outcome: Outcome
    training_rows: TrainingRows
    undetermined: Undetermined = field(default_factory=Undetermined)
    site_axes: SiteAxes = field(default_factory=SiteAxes.unknown)
    # `printed`, if a file holds it or `adapt` has carried it over. Format 1 has none.
    kept_table: Lazy[Printed] | None = None
    is_loaded: bool = False

    @property
    def posterior(self) -> Posterior:
        """The posterior of every task, in the order of the labels."""
        return self.task_index.merged.posterior

    @property
    def likelihood(self) -> BaseLikelihood:
        """The likelihood, bound to the fitted response."""
        return self.task_index.posterior.joint.likelihood

    @property
    def axes(self) -> Axes:
        """The dimensions and labels of everything that the fit reports."""
        reader, labels = self.reader, self.task_index.labels
        own = self.site_axes
        if isinstance(index := self.task_index, GroupedTaskIndex):
            for (name, levels), fitted in zip(
                index.groups.items(), index.posterior.factors[1:], strict=True
            ):
                own = own.with_group(
                    name, levels.labels, fitted.joint.terms, dict(fitted.traits.dims)
                )
        return Axes(labels, reader.terms, self.posterior.dims, features_of(reader), own)

    def require_coefficients(self, asked: str) -> None:
        """Refuse what was asked if the fit has weights on kernel features, not coefficients."""
        if self.reader.terms.mapped:
            raise no_coefficients(f"this fit has no {asked}")

    def coded_response(self, table: Table) -> Floats:
        """Return the response of new rows, coded as the fitted one was."""
        if table.y is None:
            raise ValueError("This needs the response too: pass it after X.")
        self.likelihood.check_rows(table)
        return self.likelihood.encode(table.y, self.classes, table.trials)

    def per_row(
        self,
        table: Table,
        covariates: object,
        new_tasks: NewTasks,
        statistic: Statistic,
        asked: Asked = "average",
        at: At = "task",
    ) -> Floats:
        """Return a statistic of each row's predictive distribution; see `Prediction.per_row`."""
        prediction = self.prediction(at, covariates)
        is_scored = table.alternatives is not None and table.y is not None
        chosen = self.coded_response(table) if is_scored else None
        with prediction.checking([table], new_tasks) as (checked,):
            return prediction.per_row(checked, statistic, asked, chosen)

    def prediction(self, at: At, covariates: object) -> Prediction:
        """Return what predicts rows for their own tasks, for the typical one, or for a new one."""
        index, undetermined = self.task_index, replace(self.undetermined, informed=None)
        if at == "task":
            return Prediction(OwnTasks(index.with_covariates(covariates)), self.undetermined)
        is_coupled = any(own and own.coupled for own in index.traits)
        if covariates is not None:
            if at == "typical" or is_coupled:
                raise ValueError(
                    f"covariates= has no meaning with at={at!r} here. To predict a task with these "
                    "covariates, give its rows a new label, and leave at= out."
                )
            return Prediction(NewTask(index.with_covariates(covariates)), undetermined)
        if at == "typical":
            return Prediction(self._typical_task, undetermined)
        for joint, traits in zip(index.joints, index.traits, strict=True):
            if not (traits.extends if traits else self.solver != "penalised"):
                raise no_new_tasks(joint.prior)
        if is_coupled or any(own and own.reads for own in index.traits):
            return Prediction(self._random_task, undetermined)
        return Prediction(NewTask(index), undetermined)

    @cached_property
    def _typical_task(self) -> TypicalTask:
        return TypicalTask(self.task_index)

    @cached_property
    def _random_task(self) -> RandomTask:
        return RandomTask(self.task_index)

    @property
    def chains(self) -> int | None:
        """The number of Markov chains, if the posterior's draws are those of some."""
        shape = self.task_index.posterior.kept_shape
        return shape[0] if shape and self.outcome.sample_stats else None

    @property
    def estimates(self) -> Estimates:
        """What was learned from all the tasks, with its uncertainty."""
        return Estimates(self.task_index.merged, self.axes, self.chains)

    @cached_property
    def printed(self) -> Printed:
        """The table that the fit prints. A loaded fit does not start JAX, and a fork cannot."""
        if self.kept_table is not None:
            return self.kept_table.value
        may_draw = not self._prints_by_jax or (backend.is_usable() and not self.is_loaded)
        return Printed.of(replace(self.estimates, may_draw=may_draw))

    @property
    def _prints_by_jax(self) -> bool:
        """The wide and penalised solvers draw in NumPy, and so need not keep their table."""
        return self.task_index.posterior.analysis is not None

    @property
    def _table_to_keep(self) -> Lazy[Printed] | None:
        if not self._prints_by_jax:
            return None
        return self.kept_table or Lazy(partial(getattr, self, "printed"))

    def adapted(self, table: Table, covariates: object) -> "FitState":
        """Return the state that has also seen these rows."""
        response, terms, undetermined = (
            self.coded_response(table),
            self.reader.terms,
            self.undetermined,
        )
        if self.engine.uses_hyperprior:  # which gives a task's slopes a prior in every direction
            undetermined = undetermined.informed_by(table, terms)
        table = undetermined.within_span(table, terms)
        task_index, labels = self.task_index.with_covariates(covariates).adapted(table, response)
        return replace(
            self,
            task_index=task_index,
            reader=self.reader.with_tasks(task_index.labels),
            training_rows=self.training_rows.extended(replace(table, labels=labels), response),
            undetermined=undetermined,
            kept_table=self._table_to_keep,
        )

    def to_save(self, rows: bool | None) -> "FitState":
        """Return the state that `Fit.save` writes, given its `rows`."""
        contents = Contents(self.reader, self.task_index.merged, self.training_rows)
        reader, task_index, training_rows = contents_to_save(contents, rows)
        saved = replace(
            self,
            reader=reader,
            task_index=task_index,
            training_rows=training_rows,
            undetermined=self.undetermined.of_tasks(task_index.labels),
        )
        # The table is made from what the file holds, and so tells nothing of what it leaves out.
        pairs = zip(task_index.labels_by_factor, self.task_index.labels_by_factor, strict=True)
        if any(len(kept) < len(labels) for kept, labels in pairs):
            saved = replace(saved, kept_table=None)
        return replace(saved, kept_table=saved._table_to_keep)


def index_of(
    posterior: Posterior, problem: Problem, context: Context, training_rows: TrainingRows
) -> TaskIndex:
    """Return the index of a new fit's tasks."""
    labels = problem.table.labels.copy()
    if isinstance(posterior, GroupedPosterior):
        groups = {
            name: Levels(own.labels, problem.groups[name].context, len(own.labels))
            for name, own in problem.table.groups.items()
        }
        return GroupedTaskIndex(posterior, context, labels, len(labels), groups, training_rows)
    if isinstance(posterior, GramPosterior):
        return GramTaskIndex(posterior, context, labels, num_fitted=len(labels))
    assert isinstance(posterior, WidePosterior)
    return RowTaskIndex(posterior, context, labels, num_fitted=len(labels))
