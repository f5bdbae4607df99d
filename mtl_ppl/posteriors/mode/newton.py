"""The compiled step of MAP: the joint log density at a point, and what a Newton step needs.

The tasks' coordinates are arranged in groups that are independent given the shared sites. If the
prior ties the tasks together they are one group, and otherwise each task is a group. Each group has
one row of coordinates, one log density and one Newton step.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Float, PyTree

from mtl_ppl.core.analysis import FreeSite, analyse
from mtl_ppl.core.draws import pick
from mtl_ppl.core.e_step import ObservedData, SufficientStats, potential_of
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.population import component_means
from mtl_ppl.core.traced import Shared
from mtl_ppl.families.base import EStepInputs
from mtl_ppl.families.mixture import FamilyMixture, component, stacked
from mtl_ppl.families.structure import Structure
from mtl_ppl.kernels.linalg import transform
from mtl_ppl.kernels.potential import Moments, Potential
from mtl_ppl.kernels.rows import gram_of_sites
from mtl_ppl.optimize.lasso import Proposal, Quadratic
from mtl_ppl.posteriors.mode.coordinates import (
    Assignment,
    SharedPoint,
    TaskPoint,
    width_of,
    with_known_atoms,
)
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.support.limits import require_memory
from mtl_ppl.support.types import AnyArray, Values

# The standard deviation of every coordinate under the vague prior that gives a second start.
_VAGUE_SD = 3.0
# How many arrays the size of the groups' Hessians are in memory at once.
_HESSIAN_COPIES = 12


@jax.tree_util.register_static
@dataclass(frozen=True)
class ModeShape:
    """The form of the tasks' density, which follows from the model and the data's shape."""

    groups: int
    width: int  # of a group's coordinates
    unimodal: bool  # the prior is normal or Laplace, so one start is enough


def mode_shape_of(joint: Joint) -> ModeShape:
    """Return the form of the density, and refuse a model whose Hessians would not fit."""
    return _mode_shape.eval_shape(joint)


@jit
def _mode_shape(joint: Joint) -> ModeShape:
    families = [component(family) for family in joint.shared_at({}).mixture.families]
    groups = 1 if any(family.traits.coupled for family in families) else joint.num_tasks
    width = width_of(joint) * joint.num_tasks // groups
    if not analyse(joint).exact:
        require_memory(
            _HESSIAN_COPIES * joint.num_tasks * width * width_of(joint),
            f"The mode of {groups * width:,} unknowns, {width:,} at a time,",
            "Use fewer tasks or varying terms, or EM().",
        )
    of_sources = [
        getattr(getattr(family, "sources", None), "distribution", None)
        for family in families
        if not family.traits.exact
    ]
    unimodal = all(type(distribution) is dist.Laplace for distribution in of_sources)
    return ModeShape(groups, width, unimodal)


class ModeProblem(NamedTuple):
    """All that stays the same while a mode is sought."""

    joint: Joint
    held: Values  # EM's estimate, which the shared sites keep unless they are sought too
    observed: ObservedData
    assignment: Assignment


class Smoothing(NamedTuple):
    """Ways to make the density easier to maximise. Its mode is then a start for the real one."""

    vague: bool = False  # a vague normal prior replaces the tasks' prior
    blur: float = 0.0  # the likelihood is averaged over coefficients with this variance


class ModeEstimate(NamedTuple):
    """The model's quantities at a point. All but `reported` and `local` are in standard units."""

    coef: Float[AnyArray, "tasks features"]
    local: Values
    common: Float[AnyArray, " common"]
    means: Float[AnyArray, "components features"] | None  # if the prior's mean is learned
    params: PyTree  # the likelihood's
    values: Values
    reported: Values
    sufficient_stats: SufficientStats


