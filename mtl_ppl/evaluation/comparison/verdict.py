"""Whether two posteriors agree, and the words that say so."""

import textwrap
from dataclasses import dataclass

import jax
import numpy as np
import pandas as pd

from mtl_ppl.engines.sampling.nuts import NUTS
from mtl_ppl.evaluation.comparison.marginals import (
    LEVEL,
    Coverage,
    Marginals,
    contrast,
    coverage,
    sure_shift,
)
from mtl_ppl.evaluation.comparison.shared import SharedTable
from mtl_ppl.fit import Fit, state_of
from mtl_ppl.support.messages import listing

# How far the intervals' coverage may be from their level.
TOLERANCE = 0.03
# How far one mean may move, in standard deviations. This alone takes 90% coverage to 86%.
LARGE_SHIFT = 0.5
# A difference counts only if it is so many Monte Carlo standard errors in size.
_ERRORS = 3.0
_WIDTH = 100


@dataclass(frozen=True)
class Finding:
    """How one group of quantities differs between the fits."""

    subject: str
    coverage: Coverage
    sd_ratio: float  # the median
    num_shifted: int
    count: int
    largest_shift: float
    most_shifted: str

    @classmethod
    def of(cls, subject: str, index: pd.Index, a: Marginals, b: Marginals) -> "Finding":
        """Compare the quantities, which `index` labels by term, or by task and term."""
        shift, sd_ratio = contrast(a.mean, a.sd, b.mean, b.sd).values()
        shifted = sure_shift(a, b, _ERRORS) > LARGE_SHIFT
        worst = np.lexsort([np.abs(shift), shifted])[-1]
        if isinstance(index, pd.MultiIndex):
            where = f"{listing(index[worst][1:])} of task {listing(index[worst][:1])}"
        else:
            where = listing([index[worst]])
        median = float(np.median(sd_ratio))
        return cls(subject, coverage(a, b), median, shifted.sum(), len(shift), shift[worst], where)

    @property
    def _gap(self) -> float:
        return abs(self.coverage.value - LEVEL)

    @property
    def miscovers(self) -> bool:
        return self._gap > max(TOLERANCE, _ERRORS * self.coverage.error)

    @property
    def agrees(self) -> bool:
        return not (self.miscovers or self.num_shifted)

    def __str__(self) -> str:
        value, error = self.coverage
        if self.miscovers:
            fault = "too wide" if value > LEVEL else "too narrow"
            judgement = fault if value > LEVEL or self.sd_ratio < 0.95 else "misplaced"
        elif self._gap > TOLERANCE:
            judgement = "within Monte Carlo error, so more draws would tell"
        else:
            judgement = "close enough"
        shift = f"{self.largest_shift:+.2f} sd, for {self.most_shifted}"
        if np.isinf(self.largest_shift):
            shift = f"for {self.most_shifted}, which b holds at a point"
        means = f"The largest shift of a mean is {shift}."
        if self.num_shifted:
            means = (
                f"Means more than {LARGE_SHIFT} sd apart: {self.num_shifted:,} of {self.count:,}. "
                f"The largest shift is {shift}."
            )
        return (
            f"{self.subject}: a's {LEVEL:.0%} intervals hold {value:.1%} (± {100 * error:.1f}) of "
            f"b's posterior: {judgement}. The median sd ratio is {self.sd_ratio:.2f}. {means}"
        )


def pronounce(
    a: Fit, b: Fit, findings: list[Finding], shared: SharedTable, notes: list[str]
) -> str:
    """Return the verdict: what differs and by how much, any caveats, and what to do."""
    agrees, fits = all(finding.agrees for finding in findings), {"a": a, "b": b}
    notes = list(notes)
    for (letter, fit), names in zip(fits.items(), shared.points, strict=True):
        if names:
            notes.append(
                f"{letter} ({type(state_of(fit).engine).__name__}) holds {listing(names)} at a point, so "
                "its intervals leave that uncertainty out."
            )
    if shared.left_out:
        notes.append(f"Not in .shared, since they cannot be matched: {listing(shared.left_out)}.")
    points = [f"- {text}" for text in [*findings, *notes]]
    lines = [textwrap.fill(text, _WIDTH, subsequent_indent="  ") for text in points]
    return "\n".join(
        [
            f"The posteriors {'agree' if agrees else 'differ'}.",
            *(
                f"  {letter}: {state_of(fit).engine.name} on {state_of(fit).title}"
                for letter, fit in fits.items()
            ),
            *lines,
            textwrap.fill(_advice(fits, agrees), _WIDTH),
        ]
    )


def _advice(fits: dict[str, Fit], agrees: bool) -> str:
    if failed := [
        f"{letter} did not converge ({fit.stop_reason})"
        for letter, fit in fits.items()
        if not fit.converged
    ]:
        return f"But {' and '.join(failed)}, so do not rely on this. Refit, and compare again."
    if agrees:
        return "Either fit will do for the coefficients and the population terms."
    a, b = fits.values()
    if not state_of(b).posterior.coef.sd.any():
        return (
            "b is a point estimate, so any shift from it is infinite. Make b a fit that has "
            "uncertainty, as from EM(), or compare the two fits' coef directly."
        )
    if not state_of(a).posterior.coef.sd.any():
        return (
            "a is a point estimate, so it has no intervals, and only the shifts say how good it "
            "is. Use b wherever uncertainty matters."
        )
    if state_of(a).training_rows.differs_from(state_of(b).training_rows):
        return "The fits saw different rows. To compare engines or priors, fit the same tasks."
    if not _same_model(a, b):
        return (
            "The models differ, so the answer depends on which you assume. Choose between them "
            "by az.compare on their to_arviz(), or report both."
        )
    exact = [letter for letter, fit in fits.items() if isinstance(state_of(fit).engine, NUTS)]
    if len(exact) == 1:
        return f"Use {exact[0]}, the NUTS fit: the other's approximation is too rough on this data."
    if exact:
        return "Both should sample one posterior. Run more and longer chains, and see the traces."
    return "Both are approximations. Fit with NUTS() to learn which is nearer the posterior."


def _same_model(a: Fit, b: Fit) -> bool:
    ours, theirs = (state_of(fit).posterior.joint for fit in (a, b))
    terms = [(set(joint.terms.varying), set(joint.terms.common)) for joint in (ours, theirs)]
    (left, left_form), (right, right_form) = (jax.tree.flatten(j.overrides) for j in (ours, theirs))
    same_form = (state_of(a).title, terms[0], left_form) == (
        state_of(b).title,
        terms[1],
        right_form,
    )
    return same_form and all(map(np.array_equal, left, right))
