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
from mtl_ppl.families.distributions import ToDataUnits, core_of
from mtl_ppl.families.elementwise import Elementwise
from mtl_ppl.families.mixture import FamilyMixture, Path, component, over, prefix_of, stacked
from mtl_ppl.families.opaque import Opaque
from mtl_ppl.families.slots import Placement, Role, Slot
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
    slots: tuple[Slot, ...] = ()


class Recognised(NamedTuple):
    mixture: FamilyMixture
    slots: tuple[Slot, ...]


def recognise(distribution: dist.Distribution, units: CoefficientMap) -> Recognised:
    """Return a distribution in the data's units as a mixture of families in standard units.

    A family without a kernel is left as it is, for `Conditional` to wrap.
    """
    blocks = list(_blocks(distribution, (_ToStandard(units),), (), len(units.gain)))
    width = max(block.log_weights.shape[1] for block in blocks)
    weights = [jnp.broadcast_to(b.log_weights, (len(b.paths), width)) for b in blocks]
    mixture = FamilyMixture(
        log_weights=jnp.concatenate(weights),
        families=tuple(block.family for block in blocks),
        paths=tuple(block.paths for block in blocks),
    )
    return Recognised(mixture, tuple(slot for block in blocks for slot in block.slots))


def _is_affine(distribution: dist.Distribution) -> bool:
    plain = type(distribution) is dist.TransformedDistribution
    return plain and all(isinstance(step, _AFFINE) for step in distribution.transforms)


def _blocks(
    distribution: dist.Distribution, maps: tuple[Any, ...], path: Path, size: int
) -> Iterator[_Block]:
    """Yield the law's blocks, after the affine maps, which are applied in order."""
    core = core_of(distribution)
    if _is_affine(core):
        yield from _blocks(core.base_dist, _chained(tuple(core.transforms), maps), path, size)
        return

    if type(core) in (dist.MixtureSameFamily, dist.MixtureGeneral) and core.event_dim == 1:
        log_weights = jax.nn.log_softmax(core.mixing_distribution.logits)
        log_weights = log_weights.reshape(-1, core.mixture_size).T
        if isinstance(core, dist.MixtureGeneral):
            blocks = [
                block._replace(log_weights=block.log_weights + log_weights[index])
                for index, member in enumerate(core.component_distributions)
                for block in _blocks(member, maps, (*path, index), size)
            ]
        else:
            blocks = _components(core.component_distribution, log_weights, maps, path, size)
        if blocks:
            first, *others = blocks
            yield first._replace(
                slots=(*first.slots, _weights_slot(core.mixing_distribution, path))
            )
            yield from others
            return

    family: Any = _structure(core, size, path)
    slots = () if family is None or maps else _matrix_slots(core, family, (path,))
    if family is None:
        whole = (
            distribution
            if distribution.event_dim
            else distribution.expand([*distribution.batch_shape[:-1], size]).to_event(1)
        )
        family = Opaque(whole, jnp.eye(size), jnp.zeros(size))
    yield _Block(jnp.zeros((1, 1)), _mapped(stacked(family), maps), (path,), slots)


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

    core = core_of(distribution)
    if _is_affine(core) and all(isinstance(step, ToDataUnits) for step in core.transforms):
        core, maps = core_of(core.base_dist), _chained(tuple(core.transforms), maps)
    paths = tuple((*path, index) for index in range(len(log_weights)))
    if type(core) in _LOCATION_SCALE:
        given = {name: lead(getattr(core, name), 1) for name in core.arg_constraints}
        singles = [_structure(type(core)(**component(given, p[-1])), size, p) for p in paths]
        return [
            _Block(log_weights[i, None], _mapped(stacked(family), maps), paths[i : i + 1])
            for i, family in enumerate(singles)
        ]
    family = _structure(core, size, path)
    if family is None or not isinstance(family.sources, Atom | Standard | None):
        return []
    slots = () if maps else _matrix_slots(core, family, paths)
    family = Structure(
        lead(family.mean, 1),
        lead(family.factor, 2),
        None if family.sources is None else lead(family.basis, 2),
        jax.tree.map(lambda value: lead(value, 1), family.sources),
        family.shown_as,
    )
    return [_Block(log_weights, _mapped(family, maps), paths, slots)]


def _chained(first: tuple[Any, ...], then: tuple[Any, ...]) -> tuple[Any, ...]:
    """Join two lists of maps. Skipping a round trip through the data's units keeps them exact."""
    if first and then and isinstance(first[-1], ToDataUnits) and isinstance(then[0], _ToStandard):
        return first[:-1] + then[1:]
    return first + then


def _weights_slot(labels: dist.Distribution, path: Path) -> Slot:
    if type(labels) is dist.CategoricalProbs:
        return Slot(labels.probs, Placement(Role.WEIGHTS, path))
    return Slot(labels.logits, Placement())


def _matrix_slots(
    distribution: dist.Distribution, family: Structure, stack: tuple[Path, ...]
) -> tuple[Slot, ...]:
    """Return the parameters that are, as they stand, the family's noise or its basis."""
    match type(distribution):
        case distributions.LatentStructure:
            roles = {Role.NOISE: distribution.noise, Role.BASIS: distribution.basis}
        case dist.Normal:
            roles = {Role.NOISE_SCALES: distribution.scale}
        case dist.MultivariateNormal:
            roles = {Role.NOISE: distribution.scale_tril}
        case dist.LowRankMultivariateNormal:
            roles = {Role.BASIS: distribution.cov_factor}
        case dist.MatrixNormal:
            roles = {Role.BASIS: distribution.scale_tril_column}
        case dist.Delta:
            roles = {}
        case _:
            roles = {Role.SOURCE_SCALES: distribution.scale}
    sources = family.sources
    placement = Placement(
        stack=stack,
        has_noise=family.factor.size > 0,
        has_sources=sources is not None,
        normal_sources=not isinstance(sources, Elementwise),
        symmetric_sources=not isinstance(sources, Elementwise) or sources.symmetric,
    )
    return tuple(Slot(value, placement._replace(role=role)) for role, value in roles.items())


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
