"""The basis Λ in θ = Λ s + μ + e: its default prior, its starts and its M-step."""

from dataclasses import dataclass, replace
from typing import Literal

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints

from mtl_ppl.families.distributions import core_of, is_centred
from mtl_ppl.families.mixture import component, over
from mtl_ppl.families.opaque import is_real
from mtl_ppl.families.slots import Placement, Role
from mtl_ppl.priors.part import ComponentsByPath, MStep, Part
from mtl_ppl.priors.parts import directions
from mtl_ppl.priors.parts.basis_step import Regression, sparsest_rotation
from mtl_ppl.priors.parts.means import expanded
from mtl_ppl.priors.parts.walks import clock_of
from mtl_ppl.priors.sites import Quantity, full_name, parameter_name
from mtl_ppl.priors.space import Space
from mtl_ppl.priors.warm_start import WarmStart
from mtl_ppl.support.messages import require_flag, require_whole
from mtl_ppl.support.types import Values

_STARTS = 4


def basis(
    space: Space,
    rank: int,
    prior: dist.Distribution | None = None,
    *,
    per_time: bool = False,
    name: str = "basis",
) -> Array:
    """Sample a matrix of varying terms by sources, for `LatentStructure`.

    Args:
        space: The prior's argument.
        rank: The number of sources.
        prior: The distribution of each entry, in standard units; by default Normal(0, 1). EM has
            a closed form for a normal or Laplace one with mean zero and a constant scale.
        per_time: Whether it multiplies a `random_walk`, and is to be reported per unit of time.
        name: The name in `fit.shared` and in `priors=`.
    """
    require_whole("rank", rank, 1)
    require_flag("per_time", per_time)
    shape, site = (space.num_features, rank), parameter_name(name)
    prior = expanded(dist.Normal(0.0, 1.0) if prior is None else prior, shape, name)
    units = space._units.differences(clock_of(space).span ** 0.5 if per_time else 1.0)
    quantity = Quantity(
        dims=("feature", "source"),
        shape=shape,
        support=constraints.real_matrix,
        to_data=lambda matrix: units.matrix @ matrix,
        to_standard=lambda matrix: units.inverse_matrix @ matrix,
    )
    value = space._sites.quantity(
        name, quantity, lambda: numpyro.sample(site, prior.to_event(len(prior.batch_shape)))
    )
    space._sites.parts[Basis.of(full_name(site), rank, core_of(prior), per_time)] = value
    return value


@dataclass(frozen=True)
class Basis(Part):
    name: str
    rank: int
    kind: Literal["normal", "laplace"] | None  # of its entries' prior, if that has a closed form
    scale: float
    is_real: bool  # or else its entries are positive, or bounded
    per_time: bool

    @classmethod
    def of(cls, name: str, rank: int, entry: dist.Distribution, per_time: bool) -> "Basis":
        is_simple = is_centred(entry, (dist.Normal, dist.Laplace))
        if not is_simple or isinstance(entry.scale, jax.core.Tracer) or np.ndim(entry.scale):
            return cls(name, rank, None, 1.0, is_real(entry.support), per_time)
        kind: Literal["normal", "laplace"] = "normal" if type(entry) is dist.Normal else "laplace"
        return cls(name, rank, kind, float(entry.scale), True, per_time)

    @property
    def sites(self) -> tuple[str, ...]:
        return (self.name,)

    def start(
        self, placement: Placement, warm_start: WarmStart, rng: np.random.Generator | None
    ) -> Values:
        if self.rank > len(warm_start.spread):
            value = directions.lines(warm_start, self.rank, rng or np.random.default_rng(0))
        elif rng is None and placement.normal_sources:
            value = directions.principal(warm_start, self.rank)
        else:
            value = directions.independent(warm_start, self.rank, rng or np.random.default_rng(0))
        if self.per_time:
            value = value / np.sqrt(warm_start.duration)
        return {self.name: value if self.is_real else np.abs(value)}

    def num_starts(self, placement: Placement) -> int:
        # With normal sources and a normal basis, every rotation is as good as any other.
        return 1 if placement.normal_sources and self.kind == "normal" else _STARTS

    def has_closed_form(self, placement: Placement) -> bool:
        return placement.role is Role.BASIS and self.kind is not None

    def m_step(
        self, values: Values, components: ComponentsByPath, placement: Placement, hyperprior: bool
    ) -> MStep:
        stack, prior = components[placement.stack], None
        if hyperprior:
            prior = (dist.Normal if self.kind == "normal" else dist.Laplace)(0.0, self.scale)
        regression = jax.tree.map(lambda x: x.sum(axis=0), over(Regression.of, stack))
        best = regression.best(component(stack.family).basis, prior)
        rescaled = regression.rescale(best, prior)
        if isinstance(prior, dist.Laplace) and placement.normal_sources:
            rescaled = sparsest_rotation(rescaled)
        # The noise is fitted next. Rescaling and rotating change the sources too, so it is given
        # the basis that goes with their posterior.
        stack = stack._replace(family=replace(stack.family, basis=best[None]))
        return MStep({self.name: rescaled}, components | {placement.stack: stack})
