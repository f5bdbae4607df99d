"""How the sampling error of a mixture's weights carries over to the population's coefficients.

Other weights would give the components another average. In a term that is only in the bar that
average is held at zero, so all the components move instead, and the linear block follows them.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import block_diag
from jaxtyping import Float

from mtl_ppl.core import zero_mean
from mtl_ppl.core.e_step import Factorisation
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.linear_block import Linearised
from mtl_ppl.kernels.linalg import covariance_root


def error_of_weights(
    joint: Joint,
    linearised: Linearised,
    factorisation: Factorisation,
    of_average: Float[Array, "features linear"],
    spread: Float[Array, "features components"],
) -> Float[Array, "terms components"]:
    """Return a root of the covariance that the weights add, in standard units.

    Symbols: the weights' error is a standard normal δ, which moves the average by `spread` δ.
    `of_average` is the average's Jacobian in the linear block φ.
    """
    size = spread.shape[1]
    if not joint.terms.zero_mean or size == 1:
        return jnp.pad(spread, ((0, len(joint.terms.common)), (0, 0)))
    of_means, of_common = jax.vmap(
        lambda mean: zero_mean.standard_shifts(mean, joint.terms, joint.units), 1, 1
    )(spread)
    of_common *= "common" not in joint.overrides

    def widened(jacobian: Array, columns: Array) -> Array:
        return jnp.concatenate(
            [jacobian, jnp.broadcast_to(columns, (*jacobian.shape[:-1], size))], axis=-1
        )

    with_error = linearised._replace(
        of_means=[widened(jacobian, of_means) for jacobian in linearised.of_means],
        of_common=widened(linearised.of_common, of_common),
        slope=jnp.pad(linearised.slope, (0, size)),
        hessian=block_diag(linearised.hessian, -jnp.eye(size)),
    )
    _, precision = with_error.quadratic(factorisation)
    root, between = covariance_root(precision[:-size, :-size]), precision[:-size, -size:]
    # The best φ given δ, above δ itself.
    along = jnp.vstack([-root @ (root.T @ between), jnp.eye(size)])
    jacobian = jnp.vstack([widened(of_average, spread + of_means), with_error.of_common])
    return jacobian @ along @ covariance_root(precision[-size:] @ along)
