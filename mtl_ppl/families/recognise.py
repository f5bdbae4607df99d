"""Recognise the families in the NumPyro distribution that a prior returns."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions.transforms import AffineTransform, LowerCholeskyAffine

from mtl_ppl.data.units import CoefficientMap
from mtl_ppl.families import distributions
from mtl_ppl.families.atoms import Atom
from mtl_ppl.families.dense import Dense
from mtl_ppl.families.distributions import ToDataUnits
from mtl_ppl.families.elementwise import Elementwise
from mtl_ppl.families.mixture import FamilyMixture, Path, component, over, prefix_of, stacked
from mtl_ppl.families.opaque import Opaque
from mtl_ppl.families.sources import Standard
from mtl_ppl.families.structure import Structure
from mtl_ppl.kernels.linalg import from_diagonal

_LOCATION_SCALE = (dist.Cauchy, dist.Laplace, dist.Logistic, dist.SoftLaplace, dist.StudentT)
_AFFINE = (ToDataUnits, AffineTransform, LowerCholeskyAffine)


class _ToStandard(NamedTuple):
    units: CoefficientMap

    def __call__(self, coefficients: Array) -> Array:
        return self.units.to_standard(coefficients)


class _Block(NamedTuple):
    log_weights: Array
    family: Any
    paths: tuple[Path, ...]


def read(distribution: dist.Distribution, units: CoefficientMap) -> FamilyMixture:
    """Return the law of coefficients in the data's units as a blend in standard units.

    A family without a kernel is left as it is, for `Conditional` to wrap.
    """
    blocks = list(_blocks(distribution, (_ToStandard(units),), (), len(units.gain)))
    width = max(block.log_weights.shape[1] for block in blocks)
    weights = [jnp.broadcast_to(b.log_weights, (len(b.paths), width)) for b in blocks]
    _, families, paths = zip(*blocks, strict=True)
    return FamilyMixture(jnp.concatenate(weights), families, paths)


def core_of(distribution: dist.Distribution) -> dist.Distribution:
    while isinstance(distribution, dist.Independent | dist.ExpandedDistribution):
        distribution = distribution.base_dist
    return distribution


def _is_affine(distribution: dist.Distribution) -> bool:
    plain = type(distribution) is dist.TransformedDistribution
    return plain and all(isinstance(step, _AFFINE) for step in distribution.transforms)


def _blocks(
    distribution: dist.Distribution, maps: tuple[Any, ...], path: Path, size: int
) -> Iterator[_Block]:
    """Yield the law's blocks, after the affine maps, which are applied in order."""
    core = core_of(distribution)
    if _is_affine(core):
        own = tuple(core.transforms)
        # Skipping a round trip through the data's units keeps huge ones exact.
        if own and maps and isinstance(own[-1], ToDataUnits) and isinstance(maps[0], _ToStandard):
            own, maps = own[:-1], maps[1:]
        yield from _blocks(core.base_dist, own + maps, path, size)
        return

    if type(core) in (dist.MixtureSameFamily, dist.MixtureGeneral) and core.event_dim == 1:
        log_weights = jax.nn.log_softmax(core.mixing_distribution.logits)
        log_weights = log_weights.reshape(-1, core.mixture_size).T
        if isinstance(core, dist.MixtureGeneral):
            for index, member in enumerate(core.component_distributions):
                for block in _blocks(member, maps, (*path, index), size):
                    yield block._replace(log_weights=block.log_weights + log_weights[index])
            return
        if blocks := _components(core.component_distribution, log_weights, maps, path, size):
            yield from (b._replace(family=_mapped(b.family, maps)) for b in blocks)
            return

    family: Any = _structure(core, size, path)
    if family is None:
        whole = (
            distribution
            if distribution.event_dim
            else distribution.expand([*distribution.batch_shape[:-1], size]).to_event(1)
        )
        family = Opaque(whole, jnp.eye(size), jnp.zeros(size))
    yield _Block(jnp.zeros((1, 1)), _mapped(stacked(family), maps), (path,))


