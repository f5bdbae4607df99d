"""EM's posterior of the population's coefficients. `core.population` says what those are."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from mtl_ppl.core.analysis import analyse, flatten, unflatten
from mtl_ppl.core.e_step import ObservedData
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.linear_block import Directions
from mtl_ppl.core.population import averages_a_sample, component_means
from mtl_ppl.data.units import CoefficientMap
from mtl_ppl.families.base import EStepInputs, Family
from mtl_ppl.kernels import lapack
from mtl_ppl.kernels.linalg import outer, scaled
from mtl_ppl.posteriors.linearised import LinearisedEStep
from mtl_ppl.posteriors.marginals import Estimate
from mtl_ppl.posteriors.weights_error import error_of_weights
from mtl_ppl.runtime.marks import over_all


class Population(NamedTuple):
    """The posterior of the average varying coefficients, followed by the common ones.

    Symbols: ε is the linear block's standard normal error, as in `linearised`.
    """

    mean: Float[Array, " terms"]
    average_root: Float[Array, "features linear"]  # these two are loadings on ε
    common_root: Float[Array, "common linear"]
    remaining_cov: Float[Array, "features features"]  # of the average, given ε
    of_weights: Float[Array, "terms components"]  # loadings on the error of a mixture's weights

    def estimate(self, units: CoefficientMap) -> Estimate:
        """Return the means and standard deviations in the data's units."""
        convert = units.differences().to_population
        roots = np.hstack([np.vstack([self.average_root, self.common_root]), self.of_weights])
        loadings = convert(roots.T)
        of_average = convert(np.eye(len(self.remaining_cov), len(self.mean)))
        variance = np.einsum("lt,lt->t", loadings, loadings)
        variance += np.einsum("ft,ft->t", np.asarray(self.remaining_cov) @ of_average, of_average)
        mean = units.to_population(np.asarray(self.mean))
        return Estimate(mean, np.sqrt(np.maximum(variance, 0)))


def population_of(
    e_step: LinearisedEStep, joint: Joint, observed: ObservedData, root: Array, hyperprior: bool
) -> Population:
    """Return the posterior, given the root of the linear block's covariance."""
    linearised = e_step.linearised
    mixture = linearised.shared.mixture
    responsibilities = jnp.exp(e_step.result.log_responsibilities)
    responsibilities *= 1.0 if observed.present is None else observed.present
    count = over_all(responsibilities.sum())

    def jacobian_and_cov_of_average(
        directions: Directions,
        family: Family,
        absorbed: PyTree,
        inputs: EStepInputs,
        weights: Array,
    ) -> tuple[Array, Array]:
        to_coordinates, to_common = (
            over_all(jnp.tensordot(weights, derivative, 1))
            for derivative in directions.sensitivity(family, absorbed, inputs)
        )
        jacobian = to_coordinates @ directions.jacobian + to_common @ linearised.of_common
        columns = scaled(weights, jnp.eye(len(jacobian))[None])
        cov = jnp.tensordot(weights, family.covary(absorbed, inputs, columns), 1)
        return jacobian / count, over_all(cov) / count**2

    if analyse(joint).learns_average:
        weights = over_all(responsibilities.sum(axis=1)) / count
        means, jacobians = _component_means(e_step, joint, hyperprior)
        average = weights @ means
        jacobian = jnp.tensordot(weights, jacobians, 1)
        if mixture.log_weights.shape[1] > 1:
            spread = means.T @ _root_of_counts(mixture.log_weights, responsibilities) / count
        else:
            spread = scaled(jnp.sqrt(weights / count), means - average).T
        of_weights = error_of_weights(joint, linearised, e_step.factorisation, jacobian, spread)
        cov = jnp.zeros((len(average),) * 2)
    else:
        average = over_all(jnp.tensordot(responsibilities, e_step.result.moments.mean, 2)) / count
        per_stack = linearised.map(
            e_step.factorisation, jacobian_and_cov_of_average, mixture.split(responsibilities)
        )
        jacobians, covs = mixture.join(per_stack)
        jacobian = jacobians.sum(axis=0)
        cov, of_weights = covs.sum(axis=0), jnp.zeros((len(joint.terms.names), 0))
        if averages_a_sample(analyse(joint), joint.prior):
            deviations = e_step.result.moments.mean - average
            scatter = e_step.result.moments.cov + outer(deviations, deviations)
            cov += over_all(jnp.tensordot(responsibilities, scatter, 2)) / count**2
    return Population(
        mean=jnp.concatenate([average, linearised.shared.common]),
        average_root=jacobian @ root,
        common_root=linearised.of_common @ root,
        remaining_cov=cov,
        of_weights=of_weights,
    )


def _root_of_counts(
    log_weights: Float[Array, "components tasks"],
    responsibilities: Float[Array, "components tasks"],
) -> Float[Array, "components components"]:
    """Return a root of the covariance of the components' counts, when each task has its own odds.

    What the covariates foretell of a task's component is no sampling error.
    """
    chances = jax.nn.softmax(log_weights, axis=0)
    weighted = chances * responsibilities.sum(axis=0)  # by sampling weights, and zero for padding
    variances, axes = lapack.eigh(over_all(jnp.diag(weighted.sum(axis=1)) - weighted @ chances.T))
    return axes * jnp.sqrt(jnp.maximum(variances, 0.0))


def _component_means(
    e_step: LinearisedEStep, joint: Joint, hyperprior: bool
) -> tuple[Array, Array]:
    """Return `component_means`, and their Jacobian in the linear block."""
    mixture, values = e_step.linearised.shared.mixture, e_step.evaluation.values
    if all(family.mean.ndim == 2 for family in mixture.families):
        stacks = zip(mixture.families, e_step.linearised.of_means, strict=True)
        return mixture.join([(family.mean, of_mean) for family, of_mean in stacks])
    sites = analyse(joint).sites("linear")

    def means_at(point: Array) -> tuple[Array, Array]:
        return (component_means(joint, values | unflatten(point, sites), hyperprior),) * 2

    jacobians, means = jax.jacrev(means_at, has_aux=True)(flatten(values, sites))
    return means, jacobians
