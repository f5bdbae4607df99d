"""A covariance between tasks, as a part."""

from dataclasses import dataclass
from typing import get_args

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpy.typing import ArrayLike
from numpyro.distributions import constraints

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.features import Feature
from mtl_ppl.data.table import all_apart
from mtl_ppl.data.units import CoefficientMap
from mtl_ppl.families.expansion import ComponentPosterior, Loadings
from mtl_ppl.families.mixture import over
from mtl_ppl.families.slots import Placement, Role
from mtl_ppl.kernels.linalg import semidefinite_cholesky
from mtl_ppl.priors.part import SLOPE_UNIT, ComponentsByPath, MStep, Part
from mtl_ppl.priors.parts.covariance_prior import SHAPE, CovarianceForm, CovariancePrior
from mtl_ppl.priors.parts.factor import first_spread, loadings_of, pooled_loadings, scales_sources
from mtl_ppl.priors.parts.walks import clock_of
from mtl_ppl.priors.sites import Quantity, full_name, parameter_name
from mtl_ppl.priors.space import Space
from mtl_ppl.priors.warm_start import WarmStart
from mtl_ppl.support.messages import require_choice, require_flag, require_whole
from mtl_ppl.support.types import Values


def covariance(
    space: Space,
    form: CovarianceForm = "full",
    *,
    clusters: int | None = None,
    intercept_sd: float | None = None,
    multipliers: ArrayLike | None = None,
    per_time: bool = False,
    name: str = "covariance",
) -> Array:
    """Sample a covariance between tasks, and return its Cholesky factor, or one for each cluster.

    It is the `scale_tril` of a `dist.MultivariateNormal`, or the noise or the basis of a
    `LatentStructure`. Its prior draws it toward an isotropic covariance of learned size, unless
    the data clearly say otherwise. Terms in different bars of the formula are uncorrelated.

    Args:
        space: The prior's argument.
        form: "full" learns correlations between coefficients, "diagonal" a variance for each, and
            "isotropic" one variance for the intercept and one for all slopes.
        clusters: The number of clusters, if each has a covariance of its own.
        intercept_sd: For "isotropic", a standard deviation of the intercepts that is not learned.
        multipliers: Known positive numbers, clusters by terms, that multiply the standard
            deviations in the factor. The covariance is reported without them.
        per_time: Whether it multiplies a `random_walk`, and is to be reported per unit of time.
        name: The name in `fit.shared` and in `priors=`.
    """
    require_form(form, "form")
    require_flag("per_time", per_time)
    if clusters is not None:
        require_whole("clusters", clusters, 1)
    if intercept_sd is not None and not (form == "isotropic" and intercept_sd > 0):
        raise ValueError("intercept_sd must be a positive number, and needs form='isotropic'.")
    sites, batch = space._sites, () if clusters is None else (clusters,)
    if form == "full" and all_apart(space.bars):
        form = "diagonal"
    bars = space.bars if form == "full" else ()
    prior = CovariancePrior(form, space.num_features, space.intercepts, intercept_sd, bars)
    prefix = sites.ingredient_prefix(name, prior.names)
    df = given_variance_df(space, prefix) if form != "isotropic" else None

    def sample() -> Array:
        priors = prior.distributions(batch, space.slope_unit, df)
        # Naming the terms' axes keeps the search for symmetries from exchanging them.
        dims = ("cluster",) * len(batch) + ("feature", "feature_2")
        values = {
            site: numpyro.sample(prefix + site, own, infer={"dims": dims[: len(own.shape())]})
            for site, own in priors.items()
        }
        return jnp.broadcast_to(prior.factor(values), (*batch, *[space.num_features] * 2))

    units = space._units.differences(clock_of(space).span ** 0.5 if per_time else 1.0)
    factor = sites.quantity(name, _quantity(units, batch), sample)
    rows = None
    if multipliers is not None:
        multipliers = np.asarray(multipliers, dtype=float)
        if multipliers.shape != (clusters, space.num_features) or not (multipliers > 0).all():
            raise ValueError(
                "multipliers needs clusters=, and must be positive numbers of the shape "
                f"(clusters, {space.num_features})."
            )
        factor, rows = multipliers[..., None] * factor, tuple(map(tuple, multipliers.tolist()))
    part = Covariance(
        prior=prior,
        prefix=full_name(name).removesuffix(name) + prefix,
        parameter=parameter_name(full_name(name)),
        clusters=clusters,
        multipliers=rows,
        per_time=per_time,
        of_kernels=any(isinstance(feature, Feature) for feature in space.features),
        has_default_df=df is None,
    )
    sites.parts[part] = factor
    return factor


def given_variance_df(space: Space, prefix: str) -> Array | None:
    """Return `variance_df`, which is a site only if `priors=` has it."""
    name = prefix + "variance_df"
    if full_name(name) not in space._sites.overrides:
        return None
    with space._sites.sampling_part():
        return numpyro.sample(name, dist.ImproperUniform(constraints.positive, (), ()))


def require_form(form: CovarianceForm, argument: str = "covariance") -> None:
    require_choice(argument, form, get_args(CovarianceForm))


