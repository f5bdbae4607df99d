"""The result of fitting a model, whichever engine ran."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, get_args

import jax
import numpy as np
import pandas as pd
import xarray as xr

from mtl_ppl import checks
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices, extend, label_text, locate
from mtl_ppl.data.layout import lay_out, round_up
from mtl_ppl.data.table import Given, Purpose, Reader, Table
from mtl_ppl.data.units import Units
from mtl_ppl.export import Axes, to_arviz
from mtl_ppl.inference.adapt import add_rows
from mtl_ppl.inference.engine import Engine, Run, StopReason, require_whole
from mtl_ppl.kernels.mixtures import NormalMixture
from mtl_ppl.likelihoods.base import BaseLikelihood, Classes
from mtl_ppl.messages import counted, listing, warn
from mtl_ppl.posteriors.base import Estimate
from mtl_ppl.summary import summarise

NewTasks = Literal["warn", "prior", "error"]

_CELLS_AT_ONCE = 1 << 23


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """A fitted model. It is immutable, and everything that it returns is in the data's units.

    The methods take new data in the form that built the tasks: a data frame for a formula;
    `X, task=labels` for arrays, with `y` where a response is needed and with `common=` and
    `offset=` if the tasks had them; or `X` (and `Y`) for multi-output tasks, whose results are
    rows by tasks. Results follow the rows given, with NaN for a row that has a missing value.

    A task that the fit has not seen is predicted from the learned prior. `new_tasks` says
    whether that gives a warning ("warn"), nothing ("prior") or an error ("error").
    """

    _title: str
    _likelihood: BaseLikelihood
    _engine: Engine
    _reader: Reader
    _units: Units
    _classes: Classes
    _axes: Axes
    _run: Run
    _population: Estimate
    _num_fitted: int  # the tasks after these were added by `adapt`
    _observed: tuple[tuple[Floats, Indices, pd.Index], ...]  # per batch: y, task and its labels

    @property
    def coef(self) -> pd.DataFrame:
        """The posterior mean of each task's varying coefficients: lme4's `coef`, not `ranef`."""
        return self._by_task(self._coef.mean)

    @property
    def coef_sd(self) -> pd.DataFrame:
        """The posterior standard deviations of `coef`, the population's uncertainty included."""
        return self._by_task(self._coef.sd)

    @property
    def population(self) -> pd.DataFrame:
        """The `mean` and `sd` of the common and the average varying coefficients.

        These are lme4's fixed effects and standard errors. Under a prior that learns no mean,
        such as `Independent`, the average is over the fitted tasks.
        """
        terms = self._reader.terms
        table = pd.DataFrame(self._population._asdict(), pd.Index(terms.names, name="term"))
        return table.iloc[list(terms.display_order)].copy()

    @property
    def shared(self) -> xr.Dataset:
        """What was learned from all tasks: EM's estimate, or the posterior mean."""
        return self._axes.dataset(self._run.posterior.reported())

    @property
    def local(self) -> xr.Dataset:
        """What belongs to one task besides `coef`. It is empty if the prior has no such sites."""
        return xr.Dataset(coords={"task": self._axes.labels.to_numpy(copy=True)})

    @property
    def log_evidence(self) -> float | None:
        """Under EM, log p(y) of the fitted rows at the shared estimate, or its lower bound."""
        return self._run.log_evidence

    @property
    def converged(self) -> bool:
        """Whether the engine met its criterion. If not, the fit has also warned."""
        return self._run.stop_reason == StopReason.CONVERGED

    @property
    def stop_reason(self) -> str:
        """Why the engine stopped."""
        return self._run.stop_reason.value

    @property
    def history(self) -> Floats:
        """Per step: EM's objective, SVI's ELBO estimate, or NUTS's mean log density."""
        return self._run.history.copy()

    def draws(self, n: int = 1000, seed: int = 0) -> xr.Dataset:
        """Return `n` joint posterior draws of `coef` and the shared quantities.

        Under EM the variances are the same in every draw. Under SVI and NUTS the draws are
        taken from those that the fit kept, and repeat only if `n` is larger than their number.
        """
        require_whole("n", n, 1)
        require_whole("seed", seed, 0)
        checks.require_room_for_draws(n, *self._coef.mean.shape)
        draws = self._run.posterior.draws(n, np.random.default_rng(seed))
        return self._axes.dataset(draws, ("draw",))

    def predict(
        self,
        data: Any,
        *,
        task: Any = None,
        common: Any = None,
        offset: Any = None,
        new_tasks: NewTasks = "warn",
    ) -> Floats:
        """Return each row's predictive mean: for `Bernoulli`, the positive class's probability."""
        table = self._reader.read(Given(data, None, task, common, offset), Purpose.PREDICT)
        mean = self._likelihood.predictive_mean
        return self._per_row(table, new_tasks, lambda eta, params, _: mean(eta, params))

    def predict_proba(
        self,
        data: Any,
        *,
        task: Any = None,
        common: Any = None,
        offset: Any = None,
        new_tasks: NewTasks = "warn",
    ) -> Floats:
        """Return the probability of each class, on the last axis, the positive class last."""
        if not self._classes:
            raise ValueError(f"{self._likelihood} has no classes; use predict.")
        table = self._reader.read(Given(data, None, task, common, offset), Purpose.PREDICT)

        def probabilities(eta: NormalMixture, params: Any, _: slice) -> Floats:
            return self._likelihood.class_probabilities(eta, params, len(self._classes))

        return np.moveaxis(self._per_row(table, new_tasks, probabilities), 0, -1)

    def predict_interval(
        self,
        data: Any,
        level: float = 0.9,
        of: Literal["observation", "mean"] = "observation",
        *,
        task: Any = None,
        common: Any = None,
        offset: Any = None,
        new_tasks: NewTasks = "warn",
    ) -> pd.DataFrame:
        """Return the `lower`, `median` and `upper` of a central interval for each row.

        The interval is for a new observation, or with `of="mean"` for its expected value. For
        multi-output tasks, each of the three is a frame of rows by tasks.
        """
        if np.ndim(level) or not 0 < level < 1:
            raise ValueError(f"level must be a number between 0 and 1, such as 0.9, not {level!r}.")
        if of not in ("observation", "mean"):
            raise ValueError(f"of must be 'observation' or 'mean', not {of!r}.")
        table = self._reader.read(Given(data, None, task, common, offset), Purpose.PREDICT)
        cuts = {"lower": (1 - level) / 2, "median": 0.5, "upper": (1 + level) / 2}

        def quantiles(eta: NormalMixture, params: Any, _: slice) -> Floats:
            if of == "mean":
                return self._likelihood.response_mean(np.stack([*map(eta.quantile, cuts.values())]))
            return np.stack(
                [self._likelihood.predictive_quantile(eta, params, p) for p in cuts.values()]
            )

        values = self._per_row(table, new_tasks, quantiles)
        index = data.index if isinstance(data, pd.DataFrame | pd.Series) else None
        if values.ndim == 2:
            return pd.DataFrame(values.T, index, list(cuts))
        columns = pd.MultiIndex.from_product([list(cuts), table.labels])
        return pd.DataFrame(np.hstack(list(values)), index, columns)

    def log_predictive(
        self,
        data: Any,
        y: Any = None,
        *,
        task: Any = None,
        common: Any = None,
        offset: Any = None,
        new_tasks: NewTasks = "warn",
    ) -> Floats:
        """Return the log predictive density of each row's response, as one unweighted row."""
        table = self._reader.read(Given(data, y, task, common, offset), Purpose.SCORE)
        response, density = self._response(table), self._likelihood.log_predictive
        return self._per_row(
            table, new_tasks, lambda eta, params, rows: density(eta, params, response[rows])
        )

    def adapt(
        self,
        data: Any,
        y: Any = None,
        *,
        task: Any = None,
        common: Any = None,
        offset: Any = None,
        weights: Any = None,
    ) -> "Fit":
        """Return a fit that has also seen these rows, of new or known tasks, with no refit.

        The shared quantities, or their draws, are kept. The tasks' posteriors given them are
        exact for `Gaussian`, and Gaussian approximations otherwise. New tasks are listed after
        the fitted ones.
        """
        table = self._reader.read(Given(data, y, task, common, offset, weights), Purpose.FIT)
        response, run = self._response(table), self._run
        checks.require_room_to_fit(table, self._reader.terms, self._likelihood.exact)
        known = locate(table.labels, self._axes.labels)

        def earlier(part: Floats) -> Floats:
            padded = np.zeros((round_up(len(known)), *part.shape[1:]))
            padded[np.flatnonzero(known >= 0)] = part[known[known >= 0]]
            return padded

        seen = jax.tree.map(earlier, run.gram.tasks)
        rows = lay_out(table, response, self._units, not self._likelihood.exact, rounded=True)
        gram = add_rows(self._likelihood, run.posterior.centre, seen, rows, self._engine._bound)

        in_order = table.row is not None
        labels, source, touched = extend(
            self._axes.labels, self._num_fitted, table.labels, known, in_order
        )

        def merge(old: Floats, new: Floats) -> Floats:
            merged = old.take(source, axis=0)
            merged[touched] = new[: len(touched)]
            return merged

        inferred = run.posterior.infer(gram, [label_text(label) for label in labels[touched]])
        run = replace(
            run,
            posterior=run.posterior.with_tasks(jax.tree.map(merge, run.posterior.tasks, inferred)),
            gram=run.gram._replace(tasks=jax.tree.map(merge, run.gram.tasks, gram.tasks)),
        )
        return replace(
            self,
            _run=run,
            _reader=self._reader.with_tasks(labels),
            _axes=replace(self._axes, labels=labels),
            _observed=(*self._observed, (response, table.task, labels[touched])),
        )

    def to_arviz(self) -> Any:
        """Return the posterior, the observed data and any sampler statistics, for ArviZ.

        The result is an `InferenceData` under ArviZ 0.23 and a `DataTree` under 1.x.
        """
        checks.require_room_for_draws(self._engine._num_draws or 1000, *self._coef.mean.shape)
        y = np.concatenate([y for y, _, _ in self._observed])
        task = np.concatenate([labels.to_numpy()[task] for _, task, labels in self._observed])
        coords = {"row": np.arange(len(y)), "row_task": ("row", task)}
        groups = {
            "posterior": self._axes.dataset(self._run.posterior.chains(), ("chain", "draw")),
            "observed_data": xr.Dataset({"y": ("row", y)}, coords),
        }
        if self._run.sample_stats:
            groups["sample_stats"] = self._axes.dataset(self._run.sample_stats, ("chain", "draw"))
        return to_arviz(groups)

    def __repr__(self) -> str:
        num_rows = sum(len(y) for y, _, _ in self._observed)
        sizes = f"{counted(len(self._axes.labels), 'task')}, {counted(num_rows, 'row')}"
        if added := num_rows - len(self._observed[0][0]):
            sizes += f", {added:,} of them added by adapt"
        outcome = self.stop_reason if self.converged else f"NOT CONVERGED, {self.stop_reason}"
        if self.log_evidence is not None:
            relation = "=" if self._likelihood.exact else ">="
            outcome += f"; log evidence {relation} {self.log_evidence:.2f}"
        heading = [
            self._title,
            f"Data: {self._reader.description}; {sizes}",
            f"Engine: {self._engine._name}; {outcome}",
        ]
        if self._classes:
            heading.insert(2, f"Positive class: {listing(self._classes[-1:])}")
        return summarise(heading, self.population, self.shared)

    @cached_property
    def _coef(self) -> Estimate:
        return self._run.posterior.coef()

    def _by_task(self, values: Floats) -> pd.DataFrame:
        columns = pd.Index(self._reader.terms.varying, name="term")
        return pd.DataFrame(values, self._axes.labels.copy(), columns, copy=True)

    def _response(self, table: Table) -> Floats:
        if table.y is None:
            raise ValueError("This needs the response too: pass it after X.")
        return self._likelihood.encode(table.y, self._classes)

    def _locate(self, table: Table, new_tasks: NewTasks) -> Indices:
        """Return each row's position among the fit's tasks, or -1."""
        if new_tasks not in get_args(NewTasks):
            choices = listing(get_args(NewTasks))
            raise ValueError(f"new_tasks must be one of {choices}, not {new_tasks!r}.")
        known = locate(table.labels, self._axes.labels)
        if len(unseen := table.labels[known < 0]) and new_tasks != "prior":
            fact = f"The fit has not seen {counted(len(unseen), 'task')}: {listing(unseen)}."
            if new_tasks == "error":
                raise ValueError(f"{fact} Add rows with adapt, or pass new_tasks='prior'.")
            warn(f"{fact} New tasks are predicted from the prior; new_tasks='prior' silences this.")
        return known[table.task]

    def _per_row(
        self,
        table: Table,
        new_tasks: NewTasks,
        statistic: Callable[[NormalMixture, Any, slice], Floats],
    ) -> Floats:
        """Apply a statistic to the predictor, a bounded number of rows at a time."""
        posterior, units, task = self._run.posterior, self._units, self._locate(table, new_tasks)
        width = table.design.shape[1]
        cells = max(2 * width**2, posterior.num_components * max(width, 160))
        step, parts = max(1, _CELLS_AT_ONCE // cells), []
        for start in range(0, max(len(task), 1), step):
            rows = slice(start, start + step)
            design = units.standard_design(table.design_of(rows))
            mean, variance = posterior.predictor(design, task[rows])
            mean = units.predictor_to_data(mean) + table.offset[rows]
            eta = NormalMixture(mean, variance * units.response**2)
            parts.append(statistic(eta, posterior.params, rows))
        return table.as_given(np.concatenate(parts, axis=-1))
