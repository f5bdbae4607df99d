"""The joint density at a point, with what a Newton step from it needs. This is the compiled part.

Tasks whose prior ties them together form one group, and otherwise each task is a group. A group
has one row of coordinates, one height and one step.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Float

from mtl_ppl.core.analysis import FreeSite, analyse
from mtl_ppl.core.draws import pick
from mtl_ppl.core.e_step import ObservedData, SufficientStats, potential_of
from mtl_ppl.core.joint import Joint, Shared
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
from mtl_ppl.priors.base import Values
from mtl_ppl.support.limits import require_memory

# The standard deviation of every coordinate under the prior that gives a start.
_WIDE = 3.0
_HESSIAN_COPIES = 12


@jax.tree_util.register_static
@dataclass(frozen=True)
class ModeShape:
    """What is known of the tasks' density before any number is."""

    groups: int
    width: int  # of a group's coordinates
    one_peak: bool  # the prior is normal or Laplace


def mode_shape_of(joint: Joint) -> ModeShape:
    return _mode_shape.eval_shape(joint)


@jax.jit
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
    distributions = [
        getattr(getattr(f, "sources", None), "distribution", None)
        for f in families
        if not f.traits.exact
    ]
    return ModeShape(
        groups, width, all(type(distribution) is dist.Laplace for distribution in distributions)
    )


class ModeProblem(NamedTuple):
    """All that stays the same while a mode is sought."""

    joint: Joint
    held: Values
    observed: ObservedData
    choice: Assignment


class Smoothing(NamedTuple):
    """Ways to make the density easier, which lead to a start."""

    wide: bool = False  # a wide normal prior stands in for the tasks' own
    blur: float = 0.0  # the likelihood is averaged over coefficients of this variance


class ModeEstimate(NamedTuple):
    """The model at the point, in standard units but for `reported` and `local`."""

    coef: Any
    local: Values
    common: Any
    means: Any  # per component
    params: Any
    values: Values
    reported: Values
    sufficient_stats: SufficientStats


class NewtonState(NamedTuple):
    heights: Float[Any, " groups"]
    base: Any  # what the log density has besides
    sizes: Float[Any, " groups"]  # of the terms that were added up, which decides the rounding
    step: Proposal | Quadratic
    slope: Any  # in the shared coordinates, less their penalty's
    rates: Any  # of those
    found: ModeEstimate


