"""Each task's mode given the shared sites, by Newton steps that each task shortens for itself."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from mtl_ppl.data.columns import Floats
from mtl_ppl.kernels.lasso import Proposal, Quadratic, propose
from mtl_ppl.outline import FreeSite
from mtl_ppl.posteriors.survey import Lens, Scene, Survey, survey, terrain_of

# The error of a sum, relative to the size of its terms.
ROUNDING = 2e-14
# A step that promises no more than this many nats, and fails, is lost in rounding.
NEGLIGIBLE = 1e-6

_MAX_STEPS = 300
_SHORTEST = 1e-14
# A task's error in nats. It is far below the rounding, since the shared sites' slope inherits it.
_TOLERANCE = 1e-16
_ROUGH_TOLERANCE = 1e-4
_PLAIN = Lens()


class Peak(NamedTuple):
    x: Floats
    survey: Survey
    converged: bool


class Peaks:
    """Holds the data on the device. The caller has switched float64 on."""

    def __init__(self, sites: tuple[FreeSite, ...], scene: Scene) -> None:
        self.sites, self.scene = sites, jax.device_put(scene)
        self.terrain = terrain_of(scene.joint)

    def first(self, point: Floats) -> Peak:
        """Return the modes from no start. If there may be two, each group takes the higher."""
        origin = np.zeros((self.terrain.groups, self.terrain.width))
        near = self.climb(point, origin)
        if self.terrain.one_peak:
            return near
        far = self.climb(point, self.climb(point, origin, Lens(wide=True)).x)
        is_better = ~(far.survey.heights <= near.survey.heights + NEGLIGIBLE)
        is_better &= np.isfinite(far.survey.heights)
        return self.climb(point, np.where(is_better[:, None], far.x, near.x))

    def climb(self, point: Floats, x: Floats, lens: Lens = _PLAIN) -> Peak:
        def look(x: Floats) -> Survey:
            return jax.tree.map(np.asarray, survey(self.sites, self.scene, lens, point, x))

        return _climb(look, x, _TOLERANCE if lens == _PLAIN else _ROUGH_TOLERANCE)


def _climb(look: Callable[[Floats], Survey], x: Floats, tolerance: float) -> Peak:
    here, live, stuck = look(x), np.ones(len(x), bool), np.zeros(len(x), bool)
    promised = np.full(len(x), np.inf)
    for _ in range(_MAX_STEPS):
        live &= _is_finite(here)
        target, promise = _proposal(here, x, live)
        rounding = ROUNDING * here.sizes
        # Close to the mode a promise shrinks at every step, until only rounding is left of it.
        at_floor = (promise >= promised) & (promise <= rounding)
        zeros_move = ((target == 0) != (x == 0)).any(axis=1) & (promised > tolerance)
        live &= ~at_floor & ((promise > tolerance) | zeros_move)
        if not live.any():
            return Peak(x, here, bool(_is_finite(here).all() and not stuck.any()))

        length, promised = live.astype(float), promise
        while True:
            trial = x + length[:, None] * (target - x)
            there = look(trial)
            falls = ~((there.heights >= here.heights - rounding) & _is_finite(there))
            if not (falls := falls & (length > 0)).any():
                break
            length[falls] /= 4
            hopeless = falls & ((length < _SHORTEST) | (length * promise < rounding))
            length[hopeless], live[hopeless] = 0.0, False
            stuck |= hopeless & (promise > NEGLIGIBLE)
        x, here = trial, there
    return Peak(x, here, not (stuck | (live & (promised > NEGLIGIBLE))).any())


def _is_finite(survey: Survey) -> Any:
    parts = (np.isfinite(part).all(axis=tuple(range(1, part.ndim))) for part in survey.step)
    return np.logical_and.reduce([np.isfinite(survey.heights), *parts])


def _proposal(here: Survey, x: Floats, live: Any) -> Proposal:
    """Return the live groups' steps. The others stay where they are."""
    target, promise = x.copy(), np.zeros(len(x))
    own = jax.tree.map(lambda part: part[live], here.step)
    target[live], promise[live] = propose(own, x[live]) if isinstance(own, Quadratic) else own
    return Proposal(target, promise)
