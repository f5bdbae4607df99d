"""What a prior is told about the tasks."""

from collections.abc import Hashable

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from mtl_ppl.data.context import Facts
from mtl_ppl.data.covariates import Categories
from mtl_ppl.data.table import Bars
from mtl_ppl.data.times import Clock
from mtl_ppl.data.units import CoefficientMap
from mtl_ppl.families.distributions import ToDataUnits
from mtl_ppl.priors.linear_prior import MeanPrior
from mtl_ppl.priors.mean_sites import MeanSites
from mtl_ppl.priors.sites import TASK_PLATE, SiteHandler
from mtl_ppl.support.messages import counted, listing
from mtl_ppl.support.types import AnyArray


class Space:
    """The coefficients that a prior has to describe.

    Its arrays are traced by JAX, so compute on them with `jax.numpy`.

    Attributes:
        features: The names of the varying terms.
        intercept: The intercept's position among them, or None. It is None under `Categorical`.
        intercepts: The positions of all the intercepts. Under `Categorical` each class has one.
        zero_mean: The positions of the terms that are only in the bar. The prior's mean in those
            is subtracted after it returns.
        bars: The positions of each bar's terms, if `||` or a second bar has split them, and
            otherwise (). The prior must not correlate terms of different bars.
        covariate_names: The names of the tasks' numeric covariates, or None.
    """

    def __init__(
        self,
        *,
        num_tasks: int,
        features: tuple[Hashable, ...],
        intercepts: tuple[int, ...],
        bars: Bars,
        covariate_names: tuple[Hashable, ...] | None,
        facts: Facts,
        units: CoefficientMap,
        mean_prior: MeanPrior | None,
        many_terms: bool,
        common: AnyArray,
        slope_unit: AnyArray,
        sites: SiteHandler,
        mean_sites: MeanSites,
    ) -> None:
        self.features = features
        self.intercepts = intercepts
        self.intercept = intercepts[0] if len(intercepts) == 1 else None
        self.zero_mean = mean_sites.zero_mean
        self.bars = bars
        self.covariate_names = covariate_names
        self._num_tasks = num_tasks
        self._facts = facts
        self._units = units
        self._mean_prior = mean_prior
        self._many_terms = many_terms
        self._common = common  # in standard units
        self._slope_unit = slope_unit
        self._sites = sites
        self._mean_sites = mean_sites

    def __repr__(self) -> str:
        return f"Space({counted(self._num_tasks, 'task')}; varying: {listing(self.features)})"

    @property
    def num_tasks(self) -> int:
        """The number of tasks. It changes when the prior is called again for new tasks."""
        self._sites.counts_tasks = True
        return self._num_tasks

    @property
    def num_features(self) -> int:
        """The number of varying terms, the intercept included."""
        return len(self.features)

    @property
    def location(self) -> Array:
        """Neutral coefficients: no slopes, and the response's level on the link's scale."""
        return jnp.asarray(self._units.to_data(0 * self._units.gain))

    @property
    def scale(self) -> Array:
        """A change in each coefficient that would matter.

        The intercept's is larger if columns are far from zero, where it has to offset the slopes.
        """
        return jnp.linalg.norm(self._units.matrix, axis=1)

    @property
    def slope_unit(self) -> Array:
        """A large size of the slopes, in standard units.

        It is 1 for up to 100 varying terms. For more, it is the size at which they would together
        explain the response, or under a link give the predictor a standard deviation of 5.
        """
        return jnp.asarray(self._slope_unit)

    @property
    def plate(self) -> numpyro.plate:
        """The plate over tasks. Its sites are local."""
        return numpyro.plate(TASK_PLATE, self._num_tasks)

    @property
    def time(self) -> Array | None:
        """Each task's label as a time, with dates in days; None if the labels are not times."""
        clock = self._clock
        return clock and jnp.asarray(clock.time)

    @property
    def covariates(self) -> Array | None:
        """Tasks by numeric covariates, centred and scaled by their fitted values; or None."""
        self._sites.reads.add("covariates")
        self._sites.reads_numeric = True
        return None if self._facts.covariates is None else jnp.asarray(self._facts.covariates)

    def codes(self, name: Hashable) -> Array:
        """Return each task's position among `levels(name)`, as in `effects[space.codes(name)]`."""
        categories, column = self._categorical(name)
        # A model is traced with floats in place of all its numbers.
        return jnp.asarray(categories.codes[:, column], jnp.int32)

    def levels(self, name: Hashable) -> tuple[Hashable, ...]:
        """Return the levels of a categorical covariate, which are the same for new tasks.

        They are a pandas categorical's categories, used or not, and otherwise the column's sorted
        values. Those of tasks still to come count too.
        """
        categories, column = self._categorical(name)
        return categories.levels[column]

    def _categorical(self, name: Hashable) -> tuple[Categories, int]:
        """Return the categorical covariates, and this one's position among them."""
        self._sites.reads.add("covariates")
        categories = self._facts.categories
        if categories is not None and name in categories.names:
            self._sites.categories_read.add(name)
            return categories, categories.names.index(name)
        if name in (self.covariate_names or ()):
            raise ValueError(
                f"The covariate {name!r} is numeric, so it is in space.covariates and has no "
                f"levels. If its values are categories, pass covariates.astype({{{name!r}: "
                "'category'}), or in Polars cast it to String."
            )
        known = "" if categories is None else f" They have {listing(categories.names)}."
        raise ValueError(
            f"The tasks have no categorical covariate {name!r}.{known} Build them with "
            "covariates=, a data frame indexed by task in which that column is text or a "
            "categorical. check_prior needs such tasks too."
        )

    def from_standard(self, distribution: dist.Distribution) -> dist.Distribution:
        """Return a distribution written for centred and scaled data, in the data's units."""
        self._require_distribution(distribution, "from_standard was given")
        self._mean_sites.in_standard_units = True
        return dist.TransformedDistribution(distribution, ToDataUnits(self._units))

    def _require_distribution(self, distribution: object, subject: str) -> None:
        """Refuse anything but a distribution of one task's coefficients, or of all tasks'."""
        if not isinstance(distribution, dist.Distribution):
            found = (
                "nothing"
                if distribution is None
                else f"a value of type {type(distribution).__name__}"
            )
            raise TypeError(
                f"{subject} {found}, but a prior must return a NumPyro distribution of a task's "
                "coefficients, such as dist.Normal(mean, spread).to_event(1). Do not sample it."
            )
        K, F = self._num_tasks, self.num_features
        batch, event = tuple(distribution.batch_shape), tuple(distribution.event_shape)
        if not event:
            sized = "" if batch[-1:] == (F,) else f"expand it to {F} values and "
            raise ValueError(
                f"{subject} a distribution with event shape (), but a task has {F} "
                f"coefficients; {sized}add .to_event(1)."
            )
        if (batch, event) not in [((), (F,)), ((K,), (F,)), ((1,), (F,)), ((), (K, F))]:
            raise ValueError(
                f"{subject} a distribution with batch shape {batch} and event shape {event}. The "
                "event shape must be (space.num_features,), with batch shape () or "
                "(space.num_tasks,); or for tasks that depend on each other, (space.num_tasks, "
                f"space.num_features). Here there are {K} tasks and {F} features."
            )
        if distribution.is_discrete:
            raise ValueError(f"{subject} a discrete distribution, but coefficients are continuous.")

    @property
    def _clock(self) -> Clock | None:
        self._sites.reads.add("time")
        return self._facts.clock
