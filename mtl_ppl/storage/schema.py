"""Format 2: the document that a saved `Fit` is, and how it maps to the library's classes.

Every key of the document is spelled out here as a string, and the strings are the format. The
keyword beside a key is the attribute that holds it, so renaming a class or an attribute changes
keywords and never a file. Numbers are in standard units, except under the keys "shared",
"shared_draws" and "population", and where a comment says otherwise.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

import jax

from mtl_ppl.core.analysis import ModelTraits, analyse
from mtl_ppl.core.e_step import SufficientStats
from mtl_ppl.core.joint import Joint, Ties
from mtl_ppl.data.arrays import ArrayReader, MultiOutputReader
from mtl_ppl.data.context import Context
from mtl_ppl.data.encoding import Encoding
from mtl_ppl.data.features import FeatureMap, Linear, MappedReader, Nystrom
from mtl_ppl.data.formula import FormulaReader
from mtl_ppl.data.matrices import Matrix
from mtl_ppl.data.sparse_rows import SparseRows
from mtl_ppl.data.table import Reader, Table, Terms
from mtl_ppl.data.units import CoefficientMap, Units
from mtl_ppl.engines.base import Engine
from mtl_ppl.engines.em.engine import EM
from mtl_ppl.engines.map.engine import MAP
from mtl_ppl.engines.sampling.nuts import NUTS
from mtl_ppl.engines.sampling.svi import SVI
from mtl_ppl.families.conditional import LocalGaussian
from mtl_ppl.families.elementwise import SourceSites
from mtl_ppl.kernels.potential import TaskGram
from mtl_ppl.likelihoods.base import BaseLikelihood, Classes
from mtl_ppl.likelihoods.bernoulli import Bernoulli
from mtl_ppl.likelihoods.binomial import Binomial
from mtl_ppl.likelihoods.custom import CustomParams
from mtl_ppl.likelihoods.gaussian import Gaussian, NoiseParams
from mtl_ppl.likelihoods.negative_binomial import NegativeBinomial
from mtl_ppl.likelihoods.ordinal import Ordinal
from mtl_ppl.likelihoods.poisson import Poisson
from mtl_ppl.likelihoods.task_noise import Pool, TaskNoise
from mtl_ppl.optimize.stopping import StopReason
from mtl_ppl.posteriors.base import EMEstimate, GramPosterior, Posterior
from mtl_ppl.posteriors.gaussian import GaussianPosterior
from mtl_ppl.posteriors.marginals import Common, Estimate, TaskMarginals
from mtl_ppl.posteriors.mode.posterior import PointPosterior
from mtl_ppl.posteriors.outcome import Outcome
from mtl_ppl.posteriors.sampled.posterior import SampledPosterior
from mtl_ppl.priors.base import Prior
from mtl_ppl.priors.zoo.clusters import Clusters
from mtl_ppl.priors.zoo.duplicated import Duplicated
from mtl_ppl.priors.zoo.evolving import Evolving
from mtl_ppl.priors.zoo.independent import Independent
from mtl_ppl.priors.zoo.joint_sparse import JointSparse
from mtl_ppl.priors.zoo.latent import Latent
from mtl_ppl.priors.zoo.mixture import Mixture
from mtl_ppl.priors.zoo.noisy import Noisy
from mtl_ppl.priors.zoo.pooled import Pooled
from mtl_ppl.priors.zoo.process_clusters import ProcessClusters
from mtl_ppl.priors.zoo.relevant_dimensions import RelevantDimensions
from mtl_ppl.priors.zoo.shared_component import SharedComponent
from mtl_ppl.priors.zoo.sparse_basis import SparseBasis
from mtl_ppl.priors.zoo.sparse_sources import SparseSources
from mtl_ppl.priors.zoo.subspace import Subspace
from mtl_ppl.results.state import FitState
from mtl_ppl.results.task_index.base import TaskIndex
from mtl_ppl.results.task_index.gram import GramTaskIndex
from mtl_ppl.results.task_index.rows import RowTaskIndex
from mtl_ppl.results.training_rows import Batch, TrainingRows
from mtl_ppl.solvers.penalised.fitting import Selection
from mtl_ppl.solvers.wide.adapt import OriginalFit
from mtl_ppl.solvers.wide.diagonal_form import DiagonalColumns, DiagonalCovariance
from mtl_ppl.solvers.wide.dual_covariance import DualCovariance, RowColumns, TaskDesign
from mtl_ppl.solvers.wide.empirical import WideSettings
from mtl_ppl.solvers.wide.ep_sites import EPSites
from mtl_ppl.solvers.wide.form import Normal, PosteriorCovariance
from mtl_ppl.solvers.wide.gaussian import CovarianceIndex, WideGaussian
from mtl_ppl.solvers.wide.hyperpriors import Hyperpriors
from mtl_ppl.solvers.wide.layers import LayerPrior, Layers
from mtl_ppl.solvers.wide.layout import RowSubset
from mtl_ppl.solvers.wide.mode import WideMode
from mtl_ppl.solvers.wide.variances import Variances
from mtl_ppl.storage import formulas, probe
from mtl_ppl.storage.files import is_savable
from mtl_ppl.storage.manifest import UnsavableError
from mtl_ppl.storage.tables import (
    DERIVED,
    Codec,
    Conversion,
    Document,
    OneOf,
    Record,
    choice,
    labelled,
    mapping,
    optional,
    plain_or,
    renamed,
    sequence,
    without,
)
from mtl_ppl.storage.user_code import Absent, UserCode
from mtl_ppl.support.deferred import optax

T = TypeVar("T")

# The model and the engine, by their public names and arguments.


def _public(cls: type[T], *arguments: str) -> Record[T]:
    """Return the record of a public class, whose arguments never change their names."""
    return Record(cls, **{argument: argument for argument in arguments})


_PRIOR = OneOf[Prior](
    {
        "Clusters": _public(Clusters, "n", "covariance", "tied"),
        "Duplicated": _public(Duplicated, "rank", "truncation"),
        "Evolving": _public(Evolving, "rank", "reverting"),
        "Independent": _public(Independent),
        "JointSparse": _public(JointSparse, "p", "strength"),
        "Latent": _public(Latent, "rank", "sources", "basis", "covariance"),
        "Noisy": _public(Noisy, "covariance"),
        "Pooled": _public(Pooled),
        "ProcessClusters": _public(ProcessClusters, "n", "kernel", "covariance", "rank", "seed"),
        "RelevantDimensions": _public(RelevantDimensions),
        "SharedComponent": _public(SharedComponent, "base", "own"),
        "SparseBasis": _public(SparseBasis, "rank"),
        "SparseSources": _public(SparseSources, "rank"),
        "Subspace": _public(Subspace, "rank", "exponent"),
    }
)
_PRIOR.records["Mixture"] = Record(Mixture, priors=("priors", sequence(_PRIOR)))

_LIKELIHOOD = OneOf[BaseLikelihood](
    {
        "Bernoulli": _public(Bernoulli),
        "Binomial": _public(Binomial),
        "Gaussian": _public(Gaussian, "per_task"),
        "NegativeBinomial": _public(NegativeBinomial),
        "Ordinal": Record(Ordinal, levels=("levels", sequence()), _centred=DERIVED),
        "Poisson": _public(Poisson),
    }
)


def _guide_named(name: str) -> Callable[[], None]:
    def guide() -> None:
        raise ValueError("A saved fit holds only the name of its guide.")

    guide.__name__ = name
    return guide


# An optimiser and a guide are code, and a finished fit uses them only to print its engine.
_OPTIMIZER = Conversion(lambda x: x is not None, lambda given: optax.identity() if given else None)
_GUIDE = Conversion(lambda guide: getattr(guide, "__name__", "..."), _guide_named)
ENGINE = OneOf[Engine](
    {
        "EM": _public(EM, "hyperprior", "bound", "max_steps", "tolerance", "dtype", "solver"),
        "MAP": _public(MAP, "max_steps", "tolerance", "solver"),
        "NUTS": _public(NUTS, "chains", "warmup", "draws", "target_accept"),
        "SVI": Record(
            SVI,
            steps="steps",
            batch_size="batch_size",
            optimizer=("optimizer", _OPTIMIZER),
            guide=("guide", optional(_GUIDE)),
        ),
    }
)

_COEFFICIENT_UNITS = Record(
    CoefficientMap, gain="gain", centre="column_centres", pivot="intercept", level="response_centre"
)
_UNITS = Record(Units, coefficients=("coefficients", _COEFFICIENT_UNITS), response="response_scale")
_TIES = choice({"none": Ties.NONE, "position": Ties.POSITION, "sites": Ties.SITES})
_MODEL = Record(
    Joint,
    units=("units", _UNITS),
    ties=("ties_between_tasks", _TIES),
    truncations=("truncations", sequence(labelled("site", "sticks"))),
    # These three may be code, so `_write_model` and `_read_model` handle them.
    prior=DERIVED,
    likelihood=DERIVED,
    overrides=DERIVED,
    terms=DERIVED,
    num_tasks=DERIVED,
    covariate_names=DERIVED,
    facts=DERIVED,
)


def _write_model(joint: Joint) -> Document:
    likelihood = joint.likelihood
    if isinstance(likelihood, TaskNoise):
        likelihood = Gaussian(per_task=True)
    model: Document = {
        "prior": _unless_code(_PRIOR.write, joint.prior, f"the prior {joint.prior}"),
        "likelihood": _unless_code(_LIKELIHOOD.write, likelihood, repr(likelihood)),
        "priors": {
            name: _unless_code(lambda x: x, override, f"a {type(override).__name__}")
            for name, override in joint.overrides.items()
        },
        "signature": None,
    }
    if _is_code(model["prior"]) or _is_code(model["likelihood"]):
        point = probe.choose_point(joint)
        densities = probe.log_densities(joint, point, _replaced_by_code(model))
        model["signature"] = {"point": point, "log_densities": densities}
    return model | _MODEL.write(joint)


def _read_model(
    model: Document, passed: UserCode, classes: Classes, terms: Terms, **of_tasks: object
) -> Joint:
    overrides = passed.choose_overrides(
        {
            name: Absent(node["description"]) if _is_code(node) else node
            for name, node in model["priors"].items()
        }
    )
    prior = passed.choose_prior(_or_absent(_PRIOR.read, model["prior"]))
    likelihood = passed.choose_likelihood(_or_absent(_LIKELIHOOD.read, model["likelihood"]))
    if not _is_code(model["likelihood"]):
        likelihood = likelihood.bound_to(classes, terms)
    joint = _MODEL.read(
        without(model, "prior", "likelihood", "priors", "signature"),
        prior=prior,
        likelihood=likelihood,
        overrides=overrides,
        terms=terms,
        **of_tasks,
    )
    if (signature := model["signature"]) is not None:
        point, densities = signature["point"], signature["log_densities"]
        probe.require_same(joint, point, _replaced_by_code(model), densities)
    return joint


def _unless_code(write: Callable[[T], object], part: T, description: str) -> object:
    """Return a part of the model as plain data, or only its description if it is code."""
    with suppress(UnsavableError):
        if is_savable(node := write(part)):
            return node
    return {"kind": "code", "description": description}


def _or_absent(read: Callable[[Document], T], node: Document) -> T | Absent:
    return Absent(node["description"]) if _is_code(node) else read(node)


def _is_code(node: object) -> bool:
    return isinstance(node, dict) and node["kind"] == "code"


def _replaced_by_code(model: Document) -> frozenset[str]:
    return frozenset(name for name, node in model["priors"].items() if _is_code(node))


# How to read data.

_TERMS = Record(
    Terms,
    varying=("varying", sequence()),
    common=("common", sequence()),
    intercept="intercept",
    display_order=("display_order", sequence()),
    mapped=DERIVED,  # the terms of kernel features follow from their `FeatureMap`
)
# `formulas` finds what it has to check by the first two keys.
_EXPRESSION = Record(
    Encoding,
    Encoding.restore,
    text="expression",
    numeric="numeric_columns",
    names=("names", sequence()),
    learned=("learned", optional(labelled("transforms", "levels"))),
    term_columns=DERIVED,
    spec=DERIVED,
)
MATRIX = Record(
    Matrix,
    argument="argument",
    names=("names", sequence()),
    source=("frame_columns", optional(sequence())),
    is_sparse="is_sparse",
    advice=DERIVED,
)
READER = OneOf[Reader](
    {
        "formula": Record(
            FormulaReader,
            formula="formula",
            terms=("terms", _TERMS),
            groups=("groups", sequence()),
            features=("features", _EXPRESSION),
            offsets=("offsets", sequence(_EXPRESSION)),
            response=("response", plain_or({"expression": _EXPRESSION})),
            failures=("failures", optional(_EXPRESSION)),
            weights_column="weights_column",
            offset_column="offset_column",
            trials_column="trials_column",
            needs_offset_array="needs_offset_array",
            needs_trials_array="needs_trials_array",
        ),
        "arrays": Record(
            ArrayReader,
            terms=("terms", _TERMS),
            x=("varying", MATRIX),
            common=("common", optional(MATRIX)),
            has_offset="has_offset",
            has_trials="has_trials",
            description=DERIVED,
        ),
        "multi-output arrays": Record(
            MultiOutputReader,
            terms=("terms", _TERMS),
            x=("varying", MATRIX),
            outputs="outputs",
            description=DERIVED,
        ),
    }
)
_KERNEL = OneOf[Linear | Nystrom](
    {
        "linear": Record(Linear, centre="centre", scale="scale", amplitude="amplitude"),
        "rbf": Record(
            Nystrom,
            centre="centre",
            lengthscale="lengthscale",
            amplitude="amplitude",
            landmarks="landmarks",
            projection="projection",
        ),
    }
)
_FEATURE_MAP = Record(
    FeatureMap,
    source=("input_terms", _TERMS),
    kernels=("kernels", sequence(_KERNEL)),
    points="example_inputs",
    used="used_by_cluster",
)
READER.records["kernel features"] = Record(
    MappedReader, source=("inputs", READER), features=("features", _FEATURE_MAP)
)

# The tasks' labels, times and covariates.

_CONTEXT = Record(
    Context,
    levels="ordered_labels",
    period=("period", optional(labelled("start", "span"))),
    covariates="covariates",  # as the user gave them
    centre="covariate_centres",
    scale="covariate_scales",
)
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

# The posterior of the gram solver. Arrays per task lead with an axis of components or of draws.

_ESTIMATE = Record(Estimate, mean="mean", sd="sd")
# `sd` is in the data's units. The other likelihoods have an array of parameters, or none.
_LIKELIHOOD_PARAMETERS = plain_or(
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
_TRAITS = Record(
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
    analysis=("traits", _TRAITS),
    atom_sites=("atoms_for_new_task", _ATOM_SITES),
)
_VARIATIONAL = OneOf[LocalGaussian | SourceSites](
    {
        "local gaussian": Record(LocalGaussian, mean="mean", root="covariance_root"),
        "source sites": Record(SourceSites, precision="precision", shift="shift"),
    }
)
_SUFFICIENT_STATISTICS = Record(
    SufficientStats,
    tasks=("gram", Record(TaskGram, square="varying", cross="with_common_and_response")),
    level="log_likelihood_constant",
    local_stats="likelihood_statistics",
    atom_sites=("atoms", _ATOM_SITES),
    families=("variational", optional(sequence(optional(_VARIATIONAL), list))),
)
_TASK_POSTERIORS = Record(
    TaskMarginals,
    log_responsibilities="log_responsibilities",
    mean="mean",
    cov="covariance",
    with_common="covariance_with_common",
    local_stats="likelihood_statistics",
    local="local",
)


def _gram_posterior(cls: type[T], **further: str) -> Record[T]:
    return Record(
        cls,
        joint=DERIVED,
        reported="shared",
        population=("population", _ESTIMATE),
        em_estimate=("learned", _LEARNED),
        params=("likelihood_parameters", _LIKELIHOOD_PARAMETERS),
        common=("common", Record(Common, mean="mean", root="covariance_root")),
        tasks=("tasks", _TASK_POSTERIORS),
        sufficient_stats=("sufficient_statistics", _SUFFICIENT_STATISTICS),
        **further,
    )


_GRAM_POSTERIOR = OneOf[GramPosterior](
    {
        "gaussian": _gram_posterior(GaussianPosterior, root="linear_covariance_root"),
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


def _write_gram_posterior(posterior: GramPosterior) -> Document:
    section = _GRAM_POSTERIOR.write(posterior)
    # The other sites are the hyperpriors' own, and a fit never shows them.
    traits = section["learned"]["traits"]
    traits["dimensions"] = {name: traits["dimensions"][name] for name in posterior.reported}
    if isinstance(posterior, GaussianPosterior):
        # These label the rows of "linear_covariance_root".
        with jax.enable_x64(True):
            sites = analyse(posterior.joint).sites("linear")
        section["linear_sites"] = [{"name": x.name, "shape": list(x.shape)} for x in sites]
    return section


# The posteriors of the wide and penalised solvers. On wide data θ = mean + basis · s + e. The mean
# and the basis are the shared columns, and e is the task's deviation.

_OBSERVATIONS = Record(
    SparseRows,
    design="design",
    row="row",
    task="task",
    y="response",
    weights="weights",
    offset="offset",
    trials="trials",
    num_tasks="num_tasks",
)
_LAYER = optional(
    choice(
        {"normal": LayerPrior.NORMAL, "laplace": LayerPrior.LAPLACE, "varied": LayerPrior.VARIED}
    )
)
_LAYERS = Record(
    Layers,
    mean=("mean", _LAYER),
    own=("deviation", _LAYER),
    basis=("basis", _LAYER),
    rank="rank",
    exponent="exponent",
    intercept_sd="intercept_sd",
)
# Only a running fit reads its hyperpriors and its cap, so a loaded one has none.
_NO_HYPERPRIORS = Hyperpriors(starts={}, learned={}, reference=1.0, norm=1.0, flat=True, df=None)
_WIDE_PRIOR = Record(
    Variances,
    partial(Variances, hyperpriors=_NO_HYPERPRIORS, capped=False),
    layers=("layers", _LAYERS),
    slopes="is_slope",
    intercept="is_varying_intercept",
    num_tasks="num_tasks",
    at_mode="sources_at_mode",
    df="variance_df",
    hyperpriors=DERIVED,
    capped=DERIVED,
)
# The logarithms are kept, because taking them again would change a prediction's last digit.
_WIDE_LEARNED = renamed(
    {
        "mean_scale": "log_mean_scale",
        "slope_scale": "log_slope_scale",
        "intercept_scale": "log_intercept_scale",
        "noise_sd": "log_noise_sd",
        "mean": "log_relative_mean_variances",
        "own": "log_relative_deviation_variances",
        "basis": "log_relative_basis_variances",
        "loadings": "loadings",
    }
)
_PRIOR_VARIANCES = Record(Normal, shared="columns", own="deviations", weights="column_weights")
_DUAL_COLUMNS = Record(
    RowColumns,
    whole=("rows", Record(RowSubset, design="design", slopes="is_slope")),
    prior="prior_variances",
    middles="dual_precisions",
)
_DUAL_TASK = Record(TaskDesign, rows="rows", middle="dual_precision")
_DIAGONAL_COLUMNS = Record(DiagonalColumns, prior="prior_variances", precision="data_precisions")
_WIDE_COVARIANCE = OneOf[PosteriorCovariance](
    {
        "n by n": Record(
            DualCovariance,
            prior=("prior_variances", _PRIOR_VARIANCES),
            columns=("columns", _DUAL_COLUMNS),
            views=("tasks", mapping(_DUAL_TASK)),
        ),
        "diagonal": Record(
            DiagonalCovariance,
            prior=("prior_variances", _PRIOR_VARIANCES),
            columns=("columns", _DIAGONAL_COLUMNS),
            kept="shrinkage",
        ),
    }
)
# The state at the end of the fit, which `adapt` does not change.
_WIDE_FITTED = Record(
    OriginalFit,
    likelihood=DERIVED,
    variances=("prior", _WIDE_PRIOR),
    state=("learned", _WIDE_LEARNED),
    shared="column_means",
    own="deviation_means",
    spread=("covariance", _WIDE_COVARIANCE),
    sites=("gaussian_sites", Record(EPSites, precision="precision", shift="shift")),
    typical_precision="mean_site_precision",
)
# Each `adapt` makes a covariance for the tasks that it updates. None stands for the fitted one.
_TASK_COVARIANCES = Record(
    CovarianceIndex,
    spreads=("covariances", sequence(optional(_WIDE_COVARIANCE))),
    spread="covariance_of_task",
    place="position_of_task",
)


def _row_posterior(cls: type[T], **further: str | tuple[str, Codec] | None) -> Record[T]:
    return Record(
        cls,
        joint=DERIVED,
        reported="shared",
        params=("likelihood_parameters", _LIKELIHOOD_PARAMETERS),
        observations=("observations", _OBSERVATIONS),
        **further,
    )


_WIDE_GAUSSIAN = _row_posterior(
    WideGaussian,
    own="deviation_means",
    weights="column_weights",
    used="terms_in_use",
    original=DERIVED,
    covariance_index=DERIVED,
)
_MODE_SEARCH = Record(
    WideSettings, max_steps="max_steps", tolerance="tolerance", hyperprior=DERIVED, at_mode=DERIVED
)
_WIDE_MODE = _row_posterior(
    WideMode,
    mean="coefficients",
    average=("population", _ESTIMATE),
    settings=("search", _MODE_SEARCH),
    empirical=DERIVED,
    original=DERIVED,
)
_PENALISED = _row_posterior(Selection, mean="coefficients")


def _write_wide_gaussian(posterior: WideGaussian) -> Document:
    fitted, covariance_index = posterior.original, posterior.covariance_index
    # The fitted covariance is written once, so that a loaded fit also holds only one.
    section = _TASK_COVARIANCES.write(covariance_index)
    for position, spread in enumerate(covariance_index.spreads):
        if spread is fitted.spread:
            section["covariances"][position] = None
    return _WIDE_GAUSSIAN.write(posterior) | {
        "fitted": _WIDE_FITTED.write(fitted),
        "task_covariances": section,
    }


def _read_wide_gaussian(section: Document, joint: Joint) -> WideGaussian:
    fitted = _WIDE_FITTED.read(section["fitted"], likelihood=joint.likelihood)
    covariance_index = _TASK_COVARIANCES.read(section["task_covariances"])
    covariance_index = covariance_index._replace(
        spreads=tuple(spread or fitted.spread for spread in covariance_index.spreads)
    )
    rest = without(section, "kind", "fitted", "task_covariances")
    return _WIDE_GAUSSIAN.read(
        rest, joint=joint, original=fitted, covariance_index=covariance_index
    )


def _write_posterior(posterior: Posterior) -> Document:
    match posterior:
        case GramPosterior():
            return _write_gram_posterior(posterior)
        case WideGaussian():
            return {"kind": "wide gaussian", **_write_wide_gaussian(posterior)}
        case WideMode():
            return {
                "kind": "wide mode",
                **_WIDE_MODE.write(posterior),
                "column_modes": posterior.original.shared,
                "gaussian": _write_wide_gaussian(posterior.empirical),
            }
        case Selection():
            return {"kind": "penalised", **_PENALISED.write(posterior)}
    raise UnsavableError(f"A file cannot hold a {type(posterior).__name__}.")


def _read_posterior(section: Document, joint: Joint) -> Posterior:
    match section["kind"]:
        case "wide gaussian":
            return _read_wide_gaussian(section, joint)
        case "wide mode":
            gaussian = _read_wide_gaussian(section["gaussian"], joint)
            at_mode = replace(gaussian.original, shared=section["column_modes"])
            rest = without(section, "kind", "gaussian", "column_modes")
            return _WIDE_MODE.read(rest, joint=joint, empirical=gaussian, original=at_mode)
        case "penalised":
            return _PENALISED.read(without(section, "kind"), joint=joint)
    return _GRAM_POSTERIOR.read(without(section, "linear_sites"), joint=joint)


# The run, and the training rows, which are in the data's units.

_STOP_REASON = choice(
    {
        "converged": StopReason.CONVERGED,
        "step_limit": StopReason.STEP_LIMIT,
        "stalled": StopReason.STALLED,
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
)
_TABLE = Record(
    Table,
    partial(Table, y=None),
    design="design",
    row="row",
    task="task",
    labels="labels",
    levels="ordered_labels",
    weights="weights",
    offset="offset",
    trials="trials",
    kept="is_complete",
    y=DERIVED,
    whole=DERIVED,
)
_ROWS = Record(
    TrainingRows,
    batches=("batches", sequence(Record(Batch, table=("table", _TABLE), y="response"))),
    sizes_left_out=("sizes_left_out", sequence()),
)

# The whole document.

_FIT = Record(
    FitState,
    title="title",
    engine=("engine", ENGINE),
    solver="solver",
    reader=("data", READER),
    classes=("classes", sequence()),
    outcome=("run", RUN),
    training_rows=("rows", _ROWS),
    task_index=DERIVED,
)


def write_fit(state: FitState) -> Document:
    """Return the document of a fit whose state `FitState.to_save` has prepared."""
    index = state.task_index
    if isinstance(index, RowTaskIndex):
        tasks = _ROW_TASKS.write(index)
    else:
        assert isinstance(index, GramTaskIndex)
        tasks = _GRAM_TASKS.write(index)
    document = {
        "kind": "fit",
        **_FIT.write(state),
        "model": _write_model(index.posterior.joint),
        "tasks": tasks | {"context": _CONTEXT.write(index.context)},
        "posterior": _write_posterior(index.posterior),
    }
    formulas.warn_if_untrusted(document["data"])
    return document


def read_fit(document: Document, passed: UserCode) -> FitState:
    """Return the fit that a document describes, with the user's code put back."""
    formulas.require_trusted(document["data"], passed.formula)
    # The model takes its terms and classes from the data, so the task index is added last.
    rest = without(document, "kind", "model", "tasks", "posterior")
    state = _FIT.read(rest, task_index=None)
    return replace(state, task_index=_read_task_index(document, passed, state))


def _read_task_index(document: Document, passed: UserCode, state: FitState) -> TaskIndex:
    tasks, section = document["tasks"], document["posterior"]
    context = _CONTEXT.read(tasks["context"])
    is_gram = section["kind"] in _GRAM_POSTERIOR.records
    joint = _read_model(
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
    return record.read(without(tasks, "context"), context=context, posterior=posterior)
