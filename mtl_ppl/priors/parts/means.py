"""The tasks' average coefficients. EM solves for them, and reports their uncertainty."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions.transforms import ReshapeTransform

from mtl_ppl.priors.parts.mean_scale import is_shrunk, shrunk_prior
from mtl_ppl.priors.sites import COEFFICIENT_SD, full_name
from mtl_ppl.priors.space import Space
from mtl_ppl.support.messages import require_whole

# Of a cluster's intercept around the clusters' centre, in standard units.
_INTERCEPT_SD = 2.5


def mean(
    space: Space,
    prior: dist.Distribution | None = None,
    *,
    clusters: int | None = None,
    name: str = "mean",
) -> Array:
    """Sample a coefficient for each varying term, or a row of them for each cluster.

    It is reported as a task's coefficients are, with the response's average in the intercept. For
    something that is added to a mean, use `effect`. In a term that is only in the bar, the
    average over all tasks is zero, and only the differences between clusters are learned.

    Args:
        space: The prior's argument.
        prior: Their distribution in standard units, of the result's shape or of one entry. The
            default is Normal(0, 5) once the columns and the common terms are made uncorrelated,
            and for clusters `cluster_prior(space, clusters)`. If the terms are many for the rows,
            the slopes are Normal(0, `mean_scale`) instead, and that scale is learned.
        clusters: The number of clusters, if each has a mean of its own.
        name: The name in `fit.shared` and in `priors=`.
    """
    shape: tuple[int, ...] = (space.num_features,)
    dims: tuple[str, ...] = ("feature",)
    if clusters is not None:
        require_whole("clusters", clusters, 1)
        shape, dims = (clusters, *shape), ("cluster", *dims)
    if prior is None and is_shrunk(space, name):
        prior = shrunk_prior(space, clusters, name)
    elif prior is None and clusters is not None and clusters > 1:
        prior = cluster_prior(space, clusters)
    elif prior is None:
        prior = _wide_prior(space)
    space._mean_sites.names.add(full_name(name))
    value = space._sites.coefficients(name, dims, space._units, expanded(prior, shape, name))
    space._mean_sites.means[full_name(name)] = value
    return value


def _wide_prior(space: Space) -> dist.Distribution:
    if (prior := space._mean_prior) is None:
        return dist.Normal(0.0, COEFFICIENT_SD)
    centre = jnp.dot(prior.on_common, space._common)
    return dist.MultivariateNormal(centre, scale_tril=prior.scale_tril, validate_args=False)


def inflation(space: Space) -> Array:
    """Return how much wider independent entries of a mean must be, where columns are collinear."""
    return jnp.asarray(1.0 if space._mean_prior is None else space._mean_prior.inflation)


def effect(space: Space, prior: dist.Distribution | None = None, *, name: str = "effect") -> Array:
    """Sample a change in each varying coefficient, such as that which a covariate brings.

    Args:
        space: The prior's argument.
        prior: Its distribution in standard units, of all terms or of one. The default is
            Normal(0, 1).
        name: The name in `fit.shared` and in `priors=`.
    """
    prior = expanded(dist.Normal() if prior is None else prior, (space.num_features,), name)
    return space._sites.coefficients(name, ("feature",), space._units.differences(1.0), prior)


def cluster_prior(
    space: Space, clusters: int, slope_sd: float | None = None, between_sd: float | None = None
) -> dist.Distribution:
    """Return a prior for `mean` under which the clusters' means scatter around one centre.

    With unrelated means, a small cluster would fit its rare features to noise. The centre is
    integrated out.

    Args:
        space: The prior's argument.
        clusters: The number of clusters.
        slope_sd: The standard deviation of any one cluster's slope, in standard units. By default
            the centre has the prior of `mean`, and clusters may differ by more where columns are
            nearly collinear.
        between_sd: That of a cluster's slope around the centre's. With F terms, slopes of 1 / √F
            would explain the whole response, and the default is twice that.
    """
    size, prior = space.num_features, space._mean_prior if slope_sd is None else None
    slope_sd = COEFFICIENT_SD if slope_sd is None else slope_sd
    between_sd = 2 / np.sqrt(size) if between_sd is None else between_sd
    if not 0 < between_sd < slope_sd:
        raise ValueError(
            f"between_sd must be positive and less than slope_sd, but they are {between_sd} and "
            f"{slope_sd}."
        )
    is_intercept = np.isin(np.arange(space.num_features), space.intercepts)
    between = np.where(is_intercept, _INTERCEPT_SD, between_sd)
    if prior is None:
        total = np.where(is_intercept, COEFFICIENT_SD, slope_sd)
        centre = jnp.zeros(size)
        factor = jnp.tile(np.diag(np.sqrt(total**2 - between**2)), (clusters, 1))
    else:
        centre = jnp.dot(prior.on_common, space._common)
        own = jnp.kron(np.eye(clusters), between_sd * prior.collinear)
        factor = jnp.hstack([jnp.tile(prior.scale_tril, (clusters, 1)), own])
    flat = dist.LowRankMultivariateNormal(
        jnp.tile(centre, clusters), factor, np.tile(between**2, clusters), validate_args=False
    )
    return dist.TransformedDistribution(flat, ReshapeTransform((clusters, size), flat.shape()))


def level(space: Space, *, name: str = "level") -> Array:
    """Return a mean whose slopes are zero, and whose intercept is sampled from Normal(0, 5).

    Args:
        space: The prior's argument.
        name: The intercept's name in `priors=`. It is in standard units, and is not reported.
    """
    zeros = jnp.zeros(space.num_features)
    if not (places := space.intercepts):
        return zeros
    with space._sites.sampling_part():
        marks = {"linear": True, "hidden": True}
        prior = dist.Normal(0.0, COEFFICIENT_SD)
        prior = prior if len(places) == 1 else prior.expand([len(places)]).to_event(1)
        intercept = numpyro.sample(name, prior, infer=marks)
    value = space._mean_sites.means[full_name(name)] = zeros.at[np.array(places)].set(intercept)
    return value


def expanded(prior: object, shape: tuple[int, ...], name: str) -> dist.Distribution:
    """Return the prior that a user gave for a part, repeated to the part's shape."""
    if not isinstance(prior, dist.Distribution) or prior.is_discrete:
        raise TypeError(
            f"The prior of {name!r} must be a continuous NumPyro distribution, such as "
            f"dist.Laplace(0, 1), not {type(prior).__name__}."
        )
    given = tuple(prior.shape())
    if given != shape[len(shape) - len(given) :]:
        raise ValueError(f"{name!r} has shape {shape}, but its prior has shape {given}.")
    return prior if given == shape else prior.expand(shape[: len(shape) - prior.event_dim])
