"""EM's objective, with its gradient and curvature in the shared sites.

The objective is the log evidence, or a lower bound on it, plus the log prior of the shared sites in
unconstrained space. It is restricted, as in REML: the linear block is integrated out of it. Only
plain maximum likelihood maximises over the block instead, and even that integrates out the random
effects in it.

Its derivatives hold the variational state fixed. Where EM has converged in that state, the gradient
is also that of the objective with the state maximised out.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from mtl_ppl.core.analysis import FreeSite, analyse, coordinates_where, flatten, unflatten
from mtl_ppl.core.block_posterior import (
    BlockPosterior,
    averaging,
    uncertainty_of,
    with_shared_misfit,
)
from mtl_ppl.core.blocks import Blocks
from mtl_ppl.core.e_step import EStepResult, Factorisation, ObservedData, VariationalState, expect
from mtl_ppl.core.joint import Evaluation, Joint
from mtl_ppl.core.linear_block import Linearised, log_prior_bound
from mtl_ppl.core.traced import Shared
from mtl_ppl.data.columns import Floats
from mtl_ppl.optimize.curvature import Gradient, curvature_root, shortened
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.runtime.marks import gradient_over_all
from mtl_ppl.support.types import Values


class Solved(NamedTuple):
    """The objective at some shared sites, once the linear block has been solved for."""

    objective: Array
    values: Values  # of all the shared sites
    evaluation: Evaluation
    factorisation: Factorisation
    expected: EStepResult
    at_zero: Linearised | None = None  # these two are given if the block is integrated out
    block: BlockPosterior | None = None


class Objective(NamedTuple):
    """The settings that define the objective. They are hashable, so compiled code can take them."""

    hyperprior: bool  # whether the shared sites' prior counts
    bound: str  # on a logistic likelihood
    reml: bool = False  # whether the linear block is integrated out even with no prior

    @property
    def is_restricted(self) -> bool:
        return self.hyperprior or self.reml

    def solve(
        self,
        sites: tuple[FreeSite, ...],
        joint: Joint,
        evaluate: Callable[[Values], Evaluation],
        values: Values,
        observed: ObservedData,
        state: VariationalState,
        hold_responsibilities: bool = False,
    ) -> Solved:
        """Return the objective with these linear sites integrated out, or under ML at their best.

        `values` has the other sites, and the widths of any Laplace ones among these, each under
        its `widths_name`. `evaluate` gives the model at those values and the solution.
        """
        factorisation = Factorisation.of(joint, joint.shared_at(values), observed, state)
        kinked = [site.name for site in sites if site.kinked and self.hyperprior]
        widths = {name: values[widths_name(name)] for name in kinked}
        block, of_prior = None, widths if self.hyperprior else None
        if sites:
            at_zero = Linearised.at(joint, values, sites, flatten({}, sites), of_prior)
            is_effect = coordinates_where(sites, lambda site: site.effect)
            if self.is_restricted:
                block = BlockPosterior.of(at_zero, factorisation, flat=not self.hyperprior)
            elif is_effect.any():
                block = BlockPosterior.of_effects(at_zero, factorisation, is_effect)
            if block is not None:
                factorisation = averaging(factorisation, uncertainty_of(at_zero, block.cov))
                solution = block.mean
            else:
                solution = at_zero.solve(factorisation)
            values = values | unflatten(solution, sites)

        evaluation = evaluate(values)
        objective, expected = self.evaluate(
            joint, evaluation, observed, factorisation, hold_responsibilities
        )
        if block is None:
            return Solved(objective, values, evaluation, factorisation, expected)
        expected = with_shared_misfit(expected, observed, factorisation)
        objective = expected.log_evidence + block.entropy()
        objective += log_prior_bound(joint, evaluation, of_prior) - block.prior_share(at_zero) / 2
        return Solved(objective, values, evaluation, factorisation, expected, at_zero, block)

    def given(
        self,
        sites: tuple[FreeSite, ...],
        joint: Joint,
        evaluate: Callable[[Values], Evaluation],
        values: Values,
        observed: ObservedData,
        state: VariationalState,
        hold_responsibilities: bool = False,
    ) -> Array:
        """Return the objective where `evaluate` puts these sites, and the rest keep their `values`.

        If it is restricted, the sites of the linear block that are not among them are integrated
        out. This is the function to differentiate.
        """
        evaluation = evaluate(values)
        others = tuple(site for site in analyse(joint).sites("solvable") if site not in sites)
        if not (others and (self.is_restricted or any(site.effect for site in others))):
            return self.evaluate(joint, evaluation, observed, state, hold_responsibilities)[0]
        values = values | evaluation.values
        return self.solve(
            others, joint, evaluate, values, observed, state, hold_responsibilities
        ).objective

    def evaluate(
        self,
        joint: Joint,
        evaluation: Evaluation,
        observed: ObservedData,
        state: VariationalState | Factorisation,
        hold_responsibilities: bool = False,
    ) -> tuple[Array, EStepResult]:
        """Return the objective at a value of every site, linear ones too, and its E-step.

        A caller that has already factorised the variational state may pass that in its place.
        """
        shared = evaluation.shared
        expected = e_step(joint, shared, observed, state, self.bound, hold_responsibilities)
        if not self.hyperprior:
            return expected.log_evidence, expected
        # The evidence already includes the prior of the sites that it integrates out.
        log_prior = evaluation.log_prior(without=analyse(joint).names("integrated"))
        return expected.log_evidence + log_prior, expected


def widths_name(site: str) -> str:
    """Return the key, among EM's values, of the widths in a Laplace site's `log_prior_bound`."""
    return f"widths of {site}"


def e_step(
    joint: Joint,
    shared: Shared,
    observed: ObservedData,
    state: VariationalState | Factorisation,
    bound: str,
    hold_responsibilities: bool = False,
) -> EStepResult:
    """Return the tasks' posteriors and the log evidence, which is the objective less the prior."""
    if not isinstance(state, Factorisation):
        state = Factorisation.of(joint, shared, observed, state)
    return expect(joint, shared, observed, state, bound, hold_responsibilities)