class NewtonState(NamedTuple):
    """The log density at a point, which is `shared_log_density` plus the groups' own."""

    log_densities: Float[AnyArray, " groups"]
    shared_log_density: Float[AnyArray, ""]
    magnitudes: Float[AnyArray, " groups"]  # of the terms in each group's sum, for its rounding
    step: Proposal | Quadratic  # each group's Newton step, or the model to solve for it
    shared_gradient: Float[AnyArray, " shared"]  # in the shared coordinates, without the penalty
    shared_rates: Float[AnyArray, " shared"]  # of the penalty on those
    estimate: ModeEstimate


@partial(jit, static_argnames="sites")
def newton_state(
    sites: tuple[FreeSite, ...],
    problem: ModeProblem,
    smoothing: Smoothing,
    point: Array,
    x: Array,
) -> NewtonState:
    """Describe the density where the shared `sites` are at `point` and the groups are at x."""
    joint, assignment = problem.joint, problem.assignment
    analysis = analyse(joint)

    def by_group(per_task: Array) -> Array:
        return per_task.reshape(len(x), -1).sum(axis=1)

    def tasks_at(values: Values, x: Array) -> TaskPoint:
        by_task = x.reshape(joint.num_tasks, x.size // joint.num_tasks)
        tasks = TaskPoint.at(joint, values, assignment, by_task)
        if analysis.exact:
            return tasks
        vague = -((by_task / _VAGUE_SD) ** 2).sum(axis=1) / 2
        return tasks._replace(
            smooth=jnp.where(smoothing.vague, vague, tasks.smooth),
            rates=jnp.where(smoothing.vague, 0.0, tasks.rates),
        )

    def prior_at(point: Array) -> tuple[tuple[Array, Array, Array], _PriorPoint]:
        at_point = SharedPoint.at(joint, problem.held, sites, point)
        evaluation, smooth = at_point.evaluation, at_point.smooth
        tasks = tasks_at(evaluation.values, x)
        differentiated = tasks.coef, evaluation.shared.common, smooth + tasks.smooth.sum()
        return differentiated, _PriorPoint(
            values=evaluation.values,
            reported=evaluation.reported,
            smooth=smooth,
            rates=at_point.rates,
            tasks=tasks,
        )

    _, pull_back, prior = jax.vjp(prior_at, point, has_aux=True)
    tasks, shared = prior.tasks, joint.trace(prior.values).shared
    rows = _LogLikelihood.at(joint, shared, problem.observed, tasks.coef, smoothing.blur)
    in_coef, in_common = rows.gradients(tasks.coef, shared.common)
    (shared_gradient,) = pull_back((in_coef, in_common, jnp.ones(())))

    def approximation(x: Array) -> Array:
        """The smooth term of the log density, with the likelihood replaced by its potential."""
        moved = tasks_at(prior.values, x)
        return rows.potential.gain(moved.coef, shared.common).sum() + moved.smooth.sum()

    mixture = with_known_atoms(shared.mixture, assignment.vacant)
    rates = tasks.rates.reshape(x.shape)
    step: Proposal | Quadratic
    if analysis.exact:
        inputs = EStepInputs(rows.potential, shared.common)
        target, gain = _gaussian_step(mixture, assignment, inputs, tasks.coef, x)
        step = Proposal(target.reshape(x.shape), by_group(gain))
    else:
        gradient, curvature = _derivatives(approximation, x)
        step = Quadratic(gradient, curvature, rates)

    means = None
    if analysis.learns_average:
        means = component_means(joint, prior.values)
    estimate = ModeEstimate(
        coef=tasks.coef,
        local=tasks.local | joint.likelihood.local(shared.params, rows.local_stats, None),
        common=shared.common,
        means=means,
        params=shared.params,
        values=prior.values,
        reported=prior.reported,
        sufficient_stats=SufficientStats(
            tasks=stacked(rows.potential.gram.tasks),
            level=stacked(0 * rows.per_task),
            local_stats=stacked(rows.local_stats),
            atom_sites=None,
            families=None,
        ),
    )
    log_prior = by_group(tasks.smooth) - (rates * jnp.abs(x)).sum(axis=1)
    return NewtonState(
        log_densities=by_group(rows.per_task) + log_prior,
        shared_log_density=rows.constant + prior.smooth - prior.rates @ jnp.abs(point),
        magnitudes=by_group(jnp.abs(rows.per_task) + 1) + jnp.abs(log_prior),
        step=step,
        shared_gradient=shared_gradient,
        shared_rates=prior.rates,
        estimate=estimate,
    )


class _PriorPoint(NamedTuple):
    """The arrays of a `SharedPoint`, which can leave a JAX transformation, and the tasks."""

    values: Values
    reported: Values
    smooth: Array
    rates: Array
    tasks: TaskPoint


class _LogLikelihood(NamedTuple):
    """The log-likelihood at some coefficients, and a Gaussian potential that matches it there."""

    per_task: Float[Array, " tasks"]
    constant: Array  # the remainder, which is kept only in total
    local_stats: Array
    potential: Potential

    @classmethod
    def at(
        cls, joint: Joint, shared: Shared, observed: ObservedData, coef: Array, blur: float
    ) -> "_LogLikelihood":
        num_tasks, num_features = coef.shape
        likelihood, common, params = joint.likelihood, shared.common, shared.params
        per_task, constant = jnp.zeros(num_tasks), jnp.zeros(())
        local_stats = jnp.zeros((num_tasks, likelihood.local_stats_size))
        if observed.local_stats is not None:
            local_stats = observed.local_stats[0]
        if observed.gram is not None:
            summarised = component(potential_of(joint, observed.gram, params))
            per_task, constant = summarised.gain(coef, common), summarised.log_at_zero(common)
        gram_of_rows = None
        if (rows := observed.rows) is not None:
            moments = Moments(coef, blur * jnp.eye(num_features)[None], common)
            expected = likelihood.expect(rows, params, moments, "quadrature", local_stats)
            assert expected.sites is not None
            gram_of_rows = stacked(gram_of_sites(rows, expected.sites, num_tasks, num_features))
            per_task = per_task + expected.values
            local_stats = local_stats + expected.local_stats
        potential = potential_of(joint, observed.with_sites(gram_of_rows), params)
        return cls(per_task, constant, local_stats, component(potential))

    def gradients(self, coef: Array, common: Array) -> tuple[Array, Array]:
        """Return the gradients in the tasks' coefficients and in the common ones."""

        def total(coef: Array, common: Array) -> Array:
            return self.potential.log_at_zero(common) + self.potential.gain(coef, common).sum()

        return jax.grad(total, (0, 1))(coef, common)


def _gaussian_step(
    mixture: FamilyMixture, assignment: Assignment, inputs: EStepInputs, coef: Array, x: Array
) -> tuple[Array, Array]:
    """Return each task's coordinates at its mode under a normal prior, and the gain on the way."""
    x = x.reshape(len(coef), x.size // len(coef))

    def solve(family: Structure) -> tuple[Array, Array]:
        mean, target = family.mode(inputs)
        return mean, jnp.pad(target, ((0, 0), (0, x.shape[1] - target.shape[1])))

    means, targets = mixture.join(mixture.map(solve))
    chosen = jnp.asarray(assignment.chosen)
    move, target = pick(chosen, means) - coef, pick(chosen, targets)
    potential = inputs.potential
    of_likelihood = potential.scale * (move * transform(potential.gram.tasks.square, move)).sum(1)
    of_prior = ((target - x) ** 2).sum(axis=1)
    return target, (of_prior + jnp.abs(of_likelihood)) / 2


def _derivatives(function: Callable[[Array], Array], x: Array) -> tuple[Array, Array]:
    """Return each group's gradient and curvature.

    No term involves two groups, so one Hessian-vector product gives a column of every Hessian.
    """
    gradient, hessian_times = jax.linearize(jax.grad(function), x)

    def column(axis: Array) -> Array:
        return hessian_times(jnp.broadcast_to(axis, x.shape))

    hessian = jax.vmap(column, out_axes=1)(jnp.eye(x.shape[1]))
    return gradient, -(hessian + hessian.mT) / 2
