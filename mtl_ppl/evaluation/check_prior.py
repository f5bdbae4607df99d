"""Check that the engines fit the very model that a prior's NumPyro function states.

The engines do not run that function on the data. They recognise the distribution that it returns,
and use their own code for it. So the evidence is estimated twice, from the function's own draws and
from the engines' density, and the two estimates have to agree.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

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
from mtl_ppl.core.draws import density_width, log_normalisers
from mtl_ppl.core.e_step import Factorisation, ObservedData, VariationalState
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.parameters import site_values
from mtl_ppl.core.traced import Shared
from mtl_ppl.data.columns import Floats, holds_numbers
from mtl_ppl.data.table import Given, Mask, Purpose, Reader, Table
from mtl_ppl.data.tasks import Tasks, data_of, tasks_of
from mtl_ppl.engines.gram_problem import gram_problem
from mtl_ppl.evaluation.prior_steps import describe_steps
from mtl_ppl.evaluation.validation.planning import require_fittable
from mtl_ppl.families.base import EStepInputs
from mtl_ppl.families.mixture import component
from mtl_ppl.fit import Fit, state_of
from mtl_ppl.likelihoods.gaussian import Gaussian
from mtl_ppl.model import Model
from mtl_ppl.optimize.stopping import StopReason
from mtl_ppl.posteriors.base import GramPosterior, in_double, random_keys
from mtl_ppl.priors.space import Space
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.support.deferred import stats
from mtl_ppl.support.messages import gathering, listing
from mtl_ppl.support.types import Values

_NUM_TASKS = 20
_ROWS_PER_TASK = 3
_NUM_DRAWS = 20_000
_MAX_DRAWN_VALUES = 20_000_000
# The importance sampler's proposal is a Student t with these degrees of freedom.
_PROPOSAL_DF = 5
# Two estimates of the evidence may differ by this many standard errors, and by this many nats per
# task besides, for the error of an approximate E-step.
_STANDARD_ERRORS = 5.0
_SLACK_PER_TASK = 0.005
# The noise at which plain Monte Carlo is precise, as a multiple of the data's signal.
_NOISE_TO_SIGNAL = 0.7


class _LogMean(NamedTuple):
    """The logarithm of a Monte Carlo mean, and its standard error."""

    value: Floats
    error: Floats

    @classmethod
    def of(cls, log_terms: Floats, coupled: bool) -> "_LogMean":
        """Average draws by tasks. Tasks that depend on each other have one joint estimate."""
        if coupled:
            log_terms = log_terms.sum(axis=1, keepdims=True)
        value = special.logsumexp(log_terms, axis=0) - np.log(len(log_terms))
        return cls(value, np.exp(log_terms - value).std(axis=0) / np.sqrt(len(log_terms)))


class _FittedModel(NamedTuple):
    """A model at fixed shared sites, with its rows and its variational state."""

    joint: Joint
    values: Values
    observed: ObservedData
    state: VariationalState

    def e_step_inputs(self, shared: Shared) -> list[EStepInputs]:
        factorisation = Factorisation.pending(self.joint, shared, self.observed, self.state)
        return factorisation.e_step_inputs(shared)


class _TaskFactorReader(Reader):
    """Reads rows as another reader does, without their further grouping factors."""

    def __init__(self, source: Reader) -> None:
        self.source, self.description = source, source.description
        self.terms = replace(source.terms, groups=())

    def read(self, arguments: Given, purpose: Purpose) -> Table:
        return replace(self.source.read(arguments, purpose), groups={})


class _Report(pd.Series):
    """A series that prints its sentences whole, where pandas would cut them short."""

    def __repr__(self) -> str:
        width = max(map(len, self.index), default=0)
        return "\n".join(f"{name:<{width}}  {found}" for name, found in self.items())


def check_prior(
    prior: Callable[[Space], dist.Distribution], tasks: Tasks | None = None
) -> pd.Series:
    """Check that a prior is a sound model, and that the engines fit the model that it states.

    It is fitted by EM to a few Gaussian rows per task. The evidence is then computed from the
    prior's own draws, and compared with the density that NUTS and SVI use and with EM's. A
    scale that EM cannot estimate fails too.

    Args:
        prior: A function of `space`, or one of the zoo.
        tasks: Needed if the prior expects certain features, covariates or tasks. Any further
            grouping factors are left out of the checks, and the report says whether the prior can
            be fitted beside them.

    Returns:
        What each check found, which steps EM takes, and how to reach faster ones. A check that
        fails raises an error instead.
    """
    model = Model(prior, Gaussian())
    given = _example_tasks(model) if tasks is None else tasks
    tasks = _first_rows(given)
    with gathering():
        tasks = with_features(model, tasks)
        fit = model.fit(tasks, progress=False)
    posterior = state_of(fit).posterior
    assert isinstance(posterior, GramPosterior)
    with jax.enable_x64(True):
        analysis = analyse(posterior.joint)
        problem = gram_problem(bind(model, tasks), state_of(fit).engine)
        steps = describe_steps(problem)
    if fit.stop_reason == StopReason.DEGENERATE:
        (warning,) = (x for x in state_of(fit).outcome.warnings if "is degenerate" in x)
        raise ValueError(f"The prior fails a check. {warning}")
    _require(np.isfinite(posterior.coef_mean).all(), "its fit has coefficients that are not finite")
    report = {
        "shapes and sites": f"shared: {len(analysis.free)}; local: {len(fit.local)}",
        **steps,
        "new tasks": "predicted" if analysis.extends else "refused",
        "EM": f"{fit.stop_reason} after {len(fit.history)} steps",
    }
    report |= _compare_evidence(problem.observed, tasks, fit, posterior)
    if groups := data_of(given).table.groups:
        obstacle = _obstacle_beside_groups(model, given, tasks)
        report["further factors"] = obstacle or f"it can be fitted beside {listing(groups)}"
    return _Report(report, name=repr(model.prior))


def _obstacle_beside_groups(model: Model, given: Tasks, checked: Tasks) -> str | None:
    """Return why the prior cannot be fitted beside the further factors, if it cannot."""
    data, rows = data_of(given), data_of(checked).table
    first = data.table.only(_is_early(data.table))
    table = replace(
        first, y=rows.y, weights=rows.weights, trials=None, weight_type=None, whole=None
    )
    try:
        require_fittable(model, tasks_of(data._replace(table=table)))
    except ValueError as error:
        return str(error)
    return None


def _is_early(table: Table) -> Mask:
    """Mark each task's first few rows."""
    return pd.Series(table.task).groupby(table.task).cumcount().to_numpy() < _ROWS_PER_TASK


