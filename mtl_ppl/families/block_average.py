"""Add the linear block's uncertainty to the posterior of a `Structure`, θ = μ + Λ s + L u."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from mtl_ppl.families.base import EStepInputs, NoiseVariation, TaskPosterior
from mtl_ppl.families.block_uncertainty import BlockUncertainty
from mtl_ppl.kernels.linalg import multiply
from mtl_ppl.kernels.potential import BlockMoments, TaskGram


def averaged_over_block(
    posterior: TaskPosterior, inputs: EStepInputs, basis: Array, factor: Array, noise_cov: Array
) -> TaskPosterior:
    """Return the posterior with any uncertainty of the block in its noise and coefficients.

    `basis` is Λ, `factor` is L, and `noise_cov` is the posterior covariance of L u given s.
    """
    if (block := inputs.component_state.block) is None:
        return posterior
    noise = posterior.noise
    assert noise is not None
    gram, scale = inputs.potential.gram.tasks, inputs.potential.scale
    # The derivative of θ, and how much the slope there falls, as each part of θ follows.
    of_coef, columns = block.mean_derivative(gram.square.shape[-1]), block.columns(gram)
    if posterior.sources is not None:
        assert posterior.sources.block is not None
        of_sources = multiply(basis, posterior.sources.block.derivative)
        of_coef, columns = of_coef + of_sources, columns + multiply(gram.square, of_sources)
    if block.by_task and not factor.size:
        moments = _without_noise(block, gram, of_coef)
        return posterior._replace(moments=posterior.moments._replace(block=moments))
    of_noise = jnp.zeros_like(columns)
    if factor.size:
        held_back = multiply(noise_cov, columns)
        of_noise = -scale * held_back
        columns = columns - scale * multiply(gram.square.mT, held_back)
    slope, coef = block.variation(-columns), block.variation(of_coef + of_noise)
    with_common = block.with_common(coef)

    # What the block adds to E[uᵀu] over the scale, and to the rows' squared residuals.
    of_u, misfit = slope.trace_with(of_noise), -slope.trace_with(of_coef)
    total_cov = None
    if not block.by_task:
        state = inputs.component_state
        total_cov = state.total_cov(slope.derivative, slope)
        # What all tasks have in common multiplies the sum, which is quicker than the traces.
        if factor.ndim == 2:
            of_u = scale * ((total_cov @ factor) * factor).sum()
        else:
            of_u = state.total(of_u)
        if len(of_coef) == 1:
            misfit = -(state.total(slope.with_block) * of_coef[0]).sum()
        else:
            misfit = state.total(misfit)
    misfit -= of_u
    if with_common.size:
        cross = _traces(gram.cross[:, :, :-1], with_common)
        misfit += cross if block.by_task else inputs.component_state.total(cross)
    if block.by_task:
        posterior = posterior._replace(divergence=posterior.divergence + scale / 2 * of_u)
    else:
        shared = posterior.shared_divergence + scale / 2 * of_u
        posterior = posterior._replace(shared_divergence=shared)
    moments = BlockMoments(coef.cov, with_common, block.common_cov, misfit)
    return posterior._replace(
        moments=posterior.moments._replace(block=moments),
        noise=noise._replace(block=NoiseVariation(slope, scale, total_cov)),
    )


def _without_noise(block: BlockUncertainty, gram: TaskGram, of_coef: Array) -> BlockMoments:
    """Return what the block adds to the moments, given the derivative of θ.

    The tasks of an atom have one derivative, so this takes no product of matrices for each task.
    """
    coef = block.variation(of_coef)
    cov, with_common = coef.cov, block.with_common(coef)
    misfit = _traces(gram.square, cov) + 2 * _traces(gram.cross[:, :, :-1], with_common)
    cov, with_common = (
        jnp.broadcast_to(x, (len(misfit), *x.shape[1:])) for x in (cov, with_common)
    )
    return BlockMoments(cov, with_common, block.common_cov, misfit)


def _traces(left: Float[Array, "tasks m n"], right: Float[Array, "#tasks m n"]) -> Array:
    """Return each task's trace of leftᵀ right."""
    if len(right) == 1:
        return jnp.tensordot(left, right[0], 2)
    return (left * right).sum(axis=(1, 2))
