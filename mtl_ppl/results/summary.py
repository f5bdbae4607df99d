"""What every kind of fit reports about its engine's run."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from mtl_ppl.data.columns import Floats
from mtl_ppl.engines.base import Engine
from mtl_ppl.optimize.stopping import StopReason
from mtl_ppl.posteriors.outcome import Outcome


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
