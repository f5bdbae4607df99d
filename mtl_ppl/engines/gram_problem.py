"""Summarise a problem's rows by Gram matrices, after the checks that have to come first."""

from functools import partial

import numpy as np

from mtl_ppl.core.analysis import analyse
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.local_steps import with_local_step
from mtl_ppl.core.parameters import site_values
from mtl_ppl.core.problem import Problem
from mtl_ppl.core.ties import with_ties
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.layout import ChunkedRows, lay_out
from mtl_ppl.data.table import Table
from mtl_ppl.engines import checks
from mtl_ppl.engines.base import Engine, GramProblem, SurveyDesign
from mtl_ppl.engines.em.resume import matched
from mtl_ppl.engines.task_sample import FEWEST_SAMPLED, sample_tasks
from mtl_ppl.kernels.potential import Gram
from mtl_ppl.posteriors.base import GramPosterior
from mtl_ppl.priors.warm_start import most_noise
from mtl_ppl.runtime.processes import ProcessGroup


def gram_problem(
    problem: Problem, engine: Engine, earlier: GramPosterior | None = None
) -> GramProblem:
    """Return the problem as `Engine.run` takes it, to start from any `earlier` fit."""
    joint, table, processes = problem.joint, problem.table, problem.processes
    exact = joint.likelihood.exact
    # Tracing the model makes matrices of terms by terms, so the first check comes before it.
    size = checks.size_of_fit(problem)
    size.require_room_to_fit()
    checks.require_room_for_draws(engine.num_draws, size.num_tasks, size.num_varying)
    size = size._replace(num_draws=engine.num_draws)
    checks.examine(joint)
    joint = with_ties(joint if earlier is None else matched(joint, earlier))
    if engine.integrates_tasks:
        joint = with_local_step(joint)
    checks.with_model(size, joint).require_room_to_fit()
    checks.warn_of_units(problem, engine.uses_hyperprior)

    room = len((table.whole or table).task)  # so that folds compile once
    rows = lay_out(
        table, problem.y, joint.units, compiled=not exact, room=room, num_common=size.num_common
    )
    gram, design = _summarised(joint, rows, processes), None
    if table.task_weights is not None:
        design = SurveyDesign(rows, _task_weights(joint, table, processes), unweighted_gram=gram)
        weights = rows.weights * design.task_weights[rows.task, None]
        weighted = _summarised(joint, rows._replace(weights=weights), processes)
        gram = weighted._replace(tasks=gram.tasks)

    spread = problem.natural.noise
    if joint.likelihood.has_units and not engine.uses_hyperprior:
        spread = min(spread, joint.units.noise * most_noise(gram))
    start = joint.likelihood.initial_values(rows, spread)
    init = None if earlier is None else site_values(joint, earlier.em_estimate.values)
    start, init = processes.broadcast((start, init))
    is_plain = exact and design is None and processes.size == 1
    is_sampled = is_plain and joint.num_tasks >= FEWEST_SAMPLED
    return GramProblem(
        joint=joint,
        gram=gram,
        rows=None if exact else rows,
        num_rows=len(table.task),
        spread=problem.spread,
        likelihood_start=start,
        call=problem.call,
        size=size,
        processes=processes,
        init=init,
        design=design,
        sample=partial(sample_tasks, joint, table, problem.y) if is_sampled else None,
    )


def _summarised(joint: Joint, rows: ChunkedRows, processes: ProcessGroup) -> Gram:
    gram = joint.likelihood.summarise(rows, joint.num_tasks, len(joint.terms.varying))
    total, count = processes.sum((gram.total, gram.count))
    return gram._replace(total=total, count=count)


def _task_weights(joint: Joint, table: Table, processes: ProcessGroup) -> Floats:
    """Return the tasks' sampling weights, scaled to add up to their effective number.

    Tasks that depend on one another, as times do, are not units of a sample, and count equally.
    """
    if analyse(joint).coupled:
        return np.ones(joint.num_tasks)
    assert table.task_weights is not None
    weights = table.task_weights / processes.gather(table.task_weights.max()).max()
    has_rows = np.bincount(table.task, minlength=len(weights)) > 0
    total, squares = processes.sum((weights @ has_rows, weights**2 @ has_rows))
    return weights * total / squares
