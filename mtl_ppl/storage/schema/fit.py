"""The whole document of a fit: its tasks, its run, its rows, and the other sections."""

from dataclasses import replace

from mtl_ppl.core.joint import Joint
from mtl_ppl.data.labels import locate
from mtl_ppl.data.span import Span
from mtl_ppl.data.undetermined import Undetermined
from mtl_ppl.optimize.stopping import StopReason
from mtl_ppl.posteriors.base import GramPosterior, Posterior
from mtl_ppl.posteriors.outcome import Outcome
from mtl_ppl.results.labelled import SiteAxes
from mtl_ppl.results.printed import Printed
from mtl_ppl.results.state import FitState
from mtl_ppl.results.task_index.base import TaskIndex
from mtl_ppl.results.task_index.gram import GramTaskIndex
from mtl_ppl.results.task_index.grouped import GroupedTaskIndex
from mtl_ppl.results.task_index.rows import RowTaskIndex
from mtl_ppl.solvers.grouped.posterior import GroupedPosterior
from mtl_ppl.solvers.penalised.fitting import Selection
from mtl_ppl.solvers.wide.gaussian import WideGaussian
from mtl_ppl.solvers.wide.mode import WideMode
from mtl_ppl.storage.manifest import UnsavableError
from mtl_ppl.storage.schema.context import CONTEXT
from mtl_ppl.storage.schema.gram import GRAM_POSTERIOR, read_gram_posterior, write_gram_posterior
from mtl_ppl.storage.schema.grouped import (
    GROUPED_POSTERIOR,
    SAVED_LEVELS,
    SAVED_POSTERIOR,
    read_further_factor,
    read_grouped_posterior,
    require_consistent,
    write_further_factor,
    write_grouped_posterior,
)
from mtl_ppl.storage.schema.model import ENGINE, read_model, write_model
from mtl_ppl.storage.schema.readers import READER
from mtl_ppl.storage.schema.rows import ROWS
from mtl_ppl.storage.schema.wide import (
    PENALISED,
    WIDE_MODE,
    read_wide_gaussian,
    write_wide_gaussian,
)
from mtl_ppl.storage.tables import (
    DERIVED,
    Conversion,
    Document,
    Record,
    choice,
    optional,
    sequence,
    without,
)
from mtl_ppl.storage.user_code import UserCode
from mtl_ppl.support.concurrency import Lazy

# The tasks' labels.

_GRAM_TASKS = Record(
    GramTaskIndex, labels="labels", num_fitted="num_fitted", context=DERIVED, posterior=DERIVED
)
_ROW_TASKS = Record(
    RowTaskIndex,
    labels="labels",
    num_fitted="num_fitted",
    labels_without_rows="labels_without_rows",
    context=DERIVED,
    posterior=DERIVED,
)
_GROUPED_TASKS = Record(
    GroupedTaskIndex,
    labels="labels",
    num_fitted="num_fitted",
    saved_levels=("levels_without_rows", sequence(SAVED_LEVELS)),  # of every factor
    saved_posterior=("posterior_in_place_of_rows", optional(SAVED_POSTERIOR)),
    context=DERIVED,
    posterior=DERIVED,
    groups=DERIVED,
    training_rows=DERIVED,
)


def _write_posterior(posterior: Posterior) -> Document:
    match posterior:
        case GramPosterior():
            return write_gram_posterior(posterior)
        case GroupedPosterior():
            return write_grouped_posterior(posterior)
        case WideGaussian():
            return {"kind": "wide gaussian", **write_wide_gaussian(posterior)}
        case WideMode():
            return {
                "kind": "wide mode",
                **WIDE_MODE.write(posterior),
                "column_modes": posterior.original.shared,
                "gaussian": write_wide_gaussian(posterior.empirical),
            }
        case Selection():
            return {"kind": "penalised", **PENALISED.write(posterior)}
    raise UnsavableError(f"A file cannot hold a {type(posterior).__name__}.")


def _read_posterior(section: Document, joint: Joint) -> Posterior:
    match section["kind"]:
        case "wide gaussian":
            return read_wide_gaussian(section, joint)
        case "wide mode":
            gaussian = read_wide_gaussian(section["gaussian"], joint)
            at_mode = replace(gaussian.original, shared=section["column_modes"])
            rest = without(section, "kind", "gaussian", "column_modes")
            return WIDE_MODE.read(rest, joint=joint, empirical=gaussian, original=at_mode)
        case "penalised":
            return PENALISED.read(without(section, "kind"), joint=joint)
    return read_gram_posterior(section, joint)


# The run.

_STOP_REASON = choice(
    {
        "converged": StopReason.CONVERGED,
        "step_limit": StopReason.STEP_LIMIT,
        "degenerate": StopReason.DEGENERATE,
        "stalled": StopReason.STALLED,
        "unsolved": StopReason.UNSOLVED,
        "poor_mixing": StopReason.POOR_MIXING,
        "several_modes": StopReason.SEVERAL_MODES,
        "divergences": StopReason.DIVERGENCES,
        "few_effective_draws": StopReason.FEW_EFFECTIVE_DRAWS,
    }
)
RUN = Record(
    Outcome,
    stop_reason=("stop_reason", _STOP_REASON),
    history="history",
    log_evidence="log_evidence",
    sample_stats="sample_stats",
    warnings=("warnings", sequence()),
    diagnostics="diagnostics",
    sampler="sampler",
)

# What the training rows leave open.

