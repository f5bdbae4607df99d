"""What the engines need from a prior, and how a user's own function becomes one."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro.distributions as dist

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.features import FeatureMap
from mtl_ppl.data.table import Table, Terms
from mtl_ppl.families.expansion import ComponentPosterior
from mtl_ppl.families.mixture import Path, component
from mtl_ppl.priors.space import Space
from mtl_ppl.priors.warm_start import WarmStart
from mtl_ppl.support.fingerprint import Watched

_K_MEANS_STARTS = 6
_HOW_TO_GIVE = {
    "covariates": "Build the tasks with covariates=, a data frame indexed by task.",
    "time": "Label the tasks with numbers, dates or ordered categories.",
}

Values = dict[str, Any]
# What the E-step found for each block, under the path to its first component.
ComponentsByPath = dict[Path, ComponentPosterior]
# The first start gets none, and is the same for any seed.
Rng = np.random.Generator | None


class Working(NamedTuple):
    """Each row as a rough normal measurement of its predictor less offset, in standard units."""

    target: Floats
    precision: Floats


class Prior(ABC):
    """A NumPyro function that says how tasks are related, with an optional closed-form M-step.

    Subclasses are frozen dataclasses, because compiled code is cached under them. The call
    alone defines the model. Everything else is a faster or surer way to the same optimum.
    """

    @abstractmethod
    def __call__(self, space: Space) -> dist.Distribution:
        """Sample what the tasks share, and return the distribution of a task's coefficients."""

    @property
    def has_fixed_scale(self) -> bool:
        """Whether the prior assumes standard units even under maximum likelihood."""
        return False

    @property
    def is_custom(self) -> bool:
        """Whether it runs a user's function, whose sites have to be examined."""
        return False

    @property
    def reads_time(self) -> bool:
        return self.is_custom

    @property
    def _num_starts(self) -> int:
        """How many starts to try at least. A mixture also gets one for each of its first shares."""
        return 1

    def as_of_now(self) -> "Prior":
        """Return the prior with a fresh look at whatever a user's function reads."""
        return self

    def check(self, space: Space) -> None:
        """Refuse tasks that the prior cannot be fitted to."""
        return

    def _initial_values(self, space: Space, warm_start: WarmStart, rng: Rng) -> Values:
        """Return a start for each site that `_m_step` updates."""
        return {}

    def _initial_shares(
        self, warm_start: WarmStart, number: int, rng: np.random.Generator
    ) -> list[Floats]:
        """Return ways to share the tasks among a mixture's components, one for each start."""
        by_place = [warm_start.clusters(number, rng) for _ in range(_K_MEANS_STARTS)]
        by_size = warm_start.rings(number)
        # Components that differ in kind may suit a group in either order.
        return [*by_place, by_place[0][::-1], by_size, by_size[::-1], 0 * by_size + 1 / number]

    def _closed_forms(self, names: Sequence[str]) -> list[Sequence[str]]:
        """Group those sites. EM uses a group's closed form if the user replaced none of it."""
        return [names]

    def _m_step(
        self, space: Space, values: Values, parts: ComponentsByPath, hyperprior: bool
    ) -> Values:
        """Return values of the sites given that do not lower the EM objective."""
        return {}

    def _revisions(self, responsibilities: Floats, warm_start: WarmStart) -> list[Floats]:
        """Return other shares, components by tasks, that may lead to a better optimum."""
        return []

    def _enlarged(self, counts: Floats) -> "Prior | None":
        """Return the prior with more components, if their counts of tasks call for that."""
        return None


class FeaturePrior(Prior):
    """A prior on the weights of features that it makes from the columns."""

    @abstractmethod
    def feature_map(self, table: Table, terms: Terms, working: Working | None) -> FeatureMap:
        """Return those features. `working` is None if nothing is to be learned from a response."""


@dataclass(frozen=True, repr=False)
class CustomPrior(Prior):
    function: Watched

    @property
    def is_custom(self) -> bool:
        return True

    def __repr__(self) -> str:
        return self.function.name

    def as_of_now(self) -> Prior:
        return CustomPrior(Watched(self.function.function))

    def __call__(self, space: Space) -> dist.Distribution:
        try:
            distribution = self.function(space)
        except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
            raise TypeError(
                f"The prior {self} needs the actual value of a site or of an array in `space`, "
                "but these are traced by JAX. Use jax.numpy in place of numpy and math, and "
                "jnp.where in place of `if`."
            ) from error
        except (AttributeError, TypeError) as error:
            facts = {"covariates": space._facts.covariates, "time": space._facts.clock}
            absent = [name for name in facts if name in space._sites.reads and facts[name] is None]
            if absent and "None" in str(error):
                raise ValueError(
                    f"In the prior {self}, space.{absent[0]} is None. {_HOW_TO_GIVE[absent[0]]}"
                ) from error
            raise
        space._require_distribution(distribution, "The prior returned")
        return distribution


def only(parts: ComponentsByPath) -> ComponentPosterior:
    """Return the part of a prior that is no mixture."""
    (part,) = parts.values()
    return component(part)


def as_prior(prior: Any) -> Prior:
    """Return a zoo prior as it is, and wrap a user's function."""
    if isinstance(prior, type) and issubclass(prior, Prior):
        raise TypeError(f"prior must be an instance: write {prior.__name__}(), with parentheses.")
    if isinstance(prior, Prior):
        return prior
    if isinstance(prior, dist.Distribution | type) or not callable(prior):
        raise TypeError(
            "prior must be one of the zoo, such as Noisy(), or a function of `space` that "
            f"returns a NumPyro distribution, not {type(prior).__name__}."
        )
    try:
        inspect.signature(prior).bind(None)
    except TypeError as error:
        raise TypeError(
            f"A prior takes one argument, `space`, but this one does not: {error}. Bind any others "
            "with functools.partial."
        ) from None
    return CustomPrior(Watched(prior))
