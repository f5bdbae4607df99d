"""From a model and its tasks to the problem that a solver takes."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Protocol

import jax
import numpy as np

from mtl_ppl.core.groups import NO_LIKELIHOOD, Group, prefix_of
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.problem import ModelCall, Problem
from mtl_ppl.core.standardise import standardise
from mtl_ppl.data.classes import ClassReader, class_ranks
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.context import Context
from mtl_ppl.data.factors import factor_named
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.layout import ChunkedRows
from mtl_ppl.data.many_terms import has_many_terms
from mtl_ppl.data.scales import is_constant
from mtl_ppl.data.table import Table, Terms
from mtl_ppl.data.tasks import Tasks, data_of, tasks_of
from mtl_ppl.data.units import Units
from mtl_ppl.engines import checks
from mtl_ppl.likelihoods.base import BaseLikelihood, Classes
from mtl_ppl.likelihoods.offsets import require_link_scale, warn_of_exposures
from mtl_ppl.likelihoods.softmax import Categorical
from mtl_ppl.priors.base import FeaturePrior, Prior, Working
from mtl_ppl.priors.sites import Override
from mtl_ppl.priors.zoo.noisy import Noisy
from mtl_ppl.priors.zoo.pooled import Pooled
from mtl_ppl.runtime.processes import ProcessGroup
from mtl_ppl.support.messages import listing


class ModelLike(Protocol):
    """What binding needs of a `Model`, which imports this module."""

    prior: Prior
    likelihood: BaseLikelihood
    standardize: bool

    @property
    def priors(self) -> Mapping[str, Override]: ...

    @property
    def groups(self) -> Mapping[str, Prior]: ...

    def __call__(self, tasks: Tasks) -> object: ...


def with_features(model: ModelLike, tasks: Tasks, learn: bool = True) -> Tasks:
    """Return the tasks in the terms that the prior works on. Doing so twice is harmless."""
    data = data_of(tasks)
    terms = data.reader.terms
    if terms.mapped or terms.of_each_class:
        return tasks
    classes, rank = _classes_with_terms(model.likelihood, data.table, terms)
    if isinstance(model.prior, FeaturePrior):
        # A kernel is learned from one response, and several classes have none.
        can_learn = learn and data.table.y is not None and not classes
        working = _working_response(model, tasks) if can_learn else None
        data = data.mapped(model.prior.feature_map(data.table.by_alternative(), terms, working))
    if classes:
        reader = ClassReader(data.reader, classes, rank)
        data = data._replace(reader=reader, table=reader.expanded(data.table))
    return tasks if data is data_of(tasks) else tasks_of(data)


def _classes_with_terms(
    likelihood: BaseLikelihood, table: Table, terms: Terms
) -> tuple[Classes, Indices]:
    """Return the classes that each have their own copy of the terms, and their ranks."""
    if not isinstance(likelihood, Categorical):
        return (), np.arange(0)
    likelihood.check_rows(table)
    if table.groups:
        raise ValueError(
            f"Categorical() can have only one grouping factor, but the tasks also have "
            f"{listing(table.groups)}. Make it a term, or fit each class against the rest with "
            "Bernoulli()."
        )
    y, classes = response_to_simulate(likelihood, table)
    if not isinstance(bound := likelihood.bound_to(classes, terms), Categorical):
        return (), np.arange(0)
    classes = tuple(bound.levels or ())
    return classes, np.arange(len(classes)) if y is None else class_ranks(table, y, len(classes))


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
    if table.alternatives is not None and not classes:
        return y, classes  # the chosen row may well be listed first in every set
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
    if terms.are_pooled and not isinstance(prior, Pooled):
        raise ValueError(
            "Nothing varies by task, because the bar has only an intercept, which cancels from a "
            "choice. Put attributes in it, as in chosen ~ price + (price | person), or use "
            "Pooled()."
        )
    likelihood = model.likelihood.bound_to(classes, terms)
    overrides = overrides_by_factor(model.priors, table.groups)[None]
    asks_for_scale = any(name.rpartition(".")[2] == "mean_scale" for name in overrides)
    many_terms = asks_for_scale or has_many_terms(table, terms, processes)
    units, linear_prior = Units.identity(len(terms.names), terms.num_classes), None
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
        overrides=overrides,
        linear_prior=linear_prior,
        many_terms=many_terms,
    )
    prior.check(joint.space(np.zeros(len(terms.common))))
    return joint


def overrides_by_factor(
    overrides: Mapping[str, Override], groups: Collection[str]
) -> dict[str | None, dict[str, Override]]:
    """Give each further factor those that have its prefix, without it. The rest go under None."""
    found: dict[str | None, dict[str, Override]] = {name: {} for name in (None, *groups)}
    for site, override in overrides.items():
        owners = [name for name in groups if site.startswith(prefix_of(name))]
        owner = max(owners, key=len, default=None)
        found[owner][site if owner is None else site.removeprefix(prefix_of(owner))] = override
    return found


def groups_of(
    model: ModelLike, tasks: Tasks, of_tasks: Joint, examine: bool = True
) -> dict[str, Group]:
    """Return each further factor's prior, for its levels and in the response's units.

    Examining them runs compiled code, which cannot be done while NumPyro traces the caller.
    """
    table, all_terms = data_of(tasks).table, dict(of_tasks.terms.groups)
    priors = _priors_of_groups(model, str(table.labels.name), all_terms)
    overrides, groups = overrides_by_factor(model.priors, all_terms), {}
    for name, terms in all_terms.items():
        own, prior = table.by_group(name), priors.get(name, Noisy()).as_of_now()
        context, units = Context.learn(own, None), Units.identity(len(terms.varying))
        if model.standardize:
            units = Units.measure(own, terms, None).with_response_scale(of_tasks.units.response)
        else:
            context = context.in_plain_time()
        joint = Joint(
            prior=prior,
            likelihood=NO_LIKELIHOOD,
            terms=terms,
            num_tasks=len(own.labels),
            covariate_names=None,
            facts=context.facts(own.labels, ["time"] if prior.reads_time else []),
            units=units,
            overrides=overrides[name],
        )
        with naming_factor(name):
            prior.check(joint.space(np.zeros(0)))
            if examine:
                checks.examine(joint)
        groups[name] = Group(joint, context)
    return groups


def _priors_of_groups(model: ModelLike, task: str, names: Collection[str]) -> dict[str, Prior]:
    """Return the model's `groups` under the names that the tasks have for them."""
    priors = {}
    for given, prior in model.groups.items():
        name = factor_named(given, [task, *names])
        if name not in names:
            raise ValueError(
                f"groups= has a prior for {given!r}, but that is the task, whose prior is the "
                "model's first argument. To make another factor the task, use task=."
            )
        if name in priors:
            raise ValueError(f"groups= has two priors for {name!r}.")
        priors[name] = prior
    return priors


@contextmanager
def naming_factor(name: str) -> Iterator[None]:
    """Say which further factor an error is about, since its message speaks of tasks."""
    try:
        yield
    except ValueError as error:
        raise ValueError(
            f"For the grouping factor {name!r}, whose levels are its tasks: {error}"
        ) from None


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
        groups=groups_of(model, tasks, joint),
    )


def _working_response(model: ModelLike, tasks: Tasks) -> Working:
    table, terms = data_of(tasks).table, model.prior.centred_terms(data_of(tasks).reader.terms)
    y, classes = coded_response(model.likelihood, table)
    likelihood = model.likelihood.bound_to(classes, terms)
    table, y = table.with_chosen_marked(y)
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