def _require(holds: bool | np.bool_, fault: str) -> None:
    if not holds:
        raise ValueError(f"The prior fails a check: {fault}.")


def _example_tasks(model: Model) -> Tasks:
    """Simulate a small regression problem, with covariates only if the prior reads them."""
    rng = np.random.default_rng(0)
    task = np.repeat(np.arange(_NUM_TASKS), _ROWS_PER_TASK)
    x = rng.normal(size=(len(task), 2))
    coef = rng.normal(1, 0.7, (_NUM_TASKS, 3))[task]
    y = rng.normal(coef[:, 0] + (coef[:, 1:] * x).sum(axis=1))
    tasks = Tasks(x, y, task, covariates=pd.DataFrame(rng.normal(size=(_NUM_TASKS, 2))))
    with jax.enable_x64(True):
        reads = analyse(joint_of(model, with_features(model, tasks, learn=False), y)).reads
    return tasks if "covariates" in reads else Tasks(x, y, task)


def _first_rows(tasks: Tasks) -> Tasks:
    """Keep each task's first few rows, unweighted. A response that is not numeric is made up.

    A numeric one gets more noise, since hardly any draw of a prior would fit precise rows. Each
    alternative of a choice is a row.
    """
    data = data_of(tasks)
    table = data.table.by_alternative()
    (kept,) = np.nonzero(_is_early(table))
    (rng,) = np.random.default_rng(0).spawn(1)  # the rows may have been simulated with that seed
    y = pd.Series(rng.normal(size=len(kept)))
    if table.y is not None and holds_numbers(table.y):
        given = table.y.iloc[kept].to_numpy(float)
        y = given + _NOISE_TO_SIGNAL * (given.std() or 1.0) * y
    table = replace(
        table,
        design=table.design[kept if table.row is None else table.row[kept]],
        y=y,
        task=table.task[kept],
        offset=table.offset[kept],
        weights=np.ones(len(kept)),
        kept=np.ones(len(kept), dtype=bool),
        row=None,
        trials=None,
        groups={},
    )
    reader = _TaskFactorReader(data.reader) if data.table.groups else data.reader
    return tasks_of(data._replace(reader=reader, table=table))


