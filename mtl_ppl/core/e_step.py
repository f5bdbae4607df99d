"""The E-step: a blend of families meets the rows, component by component.

Fitting, adapting, predicting new tasks and drawing are all this one step. They differ in what is
observed, and in whether the linear quantities move.
"""

from itertools import repeat
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from mtl_ppl.core.analysis import outline_of
from mtl_ppl.core.joint import Joint, Shared
from mtl_ppl.data.layout import Rows
from mtl_ppl.families.base import Situation, TaskPosterior
from mtl_ppl.families.expansion import Part
from mtl_ppl.families.mixture import component, over
from mtl_ppl.families.sources import Setting
from mtl_ppl.kernels.potential import Gram, Moments, Potential, TaskGram
from mtl_ppl.kernels.rows import gram_of_sites
from mtl_ppl.priors.base import Parts
from mtl_ppl.runtime.marks import PerTask, over_all


class Observed(NamedTuple):
    """What is known of the tasks. Arrays lead with an axis of components, which broadcasts."""

    gram: Gram | None  # of rows that are not read again
    rows: Rows | None = None  # of an inexact likelihood
    level: Any = None  # the log-likelihood of the rows in `gram`, less their potential's gain
    tally: Any = None  # of those rows
    kept: Any = None  # per block, what `settle` left
    present: Any = None  # 0 for each task that only fills up those in hand

    def total(self, values: Float[Array, "components tasks"]) -> Array:
        """Add up over the components and all the tasks."""
        return over_all((values if self.present is None else self.present * values).sum())

    def with_sites(self, sites: Gram | None) -> Gram:
        """Return the Gram form of all the rows, given that of the sites of `rows`."""
        grams = [gram for gram in (self.gram, sites) if gram is not None]
        return jax.tree.map(lambda first, *rest: sum(rest, first), *grams)


class State(NamedTuple):
    """The variational parameters."""

    shares: Float[Any, "components tasks"] | None  # only while a mixture is being fitted
    gram: Gram | None  # of the rows' sites, per component
    families: Any  # per block, or None if none has any

    @property
    def marked(self) -> Any:
        """The state with its arrays per task marked, for a `Sweep`."""
        return State(PerTask(self.shares), self.gram and self.gram.marked, PerTask(self.families))


class Memory(NamedTuple):
    """All that a fit keeps of the tasks' rows. Tasks are the second axis."""

    tasks: TaskGram
    level: Any
    tally: Any
    kept: Any
    families: Any

    def observed(self, rows: Rows | None = None) -> Observed:
        width = sum(part.shape[-1] for part in self.tasks)
        total, count = 0 * self.level[:1, :1, None], 0 * self.level[:1, 0]
        gram = Gram(self.tasks, total.repeat(width, 1).repeat(width, 2), count)
        return Observed(gram, rows, self.level, self.tally, self.kept)


@jax.jit
def _first_families(joint: Joint) -> list[Any]:
    return joint.shared_at({}).blend.map(lambda family: family.start(joint.num_tasks))


def first_state(joint: Joint, shares: Any, gram: Gram | None) -> State:
    """Return a start, given the Gram form of the rows' first sites if they have any."""
    outline = outline_of(joint)
    if gram is not None:
        gram = gram._replace(total=gram.total / outline.components)
        gram = jax.tree.map(lambda x: np.broadcast_to(x, (outline.components, *np.shape(x))), gram)
    return State(shares, gram, None if outline.exact else _first_families(joint))


class Absorption(NamedTuple):
    """The part of the E-step that holds for any values of the linear quantities."""

    potential: Potential
    settings: list[Setting]
    absorbed: list[Any]
    shares: Array | None

    @classmethod
    def of(cls, joint: Joint, shared: Shared, observed: Observed, state: State) -> "Absorption":
        absorption = cls.pending(joint, shared, observed, state)
        blocks = zip(shared.blend.families, absorption.situations(shared), strict=True)
        absorbed = [
            over(lambda family, at: family.absorb(at), *own, compact=True) for own in blocks
        ]
        return absorption._replace(absorbed=absorbed)

    @classmethod
    def pending(
        cls, joint: Joint, shared: Shared, observed: Observed, state: State
    ) -> "Absorption":
        """Return one that gives the situations, but has absorbed nothing."""
        blend, shares = shared.blend, state.shares
        if shares is not None:
            # An extrapolated step may have left the simplex.
            shares = jnp.maximum(shares, 0.0) + 1e-300
            shares /= shares.sum(axis=0)
        gram = observed.with_sites(state.gram)
        nothing = [None] * len(blend.families)
        per_block = state.families or nothing, blend.split(shares), observed.kept or nothing
        settings = list(map(Setting, *per_block, repeat(observed.present)))
        return cls(potential_of(joint, gram, shared.params), settings, [], shares)

    def situations(self, shared: Shared) -> list[Situation]:
        potentials = shared.blend.split(self.potential)
        return [
            Situation(p, shared.common[None], s)
            for p, s in zip(potentials, self.settings, strict=True)
        ]

    def map(self, shared: Shared, function: Any, *per_block: Any) -> list[Any]:
        """Call `function(family, absorbed, situation, ...)` for each component."""
        return shared.blend.map(function, self.absorbed, self.situations(shared), *per_block)


