"""The checks that hold a prior's NumPyro function and the engines' kernels to one model."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from numpyro import handlers
from scipy import special

from mtl_ppl.binding import bind, joint_of, with_features
from mtl_ppl.core.analysis import analyse
from mtl_ppl.core.draws import log_normalisers, widths
from mtl_ppl.core.e_step import Factorisation, ObservedData, VariationalState
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.parameters import site_values
from mtl_ppl.data.columns import Floats, holds_numbers
from mtl_ppl.data.tasks import Tasks, data_of, tasks_of
from mtl_ppl.engines.gram_problem import gram_problem
from mtl_ppl.families.mixture import component
from mtl_ppl.fit import Fit, state_of
from mtl_ppl.likelihoods.gaussian import Gaussian
from mtl_ppl.model import Model
from mtl_ppl.posteriors.base import in_double, random_keys
from mtl_ppl.priors.base import Values

_NUM_TASKS, _ROWS = 20, 3
_DRAWS = 20_000
_MOST_CELLS = 20_000_000
_TAIL_DF = 5
# In standard errors, and in nats per task for an approximate E-step's own error.
_ALLOWED, _SLACK = 5.0, 0.005
# The noise at which plain Monte Carlo is precise, as a multiple of each task's signal.
_BLUR = 0.7


class _Estimate(NamedTuple):
    value: Floats
    error: Floats

    @classmethod
    def of(cls, log_terms: Floats) -> "_Estimate":
        """Return the log of the mean along the first axis."""
        value = special.logsumexp(log_terms, axis=0) - np.log(len(log_terms))
        return cls(value, np.exp(log_terms - value).std(axis=0) / np.sqrt(len(log_terms)))


def check_prior(prior: Any, tasks: Tasks | None = None) -> pd.Series:
    """Check that a prior is a sound model, and that the engines fit the model that it states.

    It is fitted by EM to a few Gaussian rows per task. The evidence is then computed from the
    prior's own draws, and compared with the density that NUTS and SVI use and with EM's.

    Args:
        prior: A function of `space`, or one of the zoo.
        tasks: Needed if the prior expects certain features, covariates or tasks.

    Returns:
        What each check found. A check that fails raises an error instead.
    """
    model = Model(prior, Gaussian())
    tasks = _few_rows(_example(model) if tasks is None else tasks)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        tasks = with_features(model, tasks)
        fit = model.fit(tasks, progress=False)
    with jax.enable_x64(True):
        analysis = analyse(state_of(fit).posterior.joint)
    found = {
        "shapes and sites": f"shared: {len(analysis.free)}; local: {len(fit.local)}",
        "path": "generic variational step" if analysis.generic else "fast kernels",
        "new tasks": "predicted" if analysis.extends else "refused",
    }
    _require(
        np.isfinite(state_of(fit).posterior.coef_mean).all(),
        "its fit has coefficients that are not finite",
    )
    found["EM"] = f"{fit.stop_reason} after {len(fit.history)} steps"
    return pd.Series(found | _compare_evidence(model, tasks, fit), name=repr(model.prior))


def _require(holds: Any, fault: str) -> None:
    if not holds:
        raise ValueError(f"The prior fails a check: {fault}.")


def _example(model: Model) -> Tasks:
    rng = np.random.default_rng(0)
    task = np.repeat(np.arange(_NUM_TASKS), _ROWS)
    x, coef = rng.normal(size=(len(task), 2)), rng.normal(1, 0.7, (_NUM_TASKS, 3))[task]
    y = rng.normal(coef[:, 0] + (coef[:, 1:] * x).sum(axis=1))
    tasks = Tasks(x, y, task, covariates=pd.DataFrame(rng.normal(size=(_NUM_TASKS, 2))))
    with jax.enable_x64(True):
        reads = analyse(joint_of(model, with_features(model, tasks, learn=False), y)).reads
    return tasks if "covariates" in reads else Tasks(x, y, task)


def _few_rows(tasks: Tasks) -> Tasks:
    """Keep each task's first rows, with a numeric response."""
    table = data_of(tasks).table
    (kept,) = np.nonzero(pd.Series(table.task).groupby(table.task).cumcount() < _ROWS)
    y = pd.Series(np.random.default_rng(0).normal(size=len(kept)))
    if table.y is not None and holds_numbers(table.y):
        y = table.y.iloc[kept]
    design = table.design[kept if table.row is None else table.row[kept]]
    rows: dict[str, Any] = {
        "task": table.task[kept],
        "offset": table.offset[kept],
        "weights": np.ones(len(kept)),
    }
    table = replace(table, design=design, y=y, kept=kept >= 0, row=None, trials=None, **rows)
    return tasks_of(data_of(tasks)._replace(table=table))


