"""The basis Λ in θ = Λ s + μ + e: its default prior, its starts and its M-step."""

from dataclasses import dataclass, replace
from typing import Literal

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints

from mtl_ppl.data.units import MOST_NARROW
from mtl_ppl.families.distributions import core_of, is_centred
from mtl_ppl.families.mixture import component, over
from mtl_ppl.families.opaque import is_real
from mtl_ppl.families.slots import Placement, Role
from mtl_ppl.priors.part import SLOPE_UNIT, ComponentsByPath, MStep, Part
from mtl_ppl.priors.parts import directions
from mtl_ppl.priors.parts.basis_step import Regression, sparsest_rotation
from mtl_ppl.priors.parts.means import expanded
from mtl_ppl.priors.parts.scale_prior import ScaleLaw, ScalePrior
from mtl_ppl.priors.parts.walks import clock_of
from mtl_ppl.priors.sites import Quantity, full_name, parameter_name
from mtl_ppl.priors.space import Space
from mtl_ppl.priors.warm_start import WarmStart
from mtl_ppl.support.messages import require_flag, require_whole
from mtl_ppl.support.types import AnyArray, Values

_STARTS = 4


def basis(
    space: Space,
    rank: int,
    prior: dist.Distribution | None = None,
    *,
    in_slope_units: bool = False,
    per_time: bool = False,
    name: str = "basis",
) -> Array:
    """Sample a matrix of varying terms by sources, for `LatentStructure`.

    Args:
        space: The prior's argument.
        rank: The number of sources.
        prior: The distribution of each entry, in standard units; by default Normal(0, 1), or
            with over 100 terms Normal(0, `basis_scale`), which is learned. EM has a closed form
            for a normal or Laplace one with mean zero and a constant scale.
        in_slope_units: Whether to multiply the scale of such a prior by `space.slope_unit`.
        per_time: Whether it multiplies a `random_walk`, and is to be reported per unit of time.
        name: The name in `fit.shared` and in `priors=`.
    """
    require_whole("rank", rank, 1)
    require_flag("per_time", per_time)
    require_flag("in_slope_units", in_slope_units)
    shape, parameter = (space.num_features, rank), parameter_name(name)
    is_default = prior is None and full_name(parameter) not in space._sites.overrides
    has_scale = is_default and space.num_features > MOST_NARROW
    site, scale_site = (f"{name}_shape", f"{name}_scale") if has_scale else (parameter, None)
    prior = expanded(dist.Normal(0.0, 1.0) if prior is None else prior, shape, name)
    part = Basis.of(full_name(site), rank, core_of(prior), per_time)
    if scale_site:
        part = replace(part, scale_site=full_name(scale_site), parameter=full_name(parameter))
    elif in_slope_units:
        if part.kind is None:
            raise ValueError(
                "in_slope_units needs a normal or Laplace prior with mean zero and one constant "
                "scale, such as dist.Laplace(0, 1)."
            )
        part = replace(part, in_slope_units=True)
        prior = part.entries(space.slope_unit).expand(shape)

    def sample() -> Array:
        entries = numpyro.sample(site, prior.to_event(len(prior.batch_shape)))
        if scale_site is None:
            return entries
        return numpyro.sample(scale_site, ScalePrior(part.scale_law(space.slope_unit))) * entries

    units = space._units.differences(clock_of(space).span ** 0.5 if per_time else 1.0)
    quantity = Quantity(
        dims=("feature", "source"),
        shape=shape,
        support=constraints.real_matrix,
        to_data=lambda matrix: units.matrix @ matrix,
        to_standard=lambda matrix: units.inverse_matrix @ matrix,
    )
    value = space._sites.parts[part] = space._sites.quantity(name, quantity, sample)
    return value


