"""The E-step at given variances, with the uncertainty of the linear block carried to the tasks.

The sites of the linear block are φ = φ̂ + R ε, where ε is standard normal and R is `root`. Each
task's posterior mean is linear in ε, and its covariance given ε comes from the E-step. Without ε,
fully pooled tasks would have no uncertainty at all.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PyTree

from mtl_ppl.core.analysis import analyse, flatten, unflatten
from mtl_ppl.core.blocks import Blocks
from mtl_ppl.core.e_step import (
    EStepResult,
    Factorisation,
    ObservedData,
    SufficientStats,
    VariationalState,
    expect,
    remember,
)
from mtl_ppl.core.excess_variance import excess_cov, with_extra_precision
from mtl_ppl.core.joint import Evaluation, Joint
from mtl_ppl.core.linear_block import Directions, Linearised, widths_at
from mtl_ppl.core.population import averages_a_sample, component_means
from mtl_ppl.core.traced import LocalStep
from mtl_ppl.data.units import CoefficientMap
from mtl_ppl.families.atoms import has_atoms
from mtl_ppl.families.base import EStepInputs, Family
from mtl_ppl.families.mixture import over
from mtl_ppl.kernels import lapack
from mtl_ppl.kernels.linalg import covariance_root, multiply, outer, scaled, transform
from mtl_ppl.kernels.potential import Potential
from mtl_ppl.posteriors.marginals import Common, Estimate, TaskMarginals
from mtl_ppl.posteriors.strata import Stratum
from mtl_ppl.posteriors.weights_error import error_of_weights
from mtl_ppl.runtime.marks import PerTask, over_all
from mtl_ppl.support.types import Values

# A site with a Laplace prior that is estimated at the kink gets the uncertainty that it would have
# under a normal prior of the same variance, which is 2 in squared scales.
_LEAST_WIDTH = 2.0
# The least log-likelihood of a task under an atom, in place of one that overflows.
_WORST_FIT = -1e30
# With few tasks, doubt of their labels or scales can take all the curvature away.
# This is the largest share that it is allowed.
_MOST_LOST = 0.75


class Settings(NamedTuple):
    """What the last E-step needs of EM's settings. They are hashable, for compiled code."""

    hyperprior: bool
    bound: str


def summary_at(
    blocks: Blocks,
    settings: Settings,
    values: Values,
    state: VariationalState,
    widening: Float[np.ndarray, "linear linear"] | None,
    root: Float[np.ndarray, "linear linear"] | None = None,
) -> "Summary":
    """Return the posterior at these shared sites.

    `widening` multiplies R from the left, unless R is given as `root`.
    """
    with jax.enable_x64(True):
        summary = blocks.run(_summarise, settings, values, state.marked, widening, root)
        if not analyse(blocks.joint).has_atoms:
            return summary
        # During EM a task's own rows draw its atom toward it, which overstates its
        # responsibility. So it is recomputed from what the other tasks say of each atom.
        stats = PerTask(summary.sufficient_stats._replace(families=state.families))
        roots = summary.root, summary.population.common_root
        marginals, level = blocks.run(
            _marginals_given_others, settings.bound, summary.values, *roots, stats
        )
    sufficient_stats = summary.sufficient_stats._replace(level=level)
    return summary._replace(marginals=marginals, sufficient_stats=sufficient_stats)


def prepare_summary(
    settings: Settings, blocks: Blocks, values: Values, state: VariationalState
) -> None:
    """Start compiling `summary_at` in the background, for arguments of these shapes."""
    if not blocks.is_float32:
        blocks.prepare(_summarise, settings, values, state.marked, None, None)


class Population(NamedTuple):
    """The posterior of the average varying coefficients, followed by the common ones."""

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


