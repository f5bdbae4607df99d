"""The library's classes, under the tags that files know them by.

A tag and its fields are part of the format. Renaming a class is free; renaming or removing a
field, or changing what it means, needs a migration, and the files in tests/files show it.
"""

from typing import Any

import optax

import mtl_ppl as mtl
from mtl_ppl.core import analysis, joint
from mtl_ppl.core import e_step as expectation
from mtl_ppl.data import arrays, context, features, formula, matrices, table, units
from mtl_ppl.data import sparse_rows as cells
from mtl_ppl.families import conditional, elementwise
from mtl_ppl.kernels.potential import TaskGram
from mtl_ppl.likelihoods import custom, gaussian, task_noise
from mtl_ppl.posteriors import marginals, outcome
from mtl_ppl.posteriors.base import EMEstimate
from mtl_ppl.posteriors.gaussian import GaussianPosterior
from mtl_ppl.posteriors.mode.posterior import PointPosterior
from mtl_ppl.posteriors.sampled.posterior import SampledPosterior
from mtl_ppl.results.state import FitState
from mtl_ppl.results.task_index.gram import GramTaskIndex
from mtl_ppl.results.task_index.rows import RowTaskIndex
from mtl_ppl.results.training_rows import Batch, TrainingRows
from mtl_ppl.solvers.penalised.fitting import Selection
from mtl_ppl.solvers.wide import adapt, empirical, form, hyperpriors, layers
from mtl_ppl.solvers.wide import diagonal_form as diagonal
from mtl_ppl.solvers.wide import dual_covariance as row_spread
from mtl_ppl.solvers.wide import ep_sites as sites
from mtl_ppl.solvers.wide import layout as blocks
from mtl_ppl.solvers.wide.gaussian import Homes, WideGaussian
from mtl_ppl.solvers.wide.mode import WideMode
from mtl_ppl.solvers.wide.variances import Variances
from mtl_ppl.storage.tree import Kind, arguments, attributes, record
from mtl_ppl.unsupervised import _counts as counts
from mtl_ppl.unsupervised._novelty import clusters, postings
from mtl_ppl.unsupervised._novelty import detector as novelty
from mtl_ppl.unsupervised._topics import posterior, variational
from mtl_ppl.unsupervised._topics.dirichlet import DirichletProportions
from mtl_ppl.unsupervised._topics.fit import TopicFit
from mtl_ppl.unsupervised._topics.logistic_normal import LogisticNormalProportions

