"""Tasks that each come from one of several priors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions import constraints

from mtl_ppl.families.mixture import over
from mtl_ppl.priors.base import ComponentsByPath, Prior, Rng, Values, as_prior
from mtl_ppl.priors.parts.weights import best_weights, even_weights, sample_weights
from mtl_ppl.priors.space import Space
from mtl_ppl.priors.warm_start import WarmStart


@dataclass(frozen=True, repr=False)
class Mixture(Prior):
    """Each task is drawn from one of several priors: θₖ ~ Σ weights[c] · priors[c].

    For instance, `Mixture([Pooled(), Noisy()])` says that most tasks may be identical and some
    not. The members' sites are prefixed `0.`, `1.` and so on, and `fit.local` has each task's
    `membership`.

    Args:
        priors: Two or more from the zoo, or functions of `space`, whose tasks are exchangeable.
    """

    priors: Sequence[Any]

    def __post_init__(self) -> None:
        if not isinstance(self.priors, list | tuple) or len(self.priors) < 2:
            raise TypeError(
                "Mixture takes a list of two or more priors, such as [Pooled(), Noisy()]."
            )
        object.__setattr__(self, "priors", tuple(map(as_prior, self.priors)))

    def __repr__(self) -> str:
        return f"Mixture({list(self.priors)})"

    def __call__(self, space: Space) -> dist.Distribution:
        weights, distributions = sample_weights(space, len(self.priors)), []
        for index, prior in enumerate(self.priors):
            with handlers.scope(prefix=str(index), divider=".", hide_types=["plate"]):
                distributions.append(prior(space))
            if distributions[-1].event_dim > 1:
                raise ValueError(
                    f"{prior} cannot be part of a mixture: its tasks depend on each other, and a "
                    f"Mixture draws each task on its own. Use {prior} alone."
                )
        batch = np.broadcast_shapes(*(distribution.batch_shape for distribution in distributions))
        labels, distributions = (
            dist.Categorical(weights),
            [distribution.expand(batch) for distribution in distributions],
        )
        return dist.MixtureGeneral(labels, distributions, support=constraints.real_vector)

    @property
    def has_fixed_scale(self) -> bool:
        return any(prior.has_fixed_scale for prior in self.priors)

    @property
    def is_custom(self) -> bool:
        return any(prior.is_custom for prior in self.priors)

    @property
    def reads_time(self) -> bool:
        return any(prior.reads_time for prior in self.priors)

    def as_of_now(self) -> Prior:
        return Mixture([prior.as_of_now() for prior in self.priors])

    def check(self, space: Space) -> None:
        for prior in self.priors:
            prior.check(space)

    def _gathered(self, ask: Callable[[int, Prior], Values]) -> Values:
        answers = (ask(*member).items() for member in enumerate(self.priors))
        return {f"{index}.{name}": x for index, own in enumerate(answers) for name, x in own}

    def _initial_values(self, space: Space, warm_start: WarmStart, rng: Rng) -> Values:
        members = self._gathered(lambda _, prior: prior._initial_values(space, warm_start, rng))
        return members | even_weights(len(self.priors))

    def _closed_forms(self, names: Sequence[str]) -> list[Sequence[str]]:
        groups: list[Sequence[str]] = [["weights"]]
        for index, prior in enumerate(self.priors):
            own = prior._closed_forms(list(_of_member(dict.fromkeys(names), index)))
            groups += [[f"{index}.{name}" for name in group] for group in own]
        return groups

    def _m_step(
        self, space: Space, values: Values, parts: ComponentsByPath, hyperprior: bool
    ) -> Values:
        members = [
            {p[1:]: part for p, part in parts.items() if p[0] == i} for i in range(len(self.priors))
        ]

        def step(index: int, prior: Prior) -> Values:
            own = _of_member(values, index)
            return prior._m_step(space, own, members[index], hyperprior) if own else {}

        counts = [
            sum(over(lambda one: one.count, part).sum() for part in own.values()) for own in members
        ]
        return self._gathered(step) | best_weights(values, jnp.array(counts), hyperprior)


def _of_member(values: Values, index: int) -> Values:
    prefix = f"{index}."
    return {name.removeprefix(prefix): x for name, x in values.items() if name.startswith(prefix)}
