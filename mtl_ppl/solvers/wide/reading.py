"""Read the model for the wide solver from its NumPyro statements.

The statements are traced, and so a matrix of terms by terms that nothing here uses is never made.
The sites that the solver learns are called scales. It integrates all the others out: the basis,
and the linear sites, which make up the mean and the common coefficients.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.transforms import biject_to

from mtl_ppl.core.joint import Joint
from mtl_ppl.core.traced import Traced, unconstrained_shape
from mtl_ppl.data.columns import Floats
from mtl_ppl.data.labels import Indices
from mtl_ppl.data.table import all_apart
from mtl_ppl.families.distributions import GeneralisedNormal, core_of, is_centred
from mtl_ppl.families.elementwise import Elementwise
from mtl_ppl.families.mixture import component
from mtl_ppl.priors.part import Part
from mtl_ppl.priors.parts.bases import Basis
from mtl_ppl.priors.parts.covariances import Covariance
from mtl_ppl.priors.parts.feature_scales import FeatureScales
from mtl_ppl.priors.sites import Site
from mtl_ppl.priors.zoo.independent import Independent
from mtl_ppl.priors.zoo.noisy import Noisy
from mtl_ppl.priors.zoo.pooled import Pooled
from mtl_ppl.priors.zoo.relevant_dimensions import RelevantDimensions
from mtl_ppl.priors.zoo.shared_component import SharedComponent
from mtl_ppl.priors.zoo.sparse_basis import SparseBasis
from mtl_ppl.priors.zoo.sparse_sources import SparseSources
from mtl_ppl.priors.zoo.subspace import Subspace
from mtl_ppl.runtime.compiled import jit
from mtl_ppl.runtime.options import CompilerSettings
from mtl_ppl.solvers.wide.layers import LayerPrior, Layers
from mtl_ppl.support.messages import listing
from mtl_ppl.support.types import Values

# The most varying terms of which the wide solver makes a dense prior or a reported covariance.
MOST_DENSE_TERMS = 300

# The priors whose functions are known to pass their parts on unchanged.
_LAYERED = (
    Independent,
    Noisy,
    Pooled,
    RelevantDimensions,
    SharedComponent,
    SparseBasis,
    SparseSources,
    Subspace,
)
# Up to this many varying terms, optimising the program takes longer than all its runs.
_MOST_UNOPTIMISED_TERMS = 2000
_MEAN = "mean_std"
_ENTRYWISE = (dist.Normal, dist.Laplace)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Outline:
    """What is known of the model before any number is."""

    layers: Layers  # but for the exponent
    scales: tuple[tuple[str, tuple[int, ...]], ...]  # the sites to learn, with their shapes
    positive: frozenset[str]  # those of them that are logarithms in unconstrained space
    block: tuple[tuple[str, int], ...]  # the normal linear sites that are not the mean's entries
    reported: tuple[str, ...]
    obstacle: str | None


class PriorValues(NamedTuple):
    """The model at one value of the scales, in standard units."""

    mean: Floats  # the variance of each varying term's mean, less the block's share of it
    own: Floats  # the variance of each varying term in a task's own layer
    basis: Floats  # the variance of the basis's entries, to be broadcast to terms by sources
    noise: float  # the variance of a normal likelihood, or 0
    exponent: float
    location: Floats  # the prior mean of every term, the common ones included
    scalars: Values  # every site that is one number, whether it is learned or fixed
    log_prior: float  # of the scales, in unconstrained space
    gradient: Values


def obstacle_to(joint: Joint) -> str | None:
    """Return why the wide solver cannot fit the prior as it is written, or None if it can."""
    prior = joint.prior
    is_known = any(type(prior).__call__ is kind.__call__ for kind in _LAYERED)
    if prior.is_custom or (isinstance(prior, _LAYERED) and not is_known):
        return "it cannot tell whether the entries under a function of your own are independent"
    is_full = isinstance(prior, Noisy) and prior.covariance == "full"
    if not is_known or (is_full and not all_apart(joint.terms.bars)):
        return 'it needs a built-in prior with independent entries, such as Noisy("diagonal")'
    if given := sorted(joint.overrides.keys() & {"basis", "covariance"}):
        return f"it cannot take a whole matrix from priors=, as for {listing(given)}"
    for name in joint.overrides.keys() & {"basis_std", "basis_shape"}:
        if not is_centred(core_of(joint.overrides[name]), _ENTRYWISE):
            return f"it needs the entries of {name!r} to be normal or Laplace, around zero"
    return outline_of(joint).obstacle


def outline_of(joint: Joint) -> Outline:
    with jax.enable_x64(True):
        return _outline.eval_shape(joint)


class TracedPrior:
    """The compiled model, as a function of the scales in unconstrained space."""

    def __init__(self, joint: Joint, hyperprior: bool) -> None:
        self.joint, self.outline = joint, outline_of(joint)
        is_small = len(joint.terms.varying) <= _MOST_UNOPTIMISED_TERMS
        compiler = CompilerSettings(one_thread=True, level=0 if is_small else None)
        self._program = _values.executable(
            hyperprior, self.outline, joint, self.origin(), compiler=compiler
        )

    def origin(self) -> Values:
        return {name: np.zeros(shape) for name, shape in self.outline.scales}

    def __call__(self, point: Values) -> PriorValues:
        point = {name: np.asarray(point[name], float) for name, _ in self.outline.scales}
        return jax.tree.map(np.asarray, self._program(self.joint, point))

    def block_root(self) -> tuple[Indices, Floats]:
        """Return some terms, and T for which the block adds T z to their means, with z standard."""
        terms = self.joint.terms
        places = np.arange(len(terms.names))
        if len(terms.varying) > MOST_DENSE_TERMS:
            constant = terms.varying_constant or terms.intercepts
            places = np.r_[constant, places[len(terms.varying) :]].astype(np.intp)
        if not self.outline.block:
            return places[:0], np.zeros((0, 0))
        compiler = CompilerSettings(one_thread=True, level=0)
        program = _block_root.executable(self.outline, self.joint, places, compiler=compiler)
        return places, np.asarray(program(self.joint, places))


def _trace(joint: Joint, point: Values, standard: Values) -> Traced:
    """Run the statements. A linear site is at its mean, unless it has `standard` normal values."""

    def value_of(site: Site) -> Array:
        name, distribution = site["name"], site["fn"]
        core, shape = core_of(distribution), unconstrained_shape(site)
        if not _is_linear(site):
            return biject_to(distribution.support)(point.get(name, jnp.zeros(shape)))
        value = jnp.broadcast_to(getattr(core, "loc", 0.0), shape)
        if name not in standard:
            return value
        if type(core) is dist.Normal:
            return value + core.scale * standard[name].reshape(shape)
        return value + core.scale_tril @ standard[name]

    return joint.trace_with(value_of)


def _is_linear(site: Site) -> bool:
    return bool(site["infer"].get("linear"))


def _part(traced: Traced, *kinds: type[Part]) -> Part | None:
    return next((part for part in traced.sites.parts if isinstance(part, kinds)), None)


@jit
def _outline(joint: Joint) -> Outline:
    traced = _trace(joint, {}, {})
    latent, num_varying = traced.latent(local=False), len(joint.terms.varying)
    cores = {name: core_of(site["fn"]) for name, site in latent.items()}
    family = component(traced.shared.mixture.families[0])
    mean = own = basis = obstacle = None
    entrywise, rank = [], 0

    if "mean" in traced.sites.dims:
        mean = LayerPrior.NORMAL
    if type(cores.get(_MEAN)) in _ENTRYWISE:
        entrywise.append(_MEAN)
        mean = _entries_of(cores[_MEAN], is_varied=_MEAN in joint.overrides)
    if isinstance(part := _part(traced, Basis), Basis):
        rank, core = part.rank, cores.get(part.name)
        entrywise.append(part.name)
        basis = _entries_of(core, is_varied=part.name in joint.overrides)
    if part := _part(traced, Covariance, FeatureScales):
        is_isotropic = isinstance(part, Covariance) and part.prior.form == "isotropic"
        own = LayerPrior.NORMAL if is_isotropic else LayerPrior.VARIED
        if family.sources is not None and not rank:
            own = LayerPrior.LAPLACE

    others = {name: site for name, site in latent.items() if name not in entrywise}
    block = {name: site["fn"].shape() for name, site in others.items() if _is_linear(site)}
    scales = {name: site for name, site in others.items() if name not in block}
    for name in block:
        if type(cores[name]) not in (dist.Normal, dist.MultivariateNormal):
            kinds = "normal or Laplace" if name == _MEAN else "normal"
            obstacle = f"it needs the prior of {name!r} to be {kinds}"
        elif name in ("mean", _MEAN) and num_varying > MOST_DENSE_TERMS:
            obstacle = f"it needs the entries of the mean to be independent, as {_MEAN!r} has them"
    if rank and joint.terms.bars:
        obstacle = "a basis would correlate terms that the formula has put in different bars"
    if "exponent" in scales:
        obstacle = "it cannot learn the sources' exponent"
    if joined := [name for name in scales if name in joint.overrides and cores[name].event_dim]:
        obstacle = f"it needs the entries of {listing(joined)} to be independent"
    return Outline(
        layers=Layers(mean=mean, own=own, basis=basis, rank=rank),
        scales=tuple((name, unconstrained_shape(site)) for name, site in scales.items()),
        positive=frozenset(name for name in scales if cores[name].support is constraints.positive),
        block=tuple((name, math.prod(shape)) for name, shape in block.items()),
        reported=tuple(name for name in traced.sites.dims if name not in traced.sites.ingredients),
        obstacle=obstacle,
    )


def _entries_of(distribution: dist.Distribution | None, is_varied: bool) -> LayerPrior:
    if type(distribution) is dist.Laplace:
        return LayerPrior.LAPLACE
    return LayerPrior.VARIED if is_varied else LayerPrior.NORMAL


@partial(jit, static_argnums=(0, 1))
def _values(hyperprior: bool, outline: Outline, joint: Joint, point: Values) -> PriorValues:
    def log_prior(point: Values) -> tuple[Array, PriorValues]:
        traced, total = _trace(joint, point, {}), jnp.zeros(())
        for name, shape in outline.scales:
            # With more terms than rows, the likelihood alone would not bound a variance per term.
            if hyperprior or shape:
                distribution, value = traced.trace[name]["fn"], traced.trace[name]["value"]
                jacobian = biject_to(distribution.support).log_abs_det_jacobian(point[name], value)
                total += distribution.log_prob(value).sum() + jnp.sum(jacobian)
        return total, _without_density(joint, traced)

    (total, values), gradient = jax.value_and_grad(log_prior, has_aux=True)(point)
    return values._replace(log_prior=total, gradient=gradient)


def _without_density(joint: Joint, traced: Traced) -> PriorValues:
    latent, shared = traced.latent(local=False), traced.shared
    values = {name: traced.trace[name]["value"] for name in traced.sites.dims}
    zeros = jnp.zeros(len(joint.terms.varying))
    mean, own, basis, exponent = zeros, zeros, jnp.zeros(()), 2.0

    if _MEAN in latent and type(core := core_of(latent[_MEAN]["fn"])) in _ENTRYWISE:
        mean += core.variance
    match part := _part(traced, Covariance, FeatureScales):
        case Covariance():
            own += part.deviations(values) ** 2
        case FeatureScales():
            own += traced.sites.parts[part] ** 2
    sources = component(shared.mixture.families[0]).sources
    if isinstance(sources, Elementwise):
        # The zoo's sources have unit variance, and are Laplace unless they have an exponent.
        each = sources.distribution
        exponent = each.exponent if isinstance(each, GeneralisedNormal) else 1.0
    if isinstance(part := _part(traced, Basis), Basis):
        basis += part.size(values) ** 2 * core_of(latent[part.name]["fn"]).variance
    noise = (shared.params.sd / joint.units.response) ** 2 if joint.likelihood.exact else 0.0
    # The fields are NumPy arrays once the compiled program has returned them.
    return PriorValues(
        mean=cast(Floats, mean),
        own=cast(Floats, own),
        basis=cast(Floats, basis),
        noise=noise,
        exponent=exponent,
        location=cast(Floats, _location(traced)),
        scalars={name: x for name, x in values.items() if not jnp.ndim(x) and name != "level"},
        log_prior=0.0,
        gradient={},
    )


def _location(traced: Traced) -> Array:
    """Return the tasks' mean, followed by the common coefficients."""
    return jnp.concatenate(
        [component(traced.shared.mixture.families[0]).mean, traced.shared.common]
    )


@partial(jit, static_argnums=0)
def _block_root(outline: Outline, joint: Joint, places: Indices) -> Array:
    names, sizes = zip(*outline.block, strict=True)

    def location(standard: Array) -> Array:
        by_site = dict(zip(names, jnp.split(standard, np.cumsum(sizes)[:-1]), strict=True))
        return _location(_trace(joint, {}, by_site))[places]

    return jax.jacfwd(location)(jnp.zeros(sum(sizes)))
