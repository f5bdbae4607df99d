"""Coordinates for a mean whose slopes have a learned scale, in which the two form no funnel.

A slope that the rows leave undetermined narrows with the scale, and one that they determine does
not. So the slopes are split into directions that are independent under both the prior and the rows,
and each is moved and stretched as its normal posterior would be by a change of the scale. At EM's
estimate of the scale, the map does nothing. It only changes coordinates, so sampling stays exact.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from mtl_ppl.core.analysis import analyse, size_of, unflatten
from mtl_ppl.core.joint import Joint
from mtl_ppl.data.columns import Floats
from mtl_ppl.optimize.curvature import Gradient, curvature_matrix
from mtl_ppl.priors.parts.mean_scale import MeanScale
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.support.types import AnyArray, Values


class ScaledSlopes(NamedTuple):
    """The map of one mean's slopes, within a vector of the unconstrained shared sites."""

    places: Int[AnyArray, " slopes"]
    place_of_scale: Int[AnyArray, ""]
    log_scale: Float[AnyArray, ""]  # at EM's estimate
    # The slopes are `directions` times values that are standard normal under the prior there.
    directions: Float[AnyArray, "slopes slopes"]
    inverse: Float[AnyArray, "slopes slopes"]  # of `directions`
    centre: Float[AnyArray, " slopes"]  # the estimate of those values
    information: Float[AnyArray, " slopes"]  # the precision that the rows give each

    def moved(self, vector: Array) -> tuple[Array, Array]:
        """Return the vector with its slopes moved to suit its scale, and the log Jacobian."""
        prior_precision = jnp.exp(2 * (self.log_scale - vector[self.place_of_scale]))
        widening = (self.information + 1) / (self.information + prior_precision)
        deviation = self.inverse @ vector[self.places] - self.centre
        slopes = self.directions @ (widening * self.centre + jnp.sqrt(widening) * deviation)
        return vector.at[self.places].set(slopes), jnp.log(widening).sum() / 2


def moved(maps: Sequence[ScaledSlopes], vector: Array) -> tuple[Array, Array | float]:
    """Apply each map in turn."""
    log_jacobian: Array | float = 0.0
    for own in maps:
        vector, term = own.moved(vector)
        log_jacobian += term
    return vector, log_jacobian


def scaled_slopes(
    joint: Joint, values: Values, gradient: Gradient, origin: Floats
) -> tuple[ScaledSlopes, ...]:
    """Return a map for each learned scale of a mean.

    `origin` is EM's estimate of all the free sites, which `values` has by name, and `gradient` is
    that of their log density.
    """
    analysis = analyse(joint)
    entries = unflatten(np.arange(size_of(analysis.free), dtype=float), analysis.free)
    places = {name: np.asarray(own, int) for name, own in entries.items()}
    maps = []
    for part, _ in analysis.parts:
        if not (isinstance(part, MeanScale) and part.name in places):
            continue
        own = places[part.of_site][..., part.is_slope].ravel()
        root = float(values[part.name]) * np.linalg.cholesky(part.correlation())
        curvature = _curvature_along(gradient, origin, own, root)
        information, axes = np.linalg.eigh(curvature)
        if part.of_site not in analysis.names("laplace"):  # whose log density has no curvature
            information = np.maximum(information - 1, 0.0)
        inverse = np.linalg.inv(root @ axes)
        place = places[part.name]
        maps.append(
            ScaledSlopes(
                places=own,
                place_of_scale=place,
                log_scale=origin[place],
                directions=root @ axes,
                inverse=inverse,
                centre=inverse @ origin[own],
                information=information,
            )
        )
    return tuple(maps)


def _curvature_along(
    gradient: Gradient, origin: Floats, places: np.ndarray, root: Floats
) -> Floats:
    """Return the curvature along the columns of `root`, which are changes at these places."""
    axes = np.zeros((len(origin), len(places)))
    axes[places] = root
    return curvature_matrix(lambda x: gradient(origin + axes @ x) @ axes, np.zeros(len(places)))


def gradient_before(maps: Sequence[ScaledSlopes], gradient: Gradient) -> Gradient:
    """Return the gradient of the log density of a vector that the maps have yet to move."""
    if not maps:
        return gradient

    def before(vector: Floats) -> AnyArray:
        after = np.asarray(_moved(maps, vector)[0])
        return np.asarray(_carried_back(maps, vector, gradient(after)))

    return before


_moved = jit(moved)


@jit
def _carried_back(maps: Sequence[ScaledSlopes], vector: Array, slope: Array) -> Array:
    def linearised(vector: Array) -> Array:
        after, log_jacobian = moved(maps, vector)
        return after @ slope + log_jacobian

    return jax.grad(linearised)(vector)
