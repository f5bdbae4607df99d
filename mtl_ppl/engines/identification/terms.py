"""The coefficients that the training rows cannot determine, and the warnings that name them."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from mtl_ppl.core.analysis import analyse
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.problem import Problem
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.span import Columns, Span
from mtl_ppl.data.table import Mask, Table
from mtl_ppl.data.undetermined import Undetermined
from mtl_ppl.engines.base import Engine
from mtl_ppl.engines.em.engine import EM
from mtl_ppl.engines.identification.separation import (
    Conditions,
    find_separation,
    separating_columns,
)
from mtl_ppl.likelihoods.bernoulli import Bernoulli
from mtl_ppl.likelihoods.softmax import DiscreteChoice
from mtl_ppl.posteriors.base import Posterior
from mtl_ppl.priors.zoo.joint_sparse import JointSparse
from mtl_ppl.support.messages import counted, listing


class Findings(NamedTuple):
    undetermined: Undetermined = Undetermined()
    warnings: tuple[str, ...] = ()


def examine_terms(problem: Problem, engine: Engine, posterior: Posterior) -> Findings:
    """Find the terms that are collinear or constant, and those that separate some rows."""
    terms, table = problem.joint.terms, problem.table.as_compared()
    has_prior = engine.uses_hyperprior or posterior.analysis is None
    # A prior's features nearly span every smooth function, and mean nothing to the user. Among
    # many terms, rank deficiency and separation are the rule, and their learned scale decides them.
    left_out = terms.inputs if terms.mapped or (has_prior and problem.joint.many_terms) else []
    # A term that is only in the bar has no mean that the others could be confused with.
    places = np.delete(np.arange(len(terms.names)), [*left_out, *terms.zero_mean])
    informs = np.ones(len(table.task), dtype=bool) if table.trials is None else table.trials > 0

    span = Span.of(table.design, _rows(table, informs), places, terms, problem.processes)
    warnings = []
    if span is not None:
        has_common = span.places.max() >= len(terms.varying)
        if has_common or not has_prior or isinstance(problem.joint.likelihood, DiscreteChoice):
            warnings.append(_of_collinearity(problem, span))
        num_rows = problem.processes.sum(len(_rows(table, informs)))
        is_saturated = len(places) - span.relations.shape[1] >= num_rows
        # A penalty leaves out any effect that the rows do not call for.
        is_penalised = isinstance(problem.joint.prior, JointSparse) and not has_common
        is_stated = _is_stated(problem, has_prior)[span.places].any()
        if (has_prior and is_saturated) or is_penalised or is_stated:
            span = None

    found = Findings()
    # The other engines draw from the skewed posterior, or have no uncertainty.
    if isinstance(engine, EM):
        is_free = ~_is_stated(problem, has_prior=False)
        is_free[: len(terms.varying)] &= _learns_mean(posterior)
        free = places[is_free[places]]
        if problem.table.alternatives is None:
            found = _examine_separation(problem, engine, free, informs)
        elif not engine.hyperprior:
            pairs = _as_pairs(problem)
            found = _examine_separation(pairs, engine, free, np.ones(len(pairs.y), dtype=bool))
            found = found._replace(undetermined=Undetermined(separates_all=bool(found.warnings)))
    return Findings(replace(found.undetermined, span=span), (*warnings, *found.warnings))


def _as_pairs(problem: Problem) -> Problem:
    """Return binary rows that compare each chosen alternative with each of its rivals."""
    sets, rows = problem.table.alternatives, problem.table.by_alternative()
    assert sets is not None
    is_chosen = sets.is_chosen(problem.y)
    chosen = np.flatnonzero(is_chosen)[sets.observation[~is_chosen]]
    # Every other one is turned around, so that both outcomes occur.
    y = np.resize([0.0, 1.0], len(chosen))
    rivals = rows.only(~is_chosen)
    design = sparse.diags_array(2 * y - 1, format="csr") @ (rows.design[chosen] - rivals.design)
    joint = replace(problem.joint, likelihood=Bernoulli())
    return replace(problem, joint=joint, table=replace(rivals, design=design), y=y, classes=(0, 1))


def _rows(table: Table, chosen: Mask) -> Indices:
    """Return the rows of the design that these observations have."""
    if table.row is None:
        return np.flatnonzero(chosen)
    return np.flatnonzero(np.bincount(table.row[chosen]))


def stated_sites(joint: Joint, has_prior: bool) -> set[str]:
    """Return the sites that the user has fixed or, if priors count, given a prior."""
    given = joint.overrides.items()
    return {name for name, value in given if has_prior or isinstance(value, np.ndarray)}


def _is_stated(problem: Problem, has_prior: bool) -> Mask:
    """Mark the terms whose coefficients rest on what the user has stated."""
    joint = problem.joint
    stated = stated_sites(joint, has_prior)
    varying = "mean" in stated or (has_prior and ("covariance" in stated or joint.prior.is_custom))
    sizes = len(joint.terms.varying), len(joint.terms.common)
    return np.repeat([varying, "common" in stated], sizes)


def _learns_mean(posterior: Posterior) -> bool:
    """Whether the varying terms have a mean that all tasks' rows can push without limit."""
    prior = posterior.joint.prior
    if prior.is_custom:
        return any(site.of_prior for site in analyse(posterior.joint).sites("linear"))
    return prior.learns_slopes


def _of_collinearity(problem: Problem, span: Span) -> str:
    names = [problem.joint.terms.names[place] for place in span.places]
    within = " within the choice sets" * isinstance(problem.joint.likelihood, DiscreteChoice)
    return (
        f"These terms are collinear or constant{within}: {listing(names, 20)}. The data cannot "
        "determine their separate coefficients, nor predict a row in which they are not so. "
        "Consider dropping one."
    )


def _examine_separation(problem: Problem, engine: EM, places: Indices, informs: Mask) -> Findings:
    joint, table, processes = problem.joint, problem.table, problem.processes
    trials = None if table.trials is None else table.trials[informs]
    if not len(places) or (ranks := joint.likelihood.ranks(problem.y[informs], trials)) is None:
        return Findings()
    row = np.flatnonzero(informs) if table.row is None else table.row[informs]
    columns = Columns.of(table.design, row, places, joint.terms, processes)
    conditions = Conditions.of(columns, row, ranks, processes)
    separation = find_separation(conditions, processes)
    num_separated = int(processes.sum(len(np.unique(conditions.observation[separation.separated]))))
    if not num_separated:
        return Findings()

    is_bounded = np.zeros(len(informs), dtype=bool)
    is_bounded[np.flatnonzero(informs)[conditions.observation[~separation.separated]]] = True
    if processes.sum(is_bounded.sum()):
        span = Span.of(table.design, _rows(table, is_bounded), places, joint.terms, processes)
        undetermined = Undetermined(unseparated=span)
    else:
        # Under a prior, the doubt about where the boundary lies is real, and is kept.
        undetermined = Undetermined(separates_all=not engine.hyperprior)
    if engine.hyperprior:
        return Findings(undetermined)
    names = [joint.terms.names[i] for i in separating_columns(conditions, separation, processes)]
    outcomes = "the classes" if problem.classes else "the response's extreme values"
    warning = (
        f"These terms separate {outcomes} perfectly in {counted(num_separated, 'row')}: "
        f"{listing(names, 20)}. Under such separation maximum likelihood has no finite answer, so "
        "the size of their coefficients is arbitrary, and those rows are predicted as certain. "
        "Keep the hyperprior, with EM(), or merge rare levels."
    )
    return Findings(undetermined, (warning,))
