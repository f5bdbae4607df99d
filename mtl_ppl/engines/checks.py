"""Checks that need both the model and the data, made before any long work."""

import jax
import numpy as np

from mtl_ppl.core.analysis import ModelAnalysis, analyse, check_overrides, size_of
from mtl_ppl.core.bars import require_uncorrelated_bars
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.problem import Problem
from mtl_ppl.core.zero_mean import require_zero
from mtl_ppl.engines.dry_run import dry_run
from mtl_ppl.posteriors.base import values_per_draw
from mtl_ppl.support.limits import FitSize, require_memory
from mtl_ppl.support.messages import counted, listing, warn

# Roughly how many arrays of each kind are alive at once.
_DRAW_COPIES, _MODEL_COPIES = 4, 4
# A response this large is far outside what the default priors allow without standardising.
_LARGEST_RAW_RESPONSE = 50.0
# With this many, a step of the gram solver takes a second for each task, and its time is cubic.
_MOST_CLASS_COEFFICIENTS = 1000


def size_of_fit(problem: Problem) -> FitSize:
    """Return the sizes that are known without tracing the model."""
    joint, table = problem.joint, problem.table
    return FitSize(
        num_tasks=joint.num_tasks,
        num_varying=len(joint.terms.varying),
        num_common=len(joint.terms.common),
        exact=joint.likelihood.exact,
        num_rows=table.num_predictors if table.row is None else table.kept.size,
        shares_design=table.row is not None,
        has_sampling_weights=table.task_weights is not None,
    )


def with_model(size: FitSize, joint: Joint) -> FitSize:
    """Return the sizes with those that tracing the model shows."""
    analysis = analyse(joint)
    return size._replace(components=analysis.copies, num_linear=size_of(analysis.sites("linear")))


def require_room_for_draws(num_draws: int, num_tasks: int, num_features: int) -> None:
    """Refuse more draws of every coefficient and of the covariance than would fit in memory."""
    require_room_to_keep(num_draws, num_tasks, values_per_draw(num_tasks, num_features))


def require_room_to_keep(num_draws: int, num_tasks: int, values_each: int) -> None:
    require_memory(
        _DRAW_COPIES * num_draws * values_each,
        f"Keeping {counted(num_draws, 'draw')} of {counted(num_tasks, 'task')}",
        "Ask for fewer draws, or use EM(), whose coef and coef_sd need none.",
    )


def require_room_to_run(num_features: int, num_rows: int) -> None:
    """Refuse a NumPyro model whose dense design or covariance would be too large."""
    require_memory(
        _MODEL_COPIES * (num_features + num_rows) * num_features,
        f"Running the NumPyro model with {counted(num_features, 'varying term')}",
        "Use fewer features or rows. Only EM() and MAP() have a solver for wide data.",
    )


def refuse_wide_classes(joint: Joint) -> None:
    """Refuse classes whose copies of the terms would keep the gram solver busy for hours."""
    size, num_classes = len(joint.terms.varying), joint.terms.num_classes
    if num_classes > 1 and size > _MOST_CLASS_COEFFICIENTS:
        raise ValueError(
            f"With {num_classes} classes of {counted(size // num_classes, 'varying term')}, each "
            f"task has {size:,} coefficients. This model of {joint.prior} needs a full matrix of "
            f'them, which is too slow past {_MOST_CLASS_COEFFICIENTS:,}. Use Noisy("isotropic") '
            'or another model in docs/wide.md, or pass solver="gram" to the engine and wait.'
        )


def examine(joint: Joint) -> ModelAnalysis:
    """Trace the model, and refuse it if it is faulty or would ignore part of the data."""
    require_zero(joint.overrides, joint.terms)
    with jax.enable_x64(True):
        analysis = analyse(joint)
        check_overrides(joint)
    require_uncorrelated_bars(joint)
    if "covariates" not in analysis.reads:
        refuse_covariates(joint)
    return analysis


def warn_of_units(problem: Problem, uses_hyperprior: bool) -> None:
    """Warn if default priors that expect standard units meet a large response in its own."""
    joint, natural = problem.joint, problem.natural
    size = np.hypot(natural.coefficients.level, natural.response)
    # Some priors assume standard units even under maximum likelihood.
    assumes_units = uses_hyperprior or joint.prior.intercept_sd > 0 or joint.terms.mapped
    on_defaults = assumes_units and not (joint.overrides or joint.prior.is_custom)
    if on_defaults and not problem.standardized and size > _LARGEST_RAW_RESPONSE:
        warn(
            f"With standardize=False the default priors expect a response of about 1, but "
            f"this one is about {size:.3g}. Rescale it, or set priors= in its units."
        )


def refuse_covariates(joint: Joint) -> None:
    """Refuse any covariates, for a prior that does not read them."""
    if joint.covariate_names is not None or joint.facts.categories is not None:
        raise ValueError(
            f"The tasks have covariates, but {joint.prior} never reads space.covariates or "
            "space.codes. Drop them, write a prior that uses them, or make them common terms of "
            "the rows."
        )


def warn_of_unread_categories(joint: Joint) -> None:
    """Warn of columns that a prior may take to be in `space.covariates`, such as mistyped ones."""
    if (categories := joint.facts.categories) is None:
        return
    read = dry_run(joint).columns_read
    unread = [name for name in categories.names if name not in read.categorical]
    if read.numeric and unread:
        warn(
            f"{joint.prior} ignores the covariates {listing(unread)}, which are text or "
            "categories and so are not in space.covariates. Read them by space.codes(name), "
            "convert them to numbers, as pandas.get_dummies does, or drop them."
        )
