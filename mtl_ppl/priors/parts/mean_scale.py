"""The default prior of a mean that has many slopes: they are Normal(0, `mean_scale`).

The scale is learned. EM integrates the mean out while it does so, because the joint mode of the two
has the scale at zero.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions.transforms import ReshapeTransform

from mtl_ppl.data.columns import Floats
from mtl_ppl.data.table import Mask
from mtl_ppl.families.slots import Placement
from mtl_ppl.priors.part import Part
from mtl_ppl.priors.sites import COEFFICIENT_SD, full_name, parameter_name
from mtl_ppl.priors.space import Space
from mtl_ppl.priors.warm_start import WarmStart
from mtl_ppl.support.types import AnyArray, Values

# The correlation between two clusters' values of one slope, or of the intercept.
_OF_SLOPES, _OF_INTERCEPTS = 0.5, 0.75
# The standard deviation of the scale's logarithm. Classes that can be separated, and columns that
# are nearly collinear, ask for slopes of many times their unit.
_LOG_SD = 3.0
# This shortens a step when the rows determine less than about so many slopes.
_DAMPING = 0.3
# The variances that a start chooses among, in units of a typical slope's sampling variance.
_FIRST_VARIANCES = np.geomspace(1e-3, 1e9, 121)


def is_shrunk(space: Space, name: str = "mean") -> bool:
    """Whether the mean of this name has a learned scale by default."""
    own = full_name(name)
    return space._many_terms and space._sites.overrides.keys().isdisjoint(
        [own, parameter_name(own)]
    )


def shrunk_prior(
    space: Space,
    clusters: int | None = None,
    name: str = "mean",
    with_sd: Callable[[Array], dist.Distribution] = lambda sd: dist.Normal(0.0, sd),
) -> dist.Distribution:
    """Sample the scale of a mean's slopes, and return the mean's distribution.

    Args:
        space: The prior's argument.
        clusters: The number of clusters, whose means then scatter around one centre.
        name: The mean's name. Its scale's has "_scale" after it.
        with_sd: Without clusters, the distribution of the entries, given their standard deviations.
    """
    site = f"{name}_scale"
    with space._sites.sampling_part():
        scale = numpyro.sample(site, dist.LogNormal(jnp.log(space.slope_unit), _LOG_SD))
    part = MeanScale(
        name=full_name(site),
        of_site=parameter_name(full_name(name)),
        num_features=space.num_features,
        intercepts=space.intercepts,
        clusters=clusters or 1,
    )
    space._sites.parts[part] = scale
    sd = jnp.where(part.is_slope, scale, COEFFICIENT_SD)
    if clusters is None:
        return with_sd(sd)
    shared = np.where(part.is_slope, _OF_SLOPES, _OF_INTERCEPTS)
    flat = dist.LowRankMultivariateNormal(
        np.zeros(clusters * len(sd)),
        cov_factor=jnp.tile(jnp.diag(np.sqrt(shared) * sd), (clusters, 1)),
        cov_diag=jnp.tile((1 - shared) * sd**2, clusters),
        validate_args=False,
    )
    return dist.TransformedDistribution(flat, ReshapeTransform((clusters, len(sd)), flat.shape()))


@dataclass(frozen=True)
class MeanScale(Part):
    name: str
    of_site: str  # the mean, in standard units
    num_features: int
    intercepts: tuple[int, ...]
    clusters: int

    @property
    def sites(self) -> tuple[str, ...]:
        return (self.name,)

    @property
    def is_slope(self) -> Mask:
        return ~np.isin(np.arange(self.num_features), self.intercepts)

    def correlation(self) -> Floats:
        """Return the prior correlation of the slopes, cluster by cluster."""
        of_clusters = _OF_SLOPES + (1 - _OF_SLOPES) * np.eye(self.clusters)
        return np.kron(of_clusters, np.eye(self.is_slope.sum())).astype(float)

    def start(
        self, placement: Placement, warm_start: WarmStart, rng: np.random.Generator | None
    ) -> Values:
        """Start at the likeliest scale for one ridge regression on all the rows."""
        kept = [*np.flatnonzero(self.is_slope), -1]
        total = np.asarray(warm_start.gram.total)
        gram = total[np.ix_(kept, kept)]
        if places := list(self.intercepts):
            cross, square = total[np.ix_(places, kept)], total[np.ix_(places, places)]
            gram = gram - cross.T @ np.linalg.lstsq(square, cross)[0]
        curvatures, axes = np.linalg.eigh(gram[:-1, :-1])
        curvatures = np.maximum(curvatures, 0.0)
        variances = _FIRST_VARIANCES / (curvatures.mean() or 1.0)
        widening = 1 + np.outer(variances, curvatures)
        explained = variances * ((gram[-1, :-1] @ axes) ** 2 / widening).sum(axis=1)
        fit, count = explained, warm_start.gram.count
        if warm_start.noise_unknown:
            left = np.maximum(gram[-1, -1] - explained, 1e-12 * total[-1, -1])
            fit, variances = -count * np.log(left), variances * left / count
        best = np.argmax(fit - np.log(widening).sum(axis=1) + np.log(variances))
        return {self.name: np.sqrt(variances[best])}

    def block_step(
        self, scale: Array, slope_unit: AnyArray, squares: Array, determined: Array
    ) -> Array:
        """Return a better scale, by MacKay's (1992) update.

        Its fixed point is that of EM's own step, which is slow when most slopes are undetermined.

        Args:
            scale: The present value.
            slope_unit: The median of its prior.
            squares: Each entry's term of xᵀ P x, for the mean's estimate x and prior precision P.
            determined: The share of each entry that the rows determine, and not the prior.
        """
        pull = jnp.log(scale / slope_unit) / _LOG_SD**2
        # The objective's slope in the log scale is the first of these less the second.
        upward = (squares * self.is_slope).sum() + jnp.maximum(-pull, 0.0)
        downward = jnp.maximum((determined * self.is_slope).sum(), 0.0) + jnp.maximum(pull, 0.0)
        return scale * jnp.sqrt((upward + _DAMPING) / (downward + _DAMPING))

    def to_sites(self, known: Values) -> Values:
        if self.name in known:
            return {self.name: known[self.name]}
        # The earlier fit had enough rows to leave its mean unshrunk.
        return {self.name: np.sqrt(np.mean(known[self.of_site][..., self.is_slope] ** 2))}
