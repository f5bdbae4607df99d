"""The Gaussian family, θ = μ + L u with standard normal sources u.

Everything is written in terms of u, whose posterior precision I + Lᵀ J L is well conditioned
even when L is singular, or has no columns at all, as for identical tasks.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Float

from mtl_ppl.kernels.linalg import congruence, inverse_root, invert, multiply
from mtl_ppl.kernels.potential import Moments, Potential


class TaskPosterior(NamedTuple):
    """Each task's posterior, over its coefficients and over its sources."""

    prior: "GaussianFamily"
    moments: Moments
    source_mean: Float[Array, "tasks sources"]
    source_cov: Float[Array, "tasks sources sources"]
    divergence: Float[Array, ""]  # from the prior, summed over tasks


class Absorbed(NamedTuple):
    """A prior and a potential combined, as a function of the linear quantities γ = [μ, β]."""

    potential: Potential
    source_cov: Float[Array, "tasks sources sources"]
    cov: Float[Array, "tasks features features"]
    log_det: Float[Array, " tasks"]

    def sensitivity(self) -> Float[Array, "tasks features terms"]:
        """Return the derivative of each task's posterior mean with respect to γ."""
        square, cross = self.potential.gram.tasks
        columns = jnp.concatenate([square, cross[:, :, :-1]], axis=2)
        return jnp.eye(square.shape[1], columns.shape[2]) - self.potential.scale * multiply(
            self.cov, columns
        )

    def marginal(self) -> Float[Array, "terms columns"]:
        """Return [P, h]: with every θ integrated out, log Z is hᵀγ - ½ γᵀ P γ plus a constant."""
        gram, scale, _ = self.potential
        square, cross = gram.tasks
        pull = multiply(self.cov, square)
        common_pull = multiply(self.cov, cross[:, :, :-1])
        corner = jnp.einsum("kfa,kfb->ab", cross, pull).T
        explained = jnp.block(
            [
                [jnp.einsum("kfa,kfb->ab", square, pull), corner],
                [corner[:, :-1].T, jnp.einsum("kfa,kfb->ab", common_pull, cross)],
            ]
        )
        return scale * (gram.total[:-1] - scale * explained)

    def posterior(self, prior: "GaussianFamily", common: Array) -> TaskPosterior:
        """Return the posterior under a prior with the absorbed factor and any mean."""
        slope = self.potential.slope(prior.mean, common) @ prior.factor
        sources = jnp.einsum("krs,ks->kr", self.source_cov, slope)
        trace = jnp.trace(self.source_cov.sum(axis=0))
        divergence = (trace + (sources**2).sum() - sources.size + self.log_det.sum()) / 2
        moments = Moments(prior.mean + sources @ prior.factor.T, self.cov, common)
        return TaskPosterior(prior, moments, sources, self.source_cov, divergence)


class GaussianFamily(NamedTuple):
    """The distribution of a task's coefficients, in standard units."""

    mean: Float[Array, " features"]
    factor: Float[Array, "features sources"]

    @classmethod
    def of(cls, distribution: dist.Distribution) -> "GaussianFamily":
        """Read the family's parameters from a NumPyro distribution."""
        if isinstance(distribution, dist.Delta):
            return cls(distribution.v, jnp.zeros((*distribution.event_shape, 0)))
        return cls(distribution.loc, distribution.scale_tril)

    @property
    def rank(self) -> int:
        return self.factor.shape[-1]

    def sample(self, plate: numpyro.plate) -> Float[Array, "tasks features"]:
        """Emit the NumPyro sites of every task's coefficients, non-centred."""
        if self.rank == 0:
            return jnp.broadcast_to(self.mean, (plate.size, len(self.mean)))
        with plate:
            sources = numpyro.sample("coef_raw", dist.Normal().expand([self.rank]).to_event(1))
        return self.mean + sources @ self.factor.T

    def absorb(self, potential: Potential) -> Absorbed:
        """Multiply the prior by a potential. This is the E-step."""
        source_cov, log_det = invert(self._source_precision(potential))
        return Absorbed(potential, source_cov, congruence(source_cov, self.factor.T), log_det)

    def log_normaliser(self, potential: Potential, common: Array) -> Array:
        """Return Σₖ log Zₖ, the log of the potential's integral against the prior."""
        source_cov, log_det = invert(self._source_precision(potential))
        slope = potential.slope(self.mean, common) @ self.factor
        gain = (slope[:, :, None] * source_cov * slope[:, None, :]).sum()
        return potential.log_at(self.mean, common) + (gain - log_det.sum()) / 2

    def unwhiten(
        self, potential: Potential, common: Array, white: Float[Array, "tasks sources"]
    ) -> tuple[Float[Array, "tasks features"], Array]:
        """Map standard normal values to draws from the prior times the potential.

        Also returns the log prior density of `white` under that map, Jacobian included, so
        that it can stand in for θ in a sampler even when the potential is only approximate.
        """
        root = inverse_root(self._source_precision(potential))
        slope = potential.slope(self.mean, common) @ self.factor
        sources = jnp.einsum("krs,ks->kr", root, white + jnp.einsum("ksr,ks->kr", root, slope))
        log_jacobian = jnp.log(jnp.diagonal(root, axis1=1, axis2=2)).sum()
        log_density = dist.Normal().log_prob(sources).sum() + log_jacobian
        return self.mean + sources @ self.factor.T, log_density

    def _source_precision(self, potential: Potential) -> Array:
        factor = jnp.sqrt(potential.scale) * self.factor
        return jnp.eye(self.rank) + congruence(potential.gram.tasks.square, factor)