def _components(
    distribution: dist.Distribution,
    log_weights: Array,
    maps: tuple[Any, ...],
    path: Path,
    size: int,
) -> list[_Block]:
    """Read a law whose last batch axis is a mixture's components."""

    def lead(leaf: Any, event_dim: int) -> Array:
        leaf = jnp.expand_dims(jnp.asarray(leaf), range(event_dim + 2 - jnp.ndim(leaf)))
        return leaf[0] if len(leaf) == 1 else leaf.swapaxes(0, 1)

    core, own = core_of(distribution), ()
    if _is_affine(core) and all(isinstance(step, ToDataUnits) for step in core.transforms):
        core, own = core_of(core.base_dist), tuple(core.transforms)
    paths = tuple((*path, index) for index in range(len(log_weights)))
    if type(core) in _LOCATION_SCALE:
        given = {name: lead(getattr(core, name), 1) for name in core.arg_constraints}
        singles = [_structure(type(core)(**component(given, p[-1])), size, p) for p in paths]
        return [
            _Block(log_weights[i, None], _mapped(stacked(family), own), paths[i : i + 1])
            for i, family in enumerate(singles)
        ]
    family = _structure(core, size, path)
    if family is None or not isinstance(family.sources, Atom | Standard | None):
        return []
    family = Structure(
        lead(family.mean, 1),
        lead(family.factor, 2),
        None if family.sources is None else lead(family.basis, 2),
        jax.tree.map(lambda value: lead(value, 1), family.sources),
        family.shown_as,
    )
    return [_Block(log_weights, _mapped(family, own), paths)]


def _structure(distribution: dist.Distribution, size: int, path: Path) -> Structure | None:
    def vector(values: Any) -> Array:
        values = jnp.asarray(values, dtype=float)
        values = jnp.broadcast_to(values, (*values.shape[:-1], size))
        return values[0] if values.shape == (1, size) else values

    def matrix(values: Array) -> Array:
        return values[0] if values.shape[:-2] == (1,) else values

    nothing = jnp.zeros((size, 0))
    # A subclass may have another density, so only the types themselves are recognised.
    match type(distribution):
        case distributions.LatentStructure:
            name = distribution.shown_as and prefix_of(path) + distribution.shown_as
            return Structure(
                distribution.loc,
                distribution.noise,
                distribution.basis,
                distribution.sources,
                name,
                distribution.unit,
            )
        case dist.Delta:
            return Structure(vector(distribution.v), nothing)
        case dist.Normal:
            return Structure(vector(distribution.loc), from_diagonal(vector(distribution.scale)))
        case dist.MultivariateNormal:
            return Structure(vector(distribution.loc), matrix(distribution.scale_tril))
        case dist.LowRankMultivariateNormal:
            noise = from_diagonal(jnp.sqrt(vector(distribution.cov_diag)))
            return Structure(
                vector(distribution.loc), noise, matrix(distribution.cov_factor), Standard()
            )
        case dist.MatrixNormal:
            return Structure(
                distribution.loc,
                nothing,
                distribution.scale_tril_column,
                Dense(distribution.scale_tril_row),
            )
    if type(distribution) not in _LOCATION_SCALE:
        return None
    shape = {name: vector(getattr(distribution, name)) for name in distribution.arg_constraints}
    loc, scale = shape.pop("loc"), shape.pop("scale")
    standard = Elementwise(type(distribution)(loc=0.0, scale=1.0, **shape))
    return Structure(loc, nothing, from_diagonal(scale), standard)


def _mapped(family: Any, maps: tuple[Any, ...]) -> Any:
    for step in maps:
        size = family.mean.shape[-1]
        match step:
            case _ToStandard():
                matrix = step.units.inverse_matrix
            case ToDataUnits():
                matrix = step.units.matrix
            case AffineTransform():
                matrix = from_diagonal(step.scale * jnp.ones(size))
            case _:
                matrix = step.scale_tril
        family = _moved(family, matrix, step)
    return family


def _moved(family: Any, matrix: Array, step: Any) -> Any:
    return over(lambda one: one.mapped(matrix, step(one.mean)), family, compact=True)
