"""A Dirichlet process by stick breaking, with its M-step, its starts and its moves."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from mtl_ppl.data.columns import Floats
from mtl_ppl.families.atoms import Atom
from mtl_ppl.families.distributions import LatentStructure
from mtl_ppl.families.slots import Placement, Role
from mtl_ppl.priors.part import ComponentsByPath, MStep, Part
from mtl_ppl.priors.parts.mixing_weights import task_counts
from mtl_ppl.priors.sites import full_name, parameter_name
from mtl_ppl.priors.space import Space
from mtl_ppl.priors.warm_start import WarmStart
from mtl_ppl.support.messages import require_whole
from mtl_ppl.support.types import Values

_STARTS = 3
_LEAST_STICK = 1e-15
# The shape and rate of the concentration's gamma prior.
_SHAPE, _RATE = 2.0, 1.0


def dirichlet_process(
    space: Space,
    mean: Array,
    basis: Array,
    noise: Array | None = None,
    *,
    truncation: int = 16,
    max_truncation: int | None = None,
    name: str = "atoms",
) -> dist.Distribution:
    """Return the distribution of θ = basis · s + mean + e, where s is from a Dirichlet process.

    The process has standard normal atoms, which EM integrates out, and a learned `concentration`.
    The fit reports those and the `weights`. EM also tries merging and splitting the groups of
    tasks, and moving tasks between them. For two processes, put each under its own scope.

    Args:
        space: The prior's argument.
        mean: A vector in standard units, such as `mean(space)`.
        basis: A matrix of varying terms by sources, such as a `covariance` or a `basis`.
        noise: The Cholesky factor of e, or None if the tasks of a group are identical.
        truncation: The number of atoms to begin with. EM doubles it while all are in use.
        max_truncation: The number of atoms that it is not doubled beyond, or None for no limit.
        name: The name in `fit.shared` of each atom's coefficients.
    """
    require_whole("truncation", truncation, 2)
    if max_truncation is not None:
        require_whole("max_truncation", max_truncation, truncation)
    if jnp.shape(mean) != (space.num_features,) or jnp.ndim(basis) != 2:
        raise ValueError(
            "A Dirichlet process takes one mean and one basis for all tasks, but they have the "
            f"shapes {jnp.shape(mean)} and {jnp.shape(basis)}."
        )
    sites, sticks_name = space._sites, full_name("sticks")
    size = sites.truncations.get(sticks_name, truncation)
    with sites.sampling_part():
        concentration = numpyro.sample("concentration", dist.Gamma(_SHAPE, _RATE))
        of_sticks = dist.Beta(1.0, concentration).expand([size - 1]).to_event(1)
        sticks = numpyro.sample("sticks", of_sticks, infer={"hidden": True, "sticks": True})
        # Without their prior, nothing keeps an extrapolated step of EM from leaving the interval.
        sticks = jnp.clip(sticks, _LEAST_STICK, 1 - _LEAST_STICK)
        weights = jnp.append(sticks, 1.0) * jnp.append(1.0, jnp.cumprod(1 - sticks))

        of_atoms = dist.Normal().expand([size, basis.shape[1]]).to_event(2)
        marks = {"hidden": True, "integrated": True}
        atoms = numpyro.sample(parameter_name(name), of_atoms, infer=marks)
        space._mean_sites.names.add(full_name(name))
        sites.report(name, space._units.to_data(mean + atoms @ basis.T), ("cluster", "feature"))
        sites.report("weights", weights, ("cluster",))
    may_grow = max_truncation is None or 2 * size <= max_truncation
    sites.parts[Sticks(sticks_name, full_name("concentration"), size, may_grow)] = weights
    shown_as = None if noise is None else "sources"
    each = LatentStructure(mean, basis, Atom(atoms), noise, name=shown_as)
    return dist.MixtureSameFamily(dist.Categorical(weights), each)


@dataclass(frozen=True)
class Sticks(Part):
    """The weights of a Dirichlet process."""

    sticks: str
    concentration: str
    size: int
    may_grow: bool

    @property
    def sites(self) -> tuple[str, ...]:
        return self.sticks, self.concentration

    def start(
        self, placement: Placement, warm_start: WarmStart, rng: np.random.Generator | None
    ) -> Values:
        return {self.sticks: 1 / np.arange(self.size, 1.0, -1), self.concentration: 2.0}

    def first_responsibilities(
        self, warm_start: WarmStart, rng: np.random.Generator
    ) -> list[Floats]:
        """Return k-means groupings, atoms by tasks, that use from nearly all atoms to a quarter."""
        in_use = np.geomspace(self.size - 1, max(1, self.size // 4), _STARTS).round().astype(int)
        return [np.pad(warm_start.clusters(n, rng), ((0, self.size - n), (0, 0))) for n in in_use]

    def is_full(self, counts: Floats) -> bool:
        """Whether these numbers of tasks per atom call for more atoms."""
        return self.may_grow and bool((counts > 0.5).all()) and self.size <= round(counts.sum())

    def has_closed_form(self, placement: Placement) -> bool:
        return placement.role is Role.WEIGHTS

    def m_step(
        self, values: Values, components: ComponentsByPath, placement: Placement, hyperprior: bool
    ) -> MStep:
        counts = task_counts(components, placement.path, self.size)
        later, concentration = jnp.cumsum(counts[::-1])[-2::-1], values[self.concentration]
        prior_own, prior_later = (1.0, concentration) if hyperprior else (1e-9, 1e-9)
        sticks = (counts[:-1] + prior_own) / (counts[:-1] + prior_own + later + prior_later)
        if hyperprior:
            concentration = (len(sticks) + _SHAPE) / (_RATE - jnp.log1p(-sticks).sum())
        return MStep({self.sticks: sticks, self.concentration: concentration}, components)
