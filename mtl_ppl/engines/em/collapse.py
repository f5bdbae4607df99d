"""Find a scale whose mode is at zero, because sites that EM maximises over are drawn from it.

With such sites all equal, their density grows without limit as the scale shrinks. Normal sites that
move the means linearly are integrated out, and do no such harm. Any others can.
"""

from collections.abc import Sequence

import numpy as np

from mtl_ppl.core.analysis import FreeSite, unflatten
from mtl_ppl.engines.em.run import EMPoint, EMResult, EMRunner, EMSettings
from mtl_ppl.optimize.stopping import StopReason
from mtl_ppl.support.messages import listing

# A logarithm has collapsed if it has run this far. If EM did not converge, the first will do.
_FAR, _VERY_FAR = 8.0, 25.0


def without_collapse(
    runner: EMRunner, settings: EMSettings, start: EMPoint, result: EMResult
) -> tuple[EMResult, tuple[str, ...]]:
    """Return the result, or a fit with any scales that collapsed held at the start, and those."""
    sites, is_held = runner.plan.searched, np.zeros(len(start.searched.point), bool)
    # Under maximum likelihood a variance of zero is an estimate like any other.
    while settings.hyperprior and (found := _collapsed(sites, start, result) & ~is_held).any():
        is_held |= found
        result = runner.maximise(start, settings, is_held=is_held)
    names = tuple(name for name, own in unflatten(1.0 * is_held, sites).items() if own.any())
    return result, names


def _collapsed(sites: Sequence[FreeSite], start: EMPoint, result: EMResult) -> np.ndarray:
    is_log = [np.full(site.shape, site.positive).ravel() for site in sites]
    distance = np.abs(result.point.searched.point - start.searched.point)
    far = _VERY_FAR if result.ascent.stop_reason == StopReason.CONVERGED else _FAR
    return np.concatenate([np.zeros(0, bool), *is_log]) & (distance > far)


def collapse_warning(engine_name: str, names: Sequence[str]) -> str:
    return (
        f"The mode is degenerate: {listing(names)} collapses, because sites that are drawn from it "
        f"cannot be integrated out. {engine_name} holds it at the centre of its prior instead. "
        "Sites are integrated out if they are normal and move the mean linearly; otherwise fix "
        "the scale with priors=, or use NUTS()."
    )
