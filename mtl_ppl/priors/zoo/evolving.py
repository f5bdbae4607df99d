"""Tasks that follow one another in time (thesis 3.2.9)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from mtl_ppl.families.chain import Chain
from mtl_ppl.families.distributions import LatentStructure
from mtl_ppl.priors.base import Rng, Values
from mtl_ppl.priors.parts.covariance import Covariance
from mtl_ppl.priors.space import Space
from mtl_ppl.priors.warm_start import WarmStart
from mtl_ppl.priors.zoo.process import Process
from mtl_ppl.support.messages import require_flag


@dataclass(frozen=True)
class Evolving(Process):
    """One task that drifts: θ(t + gap) = θ(t) + Normal(0, gap · drift), from θ = mean at first.

    The task labels are the times: numbers, dates (counted in days) or ordered categories (one
    apart). `coef` is smoothed over the whole chain, and unseen times are interpolated or
    forecast (Zhang 2006, 3.2.9).

    Args:
        rank: If given, only so many sources drift, each with unit variance per unit of time:
            θ(t) = basis · s(t) + mean + e.
        reverting: Whether the chain returns to `mean`. It is then stationary, and times a `gap`
            apart have the correlation exp(-gap / timescale).
    """

    rank: int | None = None
    reverting: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_flag("reverting", self.reverting)

    def __call__(self, space: Space) -> dist.Distribution:
        # In standard units, time is counted in spans of the fitted tasks.
        _, time, span = self._clock(space)
        mean, chain, name, per = space._mean(), Chain.random_walk(time), "drift", span
        if self.reverting:
            timescale = numpyro.sample("timescale", dist.LogNormal(jnp.log(span / 10), 2.0))
            chain, name, per = Chain.reverting(time, timescale / span), "covariance", 1.0
        if self.rank is None:
            factor = Covariance(space, self._form).sample(name, per=per)
            return space.from_standard(LatentStructure(mean, factor, chain))
        basis, noise = self._sample_basis(space, per), Covariance(space, "diagonal").sample()
        return space.from_standard(LatentStructure(mean, basis, chain, noise, "sources", per**0.5))

    @property
    def reads_time(self) -> bool:
        return True

    def _clock(self, space: Space) -> Any:
        if space._clock is None:
            raise ValueError(
                "Evolving needs task labels that are times: numbers, dates or ordered categories. "
                "Text has no order in time; convert it with pd.to_numeric, pd.to_datetime or "
                "pd.Categorical(labels, categories, ordered=True)."
            )
        return space._clock

    def _initial_values(self, space: Space, warm_start: WarmStart, rng: Rng) -> Values:
        values, (_, time, span) = (
            super()._initial_values(space, warm_start, rng),
            self._clock(space),
        )
        length = time.max() or 1.0
        if self.reverting:
            return values | {"timescale": span * length / 10}
        walked = ["intercept_scale", "slope_scale"] if self.rank is None else ["basis_std"]
        return values | {name: values[name] / np.sqrt(length) for name in walked if name in values}

    def _closed_forms(self, names: Sequence[str]) -> list[Sequence[str]]:
        return super()._closed_forms([name for name in names if name != "timescale"])

    def check(self, space: Space) -> None:
        self._clock(space)
        super().check(space)