def _compare_evidence(model: Model, tasks: Tasks, fit: Fit) -> dict[str, str]:
    posterior, rng = state_of(fit).task_index.settled.posterior, np.random.default_rng(0)
    joint, analysis = posterior.joint, posterior.analysis
    values = site_values(joint, posterior.em_estimate.values)
    if analysis.coupled and not analysis.exact:
        return {"densities agree": "not checked: the tasks are tied, and not Gaussian"}
    with jax.enable_x64(True):
        observed = gram_problem(bind(model, tasks), state_of(fit).engine).observed
    state = VariationalState(None, None, posterior.sufficient_stats.families)
    draws = min(_DRAWS, _MOST_CELLS // posterior.coef_mean.size)
    keys = random_keys(rng, draws)

    def plain(values: Values) -> _Estimate:
        try:
            gains = in_double(_gains_of_prior_draws, joint, values, observed, keys)
        except NotImplementedError as error:
            raise ValueError("The prior fails a check: it cannot be sampled.") from error
        _require(not np.isnan(gains).any(), "its draws include NaN")
        return _Estimate.of(gains.sum(axis=1, keepdims=True) if analysis.coupled else gains)

    if analysis.coupled:
        # All the tasks' rows then weigh on each draw, so they are blurred by more noise.
        values = values | {"noise_sd": _BLUR * joint.units.response * np.sqrt(tasks.num_rows)}
    truth, width = plain(values), _sampled_width(joint, values, observed, state)
    standard_normal = rng.standard_t(
        _TAIL_DF, (draws // 10 if width else 1, joint.num_tasks, width)
    )
    densities, constant = in_double(_densities, joint, values, observed, state, standard_normal)
    densities = densities - in_double(dist.StudentT(_TAIL_DF).log_prob, standard_normal).sum(axis=2)
    ours = _Estimate.of(densities.sum(axis=1, keepdims=True) if analysis.coupled else densities)
    error, slack = np.sqrt((truth.error**2 + ours.error**2).sum()), _SLACK * joint.num_tasks
    gap = (ours.value - truth.value).sum()
    _require(
        abs(gap) < _ALLOWED * error + slack,
        f"the evidence from its density is {gap:+.2f} ± {error:.2f} nats from that of its own "
        "draws. Check that every distribution's log_prob is normalised and matches its sample",
    )
    found = {"densities agree": f"to {gap:+.3f} ± {error:.3f} nats"}
    if analysis.coupled or analysis.has_atoms:
        return found
    assert fit.log_evidence is not None
    excess = fit.log_evidence - constant - truth.value.sum()
    _require(excess < _ALLOWED * error + slack, f"EM's bound is {excess:.2f} above the evidence")
    return found | {"EM's evidence": f"{excess:+.3f} ± {error:.3f} nats from the exact value"}


@jax.jit
def _gains_of_prior_draws(
    joint: Joint, values: Values, observed: ObservedData, keys: Array
) -> Array:
    """Return each task's log-likelihood, less a constant, at draws from the function itself."""
    _, common, params = joint.shared_at(values)
    assert observed.gram is not None
    potential = joint.likelihood.potential(component(observed.gram), params)

    def gain(key: Array) -> Array:
        own, other = jax.random.split(key)
        with handlers.block(), handlers.seed(rng_seed=own), handlers.substitute(data=values):
            distribution = joint.prior(joint.space(common))
        coef = distribution.sample(
            other,
            () if distribution.batch_shape or distribution.event_dim > 1 else (joint.num_tasks,),
        )
        return potential.gain(joint.units.varying(common).to_standard(coef), common)

    return jax.vmap(gain)(keys)


def _situate(joint: Joint, values: Values, observed: ObservedData, state: VariationalState) -> Any:
    shared = joint.shared_at(values)
    return shared, Factorisation.pending(joint, shared, observed, state).e_step_inputs(shared)


def _sampled_width(joint: Joint, *given: Any) -> int:
    def zeros(joint: Joint, *given: Any) -> Array:
        shared, e_step_inputs = _situate(joint, *given)
        return jnp.zeros(max(some for _, some in widths(shared.mixture, e_step_inputs)))

    with jax.enable_x64(True):
        return jax.eval_shape(zeros, joint, *given).shape[0]


@jax.jit
def _densities(
    joint: Joint,
    values: Values,
    observed: ObservedData,
    state: VariationalState,
    standard_normal: Array,
) -> tuple[Array, Array]:
    """Return each task's density as the samplers see it, and the constant that they add."""
    (mixture, common, _), e_step_inputs = _situate(joint, values, observed, state)
    each = jax.lax.map(partial(log_normalisers, mixture, e_step_inputs), standard_normal)
    constant = component(e_step_inputs[0].potential).log_at_zero(common)
    return jax.nn.logsumexp(mixture.log_weights + each, axis=1), constant
