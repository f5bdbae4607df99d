"""Summarise a problem's rows by Gram matrices, after the checks that have to come first."""

from mtl_ppl.core.parameters import site_values
from mtl_ppl.core.problem import Problem
from mtl_ppl.core.ties import with_ties
from mtl_ppl.data.layout import lay_out
from mtl_ppl.engines import checks
from mtl_ppl.engines.base import Engine, GramProblem
from mtl_ppl.engines.em.resume import matched
from mtl_ppl.posteriors.base import GramPosterior
from mtl_ppl.support.limits import require_room_to_fit


def gram_problem(
    problem: Problem, engine: Engine, earlier: GramPosterior | None = None
) -> GramProblem:
    """Return the problem as `Engine.run` takes it, to start from any `earlier` fit."""
    joint, table, processes = problem.joint, problem.table, problem.processes
    terms, exact = joint.terms, joint.likelihood.exact
    num_tasks, num_features = joint.num_tasks, len(terms.varying)
    require_room_to_fit(num_tasks, num_features, len(terms.names), 0 if exact else table.kept.size)
    checks.require_room_for_draws(engine.num_draws, num_tasks, num_features)
    checks.examine(joint)
    joint = with_ties(joint if earlier is None else matched(joint, earlier))
    checks.warn_of_units(problem, engine.uses_hyperprior)

    room = len((table.whole or table).task)  # so that folds compile once
    rows = lay_out(table, problem.y, joint.units, compiled=not exact, room=room)
    gram = joint.likelihood.summarise(rows, num_tasks, num_features)
    total, count = processes.sum((gram.total, gram.count))
    gram = gram._replace(total=total, count=count)
    checks.warn_of_collinearity(gram, terms)

    start = joint.likelihood.initial_values(rows, problem.natural.response)
    init = None if earlier is None else site_values(joint, earlier.em_estimate.values)
    start, init = processes.broadcast((start, init))
    summarised = GramProblem(
        joint=joint,
        gram=gram,
        rows=None if exact else rows,
        num_rows=len(table.task),
        spread=problem.spread,
        likelihood_start=start,
        call=problem.call,
        processes=processes,
        init=init,
    )
    summarised.require_room()
    return summarised