def _compare_evidence(
    observed: ObservedData, tasks: Tasks, fit: Fit, posterior: GramPosterior
) -> dict[str, str]:
    """Compare the evidence from the prior's draws with the engines', and describe the result."""
    joint, analysis = posterior.joint, posterior.analysis
    if analysis.coupled and not analysis.exact:
        return {"densities agree": "not checked: the tasks are tied, and not Gaussian"}
    values = site_values(joint, posterior.em_estimate.values)
    if analysis.coupled:
        # Each draw is then weighed by all the tasks' rows at once. Few draws would carry any
        # weight, unless the noise is made larger.
        noise_sd = _NOISE_TO_SIGNAL * joint.units.response * np.sqrt(tasks.num_rows)
        values = values | {"noise_sd": noise_sd}
    state = VariationalState(
        responsibilities=None, gram=None, families=posterior.sufficient_stats.families
    )
    fitted = _FittedModel(joint=joint, values=values, observed=observed, state=state)

    rng = np.random.default_rng(0)
    num_draws = min(_NUM_DRAWS, _MAX_DRAWN_VALUES // posterior.coef_mean.size)
    from_draws = _LogMean.of(_sample_from_prior(fitted, num_draws, rng), analysis.coupled)
    log_weights, constant = _sample_from_density(fitted, num_draws // 10, rng)
    from_density = _LogMean.of(log_weights, analysis.coupled)

    error = np.sqrt((from_draws.error**2 + from_density.error**2).sum())
    tolerance = _STANDARD_ERRORS * error + _SLACK_PER_TASK * joint.num_tasks
    gap = (from_density.value - from_draws.value).sum()
    _require(
        abs(gap) < tolerance,
        f"the evidence from its density is {gap:+.2f} +/- {error:.2f} nats from that of its own "
        "draws. Check that every distribution's log_prob is normalised and matches its sample",
    )
    report = {"densities agree": f"to {gap:+.3f} +/- {error:.3f} nats"}
    with jax.enable_x64(True):
        has_effects = bool(analyse(joint).sites("effect"))
    # EM's evidence then integrates over more than the tasks, which the draws do not.
    if analysis.coupled or analysis.has_atoms or has_effects:
        return report
    assert fit.log_evidence is not None
    excess = fit.log_evidence - constant - from_draws.value.sum()
    _require(excess < tolerance, f"EM's bound is {excess:.2f} above the evidence")
    return report | {"EM's evidence": f"{excess:+.3f} +/- {error:.3f} nats from the exact value"}


def _sample_from_prior(fitted: _FittedModel, num_draws: int, rng: np.random.Generator) -> Floats:
    """Return the log terms, draws by tasks, of a plain Monte Carlo estimate of the evidence."""
    keys = random_keys(rng, num_draws)
    try:
        log_terms = np.asarray(in_double(_log_likelihood_of_prior_draws, fitted, keys))
    except NotImplementedError as error:
        raise ValueError("The prior fails a check: it cannot be sampled.") from error
    _require(not np.isnan(log_terms).any(), "its draws include NaN")
    return log_terms


@jit
def _log_likelihood_of_prior_draws(fitted: _FittedModel, keys: Array) -> Array:
    """Return each task's log-likelihood, less a constant, at draws from the function itself."""
    joint, values = fitted.joint, fitted.values
    shared = joint.shared_at(values)
    common = shared.common
    assert fitted.observed.gram is not None
    potential = joint.likelihood.potential(component(fitted.observed.gram), shared.params)

    def at_one_draw(key: Array) -> Array:
        sites_key, coef_key = jax.random.split(key)
        with handlers.block(), handlers.seed(rng_seed=sites_key), handlers.substitute(data=values):
            distribution = joint.call_prior(common)
        has_task_axis = distribution.batch_shape or distribution.event_dim > 1
        coef = distribution.sample(coef_key, () if has_task_axis else (joint.num_tasks,))
        return potential.gain(joint.units.varying(common).to_standard(coef), common)

    return jax.vmap(at_one_draw)(keys)


def _sample_from_density(
    fitted: _FittedModel, num_draws: int, rng: np.random.Generator
) -> tuple[Floats, float]:
    """Return log importance weights, draws by tasks, for the density that NUTS and SVI use.

    The weights leave out a constant, which is returned too.
    """
    with jax.enable_x64(True):
        (width,) = _zeros_of_width.eval_shape(fitted).shape
    # If everything is integrated out in closed form, one draw of nothing is exact.
    points = rng.standard_t(
        _PROPOSAL_DF, (num_draws if width else 1, fitted.joint.num_tasks, width)
    )
    log_density, constant = in_double(_log_density, fitted, points)
    log_proposal = stats.t.logpdf(points, _PROPOSAL_DF).sum(axis=2)
    return log_density - log_proposal, float(constant)


@jit
def _zeros_of_width(fitted: _FittedModel) -> Array:
    """Return a zero for each value of a task that cannot be integrated out."""
    shared = fitted.joint.shared_at(fitted.values)
    return jnp.zeros(density_width(shared.mixture, fitted.e_step_inputs(shared), None))


@jit
def _log_density(fitted: _FittedModel, points: Array) -> tuple[Array, Array]:
    """Return each task's log density as the samplers see it, and the constant that they add."""
    shared = fitted.joint.shared_at(fitted.values)
    mixture, e_step_inputs = shared.mixture, fitted.e_step_inputs(shared)
    by_component = jax.lax.map(partial(log_normalisers, mixture, e_step_inputs), points)
    constant = component(e_step_inputs[0].potential).log_at_zero(shared.common)
    return jax.nn.logsumexp(mixture.log_weights + by_component, axis=1), constant
