"""The posterior as SVI and NUTS see it: exact, and in coordinates where it is nearly N(0, I).

The shared sites are centred on EM's mode and whitened by the curvature there. A mixture's labels
are summed out. Under an exact likelihood, whatever is Gaussian is integrated out too, and drawn
back afterwards. The rest is whitened by absorbing EM's sites into the current prior. Those sites
only choose the coordinates: the density is the model's own, never a bound.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mtl_ppl.data.columns import Floats
from mtl_ppl.drawing import Sample, assemble, draw_each, log_normalisers, widths
from mtl_ppl.expectation import Absorption, Observed, State
from mtl_ppl.families.base import Draw, Situation
from mtl_ppl.families.blend import component, over
from mtl_ppl.families.sources import standard_log_density
from mtl_ppl.inference import flat
from mtl_ppl.inference.climb import Settings
from mtl_ppl.inference.engine import Problem
from mtl_ppl.inference.restarts import find_mode
from mtl_ppl.joint import Evaluation, Joint
from mtl_ppl.outline import outline_of, unflatten
from mtl_ppl.posteriors.base import in_double
from mtl_ppl.posteriors.gaussian import GaussianPosterior
from mtl_ppl.posteriors.sampled import SampledPosterior, SharedDraw

# The mode only sets coordinates, so it need not be polished.
_ROUGH = Settings(True, "quadrature", max_steps=200, tolerance=1e-8)
# In nats, how far the density may fall one unit along an axis. A standard normal's falls by ½.
_STEEPEST = 1.0


class _Place(NamedTuple):
    """The model at one position."""

    evaluation: Evaluation
    situations: list[Situation]
    white: Array
    idle: Array


class Target(NamedTuple):
    """A position is the whitened shared sites, then any whitened values per task."""

    joint: Joint
    observed: Observed
    state: State
    origin: Array | Floats
    root: Array | Floats
    log_det_root: Any

    @classmethod
    def around_mode(
        cls, problem: Problem, seed: int, progress: bool | None
    ) -> tuple["Target", GaussianPosterior]:
        joint, values, state, _ = find_mode(_ROUGH, problem, seed, progress and None)
        mode = GaussianPosterior.at(joint, values, problem.observed, state, *_ROUGH[:2])
        sites = outline_of(joint).free
        fixed = jax.device_put((joint, {}, problem.observed, state._replace(shares=None)))
        origin = np.asarray(flat.to_point(sites, joint, mode.anchor.values))
        gradient = partial(flat.gradient, sites, *_ROUGH[:2], *fixed, False)
        root = flat.shortened(gradient, origin, flat.curvature_root(gradient, origin), _STEEPEST)
        target = cls(joint, fixed[2], fixed[3], origin, root, np.linalg.slogdet(root)[1])
        return jax.device_put(target), mode

    @property
    def size(self) -> int:
        """The length of a position. If every site is fixed, one idle coordinate remains."""
        return max(1, len(self.origin) + self.joint.num_tasks * _width.eval_shape(self).shape[0])

    def log_density(self, position: Array) -> Array:
        place = self._place(position)
        total = place.evaluation.log_prior() + self.log_det_root + standard_log_density(place.idle)
        if self.observed.rows is None:
            total += component(place.situations[0].potential).log_at_zero(
                place.evaluation.shared.common
            )
        return total + jax.nn.logsumexp(self._log_odds(place)[0], axis=0).sum()

    def posterior(
        self, mode: GaussianPosterior, positions: Floats, key: Array, seed: int
    ) -> SampledPosterior:
        """Turn positions, chains by draws, into a posterior."""
        sample, shared = in_double(_draws, self, positions.reshape(-1, self.size), key)
        return SampledPosterior.of(mode, sample, shared, len(positions), seed)

    def _situate(self, shared: Array) -> tuple[Evaluation, list[Situation], int]:
        point = unflatten(self.origin + self.root @ shared, outline_of(self.joint).free)
        evaluation = self.joint.evaluate({}, point)
        absorption = Absorption.pending(self.joint, evaluation.shared, self.observed, self.state)
        situations = absorption.situations(evaluation.shared)
        needed = widths(evaluation.shared.blend, situations)
        exact = self.observed.rows is None
        return evaluation, situations, max(some if exact else every for every, some in needed)

    def _place(self, position: Array) -> _Place:
        shared, rest = jnp.split(position, [len(self.origin)])
        evaluation, situations, width = self._situate(shared)
        white, idle = jnp.split(rest, [self.joint.num_tasks * width])
        return _Place(evaluation, situations, white.reshape(self.joint.num_tasks, width), idle)

    def _log_odds(self, place: _Place) -> tuple[Array, Array, list[Draw] | None]:
        """Return each task's density under each component, its tally, and any draws made."""
        (blend, common, params), rows = place.evaluation.shared, self.observed.rows
        if rows is None:
            log_odds = blend.log_weights + log_normalisers(blend, place.situations, place.white)
            return log_odds, jnp.zeros((*log_odds.shape, 0)), None
        drawn = draw_each(blend, place.situations, [place.white] * len(blend.families))
        coef, log_density = blend.join([own[:2] for own in drawn])
        fits = over(
            lambda coef: self.joint.likelihood.log_likelihood(rows, params, coef, common), coef
        )
        return blend.log_weights + log_density + fits.values, fits.tally, drawn


@jax.jit
def _width(target: Target) -> Array:
    return jnp.zeros(target._situate(jnp.zeros_like(target.origin))[2])


@jax.jit
def _draws(target: Target, positions: Array, key: Array) -> tuple[Sample, SharedDraw]:
    def draw(given: tuple[Array, Array]) -> tuple[Sample, SharedDraw]:
        place, keys = target._place(given[0]), jax.random.split(given[1], 3)
        blend, num_tasks = place.evaluation.shared.blend, target.joint.num_tasks
        log_odds, tally, drawn = target._log_odds(place)
        if drawn is None:
            needed = widths(blend, place.situations)
            fresh = jax.random.normal(keys[0], (num_tasks, max(needed)[0]))
            white = [jnp.hstack([place.white[:, :some], fresh[:, some:]]) for _, some in needed]
            drawn = draw_each(blend, place.situations, white)
        uniform = jax.random.uniform(keys[1], (num_tasks,))
        sample = assemble(target.joint, place.evaluation, drawn, log_odds, tally, uniform, keys[2])
        return sample, SharedDraw.of(target.joint, place.evaluation, sample)

    return jax.lax.map(draw, (positions, jax.random.split(key, len(positions))))
