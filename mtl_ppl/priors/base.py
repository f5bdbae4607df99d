"""What the engines need from a prior, and how a user's own function becomes one."""

import inspect
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpyro.distributions as dist

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.features import FeatureMap
from mtl_ppl.data.table import Table, Terms
from mtl_ppl.priors.space import Space
from mtl_ppl.support.fingerprint import Watched

_HOW_TO_GIVE = {
    "covariates": (
        "Build the tasks with covariates=, a data frame indexed by task. Its numeric columns are "
        "in space.covariates, and the others are read by space.codes(name)."
    ),
    "time": "Label the tasks with numbers, dates or ordered categories.",
}


class Working(NamedTuple):
    """The working response, as in iteratively reweighted least squares, in standard units."""

    target: Floats  # a rough normal measurement of each row's predictor less its offset
    precision: Floats


class Prior(ABC):
    """A NumPyro function that says how tasks are related.

    The call alone defines the model, and the parts that it uses tell EM how to fit it quickly.
    Subclasses are frozen dataclasses, because compiled code is cached under them.
    """

    @abstractmethod
    def __call__(self, space: Space) -> dist.Distribution:
        """Sample what the tasks share, and return the distribution of a task's coefficients."""

    @property
    def is_custom(self) -> bool:
        """Whether it runs a user's function, whose sites have to be examined."""
        return False

    @property
    def reads_time(self) -> bool:
        """Whether it may need the tasks' labels as times."""
        return self.is_custom

    @property
    def has_alike_components(self) -> bool:
        """Whether it is a mixture whose components can be swapped without changing it."""
        return False

    @property
    def learns_slopes(self) -> bool:
        """Whether it learns a mean of the slopes, and does not draw them toward zero."""
        return True

    @property
    def intercept_sd(self) -> float:
        """The sd of the intercepts around `space.location`, or 0 if their mean is learned."""
        return 0.0

    def centred_terms(self, terms: Terms) -> Terms:
        """Return the terms with only those factors marked that may serve as an intercept.

        If slopes are drawn toward zero, centring on a varying factor would change the model.
        """
        if self.learns_slopes:
            return terms
        common = tuple(own for own in terms.indicators if min(own) >= len(terms.varying))
        return replace(terms, indicators=common)

    def as_of_now(self) -> "Prior":
        """Return the prior with the present values of the variables that its function reads."""
        return self

    def check(self, space: Space) -> None:
        """Refuse settings that make no sense for the tasks that are about to be fitted."""
        return


class FeaturePrior(Prior):
    """A prior on the weights of features that it makes from the columns."""

    @property
    def learns_slopes(self) -> bool:
        return False

    @abstractmethod
    def feature_map(self, table: Table, terms: Terms, working: Working | None) -> FeatureMap:
        """Return those features. `working` is None if nothing is to be learned from a response."""


@dataclass(frozen=True, repr=False)
class CustomPrior(Prior):
    """A user's function, whose common mistakes get errors that say what to change."""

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


def as_prior(prior: object) -> Prior:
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
