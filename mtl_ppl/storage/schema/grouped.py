"""The posterior of a fit with several grouping factors, and the further factors' levels.

Its vector has the tasks' coefficients, each further factor's effects and the common coefficients,
level by level. Arrays lead with an axis of components, or stack the components' rows.
"""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from scipy import sparse

from mtl_ppl.core.joint import Joint
from mtl_ppl.data.table import Terms
from mtl_ppl.results.task_index.grouped import GroupedTaskIndex, Levels
from mtl_ppl.solvers.grouped.components import Components, spans_of
from mtl_ppl.solvers.grouped.covariance import Covariance, Stage, Triangular
from mtl_ppl.solvers.grouped.posterior import FactorFit, GroupedPosterior
from mtl_ppl.solvers.grouped.sampled import SampledGroupedPosterior
from mtl_ppl.solvers.grouped.saving import SavedLevels, SavedPosterior
from mtl_ppl.storage.schema.context import CONTEXT
from mtl_ppl.storage.schema.gram import (
    ESTIMATE,
    LIKELIHOOD_PARAMETERS,
    TASK_GRAM,
    TRAITS,
    linear_sites_of,
)
from mtl_ppl.storage.schema.model import read_further_model, write_further_model
from mtl_ppl.storage.tables import (
    DERIVED,
    Codec,
    Conversion,
    Document,
    OneOf,
    Record,
    optional,
    sequence,
    without,
)
from mtl_ppl.storage.user_code import UserCode
from mtl_ppl.support.concurrency import Lazy

T = TypeVar("T")

# The components' covariances are stacked, because each netCDF variable takes long to write.

_STAGE = Record(Stage, start="first_effect", root="root", gain="gain")
_TRIANGULAR = Record(
    Triangular, stages=("stages", sequence(_STAGE)), dense_places="dense_effects", dense="dense"
)
_COVARIANCE = Record(
    Covariance,
    given=("given_shared_errors", _TRIANGULAR),
    by_level=("by_level", sequence()),
    loadings="loadings",  # its last rows are those of the "linear_sites"
)


def _write_covariances(of_components: Sequence[Covariance]) -> Document | None:
    if not of_components:
        return None
    covariances = list({id(own): own for own in of_components}.values())
    place = {id(own): index for index, own in enumerate(covariances)}
    givens = [own.given for own in covariances]
    stages = tuple(
        Stage(
            each[0].start,
            sparse.vstack([own.root for own in each], "csr"),
            sparse.vstack([own.gain for own in each], "csr"),
        )
        for each in zip(*(own.stages for own in givens), strict=True)
    )
    stacked = Covariance(
        Triangular(stages, givens[0].dense_places, np.stack([own.dense for own in givens])),
        by_level=tuple(map(np.stack, zip(*(own.by_level for own in covariances), strict=True))),
        loadings=np.hstack([own.loadings for own in covariances]),
    )
    return _COVARIANCE.write(stacked) | {
        "num_shared_errors": [own.loadings.shape[1] for own in covariances],
        "of_components": [place[id(own)] for own in of_components],  # or one for all
    }


def _read_covariances(section: Document | None) -> tuple[Covariance, ...]:
    if section is None:
        return ()
    stacked = _COVARIANCE.read(without(section, "num_shared_errors", "of_components"))
    given, num_errors = stacked.given, section["num_shared_errors"]

    def stage_of(index: int, stage: Stage) -> Stage:
        size = stage.root.shape[1]
        rows = slice(index * size, (index + 1) * size)
        return Stage(stage.start, stage.root[rows], stage.gain[rows])

    covariances = [
        Covariance(
            given._replace(
                stages=tuple(stage_of(index, stage) for stage in given.stages),
                dense=given.dense[index],
            ),
            by_level=tuple(own[index] for own in stacked.by_level),
            loadings=np.ascontiguousarray(loadings),
        )
        for index, loadings in enumerate(np.hsplit(stacked.loadings, np.cumsum(num_errors)[:-1]))
    ]
    return tuple(covariances[index] for index in section["of_components"])