@dataclass(frozen=True)
class Basis(Part):
    name: str  # of the site of its entries
    rank: int
    kind: Literal["normal", "laplace"] | None  # of its entries' prior, if that has a closed form
    scale: float
    is_real: bool  # or else its entries are positive, or bounded
    per_time: bool
    in_slope_units: bool = False
    # A learned scale multiplies entries of unit variance. If it were their prior's own scale, the
    # joint mode would have both at zero. A fit keeps the product, under the name `parameter`.
    scale_site: str | None = None
    parameter: str = ""

    @classmethod
    def of(cls, name: str, rank: int, entry: dist.Distribution, per_time: bool) -> "Basis":
        is_simple = is_centred(entry, (dist.Normal, dist.Laplace))
        if not is_simple or isinstance(entry.scale, jax.core.Tracer) or np.ndim(entry.scale):
            return cls(name, rank, None, 1.0, is_real(entry.support), per_time)
        kind: Literal["normal", "laplace"] = "normal" if type(entry) is dist.Normal else "laplace"
        return cls(name, rank, kind, float(entry.scale), True, per_time)

    @property
    def sites(self) -> tuple[str, ...]:
        return (self.name, self.scale_site) if self.scale_site else (self.name,)

    def size(self, values: Values) -> AnyArray | float:
        """Return the number that multiplies the site of the entries."""
        return values[self.scale_site] if self.scale_site else 1.0

    def entries(self, unit: AnyArray | float) -> dist.Distribution:
        """Return the normal or Laplace prior of the entries, with its scale times `unit`."""
        kind = dist.Normal if self.kind == "normal" else dist.Laplace
        return kind(0.0, self.scale * unit, validate_args=False)

    def scale_law(self, slope_unit: AnyArray | float) -> ScaleLaw:
        return ScaleLaw(slope_unit / np.sqrt(self.rank))

    def _with_scale(self, basis: AnyArray, scale: AnyArray | float | None = None) -> Values:
        """Return the sites that give this basis. By default, the entries have a length of 1."""
        if self.scale_site is None:
            return {self.name: basis}
        if scale is None:
            scale = float(np.linalg.norm(basis)) or 1.0
        return {self.name: basis / scale, self.scale_site: scale}

    def to_parameters(self, values: Values) -> Values:
        if self.scale_site is None:
            return super().to_parameters(values)
        return {self.parameter: values[self.scale_site][..., None, None] * values[self.name]}

    def to_sites(self, known: Values) -> Values:
        if self.scale_site is None:
            return super().to_sites(known)
        return self._with_scale(known[self.parameter], known.get(self.scale_site))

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
        return self._with_scale(value if self.is_real else np.abs(value))

    def num_starts(self, placement: Placement) -> int:
        # With normal sources and a normal basis, every rotation is as good as any other.
        return 1 if placement.normal_sources and self.kind == "normal" else _STARTS

    def has_closed_form(self, placement: Placement) -> bool:
        return placement.role is Role.BASIS and self.kind is not None

    def m_step(
        self, values: Values, components: ComponentsByPath, placement: Placement, hyperprior: bool
    ) -> MStep:
        stack, prior = components[placement.stack], None
        size = self.size(values)
        if hyperprior:
            prior = self.entries(values[SLOPE_UNIT] if self.in_slope_units else size)
        regression = jax.tree.map(lambda x: x.sum(axis=0), over(Regression.of, stack))
        best = regression.best(component(stack.family).basis, prior)
        rescaled = regression.rescale(best, prior)
        if isinstance(prior, dist.Laplace) and placement.normal_sources:
            rescaled = sparsest_rotation(rescaled)
        # The noise is fitted next. Rescaling and rotating change the sources too, so it is given
        # the basis that goes with their posterior.
        stack = stack._replace(family=replace(stack.family, basis=best[None]))
        if hyperprior and self.scale_site:
            law = self.scale_law(values[SLOPE_UNIT])
            size = law.improved(values[self.scale_site], (rescaled**2).sum(), 0.0)
        return MStep(self._with_scale(rescaled, size), components | {placement.stack: stack})
