"""Fisher scoring for a full covariance and the noise, under maximum likelihood or REML.

With many tasks the expected curvature is nearly the true one, and scoring reaches the top in half
of EM's steps or fewer. It cannot approach a singular covariance, which EM can. So it goes first,
and hands over to EM as soon as it is in doubt.

Symbols: Σ = L Lᵀ becomes L (I + X) Lᵀ, and the noise variance is multiplied by 1 + x. Task k
deviates by L u, and Rₖ = I - Cov(u | its rows) says how reliably its rows show that.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float
from scipy import linalg

from mtl_ppl.core.analysis import analyse
from mtl_ppl.data.columns import Floats
from mtl_ppl.engines.base import GramProblem
from mtl_ppl.engines.em.plan import Plan
from mtl_ppl.families.expansion import ComponentPosterior, Loadings
from mtl_ppl.families.slots import Role
from mtl_ppl.kernels.linalg import LARGEST_PAIRED, packed_places, paired_sums
from mtl_ppl.optimize.fixed_point import Ascent, Extras, SplitState, Step
from mtl_ppl.optimize.stopping import StopReason
from mtl_ppl.priors.parts.covariances import Covariance
from mtl_ppl.support.types import AnyArray, Values

NOISE = "noise_sd"
# With fewer tasks, a step is mostly the time to call XLA, and scoring is seldom free of doubt.
_FEWEST_TASKS = 300
# Scoring goes on only while the variance in every direction has a relative error below this.
_MOST_ERROR = 0.5
# No variance is multiplied by less than this in one step.
_LEAST_FACTOR = 0.05
# Each step must promise less than this share of what the last one did.
_RATE = 0.1


def scored_part(plan: Plan, problem: GramProblem) -> Covariance | None:
    """Return the covariance, if it and the noise are all that move, and scoring suits them."""
    joint, analysis = problem.joint, analyse(problem.joint)
    is_one_normal = joint.likelihood.exact and analysis.components == 1 and not analysis.coupled
    if plan.hyperprior or plan.searched or not is_one_normal:
        return None
    if problem.processes.sum(joint.num_tasks) < _FEWEST_TASKS:
        return None
    moved = plan.by_prior + plan.by_likelihood
    for part, placement in analysis.parts:
        if isinstance(part, Covariance) and {*part.sites, NOISE} == set(moved):
            is_noise = placement.role is Role.NOISE and not placement.has_sources
            is_full = part.prior.form == "full" and part.clusters is None
            if is_noise and is_full and part.prior.num_features <= LARGEST_PAIRED:
                return part
    return None


class Information(NamedTuple):
    """Twice the objective's gradient in X and x, and the sums that give its expected curvature."""

    slope: Float[AnyArray, "features features"]
    noise_slope: AnyArray
    pairs: Float[AnyArray, "entries entries"]  # Σₖ of the product of each two entries of Rₖ
    reliability: Float[AnyArray, "features features"]  # Σₖ Rₖ
    num_tasks: AnyArray
    num_rows: AnyArray

    @classmethod
    def of(cls, tasks: ComponentPosterior, squares: Array, num_rows: Array) -> "Information":
        """`squares` is the expected sum of the rows' squared errors, over the noise variance."""
        assert tasks.posterior.noise is not None
        loadings, cov = Loadings.of_noise(tasks), tasks.posterior.noise.cov
        identity = jnp.eye(len(loadings.factor))
        return cls(
            slope=loadings.scatter - loadings.count * identity,
            noise_slope=squares - num_rows,
            pairs=paired_sums(identity - cov, tasks.weigh(identity - cov)),
            reliability=loadings.count * identity - tasks.total(cov),
            num_tasks=loadings.count,
            num_rows=num_rows,
        )

    def curvature(self) -> Floats:
        """Return twice the expected curvature in the lower triangle of X, followed by x.

        An entry below the diagonal stands for twice the two equal entries of X.
        """
        size, pairs = len(self.slope), np.asarray(self.pairs)
        (i, j), place = np.tri(size).nonzero(), packed_places(size)
        of_X = pairs[place[i][:, i], place[j][:, j]] + pairs[place[i][:, j], place[j][:, i]]
        squared = pairs[place[:, None], place].sum(axis=2)  # Σₖ Rₖ²
        between = (self.reliability - squared)[i, j]
        of_x = self.num_rows - np.trace(2 * self.reliability - squared)
        return np.vstack([np.column_stack([of_X / 2, between]), np.append(between, of_x)])


def ascend_by_scoring(
    step_at: Callable[[Values], Step[Extras]],
    part: Covariance,
    values: Values,
    max_steps: int,
    tolerance: float,
) -> Ascent[Extras]:
    """Take steps of scoring, which stall if they converge no faster than EM's would.

    Each of `step_at`'s steps has its `Information` in place of a proposal. The result has the last
    values as its shared state.
    """
    step, last_gain, stop_reason = step_at(values), np.inf, StopReason.STALLED
    history = [float(step.objective)]
    while proposal := _propose(part, values, step.proposal):
        if proposal.gain <= max(_RATE * tolerance, step.rounding):
            stop_reason = StopReason.CONVERGED
            break
        if len(history) > max_steps or not proposal.gain < _RATE * last_gain:
            break
        if not (trial := step_at(proposal.values)).objective > step.objective:
            break
        values, step, last_gain = proposal.values, trial, proposal.gain
        history.append(float(step.objective))
    return Ascent(SplitState(values, variational=None), step, history, stop_reason)


class _Proposal(NamedTuple):
    values: Values
    gain: float  # that is predicted, in nats


def _propose(part: Covariance, values: Values, information: Information) -> _Proposal | None:
    """Return the values after one step of scoring, or None if some variance is ill determined."""
    size, curvature = len(information.slope), information.curvature()
    if not np.isfinite(curvature).all():
        return None
    least = np.linalg.eigvalsh(information.reliability)[0] ** 2 / information.num_tasks
    if min(least, curvature[-1, -1]) < 2 / _MOST_ERROR**2:
        return None
    lower = np.tri(size, dtype=bool)
    slope = np.append(information.slope[lower], information.noise_slope)
    # The routine for a packed matrix wakes no threads, which would spin while EM needs the cores.
    packed = curvature[np.tri(len(slope), dtype=bool)]
    solution, failure = linalg.lapack.dppsv(len(slope), packed, slope[:, None])
    if failure:  # as with one row for each task, where the noise is confounded
        return None
    step = solution[:, 0]
    triangle = np.zeros((size, size))
    triangle[lower] = step[:-1]
    factors, axes = np.linalg.eigh(np.eye(size) + (triangle + triangle.T) / 2)
    root = np.linalg.cholesky(axes * np.maximum(factors, _LEAST_FACTOR) @ axes.T)
    noise = values[NOISE] * np.sqrt(max(1 + step[-1], _LEAST_FACTOR))
    return _Proposal(part.times(values, root) | {NOISE: noise}, float(slope @ step) / 4)
