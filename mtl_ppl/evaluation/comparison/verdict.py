"""Decide whether two posteriors agree, and write the verdict that users read."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np
import pandas as pd

from mtl_ppl.engines.sampling.nuts import NUTS
from mtl_ppl.evaluation.comparison.marginals import (
    LARGE_SHIFT,
    LEVEL,
    STANDARD_ERRORS,
    Coverage,
    Marginals,
    contrast,
    coverage,
    shift_lower_bound,
)
from mtl_ppl.evaluation.comparison.shared import SharedTable, joints_by_prefix
from mtl_ppl.evaluation.comparison.shared_finding import SharedFinding
from mtl_ppl.fit import Fit, state_of
from mtl_ppl.priors.sites import Override
from mtl_ppl.results.state import FitState
from mtl_ppl.support.messages import listing

# How far the intervals' coverage may be from their level.
_COVERAGE_TOLERANCE = 0.03
_LINE_WIDTH = 100


@dataclass(frozen=True)
class Finding:
    """How one group of quantities differs between the fits. It prints as a paragraph."""

    subject: str
    coverage: Coverage
    sd_ratio: float  # the median
    num_shifted: int  # by more than `LARGE_SHIFT`, Monte Carlo error aside
    num_quantities: int
    largest_shift: float
    most_shifted: str  # the name of the quantity that has that shift

    @classmethod
    def of(
        cls, subject: str, index: pd.Index, a: Marginals, b: Marginals, noun: str = "task"
    ) -> "Finding":
        """Compare the quantities, which `index` labels by term, or by `noun` and term."""
        difference = contrast(a.estimate, b.estimate)
        is_shifted = shift_lower_bound(a, b) > LARGE_SHIFT
        # A shift that is beyond Monte Carlo error is reported before a larger one that is not.
        worst = np.lexsort([np.abs(difference.shift), is_shifted])[-1]
        if isinstance(index, pd.MultiIndex):
            task, term = index[worst]
            most_shifted = f"{listing([term])} of {noun} {listing([task])}"
        else:
            most_shifted = listing([index[worst]])
        return cls(
            subject=subject,
            coverage=coverage(a, b),
            sd_ratio=float(np.median(difference.sd_ratio)),
            num_shifted=is_shifted.sum(),
            num_quantities=len(difference.shift),
            largest_shift=difference.shift[worst],
            most_shifted=most_shifted,
        )

    @property
    def _coverage_gap(self) -> float:
        return abs(self.coverage.value - LEVEL)

    @property
    def miscovers(self) -> bool:
        """Whether the coverage is off by more than both the tolerance and Monte Carlo error."""
        return self._coverage_gap > max(_COVERAGE_TOLERANCE, STANDARD_ERRORS * self.coverage.error)

    @property
    def agrees(self) -> bool:
        return not (self.miscovers or self.num_shifted)

    def __str__(self) -> str:
        return (
            f"{self.subject}: a's {LEVEL:.0%} intervals hold {self.coverage.value:.1%} "
            f"(+/- {100 * self.coverage.error:.1f}) of b's posterior: "
            f"{self._describe_intervals()}. The median sd ratio is {self.sd_ratio:.2f}. "
            f"{self._describe_means()}"
        )

    def _describe_intervals(self) -> str:
        if self.miscovers and self.coverage.value > LEVEL:
            return "too wide"
        if self.miscovers:
            return "too narrow" if self.sd_ratio < 0.95 else "misplaced"
        if self._coverage_gap > _COVERAGE_TOLERANCE:
            return "within Monte Carlo error, so more draws would tell"
        return "close enough"

    def _describe_means(self) -> str:
        if np.isinf(self.largest_shift):
            shift = f"for {self.most_shifted}, which b holds at a point"
        else:
            shift = f"{self.largest_shift:+.2f} sd, for {self.most_shifted}"
        if not self.num_shifted:
            return f"The largest shift of a mean is {shift}."
        return (
            f"Means more than {LARGE_SHIFT} sd apart: {self.num_shifted:,} of "
            f"{self.num_quantities:,}. The largest shift is {shift}."
        )


def write_verdict(
    a: Fit,
    b: Fit,
    findings: Sequence[Finding | SharedFinding],
    shared: SharedTable,
    notes: list[str],
) -> str:
    """Return the verdict: what differs and by how much, any notes, and what to do."""
    agrees = all(finding.agrees for finding in findings)
    states = {"a": state_of(a), "b": state_of(b)}
    notes = list(notes)
    for letter, names in (("a", shared.points_in_a), ("b", shared.points_in_b)):
        if names:
            engine = type(states[letter].engine).__name__
            notes.append(
                f"{letter} ({engine}) holds {listing(names)} at a point, so "
                "its intervals leave that uncertainty out."
            )
    if shared.left_out:
        notes.append(f"Not in .shared, since they cannot be matched: {listing(shared.left_out)}.")

    lines = [f"The posteriors {'agree' if agrees else 'differ'}."]
    for letter, state in states.items():
        lines.append(f"  {letter}: {state.engine.name} on {state.title}")
    for item in [*findings, *notes]:
        lines.append(textwrap.fill(f"- {item}", _LINE_WIDTH, subsequent_indent="  "))
    lines.append(textwrap.fill(_advice(a, b, agrees), _LINE_WIDTH))
    return "\n".join(lines)


def _advice(a: Fit, b: Fit, agrees: bool) -> str:
    """Return what to do next, given the likeliest reason for any disagreement."""
    failures = [
        f"{letter} did not converge ({fit.stop_reason})"
        for letter, fit in (("a", a), ("b", b))
        if not fit.converged
    ]
    if failures:
        return f"But {' and '.join(failures)}, so do not rely on this. Refit, and compare again."
    if agrees:
        return "Either fit will do for the quantities that were compared."
    state_a, state_b = state_of(a), state_of(b)
    if not state_b.posterior.coef.sd.any():
        return (
            "b is a point estimate, so any shift from it is infinite. Make b a fit that has "
            "uncertainty, as from EM(), or compare the two fits' coef directly."
        )
    if not state_a.posterior.coef.sd.any():
        return (
            "a is a point estimate, so it has no intervals, and only the shifts say how good it "
            "is. Use b wherever uncertainty matters."
        )
    if state_a.training_rows.differs_from(state_b.training_rows):
        return "The fits saw different rows. To compare engines or priors, fit the same tasks."
    if not _is_same_model(state_a, state_b):
        return (
            "The models differ, so the answer depends on which you assume. Choose between them "
            "by az.compare on their to_arviz(), or report both."
        )
    a_is_nuts, b_is_nuts = isinstance(state_a.engine, NUTS), isinstance(state_b.engine, NUTS)
    if a_is_nuts and b_is_nuts:
        return "Both should sample one posterior. Run more and longer chains, and see the traces."
    if a_is_nuts or b_is_nuts:
        letter = "a" if a_is_nuts else "b"
        return f"Use {letter}, the NUTS fit: the other's approximation is too rough on this data."
    return "Both are approximations. Fit with NUTS() to learn which is nearer the posterior."


def _is_same_model(a: FitState, b: FitState) -> bool:
    """Whether the fits have the same prior, likelihood, terms and replaced sites."""
    joint_a, joint_b = a.posterior.joint, b.posterior.joint
    leaves_a, structure_a = jax.tree.flatten(_overrides(a))
    leaves_b, structure_b = jax.tree.flatten(_overrides(b))
    return (
        (a.title, structure_a) == (b.title, structure_b)
        and set(joint_a.terms.varying) == set(joint_b.terms.varying)
        and set(joint_a.terms.common) == set(joint_b.terms.common)
        and dict(joint_a.terms.groups) == dict(joint_b.terms.groups)
        and all(map(np.array_equal, leaves_a, leaves_b))
    )


def _overrides(state: FitState) -> dict[str, Override]:
    """Return the replaced sites of every grouping factor."""
    joints = joints_by_prefix(state.posterior).items()
    return {prefix + name: x for prefix, joint in joints for name, x in joint.overrides.items()}