# Their names and arguments are public, and so never change.
_PUBLIC = (
    *(mtl.Clusters, mtl.Duplicated, mtl.Evolving, mtl.Independent, mtl.JointSparse, mtl.Latent),
    *(mtl.Mixture, mtl.Noisy, mtl.Pooled, mtl.ProcessClusters, mtl.RelevantDimensions),
    *(mtl.SharedComponent, mtl.SparseBasis, mtl.SparseSources, mtl.Subspace),
    *(mtl.Bernoulli, mtl.Binomial, mtl.Gaussian, mtl.NegativeBinomial, mtl.Ordinal, mtl.Poisson),
    *(mtl.MAP, mtl.NUTS, mtl.Fit, TopicFit, novelty.NoveltyDetector),
)
_DATA = {
    "state": FitState,
    "array_reader": arrays.ArrayReader,
    "batch": Batch,
    "cells": cells.SparseRows,
    "clock": context.Clock,
    "coefficient_map": units.CoefficientMap,
    "context": context.Context,
    "facts": context.Facts,
    "feature": features.Feature,
    "feature_map": features.FeatureMap,
    "formula_reader": formula.FormulaReader,
    "linear_kernel": features.Linear,
    "matrix": matrices.Matrix,
    "multi_output_reader": arrays.MultiOutputReader,
    "record": TrainingRows,
    "smooth_kernel": features.Nystrom,
    "table": table.Table,
    "terms": table.Terms,
    "units": units.Units,
}
_NARROW = {
    "anchor": EMEstimate,
    "beliefs": marginals.TaskMarginals,
    "common": marginals.Common,
    "estimate": marginals.Estimate,
    "free_site": analysis.FreeSite,
    "gaussian_posterior": GaussianPosterior,
    "guess": conditional.LocalGaussian,
    "likelihood_sites": custom.CustomParams,
    "memory": expectation.SufficientStats,
    "narrow_roster": GramTaskIndex,
    "noise": gaussian.NoiseParams,
    "noise_pool": task_noise.Pool,
    "outcome": outcome.Outcome,
    "outline": analysis.ModelAnalysis,
    "point_posterior": PointPosterior,
    "sampled_posterior": SampledPosterior,
    "source_sites": elementwise.SourceSites,
    "task_gram": TaskGram,
    "task_noise": task_noise.TaskNoise,
}
_WIDE = {
    "cell_sites": sites.EPSites,
    "diagonal_columns": diagonal.DiagonalColumns,
    "diagonal_spread": diagonal.DiagonalSpread,
    "frozen": adapt.Frozen,
    "homes": Homes,
    "hyperpriors": hyperpriors.Hyperpriors,
    "layer_variances": form.Normal,
    "layers": layers.Layers,
    "row_columns": row_spread.RowColumns,
    "row_spread": row_spread.RowSpread,
    "selection": Selection,
    "variances": Variances,
    "view": row_spread.TaskDesign,
    "wide_gaussian": WideGaussian,
    "wide_mode": WideMode,
    "wide_roster": RowTaskIndex,
    "wide_settings": empirical.WideSettings,
}
_UNSUPERVISED = {
    "detector_basis": novelty.Learned,
    "dirichlet_proportions": DirichletProportions,
    "logistic_normal_proportions": LogisticNormalProportions,
    "rate": clusters.Rate,
    "rules": clusters.Rules,
    "sampled_topics": posterior.Sampled,
    "topic_estimate": variational.TopicEstimate,
    "variational_topics": posterior.Variational,
    "vocabulary": counts.Vocabulary,
}


def _choice(tag: str, cls: Any) -> Kind:
    return Kind(tag, cls, lambda member: {"name": member.name}, lambda name: cls[name])


def _split_svi(engine: mtl.SVI) -> dict[str, Any]:
    """An optimiser and a guide are code, and a fit only ever mentions them."""
    guide = None if engine.guide is None else getattr(engine.guide, "__name__", "...")
    settings = {"steps": engine.steps, "batch_size": engine.batch_size}
    return settings | {"optimizer": engine.optimizer is not None, "guide": guide}


def _split_em(engine: mtl.EM) -> dict[str, Any]:
    """`dtype` is optional in a file."""
    return {n: x for n, x in vars(engine).items() if (n, x) != ("dtype", "float64")}


def _svi(steps: int | None, batch_size: int | None, optimizer: bool, guide: str | None) -> mtl.SVI:
    def absent() -> None:
        raise ValueError("A saved fit holds only the name of its guide.")

    absent.__name__ = str(guide)
    return mtl.SVI(steps, batch_size, optax.identity() if optimizer else None, guide and absent)  # type: ignore[arg-type]


KINDS = [
    *(record(cls.__name__, cls) for cls in _PUBLIC),
    *(record(*each) for each in (_DATA | _NARROW | _WIDE | _UNSUPERVISED).items()),
    _choice("layer_law", layers.LayerPrior),
    _choice("stop_reason", outcome.StopReason),
    _choice("ties", joint.Ties),
    Kind("EM", mtl.EM, _split_em, mtl.EM),
    Kind("SVI", mtl.SVI, _split_svi, _svi),
    arguments("block", blocks.Block, "design", "slopes"),
    arguments("mapped_reader", features.MappedReader, "source", "features"),
    attributes("Detector", novelty.Detector, "_learned", "_num_seen", "_clusters"),
    attributes(
        "stream",
        clusters.StreamClusters,
        *("_base", "_rules", "_postings", "sizes", "_lengths", "_num_added"),
    ),
    attributes(
        "postings",
        postings.Postings,
        *("_starts", "_sizes", "_room", "_clusters", "_counts", "_end", "_scales"),
    ),
]
