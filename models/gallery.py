"""The ten priors of docs/gallery.md, written as a user would write them."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro import sample
from numpyro.contrib.module import eqx_module

from mtl_ppl import parts
from mtl_ppl.priors.space import Space


def lkj(space: Space) -> dist.Distribution:
    sd = sample("sd", dist.HalfNormal(1).expand([space.num_features]).to_event(1))
    correlation = sample("correlation", dist.LKJCholesky(space.num_features, 2))
    tasks = dist.MultivariateNormal(parts.mean(space), scale_tril=sd[:, None] * correlation)
    return space.from_standard(tasks)


def multivariate_t(space: Space) -> dist.Distribution:
    df = sample("df", dist.Gamma(2, 0.1))
    tasks = dist.MultivariateStudentT(df, parts.mean(space), parts.covariance(space))
    return space.from_standard(tasks)


def horseshoe(space: Space) -> dist.Distribution:
    mean, overall = parts.mean(space), sample("overall", dist.HalfCauchy(0.1))
    with space.plate:
        own = sample("own", dist.HalfCauchy(1).expand([space.num_features]).to_event(1))
    return space.from_standard(dist.Normal(mean, overall * own).to_event(1))


def spike_and_slab(space: Space) -> dist.Distribution:
    mean, share = parts.mean(space), sample("share", dist.Beta(1, 1))
    slab = sample("slab", dist.HalfNormal(1))
    with space.plate:
        differs = sample("differs", dist.Bernoulli(share).expand([space.num_features]).to_event(1))
    return space.from_standard(dist.Normal(mean, jnp.where(differs, slab, 0.01)).to_event(1))


def hierarchy(space: Space) -> dist.Distribution:
    shape = len(space.levels("group")), space.num_features
    group_sd = sample("group_sd", dist.HalfNormal(1).expand(shape[1:]).to_event(1))
    effects = sample("effects", dist.Normal(0, group_sd).expand(shape).to_event(2))
    mean = parts.mean(space) + effects[space.codes("group")]
    return space.from_standard(dist.MultivariateNormal(mean, scale_tril=parts.covariance(space)))


def regression(space: Space) -> dist.Distribution:
    shape = len(space.covariate_names), space.num_features
    slopes = sample("slopes", dist.Normal(0, 1).expand(shape).to_event(2))
    mean = parts.mean(space) + space.covariates @ slopes
    return space.from_standard(dist.MultivariateNormal(mean, scale_tril=parts.covariance(space)))


def gated_experts(space: Space) -> dist.Distribution:
    gate = sample("gate", dist.Normal(0, 2).expand([len(space.covariate_names), 2]).to_event(2))
    bias = sample("bias", dist.Normal(0, 2).expand([2]).to_event(1))
    experts = dist.MultivariateNormal(
        parts.mean(space, clusters=2), scale_tril=parts.covariance(space)
    )
    chosen = dist.Categorical(logits=bias + space.covariates @ gate)
    return space.from_standard(dist.MixtureSameFamily(chosen, experts))


def spatial(space: Space) -> dist.Distribution:
    knots = jnp.mgrid[-1.5:1.5:4j, -1.5:1.5:4j].reshape(2, -1).T
    reach, size = sample("reach", dist.LogNormal(0, 0.5)), sample("size", dist.HalfNormal(1))
    bumps = jnp.exp(-(((space.covariates[:, None] - knots) / reach) ** 2).sum(axis=2))
    heights = sample("heights", dist.Normal(0, size).expand([16, space.num_features]).to_event(2))
    mean = parts.mean(space) + bumps @ heights
    return space.from_standard(dist.MultivariateNormal(mean, scale_tril=parts.covariance(space)))


def sparse_clusters(space: Space) -> dist.Distribution:
    clusters = dist.Laplace(
        parts.mean(space, clusters=2), sample("spread", dist.HalfNormal(1))
    ).to_event(1)
    chosen = dist.Categorical(parts.weights(space, 2))
    return space.from_standard(dist.MixtureSameFamily(chosen, clusters))


def neural_decoder(space: Space) -> dist.Distribution:
    network = eqx.nn.MLP("scalar", space.num_features, 8, 1, jnp.tanh, key=jax.random.key(0))
    decoder, spread = eqx_module("decoder", network), sample("spread", dist.HalfNormal(1))
    with space.plate:
        position = sample("position", dist.Normal())
    return space.from_standard(dist.Normal(jax.vmap(decoder)(position), spread).to_event(1))


GALLERY = (
    lkj,
    multivariate_t,
    horseshoe,
    spike_and_slab,
    hierarchy,
    regression,
    gated_experts,
    spatial,
    sparse_clusters,
    neural_decoder,
)
