"""The shared sites that have no closed-form step, and follow the objective's gradient instead.

They are held as one vector, in the coordinates of `SharedPoint`. So a site with a Laplace prior is
measured from its kink, and can end exactly on it.
"""

from collections.abc import Callable
from functools import partial
from operator import eq
from typing import NamedTuple

import numpy as np
from jax import Array

from mtl_ppl.core.analysis import FreeSite, coordinates_where, unflatten
from mtl_ppl.core.joint import Evaluation, Joint
from mtl_ppl.data.columns import Floats
from mtl_ppl.optimize.curvature import differences
from mtl_ppl.posteriors.mode.coordinates import SharedPoint
from mtl_ppl.support.types import Values


class Searched(NamedTuple):
    """A value of the searched sites."""

    point: Floats
    units: Floats  # a large step in each coordinate

    @classmethod
    def nothing(cls) -> "Searched":
        return cls(np.zeros(0), np.zeros(0))


def evaluate_at(
    joint: Joint, sites: tuple[FreeSite, ...], point: Array, values: Values
) -> Evaluation:
    """Return the model with these sites at the point. The log priors leave out any l1 penalty."""
    if any(site.laplace for site in sites):
        return SharedPoint.at(joint, values, sites, point).evaluation
    return joint.evaluate(values, unflatten(point, sites))


def penalty_rates(sites: tuple[FreeSite, ...]) -> Floats:
    """Return the rate of the l1 penalty on each coordinate."""
    return coordinates_where(sites, lambda site: site.laplace).astype(float)


def first_curvature(
    gradient_at: Callable[[Floats], Floats], point: Floats, sites: tuple[FreeSite, ...]
) -> Floats:
    """Return one curvature for all of each site's coordinates, measured along its gradient.

    A site's prior says how its coordinates compare, but not how closely the data determine them.
    """
    gradient = gradient_at(point)
    belongs = np.stack([coordinates_where(sites, partial(eq, site)) for site in sites])
    axes = belongs * np.where(gradient == 0, 1e-150, gradient)
    axes /= np.abs(axes).max(axis=1, keepdims=True)
    axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    along = differences(
        lambda offset: axes @ gradient_at(point + offset @ axes),
        np.zeros(len(sites)),
        axes @ gradient,
    )
    # Where the objective is straight, the first step is one unit long.
    least = np.abs(belongs * gradient).max(axis=1) + 1e-8
    return np.maximum(np.abs(np.diagonal(along.jacobian)), least) @ belongs