@dataclass(frozen=True)
class Covariance(Part):
    prior: CovariancePrior
    prefix: str  # of its sites' names
    parameter: str
    clusters: int | None
    multipliers: tuple[tuple[float, ...], ...] | None
    per_time: bool
    of_kernels: bool  # whether the terms are a kernel's features, which already have its scale
    has_default_df: bool

    @property
    def sites(self) -> tuple[str, ...]:
        return tuple(self.prefix + name for name in self.prior.names)

    def _plain(self, values: Values) -> Values:
        """Return those of the values that are this part's, under their plain names."""
        names = [name for name in self.prior.names if self.prefix + name in values]
        return {name: values[self.prefix + name] for name in names}

    def _prefixed(self, values: Values) -> Values:
        return {self.prefix + name: value for name, value in values.items()}

    def deviations(self, values: Values) -> Array:
        """Return the standard deviations of a form that is not full, without making its matrix."""
        return self.prior.deviations(self._plain(values))

    def times(self, values: Values, lower: Floats) -> Values:
        """Return the sites of a full covariance whose factor is this one's times `lower`."""
        own = self._plain(values)
        return self._prefixed(own | {SHAPE: own[SHAPE] @ lower})

    def start(
        self, placement: Placement, warm_start: WarmStart, rng: np.random.Generator | None
    ) -> Values:
        spread = first_spread(placement, warm_start)
        if self.per_time:
            spread = spread / np.sqrt(warm_start.duration)
        values = self.prior.initial_values(spread)
        if self.of_kernels:
            values["slope_scale"] = 1.0
        batch = () if self.clusters is None else (self.clusters,)
        return self._prefixed(
            {n: np.broadcast_to(x, batch + np.shape(x)) for n, x in values.items()}
        )

    def has_closed_form(self, placement: Placement) -> bool:
        if self.clusters not in (None, len(placement.stack)) or not self.has_default_df:
            return False
        if self.prior.bars:  # the step for a full factor would fill the blocks between them
            return False
        if placement.role is Role.BASIS:
            # The step for a full factor rotates the sources, which only normal ones allow.
            may_rotate = placement.normal_sources or self.prior.form != "full"
            return scales_sources(placement) and may_rotate
        return placement.role is Role.NOISE

    def m_step(
        self, values: Values, components: ComponentsByPath, placement: Placement, hyperprior: bool
    ) -> MStep:
        def of_cluster(own: Values, one: ComponentPosterior, multipliers: Array | None) -> Values:
            loadings = loadings_of(one, placement)
            if multipliers is not None:
                loadings = _without_multipliers(loadings, multipliers)
            return self.prior.m_step(own, loadings, hyperprior, values[SLOPE_UNIT])

        own = self._plain(values)
        if self.clusters is None:
            loadings = pooled_loadings(components, placement)
            update = self.prior.m_step(own, loadings, hyperprior, values[SLOPE_UNIT])
        else:
            multipliers = None if self.multipliers is None else np.array(self.multipliers)
            update = over(of_cluster, own, components[placement.stack], multipliers)
        return MStep(self._prefixed(update), components)

    def to_parameters(self, values: Values) -> Values:
        return {self.parameter: self.prior.factor(self._plain(values))}

    def to_sites(self, known: Values) -> Values:
        factor, sites = known[self.parameter], self._plain(known)
        if self.clusters is None:
            return self._prefixed(self.prior.sites_of(factor, sites))
        each = [
            self.prior.sites_of(own, {name: value[cluster] for name, value in sites.items()})
            for cluster, own in enumerate(factor)
        ]
        return self._prefixed({name: np.stack([own[name] for own in each]) for name in each[0]})


def _without_multipliers(loadings: Loadings, multipliers: Array) -> Loadings:
    """Return the loadings of L, given those of diag(multipliers) L."""
    both = multipliers[:, None] * multipliers
    return loadings._replace(
        factor=loadings.factor / multipliers[:, None],
        target=loadings.target * multipliers[:, None],
        square=loadings.square * both,
        total_square=loadings.total_square * both,
    )


class _Semidefinite(constraints.Constraint):
    """Positive semidefinite up to rounding, as a maximum-likelihood estimate may be."""

    event_dim = 2

    def __call__(self, value: Array) -> Array:
        symmetric = jnp.isclose(value, value.mT, atol=0)
        return (symmetric & jnp.isfinite(semidefinite_cholesky(value))).all(axis=(-2, -1))

    def tree_flatten(self) -> tuple[tuple[()], tuple[tuple[()], dict[str, object]]]:
        return (), ((), {})


def _quantity(units: CoefficientMap, batch: tuple[int, ...]) -> Quantity:
    """Return how a Cholesky factor in standard units is shown as a covariance in the data's."""

    def to_data(factor: Array) -> Array:
        factor = units.matrix @ factor
        return factor @ factor.mT

    def to_standard(matrix: Array) -> Array:
        inverse = units.inverse_matrix
        return semidefinite_cholesky(inverse @ matrix @ inverse.T)

    return Quantity(
        dims=("cluster",) * len(batch) + ("feature", "feature_2"),
        shape=batch + (len(units.gain),) * 2,
        support=_Semidefinite(),
        to_data=to_data,
        to_standard=to_standard,
    )
