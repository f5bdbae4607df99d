"""The compiled parts of EM: one iteration, and the posterior at the end."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from mtl_ppl.data.layout import Rows
from mtl_ppl.families.gaussian import Absorbed
from mtl_ppl.inference.ascent import ROUNDING, Step
from mtl_ppl.inference.flat import flatten, unflatten
from mtl_ppl.joint import FreeSite, Joint, Shared
from mtl_ppl.kernels.linalg import covariance_root
from mtl_ppl.kernels.potential import Gram
from mtl_ppl.posteriors.gaussian import Beliefs
from mtl_ppl.prior import Values


class Plan(NamedTuple):
    """Which update each free site gets."""

    hyperprior: bool
    bound: str
    solved: tuple[FreeSite, ...]  # linear with a normal prior: generalised least squares
    by_prior: tuple[str, ...]  # the prior's M-step
    by_likelihood: tuple[str, ...]  # the likelihood's M-step
    searched: tuple[FreeSite, ...]  # no closed form: gradient steps, outside the iteration


class Extras(NamedTuple):
    values: Values
    log_evidence: Array


class _LinearBlock(NamedTuple):
    """The objective as a quadratic in some linear sites, with the coefficients integrated out."""

    gradient: Array
    root: Array  # of the inverse curvature
    jacobian: Array  # of γ in those sites

    @classmethod
    def at(
        cls,
        joint: Joint,
        values: Values,
        sites: tuple[FreeSite, ...],
        point: Array,
        absorbed: Absorbed,
        hyperprior: bool,
    ) -> "_LinearBlock":
        def log_prior(point: Array) -> tuple[Array, Array]:
            evaluation = joint.evaluate(values, unflatten(point, sites))
            return evaluation.log_prior if hyperprior else jnp.zeros(()), evaluation.shared.linear

        first_order = jax.grad(log_prior, has_aux=True)
        (hessian, jacobian), (slope, linear) = jax.jacfwd(
            lambda point: (first_order(point),) * 2, has_aux=True
        )(point)
        marginal = absorbed.marginal()
        precision, shift = marginal[:, :-1], marginal[:, -1]
        gradient = slope + jacobian.T @ (shift - precision @ linear)
        return cls(gradient, covariance_root(jacobian.T @ precision @ jacobian - hessian), jacobian)


def _absorb(joint: Joint, values: Values, gram: Gram) -> Absorbed:
    family, _, params = joint.evaluate(values).shared
    return family.absorb(joint.likelihood.potential(gram, params))


@partial(jax.jit, static_argnames="plan")
def iterate(plan: Plan, joint: Joint, values: Values, gram: Gram, rows: Rows) -> Step:
    """Return the objective at these values and sites, and the next values and sites.

    An exact likelihood does not read `rows`, and is given None.
    """
    likelihood, hyperprior = joint.likelihood, plan.hyperprior
    absorbed = _absorb(joint, values, gram)
    if plan.solved:
        origin = flatten({}, plan.solved)
        block = _LinearBlock.at(joint, values, plan.solved, origin, absorbed, hyperprior)
        values = values | unflatten(block.root @ (block.root.T @ block.gradient), plan.solved)

    current = joint.evaluate(values)
    family, common, params = current.shared
    posterior = absorbed.posterior(family, common)
    expected, gram = likelihood.expect(rows, gram, params, posterior.moments, plan.bound)
    log_evidence = expected - posterior.divergence
    objective = log_evidence + current.log_prior if hyperprior else log_evidence

    update: Values = {}
    if plan.by_likelihood:
        update |= likelihood.m_step(gram, params, posterior.moments, hyperprior)
    if plan.by_prior:
        potential = likelihood.potential(gram, joint.evaluate(values | update).shared.params)
        own = {name: values[name] for name in plan.by_prior}
        update |= joint.prior.m_step(joint.space(common), own, posterior, potential, hyperprior)

    _, scale, constant = absorbed.potential
    rounding = ROUNDING * (scale * gram.total[-1, -1] + jnp.abs(constant) + gram.count)
    proposal = update, None if likelihood.exact else gram
    return Step(objective, rounding, proposal, Extras(values, log_evidence))


@partial(jax.jit, static_argnames="hyperprior")
def conclude(
    hyperprior: bool, joint: Joint, values: Values, gram: Gram
) -> tuple[Shared, Array, Values, Beliefs]:
    """Return the shared estimate, the root of γ's covariance, what is reported, and the tasks."""
    evaluation, absorbed = joint.evaluate(values), _absorb(joint, values, gram)
    root = jnp.zeros((len(evaluation.shared.linear), 0))
    if sites := tuple(site for site in joint.outline().free if site.linear):
        point = flatten(evaluation.unconstrained, sites)
        block = _LinearBlock.at(joint, values, sites, point, absorbed, hyperprior)
        root = block.jacobian @ block.root
    return (
        evaluation.shared,
        root,
        evaluation.reported,
        Beliefs.of(absorbed, evaluation.shared, root),
    )
