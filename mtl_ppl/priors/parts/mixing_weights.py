"""A finite mixture's weights, under a flat Dirichlet prior."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from mtl_ppl.families.mixture import Path, over
from mtl_ppl.families.slots import Placement, Role
from mtl_ppl.priors.part import ComponentsByPath, MStep, Part
from mtl_ppl.priors.sites import full_name
from mtl_ppl.priors.space import Space
from mtl_ppl.priors.warm_start import WarmStart
from mtl_ppl.support.messages import require_whole
from mtl_ppl.support.types import Values


def weights(space: Space, n: int, *, name: str = "weights") -> Array:
    """Sample the probabilities of a mixture's `n` components, for `dist.Categorical`.

    Args:
        space: The prior's argument.
        n: The number of components.
        name: The name in `fit.shared` and in `priors=`.
    """
    require_whole("n", n, 1)
    sites = space._sites
    with sites.sampling_part():
        if n == 1:
            return sites.report(name, jnp.ones(1), ("cluster",))
        value = numpyro.sample(name, dist.Dirichlet(np.ones(n)), infer={"dims": ("cluster",)})
    sites.parts[Weights(full_name(name), n)] = value
    return value


@dataclass(frozen=True)
class Weights(Part):
    name: str
    size: int

    @property
    def sites(self) -> tuple[str, ...]:
        return (self.name,)

    def start(
        self, placement: Placement, warm_start: WarmStart, rng: np.random.Generator | None
    ) -> Values:
        return {self.name: np.full(self.size, 1 / self.size)}

    def has_closed_form(self, placement: Placement) -> bool:
        return placement.role is Role.WEIGHTS

    def m_step(
        self, values: Values, components: ComponentsByPath, placement: Placement, hyperprior: bool
    ) -> MStep:
        # The mode is taken in unconstrained space, where the Jacobian adds a task to each count.
        counts = task_counts(components, placement.path, self.size)
        counts += 1.0 if hyperprior else 1e-12
        return MStep({self.name: counts / counts.sum()}, components)


def task_counts(components: ComponentsByPath, mixture: Path, size: int) -> Array:
    """Return the expected number of tasks in each of the choices of the mixture at this path."""
    depth, counts = len(mixture), jnp.zeros(size)
    for paths, stack in components.items():
        if paths[0][:depth] == mixture:
            choices = np.eye(size)[[path[depth] for path in paths]]
            counts += over(lambda one: one.count, stack) @ choices
    return counts
