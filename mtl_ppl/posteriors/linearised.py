"""The E-step at given variances, with the uncertainty of the linear block carried to the tasks.

The sites of the linear block are φ = φ̂ + R ε, where ε is standard normal and R is `root`. Each
task's posterior mean is linear in ε, and its covariance given ε comes from the E-step. Without ε,
fully pooled tasks would have no uncertainty at all.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from mtl_ppl.core.analysis import analyse, flatten
from mtl_ppl.core.e_step import EStepResult, Factorisation, ObservedData, VariationalState, expect
from mtl_ppl.core.excess_variance import excess_cov, with_extra_precision
from mtl_ppl.core.joint import Evaluation, Joint
from mtl_ppl.core.linear_block import Directions, Linearised, widths_at
from mtl_ppl.core.traced import LocalStep
from mtl_ppl.families.atoms import has_atoms
from mtl_ppl.families.base import EStepInputs, Family
from mtl_ppl.families.mixture import over
from mtl_ppl.kernels import lapack
from mtl_ppl.kernels.linalg import covariance_root, multiply, transform
from mtl_ppl.kernels.potential import Potential
from mtl_ppl.posteriors.marginals import TaskMarginals
from mtl_ppl.runtime.marks import over_all
from mtl_ppl.support.types import Values

# A site with a Laplace prior that is estimated at the kink gets the uncertainty that it would have
# under a normal prior of the same variance, which is 2 in squared scales.
_LEAST_WIDTH = 2.0
# With few tasks, doubt of their labels or scales can take all the curvature away.
# This is the largest share that it is allowed.
_MOST_LOST = 0.75


class LinearisedEStep(NamedTuple):
    """The E-step at the estimate, with its derivatives in the linear block."""

    evaluation: Evaluation
    linearised: Linearised
    factorisation: Factorisation
    result: EStepResult

    @classmethod
    def at(
        cls,
        joint: Joint,
        values: Values,
        observed: ObservedData,
        state: VariationalState,
        hyperprior: bool,
        bound: str,
    ) -> "LinearisedEStep":
        analysis = analyse(joint)
        evaluation = joint.evaluate(values)
        sites = analysis.sites("linear")
        laplace_widths = {
            name: jnp.maximum(width, _LEAST_WIDTH)
            for name, width in widths_at(evaluation, analysis.names("kinked")).items()
        }
        point = flatten(evaluation.unconstrained, sites)
        linearised = Linearised.at(
            joint, values, sites, point, laplace_widths if hyperprior else None
        )
        factorisation = Factorisation.of(joint, linearised.shared, observed, state)
        result = expect(joint, linearised.shared, observed, factorisation, bound)
        result = with_extra_precision(joint, linearised.shared, observed, state, result, bound)
        return cls(evaluation, linearised, factorisation, result)

    def root(self, joint: Joint, observed: ObservedData) -> Array:
        """Return R, a root of the linear block's covariance."""
        linearised, fitted = self.linearised, self.factorisation.responsibilities
        _, precision = linearised.quadratic(self.factorisation)
        if fitted is not None:
            # EM keeps tasks out of a component whose mean is very uncertain, but at the estimate
            # they may belong to it. Their rows must then count for that mean, as they are shown to.
            gained = jnp.maximum(jnp.exp(self.result.log_responsibilities) - fitted, 0.0)
            precision += linearised.curvature_in_means(self.factorisation, gained)
        # That holds each task's label or scale, though they would follow the means, and so it
        # overstates what the rows say.
        root, lost = covariance_root(precision), []
        if joint.local_step in (LocalStep.ONE_SCALE, LocalStep.TERMWISE):
            held, free = (
                linearised.quadratic(x)[1] for x in (self.factorisation, self._responding)
            )
            lost.append(held - free)
        if fitted is not None and observed.rows is None and analyse(joint).one_mean:
            lost.append(self._lost_to_labels(observed))
        if not (lost and root.size):
            return root
        shares, axes = lapack.eigh(root.T @ sum(lost) @ root)
        return root @ (axes * jax.lax.rsqrt(1 - jnp.minimum(shares, _MOST_LOST))) @ axes.T

    @property
    def _responding(self) -> Factorisation:
        absorbed = self.factorisation.map(
            self.linearised.shared, lambda family, *given: family.responding(*given)
        )
        return self.factorisation._replace(absorbed=absorbed)

    def _lost_to_labels(self, observed: ObservedData) -> Array:
        """Return the curvature that not knowing the tasks' components takes away (Louis 1982)."""
        linearised, means = self.linearised, self.result.moments.mean
        (of_mean,), common = linearised.of_means, linearised.shared.common

        def gradients(potential: Potential, mean: Array) -> Array:
            in_mean = transform(of_mean[0].mT, potential.slope(mean, common))
            in_common = transform(potential.gram.tasks.cross[:, :, :-1].mT, mean)
            return in_mean - potential.scale * in_common @ linearised.of_common

        each = over(gradients, self.factorisation.potential, means)
        weights = jnp.exp(self.result.log_responsibilities)[:, :, None]
        deviations = each - (weights * each).sum(axis=0)
        if observed.present is not None:
            weights *= observed.present[:, :, None]
        return over_all(jnp.einsum("cka,ckb->ab", weights * deviations, deviations))

    def marginals(self, joint: Joint, root: Array, common_root: Array) -> TaskMarginals:
        """Return each task's posterior, with the uncertainty of the linear block included.

        `common_root` is the loading of the common coefficients on ε.
        """

        def covariances_from_linear_block(
            directions: Directions, family: Family, absorbed: PyTree, inputs: EStepInputs
        ) -> tuple[Array, Array]:
            to_coordinates, to_common = directions.sensitivity(family, absorbed, inputs)
            loading = directions.jacobian @ root
            with_coordinates = to_coordinates @ (loading @ loading.T)
            if not len(common_root):
                return multiply(with_coordinates, to_coordinates.mT), to_common
            between = loading @ common_root.T
            with_coordinates += to_common @ between.T
            # For a few tasks, `einsum` finds an order that does not square `common_root`.
            with_common = jnp.einsum("kfa,al,bl->kfb", to_common, common_root, common_root)
            with_common += to_coordinates @ between
            cov = multiply(with_coordinates, to_coordinates.mT)
            return cov + multiply(with_common, to_common.mT), with_common

        shared, result = self.linearised.shared, self.result
        mixture = shared.mixture
        extra_cov, with_common = mixture.join(
            self.linearised.map(self.factorisation, covariances_from_linear_block)
        )
        of_likelihood = mixture.split(
            over(
                lambda stats: joint.likelihood.local(shared.params, stats, None), result.local_stats
            )
        )
        per_stack = [
            posterior.local | sites
            for posterior, sites in zip(result.posteriors, of_likelihood, strict=True)
        ]
        local = mixture.local(per_stack, result.log_responsibilities) | self.evaluation.per_task
        return TaskMarginals(
            local={name: value[None] for name, value in local.items()},
            log_responsibilities=result.log_responsibilities,
            mean=result.moments.mean,
            cov=result.moments.cov + extra_cov,
            with_common=with_common,
            excess_cov=excess_cov(result),
            local_stats=result.local_stats,
        )

    def loadings(self, root: Array, common_root: Array) -> Array:
        """Return the derivatives of the tasks' means in ε, as components by tasks by features."""

        def of_component(
            directions: Directions, family: Family, absorbed: PyTree, inputs: EStepInputs
        ) -> Array:
            to_coordinates, to_common = directions.sensitivity(family, absorbed, inputs)
            return to_coordinates @ (directions.jacobian @ root) + to_common @ common_root

        return self.linearised.shared.mixture.join(
            self.linearised.map(self.factorisation, of_component)
        )

    def atoms(self, joint: Joint) -> Values:
        """Return the posterior means of the atoms, which EM integrated out."""
        stacks = zip(self.linearised.shared.mixture.families, self.result.posteriors, strict=True)
        means = [
            posterior.sources.mean[:, 0]
            for family, posterior in stacks
            if posterior.sources and has_atoms(family)
        ]
        return dict(zip(analyse(joint).names("integrated"), means, strict=True))