@partial(jax.jit, static_argnames="sites")
def newton_state(
    sites: tuple[FreeSite, ...],
    mode_problem: ModeProblem,
    smoothing: Smoothing,
    point: Array,
    x: Array,
) -> NewtonState:
    """Describe the density at these coordinates of the shared sites and of the groups."""
    (joint, held, observed, choice), groups = mode_problem, len(x)

    def by_group(values: Array) -> Array:
        return values.reshape(groups, -1).sum(axis=1)

    def tasks_at(values: Values, x: Array) -> TaskPoint:
        own = x.reshape(joint.num_tasks, x.size // joint.num_tasks)
        tasks = TaskPoint.at(joint, values, choice, own)
        if analyse(joint).exact:
            return tasks
        smooth = jnp.where(smoothing.wide, -((own / _WIDE) ** 2).sum(axis=1) / 2, tasks.smooth)
        return tasks._replace(smooth=smooth, rates=jnp.where(smoothing.wide, 0.0, tasks.rates))

    def model(point: Array) -> tuple[Any, Any]:
        at = SharedPoint.at(joint, held, sites, point)
        tasks = tasks_at(at.evaluation.values, x)
        (_, common, _), _, values, _, reported, *_ = at.evaluation
        others = values, reported, at.smooth, at.rates, tasks
        return (tasks.coef, common, at.smooth + tasks.smooth.sum()), others

    _, pull_back, (values, reported, smooth, rates, tasks) = jax.vjp(model, point, has_aux=True)
    shared = joint.trace(values).shared
    rows = _Rows.at(joint, shared, observed, tasks.coef, smoothing.blur)
    (slope,) = pull_back((*rows.slopes(tasks.coef, shared.common), jnp.ones(())))

    def near(x: Array) -> Array:
        tasks = tasks_at(values, x)
        return rows.potential.gain(tasks.coef, shared.common).sum() + tasks.smooth.sum()

    mixture = with_known_atoms(shared.mixture, choice.vacant)
    step: Proposal | Quadratic
    if analyse(joint).exact:
        at = EStepInputs(rows.potential, shared.common)
        target, promise = _gaussian_step(mixture, choice, at, tasks.coef, x)
        step = Proposal(target.reshape(x.shape), by_group(promise))
    else:
        step = Quadratic(*_derivatives(near, x), tasks.rates.reshape(x.shape))

    log_prior = by_group(tasks.smooth) - (tasks.rates.reshape(x.shape) * jnp.abs(x)).sum(axis=1)
    local = tasks.local | joint.likelihood.local(shared.params, rows.local_stats, None)
    means = None
    if analyse(joint).learns_average:
        means = mixture.join([family.mean for family in shared.mixture.families])
    sufficient_stats = SufficientStats(
        *stacked((rows.potential.gram.tasks, 0 * rows.fits, rows.local_stats)), None, None
    )
    described = shared.common, means, shared.params, values, reported
    return NewtonState(
        by_group(rows.fits) + log_prior,
        rows.constant + smooth - rates @ jnp.abs(point),
        by_group(jnp.abs(rows.fits) + 1) + jnp.abs(log_prior),
        step,
        slope,
        rates,
        ModeEstimate(tasks.coef, local, *described, sufficient_stats),
    )


class _Rows(NamedTuple):
    """The log-likelihood at some coefficients, and the potential that touches it there."""

    fits: Float[Array, " tasks"]
    constant: Array
    local_stats: Array
    potential: Potential

    @classmethod
    def at(
        cls, joint: Joint, shared: Shared, observed: ObservedData, coef: Array, blur: float
    ) -> "_Rows":
        (K, F), (_, common, params), likelihood = coef.shape, shared, joint.likelihood
        fits, constant, sites = jnp.zeros(K), jnp.zeros(()), None
        local_stats = jnp.zeros((K, likelihood.local_stats_size))
        local_stats = local_stats if observed.local_stats is None else observed.local_stats[0]
        if observed.gram is not None:
            earlier = component(potential_of(joint, observed.gram, params))
            fits, constant = earlier.gain(coef, common), earlier.log_at_zero(common)
        if (rows := observed.rows) is not None:
            moments = Moments(coef, blur * jnp.eye(F)[None], common)
            new = likelihood.expect(rows, params, moments, "quadrature", local_stats)
            assert new.sites is not None
            sites = stacked(gram_of_sites(rows, new.sites, K, F))
            fits, local_stats = fits + new.values, local_stats + new.local_stats
        potential = potential_of(joint, observed.with_sites(sites), params)
        return cls(fits, constant, local_stats, component(potential))

    def slopes(self, coef: Array, common: Array) -> tuple[Array, Array]:
        def total(coef: Array, common: Array) -> Array:
            return self.potential.log_at_zero(common) + self.potential.gain(coef, common).sum()

        return jax.grad(total, (0, 1))(coef, common)


def _gaussian_step(
    mixture: FamilyMixture, choice: Assignment, at: EStepInputs, coef: Array, x: Array
) -> tuple[Array, Array]:
    """Return each task's coordinates at its posterior mean, which is its mode, and the gain."""
    x = x.reshape(len(coef), x.size // len(coef))

    def solve(family: Structure) -> tuple[Array, Array]:
        mean, target = family.mode(at)
        return mean, jnp.pad(target, ((0, 0), (0, x.shape[1] - target.shape[1])))

    mean, target = (pick(choice.chosen, each) for each in mixture.join(mixture.map(solve)))
    moved = mean - coef
    bent = at.potential.scale * (moved * transform(at.potential.gram.tasks.square, moved)).sum(1)
    return target, (((target - x) ** 2).sum(axis=1) + jnp.abs(bent)) / 2


def _derivatives(function: Any, x: Array) -> tuple[Array, Array]:
    """Return each group's gradient and curvature. No group's terms depend on another's row."""
    gradient, change = jax.linearize(jax.grad(function), x)
    hessian = jax.vmap(lambda axis: change(jnp.broadcast_to(axis, x.shape)), out_axes=1)(
        jnp.eye(x.shape[1])
    )
    return gradient, -(hessian + hessian.mT) / 2
