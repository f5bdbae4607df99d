"""The rule by which `select` picks one of the candidates that it has scored."""

from itertools import takewhile
from typing import NamedTuple

from mtl_ppl.evaluation.select.candidates import name_of
from mtl_ppl.evaluation.select.leaderboard import Leaderboard
from mtl_ppl.evaluation.select.row_check import Excess, RowCheck
from mtl_ppl.priors.zoo.noisy import Noisy

_MARGIN_PERCENT = 2.0
# A candidate's loss must be within the margin even with this many standard errors added, which is
# a one-sided test at 5%. Harm comes from a few tasks, so a sample of rows often understates it.
_BURDEN = 1.645
# A baseline displaces `Noisy()` as the reference only if it leads by this many standard errors.
_LEAD = 0.5
# Each further candidate costs a fit per fold, and is one more chance to pass by luck.
_MAX_CHECKED = 3


class Decision(NamedTuple):
    """The chosen candidate, and how it was reached. Candidates are given by name."""

    chosen: str
    reference: str | None  # what the others had to match; None if no reference could be checked
    excesses: dict[str, Excess]  # over the reference
    passed_over: dict[str, str]  # the candidates that the scores preferred, each with the reason


def decide(leaderboard: Leaderboard, check: RowCheck) -> Decision:
    """Take the simplest of the best candidates that predicts rows as well as the reference."""
    candidates = leaderboard.candidates
    # Wide data has no `Noisy()`, whose covariance would be too large.
    noisy = name_of(Noisy() if name_of(Noisy()) in candidates else Noisy("diagonal"))
    baselines = [name for name, candidate in candidates.items() if candidate.is_baseline]
    plain = [
        name
        for name in (noisy, *baselines)
        if name in leaderboard.scores and check.run(candidates[name])
    ]
    preferred = leaderboard.in_order_of_preference()
    if not plain:
        return Decision(next(preferred), reference=None, excesses={}, passed_over={})

    def handicapped(name: str) -> float:
        excess = check.excess(candidates[name], candidates[plain[0]], all_rows=True)
        return excess.percent + _LEAD * excess.se

    reference = min(plain, key=handicapped)
    rival = candidates[reference]
    excesses = {name: check.excess(candidates[name], rival, all_rows=True) for name in plain}
    loss, passed_over = check.validator.loss, {}
    for name in takewhile(lambda name: name != reference, preferred):
        candidate = candidates[name]
        if name not in plain:
            if not check.can_test(candidate):
                passed_over[name] = "Too few rows share a task to test its predictions."
                continue
            if len(excesses) == len(plain) + _MAX_CHECKED:
                passed_over[name] = f"Only {_MAX_CHECKED} candidates are checked on held-out rows."
                continue
            if not check.run(candidate):
                error = check.failures[candidate]
                passed_over[name] = f"It failed on held-out rows. {type(error).__name__}: {error}"
                continue
            excesses[name] = check.excess(candidate, rival)
        excess = excesses[name]
        burden = 0.0 if candidate.is_baseline else _BURDEN
        if excess.percent + burden * excess.se <= _MARGIN_PERCENT:
            return Decision(name, reference, excesses, passed_over)
        verdict = "is" if excess.percent > _MARGIN_PERCENT else "may be"
        passed_over[name] = (
            f"Its {loss} on held-out rows {verdict} more than {_MARGIN_PERCENT:g}% above that of "
            f"{reference}: {excess}."
        )
    return Decision(reference, reference, excesses, passed_over)