_COMPONENTS = Record(
    Components,
    log_weights="log_weights",
    mean="mean",
    covariances=("covariances", Conversion(_write_covariances, _read_covariances)),
    values=("learned", sequence()),
    params=("likelihood_parameters", LIKELIHOOD_PARAMETERS),
    local_stats="likelihood_statistics",
    coef=("coef", sequence(ESTIMATE)),  # in the data's units
    population=("population", ESTIMATE),
)
_LAZY_COMPONENTS = optional(
    Conversion(
        lambda lazy: _COMPONENTS.write(lazy.value), lambda node: Lazy.of(_COMPONENTS.read(node))
    )
)
_FACTOR = Record(
    FactorFit, joint=DERIVED, traits=("traits", TRAITS), reported="shared", local="local"
)


def _grouped_posterior(cls: type[T], **further: str | tuple[str, Codec] | None) -> Record[T]:
    return Record(
        cls,
        factors=DERIVED,
        estimate=("estimate", _COMPONENTS),
        integrated=("uncertainty", _LAZY_COMPONENTS),
        relation="evidence_relation",
        bound="bound",
        potentials=("task_potentials", optional(TASK_GRAM)),
        as_fitted=("uncertainty_before_adapt", _LAZY_COMPONENTS),
        **further,
    )


GROUPED_POSTERIOR = OneOf[GroupedPosterior](
    {
        "grouped": _grouped_posterior(GroupedPosterior),
        "grouped_draws": _grouped_posterior(
            SampledGroupedPosterior,
            quantities="shared_draws",
            local_draws="local_draws",
            num_chains="num_chains",
        ),
    }
)


def write_grouped_posterior(posterior: GroupedPosterior) -> Document:
    factors = [_FACTOR.write(own) for own in posterior.factors]
    for factor in factors:
        # The other sites are the hyperpriors' own, and a fit never shows them.
        dims = factor["traits"]["dimensions"]
        factor["traits"]["dimensions"] = {name: dims[name] for name in factor["shared"]}
    section = GROUPED_POSTERIOR.write(posterior)
    return section | {"factors": factors, "linear_sites": linear_sites_of(posterior.joint)}


def read_grouped_posterior(section: Document, joints: Sequence[Joint]) -> GroupedPosterior:
    factors = tuple(
        _FACTOR.read(own, joint=joint)
        for own, joint in zip(section["factors"], joints, strict=True)
    )
    return GROUPED_POSTERIOR.read(without(section, "factors", "linear_sites"), factors=factors)


# What takes the place of the rows, if a file has left them out.

SAVED_LEVELS = Record(
    SavedLevels, position="positions", is_spanned="rows_span_the_terms", parents="parents"
)
SAVED_POSTERIOR = Record(
    SavedPosterior,
    estimate=("estimate", _COMPONENTS),
    integrated=("uncertainty", optional(_COMPONENTS)),
    potentials=("task_potentials", optional(TASK_GRAM)),
)


def require_consistent(index: GroupedTaskIndex) -> None:
    """Refuse sizes and positions that disagree. They become the indices of sparse matrices."""
    posterior, counts = index.posterior, [len(own.labels) for own in index.factors]
    size = spans_of(posterior.joints)[-1].stop
    if any(own.mean.shape[1:] != (size,) for own in (posterior.estimate, posterior.uncertain)):
        raise IndexError("the posterior does not have an effect for each level and term")
    if bool(index.saved_levels) != bool(index.training_rows.sizes_left_out):
        raise IndexError("the levels do not say whether their rows were left out")
    for saved, count in zip(index.saved_levels, counts, strict=bool(index.saved_levels)):
        ranges = [(saved.position, count)]
        ranges += [(x, len(index.saved_levels[i].position)) for i, x in saved.parents.items()]
        for places, limit in ranges:
            if places.shape != saved.is_spanned.shape or not np.isin(places, range(limit)).all():
                raise IndexError("a saved level, or its parent, is not among the levels")


# The further factors.

_LEVELS = Record(Levels, labels="labels", context=("context", CONTEXT), num_fitted="num_fitted")


def write_further_factor(levels: Levels, joint: Joint) -> Document:
    return {**_LEVELS.write(levels), "model": write_further_model(joint)}


def read_further_factor(
    section: Document, passed: UserCode, terms: Terms, reads: Sequence[str]
) -> tuple[Levels, Joint]:
    levels = _LEVELS.read(without(section, "model"))
    joint = read_further_model(
        section["model"],
        passed,
        terms,
        num_tasks=len(levels.labels),
        covariate_names=None,
        facts=levels.context.facts(levels.labels, reads),
    )
    return levels, joint
