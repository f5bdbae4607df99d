"""Dirichlet proportions, as in latent Dirichlet allocation (Blei, Ng and Jordan 2003)."""

from collections.abc import Mapping
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from scipy.special import digamma, gammaln, polygamma

from mtl_ppl.data.columns import Floats
from mtl_ppl.priors.sites import Dims
from mtl_ppl.support.types import Values
from mtl_ppl.unsupervised._topics.proportions import (
    Coordinates,
    Proportions,
    ProportionsUpdate,
    Unwhitened,
)
from mtl_ppl.unsupervised._topics.simplex import dirichlet_log_density, unwhiten_simplex

_LOG_RANGE = -15.0, 15.0


class DirichletProportions(Proportions):
    """proportions ~ Dirichlet(α), with each α ~ Exponential(1).

    A document's state is the number n of its words that are assigned to each topic. Its posterior
    is Dirichlet(α + n).
    """

    dims: ClassVar[Mapping[str, Dims]] = {"concentration": ("topic",)}

    def __call__(self, documents: numpyro.plate) -> Array:
        concentration = numpyro.sample("concentration", self._hyperprior())
        with documents:
            return numpyro.sample("proportions", dist.Dirichlet(concentration))

    def _hyperprior(self) -> dist.Distribution:
        return dist.Exponential().expand([self.size]).to_event(1)

    def initial_shared(self, assigned: Floats) -> Values:
        # From a small α, a document would never take up a topic that it began without.
        return {"log_concentration": np.zeros(self.size)}

    def initial_local(self, assigned: Floats) -> Floats:
        return assigned

    def log_weights(self, shared: Values, local: Floats) -> Floats:
        return digamma(_posterior(shared, local))

    def update(
        self, shared: Values, local: Floats, log_weights: Floats, assigned: Floats
    ) -> ProportionsUpdate:
        prior = _concentration(shared)
        posterior = _posterior(shared, local)
        total = posterior.sum(axis=1)
        bound = (
            (gammaln(posterior) - (posterior - prior) * log_weights).sum(axis=1)
            - gammaln(total)
            + (total - prior.sum() - assigned.sum(axis=1)) * digamma(total)
        )
        return ProportionsUpdate(bound + gammaln(prior.sum()) - gammaln(prior).sum(), assigned)

    def m_step(self, shared: Values, update: ProportionsUpdate) -> Values:
        """Take a step of Minka's fixed point, which lets the posteriors follow α."""
        prior = _concentration(shared)
        assigned = update.local
        gains = prior * (digamma(prior + assigned) - digamma(prior)).sum(axis=0)
        costs = (digamma(prior.sum() + assigned.sum(axis=1)) - digamma(prior.sum())).sum()
        return {"log_concentration": np.log((gains + 1) / (costs + 1))}

    def log_prior(self, shared: Values) -> float:
        prior = _concentration(shared)
        return float((np.log(prior) - prior).sum())

    def mean(self, shared: Values, local: Floats) -> Floats:
        posterior = _posterior(shared, local)
        return posterior / posterior.sum(axis=1, keepdims=True)

    def draw(
        self, shared: Values, local: Floats, lengths: Floats, number: int, rng: np.random.Generator
    ) -> Floats:
        return draw_dirichlet(_posterior(shared, local), number, rng)

    def report(self, shared: Values) -> Values:
        return {"concentration": _concentration(shared)}

    def from_report(self, reported: Values) -> Values:
        return {"log_concentration": np.log(reported["concentration"])}

    def log_covariance(self, reported: Values) -> Floats:
        return np.diag(polygamma(1, reported["concentration"]))

    def coordinates(self, shared: Values, local: Floats, lengths: Floats) -> Coordinates:
        origin = {
            "log_concentration": np.log(_concentration(shared)),
            "assigned": np.maximum(local, 0),
        }
        return Coordinates(origin, num_shared=self.size, width=self.size)

    def unwhiten(self, origin: Values, shared: Array, standard_normal: Array) -> Unwhitened:
        scale = (1 + len(standard_normal) / 4) ** -0.5
        prior = jnp.exp(origin["log_concentration"] + scale * shared)
        log_prior = self._hyperprior().log_prob(prior) + jnp.log(scale * prior).sum()
        log_proportions, log_volume = unwhiten_simplex(standard_normal, prior, origin["assigned"])
        log_densities = dirichlet_log_density(log_proportions, prior) + log_volume
        return Unwhitened({"concentration": prior}, log_proportions, log_prior, log_densities)


def draw_dirichlet(shapes: Floats, number: int, rng: np.random.Generator) -> Floats:
    """Return draws by rows by columns, with a Dirichlet distribution for each row."""
    return np.stack([rng.dirichlet(row, number) for row in shapes], axis=1)


def _concentration(shared: Values) -> Floats:
    return np.exp(np.clip(shared["log_concentration"], *_LOG_RANGE))


def _posterior(shared: Values, local: Floats) -> Floats:
    return _concentration(shared) + np.maximum(local, 0)