_SPAN = Record(
    Span,
    places="columns",
    centre="centres",
    scale="scales",
    relations="relations",
    tolerance="tolerance",
)
_UNDETERMINED = Record(
    Undetermined,
    span=("span", optional(_SPAN)),
    unseparated=("span_of_unseparated_rows", optional(_SPAN)),
    separates_all="separates_all_rows",
    informed="informed_tasks",
)

# The whole document.

_SITE_AXES = Conversion(
    lambda axes: {"dimensions": axes.dims, "labels": axes.labels},
    lambda section: SiteAxes(section["dimensions"], section["labels"]),
)
_PRINTED = Record(
    Printed,
    labels=("rows", sequence(cls=list)),
    values="values",
    num_hidden="num_rows_left_out",
    is_ranked="has_largest_terms",
)
_KEPT_TABLE = Conversion(
    lambda table: _PRINTED.write(table.value), lambda section: Lazy.of(_PRINTED.read(section))
)
_FIT = Record(
    FitState,
    title="title",
    engine=("engine", ENGINE),
    solver="solver",
    reader=("data", READER),
    classes=("classes", sequence()),
    outcome=("run", RUN),
    training_rows=("rows", ROWS),
    undetermined=("undetermined", _UNDETERMINED),
    site_axes=("site_axes", _SITE_AXES),
    kept_table=("printed_table", optional(_KEPT_TABLE)),
    is_loaded=DERIVED,
    task_index=DERIVED,
)


def write_fit(state: FitState) -> Document:
    """Return the document of a fit whose state `FitState.to_save` has prepared."""
    index = state.task_index
    if isinstance(index, RowTaskIndex):
        tasks = _ROW_TASKS.write(index)
    elif isinstance(index, GroupedTaskIndex):
        tasks = _GROUPED_TASKS.write(index)
    else:
        assert isinstance(index, GramTaskIndex)
        tasks = _GRAM_TASKS.write(index)
    document = {
        "kind": "fit",
        **_FIT.write(state),
        "model": write_model(index.posterior.joint),
        "tasks": tasks | {"context": CONTEXT.write(index.context)},
        "posterior": _write_posterior(index.posterior),
    }
    if isinstance(index, GroupedTaskIndex):
        # They are in the order of the reader's terms, which name them.
        pairs = zip(index.groups.values(), index.posterior.joints[1:], strict=True)
        document["further_factors"] = [write_further_factor(*pair) for pair in pairs]
    if (screened := state.training_rows.screened) is not None:
        document["tasks"]["screened"] = locate(index.labels, screened) >= 0
    return document


def read_fit(document: Document, passed: UserCode) -> FitState:
    """Return the fit that a document describes, with the user's code put back."""
    passed.check_formula(document["data"])
    # The model takes its terms and classes from the data, so the task index is added last.
    rest = without(document, "kind", "model", "tasks", "posterior", "further_factors")
    state = _FIT.read(rest, task_index=None, is_loaded=True)
    if (screened := document["tasks"].get("screened")) is not None:
        rows = replace(state.training_rows, screened=document["tasks"]["labels"][screened])
        state = replace(state, training_rows=rows)
    is_grouped = document["posterior"]["kind"] in GROUPED_POSTERIOR.records
    read_index = _read_grouped_index if is_grouped else _read_task_index
    return replace(state, task_index=read_index(document, passed, state))


def _read_grouped_index(document: Document, passed: UserCode, state: FitState) -> TaskIndex:
    tasks, section, terms = document["tasks"], document["posterior"], state.reader.terms
    further = dict(zip(dict(terms.groups), document["further_factors"], strict=True))
    passed, of_further = passed.by_factor(
        {name: x["model"]["priors"] for name, x in further.items()}
    )
    context = CONTEXT.read(tasks["context"])
    reads, *further_reads = (own["traits"]["reads"] for own in section["factors"])
    joint = read_model(
        document["model"],
        passed,
        state.classes,
        terms,
        num_tasks=len(tasks["labels"]),
        covariate_names=context.covariate_names,
        facts=context.facts(tasks["labels"], reads),
    )
    joints, groups = [joint], {}
    for (name, own_terms), reads in zip(terms.groups, further_reads, strict=True):
        groups[name], joint = read_further_factor(further[name], of_further[name], own_terms, reads)
        joints.append(joint)
    index = _GROUPED_TASKS.read(
        without(tasks, "context", "screened"),
        context=context,
        posterior=read_grouped_posterior(section, joints),
        groups=groups,
        training_rows=state.training_rows,
    )
    require_consistent(index)
    return index


def _read_task_index(document: Document, passed: UserCode, state: FitState) -> TaskIndex:
    tasks, section = document["tasks"], document["posterior"]
    passed, _ = passed.by_factor({})
    context = CONTEXT.read(tasks["context"])
    is_gram = section["kind"] in GRAM_POSTERIOR.records
    joint = read_model(
        document["model"],
        passed,
        state.classes,
        state.reader.terms,
        # On wide data, `adapt` adds tasks to the posterior and leaves the model as it was fitted.
        num_tasks=len(tasks["labels"]) if is_gram else tasks["num_fitted"],
        covariate_names=context.covariate_names,
        facts=context.facts(
            tasks["labels"], section["learned"]["traits"]["reads"] if is_gram else ()
        ),
    )
    posterior = _read_posterior(section, joint)
    record = _GRAM_TASKS if is_gram else _ROW_TASKS
    return record.read(without(tasks, "context", "screened"), context=context, posterior=posterior)
