"""The model and the engine, by their public names and arguments."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from mtl_ppl.core.groups import NO_LIKELIHOOD
from mtl_ppl.core.joint import Joint
from mtl_ppl.core.traced import LocalStep, Ties
from mtl_ppl.data.table import Terms
from mtl_ppl.data.units import Centring, CoefficientMap, Units
from mtl_ppl.engines.base import Engine
from mtl_ppl.engines.em.engine import EM
from mtl_ppl.engines.map.engine import MAP
from mtl_ppl.engines.sampling.nuts import NUTS
from mtl_ppl.engines.sampling.svi import SVI
from mtl_ppl.likelihoods.base import BaseLikelihood, Classes
from mtl_ppl.likelihoods.bernoulli import Bernoulli
from mtl_ppl.likelihoods.binomial import Binomial
from mtl_ppl.likelihoods.gaussian import Gaussian
from mtl_ppl.likelihoods.negative_binomial import NegativeBinomial
from mtl_ppl.likelihoods.ordinal import Ordinal
from mtl_ppl.likelihoods.poisson import Poisson
from mtl_ppl.likelihoods.softmax import Categorical, DiscreteChoice
from mtl_ppl.likelihoods.task_noise import TaskNoise
from mtl_ppl.priors.base import Prior
from mtl_ppl.priors.linear_prior import LinearPrior, MeanPrior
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
from mtl_ppl.storage import probe
from mtl_ppl.storage.files import is_savable
from mtl_ppl.storage.manifest import UnsavableError
from mtl_ppl.storage.tables import (
    DERIVED,
    Conversion,
    Document,
    OneOf,
    Record,
    choice,
    labelled,
    optional,
    sequence,
    without,
)
from mtl_ppl.storage.user_code import Absent, UserCode
from mtl_ppl.support.deferred import optax

T = TypeVar("T")


def _public(cls: type[T], *arguments: str) -> Record[T]:
    """Return the record of a public class, whose arguments never change their names."""
    return Record(cls, **{argument: argument for argument in arguments})


_PRIOR = OneOf[Prior](
    {
        "Clusters": _public(Clusters, "n", "covariance", "tied"),
        "Duplicated": _public(Duplicated, "rank", "truncation"),
        "Evolving": _public(Evolving, "rank", "reverting", "within"),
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
        "Categorical": Record(Categorical, levels=("levels", sequence())),
        "DiscreteChoice": _public(DiscreteChoice),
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
        "EM": _public(
            EM, "hyperprior", "bound", "max_steps", "tolerance", "dtype", "solver", "reml"
        ),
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
    CoefficientMap,
    gain="gain",
    centre="column_centres",
    pivot="intercept",
    level="response_centre",
    class_shares="class_shares",
    bar=("centring_in_bar", optional(Record(Centring, centre="column_centres", pivot="intercept"))),
)
_UNITS = Record(
    Units,
    coefficients=("coefficients", _COEFFICIENT_UNITS),
    response="response_scale",
    precision="typical_precision",
    slope="slope_unit",
    link_centre="link_centre",
)
_MEAN_PRIOR = Record(
    MeanPrior,
    on_common="on_common",
    scale_tril="factor",
    collinear="collinear",
    inflation="inflation",
)
_LINEAR_PRIOR = Record(LinearPrior, common="common_factor", mean=("mean", optional(_MEAN_PRIOR)))
_TIES = choice({"none": Ties.NONE, "position": Ties.POSITION, "sites": Ties.SITES})
_MODEL = Record(
    Joint,
    units=("units", _UNITS),
    linear_prior=("linear_prior", optional(_LINEAR_PRIOR)),
    many_terms="mean_has_scale",
    ties=("ties_between_tasks", _TIES),
    local_step=("local_step", choice({step.value: step for step in LocalStep})),
    truncations=("truncations", sequence(labelled("site", "sticks"))),
    # These three may be code, so `write_model` and `read_model` handle them.
    prior=DERIVED,
    likelihood=DERIVED,
    overrides=DERIVED,
    terms=DERIVED,
    num_tasks=DERIVED,
    covariate_names=DERIVED,
    facts=DERIVED,
    postponed=DERIVED,
)


def write_model(joint: Joint) -> Document:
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


def read_model(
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
        return probe.checked(joint, point, _replaced_by_code(model), densities)
    return joint


def write_further_model(joint: Joint) -> Document:
    """Write the model of a further grouping factor, which has no likelihood."""
    return without(write_model(joint), "likelihood")


def read_further_model(
    model: Document, passed: UserCode, terms: Terms, **of_levels: object
) -> Joint:
    model = model | {"likelihood": _LIKELIHOOD.write(NO_LIKELIHOOD)}
    return read_model(model, passed, (), terms, **of_levels)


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
