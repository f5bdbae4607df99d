"""EM's objective, with its gradient and curvature in the shared sites.

The objective is the log evidence, or a lower bound on it, plus the log prior of the shared sites in
unconstrained space. Its derivatives hold the variational state fixed. Where EM has converged in
that state, the gradient is also that of the objective with the state maximised out.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from mtl_ppl.core.analysis import FreeSite, analyse, flatten, unflatten
from mtl_ppl.core.blocks import Blocks
from mtl_ppl.core.e_step import EStepResult, Factorisation, ObservedData, VariationalState, expect
from mtl_ppl.core.joint import Evaluation, Joint, Shared
from mtl_ppl.data.columns import Floats
from mtl_ppl.optimize.curvature import Gradient, curvature_root, shortened
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.runtime.marks import gradient_over_all
from mtl_ppl.support.types import Values


class Objective(NamedTuple):
    """The settings that define the objective. They are hashable, so compiled code can take them."""

    hyperprior: bool  # whether the shared sites' prior counts
    bound: str  # on a logistic likelihood

    def evaluate(
        self,
        joint: Joint,
        evaluation: Evaluation,
        observed: ObservedData,
        state: VariationalState | Factorisation,
        hold_responsibilities: bool = False,
    ) -> tuple[Array, EStepResult]:
        """Return the objective at these shared sites, and the E-step that gave it.

        A caller that has already factorised the variational state may pass that in its place.
        """
        shared = evaluation.shared
        expected = e_step(joint, shared, observed, state, self.bound, hold_responsibilities)
        if not self.hyperprior:
            return expected.log_evidence, expected
        # The evidence already includes the prior of the sites that it integrates out.
        log_prior = evaluation.log_prior(without=analyse(joint).names("integrated"))
        return expected.log_evidence + log_prior, expected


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


@partial(jit, static_argnames="sites")
def to_point(sites: tuple[FreeSite, ...], joint: Joint, values: Values) -> Array:
    """Return these sites as one unconstrained vector. A value outside its support becomes zero."""
    point = flatten(joint.evaluate(values).unconstrained, sites)
    return jnp.where(jnp.isfinite(point), point, 0.0)


@partial(jit, static_argnames="sites")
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
    hold_responsibilities: bool,
) -> Callable[[Floats], Floats]:
    """Return the gradient as a function of these sites' vector. Other sites keep their `values`."""
    static = Objective(hyperprior, bound), sites
    on_device = blocks.sweep.hold_marked(state.marked)
    return partial(blocks.run, _gradient, static, values, on_device, hold_responsibilities)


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
    hold_responsibilities: bool,
    point: Array,
) -> Array:
    objective, sites = static

    def value_at(point: Array) -> Array:
        evaluation = joint.evaluate(values, unflatten(point, sites))
        value, _ = objective.evaluate(joint, evaluation, observed, state, hold_responsibilities)
        return value

    return gradient_over_all(value_at, point)
