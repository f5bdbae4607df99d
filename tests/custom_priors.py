"""Priors as users would write them."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import mtl_ppl as mtl

PLACES = pd.DataFrame({"east": np.random.default_rng(0).uniform(0, 100, 30)})


def wide_mean(space):
    return numpyro.sample("mean", dist.Normal(space.location, 5 * space.scale).to_event(1))


def spread(space, name="spread"):
    return numpyro.sample(name, dist.HalfNormal(space.scale).to_event(1))


def by_hand(space):
    """Noisy(), in the data's units."""
    mean, size = wide_mean(space), space.num_features
    correlation = numpyro.sample("correlation", dist.LKJCholesky(size, 1.0))
    return dist.MultivariateNormal(mean, scale_tril=spread(space)[:, None] * correlation)


def heavy_tailed(space):
    return dist.StudentT(3, wide_mean(space), spread(space)).to_event(1)


def one_trait(space):
    basis = numpyro.sample("basis", dist.Normal().expand([space.num_features]).to_event(1))
    with space.plate:
        trait = numpyro.sample("trait", dist.Exponential())
    return space.from_standard(dist.Normal(trait[:, None] * basis, 0.1).to_event(1))


def unknown_family(space):
    return dist.Gumbel(wide_mean(space), spread(space)).to_event(1)


def low_rank(space):
    factor = numpyro.sample("factor", dist.Normal(0, space.scale).to_event(1))
    return dist.LowRankMultivariateNormal(wide_mean(space), factor[:, None], spread(space) ** 2)


def gated(space):
    """Two clusters, whose chances follow a covariate."""
    means = numpyro.sample("means", dist.Normal(0, 2).expand([2, space.num_features]).to_event(2))
    gate, sd = numpyro.sample("gate", dist.Normal()), numpyro.sample("sd", dist.HalfNormal(1))
    labels = dist.Categorical(logits=space.covariates[:, :1] * gate * jnp.array([0.0, 1.0]))
    return space.from_standard(dist.MixtureSameFamily(labels, dist.Normal(means, sd).to_event(1)))


def shifted_zoo(space):
    """A zoo prior, moved by a covariate."""
    effect = numpyro.sample("effect", dist.Normal(0, space.scale).to_event(1))
    shift = dist.transforms.AffineTransform(space.covariates[:, :1] * effect, 1.0)
    return dist.TransformedDistribution(mtl.Noisy("isotropic")(space), shift)


def _kernel_root(space):
    east = space.covariates[:, 0]
    return jnp.linalg.cholesky(jnp.exp(-jnp.abs(east[:, None] - east)) + 0.1 * jnp.eye(len(east)))


def by_place(space):
    mean = jnp.broadcast_to(wide_mean(space), (space.num_tasks, space.num_features))
    return dist.MatrixNormal(mean, _kernel_root(space), jnp.diag(spread(space)))


def by_place_with_sites(space):
    """The same model, non-centred through local sites."""
    with space.plate:
        standard_normal = numpyro.sample(
            "white", dist.Normal().expand([space.num_features]).to_event(1)
        )
    return dist.Delta(
        wide_mean(space) + _kernel_root(space) @ standard_normal * spread(space), event_dim=1
    )


def covariates_for(prior):
    return PLACES if prior in (gated, shifted_zoo, by_place, by_place_with_sites) else None
