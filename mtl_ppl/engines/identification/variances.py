"""The variances between tasks that the layout of the rows cannot determine."""

import numpy as np

from mtl_ppl.core.analysis import ModelAnalysis, analyse
from mtl_ppl.core.problem import Problem
from mtl_ppl.core.ties import with_ties
from mtl_ppl.data.columns import Floats, as_dense
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.span import sample_of
from mtl_ppl.data.table import in_one_bar
from mtl_ppl.data.times import Clock
from mtl_ppl.engines.base import Engine
from mtl_ppl.engines.identification.terms import stated_sites
from mtl_ppl.priors.parts.covariances import Covariance
from mtl_ppl.support.messages import listing

# With more varying terms than this, few rows a task are the rule, and the prior pools the slopes'
# variances. Only the intercept is then examined.
_MOST_VARYING = 8
# What some tasks determine, all do. So this many are examined, and this many rows at first.
_MOST_TASKS, _FIRST_ROWS = 2000, 1000
# The noise is confounded if less than this share of a row tells it from the tasks' variances.
_LEAST_INFORMATION = 1e-3


def examine_variances(problem: Problem, engine: Engine) -> tuple[str, ...]:
    """Return a warning for each variance that the rows leave undetermined."""
    table = problem.table
    if table.whole is not None:  # The layout of a fold is not the user's.
        return ()
    joint = with_ties(problem.joint)
    analysis = analyse(joint)
    learns_variances = any(site.of_prior and not site.linear for site in analysis.free)
    stated = stated_sites(joint, engine.uses_hyperprior)
    if not learns_variances or stated - {"mean", "common", "noise_sd"}:
        return ()

    decided = "set by the prior alone" if engine.uses_hyperprior else "arbitrary"
    if analysis.coupled:
        return _of_panel(joint.facts.clock_for(analysis.reads), decided)
    if problem.processes.sum(joint.num_tasks) == 1:
        return (
            "With only 1 task, the data cannot determine how much tasks differ. That is "
            f"{decided}, and so is the width of the intervals for population and for new tasks. "
            "The fitted task's own coefficients and predictions are sound.",
        )
    is_frequency = table.weight_type != "sampling"
    weights = table.weights if is_frequency else np.ones(len(table.task))
    sizes = np.bincount(table.task, np.maximum(weights, 1), joint.num_tasks).astype(float)
    is_known = bool(analysis.reads) or "noise_sd" in stated
    if not is_known and (warning := _of_few_rows(problem, analysis, sizes, decided)):
        return (warning,)
    found = [_of_constant_columns(problem, sizes)]
    found += [] if engine.uses_hyperprior else [_of_uniform_tasks(problem)]
    return tuple(filter(None, found))


def _of_panel(clock: Clock | None, decided: str) -> tuple[str, ...]:
    """Return a warning for a panel of one unit, or of one time for each unit.

    One row for each task is enough otherwise, since noise does not last from one time to the next.
    """
    if clock is None or clock.units is None:
        return ()
    num_units = len(np.unique(clock.units, axis=0))
    if num_units == 1:
        return (
            "With only 1 unit, the data cannot determine how much units differ. That is "
            f"{decided}, and so is the width of the intervals for population and for new units. "
            "The fitted unit's own coefficients and forecasts are sound.",
        )
    if num_units == len(clock.time):
        return (
            "Each unit is seen at one time, so the data cannot show how a unit changes. That is "
            f"largely {decided}, and so is the width of a forecast's interval. Use Noisy(), or "
            "check that within= names the unit.",
        )
    return ()


def _of_few_rows(
    problem: Problem, analysis: ModelAnalysis, sizes: Floats, decided: str
) -> str | None:
    joint, table = problem.joint, problem.table
    most_rows = _largest(problem, sizes)
    if joint.likelihood.takes_precision:
        if not _hides_noise(problem, analysis, most_rows):
            return None
        layout = "one row" if most_rows <= 1 else "no more rows than varying terms"
        return (
            f"Each task has {layout}, so the data cannot tell noise_sd from the variance between "
            f"tasks: only their sum is determined. The split is {decided}, and it decides the "
            "tasks' own coefficients. population and the predictions for new tasks are sound. "
            "Give a known noise level with priors={'noise_sd': ...}, or let fewer terms vary."
        )
    is_single = bool(problem.classes or table.alternatives) or (
        table.trials is not None and _largest(problem, table.trials) <= 1
    )
    if most_rows > 1 or not is_single:
        return None
    return (
        "Each task has one row with one outcome, so the data cannot determine the variance between "
        f"tasks. It is {decided}, and the size of every coefficient grows with it. The "
        "probabilities for new tasks are sound. Use Pooled(), or tasks with several rows."
    )


