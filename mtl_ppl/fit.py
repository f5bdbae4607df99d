"""The result of fitting a model, whichever engine ran."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from mtl_ppl.data.columns import ColumnLike, Floats, MatrixLike
from mtl_ppl.data.features import features_of
from mtl_ppl.data.table import Given, Purpose, WeightType
from mtl_ppl.data.weights import as_added
from mtl_ppl.engines import checks
from mtl_ppl.engines.solver_choice import SOLVERS
from mtl_ppl.likelihoods.softmax import DiscreteChoice
from mtl_ppl.results.arviz import Exporter, RequestedGroups
from mtl_ppl.results.groups import GroupEffects, Groups
from mtl_ppl.results.kernel_report import describe_kernels
from mtl_ppl.results.labelled import to_arviz
from mtl_ppl.results.predicting import GroupLabels, Predicting
from mtl_ppl.results.spreads import with_spreads
from mtl_ppl.results.state import FitState
from mtl_ppl.results.summary import Reported, RunReport
from mtl_ppl.results.top_features import RankedBy, top_features
from mtl_ppl.support.deferred import xr
from mtl_ppl.support.markup import Shown, Summary
from mtl_ppl.support.messages import counted, listing, require_level, require_whole
from mtl_ppl.support.saving import require_rows_argument


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Predicting, Reported, Shown):
    """A fitted model. It is immutable, and everything that it returns is in the data's units.

    The methods take new data in the form that built the tasks: a data frame for a formula;
    `X, task=labels` for arrays, with `y` where a response is needed and with `groups=`, `common=`,
    `offset=` and `choice_set=` if the tasks had them; or `X` (and `Y`) for multi-output tasks,
    whose results are rows by tasks. Results follow the rows given, with NaN for a row that has a
    missing value, and for the rest of its choice set.

    Every prediction takes `at`, which says whom it is for. "task" is each row's own task. "typical"
    is at the population's coefficients, with no task's or level's own effects, as lme4's
    `re.form=NA` is. "new" is one new task from the learned prior. The last two need no labels.

    A task that the fit has not seen is predicted from the learned prior. `new_tasks` says
    whether that gives a warning ("warn"), nothing ("prior") or an error ("error"). If the
    prior reads covariates, a new task needs its own: in the frame that built the tasks, or in
    `covariates=`. Under a prior in time, a new task is interpolated or forecast with no warning.
    The same holds for a new level of a further grouping factor.

    If terms were constant or collinear in the training rows, a row in which they are not is
    predicted without the effect that could not be learned, and with a warning.
    """

    _state: FitState

    @property
    def solver(self) -> str:
        """The solver that ran: "gram", "wide", "penalised", "schur" or "factorised"."""
        return self._state.solver

    @property
    def coef(self) -> pd.DataFrame:
        """The posterior mean of each task's varying coefficients: lme4's `coef`, not `ranef`."""
        self._state.require_coefficients("coef")
        return self._by_task(self._state.posterior.coef_mean)

    @property
    def coef_sd(self) -> pd.DataFrame:
        """The posterior standard deviations of `coef`, with the shared quantities' uncertainty."""
        self._state.require_coefficients("coef_sd")
        return self._by_task(self._state.posterior.coef.sd)

    @property
    def population(self) -> pd.DataFrame:
        """The `mean` and `sd` of the common and the average varying coefficients.

        These are lme4's fixed effects and standard errors. Under a prior that learns no mean,
        such as `Independent`, the average is over the fitted tasks. Under `ProcessClusters`
        there are only the common terms. A term that is only in the bar varies around zero, and has
        no row.
        """
        terms = self._state.reader.terms
        posterior = self._state.posterior
        table = pd.DataFrame(
            {"mean": posterior.population.mean, "sd": posterior.population_sd},
            pd.Index(terms.names, name="term"),
        )
        return table.iloc[[i for i in terms.display_order if i not in terms.zero_mean]].copy()

    @property
    def shared(self) -> xr.Dataset:
        """What was learned from all tasks: EM's estimate, or the posterior mean."""
        reported = self._state.posterior.reported
        shared = self._state.axes.dataset(reported)
        if features := features_of(self._state.reader):
            return shared.merge(describe_kernels(features, reported["covariance"]))
        return shared

    @property
    def local(self) -> xr.Dataset:
        """The posterior mean of what else belongs to a task, such as `membership` or `sources`."""
        means = self._state.axes.dataset(self._state.posterior.local)
        return means.assign_coords(task=self._state.task_index.labels.to_numpy(copy=True))

    @property
    def groups(self) -> Mapping[str, GroupEffects]:
        """The further grouping factors by name, each with its `coef`, `coef_sd` and `shared`."""
        return Groups(self._state.task_index)

    def summary(self, level: float = 0.9) -> pd.DataFrame:
        """Return a row for each thing that was learned from all tasks, with its uncertainty.

        The rows are the terms of `population`; standard deviations and correlations between tasks,
        such as `sd(Days | Subject)`; and the rest of `shared`, such as `noise_sd` or a cluster's
        `mean[0, Days]`. The columns are `mean`, which is the engine's estimate, `sd`, and the
        `lower` and `upper` ends of a central interval. `NUTS()` adds `ess_bulk` and `r_hat`.

        What an engine holds at its estimate has NaN for its spread: the variances under maximum
        likelihood and the wide solver, and everything under `MAP()`.
        """
        require_level(level)
        return self._state.estimates.table(level)

    def top_features(self, n: int = 10, of: RankedBy = "own") -> pd.DataFrame:
        """Return the names of the `n` largest features: those `shared`, then each task's.

        Features are ranked by the size of their coefficients in standard units, and those of
        size zero are left out. If the prior has no one `mean`, a feature is shared by its root
        mean square over the tasks, and a task's departure is its whole coefficient.

        Args:
            n: The number of ranks.
            of: Whether to rank a task's "own" departure from the mean, or its whole "coef".
        """
        require_whole("n", n, 1)
        self._state.require_coefficients("top_features")
        return top_features(self._state.posterior, self._state.task_index.labels, n, of)

    def draws(self, n: int = 1000, seed: int = 0) -> xr.Dataset:
        """Return `n` joint posterior draws of `coef`, the local sites and the shared quantities.

        Under `EM()` the variances take a few hundred distinct values, and under maximum likelihood
        one. Under SVI and NUTS the draws are taken from those that the fit kept, and repeat only
        if `n` is larger than their number.
        """
        require_whole("n", n, 1)
        require_whole("seed", seed, 0)
        state = self._state
        checks.require_room_to_keep(
            n, len(state.task_index.labels), state.posterior.values_per_draw
        )
        draws = state.posterior.draws(n, np.random.default_rng(seed))
        return state.axes.dataset(draws, ("draw",))

    def adapt(
        self,
        data: MatrixLike,
        y: MatrixLike | ColumnLike | None = None,
        *,
        task: ColumnLike | None = None,
        groups: GroupLabels | None = None,
        common: MatrixLike | None = None,
        offset: ColumnLike | None = None,
        weights: ColumnLike | None = None,
        weight_type: WeightType | None = None,
        trials: ColumnLike | None = None,
        choice_set: ColumnLike | None = None,
        covariates: MatrixLike | None = None,
    ) -> Fit:
        """Return a fit that has also seen these rows, of new or known tasks, with no refit.

        The shared quantities, or their draws, are kept. The tasks' posteriors given them are
        exact for `Gaussian` under a Gaussian prior or mixture, and variational otherwise.
        New tasks are listed after the fitted ones. If the prior ties tasks together, as
        `Evolving` does, all are updated. `weights` mean what the fit's did; `weight_type` is
        for a fit whose tasks stated none.
        """
        state = self._state
        arguments = Given.of(
            data,
            y,
            task=task,
            groups=groups,
            common=common,
            offset=offset,
            weights=weights,
            trials=trials,
            choice_set=choice_set,
        )
        table = as_added(state.reader.read(arguments, Purpose.FIT), weight_type)
        return Fit(state.adapted(table, covariates))

    def to_arviz(
        self,
        *,
        log_likelihood: bool | None = None,
        posterior_predictive: bool | None = None,
        prior: bool | None = None,
        seed: int = 0,
    ) -> Any:
        """Return the fit for ArviZ: an `InferenceData` under 0.23, and a `DataTree` under 1.x.

        It always has `posterior`, `observed_data` and any `sample_stats`. The other groups hold
        a value per draw and row. Each is built if its argument is True, left out if it is
        False, and by default built if it has at most 10 million values and can be drawn. A fit
        that was saved without its rows has no group with a value per row.

        Args:
            log_likelihood: Each row's log density under each posterior draw, times its weight.
                `az.loo` and `az.compare` need it.
            posterior_predictive: A new response for each row, under each posterior draw.
            prior: The groups `prior` and `prior_predictive`. An improper prior has neither.
            seed: The same seed gives the same prior and predictive draws.
        """
        require_whole("seed", seed, 0)
        state = self._state
        levels = {name: own.coef.index for name, own in self.groups.items()}
        exporter = Exporter(
            state.posterior, state.engine, state.outcome, state.training_rows, state.axes, levels
        )
        groups = exporter.groups(RequestedGroups(log_likelihood, posterior_predictive, prior), seed)
        estimates = state.axes.dataset(state.posterior.all_reported)
        for name in {"posterior", "prior"} & groups.keys():
            groups[name] = with_spreads(groups[name], state.task_index.merged, estimates)
        return to_arviz(groups)

    def save(self, path: str | os.PathLike[str], *, rows: bool | None = None) -> None:
        """Write one netCDF file, which `mtl_ppl.load` reads in this release and every later one.

        The file holds no code. By default it has the tasks' labels and a summary of each, and no
        training rows. A file that is already there is replaced only once the new one is complete.

        Args:
            path: Where to write, such as "schools.nc".
            rows: True stores the rows too, which `leave_one_task_out`, ArviZ's groups with a value
                per row, and adapting a known task of wide data need. False leaves out the rows,
                and any task whose summary would show one: a task of one or two rows, or with the
                only row of a level of a varying factor. Such tasks then predict as new. None is
                False if that loses no task, and otherwise an error.
        """
        # This imports HDF5, which a program that saves nothing should not wait for.
        from mtl_ppl.storage import files  # noqa: PLC0415
        from mtl_ppl.storage.schema.fit import write_fit  # noqa: PLC0415

        require_rows_argument(rows)
        files.write_document(path, write_fit(self._state.to_save(rows)))

    def _summary(self) -> Summary:
        state = self._state
        num_tasks = len(state.task_index.labels)
        num_rows = len(state.training_rows)
        noun = "choice" if isinstance(state.likelihood, DiscreteChoice) else "row"
        sizes = f"{counted(num_tasks, 'task')}, {counted(num_rows, noun)}"
        if added := state.training_rows.num_added:
            sizes += f", {added:,} of them added by adapt"
        heading = [
            state.title,
            f"Data: {state.reader.description}; {sizes}",
            *self._report().lines(state.posterior.evidence_relation),
            f"Solver: {self.solver} ({SOLVERS[self.solver].description})",
        ]
        if len(state.classes) == 2:
            heading.insert(2, f"Positive class: {listing(state.classes[-1:])}")
        elif state.classes:
            order = "" if state.reader.terms.of_each_class else ", in order"
            heading.insert(2, f"Classes{order}: {listing(state.classes, 20)}")
        notes = [f"{name}: {counted(len(x.coef), 'level')}" for name, x in self.groups.items()]
        if (features := features_of(state.reader)) and "lengthscale" in (shared := self.shared):
            lengths = zip(features.inputs, shared["lengthscale"].values, strict=True)
            shown = [f"{name} {length:.4g}" for name, length in lengths]
            notes.append(f"lengthscale: {', '.join(shown[:12])}{', ...' * (len(shown) > 12)}")
        return state.printed.summary(heading, notes)

    def _report(self) -> RunReport:
        return RunReport(self._state.engine, self._state.outcome)

    def _by_task(self, values: Floats) -> pd.DataFrame:
        columns = pd.Index(self._state.reader.terms.varying, name="term")
        return pd.DataFrame(values, self._state.task_index.labels.copy(), columns, copy=True)


def state_of(fit: Fit) -> FitState:
    """Return the contents of the fit, for the library's other packages."""
    return fit._state
