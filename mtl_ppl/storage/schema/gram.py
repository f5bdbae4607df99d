"""The posterior of the gram solver.

Arrays per task lead with an axis of components or of draws.
"""

from typing import TypeVar

import jax

from mtl_ppl.core.analysis import ModelTraits, analyse
from mtl_ppl.core.e_step import SufficientStats
from mtl_ppl.core.joint import Joint
from mtl_ppl.families.conditional import LocalGaussian
from mtl_ppl.families.elementwise import SourceSites
from mtl_ppl.families.scale_mixture import ScaleWeights
from mtl_ppl.families.termwise import Fields
from mtl_ppl.kernels.potential import TaskGram
from mtl_ppl.likelihoods.custom import CustomParams
from mtl_ppl.likelihoods.gaussian import NoiseParams
from mtl_ppl.likelihoods.task_noise import Pool
from mtl_ppl.posteriors.base import EMEstimate, GramPosterior
from mtl_ppl.posteriors.gaussian import GaussianPosterior
from mtl_ppl.posteriors.marginals import Common, Estimate, TaskMarginals
from mtl_ppl.posteriors.mode.posterior import PointPosterior
from mtl_ppl.posteriors.sampled.posterior import SampledPosterior
from mtl_ppl.posteriors.strata import Stratum
from mtl_ppl.posteriors.uncertainty import Nodes, SharedUncertainty
from mtl_ppl.storage.tables import (
    DERIVED,
    Conversion,
    Document,
    OneOf,
    Record,
    labelled,
    optional,
    plain_or,
    sequence,
    without,
)
from mtl_ppl.support.concurrency import Lazy

T = TypeVar("T")

ESTIMATE = Record(Estimate, mean="mean", sd="sd")
# `sd` is in the data's units. The other likelihoods have an array of parameters, or none.
LIKELIHOOD_PARAMETERS = plain_or(
    {
        "noise": Record(NoiseParams, sd="sd", unit="response_scale"),
        "noise per task": Record(Pool, sd="sd", df="df", unit="response_scale"),
        "custom": Record(CustomParams, sites="sites", unit="response_scale"),
    }
)
_DIMENSIONS = Conversion(
    lambda pairs: {name: list(dims) for name, dims in pairs},
    lambda section: tuple((name, tuple(dims)) for name, dims in section.items()),
)
# What tracing the model showed. It is saved so that loading does not have to trace.
TRAITS = Record(
    ModelTraits,
    dims=("dimensions", _DIMENSIONS),
    reads=("reads", Conversion(sorted, frozenset)),
    components="components",
    copies="matrices_per_task",
    generic="needs_generic_step",
    exact="is_gaussian",
    by_task="differs_by_task",
    coupled="couples_tasks",
    paddable="allows_padding",
    extends="allows_new_tasks",
    learns_average="learns_average",
    has_atoms="has_atoms",
)
# Per stack of mixture components: what the other tasks say of each atom, if it has atoms.
_ATOM_SITES = optional(sequence(optional(labelled("precision", "shift")), list))
_LEARNED = Record(
    EMEstimate,
    values="values",
    bound="bound",
    restricted="restricted",
    averaged_evidence="evidence_bounds_the_mean",
    analysis=("traits", TRAITS),
    atom_sites=("atoms_for_new_task", _ATOM_SITES),
)
_VARIATIONAL = OneOf[LocalGaussian | SourceSites | ScaleWeights | Fields](
    {
        "local gaussian": Record(LocalGaussian, mean="mean", root="covariance_root"),
        "source sites": Record(SourceSites, precision="precision", shift="shift"),
        "scale weights": Record(ScaleWeights, weights="weights"),
        "termwise": Record(
            Fields, shift="shift", shift_variance="shift_variance", coupling="coupling"
        ),
    }
)
TASK_GRAM = Record(TaskGram, square="varying", cross="with_common_and_response")
_SUFFICIENT_STATISTICS = Record(
    SufficientStats,
    tasks=("gram", TASK_GRAM),
    level="log_likelihood_constant",
    local_stats="likelihood_statistics",
    atom_sites=("atoms", _ATOM_SITES),
    families=("variational", optional(sequence(optional(_VARIATIONAL), list))),
    extra_precision="extra_precision_for_predictions",
)
_TASK_POSTERIORS = Record(
    TaskMarginals,
    log_responsibilities="log_responsibilities",
    mean="mean",
    cov="covariance",
    with_common="covariance_with_common",
    excess_cov="covariance_left_out_of_predictions",
    local_stats="likelihood_statistics",
    local="local",
    place=DERIVED,  # a file's strata hold its tasks in order
)
_COMMON = Record(Common, mean="mean", root="covariance_root")
_NODES = Record(Nodes, values="values", weights="weights", stratum="stratum")
_STRATUM = Record(
    Stratum,
    log_weight="log_weight",
    tasks=("tasks", _TASK_POSTERIORS),
    common=("common", _COMMON),
    params=("likelihood_parameters", LIKELIHOOD_PARAMETERS),
)
_UNCERTAINTY = Record(
    SharedUncertainty,
    nodes=("nodes", _NODES),
    draws=("draws", optional(_NODES)),
    roots="linear_covariance_roots",
    strata=("strata", sequence(_STRATUM, list)),
)


