"""Sources that move through time, from one task to the next."""

from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from mtl_ppl.data.context import Clock
from mtl_ppl.families.chain import Chain
from mtl_ppl.families.slots import Placement
from mtl_ppl.priors.part import Part
from mtl_ppl.priors.sites import full_name
from mtl_ppl.priors.space import Space
from mtl_ppl.priors.warm_start import WarmStart
from mtl_ppl.support.types import Values


def random_walk(space: Space) -> Chain:
    """Return sources for `LatentStructure` that start at zero and drift as Brownian motion.

    The tasks' labels are the times. Give `per_time=True` to the `covariance` or `basis` that
    multiplies these sources, so that it is reported per unit of time.
    """
    clock = clock_of(space)
    # In standard units, time is counted in spans of the fitted tasks.
    return replace(Chain.random_walk(clock.elapsed), unit=jnp.sqrt(clock.span))


def reverting_walk(space: Space, *, name: str = "timescale") -> Chain:
    """Return sources for `LatentStructure` of unit variance, that keep returning to zero.

    Tasks whose labels are a `gap` apart in time have the correlation exp(-gap / timescale).

    Args:
        space: The prior's argument.
        name: The timescale's name in `fit.shared` and in `priors=`. By default it is log-normal,
            around a tenth of the time that the fitted tasks span.
    """
    clock = clock_of(space)
    with space._sites.sampling_part():
        timescale = numpyro.sample(name, dist.LogNormal(jnp.log(clock.span / 10), 2.0))
    space._sites.parts[Timescale(full_name(name))] = timescale
    return Chain.reverting(clock.elapsed, timescale / clock.span)


def clock_of(space: Space) -> Clock:
    """Return the tasks' times, or refuse labels that are not times."""
    if space._clock is None:
        raise ValueError(
            "A prior in time, such as Evolving, needs task labels that are times: numbers, dates "
            "or ordered categories. Text has no order in time; convert it with pd.to_numeric, "
            "pd.to_datetime or pd.Categorical(labels, categories, ordered=True)."
        )
    return space._clock


@dataclass(frozen=True)
class Timescale(Part):
    name: str

    @property
    def sites(self) -> tuple[str, ...]:
        return (self.name,)

    def start(
        self, placement: Placement, warm_start: WarmStart, rng: np.random.Generator | None
    ) -> Values:
        assert warm_start.clock is not None
        return {self.name: warm_start.clock.span * warm_start.duration / 10}
