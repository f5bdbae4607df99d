"""Start EM from an earlier fit's shared sites, with the tasks' variational state fitted to them."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from mtl_ppl.core.analysis import analyse
from mtl_ppl.core.e_step import ObservedData, VariationalState
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.linear_block import widths_at
from mtl_ppl.engines.em.adapt import step_at
from mtl_ppl.engines.em.plan import learned_mean_scales
from mtl_ppl.engines.em.run import EMPoint, EMRunner, EMSettings
from mtl_ppl.engines.em.starts import searched_start
from mtl_ppl.engines.em.step import Iterated, iterate
from mtl_ppl.optimize.fixed_point import Ascent, SplitState, Step
from mtl_ppl.posteriors.base import GramPosterior
from mtl_ppl.runtime.marks import PerTask
from mtl_ppl.support.messages import listing
from mtl_ppl.support.types import Values

_MOST_STEPS = 50
_LEAST_SHARE = 1e-100


def matched(joint: Joint, earlier: GramPosterior) -> Joint:
    """Return the joint, as large as the earlier fit's had grown, or say why it cannot go on."""
    if joint.terms.names != earlier.joint.terms.names:
        raise ValueError(
            f"init has the terms {listing(earlier.joint.terms.names)}, but these tasks have "
            f"{listing(joint.terms.names)}."
        )
    before = analyse(earlier.joint)
    theirs = {(site.name, site.shape) for site in before.free}
    if not theirs.issuperset((site.name, site.shape) for site in analyse(joint).sites("sticks")):
        sizes = tuple((site.name, site.shape[0] + 1) for site in before.sites("sticks"))
        joint = replace(joint, truncations=sizes)
    own = {(site.name, site.shape) for site in analyse(joint).free}
    # A mean has a learned scale only while the rows are few.
    optional = {(p.name, ()) for one in (joint, earlier.joint) for p in learned_mean_scales(one)}
    if differing := (own ^ theirs) - optional:
        raise ValueError(
            "init must be a fit of the same model, but it differs in the sites "
            f"{listing(sorted({name for name, _ in differing}))}."
        )
    return joint


def resumed(
    runner: EMRunner, settings: EMSettings, values: Values, state: VariationalState
) -> EMPoint:
    """Return the point with these values, given a first state that has no responsibilities."""
    plan, blocks = runner.plan, runner.blocks
    kinked = tuple(site.name for site in plan.solved if site.kinked and plan.hyperprior)

    def step_from(both: SplitState) -> Step:
        return blocks.run(_refit, (settings.bound, kinked), values, both.variational.marked)

    def converge(state: VariationalState) -> Ascent:
        return runner.ascend(step_from, ((), state), _MOST_STEPS, runner.tolerance(settings))

    ascent = converge(state)
    state, (responsibilities, widths) = ascent.state.variational, ascent.step.extras
    if len(responsibilities) > 1:
        # The rows' total is weighed by the responsibilities, so it takes a step to follow them.
        step = step_from(SplitState((), state._replace(responsibilities=responsibilities)))
        state = converge(step.proposal.variational).state.variational
    searched = searched_start(plan.searched, runner.joint, values, None)
    own = {name: values[name] for name in plan.by_prior + plan.by_likelihood}
    point = EMPoint(searched, Iterated(own, widths), state)
    if plan.objective.is_restricted and jax.tree.leaves((widths, state)):
        return _settled(runner, settings, point)
    return point


def _settled(runner: EMRunner, settings: EMSettings, point: EMPoint) -> EMPoint:
    """Fit the widths and the variational state again, averaging over the linear block.

    A component that the earlier fit left empty may hold tasks at its mean's estimate, and would
    then keep them. So each is also tried empty, from the smallest up.
    """
    own, searched = point.iterated.values, point.searched.point if runner.plan.searched else None

    def step_from(both: SplitState, hold: bool = False) -> Step:
        given = Iterated(own, both.shared), both.variational.marked, searched
        step = runner.blocks.run(iterate, runner.plan, runner.held, hold, *given)
        proposal = step.proposal
        return step._replace(proposal=SplitState(proposal.shared.widths, proposal.variational))

    def converge(start: SplitState) -> Ascent:
        return runner.ascend(
            step_from, (start.shared, start.variational), _MOST_STEPS, runner.tolerance(settings)
        )

    best = converge(SplitState(point.iterated.widths, point.state))
    if (first := point.state.responsibilities) is not None and not runner.analysis.has_atoms:
        for emptied in np.argsort(runner.problem.processes.sum(np.sum(first, axis=1)))[:-1]:
            shares = np.array(best.step.extras.responsibilities) + _LEAST_SHARE
            shares[emptied] = 0.0
            state = best.state.variational._replace(responsibilities=shares / shares.sum(axis=0))
            trial = converge(step_from(best.state._replace(variational=state), hold=True).proposal)
            best = max(best, trial, key=lambda ascent: ascent.history[-1])
    return point._replace(iterated=Iterated(own, best.state.shared), state=best.state.variational)


def _refit(
    settings: tuple[str, tuple[str, ...]],
    joint: Joint,
    observed: ObservedData,
    values: Values,
    state: VariationalState,
) -> Step:
    (bound, kinked), evaluation = settings, joint.evaluate(values)
    step = step_at(bound, joint, evaluation.shared, observed, state)
    extras = PerTask(jnp.exp(step.extras)), widths_at(evaluation, kinked)
    return step._replace(proposal=SplitState((), step.proposal.variational.marked), extras=extras)
