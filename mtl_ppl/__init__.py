"""Bayesian multi-task learning on NumPyro and JAX.

The names exported here are the public interface. Every submodule is private but `plots`, `sklearn`
and `unsupervised`, which are imported on first use.
"""

from importlib import import_module as _import_module

from mtl_ppl.data.tasks import Tasks
from mtl_ppl.evaluation.choice import select
from mtl_ppl.evaluation.comparison import compare_posteriors
from mtl_ppl.evaluation.contract import check_prior
from mtl_ppl.evaluation.leave_out import leave_one_task_out
from mtl_ppl.evaluation.path import selection_path
from mtl_ppl.evaluation.validation import compare_models, cross_validate
from mtl_ppl.fit import Fit
from mtl_ppl.inference.em import EM
from mtl_ppl.inference.map import MAP
from mtl_ppl.inference.nuts import NUTS
from mtl_ppl.inference.svi import SVI
from mtl_ppl.likelihoods.bernoulli import Bernoulli
from mtl_ppl.likelihoods.binomial import Binomial
from mtl_ppl.likelihoods.custom import Likelihood
from mtl_ppl.likelihoods.gaussian import Gaussian
from mtl_ppl.likelihoods.negative_binomial import NegativeBinomial
from mtl_ppl.likelihoods.ordinal import Ordinal
from mtl_ppl.likelihoods.poisson import Poisson
from mtl_ppl.model import Model
from mtl_ppl.models.clusters import Clusters
from mtl_ppl.models.duplicated import Duplicated
from mtl_ppl.models.evolving import Evolving
from mtl_ppl.models.independent import Independent
from mtl_ppl.models.joint_sparse import JointSparse
from mtl_ppl.models.latent import Latent
from mtl_ppl.models.mixture import Mixture
from mtl_ppl.models.noisy import Noisy
from mtl_ppl.models.pooled import Pooled
from mtl_ppl.models.process_clusters import ProcessClusters
from mtl_ppl.models.relevant_dimensions import RelevantDimensions
from mtl_ppl.models.shared_component import SharedComponent
from mtl_ppl.models.sparse_basis import SparseBasis
from mtl_ppl.models.sparse_sources import SparseSources
from mtl_ppl.models.subspace import Subspace
from mtl_ppl.saving import load

__version__ = "0.1.0"

__all__ = [
    "EM",
    "MAP",
    "NUTS",
    "SVI",
    "Bernoulli",
    "Binomial",
    "Clusters",
    "Duplicated",
    "Evolving",
    "Fit",
    "Gaussian",
    "Independent",
    "JointSparse",
    "Latent",
    "Likelihood",
    "Mixture",
    "Model",
    "NegativeBinomial",
    "Noisy",
    "Ordinal",
    "Poisson",
    "Pooled",
    "ProcessClusters",
    "RelevantDimensions",
    "SharedComponent",
    "SparseBasis",
    "SparseSources",
    "Subspace",
    "Tasks",
    "check_prior",
    "compare_models",
    "compare_posteriors",
    "cross_validate",
    "leave_one_task_out",
    "load",
    "select",
    "selection_path",
]


def __getattr__(name: str) -> object:
    if name in ("plots", "sklearn", "unsupervised"):
        return _import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