def potential_of(joint: Joint, gram: Gram, params: Any) -> Potential:
    """Return the potential of each component's Gram form."""
    _, *constants = joint.likelihood.potential(component(gram), params)
    return Potential(gram, *(jnp.asarray(value)[None] for value in constants))


class Expected(NamedTuple):
    """The outcome of the E-step."""

    posteriors: list[TaskPosterior]  # per block
    moments: Moments
    log_shares: Float[Array, "components tasks"]
    log_evidence: Array
    log_likelihood: Array  # its expectation, in all
    fits: Float[Array, "components tasks"]  # the same, but for a constant
    tally: Float[Array, "components tasks statistics"]
    sites: Any  # of the rows


def expect(
    joint: Joint,
    shared: Shared,
    observed: Observed,
    absorption: Absorption,
    bound: str,
    hold_shares: Any = False,
) -> Expected:
    """Return the tasks' posteriors and the evidence, or its bound."""
    (blend, common, params), likelihood = shared, joint.likelihood
    posteriors = absorption.map(shared, lambda family, *given: family.posterior(*given))
    moments, divergence = blend.join([(p.moments, p.divergence) for p in posteriors])

    fits, constant, sites, tally = jnp.zeros_like(divergence), jnp.zeros(()), None, observed.tally
    if tally is None:
        tally = jnp.zeros((1, joint.num_tasks, likelihood.tally_size))
    if observed.gram is not None:
        potential = potential_of(joint, observed.gram, params)
        fits += over(Potential.expected_gain, potential, moments)
        constant = component(potential).log_at_zero(common)
    if observed.level is not None:
        fits += observed.level
    if (rows := observed.rows) is not None:
        new = over(lambda m, t: likelihood.expect(rows, params, m, bound, t), moments, tally)
        fits, sites, tally = fits + new.values, new.sites, tally + new.tally

    log_odds = blend.log_weights + fits - divergence
    log_shares = jax.nn.log_softmax(log_odds, axis=0) if blend.size > 1 else 0 * log_odds
    if absorption.shares is not None:
        log_shares = jnp.where(hold_shares, jnp.log(absorption.shares), log_shares)
    shares = jnp.exp(log_shares) if blend.size > 1 else 1.0
    # A component of no weight has log odds of minus infinity, and no share.
    gains = jnp.where(shares > 0, log_odds - log_shares, 0.0)
    log_evidence = constant + observed.total(shares * gains)
    log_evidence -= blend.join([p.shared_divergence for p in posteriors]).sum()
    tally = jnp.broadcast_to(tally, (blend.size, *tally.shape[1:]))
    totals = log_evidence, constant + observed.total(shares * fits)
    return Expected(posteriors, moments, log_shares, *totals, fits, tally, sites)


def next_state(
    shared: Shared, observed: Observed, absorption: Absorption, expected: Expected
) -> State:
    """Return the variational parameters that this E-step proposes."""
    shares, gram = None if absorption.shares is None else jnp.exp(expected.log_shares), None
    if (rows := observed.rows) is not None:
        _, K, F = expected.moments.mean.shape
        gram = over(
            lambda sites, own: gram_of_sites(rows, sites, K, F, own), expected.sites, shares
        )
    tangents = shared.blend.split(absorption.potential._replace(gram=observed.with_sites(gram)))
    families = absorption.map(
        shared, lambda family, *given: family.improve(*given), expected.posteriors, tangents
    )
    return State(shares, gram, families if jax.tree.leaves(families) else None)


def parts_of(
    shared: Shared, observed: Observed, expected: Expected, potential: Potential, state: State
) -> Parts:
    """Return what a prior's M-step needs, under the potential and shares that come next."""
    blend, common = shared.blend, shared.common[None]
    settings = (Setting(None, own, None, observed.present) for own in blend.split(state.shares))
    situations = map(Situation, blend.split(potential), repeat(common), settings)
    parts = map(Part, blend.families, expected.posteriors, situations)
    return {paths[0]: part for paths, part in zip(blend.paths, parts, strict=True)}


def remember(absorption: Absorption, expected: Expected, kept: Any) -> Memory:
    """Return what is needed to take these tasks up again without their rows."""
    level = expected.fits - over(Potential.expected_gain, absorption.potential, expected.moments)
    states = [setting.state for setting in absorption.settings]
    return Memory(absorption.potential.gram.tasks, level, expected.tally, kept, states)
