"""How a run ended, and the few lines that sum a fit up."""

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

_MOST_TERMS = 20
_MOST_CORRELATED = 6
_MOST_WEIGHTS = 12


class RunReport(NamedTuple):
    """Which engine made a fit, and how its run went."""

    engine: Engine
    outcome: Outcome

    @property
    def verdict(self) -> str:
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
        """Return the lines of a printed fit that describe the run."""
        line = f"Engine: {self.engine.name}; {self.verdict}"
        if self.outcome.log_evidence is not None:
            line += f"; log evidence {evidence_relation} {self.outcome.log_evidence:.2f}"
        return [line, f"Diagnostics: {self.diagnostics}"] if self.diagnostics else [line]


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
    """Return the heading, a table of the terms, and the scalar shared quantities."""
    table = population.map(_number)
    if "covariance" in shared and shared["covariance"].dims == ("feature", "feature_2"):
        features, covariance = list(shared["feature"].values), shared["covariance"].values
        sd = np.sqrt(np.diagonal(covariance))
        table["between-task sd"] = pd.Series(sd, index=features).map(_number)
        if len(sd) <= _MOST_CORRELATED:
            # A correlation means nothing once either variance has vanished.
            visible = sd > 1e-3 * population["sd"].loc[features].to_numpy()
            for j in range(len(sd) - 1):
                below = {
                    features[i]: f"{covariance[i, j] / sd[i] / sd[j]:.2f}"
                    for i in range(j + 1, len(sd))
                    if visible[i] and visible[j] and covariance[i, j] != 0
                }
                if below:
                    table[f"corr. with {features[j]}"] = pd.Series(below)
    more, table = len(table) - _MOST_TERMS, table.head(_MOST_TERMS).fillna("").rename_axis(None)
    rest = f"... and {more:,} more terms in .population" if more > 0 else ""
    scalars = [f"{name}: {_number(float(x))}" for name, x in shared.items() if x.ndim == 0]
    if "weights" in shared and shared["weights"].ndim == 1:
        scalars.insert(0, f"weights: {_weights(shared['weights'].values)}")
    if "lengthscale" in shared and shared["lengthscale"].dims == ("input",):
        lengths = shared["lengthscale"].to_series()
        shown = [f"{name} {_number(x)}" for name, x in lengths.head(_MOST_WEIGHTS).items()]
        scalars.append(f"lengthscale: {', '.join(shown + ['...'] * (len(lengths) > len(shown)))}")
    if "cutpoints" in shared and shared["cutpoints"].ndim == 1:
        scalars.append(f"cutpoints: {_weights(shared['cutpoints'].values)}")
    return Summary(heading, None if table.empty else table, rest, scalars)


def _weights(values: np.ndarray) -> str:
    shown = " ".join(f"{value:.3f}" for value in values[:_MOST_WEIGHTS])
    return shown + (" ..." if len(values) > _MOST_WEIGHTS else "")


def _number(value: float) -> str:
    return f"{value:.4g}"