def _hides_noise(problem: Problem, analysis: ModelAnalysis, most_rows: float) -> bool:
    """Whether some covariance S of the coefficients is just like noise: Z S Zᵀ = I in every task.

    Few rows alone do not make it so. Two rows a task hide the noise from an intercept and a slope
    if every task has the same two times, and not if the times differ.
    """
    terms, table = problem.joint.terms, problem.table
    size = len(terms.varying)
    # A row that stands for several is its own replicate, and unequal precisions mark the noise.
    has_copies = table.weight_type != "sampling" and _largest(problem, table.weights) > 1
    precision = np.ones(1) if table.precision is None else table.precision
    is_marked = _largest(problem, precision) > -_largest(problem, -precision)
    if most_rows > size or has_copies or is_marked:
        return False
    if most_rows <= 1 and terms.varying_constant:
        return True
    if size > _MOST_VARYING or terms.mapped:
        return False

    (chosen,) = np.nonzero(table.task < _MOST_TASKS)
    design = table.design[chosen if table.row is None else table.row[chosen]]
    varying = as_dense(problem.joint.units.standard_design(design)[:, :size])
    grams = np.zeros((_MOST_TASKS, size, size))
    np.add.at(grams, table.task[chosen], varying[:, :, None] * varying[:, None])
    # Minimise Σ |I - Z S Zᵀ|² over the entries of S that the prior learns.
    products = np.einsum("kac,kbd->abcd", grams, grams, optimize=True).reshape(size**2, size**2)
    products, total, count = problem.processes.sum((products, grams.sum(axis=0), len(chosen)))
    is_full = any(
        isinstance(part, Covariance) and part.prior.form == "full" for part, _ in analysis.parts
    )
    may_correlate = is_full & in_one_bar(terms.bars or (tuple(range(size)),))
    learned = (np.eye(size, dtype=bool) | may_correlate).ravel()
    total = total.ravel()[learned]
    best, *_ = np.linalg.lstsq(products[np.ix_(learned, learned)], total)
    return bool(count - total @ best < _LEAST_INFORMATION)


def _of_constant_columns(problem: Problem, sizes: Floats) -> str | None:
    """Name the varying terms that differ between tasks, and never within one."""
    terms, table = problem.joint.terms, problem.table
    if terms.varying_intercept is None or terms.mapped or table.row is not None:
        return None
    if len(terms.varying) > _MOST_VARYING or _largest(problem, sizes) <= 1:
        return None
    every = np.arange(len(table.task))
    one_row = np.zeros(len(sizes), dtype=np.intp)
    one_row[table.task] = every
    places = np.array(terms.inputs, dtype=np.intp)
    for rows in (sample_of(every, _FIRST_ROWS), every):
        values = as_dense(table.design[np.ix_(rows, places)])
        of_task = as_dense(table.design[np.ix_(one_row[table.task[rows]], places)])
        places = places[problem.processes.sum((values != of_task).sum(axis=0)) == 0]
        if not len(places):
            return None
    of_task = problem.processes.join(as_dense(table.design[one_row[sizes > 0]][:, places]))
    if not (names := [terms.names[place] for place in places[np.ptp(of_task, axis=0) > 0]]):
        return None
    return (
        f"These varying terms are constant within every task: {listing(names)}. So the data cannot "
        "tell a task's own slope from its intercept, though their average slope is determined. "
        "Make them common terms: leave them out of the formula's bar, or pass them as common=."
    )


def _of_uniform_tasks(problem: Problem) -> str | None:
    """Return a warning if every task has only the lowest outcome or only the highest."""
    joint, table = problem.joint, problem.table
    ranks = joint.likelihood.ranks(problem.y, table.trials)
    if ranks is None or not joint.terms.varying_constant:
        return None
    top = _largest(problem, ranks.highest)
    is_above, is_below = (
        np.bincount(table.task, side, joint.num_tasks) > 0
        for side in (ranks.highest > 0, ranks.lowest < top)
    )
    if problem.processes.sum((is_above & is_below).sum()):
        return None
    return (
        "The response never changes within a task, so the tasks separate it perfectly and maximum "
        "likelihood has no finite variance between them. Keep the hyperprior, with EM()."
    )


def _largest(problem: Problem, values: Floats | Indices) -> float:
    """Return the largest of the values over all processes."""
    return float(problem.processes.gather(values.max()).max())
