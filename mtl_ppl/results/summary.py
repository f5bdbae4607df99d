"""The printed summary of a fit, and what every kind of fit reports about its engine's run."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import pandas as pd

from mtl_ppl.data.columns import Floats
from mtl_ppl.engines.base import Engine
from mtl_ppl.optimize.stopping import StopReason
from mtl_ppl.posteriors.outcome import Outcome
from mtl_ppl.support.deferred import xr
from mtl_ppl.support.markup import Summary
from mtl_ppl.support.messages import counted

_MAX_TERMS = 20
# Correlations are shown only if there are at most this many varying terms.
_MAX_CORRELATED_TERMS = 6
# The most entries of a vector that are printed.
_MAX_ENTRIES = 12


class RunReport(NamedTuple):
    """Which engine made a fit, and how its run went."""

    engine: Engine
    outcome: Outcome

    @property
    def status(self) -> str:
        """Why the engine stopped, in words that stand out unless it converged."""
        reason = self.outcome.stop_reason
        return reason.value if reason == StopReason.CONVERGED else f"NOT CONVERGED, {reason.value}"

    @property
    def diagnostics(self) -> str:
        """The engine's diagnostics, with counts and large values as whole numbers."""
        return "; ".join(
            f"{name} {value:,.0f}" if abs(value) >= 100 else f"{name} {round(value, 3):g}"
            for name, value in self.outcome.diagnostics.items()
        )

    def lines(self, evidence_relation: str) -> list[str]:
        """Return the lines of a printed fit that describe the run.

        `evidence_relation` is "=" for an exact log evidence, ">=" for a bound, and otherwise "~".
        """
        line = f"Engine: {self.engine.name}; {self.status}"
        if self.outcome.log_evidence is not None:
            line += f"; log evidence {evidence_relation} {self.outcome.log_evidence:.2f}"
        details = {"Sampler": self.outcome.sampler, "Diagnostics": self.diagnostics}
        return [line, *(f"{name}: {text}" for name, text in details.items() if text)]


class Reported(ABC):
    """What every kind of fit says about the run that made it."""

    @abstractmethod
    def _report(self) -> RunReport: ...

    @property
    def log_evidence(self) -> float | None:
        """Under EM, log p(y) of the fitted data at the shared estimate, or its lower bound."""
        return self._report().outcome.log_evidence

    @property
    def converged(self) -> bool:
        """Whether the engine met its criterion. If not, the fit has also warned."""
        return self._report().outcome.stop_reason == StopReason.CONVERGED

    @property
    def stop_reason(self) -> str:
        """Why the engine stopped."""
        return self._report().outcome.stop_reason.value

    @property
    def history(self) -> Floats:
        """Per step: EM's objective, SVI's ELBO estimate, or NUTS's mean log density."""
        return self._report().outcome.history.copy()


def report_of(fit: Reported) -> RunReport:
    """Return the run that made a fit of any kind."""
    return fit._report()


def summarise(heading: list[str], population: pd.DataFrame, shared: xr.Dataset) -> Summary:
    """Return the heading, a table of the terms, and a line for each small shared quantity."""
    table = population.head(_MAX_TERMS).map(_format_number)
    num_hidden = len(population) - len(table)
    if "covariance" in shared and shared["covariance"].dims == ("feature", "feature_2"):
        # A term that is only in the bar has a spread to show, and no mean.
        features = shared["covariance"].indexes["feature"]
        only_in_bar = features[~features.isin(population.index)][:_MAX_TERMS]
        table = table.reindex([*table.index, *only_in_bar])
        population_sd = population["sd"].reindex(features, fill_value=0.0)
        for title, column in _covariance_columns(shared["covariance"], population_sd).items():
            table[title] = column
    table = table.fillna("").rename_axis(None)
    return Summary(
        heading=heading,
        table=None if table.empty else table,
        rest=f"... and {num_hidden:,} more terms in .population" if num_hidden > 0 else "",
        notes=_shared_lines(shared),
    )


def _covariance_columns(labelled: xr.DataArray, population_sd: pd.Series) -> dict[str, pd.Series]:
    """Return the between-task standard deviations and correlations, as lme4 prints them."""
    features, covariance = list(labelled["feature"].values), labelled.values
    sd = np.sqrt(np.diagonal(covariance))
    columns = {"between-task sd": pd.Series(sd, index=features).map(_format_number)}
    if len(sd) > _MAX_CORRELATED_TERMS:
        return columns
    # A correlation means nothing once either variance has vanished.
    varies = sd > 1e-3 * population_sd.loc[features].to_numpy()
    for j in range(len(sd) - 1):
        correlations = {
            features[i]: f"{covariance[i, j] / sd[i] / sd[j]:.2f}"
            for i in range(j + 1, len(sd))
            if varies[i] and varies[j] and covariance[i, j] != 0
        }
        if correlations:
            columns[f"corr. with {features[j]}"] = pd.Series(correlations)
    return columns


def group_line(name: str, num_levels: int, shared: xr.Dataset) -> str:
    """Return a line with the spread of a further grouping factor's effects."""
    parts = []
    for site, title in (("covariance", "sd"), ("drift", "sd of the drift")):
        if site in shared and shared[site].dims == ("feature", "feature_2"):
            terms, covariance = shared["feature"].values, shared[site].values
            sd = np.sqrt(np.diagonal(covariance))
            shown = [f"{term} {_format_number(x)}" for term, x in zip(terms, sd, strict=True)]
            if len(sd) == 2 and covariance[0, 1]:
                shown.append(f"corr. {covariance[0, 1] / sd.prod():.2f}")
            title = "sd beside the basis" if site == "covariance" and "basis" in shared else title
            parts.append(f"{title}: {', '.join(shown[:_MAX_ENTRIES])}")
    parts += _shared_lines(shared)
    return "; ".join([f"{name} ({counted(num_levels, 'level')})", *parts])


def _shared_lines(shared: xr.Dataset) -> list[str]:
    """Return a line for each scalar, and for the few vectors whose meaning is known."""
    lines = []
    if "weights" in shared and shared["weights"].ndim == 1:
        lines.append(f"weights: {_format_vector(shared['weights'].values)}")
    lines += [f"{name}: {_format_number(float(x))}" for name, x in shared.items() if x.ndim == 0]
    if "lengthscale" in shared and shared["lengthscale"].dims == ("input",):
        lengths = shared["lengthscale"].to_series()
        shown = [f"{name} {_format_number(x)}" for name, x in lengths.head(_MAX_ENTRIES).items()]
        if len(lengths) > _MAX_ENTRIES:
            shown.append("...")
        lines.append(f"lengthscale: {', '.join(shown)}")
    if "cutpoints" in shared and shared["cutpoints"].ndim == 1:
        lines.append(f"cutpoints: {_format_vector(shared['cutpoints'].values)}")
    return lines


def _format_vector(values: Floats) -> str:
    shown = " ".join(f"{value:.3f}" for value in values[:_MAX_ENTRIES])
    return shown + (" ..." if len(values) > _MAX_ENTRIES else "")


def _format_number(value: float) -> str:
    return f"{value:.4g}"