class Summary(NamedTuple):
    """Everything that a fit keeps from the last E-step."""

    values: Values
    reported: Values
    params: PyTree
    log_evidence: Array
    root: Array
    sites_for_new_task: PyTree
    sufficient_stats: SufficientStats
    marginals: TaskMarginals
    population: Population

    @property
    def marked(self) -> "Summary":
        """The summary with its arrays per task marked, so that blocks of tasks can be joined."""
        return Summary._make(
            PerTask(value) if name in ("sufficient_stats", "marginals") else value
            for name, value in self._asdict().items()
        )

    @property
    def stratum(self) -> Stratum:
        """The tasks' posterior, as if these shared sites were certain."""
        population, (num_components, _, num_varying) = self.population, self.marginals.mean.shape
        return Stratum(
            log_weight=0.0,
            tasks=self.marginals,
            common=Common(population.mean[None, num_varying:], np.asarray(population.common_root)),
            params=jax.tree.map(
                lambda x: np.broadcast_to(x, (num_components, *x.shape)), self.params
            ),
        )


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

    def population(self, joint: Joint, observed: ObservedData, root: Array) -> Population:
        """Return the posterior of the population's coefficients.

        See `core.population` for what the average is.
        """
        linearised = self.linearised
        mixture = linearised.shared.mixture
        responsibilities = jnp.exp(self.result.log_responsibilities)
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
            means, jacobians = self._component_means(joint)
            average = weights @ means
            jacobian = jnp.tensordot(weights, jacobians, 1)
            spread = scaled(jnp.sqrt(weights / count), means - average).T
            of_weights = error_of_weights(joint, linearised, self.factorisation, jacobian, spread)
            cov = jnp.zeros((len(average),) * 2)
        else:
            average = over_all(jnp.tensordot(responsibilities, self.result.moments.mean, 2)) / count
            per_stack = linearised.map(
                self.factorisation, jacobian_and_cov_of_average, mixture.split(responsibilities)
            )
            jacobians, covs = mixture.join(per_stack)
            jacobian = jacobians.sum(axis=0)
            cov, of_weights = covs.sum(axis=0), jnp.zeros((len(joint.terms.names), 0))
            if averages_a_sample(joint):
                deviations = self.result.moments.mean - average
                scatter = self.result.moments.cov + outer(deviations, deviations)
                cov += over_all(jnp.tensordot(responsibilities, scatter, 2)) / count**2
        return Population(
            mean=jnp.concatenate([average, linearised.shared.common]),
            average_root=jacobian @ root,
            common_root=linearised.of_common @ root,
            remaining_cov=cov,
            of_weights=of_weights,
        )

    def _component_means(self, joint: Joint) -> tuple[Array, Array]:
        """Return `component_means`, and their Jacobian in the linear block."""
        mixture, values = self.linearised.shared.mixture, self.evaluation.values
        if all(family.mean.ndim == 2 for family in mixture.families):
            stacks = zip(mixture.families, self.linearised.of_means, strict=True)
            return mixture.join([(family.mean, of_mean) for family, of_mean in stacks])
        sites = analyse(joint).sites("linear")

        def means_at(point: Array) -> tuple[Array, Array]:
            return (component_means(joint, values | unflatten(point, sites)),) * 2

        jacobians, means = jax.jacrev(means_at, has_aux=True)(flatten(values, sites))
        return means, jacobians

    def atoms(self, joint: Joint) -> Values:
        """Return the posterior means of the atoms, which EM integrated out."""
        stacks = zip(self.linearised.shared.mixture.families, self.result.posteriors, strict=True)
        means = [
            posterior.sources.mean[:, 0]
            for family, posterior in stacks
            if posterior.sources and has_atoms(family)
        ]
        return dict(zip(analyse(joint).names("integrated"), means, strict=True))


def _summarise(
    settings: Settings,
    joint: Joint,
    observed: ObservedData,
    values: Values,
    state: VariationalState,
    widening: Array | None,
    root: Array | None,
) -> Summary:
    """Run the last E-step of a fit, on a block of tasks."""
    e_step = LinearisedEStep.at(joint, values, observed, state, settings.hyperprior, settings.bound)
    shared, factorisation = e_step.linearised.shared, e_step.factorisation
    if root is None:
        root = e_step.root(joint, observed)
        root = root if widening is None else widening @ root
    atom_sites = factorisation.map(
        shared, lambda family, absorbed, inputs: family.atom_sites(absorbed, inputs)
    )
    evaluation = joint.evaluate(values | e_step.atoms(joint))
    population = e_step.population(joint, observed, root)
    return Summary(
        values=evaluation.values,
        reported=evaluation.reported,
        params=shared.params,
        log_evidence=e_step.result.log_evidence,
        root=root,
        sites_for_new_task=[for_new for _, for_new in atom_sites],
        sufficient_stats=remember(
            factorisation, e_step.result, [for_fitted for for_fitted, _ in atom_sites]
        ),
        marginals=e_step.marginals(joint, root, population.common_root),
        population=population,
    ).marked


def _marginals_given_others(
    bound: str,
    joint: Joint,
    fitted: ObservedData,
    values: Values,
    root: Array,
    common_root: Array,
    sufficient_stats: SufficientStats,
) -> PerTask:
    """Return a block's marginals and `level`, with each task's prior for an atom set by others."""
    observed = sufficient_stats.observed()
    state = VariationalState(None, None, sufficient_stats.families)
    e_step = LinearisedEStep.at(joint, values, observed, state, hyperprior=False, bound=bound)
    if fitted.rows is not None:
        # A task's sites were fitted at each atom as EM left it. Drawn toward the task, a far atom
        # leaves the range in which they hold, so the rows themselves say how well it fits.
        fits = expect(joint, e_step.linearised.shared, fitted, e_step.factorisation, bound).fits
        level = sufficient_stats.level + jnp.fmax(fits, _WORST_FIT) - e_step.result.fits
        observed = observed._replace(level=level)
        e_step = LinearisedEStep.at(joint, values, observed, state, hyperprior=False, bound=bound)
    return PerTask((e_step.marginals(joint, root, common_root), observed.level))
