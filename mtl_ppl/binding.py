"""From a model and its tasks to the problem that a solver takes."""

from collections.abc import Mapping
from typing import Protocol

import jax
import numpy as np

from mtl_ppl.core.joint import Joint
from mtl_ppl.core.problem import ModelCall, Problem
from mtl_ppl.core.standardise import standardise
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.context import Context
from mtl_ppl.data.layout import ChunkedRows
from mtl_ppl.data.many_terms import has_many_terms
from mtl_ppl.data.scales import is_constant
from mtl_ppl.data.table import Table
from mtl_ppl.data.tasks import Tasks, data_of, tasks_of
from mtl_ppl.data.units import Units
from mtl_ppl.engines import checks
from mtl_ppl.likelihoods.base import BaseLikelihood, Classes
from mtl_ppl.likelihoods.offsets import require_link_scale, warn_of_exposures
from mtl_ppl.priors.base import FeaturePrior, Prior, Working
from mtl_ppl.priors.sites import Override
from mtl_ppl.runtime.processes import ProcessGroup
from mtl_ppl.support.messages import listing


class ModelLike(Protocol):
    """What binding needs of a `Model`, which imports this module."""

    prior: Prior
    likelihood: BaseLikelihood
    standardize: bool

    @property
    def priors(self) -> Mapping[str, Override]: ...

    def __call__(self, tasks: Tasks) -> object: ...


def with_features(model: ModelLike, tasks: Tasks, learn: bool = True) -> Tasks:
    """Return the tasks in the features that the prior works on. Doing so twice is harmless."""
    data = data_of(tasks)
    if data.reader.terms.mapped or not isinstance(model.prior, FeaturePrior):
        return tasks
    working = _working_response(model, tasks) if learn and data.table.y is not None else None
    return tasks_of(data.mapped(model.prior.feature_map(data.table, data.reader.terms, working)))


def coded_response(likelihood: BaseLikelihood, table: Table) -> tuple[Floats, Classes]:
    """Return the response as the likelihood codes it, and its classes."""
    column = table.y
    if column is None:
        raise ValueError("These tasks have no response, so they can be simulated but not fitted.")
    if table.whole is not None:
        # A fold may lack a class, or be constant, where the whole is not.
        classes = likelihood.classes(table.whole.y)
        return likelihood.encode(column, classes, table.trials), classes
    likelihood.check_rows(table)
    classes = likelihood.classes(column)
    y = likelihood.encode(column, classes, table.trials)
    compared = y - table.offset if likelihood.has_units else y
    if table.trials is not None and table.precision is None:
        compared = y / np.maximum(table.trials, 1)
    if is_constant(compared):
        raise ValueError(
            f"The response is constant over all tasks (such as {listing(column[:1].tolist())}"
            ", less any offset), so there is nothing to fit."
        )
    require_link_scale(likelihood, table, y)
    return y, classes


def response_to_simulate(likelihood: BaseLikelihood, table: Table) -> tuple[Floats | None, Classes]:
    """Return the coded response of tasks that are only simulated, if it can set the units."""
    if table.y is None:
        return None, ()
    classes = likelihood.classes(table.y)
    if likelihood.has_units:
        return likelihood.encode(table.y, classes, table.trials), classes
    try:
        return coded_response(likelihood, table)
    except ValueError:  # it only holds the response's place
        return None, classes


def context_of(model: ModelLike, tasks: Tasks) -> Context:
    """Return the tasks' times and covariates, with time in the units that the model uses."""
    context = data_of(tasks).context
    return context if model.standardize else context.in_plain_time()


def joint_of(
    model: ModelLike,
    tasks: Tasks,
    y: Floats | None,
    classes: Classes = (),
    processes: ProcessGroup = ProcessGroup(),
) -> Joint:
    """Return the model for the sizes and units of these tasks."""
    data, context, prior = data_of(tasks), context_of(model, tasks), model.prior.as_of_now()
    terms, table = prior.centred_terms(data.reader.terms), data.table
    model.likelihood.check_rows(table)
    likelihood = model.likelihood.bound_to(classes, terms)
    asks_for_scale = any(name.rpartition(".")[2] == "mean_scale" for name in model.priors)
    many_terms = asks_for_scale or has_many_terms(table, terms, processes)
    units, linear_prior = Units.identity(len(terms.names)), None
    if model.standardize:
        units, linear_prior = standardise(prior, likelihood, table, terms, y, many_terms, processes)
    wanted = ["covariates", "time"] if prior.reads_time else ["covariates"]
    joint = Joint(
        prior=prior,
        likelihood=likelihood,
        terms=terms,
        num_tasks=tasks.num_tasks,
        covariate_names=context.covariate_names,
        facts=context.facts(table.labels, wanted),
        units=units,
        overrides=dict(model.priors),
        linear_prior=linear_prior,
        many_terms=many_terms,
    )
    prior.check(joint.space(np.zeros(len(terms.common))))
    return joint


def bind(model: ModelLike, tasks: Tasks, processes: ProcessGroup = ProcessGroup()) -> Problem:
    """Return the problem of fitting the model to tasks that `with_features` has prepared."""
    table = data_of(tasks).table
    y, classes = coded_response(model.likelihood, table)
    if table.whole is None:
        warn_of_exposures(model.likelihood, table, y)
    joint = joint_of(model, tasks, y, classes, processes)
    if model.prior.is_custom:
        checks.warn_of_unread_categories(joint)
    else:
        checks.refuse_covariates(joint)
    return Problem(
        joint=joint,
        table=table,
        y=y,
        classes=classes,
        standardized=model.standardize,
        call=ModelCall(model, tasks),
        processes=processes,
    )


def _working_response(model: ModelLike, tasks: Tasks) -> Working:
    table, terms = data_of(tasks).table, model.prior.centred_terms(data_of(tasks).reader.terms)
    y, classes = coded_response(model.likelihood, table)
    likelihood = model.likelihood.bound_to(classes, terms)
    units = Units.measure(table, terms, y if likelihood.has_units else None)
    offset = units.standard_offset(table.offset)
    rows = ChunkedRows(
        design=None,
        y=units.standard_response(y)[None],
        weights=table.weights[None],
        offset=offset[None],
        task=np.zeros(1, int),
        trials=None if table.trials is None else table.trials[None] / units.precision,
    )
    # NumPyro may be tracing the caller.
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        precision, target = np.broadcast_arrays(*likelihood.start(rows))
    return Working(target[0] - offset, precision[0])
