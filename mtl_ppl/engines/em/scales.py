"""Estimate the scales of effects that the linear block does not hold, or say that EM cannot.

The iteration maximises over such effects, so it must not move their scales; see `scaled_sites`.
A search around it integrates the effects out by Laplace's method, and finds the scales' mode.
"""

from typing import NamedTuple

import numpy as np

from mtl_ppl.core.analysis import analyse, coordinates_where, size_of, unflatten
from mtl_ppl.core.blocks import Blocks
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.scaled_sites import ScaledSites, scaled_sites
from mtl_ppl.data.columns import Floats
from mtl_ppl.engines.em.laplace_sites import finish
from mtl_ppl.engines.em.profile import Profile, Settled
from mtl_ppl.engines.em.run import EMPoint, EMResult, EMRunner, EMSettings
from mtl_ppl.optimize.curvature import WEAK_CURVATURE
from mtl_ppl.optimize.stopping import NotFiniteError, StopReason
from mtl_ppl.support.deferred import optimize
from mtl_ppl.support.messages import listing

# Of the effects times the scales. Each trial of the scales takes two gradients for every effect.
_MOST_PAIRS = 1000
# The first and the last distance between trials, in the scales' units.
_FIRST_RADIUS, _LAST_RADIUS = 1.0, 0.02
# The least share of an axis that is looked at, and the precision of its end, in logs and in nats.
_LEAST_LOG_SHARE, _FINE = -30.0, 1e-3
# A logarithm has collapsed if it has run this far. If EM did not converge, the first will do.
_FAR, _VERY_FAR = 8.0, 25.0


class Scales(NamedTuple):
    """The names of the scales that the iteration did not move."""

    held: tuple[str, ...]
    degenerate: tuple[str, ...]  # those of them that are still at their start


def held_from_start(runner: EMRunner, scaled: ScaledSites) -> np.ndarray:
    """Return which searched coordinates the iteration must not move.

    If the effects cannot be integrated out but are centred, it may yet stop at a local mode, which
    is close to the right one when each effect has enough data.
    """
    is_needed = can_integrate(scaled) or not scaled.is_centred
    return coordinates_where(runner.plan.searched, lambda site: is_needed and site in scaled.scales)


def can_integrate(scaled: ScaledSites) -> bool:
    is_smooth = not any(site.laplace for site in scaled.effects + scaled.scales)
    return is_smooth and 0 < size_of(scaled.effects) * size_of(scaled.scales) <= _MOST_PAIRS


def with_scales(
    runner: EMRunner, settings: EMSettings, scaled: ScaledSites, start: EMPoint, best: EMPoint
) -> tuple[EMResult, Scales]:
    """Finish a fit from the best point so far. A scale that collapses is put back to the start."""
    result, is_estimated = finish(runner, best, settings), runner.is_held & can_integrate(scaled)
    # Under maximum likelihood a variance of zero is an estimate like any other.
    while settings.hyperprior and (found := _collapsed(runner, start, result)).any():
        runner = runner.holding(runner.is_held | found)
        result = finish(runner, start, settings)
    if is_estimated.any():
        result = _at_marginal_mode(runner, settings, scaled, is_estimated, result)

    def names(marks: np.ndarray) -> tuple[str, ...]:
        by_site = unflatten(1.0 * marks, runner.plan.searched)
        return tuple(name for name, own in by_site.items() if own.any())

    return result, Scales(names(runner.is_held), names(runner.is_held & ~is_estimated))


def _collapsed(runner: EMRunner, start: EMPoint, result: EMResult) -> np.ndarray:
    is_log = coordinates_where(runner.plan.searched, lambda site: site.positive)
    distance = np.abs(result.point.searched.point - start.searched.point)
    far = _VERY_FAR if result.ascent.stop_reason == StopReason.CONVERGED else _FAR
    return is_log & ~runner.is_held & (distance > far)


def _at_marginal_mode(
    runner: EMRunner, settings: EMSettings, scaled: ScaledSites, moves: np.ndarray, first: EMResult
) -> EMResult:
    problem, origin = runner.problem, first.point.searched
    in_double = Blocks.of(problem.joint, problem.observed, problem.processes)
    best, highest = first, -np.inf

    def loss(offset: Floats) -> float:
        nonlocal best, highest
        point = best.point.searched.point.copy()
        point[moves] = origin.point[moves] + offset * origin.units[moves]
        start = best.point._replace(searched=origin._replace(point=point))
        try:
            result = finish(runner, start, settings)
        except NotFiniteError:
            return np.inf
        values, end = result.ascent.step.extras.values, result.point
        mode = Settled(result.objective, values, end.iterated.widths, end.state)
        log_volume = _log_volume(Profile(runner.plan, in_double, scaled.effects, mode))
        if (marginal := result.objective + log_volume) > highest:
            best, highest = result, marginal
        return -marginal

    radii = {"initial_tr_radius": _FIRST_RADIUS, "final_tr_radius": _LAST_RADIUS}
    optimize.minimize(loss, np.zeros(moves.sum()), method="COBYQA", options=radii)
    return best


def _log_volume(profile: Profile) -> float:
    """Return the log of the product of the sites' standard deviations along their axes.

    An axis may have no curvature and yet be steep a short way off, as the tangent to a rotation is.
    It then ends where the objective has fallen as far as a normal's does in one standard deviation.
    """

    def excess_fall(log_share: float, axis: Floats) -> float:
        ends = [profile.centre + side * np.exp(log_share) * axis for side in (-1, 1)]
        fall = profile.mode.objective - np.mean([profile.at(x, _FINE).objective for x in ends])
        return np.tanh(fall - 0.5)

    derivatives = profile.derivatives_by_gradient(lambda _: np.zeros(0), central=True)
    scale, directions, eigenvalues = derivatives.decomposed()
    axes = scale * (directions / np.sqrt(eigenvalues)).T
    total = np.log(scale).sum() - np.log(eigenvalues).sum() / 2
    for axis in axes[eigenvalues < WEAK_CURVATURE]:
        if excess_fall(0.0, axis) > 0:
            total += optimize.brentq(excess_fall, _LEAST_LOG_SHARE, 0.0, (axis,), xtol=_FINE)
    return total


def degenerate_warning(engine_name: str, names: tuple[str, ...]) -> str:
    return (
        f"The mode is degenerate in {listing(names)}, which scales sites that cannot be integrated "
        f"out. {engine_name} holds it at the centre of its prior instead. Make those sites normal "
        "and let them move the mean linearly, fix the scale with priors=, or use NUTS()."
    )


def unlearned_warning(joint: Joint) -> str | None:
    """Name the effects that maximum likelihood takes for fixed, though their scale is a site."""
    linear = [site for site in analyse(joint).sites("scaled") if not site.effect]
    if not (names := list(dict.fromkeys(x.name for x in [*linear, *scaled_sites(joint).effects]))):
        return None
    return (
        f"Maximum likelihood gives {listing(names)} no prior, so what scales it is not estimated. "
        "It keeps the prior only of normal sites that move the mean linearly. Use EM()."
    )
