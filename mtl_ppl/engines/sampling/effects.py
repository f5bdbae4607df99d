"""The samplers' coordinates for a linear block that holds effects with a learned scale.

Such effects and their scale form a funnel, whether or not they are centred, and no fixed matrix
whitens that. So the block is whitened by its posterior given the other shared sites, as EM finds
it. Under normal noise its coordinates are then exactly standard normal.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from mtl_ppl.core.analysis import analyse, flatten, unflatten
from mtl_ppl.core.e_step import Factorisation, ObservedData, VariationalState
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.linear_block import Linearised
from mtl_ppl.kernels.unwhiten import unwhiten_gaussian
from mtl_ppl.support.types import AnyArray, Values


class BlockMap(NamedTuple):
    responsibilities: Float[AnyArray, "components tasks"] | None  # at EM's mode

    def unwhiten(
        self, joint: Joint, observed: ObservedData, state: VariationalState, point: Values
    ) -> tuple[Values, Array]:
        """Return the values that the block's entries of `point` stand for, and the log Jacobian."""
        sites = analyse(joint).sites("solvable")
        others = {name: x for name, x in point.items() if name not in {s.name for s in sites}}
        values = joint.evaluate({}, others).values
        widths = {site.name: jnp.ones(site.shape) for site in sites if site.kinked}
        at_zero = Linearised.at(joint, values, sites, flatten({}, sites), widths)
        state = state._replace(responsibilities=self.responsibilities)
        factorisation = Factorisation.of(joint, at_zero.shared, observed, state)
        gradient, precision = at_zero.quadratic(factorisation)
        block, log_jacobian = unwhiten_gaussian(
            precision[None], gradient[None], flatten(point, sites)[None]
        )
        return unflatten(block[0], sites), log_jacobian.sum()
