"""Start EM from an earlier fit's shared sites, with the tasks' variational state fitted to them."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from mtl_ppl.core.analysis import outline_of
from mtl_ppl.core.e_step import Observed, State
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.linear_block import widths_at
from mtl_ppl.engines.em import objective as flat
from mtl_ppl.engines.em.adapt import step_at
from mtl_ppl.engines.em.run import Climber, Point, Settings
from mtl_ppl.engines.em.step import Iterated
from mtl_ppl.optimize.fixed_point import Step
from mtl_ppl.posteriors.base import Posterior
from mtl_ppl.priors.base import Values
from mtl_ppl.runtime.marks import PerTask
from mtl_ppl.support.messages import listing

_MOST_STEPS = 50


def matched(joint: Joint, earlier: Posterior) -> Joint:
    """Return the joint, as large as the earlier fit's had grown, or say why it cannot go on."""
    if joint.terms.names != earlier.joint.terms.names:
        raise ValueError(
            f"init has the terms {listing(earlier.joint.terms.names)}, but these tasks have "
            f"{listing(joint.terms.names)}."
        )
    if not joint.prior._is_custom and repr(joint.prior) == repr(earlier.joint.prior):
        joint = replace(joint, prior=earlier.joint.prior)
    own, theirs = ({s[:2] for s in one.free} for one in (outline_of(joint), earlier.outline))
    if own != theirs:
        raise ValueError(
            "init must be a fit of the same model, but it differs in the sites "
            f"{listing(sorted({name for name, _ in own ^ theirs}))}."
        )
    return joint


def resumed(climber: Climber, settings: Settings, values: Values, state: State) -> Point:
    """Return the point with these values, given a first state that has no shares."""
    plan, blocks = climber.plan, climber.blocks
    kinked = tuple(site.name for site in plan.solved if site.kinked and plan.hyperprior)

    def step_from(both: tuple[tuple[()], State]) -> Step:
        return blocks.run(_settle, (settings.bound, kinked), values, both[1].marked)

    def settled(state: State) -> tuple[State, Any]:
        ascent = climber.ascend(step_from, ((), state), _MOST_STEPS, climber.tolerance(settings))
        return ascent.state[1], ascent.step.extras

    state, (shares, widths) = settled(state)
    if len(shares) > 1:
        # The rows' total is weighed by the shares, so it takes a step to follow them.
        state = settled(step_from(((), state._replace(shares=shares))).proposal[1])[0]
    searched = flat.to_point(plan.searched, climber.joint, values) if plan.searched else []
    own = {name: values[name] for name in plan.by_prior + plan.by_likelihood}
    return Point(np.asarray(searched), Iterated(own, widths), state)


def _settle(
    settings: tuple[str, tuple[str, ...]],
    joint: Joint,
    observed: Observed,
    values: Values,
    state: State,
) -> Step:
    (bound, kinked), evaluation = settings, joint.evaluate(values)
    step = step_at(bound, joint, evaluation.shared, observed, state)
    extras = PerTask(jnp.exp(step.extras)), widths_at(evaluation, kinked)
    return step._replace(proposal=((), step.proposal[1].marked), extras=extras)
