"""The posteriors of the wide and penalised solvers.

On wide data θ = mean + basis · s + e. The mean and the basis are the shared columns, and e is the
task's deviation.
"""

from typing import TypeVar

from mtl_ppl.core.joint import Joint
from mtl_ppl.data.sparse_rows import SparseRows
from mtl_ppl.solvers.penalised.fitting import Selection
from mtl_ppl.solvers.wide.adapt import OriginalFit
from mtl_ppl.solvers.wide.coordinates import Coordinates
from mtl_ppl.solvers.wide.diagonal_form import DiagonalColumns, DiagonalCovariance
from mtl_ppl.solvers.wide.dual_covariance import Correction, DualCovariance, RowColumns, TaskDesign
from mtl_ppl.solvers.wide.empirical import WideSettings
from mtl_ppl.solvers.wide.ep_sites import EPSites
from mtl_ppl.solvers.wide.form import Normal, PosteriorCovariance
from mtl_ppl.solvers.wide.gaussian import CovarianceIndex, WideGaussian
from mtl_ppl.solvers.wide.layers import LayerPrior, Layers
from mtl_ppl.solvers.wide.layout import RowSubset
from mtl_ppl.solvers.wide.mode import WideMode
from mtl_ppl.solvers.wide.term_covariance import TermColumns, TermCovariance
from mtl_ppl.storage.schema.gram import ESTIMATE, LIKELIHOOD_PARAMETERS
from mtl_ppl.storage.tables import (
    DERIVED,
    Codec,
    Document,
    OneOf,
    Record,
    choice,
    mapping,
    optional,
    sequence,
    without,
)

T = TypeVar("T")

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
)
_COORDINATES = Record(
    Coordinates, num_varying="num_varying", location="prior_mean", places="terms", root="prior_root"
)
_PRIOR_VARIANCES = Record(Normal, shared="columns", own="deviations", weights="column_weights")
_DUAL_COLUMNS = Record(
    RowColumns,
    whole=("rows", Record(RowSubset, design="design", slopes="is_slope")),
    prior="prior_variances",
    middles="dual_precisions",
    scale="scales",
)
_DUAL_TASK = Record(TaskDesign, rows="rows", middle="dual_precision")
_CORRECTION = Record(Correction, marginal="variances", excess="excess_variances")
_DIAGONAL_COLUMNS = Record(DiagonalColumns, prior="prior_variances", precision="data_precisions")
_TERM_COLUMNS = Record(
    TermColumns, prior="prior_variances", used="terms_in_use", covariances="covariances"
)
_WIDE_COVARIANCE = OneOf[PosteriorCovariance](
    {
        "n by n": Record(
            DualCovariance,
            prior=("prior_variances", _PRIOR_VARIANCES),
            columns=("columns", _DUAL_COLUMNS),
            views=("tasks", mapping(_DUAL_TASK)),
            correction=("correction", optional(_CORRECTION)),
        ),
        "terms by terms": Record(
            TermCovariance,
            prior=("prior_variances", _PRIOR_VARIANCES),
            columns=("columns", _TERM_COLUMNS),
            roots="curvature_roots",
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
    layers=("layers", _LAYERS),
    coordinates=("coordinates", _COORDINATES),
    slopes="is_slope",
    has_tails="is_laplace",
    at_mode="sources_at_mode",
    own_variance="deviation_variances",
    own_logs="log_relative_deviation_variances",
    log_noise_sd="log_noise_sd",
    shared="column_means",
    own="deviation_means",
    spread=("covariance", _WIDE_COVARIANCE),
    sites=("gaussian_sites", Record(EPSites, precision="precision", shift="shift")),
    variance_share="variance_share",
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
        params=("likelihood_parameters", LIKELIHOOD_PARAMETERS),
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
WIDE_MODE = _row_posterior(
    WideMode,
    mean="coefficients",
    average=("population", ESTIMATE),
    settings=("search", _MODE_SEARCH),
    empirical=DERIVED,
    original=DERIVED,
)
PENALISED = _row_posterior(Selection, mean="coefficients")


def write_wide_gaussian(posterior: WideGaussian) -> Document:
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


def read_wide_gaussian(section: Document, joint: Joint) -> WideGaussian:
    fitted = _WIDE_FITTED.read(section["fitted"], likelihood=joint.likelihood)
    covariance_index = _TASK_COVARIANCES.read(section["task_covariances"])
    covariance_index = covariance_index._replace(
        spreads=tuple(spread or fitted.spread for spread in covariance_index.spreads)
    )
    rest = without(section, "kind", "fitted", "task_covariances")
    return _WIDE_GAUSSIAN.read(
        rest, joint=joint, original=fitted, covariance_index=covariance_index
    )
