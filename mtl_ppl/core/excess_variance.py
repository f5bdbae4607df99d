"""The share of a task's posterior variance that predictions leave out.

A task with no events has a skewed posterior, whose long tail lies where the rate is near zero. A
normal with the same mean and covariance has as long a tail on the other side, and can predict
several times the true rate. The narrower normal of the variational bound predicts almost exactly,
since the rows' expected slopes balance the prior's under it, as they do under the true posterior.

So standard deviations use the true covariance V, and predictions use (V⁻¹ + P)⁻¹. The extra
precision P is what the bound's Gaussian sites have beyond those of adaptive quadrature.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from mtl_ppl.core.e_step import EStepResult, ObservedData, VariationalState
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.traced import Shared
from mtl_ppl.families.mixture import over
from mtl_ppl.kernels import lapack
from mtl_ppl.kernels.potential import Moments
from mtl_ppl.kernels.rows import task_gram_of_sites
from mtl_ppl.likelihoods.adaptive import ADAPTIVE, NORMAL
from mtl_ppl.support.types import AnyArray

# The bound's sites depend on the covariance that they give. Undamped steps between the two would
# oscillate for small counts under an sd of 3, and these do not until it is about 10.
_STEPS, _DAMPING = 10, 0.3


def with_extra_precision(
    joint: Joint,
    shared: Shared,
    observed: ObservedData,
    state: VariationalState,
    expected: EStepResult,
    bound: str,
) -> EStepResult:
    """Return the result of an E-step, with P for all the rows and not only the earlier ones."""
    if bound != ADAPTIVE or (rows := observed.rows) is None:
        return expected
    assert state.gram is not None
    earlier = 0.0 if observed.extra_precision is None else observed.extra_precision

    def of_component(moments: Moments, without_sites: Array, local_stats: Array) -> Array:
        def step(index: int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            cov, _ = carry
            narrower = Moments(moments.mean, cov, moments.common)
            sites = joint.likelihood.expect(
                rows, shared.params, narrower, NORMAL, local_stats
            ).sites
            assert sites is not None
            extra = without_sites + task_gram_of_sites(rows, sites, *moments.mean.shape).square
            return cov + _DAMPING * (_narrowed(moments.cov, extra) - cov), extra

        return jax.lax.fori_loop(0, _STEPS, step, (moments.cov, without_sites))[1]

    without_sites = earlier - state.gram.tasks.square
    extra = over(of_component, expected.moments, without_sites, expected.local_stats)
    return expected._replace(extra_precision=extra)


def excess_cov(expected: EStepResult) -> Float[Array, "components tasks features features"] | None:
    """Return what predictions subtract from each task's covariance, or None for nothing."""
    if expected.extra_precision is None:
        return None
    cov = expected.moments.cov
    return cov - _narrowed(cov, expected.extra_precision)


def _narrowed(cov: Array, extra: AnyArray) -> Array:
    """Return (V⁻¹ + P)⁻¹, for a V that may be singular."""
    return lapack.solve(np.eye(cov.shape[-1]) + jnp.matmul(cov, extra), cov)