def _gram_posterior(cls: type[T], **further: str | None) -> Record[T]:
    return Record(
        cls,
        joint=DERIVED,
        reported="shared",
        population=("population", ESTIMATE),
        em_estimate=("learned", _LEARNED),
        params=("likelihood_parameters", LIKELIHOOD_PARAMETERS),
        common=("common", _COMMON),
        tasks=("tasks", _TASK_POSTERIORS),
        sufficient_stats=("sufficient_statistics", _SUFFICIENT_STATISTICS),
        **further,
    )


GRAM_POSTERIOR = OneOf[GramPosterior](
    {
        "gaussian": _gram_posterior(
            GaussianPosterior,
            root="linear_covariance_root",
            uncertainty=DERIVED,
            standard_errors=DERIVED,
            quick_draws=DERIVED,
            log_evidence=DERIVED,
        ),
        "mode": _gram_posterior(PointPosterior, vacant="vacant_components"),
        "draws": _gram_posterior(
            SampledPosterior,
            values="learned_draws",
            quantities="shared_draws",
            num_chains="num_chains",
            seed="seed",
        ),
    }
)


def linear_sites_of(joint: Joint) -> list[Document]:
    """Return the names and shapes of the linear block's sites, in order."""
    with jax.enable_x64(True):
        sites = analyse(joint).sites("linear")
    return [{"name": site.name, "shape": list(site.shape)} for site in sites]


def write_gram_posterior(posterior: GramPosterior) -> Document:
    if isinstance(posterior, GaussianPosterior):
        posterior = posterior.completed()
    section = GRAM_POSTERIOR.write(posterior)
    # The other sites are the hyperpriors' own, and a fit never shows them.
    traits = section["learned"]["traits"]
    traits["dimensions"] = {name: traits["dimensions"][name] for name in posterior.reported}
    if isinstance(posterior, GaussianPosterior):
        # These label the rows of "linear_covariance_root".
        section["linear_sites"] = linear_sites_of(posterior.joint)
        if posterior.uncertainty is not None:
            section["uncertainty"] = _UNCERTAINTY.write(posterior.uncertainty.value)
    return section


def read_gram_posterior(section: Document, joint: Joint) -> GramPosterior:
    posterior = GRAM_POSTERIOR.read(without(section, "linear_sites", "uncertainty"), joint=joint)
    if "uncertainty" not in section:
        return posterior
    assert isinstance(posterior, GaussianPosterior)
    return posterior.with_uncertainty(Lazy.of(_UNCERTAINTY.read(section["uncertainty"])))
