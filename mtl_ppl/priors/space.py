"""What a prior is told about the tasks."""

from collections.abc import Hashable

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array

from mtl_ppl.data.context import Clock, Facts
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
        intercept: The intercept's position among them, or None.
        zero_mean: The positions of the terms that are only in the bar. The prior's mean in those
            is subtracted after it returns.
        covariate_names: The names of the tasks' covariates, or None.
    """

    def __init__(
        self,
        *,
        num_tasks: int,
        features: tuple[Hashable, ...],
        intercept: int | None,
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
        self.intercept = intercept
        self.zero_mean = mean_sites.zero_mean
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
        """Tasks by covariates, centred and scaled by their fitted values; None if not given."""
        self._sites.reads.add("covariates")
        return None if self._facts.covariates is None else jnp.asarray(self._facts.covariates)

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