@partial(jit, static_argnames="sites", optimise=False)
def to_point(sites: tuple[FreeSite, ...], joint: Joint, values: Values) -> Array:
    """Return these sites as one unconstrained vector. A value outside its support becomes zero."""
    point = flatten(joint.evaluate(values).unconstrained, sites)
    return jnp.where(jnp.isfinite(point), point, 0.0)


@partial(jit, static_argnames="sites", optimise=False)
def to_values(sites: tuple[FreeSite, ...], joint: Joint, point: Array) -> Values:
    """Return the constrained values of these sites. This is the inverse of `to_point`."""
    values = joint.evaluate({}, unflatten(point, sites)).values
    return {site.name: values[site.name] for site in sites}


def gradient(
    sites: tuple[FreeSite, ...],
    hyperprior: bool,
    bound: str,
    blocks: Blocks,
    values: Values,
    state: VariationalState,
    reml: bool = False,
) -> Callable[[Floats], Floats]:
    """Return the gradient of `Objective.given` as a function of these sites' vector.

    `values` are those that an iteration of EM reported.
    """
    static = Objective(hyperprior, bound, reml), sites
    on_device = blocks.sweep.hold_marked(state.marked)
    return partial(blocks.run, _gradient, static, values, on_device)


def standard_axes(gradient: Gradient, point: Floats, max_drop: float) -> Floats:
    """Return axes, as columns, along which the objective is about a standard normal's log density.

    They are shortened where one unit along them would lower the objective by over `max_drop` nats.
    """
    return shortened(gradient, point, curvature_root(gradient, point), max_drop)


def _gradient(
    static: tuple[Objective, tuple[FreeSite, ...]],
    joint: Joint,
    observed: ObservedData,
    values: Values,
    state: VariationalState,
    point: Array,
) -> Array:
    objective, sites = static

    def value_at(point: Array) -> Array:
        evaluate = partial(joint.evaluate, unconstrained=unflatten(point, sites))
        return objective.given(sites, joint, evaluate, values, observed, state)

    return gradient_over_all(value_at, point)
