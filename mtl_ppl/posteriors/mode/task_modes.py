"""Each task's mode given the shared sites, by Newton steps that each task shortens for itself."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from mtl_ppl.core.analysis import FreeSite
from mtl_ppl.data.columns import Floats
from mtl_ppl.optimize.lasso import Proposal, Quadratic, propose
from mtl_ppl.posteriors.mode.newton import (
    ModeProblem,
    NewtonState,
    Smoothing,
    mode_shape_of,
    newton_state,
)

# The error of a sum, relative to the size of its terms.
ROUNDING = 2e-14
# A step that promises no more than this many nats, and fails, is lost in rounding.
NEGLIGIBLE = 1e-6
BLURS = (1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8)

_MOST_LOOKS, _FIRST_LOOKS = 400, 80
# A step may multiply the coordinates' size by this, where nothing curves the density.
_REACH = 10.0
# A task's error in nats. It is far below the rounding, since the shared sites' slope inherits it.
_TOLERANCE = 1e-16
_ROUGH_TOLERANCE = 1e-4


class Peak(NamedTuple):
    x: Floats
    newton_state: NewtonState
    converged: bool
    blur: float


class Peaks:
    """Holds the data on the device. The caller has switched float64 on."""

    def __init__(self, sites: tuple[FreeSite, ...], mode_problem: ModeProblem) -> None:
        self.sites, self.mode_problem = sites, jax.device_put(mode_problem)
        self.mode_shape = mode_shape_of(mode_problem.joint)

    def first(self, point: Floats) -> tuple[Peak, tuple[float, ...]]:
        """Return the modes from no start, and the lesser blurs that have yet to be climbed.

        Newton steps fail on a likelihood with a kink, such as Laplace. It is then rounded off,
        and sharpened by stages. If the prior may give a group two modes, it takes the higher.
        """
        origin = np.zeros((self.mode_shape.groups, self.mode_shape.width))
        blurs: tuple[float, ...] = ()
        near = self.climb(point, origin, Smoothing(), _FIRST_LOOKS)
        if not near.converged:
            near, blurs = self.climb(point, origin, Smoothing(blur=BLURS[0])), BLURS[1:]
        if self.mode_shape.one_peak:
            return near, blurs
        smoothing = Smoothing(blur=near.blur)
        far = self.climb(
            point, self.climb(point, origin, smoothing._replace(wide=True)).x, smoothing
        )
        is_better = ~(far.newton_state.heights <= near.newton_state.heights + NEGLIGIBLE)
        is_better &= np.isfinite(far.newton_state.heights)
        return self.climb(point, np.where(is_better[:, None], far.x, near.x), smoothing), blurs

    def climb(
        self, point: Floats, x: Floats, smoothing: Smoothing, looks: int = _MOST_LOOKS
    ) -> Peak:
        def look(x: Floats) -> NewtonState:
            return jax.tree.map(
                np.asarray, newton_state(self.sites, self.mode_problem, smoothing, point, x)
            )

        tolerance = _ROUGH_TOLERANCE if smoothing.wide else _TOLERANCE
        return Peak(*_climb(look, x, tolerance, looks), smoothing.blur)


def _climb(
    look: Callable[[Floats], NewtonState], x: Floats, tolerance: float, looks: int
) -> tuple[Floats, NewtonState, bool]:
    """At each look, a group whose trial held takes a new step, and any other a shorter one."""
    x, trial, target = x.copy(), x, x.copy()
    heights, promise = np.full(len(x), -np.inf), np.full(len(x), np.inf)
    (length, rounding), live = np.zeros((2, len(x))), np.ones(len(x), bool)
    for _ in range(looks):
        there = look(trial)
        holds = live & _is_finite(there) & (there.heights >= heights - rounding)
        rounding[holds] = ROUNDING * there.sizes[holds]
        x[holds], heights[holds], earlier = trial[holds], there.heights[holds], promise.copy()
        target[holds], promise[holds] = _proposal(there, x, holds)

        # Close to the mode a promise shrinks at every step, until only rounding is left of it.
        at_floor = (earlier <= promise) & (promise <= rounding)
        zeros_move = ((target == 0) != (x == 0)).any(axis=1) & (earlier > tolerance)
        unfinished = ~at_floor & ((promise > tolerance) | zeros_move)
        reach = _REACH * (1 + _largest(x))
        length = np.where(holds, reach / np.maximum(_largest(target - x), reach), length / 4)
        live &= np.where(holds, unfinished, length > rounding / np.maximum(promise, _TOLERANCE))
        if not live.any():
            break
        trial = x + (live * length)[:, None] * (target - x)
    there = there if np.array_equal(trial, x) and not live.any() else look(x)
    return x, there, bool((promise <= np.maximum(NEGLIGIBLE, rounding)).all())


def _largest(rows: Floats) -> Floats:
    return np.abs(rows).max(axis=1, initial=0)


def _is_finite(newton_state: NewtonState) -> Any:
    parts = (np.isfinite(part).all(axis=tuple(range(1, part.ndim))) for part in newton_state.step)
    return np.logical_and.reduce([np.isfinite(newton_state.heights), *parts])


def _proposal(here: NewtonState, x: Floats, chosen: Any) -> Proposal:
    own = jax.tree.map(lambda part: part[chosen], here.step)
    return propose(own, x[chosen]) if isinstance(own, Quadratic) else own
