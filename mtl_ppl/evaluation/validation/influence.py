"""Where EM's estimate would be without each task, from the curvature at the estimate.

In coordinates where the objective's Hessian is -I, leaving a task out moves the estimate by -g,
with g the gradient of that task's log evidence, which therefore falls by |g|². That is the whole
answer for most tasks. For those with a larger pull, quasi-Newton steps go on from there.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from mtl_ppl.core.analysis import FreeSite, analyse, size_of, unflatten
from mtl_ppl.core.e_step import Factorisation, VariationalState, expect
from mtl_ppl.core.joint import Joint, Shared
from mtl_ppl.data.columns import Floats
from mtl_ppl.engines.em import objective as flat
from mtl_ppl.evaluation.validation.evidence import FoldEstimate
from mtl_ppl.evaluation.validation.held_out import Responses

MOST_SHARED = 2000
# A fall of this many nats is known from its first order to about a fifth.
_SMALL = 0.1
_MOST_FOLLOWED, _MOST_STEPS = 200, 10
# These are in standard deviations of the estimate.
_PROBE, _SETTLED = 0.05, 0.03


class Influence(NamedTuple):
    fall: Float[Any, " tasks"]  # of each task's log evidence, once the estimate ignores the task
    settled: Bool[Any, " tasks"]


class FitAtMode(NamedTuple):
    """A fit at EM's estimate, with the variational state that is held while that moves."""

    fold_estimate: FoldEstimate
    responses: Responses
    state: VariationalState


def pulls(at_mode: FitAtMode, hyperprior: bool, bound: str) -> Influence:
    """Return what each task gains from having been fitted. The caller has switched float64 on."""
    joint, values = at_mode.fold_estimate[:2]
    sites, nobody = _moving(joint), np.zeros(joint.num_tasks)
    if not sites:
        return Influence(nobody, nobody == 0)
    if size_of(sites) > MOST_SHARED:
        raise ValueError(
            f"The model has {size_of(sites):,} shared values, and leave_one_task_out needs their "
            f"Hessian, for which the limit is {MOST_SHARED:,}. Use cross_validate."
        )
    origin, at_mode = np.asarray(flat.to_point(sites, joint, values)), jax.device_put(at_mode)

    def at(point: Floats, dropped: Floats = nobody) -> list[Floats]:
        return np.split(
            np.asarray(_without(hyperprior, bound, at_mode, point, dropped)), [1, 1 + len(point)]
        )

    def gradient(point: Floats) -> Floats:
        return at(point)[1]

    root = flat.shortened(gradient, origin, flat.curvature_root(gradient, origin), drop=2.0)
    _, residual, fitted = at(origin)
    slopes = np.array([at(origin + d)[2] - at(origin - d)[2] for d in _PROBE * root.T]).T
    slopes /= 2 * _PROBE
    fall = (slopes**2).sum(axis=1)
    settled = fall < 1

    def lacking(task: int, move: Floats) -> tuple[float, Floats, float]:
        # What remains of the gradient at EM's estimate belongs to no task, so it is taken out.
        step = root @ move
        (value,), slope, each = at(origin + step, np.eye(1, len(nobody), task)[0])
        return value - residual @ step, (slope - residual) @ root, each[task]

    for task in np.argsort(-fall)[: min(_MOST_FOLLOWED, (fall > _SMALL).sum())]:
        evidence, settled[task] = _follow(partial(lacking, task), -slopes[task])
        fall[task] = fitted[task] - evidence
    return Influence(fall, settled)


def _follow(
    lacking: Callable[[Floats], tuple[float, Floats, float]], slope: Floats
) -> tuple[float, bool]:
    """Climb by BFGS from no move, and return the task's log evidence and whether it has settled.

    SciPy's would spend longer on each of these tiny searches than the model does.
    """
    move, inverse, height, evidence = np.zeros_like(slope), np.eye(len(slope)), -np.inf, np.nan
    step = slope / max(1.0, np.linalg.norm(slope) / 3)
    for _ in range(_MOST_STEPS):
        value, new, found = lacking(move + step)
        if not (value >= height and np.isfinite(new).all()):
            step = step / 3
            continue
        if (bend := step @ (slope - new)) > 0:
            turn = np.eye(len(step)) - np.outer(step, slope - new) / bend
            inverse = turn @ inverse @ turn.T + np.outer(step, step) / bend
        move, slope, height, evidence = move + step, new, value, found
        step = inverse @ slope
        if step @ slope < _SETTLED**2:
            return evidence, True
    return evidence, False


def _moving(joint: Joint) -> tuple[FreeSite, ...]:
    return tuple(site for site in analyse(joint).free if not site.integrated)


@partial(jax.jit, static_argnames=("hyperprior", "bound"))
def _without(
    hyperprior: bool, bound: str, at_mode: FitAtMode, point: Array, dropped: Array
) -> Array:
    """Return EM's objective less the dropped tasks, its gradient, and each task's log evidence."""
    fold_estimate, responses, state = at_mode
    joint, analysis = fold_estimate.joint, analyse(fold_estimate.joint)

    def e_step(shared: Shared, state: VariationalState) -> tuple[Array, Array]:
        observed, mixture = responses.observed(joint, shared), shared.mixture
        found = expect(
            joint, shared, observed, Factorisation.of(joint, shared, observed, state), bound
        )
        divergence = mixture.join([posterior.divergence for posterior in found.posteriors])
        each = jax.nn.logsumexp(mixture.log_weights + found.fits - divergence, axis=0)
        return found.log_evidence, each + responses.constant(joint, shared)

    def objective(point: Array) -> tuple[Array, Array]:
        evaluation = joint.evaluate(fold_estimate.values, unflatten(point, _moving(joint)))
        alone = fold_estimate.alone(evaluation.shared)
        total, each = e_step(alone, state)
        if alone is not evaluation.shared:
            total = e_step(
                evaluation.shared, state._replace(responsibilities=fold_estimate.responsibilities)
            )[0]
        if hyperprior:
            total += evaluation.log_prior(without=analysis.names("integrated"))
        return total - dropped @ each, each

    (value, each), gradient = jax.value_and_grad(objective, has_aux=True)(point)
    return jax.numpy.concatenate([value[None], gradient, each])
