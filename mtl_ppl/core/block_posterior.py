"""The normal posterior of the linear block φ, by which EM integrates the block out as REML does.

The posterior of everything is taken to be q(φ) q(labels) q(θ | φ, labels), where a task's posterior
mean is linear in φ. The objective is the variational bound under it: the E-step's log evidence,
averaged over q(φ), less the divergence of q(φ) from its prior. With normal noise and one normal
component that is exactly the log evidence at the best φ, plus its log prior, less half the log
determinant of its precision over 2π.

Since it is a bound, q(φ) can be held while anything else is improved or differentiated. A cluster
with no tasks has a mean whose posterior is its prior, and so neither gains nor costs anything.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from mtl_ppl.core.e_step import EStepResult, Factorisation, ObservedData
from mtl_ppl.core.linear_block import Directions, Linearised
from mtl_ppl.families.block_uncertainty import BlockUncertainty
from mtl_ppl.families.mixture import component, over
from mtl_ppl.kernels.linalg import covariance_root, diagonal, log_volume, root_and_log_det

# The log of a responsibility that is as good as zero.
_RULED_OUT = -700.0


class BlockPosterior(NamedTuple):
    mean: Float[Array, " linear"]
    cov: Float[Array, "linear linear"]
    log_det: Array  # of `cov`
    rank: Array | int  # the number of directions that are integrated over
    # The sum of the variance inflation factors, by which rounding errors are multiplied.
    inflation: Array

    @classmethod
    def of(cls, at_zero: Linearised, factorisation: Factorisation, flat: bool) -> "BlockPosterior":
        """Return the best posterior, as a constant for any derivative that is being taken.

        Under a `flat` prior, a direction that the rows do not determine is held at zero.
        """
        at_zero, factorisation = jax.lax.stop_gradient((at_zero, factorisation))
        gradient, precision = at_zero.quadratic(factorisation)
        root, log_det_root = root_and_log_det(precision)
        rank: Array | int = len(root)
        if flat:
            root_of_precision = precision @ root
            is_determined = (root * root_of_precision).sum(axis=0) > 0.5
            root, rank = root * is_determined, is_determined.sum()
            log_det_root = -log_volume(root_of_precision * is_determined)
        cov = root @ root.T
        return cls(
            mean=root @ (root.T @ gradient),
            cov=cov,
            log_det=2 * log_det_root,
            rank=rank,
            inflation=diagonal(cov) @ diagonal(precision),
        )

    @classmethod
    def of_effects(
        cls, at_zero: Linearised, factorisation: Factorisation, is_effect: np.ndarray
    ) -> "BlockPosterior":
        """Return that of the marked entries, with the others at their maximum likelihood."""
        at_zero, factorisation = jax.lax.stop_gradient((at_zero, factorisation))
        gradient, precision = at_zero.quadratic(factorisation)
        of_all, chosen = covariance_root(precision), jnp.eye(len(is_effect))[:, is_effect]
        root, log_det_root = root_and_log_det(chosen.T @ precision @ chosen)
        return cls(
            mean=of_all @ (of_all.T @ gradient),
            cov=chosen @ root @ root.T @ chosen.T,
            log_det=2 * log_det_root,
            rank=len(root),
            inflation=(chosen @ root**2).sum(axis=1) @ diagonal(precision),
        )

    def entropy(self) -> Array:
        return (self.log_det + self.rank * np.log(2 * np.pi * np.e)) / 2

    def prior_share(self, linearised: Linearised) -> Array:
        """Return how many of the directions are determined by the prior, and not by the rows."""
        return -(linearised.hessian * self.cov).sum()


def uncertainty_of(linearised: Linearised, cov: Array) -> list[BlockUncertainty]:
    """Return what each stack of components is told of a block that has this covariance."""
    with_common = cov @ linearised.of_common.T
    common_cov = linearised.of_common @ with_common

    def of_component(of_mean: Array) -> BlockUncertainty:
        directions = Directions.of(of_mean)
        jacobian = directions.jacobian
        own, between = jacobian @ cov @ jacobian.T, jacobian @ with_common
        return BlockUncertainty(
            of_mean=directions.mean,
            cov=jnp.block([[own, between], [between.T, common_cov]]),
            common_cov=common_cov,
            by_task=linearised.shared.mixture.size > 1,
        )

    return [over(of_component, of_mean, compact=True) for of_mean in linearised.of_means]


def averaging(factorisation: Factorisation, blocks: list[BlockUncertainty]) -> Factorisation:
    """Return the factorisation under which the E-step averages over the block's posterior."""
    stacks = zip(factorisation.component_states, blocks, strict=True)
    return factorisation._replace(component_states=[s._replace(block=own) for s, own in stacks])


def with_borrowed_sites(expected: EStepResult, observed: ObservedData) -> EStepResult:
    """Give a task the Gaussian sites of its likeliest component under any that is ruled out.

    The mean of an empty component is as uncertain as its prior, and sites that are averaged over
    so wide a range can be huge. They do not enter the objective, but would spoil the next step.
    """
    if (rows := observed.rows) is None or expected.moments.block is None or len(expected.fits) == 1:
        return expected
    log_shares = expected.log_responsibilities
    is_best = jnp.arange(len(log_shares))[:, None] == jnp.argmax(log_shares, axis=0)
    is_kept = log_shares > _RULED_OUT

    def borrowed(is_kept: Array, is_best: Array, sites: Array) -> Array:
        best = jnp.where(is_best.reshape(is_best.shape + (1,) * (sites.ndim - 2)), sites, 0.0)
        is_kept = is_kept.reshape(is_kept.shape + (1,) * (sites.ndim - 2))
        return jnp.where(is_kept, sites, best.sum(axis=0))

    of_chunks = partial(borrowed, is_kept[:, rows.task], is_best[:, rows.task])
    return expected._replace(
        sites=jax.tree.map(of_chunks, expected.sites),
        task_sites=jax.tree.map(partial(borrowed, is_kept, is_best), expected.task_sites),
    )


def with_shared_misfit(
    expected: EStepResult, observed: ObservedData, factorisation: Factorisation
) -> EStepResult:
    """Subtract what the block's uncertainty costs the rows in `observed.gram`, beyond `fits`.

    That is the term in the common coefficients alone, and any misfit that is known only in total.
    """
    if observed.gram is None:
        return expected
    block = component(expected.moments.block)
    assert block is not None
    size = len(block.common_cov)
    square = component(observed.gram).total[-size - 1 : -1, -size - 1 : -1]
    misfit = (square * block.common_cov).sum() + (0 if block.misfit.ndim else block.misfit)
    loss = component(factorisation.potential).scale / 2 * misfit
    return expected._replace(
        log_evidence=expected.log_evidence - loss, log_likelihood=expected.log_likelihood - loss
    )
