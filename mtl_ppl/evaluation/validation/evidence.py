"""Each task's evidence, log p(yₖ | what the other tasks taught), never a bound on it.

It is in closed form if the likelihood and every component are Gaussian. Otherwise the variational
posterior becomes the proposal of an importance sampler, on one fixed set of points.
"""

from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from mtl_ppl.core.analysis import outline_of
from mtl_ppl.core.draws import densities, density_width
from mtl_ppl.core.e_step import Absorption, Observed, State, expect, first_state, potential_of
from mtl_ppl.core.joint import Joint, Shared
from mtl_ppl.data.columns import Floats
from mtl_ppl.engines.em.adapt import step_at
from mtl_ppl.evaluation.validation.held_out import Responses, Testimony
from mtl_ppl.families.conditional import even_points
from mtl_ppl.families.sources import standard_log_density
from mtl_ppl.kernels.potential import Gram
from mtl_ppl.optimize.fixed_point import Step, ascend
from mtl_ppl.posteriors.base import in_double
from mtl_ppl.posteriors.marginals import Beliefs
from mtl_ppl.priors.base import Values

BOUND = "quadrature"
# The state only shapes a proposal, so it need not settle. The tolerance is in nats per task.
_MAX_STEPS, _TOLERANCE = 200, 1e-6
_POINTS = 256
# A variational posterior has thin tails, so a fifth of the points lie this much further out.
_WIDER = 2.0
_CELLS_AT_ONCE = 1 << 20
# An estimate that rests on fewer points than this, in effect, may be off by half a nat.
FEWEST_EFFECTIVE = 5.0


class Evidence(NamedTuple):
    log: Float[Any, " tasks"]
    effective: Float[Any, " tasks"]  # the number of points that it rests on; infinite if exact


class Background(NamedTuple):
    """An estimate of what tasks share, and the rows that gave it."""

    joint: Joint
    values: Values
    gram: Gram  # per component
    shares: Any = None  # of the tasks in the components, if atoms are integrated out
    since: Gram | None = None  # of later tasks' rows, which a chain takes in one by one

    def alone(self, shared: Shared | None = None) -> Shared:
        """Return the shared part with independent tasks, each given the other tasks' rows."""
        joint, outline = self.joint, outline_of(self.joint)
        shared = shared or joint.shared_at(self.values)
        if not (outline.coupled or outline.sites("integrated")):
            return shared
        known = Observed(self.gram), State(self.shares, None, None)
        blend, situations = (
            shared.blend,
            Absorption.pending(joint, shared, *known).situations(shared),
        )
        since = blend.split(self.since and potential_of(joint, self.since, shared.params))
        families = blend.map(lambda family, *given: family.alone(*given), situations, since)
        return shared._replace(blend=replace(blend, families=tuple(families)))

    def forward_through(self, later: Responses) -> "Background":
        """Return the background in which each of these later tasks follows the ones before it."""
        if not outline_of(self.joint).coupled:
            return self
        since = jax.tree.map(lambda part: np.asarray(part)[None], later.gram)
        nothing = self._replace(since=jax.tree.map(np.zeros_like, since))
        return self._replace(since=nothing.settle(later).gram or since)

    def settle(self, testimony: Testimony) -> State:
        """Return the variational state of tasks of which this is known."""
        state = first_state(self.joint, None, testimony.first_sites(self.joint))
        if not jax.tree.leaves(state):
            return state
        fixed, tolerance = jax.device_put((self, testimony)), _TOLERANCE * self.joint.num_tasks
        ascent = ascend(lambda both: _step(*fixed, both[1]), ((), state), _MAX_STEPS, tolerance)
        return ascent.state[1]

    def evidence(self, testimony: Testimony) -> Evidence:
        return in_double(evidence_at, self, testimony, self.settle(testimony))

    def beliefs(self, responses: Responses) -> tuple[Beliefs, Floats, Any]:
        """Return the tasks' posteriors, the common coefficients and the likelihood's `params`."""
        return in_double(_beliefs, self, responses, self.settle(responses))


@jax.jit
def _step(background: Background, testimony: Testimony, state: State) -> Step:
    joint, shared = background.joint, background.alone()
    return step_at(BOUND, joint, shared, testimony.observed(joint, shared), state)


@jax.jit
def _beliefs(background: Background, responses: Responses, state: State) -> Any:
    joint, shared = background.joint, background.alone()
    observed = responses.observed(joint, shared)
    found = expect(joint, shared, observed, Absorption.of(joint, shared, observed, state), BOUND)
    (mean, cov, _), size = found.moments, shared.blend.size
    params = jax.tree.map(lambda x: jnp.broadcast_to(x, (size, *jnp.shape(x))), shared.params)
    return Beliefs(found.log_shares, mean, cov, None, found.tally, {}), shared.common, params


@partial(jax.jit, static_argnames="points")
def evidence_at(
    background: Background, testimony: Testimony, state: State, points: int = _POINTS
) -> Evidence:
    """Return the evidence, with this state for a proposal."""
    joint, shared = background.joint, background.alone()
    observed, constant = testimony.observed(joint, shared), testimony.constant(joint, shared)
    situations = Absorption.pending(joint, shared, observed, state).situations(shared)
    width = density_width(shared.blend, situations, observed.rows)

    def log_density(white: Array) -> Array:
        white = jnp.broadcast_to(white, (joint.num_tasks, width))
        log_odds = densities(joint, shared, situations, observed.rows, white)[0]
        return jax.nn.logsumexp(log_odds, axis=0) + constant

    if not width:
        return Evidence(log_density(jnp.zeros(0)), jnp.full(joint.num_tasks, jnp.inf))
    white, log_weights = _weighted_points(width, points)
    cells = joint.num_tasks * width + (0 if observed.rows is None else observed.rows.y.size)
    # A batch that divides the points evenly leaves no remainder to compile.
    batch = np.gcd(len(white), 1 << (_CELLS_AT_ONCE // (cells * shared.blend.size)).bit_length())
    terms = jax.lax.map(log_density, white, batch_size=int(batch)) + log_weights[:, None]
    total = jax.nn.logsumexp(terms, axis=0)
    return Evidence(total, jnp.exp(2 * total - jax.nn.logsumexp(2 * terms, axis=0)))


@cache
def _weighted_points(width: int, count: int) -> tuple[Floats, Floats]:
    """Return points, and log weights under which the standard normal integrates to exactly 1."""
    near, far = even_points(width, count), _WIDER * even_points(width, count // 4)
    white = np.vstack([near, far])
    narrow = standard_log_density(white)
    wide = standard_log_density(white / _WIDER) - width * np.log(_WIDER)
    proposal = np.logaddexp(narrow + np.log(len(near)), wide + np.log(len(far)))
    return white, -proposal - np.logaddexp.reduce(narrow - proposal)
