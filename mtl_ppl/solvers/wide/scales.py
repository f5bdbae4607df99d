"""The sites that the wide solver learns: where they start, and a step toward their mode.

They are held in unconstrained space, where the gram solver finds their mode too. Each is one
number, or has one for each varying term. The step is MacKay's, which multiplies a variance by
`signal / information` (see `LocalStats`), with the prior's gradient added to one or the other.
Plain EM updates would converge slowly, because each row says little about each feature.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from mtl_ppl.core.problem import Problem
from mtl_ppl.data.columns import Floats
from mtl_ppl.optimize.fixed_point import State
from mtl_ppl.solvers.wide.form import over
from mtl_ppl.solvers.wide.reading import PriorValues, TracedPrior
from mtl_ppl.solvers.wide.relative import LocalStats
from mtl_ppl.support.types import Values

# The lower limit of noise_sd, over the response's sd. Repeated rows drive the noise to zero, where
# rounding error would dominate.
_MIN_NOISE = 1e-3
# The lower limit of any other scale, over its starting value.
_MIN_SCALE = 1e-12
# The most that one step may change the logarithm of a variance.
MAX_LOG_STEP = 3.0
# The length of the differences that give derivatives.
_DIFFERENCE = 1e-6
_TINY = 1e-12


class Evidence(NamedTuple):
    """What the rows say of each of the variances in `PriorValues`."""

    mean: LocalStats  # for each varying term
    own: LocalStats  # the same
    basis: LocalStats  # for all of its entries together
    noise: LocalStats


class Scales:
    """The learned sites of one problem. `norm` is the typical length of a row's slopes."""

    def __init__(self, problem: Problem, prior: TracedPrior, norm: float) -> None:
        self.prior = prior
        outline, joint = prior.outline, problem.joint
        self.scalars = [name for name, shape in outline.scales if not shape]
        self.vectors = [name for name, shape in outline.scales if shape]
        size = float(problem.natural.response / joint.units.response)
        size *= 0.5 if joint.likelihood.exact else 2.0
        starts = dict.fromkeys(("mean_scale", "slope_scale", "basis_scale"), size / norm)
        starts |= {"intercept_scale": size / 2, "noise_sd": float(problem.natural.noise) / 2}
        self._starts = {name: np.log(x) for name, x in starts.items() if name in outline.positive}
        self.floors = {name: x + np.log(_MIN_SCALE) for name, x in self._starts.items()}
        if "noise_sd" in self.floors:
            self.floors["noise_sd"] = np.log(_MIN_NOISE * problem.natural.noise)
        # A scale may be the centre of a vector's prior. This is how far the vector then follows it.
        origin = prior.origin()
        at_origin = prior(origin)
        curvatures = _curvatures(at_origin, self._nearby(origin))
        self._following = {
            (vector, name): -over(curvatures[name][vector], curvatures[vector][vector])
            for vector in self.vectors
            for name in self._starts
        }

    def start(self) -> State:
        return self.stretched(self.prior.origin(), self._starts)

    def stretched(self, state: State, steps: Values) -> State:
        """Add to the logarithms of these scales, as far as they are learned."""
        new = dict(state)
        for name in self._starts.keys() & steps.keys():
            new[name] = new[name] + steps[name]
            for vector in self.vectors:
                new[vector] = new[vector] + self._following[vector, name] * steps[name]
        return new

    def stretches(self, names: Collection[str]) -> bool:
        """Whether `stretched` would change any of these scales."""
        return not self._starts.keys().isdisjoint(names)

    def feasible(self, state: State) -> State:
        """Keep each scale above its lower limit, which an extrapolated state may have passed."""
        return state | {name: np.maximum(state[name], low) for name, low in self.floors.items()}

    def updated(self, state: State, values: PriorValues, evidence: Evidence) -> State:
        """Return the sites after one step. `values` is the model at this state."""
        nearby = self._nearby(state)
        curvatures = _curvatures(values, nearby)
        gradient, diagonal = {}, {}
        for name, moved in nearby.items():
            up, down, rate = _pushes(values, moved, evidence, by_term=name in self.vectors)
            up += np.maximum(values.gradient[name], 0.0)
            down += np.maximum(-values.gradient[name], 0.0)
            gradient[name] = up - down
            diagonal[name] = rate * np.maximum(up, down) + curvatures[name][name].clip(0) + _TINY

        # A Newton step. Each scalar's takes account of how the vectors will follow it.
        steps = {}
        for name in self.scalars:
            slope, curvature = gradient[name], diagonal[name]
            for vector in self.vectors:
                link = curvatures[name][vector]
                slope -= link @ (gradient[vector] / diagonal[vector])
                curvature -= link @ (link / diagonal[vector])
            steps[name] = slope / (abs(curvature) + _TINY)
        for vector in self.vectors:
            pull = sum(curvatures[name][vector] * steps[name] for name in self.scalars)
            steps[vector] = (gradient[vector] - pull) / diagonal[vector]
        return self.feasible({name: state[name] + _lengthened(x) for name, x in steps.items()})

    def _nearby(self, state: State) -> dict[str, PriorValues]:
        """Return the model after a small step in each site, in all of its entries at once."""
        names = self.scalars + self.vectors
        return {name: self.prior(state | {name: state[name] + _DIFFERENCE}) for name in names}


def _curvatures(values: PriorValues, nearby: dict[str, PriorValues]) -> dict[str, Values]:
    """Return minus the log prior's second derivatives, as if a vector's entries were unrelated."""
    return {
        name: {
            other: (x - moved.gradient[other]) / _DIFFERENCE for other, x in values.gradient.items()
        }
        for name, moved in nearby.items()
    }


def _pushes(
    values: PriorValues, moved: PriorValues, evidence: Evidence, by_term: bool
) -> tuple[Floats, Floats, Floats]:
    """Return two terms whose difference is the log evidence's derivative in a site.

    The third result is how fast the logarithms of the variances change with the site.
    """
    before, after = (
        [each.mean, each.own, np.asarray(each.basis.sum()), np.asarray(each.noise)]
        for each in (values, moved)
    )
    totals = np.zeros((3, len(values.own) if by_term else 1))
    for old, new, stats in zip(before, after, evidence, strict=True):
        rate = over(new - old, (new + old) / 2) / _DIFFERENCE
        up, down = (
            rate * np.maximum(stats.signal, 0) / 2,
            rate * np.maximum(stats.information, 0) / 2,
        )
        terms = np.reshape([up, down, rate * (up + down)], (3, -1))
        totals += terms if by_term else terms.sum(axis=1, keepdims=True)
    up, down, weighted = totals if by_term else totals[:, 0]
    # A site that no row informs is taken to be the logarithm of a standard deviation.
    return up, down, np.where(up + down > 0, over(weighted, up + down), 2.0)


def _lengthened(step: Floats) -> Floats:
    """Turn a step of ½ (1 - down / up) into MacKay's ½ log(up / down), up to a limit."""
    return -np.sign(step) * np.log(np.maximum(1 - 2 * np.abs(step), np.exp(-MAX_LOG_STEP))) / 2
