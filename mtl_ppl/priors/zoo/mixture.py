"""Tasks that each come from one of several priors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions import constraints

from mtl_ppl.priors import parts
from mtl_ppl.priors.base import Prior, as_prior
from mtl_ppl.priors.space import Space


@dataclass(frozen=True, repr=False)
class Mixture(Prior):
    """Each task is drawn from one of several priors: θₖ ~ Σ weights[c] · priors[c].

    For instance, `Mixture([Pooled(), Noisy()])` says that most tasks may be identical and some
    not. The members' sites are prefixed `0.`, `1.` and so on, and `fit.local` has each task's
    `membership`.

    Args:
        priors: Two or more from the zoo, or functions of `space`, whose tasks are exchangeable.
    """

    priors: Sequence[Any]  # a function is wrapped, so that each is then a `Prior`

    def __post_init__(self) -> None:
        if not isinstance(self.priors, list | tuple) or len(self.priors) < 2:
            raise TypeError(
                "Mixture takes a list of two or more priors, such as [Pooled(), Noisy()]."
            )
        object.__setattr__(self, "priors", tuple(map(as_prior, self.priors)))

    def __repr__(self) -> str:
        return f"Mixture({list(self.priors)})"

    def __call__(self, space: Space) -> dist.Distribution:
        weights = parts.weights(space, len(self.priors))
        members = []
        for index, prior in enumerate(self.priors):
            with handlers.scope(prefix=str(index), divider=".", hide_types=["plate"]):
                members.append(prior(space))
            if members[-1].event_dim > 1:
                raise ValueError(
                    f"{prior} cannot be part of a mixture: its tasks depend on each other, and a "
                    f"Mixture draws each task on its own. Use {prior} alone."
                )
        batch = np.broadcast_shapes(*(member.batch_shape for member in members))
        members = [member.expand(batch) for member in members]
        labels = dist.Categorical(weights)
        return dist.MixtureGeneral(labels, members, support=constraints.real_vector)

    @property
    def is_custom(self) -> bool:
        return any(prior.is_custom for prior in self.priors)

    @property
    def reads_time(self) -> bool:
        return any(prior.reads_time for prior in self.priors)

    @property
    def learns_slopes(self) -> bool:
        return all(prior.learns_slopes for prior in self.priors)

    @property
    def intercept_sd(self) -> float:
        return max(prior.intercept_sd for prior in self.priors)

    def as_of_now(self) -> Prior:
        return Mixture([prior.as_of_now() for prior in self.priors])

    def check(self, space: Space) -> None:
        for prior in self.priors:
            prior.check(space)
